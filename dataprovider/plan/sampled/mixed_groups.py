"""`GroupSampler(by, size=K)`: each batch has K rows from each of P different groups.

K rows of one group are a *set*. The steps are these:

1. Each group gets a number of sets: enough for all of its rows, and more if batches must be filled.
2. Each set goes to the shuffle window where its rows are, as far as no window gets more sets of one
   group than it has batches.
3. The rows that a group has in a window are shuffled among its sets there.
4. The sets of a window are mixed into batches.
"""

from itertools import pairwise

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.plan.layout import Layout
from dataprovider.plan.permutation import derive, hashes
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.plan.sampled.dealing import BatchList, Job, dealt_by_lanes
from dataprovider.plan.sampled.groups import Lineup, line_up, shuffled_within
from dataprovider.plan.sampled.windows import (
    edges_of_windows,
    order_by,
    places_within,
    ranges,
    shuffled,
    windows_along,
    windows_in_a_lane,
)

_TRADES = 8  # Each parts half of the groups that are still together from the first layout.
_SETS_AT_A_TIME = 1 << 16


def plan(groups: Array, size: int, layout: Layout, job: Job) -> tuple[Array, BatchList]:
    """There must be at least as many groups as a batch has sets."""
    lineup = line_up(groups, layout, job, size)
    width = job.batch_size // size
    needed = -(-lineup.counts // size)
    n_batches = max(-(-int(needed.sum()) // width), int(needed.max()))
    if job.even_batches:
        n_batches += -n_batches % job.world_size
    n_sets = _filled_up(needed, n_batches, width, derive(job.key, "more"))

    windows = windows_along(n_batches, job, windows_in_a_lane(layout, job))
    batch_edges = edges_of_windows(windows, np.ones(n_batches, np.int64))
    group_of_set = np.arange(len(n_sets), dtype=np.int32).repeat(n_sets)
    window_of_set = _windows_of_sets(lineup, n_sets, group_of_set, np.diff(batch_edges), width)
    rows_of_set = _rows_of_sets(lineup, n_sets, group_of_set, window_of_set, size, job.key)

    sets = order_by(window_of_set)
    for number, (first, stop) in enumerate(pairwise((batch_edges * width).tolist())):
        key = derive(job.key, "mix", number)
        sets[first:stop] = _mixed(sets[first:stop], group_of_set, width, key).ravel()
    batches = BatchList.end_to_end(np.full(n_batches, job.batch_size))._replace(windows=windows)
    return rows_of_set[sets].ravel(), dealt_by_lanes(batches, job.world_size)


def _filled_up(needed: Rows, n_batches: int, width: int, key: int) -> Rows:
    """Share out the sets that fill all batches. No group has more than one in each batch."""
    n_lacking = n_batches * width - int(needed.sum())
    room = n_batches - needed
    low = 0
    high = n_batches
    while low < high:  # Find the most that every group can get, as far as it has room.
        middle = (low + high + 1) // 2
        if int(np.minimum(room, middle).sum()) <= n_lacking:
            low = middle
        else:
            high = middle - 1
    more = np.minimum(room, low)
    candidates = shuffled(np.flatnonzero(room > low), key)
    more[candidates[: n_lacking - int(more.sum())]] += 1
    n_sets: Rows = needed + more
    return n_sets


def _windows_of_sets(
    lineup: Lineup, n_sets: Rows, group_of_set: Array, window_batches: Rows, width: int
) -> Array:
    """Fill one window after another with the sets that come first on the tape."""
    window_of_set = np.full(len(group_of_set), len(window_batches) - 1, np.int32)
    if len(window_batches) == 1:
        return window_of_set
    place_in_group = places_within(n_sets)
    middles = (2 * place_in_group + 1) * lineup.counts[group_of_set] // (2 * n_sets[group_of_set])
    along_the_tape = order_by(lineup.positions[lineup.firsts[group_of_set] + middles])

    first_sets = edges_of(n_sets)[:-1]
    n_placed = np.zeros(len(n_sets), np.int64)
    large_groups = np.flatnonzero(n_sets > window_batches[-1])
    n_later_batches = int(window_batches.sum())
    waiting = along_the_tape[:0]
    n_seen = 0
    for window, n_batches in enumerate(window_batches[:-1].tolist()):
        n_later_batches -= n_batches
        # These sets cannot wait, since their group has one for each later batch too.
        n_urgent = (n_sets[large_groups] - n_placed[large_groups] - n_later_batches).clip(0)
        urgent = expand(first_sets[large_groups] + n_placed[large_groups], n_urgent)
        is_waiting = window_of_set[waiting] > window
        window_of_set[urgent] = window

        waiting = waiting[is_waiting]
        n_wanted = n_batches * width - len(urgent)
        while True:
            fits = place_in_group[waiting] - n_placed[group_of_set[waiting]] < n_batches
            candidates = waiting[fits & (window_of_set[waiting] > window)]
            if len(candidates) >= n_wanted:
                break
            assert n_seen < len(along_the_tape)
            n_more = max(n_batches * width, len(waiting))
            waiting = np.append(waiting, along_the_tape[n_seen : n_seen + n_more])
            n_seen += n_more
        window_of_set[candidates[:n_wanted]] = window
        np.add.at(n_placed, group_of_set[np.append(urgent, candidates[:n_wanted])], 1)
    return window_of_set


def _rows_of_sets(
    lineup: Lineup, n_sets: Rows, group_of_set: Array, window_of_set: Array, size: int, key: int
) -> Array:
    """Return the samples of each set, as (sets, size). Only a smaller group repeats any there."""
    # A *share* is the sets that one group has in one window, with their part of its rows.
    is_head = (np.diff(group_of_set, prepend=-1) != 0) | (np.diff(window_of_set, prepend=-1) != 0)
    heads = np.flatnonzero(is_head)
    sets_in_share = np.diff(heads, append=len(group_of_set))
    groups = group_of_set[heads]
    counts = lineup.counts[groups]
    sets_before = heads - edges_of(n_sets)[groups]
    starts = sets_before * counts // n_sets[groups]
    stops = (sets_before + sets_in_share) * counts // n_sets[groups]
    # A share with too few rows for one set borrows those next to it.
    lengths = np.maximum(stops - starts, np.minimum(size, counts))
    starts = np.minimum(starts, counts - lengths)

    samples = lineup.samples.take(ranges(lineup.firsts[groups] + starts, lengths))
    samples = shuffled_within(samples, lengths, derive(key, "within"))
    n_slots = sets_in_share * size
    places = ranges(np.zeros_like(n_slots), n_slots)
    places %= lengths.astype(np.int32).repeat(n_slots)
    places += edges_of(lengths)[:-1].astype(np.int32).repeat(n_slots)
    return samples.take(places).reshape(-1, size)


def _mixed(sets: Array, group_of_set: Array, width: int, key: int) -> Array:
    """Return ascending sets as (batches, width), with no group twice in a batch."""
    heads = np.flatnonzero(np.diff(group_of_set[sets], prepend=-1))
    order = shuffled(np.arange(len(heads)), derive(key, "groups"))
    by_group = sets.take(ranges(heads[order], np.diff(heads, append=len(sets))[order]))
    # Laid out column by column, the sets of a group fall into different batches.
    batches = np.ascontiguousarray(by_group.reshape(width, -1).T)

    n_pairs = len(batches) // 2
    step = max(1, _SETS_AT_A_TIME // width)
    for trade in range(_TRADES):
        batches = batches[shuffled(np.arange(len(batches)), derive(key, "pairs", trade))]
        pairs = batches[: 2 * n_pairs].reshape(n_pairs, 2 * width)
        for start in range(0, n_pairs, step):
            _trade(pairs[start : start + step], group_of_set, derive(key, "trade", trade, start))
    return batches


def _trade(pairs: Array, group_of_set: Array, key: int) -> None:
    """Deal the sets of two batches out anew. A group that both have stays in both."""
    pairs.sort(axis=1)
    groups = group_of_set.take(pairs)
    is_in_both = groups[:, 1:] == groups[:, :-1]
    tickets = (hashes(key, 0, pairs.size) >> np.uint64(34)).astype(np.int64).reshape(pairs.shape)
    tickets += 1
    tickets[:, :-1][is_in_both] = 0
    tickets[:, 1:][is_in_both] = 2**30 + 1
    tickets <<= 32
    tickets |= pairs
    tickets.sort(axis=1)
    pairs[...] = tickets & (2**32 - 1)
