"""The tape that a sampler takes its samples from, and the shuffle windows along it."""

from itertools import pairwise

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.plan.layout import Layout
from dataprovider.plan.permutation import Cycle, derive
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.plan.sampled.dealing import Job, lanes_of
from dataprovider.plan.tape import spread

MAX_ROWS = 2**31 - 1
"""In the data, and in an epoch. Samples are then counted in four bytes."""

_AT_A_TIME = 1 << 20  # rows, which bounds the arrays on the way
_LOW_HALF = np.uint64(2**32 - 1)


def windows_in_a_lane(layout: Layout, job: Job) -> int:
    """Return 0 if all of the data is one shuffle window, which all ranks share."""
    return layout.windows(layout.pools[0].stored, job.world_size)


def shuffled(items: Array, key: int) -> Array:
    result = np.empty_like(items)
    cycle = Cycle(len(items), key)
    for start in range(0, len(items), _AT_A_TIME):
        stop = min(len(items), start + _AT_A_TIME)
        result[start:stop] = items.take(cycle.first_at(np.arange(start, stop)))
    return result


def shuffle_each(items: Array, edges: Rows, key: int) -> None:
    """Shuffle each stretch between two edges, in place."""
    for number, (start, stop) in enumerate(pairwise(edges.tolist())):
        items[start:stop] = shuffled(items[start:stop], derive(key, number))


def order_by(keys: Array) -> Array:
    """Return a stable `argsort` of keys from 0 to 2^32. This way is several times as fast."""
    packed = keys.astype(np.uint64)
    packed <<= np.uint64(32)
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    packed &= _LOW_HALF
    return packed.astype(np.int32)


def ranges(starts: Rows, lengths: Rows) -> Array:
    """Return `expand(starts, lengths)`, in four bytes for each number."""
    numbers = (starts - edges_of(lengths)[:-1]).astype(np.int32).repeat(lengths)
    numbers += np.arange(len(numbers), dtype=np.int32)
    return numbers


def tape_of(layout: Layout, job: Job, blocks_in_a_run: int = 1) -> Array:
    """Return all samples: block by block in a random order, or shuffled if there is one window.

    Args:
        blocks_in_a_run: So many neighbouring blocks stay together.
    """
    pool = layout.pools[0]
    n_windows = windows_in_a_lane(layout, job) * job.world_size
    if not n_windows:
        return shuffled(np.arange(len(pool), dtype=np.int32), derive(job.key, "whole"))

    # The runs begin elsewhere in each epoch, so that no two blocks are always together.
    phase = derive(job.key, "runs") % blocks_in_a_run
    edges = np.unique(np.concatenate([[0], pool.edges[phase::blocks_in_a_run], [len(pool)]]))
    order = np.argsort(spread(len(edges) - 1, n_windows, derive(job.key, "tape")), kind="stable")
    return ranges(edges[order], np.diff(edges)[order])


def windows_along(n_batches: int, job: Job, n_in_a_lane: int) -> Rows:
    """Return the window of each of some batches that are listed in the order of the tape."""
    if not (n_in_a_lane and n_batches):
        return np.zeros(n_batches, np.int64)
    ranks, steps = lanes_of(n_batches, job.world_size)
    n_steps = -(-n_batches // job.world_size)
    return ranks * n_in_a_lane + steps * n_in_a_lane // n_steps


def edges_of_windows(windows: Rows, sizes: Rows) -> Rows:
    """Return the rows before each window that has a batch, and last all rows. `windows` ascend."""
    heads = np.flatnonzero(np.diff(windows, prepend=-1, append=-1))
    edges: Rows = edges_of(sizes)[heads] if len(windows) else np.zeros(1, np.int64)
    return edges


def places_within(counts: Rows) -> Rows:
    """Return 0 to `count` for each count, one after another."""
    return expand(np.zeros_like(counts), counts)
