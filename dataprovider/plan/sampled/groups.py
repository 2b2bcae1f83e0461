"""`GroupSampler(by)`: each batch has rows of one group.

A group's rows are cut into batches in the order of the tape, so only its last batch is short. Each
batch belongs to the shuffle window of its middle row. A group with too few rows in a window thus
reaches into other windows, which costs speed and never changes what a batch is.
"""

from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.plan.layout import Layout
from dataprovider.plan.permutation import derive
from dataprovider.plan.ranges import edges_of
from dataprovider.plan.sampled.dealing import BatchList, Job, evened, shuffled_and_dealt
from dataprovider.plan.sampled.windows import (
    order_by,
    places_within,
    shuffled,
    tape_of,
    windows_along,
    windows_in_a_lane,
)

_MAX_BLOCKS_IN_A_RUN = 8
_MIN_RUNS_IN_A_WINDOW = 24
_BLOCKS_FOR_A_GROUP = 24  # in a window. With fewer, many of its blocks would be needed twice.


class Lineup(NamedTuple):
    """All samples by group, and within each group in the order of the tape."""

    samples: Array
    positions: Array  # of each of those on the tape
    counts: Rows  # of each group

    @property
    def firsts(self) -> Rows:
        return edges_of(self.counts)[:-1]


def line_up(groups: Array, layout: Layout, job: Job, rows_at_a_time: int) -> Lineup:
    """`groups` has a number from 0 on for each sample. So many rows of a group come together."""
    counts = np.bincount(groups)
    tape = tape_of(layout, job, _blocks_in_a_run(groups, len(counts), layout, rows_at_a_time))
    positions = order_by(groups.take(tape))
    return Lineup(tape.take(positions), positions, counts)


def _blocks_in_a_run(groups: Array, n_groups: int, layout: Layout, rows_at_a_time: int) -> int:
    """If the data is sorted by many groups, their blocks stay together.

    Rows that are left over at the end of a block would otherwise wait for a far window.
    """
    pool = layout.pools[0]
    if not layout.windowed:
        return 1
    is_sorted = 2 * np.count_nonzero(groups[1:] != groups[:-1]) < len(groups)
    in_a_window = len(pool.blocks) * layout.shuffle_window_rows // pool.stored
    blocks_at_a_time = -(-rows_at_a_time * len(pool.blocks) // len(pool))
    if not is_sorted or n_groups * blocks_at_a_time * _BLOCKS_FOR_A_GROUP <= in_a_window:
        return 1
    most = _MAX_BLOCKS_IN_A_RUN * blocks_at_a_time
    return max(1, min(most, in_a_window // _MIN_RUNS_IN_A_WINDOW))


def shuffled_within(samples: Array, lengths: Rows, key: int) -> Array:
    """Shuffle each of very many stretches, which have these lengths."""
    stretch_of = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    places = shuffled(np.arange(len(samples), dtype=np.int32), key)
    return samples.take(places.take(order_by(stretch_of.take(places))))


def plan(groups: Array, layout: Layout, job: Job) -> tuple[Array, BatchList]:
    lineup = line_up(groups, layout, job, job.batch_size)
    n_batches = -(-lineup.counts // job.batch_size)
    if job.drop_last:
        n_batches = lineup.counts // job.batch_size
    skipped = places_within(n_batches) * job.batch_size
    sizes = np.minimum(job.batch_size, lineup.counts.repeat(n_batches) - skipped)
    batches = BatchList(lineup.firsts.repeat(n_batches) + skipped, sizes, np.zeros_like(sizes))
    batches = evened(batches, job, drops_any=True)

    samples = lineup.samples
    if n_in_a_lane := windows_in_a_lane(layout, job):
        along_the_tape = np.argsort(lineup.positions[batches.starts + batches.sizes // 2])
        batches.windows[along_the_tape] = windows_along(batches.n_batches, job, n_in_a_lane)
        # The rows that a group has in one window are shuffled among its batches there.
        window_starts = batches.starts[np.diff(batches.windows, prepend=-1) != 0]
        edges = np.union1d(edges_of(lineup.counts), window_starts)
        samples = shuffled_within(samples, np.diff(edges), derive(job.key, "within"))
    return samples, shuffled_and_dealt(batches, job)
