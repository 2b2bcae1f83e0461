"""Where the stored rows of one array lie in this process's memory.

That is the map of a file, the cache, or scratch memory. Whoever makes one of these objects keeps
the memory alive while it is in use, since nothing checks an address.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes, Mask, Rows
from dataprovider.memory.copying import RowRuns, copy_pieces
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
        limits: The lowest address of the memory that has all runs, and the one after its highest.
    """

    def __init__(self, run_of: FindRuns, runs: Runs, limits: tuple[int, int]) -> None:
        self._run_of = run_of
        self.runs = runs
        self._limits = limits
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
        width = int(self.runs.widths[0])
        stops = firsts + lengths
        while len(firsts):
            piece_stops = np.minimum(stops, self.runs.stops.take(self._run_of(firsts)))
            piece_bytes = (piece_stops - firsts) * width
            copy_pieces(self.addresses(firsts), piece_bytes, out, places)
            goes_on = piece_stops < stops
            firsts = piece_stops[goes_on]
            stops = stops[goes_on]
            places = (places + piece_bytes)[goes_on]

    def take(self, rows: Rows, out: Array) -> bool:
        """Copy whole rows with one call of NumPy's `take`, and return whether that was possible."""
        aligned_runs = self._aligned_runs
        if aligned_runs is None or not aligned_runs.can_take_into(out):
            return False
        if self._is_one_run:
            aligned_runs.take(None, rows, out)
        else:
            aligned_runs.take(self._run_of(rows), rows, out)
        return True

    @cached_property
    def _aligned_runs(self) -> RowRuns | None:
        if not (self._has_one_width and self.runs.widths[0]):
            return None
        return RowRuns(self.runs.origins, int(self.runs.widths[0]), *self._limits)


class BoxesInMemory(NamedTuple):
    """The boxes of an array on a grid. Each is C-contiguous, with its axes in stored order."""

    partition: Partition
    addresses: Callable[[Rows], Rows]  # of boxes, by their numbers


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
