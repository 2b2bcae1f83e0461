"""How the fixed rows are cut into cache blocks, and where each array lies in a block."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.placement.cached_arrays import BOUNDARY, CachedArray
from dataprovider.catalog.placement.groups import PartGroup
from dataprovider.plan.ranges import Locator, edges_of, expand, split_by
from dataprovider.sources.grid import Grid

_MAX_SHARED = 1 / 10  # of a long block: the rows that it holds for windows, and that its neighbours hold too
_MIN_CHUNKS = 4  # in a long block with windows, since the chunk after it is decoded again for them
_MAX_ALIGNING = 1 / 20  # of the cache, which may go to keeping each array's rows on one grid


class Pieces(NamedTuple):
    """For some blocks (first axis), each cached array's (second axis) stored rows and room."""

    firsts: Rows  # in the part
    counts: Rows
    row_bytes: Rows
    nbytes: Rows


class CacheBlocks:
    """A block is a run of samples of one part, and holds all that they need of the cached arrays.

    It is one block of the order, or with `long` several, so that little is held twice for windows.

    Args:
        arrays: For each group, what its blocks hold.
        block_rows: Those of the order, for each part.
        aligned: Whether a little room may be spent on letting one `take` gather from all blocks.
    """

    def __init__(
        self,
        table: PartTable,
        groups: Sequence[PartGroup],
        arrays: Sequence[list[CachedArray]],
        block_rows: Rows,
        *,
        long: bool,
        aligned: bool,
    ) -> None:
        self._groups, self.arrays, self._part_rows = groups, arrays, table.sizes
        self._part_starts = edges_of(table.sizes)
        self.group_of_part, self.member_of_part = np.zeros((2, len(table.parts)), np.int64)
        block_rows = block_rows.copy()
        for index, (group, own) in enumerate(zip(groups, arrays, strict=True)):
            numbers = group.numbers
            self.group_of_part[numbers], self.member_of_part[numbers] = index, np.arange(len(numbers))
            if not own:
                block_rows[numbers] = table.sizes[numbers]
            elif long:
                block_rows[numbers] *= np.maximum(
                    1, -(-_long_rows(own, table.chunk_rows[numbers]) // block_rows[numbers])
                )

        def cut_grid(part: int, grid: Grid) -> Rows:
            own = arrays[self.group_of_part[part]]
            shared_rows = max(
                (each.after[0] - each.before[0] + 1 - grid.strides[0] for each in own), default=grid.shape[0]
            )
            return grid.slab_edges(int(shared_rows / _MAX_SHARED)) if long or not own else grid.tile_edges()

        self.block_of = Locator(table.block_edges(block_rows, cut_grid))
        self.part_of_block = self._part_starts.searchsorted(self.block_of.edges[:-1], "right") - 1

        self.sizes, spare = np.zeros((2, len(self.part_of_block)), np.int64)
        """The bytes of each block. One with none is never asked for."""
        for index, blocks in self.by_group(np.arange(len(self.sizes))):
            if arrays[index]:
                self.sizes[blocks] = self.pieces(index, blocks, _merged(arrays[index])).nbytes.sum(axis=1)
                spare[blocks] = _grids(arrays[index]).sum() - len(arrays[index])
        # Blocks of one array are whole rows, and so lie on its grid by themselves.
        several = len({(each.row_bytes, each.rows) for own in arrays for each in own}) > 1
        self._aligned = aligned and several and spare.sum() <= _MAX_ALIGNING * self.sizes.sum()
        if self._aligned:
            self.sizes += spare

    def by_group(self, blocks: Rows) -> list[tuple[int, Rows]]:
        """The places among `blocks` of each group's."""
        if len(self._groups) == 1:
            return [(0, np.arange(len(blocks)))]
        return split_by(self.group_of_part[self.part_of_block[blocks]], len(self._groups)) if len(blocks) else []

    def holding(self, starts: Rows, stops: Rows) -> Rows:
        """The blocks that hold anything for these runs of rows, in their order. Live rows have none."""
        fixed = starts < self._part_starts[-1]
        first, last = self.block_of(starts[fixed]), self.block_of(stops[fixed] - 1)
        blocks = expand(first, last - first + 1)
        return blocks[self.sizes[blocks] > 0]

    def pieces(self, group: int, blocks: Rows, arrays: Sequence[CachedArray] | None = None) -> Pieces:
        arrays, own = self.arrays[group] if arrays is None else arrays, self._groups[group]
        parts = self.part_of_block[blocks]
        starts, stops = (self.block_of.edges[blocks + side] - self._part_starts[parts] for side in (0, 1))
        numbers = [(each.before[0], each.after[0], each.short[0], each.row_bytes) for each in arrays]
        befores, afters, shorts, widths = np.array(numbers).T
        last_rows = np.maximum(self._part_rows[parts, None] - shorts - 1, 0)
        firsts = (starts[:, None] + befores).clip(0, last_rows)
        counts = (stops[:, None] - 1 + afters).clip(0, last_rows) + 1 - firsts
        row_bytes, more = np.tile(widths, (len(blocks), 1)), np.zeros_like(counts)
        members = self.member_of_part[parts]
        for index, array in enumerate(arrays):
            if array.constant:
                firsts[:, index], counts[:, index] = 0, 1
            if array.rows == "grid":
                counts[:, index] = self.boxes(group, blocks, array)[1].prod(axis=1)
            elif array.rows == "by part":
                row_bytes[:, index] = own.shapes[array.arrays[0]][members].prod(axis=1) * array.dtype.itemsize
            elif array.rows == "varying":
                rows = firsts[:, index], firsts[:, index] + counts[:, index]
                more[:, index] = BOUNDARY.itemsize + own.value_totals[array.arrays[0]].at_most(members, *rows)
        return Pieces(firsts, counts, row_bytes, counts * row_bytes + more)

    def boxes(self, group: int, blocks: Rows, array: CachedArray) -> tuple[Rows, Rows]:
        """On a grid: the corner and the lengths of what each block holds of an array, as (blocks, axes)."""
        own, parts, rank = self._groups[group], self.part_of_block[blocks], len(array.short)
        members, origins, edges = self.member_of_part[parts], self._part_starts[parts], self.block_of.edges
        last_rows = own.lengths(members, array.short) - 1
        lows = (own.starts(members, edges[blocks] - origins)[:, :rank] + array.before).clip(0, last_rows)
        highs = (own.starts(members, edges[blocks + 1] - 1 - origins)[:, :rank] + array.after).clip(0, last_rows)
        return lows, highs + 1 - lows

    def starts(self, group: int, addresses: Rows, pieces: Pieces) -> Rows:
        """Where each piece begins, for blocks that lie at `addresses` of the cache."""
        grids = _grids(self.arrays[group]) if self._aligned else np.ones(1, np.int64)
        rooms = pieces.nbytes + grids - 1
        starts: Rows = addresses[:, None] + rooms.cumsum(axis=1) - rooms
        return starts + -starts % grids


def _grids(arrays: Sequence[CachedArray]) -> Rows:
    """What each array's address is a multiple of, if blocks are aligned."""
    return np.array([each.row_bytes if each.rows == "fixed" and not each.constant else 1 for each in arrays])


def _long_rows(arrays: Sequence[CachedArray], chunk_rows: Rows) -> Rows:
    """For each part, the fewest rows of a long block."""
    total = max(1, sum(each.row_bytes for each in arrays))
    shared_rows = sum((each.after[0] - each.before[0]) * each.row_bytes for each in arrays) / total
    moved = sum(each.row_bytes for each in arrays if each.before[0] or each.after[0]) / total
    return np.maximum(int(shared_rows / _MAX_SHARED), chunk_rows * round(_MIN_CHUNKS * moved))


def _merged(arrays: Sequence[CachedArray]) -> list[CachedArray]:
    """Fewer arrays that take the same room, so that sizing a million blocks does not take time for each field."""
    merged = [each for each in arrays if each.rows != "fixed"]
    by_reach: dict[tuple[object, ...], list[CachedArray]] = {}
    for each in arrays:
        if each.rows == "fixed":
            by_reach.setdefault((each.before, each.after, each.short, each.constant), []).append(each)
    for alike in by_reach.values():
        shape = (sum(each.row_bytes for each in alike),)
        merged.append(dataclasses.replace(alike[0], dtype=np.dtype(np.uint8), shape=shape))
    return merged
