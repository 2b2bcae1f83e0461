"""`WeightedSampler`: rows drawn with replacement.

All draws of an epoch are made first, so each has exactly its weight's chance. They are then sorted
into shuffle windows such that every window has about the same mixture.
"""

import math

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.plan.layout import Layout
from dataprovider.plan.permutation import derive, hashes
from dataprovider.plan.sampled.dealing import BatchList, Job, dealt_by_lanes, evened
from dataprovider.plan.sampled.windows import (
    edges_of_windows,
    ranges,
    shuffle_each,
    shuffled,
    windows_along,
)
from dataprovider.plan.tape import spread

_TOTAL_BITS = 54  # Beside 64 random bits, a total of this size leaves a bias below a thousandth.
_AT_A_TIME = 1 << 20
_HEAVY = 3  # times the weight of an average block
_SHARE_OF_HEAVY_BLOCKS = 4  # They take a quarter of a shuffle window at most.


def running_totals(weights: Array) -> Rows:
    """Turn weights into integers, of which only a weight of 0 gives 0, and add those up."""
    _, exponent = math.frexp(float(weights.max()))
    scaled = np.ldexp(weights.astype(np.float64), -exponent)
    # The sum is rounded to whole numbers first, so that the order of adding cannot change it.
    rough_total = int(np.ceil(scaled * 2.0**30).astype(np.int64).sum())
    np.ldexp(scaled, _TOTAL_BITS + 30 - rough_total.bit_length(), out=scaled)
    totals: Rows = np.ceil(scaled, out=scaled).astype(np.int64)
    totals[(totals == 0) & (weights > 0)] = 1
    return np.cumsum(totals, out=totals)


def plan(totals: Rows, n_rows: int, layout: Layout, job: Job) -> tuple[Array, BatchList]:
    """Return an epoch of `n_rows` draws. `totals` are from `running_totals`."""
    batches = evened(BatchList.of_one_size(n_rows, job), job)
    draws = _ascending_draws(totals, int(batches.sizes.sum()), derive(job.key, "draws"))
    if not layout.windowed or not len(draws):
        return shuffled(draws, derive(job.key, "whole")), batches

    pool = layout.pools[0]
    block_weights = np.diff(totals[pool.edges[1:] - 1], prepend=0)
    block_rows = np.diff(layout.block_of.edges)[pool.blocks]
    heavy = _heavy_blocks(block_weights, block_rows, layout.shuffle_window_rows)
    others = np.setdiff1d(np.flatnonzero(block_weights), heavy)
    room = max(1, layout.shuffle_window_rows - int(block_rows[heavy].sum()))
    n_in_a_lane = max(1, layout.windows(int(block_rows[others].sum()), job.world_size, room))

    edges = draws.searchsorted(pool.edges.astype(draws.dtype))

    def draws_of(blocks: Rows) -> Array:
        return draws.take(ranges(edges[blocks], np.diff(edges)[blocks]))

    # Blocks of like weight make a tape of their own, and each window takes its share of each tape.
    tapes = [shuffled(draws_of(heavy), derive(job.key, "heavy"))]
    magnitudes = np.frexp(block_weights[others])[1] // 2
    for magnitude in np.unique(magnitudes).tolist():
        blocks = others[magnitudes == magnitude]
        key = derive(job.key, "tape", magnitude)
        places = spread(len(blocks), n_in_a_lane * job.world_size, key)
        tapes.append(draws_of(blocks[np.argsort(places, kind="stable")]))

    batches = batches._replace(windows=windows_along(batches.n_batches, job, n_in_a_lane))
    window_edges = edges_of_windows(batches.windows, batches.sizes)
    _merge(tapes, window_edges, out=draws)
    shuffle_each(draws, window_edges, derive(job.key, "windows"))
    return draws, dealt_by_lanes(batches, job.world_size)


def _ascending_draws(totals: Rows, count: int, key: int) -> Array:
    points = np.empty(count, np.int64)
    for start in range(0, count, _AT_A_TIME):
        n_points = min(_AT_A_TIME, count - start)
        points[start : start + n_points] = hashes(key, start, n_points) % np.uint64(totals[-1])
    points.sort()  # Searching is many times as fast then.
    draws = np.empty(count, np.int32)
    for start in range(0, count, _AT_A_TIME):
        some = slice(start, start + _AT_A_TIME)
        draws[some] = totals.searchsorted(points[some], "right")
    return draws


def _heavy_blocks(weights: Rows, block_rows: Rows, window_rows: int) -> Rows:
    """Return the blocks that belong to every window.

    On a tape, each of these would come in a burst, and give much of the epoch at once.
    """
    heaviest_first = np.argsort(-weights, kind="stable")
    is_heavy = weights[heaviest_first] > _HEAVY * (int(weights.sum()) // len(weights))
    fits = block_rows[heaviest_first].cumsum() <= window_rows // _SHARE_OF_HEAVY_BLOCKS
    fits[0] = True
    return np.sort(heaviest_first[is_heavy & fits])


def _merge(tapes: list[Array], edges: Rows, out: Array) -> None:
    """Fill each window of `out` with the next draws of every tape, in proportion to its length."""
    filled_to = edges[:-1].copy()
    room_before = edges.copy()  # what is still free before each edge
    for tape in tapes:
        if len(tape):
            taken_before = room_before * len(tape) // room_before[-1]
            counts = np.diff(taken_before)
            out[ranges(filled_to, counts)] = tape
            filled_to += counts
            room_before -= taken_before
