"""How much of the cache an order needs: in all, and for so many rows at a time."""

import math
from functools import cached_property, partial, reduce

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.placement.cache_blocks import CacheBlocks
from dataprovider.plan.layout import Layout

_NEEDS_AT_A_TIME = 1 << 19  # pairs of a stretch and a block, which bounds the arrays on the way


class Demand:
    """What the blocks of the order, each a stretch of samples, need of the cache.

    Args:
        all_stay: Whether the cache is to hold every block at once.

    Attributes:
        wanted: The blocks that any sample needs.
        total_bytes: Of those.
        working_bytes: What must be at hand for no block to be decoded twice in one shuffle window.
        bytes_of_joins: For each join, its share of that.
    """

    def __init__(self, blocks: CacheBlocks, order: Layout, *, all_stay: bool) -> None:
        self._needs = {
            output: _Need(blocks, order, output, all_stay) for output in (None, *blocks.joins)
        }
        self.wanted = reduce(np.union1d, [need.wanted for need in self._needs.values()])
        self.total_bytes = int(blocks.sizes[self.wanted].sum())
        self.working_bytes = self.bytes_for(order.working_rows)
        self.bytes_of_joins = {
            output: self._needs[output].bytes_for(order.working_rows) for output in blocks.joins
        }

    def bytes_for(self, n_rows: int) -> int:
        """Return the most bytes that stretches with `n_rows` samples in all can need."""
        return min(self.total_bytes, sum(need.bytes_for(n_rows) for need in self._needs.values()))


class _Need:
    """The demand of one join, or with None that of the samples' own stored rows.

    Each is counted by itself. Otherwise a small table, which every stretch needs, would count once
    for each of them.
    """

    def __init__(
        self, blocks: CacheBlocks, order: Layout, output: str | None, all_stay: bool
    ) -> None:
        self._needed_by = partial(blocks.needed_for, output)
        self._blocks = blocks
        self._all_stay = all_stay
        self._starts = order.block_of.edges[order.blocks]
        self._stops = order.block_of.edges[order.blocks + 1]
        self._stretches_at_a_time = _NEEDS_AT_A_TIME
        for bundle_blocks in blocks.bundles:
            bundle = bundle_blocks.bundle
            n_needs = order.largest_block if bundle.cuts else math.prod(map(len, bundle.spans))
            at_a_time = max(1, _NEEDS_AT_A_TIME // n_needs)
            self._stretches_at_a_time = min(self._stretches_at_a_time, at_a_time)

        if output is not None:
            self._stretches_at_a_time = max(1, _NEEDS_AT_A_TIME // order.largest_block)

        self.wanted = self._find_wanted()
        self.total_bytes = int(blocks.sizes[self.wanted].sum())

    def bytes_for(self, n_rows: int) -> int:
        if self._all_stay or not self.total_bytes:
            return self.total_bytes
        sizes, lengths = self._heaviest_first
        taken = (n_rows - (lengths.cumsum() - lengths)).clip(0, lengths)
        return min(self.total_bytes, round(float((sizes * (taken / lengths)).sum())))

    def _find_wanted(self) -> Rows:
        is_wanted = np.zeros(len(self._blocks.sizes), bool)
        if not len(is_wanted):
            return np.flatnonzero(is_wanted)
        starts = self._starts
        stops = self._stops
        groups = self._blocks.groups
        if not self._blocks.is_scattered and not any(group.on_grid for group in groups.all):
            # Neighbours in one part need what one long stretch does, which is far quicker to find.
            is_head = np.append(True, starts[1:] != stops[:-1])
            is_head |= np.isin(starts, groups.part_of.edges)
            stops = stops[np.append(is_head[1:], True)]
            starts = starts[is_head]
        for first in range(0, len(starts), self._stretches_at_a_time):
            some = slice(first, first + self._stretches_at_a_time)
            is_wanted[self._needed_by(starts[some], stops[some])[0]] = True
        return np.flatnonzero(is_wanted)

    @cached_property
    def _heaviest_first(self) -> tuple[Rows, Rows]:
        """The bytes and samples of each stretch. Of very many, some stand for their neighbours."""
        step = -(-len(self._starts) // self._stretches_at_a_time)
        starts = self._starts[::step]
        stops = self._stops[::step]
        n_blocks = len(self._blocks.sizes)
        blocks, owners = self._needed_by(starts, stops)
        owners, blocks = np.divmod(np.unique(owners * n_blocks + blocks), n_blocks)
        sizes = np.bincount(owners, self._blocks.sizes[blocks], len(starts)).astype(np.int64)
        lengths = stops - starts
        order = np.argsort(-sizes / lengths)
        return sizes[order] * step, lengths[order] * step
