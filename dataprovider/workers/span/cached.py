"""Where the rows of a read lie in the block cache."""

from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.placement.cached_arrays import BOUNDARY
from dataprovider.memory.cache import BlockCache
from dataprovider.workers.span.finders import CachedRows
from dataprovider.workers.span.samples import Samples


class _GroupBlocks(NamedTuple):
    """Where the arrays (first axis) of one group lie in the blocks (second axis) of a read."""

    origins: Rows
    strides: Rows
    table_ends: Rows


class CacheReader:
    """The blocks that `use` names stay where they are until the read is over, since the coordinator has pinned them."""

    def __init__(self, catalog: Catalog, cache: BlockCache) -> None:
        self._catalog, self._cache = catalog, cache
        self._blocks = catalog.placement.blocks
        self._run_of_block = np.full(len(self._blocks.sizes), -1, np.int64)
        self._in_use: tuple[Rows, Rows] = np.empty(0, np.int64), np.empty(0, np.int64)
        self._of_group: dict[int, Rows] = {}
        self._located: dict[int, _GroupBlocks] = {}
        self._finders: dict[tuple[int, int], CachedRows] = {}
        self._given: Rows | None = None
        self.has_all = True
        self.generation = 0
        """A finder is good until this changes."""

    def use(self, blocks: Rows, addresses: Rows, *, needed: Rows) -> None:
        """Take note of where blocks lie, for a read that needs some. One that the cache lacks has the address -1."""
        if addresses is not self._given and len(self._run_of_block):
            present, self._given = addresses >= 0, addresses
            self._note(blocks[present], addresses[present])
        self.has_all = not len(needed) or bool(self._run_of_block.take(needed).min() >= 0)

    def _note(self, blocks: Rows, addresses: Rows) -> None:
        if np.array_equal(blocks, self._in_use[0]) and np.array_equal(addresses, self._in_use[1]):
            return
        self._run_of_block[self._in_use[0]] = -1
        self.generation += 1
        self._in_use, self._located, self._finders = (blocks, addresses), {}, {}
        self._of_group = dict(self._blocks.by_group(blocks))
        for places in self._of_group.values():
            self._run_of_block[blocks[places]] = np.arange(len(places))

    def run_of(self, samples: Samples) -> Rows:
        """As (samples, 1): the place of each one's block among those of its group, or -1 if the cache lacks it."""
        if samples.cache_runs is None:
            samples.cache_runs = self._run_of_block.take(self._blocks.block_of(samples.rows))[:, None]
        return samples.cache_runs

    def finder(self, group: int, array: int) -> CachedRows:
        if (group, array) not in self._finders:
            origins, strides, _ = self._locate(group)
            self._finders[group, array] = CachedRows(origins[array], strides[array], self.run_of, self._cache)
        return self._finders[group, array]

    def values_start(self, group: int, array: int, samples: Samples) -> Rows:
        """For each sample, the address from which the table of a varying array counts."""
        table_ends: Rows = self._locate(group).table_ends[array]
        return table_ends.take(self.run_of(samples)) + BOUNDARY.itemsize

    def boxes(self, group: int, array: int, samples: Samples) -> tuple[Rows, Rows]:
        """On a grid: the corner and the lengths of what each sample's block holds."""
        blocks, runs = self._in_use[0][self._of_group[group]], self.run_of(samples)[:, 0]
        corners, lengths = self._blocks.boxes(group, blocks, self._blocks.arrays[group][array])
        return corners[runs], lengths[runs]

    def _locate(self, group: int) -> _GroupBlocks:
        if group not in self._located:
            blocks, addresses = (each[self._of_group[group]] for each in self._in_use)
            pieces = self._blocks.pieces(group, blocks)
            starts = self._blocks.starts(group, addresses, pieces) + self._cache.address
            strides = pieces.row_bytes * [each.has_row_for_each_sample for each in self._blocks.arrays[group]]
            part_starts = self._catalog.at_start.part_of.edges[self._blocks.part_of_block[blocks]]
            origins = starts - (part_starts[:, None] + pieces.firsts) * strides
            table_ends = starts + pieces.counts * pieces.row_bytes
            self._located[group] = _GroupBlocks(origins.T.copy(), strides.T.copy(), table_ends.T.copy())
        return self._located[group]
