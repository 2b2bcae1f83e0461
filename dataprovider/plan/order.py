"""The rows of each batch of one stream."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.layout import Layout, Pool
from dataprovider.plan.passes import InOrder, InStep, Passes, Strand, Swept, Whole, Windowed
from dataprovider.plan.permutation import derive, hashes, join
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.plan.rare import RareClasses, find_rare
from dataprovider.plan.schedule import Plain, Weighted
from dataprovider.plan.stream import Rules, Stream
from dataprovider.plan.tape import spread

_PAGE = 512  # rows of a class worked out at a time; with many classes, a call for each would cost more than its rows


class Batches(NamedTuple):
    rows: Rows
    sizes: list[int]
    ahead: Rows  # blocks that later batches will need, soonest first


class Order:
    """Which rows make each batch of one stream. It remembers recent passes for speed, and has no other state."""

    def __init__(self, layout: Layout, rules: Rules, stream: Stream) -> None:
        self._layout, self._rules, self._stream = layout, rules, stream
        self._once = rules.shuffle == "once"
        self.schedule = Weighted(rules, stream) if rules.weights else Plain(rules, stream)
        self._all = lru_cache(2)(partial(self._passes, layout.pools[0], derive(stream.seed, "all")))
        self._classes = lru_cache(2)(self._class_passes)

    def batches(self, epoch: int, first: int, count: int, fresh: bool = False) -> Batches:
        """`count` batches of one epoch. `fresh` says that the batches before them were not asked for."""
        sizes = self.schedule.deal(epoch).sizes(self._stream.rank, first, count)
        # A job that is still in its first epoch may never want a second.
        fetch = {"fresh": fresh, "next_pass": epoch > 0}
        ahead: list[list[Rows]] = []
        if isinstance(self.schedule, Plain):
            pieces = []
            for strand in self.schedule.strands(epoch, first, count):
                passes = self._all(strand.step)
                pieces.append(passes.pool.rows.take(passes.indices(strand)))
                ahead = [passes.ahead(strand, **fetch)]
            rows = join(pieces)
        else:
            classes = self._classes(0 if self._rules.wrap_examples or self._once else epoch)
            pieces = []
            for starts, counts in self.schedule.draws(epoch, first, count):
                totals, by_class = counts.sum(axis=0), []
                for index in np.flatnonzero(totals).tolist():
                    strand = Strand(int(starts[index]), int(totals[index]), self._stream.world_size)
                    by_class.append(classes[index].rows(strand))
                    if not pieces:
                        ahead.append(classes[index].passes.ahead(strand, **fetch))
                begins = edges_of(counts.T.ravel())[:-1].reshape(counts.T.shape).T
                pieces.append(join(by_class)[expand(begins.ravel(), counts.ravel())])
            rows = self._mix(join(pieces), sizes, epoch, first) if self._rules.shuffle else join(pieces)
        return Batches(rows, sizes, join([blocks[when] for when in (0, 1) for blocks in ahead if len(blocks) > when]))

    def _passes(self, pool: Pool, key: int, lanes: int) -> Passes:
        if not self._rules.shuffle:
            return InOrder(pool)
        if not (n_windows := self._layout.windows(pool.stored, lanes)):
            return Whole(pool, key, self._once)
        if (sweep_rows := self._layout.sweep_rows) and sweep_rows < self._rules.n_rows:
            per_visit = max(1, sweep_rows // (len(self._layout.pools) * lanes * n_windows))
            return Swept(pool, key, self._once, lanes, n_windows, per_visit)
        return Windowed(pool, key, self._once, lanes, n_windows)

    def _class_passes(self, epoch: int) -> list["_Pages"]:
        layout, lanes, schedule = self._layout, self._stream.world_size, self.schedule
        assert isinstance(schedule, Weighted)
        key = derive(self._stream.seed, "classes", self._stream.detour.restarts, epoch)
        keys = [derive(key, index) for index in range(len(layout.pools))]
        if not (layout.in_step and self._rules.shuffle):
            return [_Pages(self._passes(pool, own, lanes)) for pool, own in zip(layout.pools, keys, strict=True)]

        return [_Pages(passes) for passes in self._in_step(schedule, key, keys)]

    def _in_step(self, schedule: Weighted, key: int, keys: list[int]) -> Iterator[Passes]:
        """The passes of classes that share blocks."""
        layout, lanes, wrap = self._layout, self._stream.world_size, self._rules.wrap_examples
        if wrap:
            sweep_rows = min(self._rules.n_rows, layout.sweep_rows or self._rules.n_rows)
            per_weight = sweep_rows / (lanes * sum(schedule.weights, Fraction()))
            per_sweep = [weight * per_weight for weight in schedule.weights]
        else:
            # One sweep must last for the epoch, and take no more from a lane than it holds.
            per_sweep = [Fraction(-(-int(total) // lanes)) for total in schedule.total()]
        rare = RareClasses(0, {}, layout.shuffle_window_rows)
        if wrap and self._stream.order_version > 1:
            rare = find_rare(layout, [rows * lanes for rows in per_sweep])
        n_windows = layout.windows(layout.stored, lanes, rare.rest)
        shared = lru_cache(4)(lambda sweep: spread(len(layout.blocks), lanes * n_windows, derive(key, "tape", sweep)))

        def places_of(pool: Pool) -> Callable[[int], Rows]:
            own = layout.blocks.searchsorted(pool.blocks)
            return lambda sweep: shared(sweep)[own]

        for index, (pool, own, rows) in enumerate(zip(layout.pools, keys, per_sweep, strict=True)):
            if index in rare.sweeps:
                own_windows = layout.windows(pool.stored, lanes, rare.share)
                if own_windows and len(pool) >= lanes:
                    yield InStep(pool, own, self._once, lanes, own_windows, None, rows / rare.sweeps[index])
                else:
                    yield Whole(pool, own, self._once)
            elif rows and len(pool) // lanes >= (1 if wrap else rows):
                yield InStep(pool, own, self._once, lanes, n_windows, places_of(pool), rows)
            else:
                yield Windowed(pool, own, self._once, lanes, n_windows)

    def _mix(self, rows: Rows, sizes: list[int], epoch: int, first: int) -> Rows:
        """Shuffle each batch, so that no slice of it is sorted by class."""
        stream = self._stream
        key = derive(stream.seed, "mix", stream.detour.restarts, 0 if self._once else epoch, stream.rank)
        # Sorting (noise, position) as one integer is several times as fast as an argsort of the noise.
        low, full = np.uint64((1 << stream.batch_size.bit_length()) - 1), sizes.count(stream.batch_size)
        shapes = [(full, stream.batch_size)] * bool(full) + [(1, size) for size in sizes[full:]]
        orders, start = [], 0
        for count, size in shapes:
            keys = hashes(key, first * stream.batch_size, count * size).reshape(count, size) & ~low
            keys |= np.arange(size, dtype=np.uint64)
            keys.sort(axis=1)
            orders.append(((keys & low).astype(np.int64) + (start + size * np.arange(count))[:, None]).ravel())
            first, start = first + count, start + count * size
        return rows.take(join(orders))


class _Pages:
    """One class's rows, worked out a page at a time."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self._start, self._rows = 0, np.empty(0, np.int64)

    def rows(self, strand: Strand) -> Rows:
        skip, off_lane = divmod(strand.start - self._start, strand.step)
        if off_lane or not 0 <= skip <= len(self._rows) - strand.length:
            page = strand._replace(length=max(strand.length, min(_PAGE, len(self.passes.pool))))
            self._start, self._rows, skip = strand.start, self.passes.pool.rows.take(self.passes.indices(page)), 0
        return self._rows[skip : skip + strand.length]
