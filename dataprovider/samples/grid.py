"""Samples that lie on a grid over several axes, and their numbers.

The grid is cut into *tiles*, and samples are numbered tile by tile. So a run of numbers is a compact piece of the
data, and the order can treat a tile like any other block.
"""

import math
from bisect import bisect_left
from functools import reduce

import numpy as np
from msgspec import Struct

from dataprovider import machine
from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError
from dataprovider.plan.ranges import edges_of
from dataprovider.sizes import format_size

_SLAB = 1 << 14
_INDEX_BYTES = 10


class Grid(Struct, frozen=True, array_like=True):
    """Each member has an entry for each sample axis."""

    shape: tuple[int, ...]  # of the stored data
    firsts: tuple[int, ...]  # the first start
    strides: tuple[int, ...]
    counts: tuple[int, ...]  # of starts
    tile: tuple[int, ...]  # starts in a tile; the last one on an axis may have fewer
    reaches: tuple[tuple[int, int], ...] = ()  # the first and last stored row of a sample, from its start
    chunks: tuple[int, ...] = ()  # the stored rows in a chunk of the largest array
    unstrided: "Grid | None" = None  # the grid that there would be without a stride, if there is a stride

    @property
    def without_stride(self) -> "Grid":
        return self.unstrided or self

    @property
    def n_samples(self) -> int:
        return math.prod(self.counts)

    @property
    def numbers(self) -> Rows:
        """What `starts_of` takes."""
        return np.array([self.firsts, self.strides, self.counts, self.tile], np.int64)

    def starts(self, samples: Rows) -> Rows:
        return starts_of(self.numbers[None], samples)

    def samples_at(self, starts: Rows) -> Rows:
        """Return the numbers of the samples that have these starts, which are (samples, axes)."""
        indices = (starts - self.firsts) // self.strides
        tile_first = np.zeros(len(starts), np.int64)  # the number of the first sample in the tile
        within_tile = np.zeros(len(starts), np.int64)
        section = np.ones(len(starts), np.int64)  # samples in the tile, along the axes so far
        for axis, (count, tile) in enumerate(zip(self.counts, self.tile, strict=True)):
            index_in_tile = indices[:, axis] % tile
            tile_start = indices[:, axis] - index_in_tile
            tile_length = np.minimum(tile, count - tile_start)
            tile_first += section * tile_start * math.prod(self.counts[axis + 1 :])
            within_tile = within_tile * tile_length + index_in_tile
            section *= tile_length
        return tile_first + within_tile

    def as_positions(self, entries: Array) -> Array:
        """Reshape entries for the stored positions on the first axes, which come in C order."""
        for n_axes in range(1, len(self.shape) + 1):
            if math.prod(self.shape[:n_axes]) == len(entries):
                return entries.reshape(self.shape[:n_axes])
        raise AssertionError(f"{len(entries)} entries do not fit the grid {self.shape}.")

    def starts_within(self, low: int, high: int) -> list[range]:
        """The starts on each axis. On the first, only those from `low` to before `high`, and counted from `low`."""
        every = [
            range(a, a + n * step, step) for a, n, step in zip(self.firsts, self.counts, self.strides, strict=True)
        ]
        own = every[0][bisect_left(every[0], low) : bisect_left(every[0], high)]
        return [range(own.start - low, own.stop - low, own.step) if own else range(0), *every[1:]]

    def for_samples(self, entries: Array, *, by_start: bool) -> Array:
        """One for each sample, from entries for the first axes: for each start, or else each stored position."""
        if (needed := self.n_samples * _INDEX_BYTES) > machine.memory():
            raise ConfigError(
                f"A label or a filter_function needs an index of all {self.n_samples:,} starts, or "
                f"{format_size(needed)}. Use a larger stride, or a class_name."
            )
        found = np.empty(self.n_samples, entries.dtype)
        for start in range(0, len(found), _SLAB):
            starts = self.starts(np.arange(start, min(len(found), start + _SLAB)))
            places = (starts - self.firsts) // self.strides if by_start else starts
            found[start : start + _SLAB] = entries[tuple(places.T[: entries.ndim])]
        return found

    def tile_edges(self) -> Rows:
        return edges_of(self._tile_sizes(0))

    def slab_edges(self, thickness: int) -> Rows:
        """Of slabs that span all other axes, and that are at least so many stored rows thick."""
        step = self.tile[0] * max(1, -(-thickness // (self.tile[0] * self.strides[0])))
        edges: Rows = np.append(np.arange(0, self.counts[0], step), self.counts[0])
        return edges * math.prod(self.counts[1:])

    def runs(self, low: int, high: int) -> Rows:
        """The samples that start from `low` to before `high` on the first axis, as pairs of start and stop."""
        first, stride, count, tile = (each[0] for each in (self.firsts, self.strides, self.counts, self.tile))
        low, high = (min(count, max(0, -(-(edge - first) // stride))) for edge in (low, high))
        sections, found = self._tile_sizes(1), [np.empty((0, 2), np.int64)]
        for start in range(low - low % tile, high, tile) if low < high else ():
            thickness = min(tile, count - start)
            origins = start * sections.sum() + thickness * edges_of(sections)[:-1]
            ends = [origins + min(thickness, max(0, edge - start)) * sections for edge in (low, high)]
            found.append(np.stack(ends, axis=1))
        return np.concatenate(found)

    def _tile_sizes(self, first_axis: int) -> Rows:
        lengths = [
            np.minimum(tile, count - np.arange(0, count, tile))
            for count, tile in zip(self.counts[first_axis:], self.tile[first_axis:], strict=True)
        ]
        sizes: Rows = reduce(np.multiply.outer, lengths, np.ones(1, np.int64)).ravel()
        return sizes


def starts_of(numbers: Rows, samples: Rows) -> Rows:
    """Where each sample starts, as (samples, axes). `numbers` has those of each one's grid, or of one for all."""
    firsts, strides, counts, tile = numbers.transpose(1, 2, 0)
    rank = len(firsts)
    indices, lengths, left = np.empty((rank, len(samples)), np.int64), [], samples
    before: Rows | int = 1  # the samples in a section through the tile, along the axes so far
    for axis in range(rank):
        place, left = np.divmod(left, before * tile[axis] * counts[axis + 1 :].prod(axis=0))
        indices[axis] = place * tile[axis]
        lengths.append(np.minimum(tile[axis], counts[axis] - indices[axis]))
        before = before * lengths[-1]
    for axis in reversed(range(rank)):
        left, within = np.divmod(left, lengths[axis])
        indices[axis] += within
    starts: Rows = (firsts + indices * strides).T
    return starts
