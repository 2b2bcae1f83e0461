"""Where the stored rows of one array lie in this process's memory.

That is the map of a file, the cache, or scratch memory. Whoever makes one of these objects keeps
the memory alive while it is in use.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dataprovider import kernels
from dataprovider.array_types import Array, Bounds, Bytes, Mask, Rows
from dataprovider.memory.copying import flat
from dataprovider.samples.partition import Partition

FindRuns = Callable[[Rows], Rows]
"""Takes stored rows, as a flat array of joint numbers, and returns the run of each."""


class Runs(NamedTuple):
    """Runs of stored rows that lie one after another. Each array has an entry for each run."""

    origins: Rows  # the address that the row with the joint number 0 would have
    widths: Rows  # the bytes from one row to the next
    stops: Rows  # the joint number after the run's last row


class RowsInMemory:
    """The rows of an array that has one sample axis.

    Args:
        bounds: Of the memory that has all runs.
    """

    def __init__(self, run_of: FindRuns, runs: Runs, bounds: Bounds) -> None:
        self._run_of = run_of
        self.runs = runs
        self.bounds = bounds
        self._origins = flat(runs.origins)
        self._width = int(runs.widths[0])
        self._has_one_width = bool((runs.widths == runs.widths[0]).all())
        # Data that fits the cache often lies there in file order, and then no run need be found.
        self._is_one_run = self._has_one_width and bool((runs.origins == runs.origins[0]).all())

    def run_of(self, rows: Rows) -> Rows:
        """Return the run of each stored row, in the shape of `rows`."""
        if rows.ndim == 1:
            return self._run_of(rows)
        return self._run_of(rows.ravel()).reshape(rows.shape)

    def addresses(self, rows: Rows) -> Rows:
        """Return the address of each stored row, in the shape of `rows`."""
        origins, widths, _ = self.runs
        if self._is_one_run:
            addresses: Rows = rows * widths[0]
            addresses += origins[0]
            return addresses
        runs = self.run_of(rows)
        if self._has_one_width:
            addresses = rows * widths[0]
        else:
            addresses = rows * widths.take(runs)
        addresses += origins.take(runs, mode="clip")
        return addresses

    def are_unbroken(self, firsts: Rows, lengths: Rows | int) -> Mask:
        """Return whether each range of rows lies in one piece. A range must be in one member."""
        if self._is_one_run:
            return np.ones(len(firsts), bool)
        is_unbroken: Mask = firsts + lengths <= self.runs.stops.take(self._run_of(firsts))
        return is_unbroken

    def copy_ranges(self, firsts: Rows, lengths: Rows, out: Bytes, places: Rows) -> None:
        """Copy ranges of equally wide rows, in as many pieces as it takes.

        Args:
            out: Flat bytes.
            places: Where in `out` each range begins.
        """
        stops = firsts + lengths
        while len(firsts):
            piece_stops = np.minimum(stops, self.runs.stops.take(self._run_of(firsts)))
            piece_bytes = (piece_stops - firsts) * self._width
            addresses = self.addresses(firsts)
            kernels.copy_pieces(self.bounds, addresses, piece_bytes, out, flat(places))
            goes_on = piece_stops < stops
            firsts = piece_stops[goes_on]
            stops = stops[goes_on]
            places = (places + piece_bytes)[goes_on]

    def take(self, rows: Rows, out: Array) -> None:
        """Fill a C-contiguous array with equally many bytes from each of `rows` on.

        The rows of all runs must be equally wide.
        """
        runs = None
        if not self._is_one_run:
            runs = self._run_of(rows)
        kernels.take_rows(self.bounds, self._origins, runs, flat(rows), self._width, out)


class BoxesInMemory(NamedTuple):
    """The boxes of an array on a grid. Each is C-contiguous, with its axes in stored order."""

    partition: Partition
    addresses: Callable[[Rows], Rows]  # of boxes, by their numbers
    bounds: Callable[[], Bounds]  # of all boxes whose addresses have been asked for


def remembering_last(run_of: FindRuns) -> FindRuns:
    """Let arrays that are cut alike share one look-up. The rows must not change meanwhile."""
    last_rows: Rows | None = None
    last_runs = np.empty(0, np.int64)

    def remembering(rows: Rows) -> Rows:
        nonlocal last_rows, last_runs
        if rows is not last_rows:
            last_runs = run_of(rows)
            last_rows = rows
        return last_runs

    return remembering
