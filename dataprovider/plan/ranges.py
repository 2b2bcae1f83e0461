"""Vectorised look-ups in lists of ranges."""

from functools import cached_property

import numpy as np

from dataprovider import kernels
from dataprovider.array_types import Rows

_MAX_CELLS = 1 << 18  # keeps a look-up table within 2 MiB
_SEARCHED_BELOW = 1024  # Fewer numbers are not worth making that table.


def edges_of(lengths: Rows | list[int]) -> Rows:
    """Where consecutive ranges of these lengths begin, and where the last one ends."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return edges


def expand(starts: Rows, lengths: Rows) -> Rows:
    """Every number of every range, in order."""
    edges = edges_of(lengths)
    return np.arange(edges[-1]) + np.repeat(starts - edges[:-1], lengths)


class Locator:
    """Finds the range that holds each number.

    A binary search of shuffled numbers costs ten times as much.
    """

    def __init__(self, edges: Rows) -> None:
        self.edges = np.ascontiguousarray(edges, np.int64)
        cells = min(64 * len(edges), _MAX_CELLS)
        self._shift = (int(edges[-1]) // cells).bit_length()

    @cached_property
    def _range_of_cell(self) -> Rows:
        first_cells = -(-self.edges >> self._shift)
        return np.repeat(np.arange(-1, len(self.edges) - 1), np.diff(first_cells, prepend=0))

    def __call__(self, numbers: Rows) -> Rows:
        if len(numbers) < _SEARCHED_BELOW or self.edges[-1] == 0:
            return np.searchsorted(self.edges, numbers, "right") - 1
        ranges = np.empty(numbers.shape, np.int64)
        flat_numbers = np.ascontiguousarray(numbers, np.int64).ravel()
        kernels.locate(self.edges, self._range_of_cell, self._shift, flat_numbers, ranges.ravel())
        return ranges


class Runs:
    """Ranges laid end to end, read like the array of all their numbers."""

    def __init__(self, starts: Rows, lengths: Rows) -> None:
        if len(starts):
            heads = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
            starts, lengths = starts[heads], np.add.reduceat(lengths, heads)
        self.starts, self.lengths = starts, lengths
        self._locate = Locator(edges_of(lengths))
        self._shifts = starts - self._locate.edges[:-1]

    def __len__(self) -> int:
        return int(self._locate.edges[-1])

    def searchsorted(self, numbers: Rows) -> Rows:
        """How many of its numbers lie below each of these. The ranges must ascend."""
        if not len(self.starts):
            return np.zeros_like(numbers)
        run = np.maximum(self.starts.searchsorted(numbers, "right") - 1, 0)
        below: Rows = self._locate.edges[run] + (numbers - self.starts[run]).clip(
            0, self.lengths[run]
        )
        return below

    def take(self, positions: Rows) -> Rows:
        if len(self._shifts) == 1:
            return positions + int(self._shifts[0]) if self._shifts[0] else positions
        numbers = self._shifts.take(self._locate(positions), mode="clip")
        numbers += positions
        return numbers


class Joined:
    """Two series of numbers, read like one without a copy of either."""

    def __init__(self, first: "Runs | Rows | Joined", second: "Runs | Rows | Joined") -> None:
        self._first, self._second = first, second

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def take(self, positions: Rows) -> Rows:
        found, later = np.empty_like(positions), positions >= len(self._first)
        found[~later] = self._first.take(positions[~later])
        found[later] = self._second.take(positions[later] - len(self._first))
        return found


def split_by(keys: Rows, n_keys: int) -> list[tuple[int, Rows]]:
    """Each key that occurs, with the places at which it does, ascending."""
    order = np.argsort(keys.astype(np.min_scalar_type(n_keys)), kind="stable")
    ordered = keys.take(order)
    heads = np.flatnonzero(np.diff(ordered, prepend=-1))
    starts = heads.tolist()
    return [
        (key, order[a:b])
        for key, a, b in zip(ordered[heads].tolist(), starts, [*starts[1:], None], strict=True)
    ]
