"""The rows of each batch of one stream."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.class_passes import passes_alone, passes_of_classes
from dataprovider.plan.layout import Layout
from dataprovider.plan.passes import Passes, Strand
from dataprovider.plan.permutation import derive, hashes, join
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.plan.schedule import Plain
from dataprovider.plan.stream import Rules, Stream
from dataprovider.plan.weighted import Weighted

# rows of a class worked out at a time; with many classes, a call for each would cost more than its
# rows
_PAGE = 512


class Batches(NamedTuple):
    rows: Rows
    sizes: list[int]
    ahead: Rows  # blocks that later batches will need, soonest first
    # Under a sampler: the stored rows of all blocks that the present shuffle window draws on.
    n_stored_rows: int = 0


class Order:
    """Which rows make each batch of one stream.

    It remembers recent passes for speed, and has no other state.
    """

    def __init__(
        self, layout: Layout, rules: Rules, stream: Stream, widest: Layout | None = None
    ) -> None:
        """`widest` also has the classes of weight 0, if there are any."""
        self._layout, self._rules, self._stream = layout, rules, stream
        self._widest = widest or layout
        self.block_edges = layout.block_of.edges
        self._once = rules.shuffle == "once"
        self.schedule = Weighted(rules, stream) if rules.weights else Plain(rules, stream)
        self._all = lru_cache(2)(
            partial(passes_alone, layout, rules, layout.pools[0], derive(stream.seed, "all"))
        )
        self._classes = lru_cache(2)(self._class_passes)

    def batches(self, epoch: int, first: int, count: int, fresh: bool = False) -> Batches:
        """`count` batches of one epoch.

        `fresh` says that the batches before them were not asked for.
        """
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
            rows = (
                self._mix(join(pieces), sizes, epoch, first)
                if self._rules.shuffle
                else join(pieces)
            )
        return Batches(
            rows,
            sizes,
            join([blocks[when] for when in (0, 1) for blocks in ahead if len(blocks) > when]),
        )

    def _class_passes(self, epoch: int) -> list["_Pages"]:
        assert isinstance(self.schedule, Weighted)
        key = derive(self._stream.seed, "classes", self._stream.detour.restarts, epoch)
        return [
            _Pages(passes)
            for passes in passes_of_classes(self._layout, self._widest, self.schedule, key)
        ]

    def _mix(self, rows: Rows, sizes: list[int], epoch: int, first: int) -> Rows:
        """Shuffle each batch, so that no slice of it is sorted by class."""
        stream = self._stream
        key = derive(
            stream.seed, "mix", stream.detour.restarts, 0 if self._once else epoch, stream.rank
        )
        if stream.detour.progress is not None:
            first += stream.detour.steps_before(epoch)
        # Sorting (noise, position) as one integer is several times as fast as an argsort of the
        # noise.
        low, full = (
            np.uint64((1 << stream.batch_size.bit_length()) - 1),
            sizes.count(stream.batch_size),
        )
        shapes = [(full, stream.batch_size)] * bool(full) + [(1, size) for size in sizes[full:]]
        orders, start = [], 0
        for count, size in shapes:
            keys = hashes(key, first * stream.batch_size, count * size).reshape(count, size) & ~low
            keys |= np.arange(size, dtype=np.uint64)
            keys.sort(axis=1)
            orders.append(
                ((keys & low).astype(np.int64) + (start + size * np.arange(count))[:, None]).ravel()
            )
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
            self._start, self._rows, skip = (
                strand.start,
                self.passes.pool.rows.take(self.passes.indices(page)),
                0,
            )
        return self._rows[skip : skip + strand.length]
