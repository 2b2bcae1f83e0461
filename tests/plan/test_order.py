"""The order against a naive model: lists of rows, counted one at a time."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from dataprovider import ConfigError
from dataprovider.plan import state
from dataprovider.plan.layout import Pool, cut_blocks
from dataprovider.plan.mixing import Comb, ShuffledComb
from dataprovider.plan.permutation import Cycle
from dataprovider.plan.ranges import Locator, Runs, edges_of
from dataprovider.plan.stream import Stream
from dataprovider.plan.weighted import schedule_of
from tests.plan.world import World, batches, flat
from tests.support import draws

files = st.lists(st.integers(0, 150), min_size=1, max_size=4).filter(sum)
windows = st.sampled_from(["auto", 8, 40, 100])
shuffles = st.sampled_from([True, True, "once", False])
weights = st.lists(st.sampled_from([1, 2, 10, 0.1, 0.7, 0.003]), min_size=1, max_size=5)


def ranks_of(world, batch_size, world_size):
    try:
        return [world.order(batch_size, rank, world_size) for rank in range(world_size)]
    except ConfigError:
        assume(False)


def naive_sizes(rows, world_size, batch_size, drop_last, even):
    sizes = []
    for rank in range(world_size):
        own = len(range(rank, rows, world_size))
        sizes.append(
            [batch_size] * (own // batch_size)
            + [own % batch_size] * bool(own % batch_size and not drop_last)
        )
    for own in sizes if even else ():
        if drop_last:
            del own[len(sizes[-1]) :]
        elif len(own) < len(sizes[0]):
            if not own or own[-1] == 1:
                return None
            own[-1:] = [own[-1] - 1, 1]
    return sizes


@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 9), st.booleans(), st.booleans())
@settings(max_examples=draws(400))
def test_batch_sizes_match_the_model(rows, world_size, batch_size, drop_last, even):
    world = World([rows], drop_last=drop_last, even_batches=even)
    if (expected := naive_sizes(rows, world_size, batch_size, drop_last, even)) is None:
        with pytest.raises(ConfigError, match=r"drop_last.*even_batches=False"):
            world.order(batch_size, 0, world_size)
        return
    got = [batches(world.order(batch_size, rank, world_size), 1) for rank in range(world_size)]
    assert [[len(batch) for batch in own] for own in got] == expected
    assert max(Counter(flat(batch for own in got for batch in own)).values(), default=1) == 1


@given(
    files,
    windows,
    st.integers(1, 9),
    shuffles,
    st.integers(1, 20),
    st.integers(1, 5),
    st.none() | st.integers(1, 700),
    st.booleans(),
)
@settings(max_examples=draws(300))
def test_no_row_comes_again_until_all_have_come(
    files, window, chunk, shuffle, batch_size, world_size, size, thin
):
    keep = np.arange(sum(files)) % 3 != 1 if thin else None
    world = World(files, window=window, chunk=chunk, shuffle=shuffle, epoch_size=size, keep=keep)
    ranks, seen = (
        ranks_of(world, batch_size, world_size),
        Counter(dict.fromkeys(world.rows.tolist(), 0)),
    )
    for epoch in range(4):
        rows = flat(batch for order in ranks for batch in batches(order, epoch))
        seen.update(rows)
        assert len(rows) == (size or len(world.rows))
        assert len(seen) == len(world.rows) and max(seen.values()) - min(seen.values()) <= 1
        if not shuffle:
            assert rows == np.resize(world.rows, (epoch + 1) * len(rows))[-len(rows) :].tolist()
        if shuffle == "once" and size is None:
            assert rows == flat(batch for order in ranks for batch in batches(order, 0))


def weighted_world(weights, rows, sort, **options):
    labels = np.append(
        np.random.default_rng(rows).integers(len(weights), size=rows), np.arange(len(weights))
    )
    labels = np.sort(labels) if sort else labels
    return World([len(labels)], labels=labels, weights=weights, **options), labels


@given(
    weights,
    st.integers(0, 300),
    windows,
    shuffles,
    st.integers(1, 30),
    st.integers(1, 4),
    st.none() | st.integers(1, 300),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=draws(300))
# one rank's last batch is full, the other's short
@example([1, 2, 10], 60, "auto", True, 32, 2, None, False, False)
def test_weighted_batches_hold_their_shares(
    weights, rows, window, shuffle, batch_size, world_size, size, in_step, drop
):
    options = dict(window=window, shuffle=shuffle, epoch_size=size, in_step=in_step, drop_last=drop)
    world, labels = weighted_world(weights, rows, not in_step, **options)
    ranks, seen = ranks_of(world, batch_size, world_size), np.zeros(len(labels), int)
    for epoch in range(4):
        got = [batch for order in ranks for batch in batches(order, epoch)]
        assert drop or sum(map(len, got)) == (size or len(labels))
        for batch in got:
            shares = len(batch) * np.array(weights) / sum(weights)
            assert (
                abs(np.bincount(labels[batch], minlength=len(weights)) - shares) < 1 + 1e-6
            ).all()
            np.add.at(seen, batch, 1)
        if not (world.layout.in_step and shuffle):
            assert all(np.ptp(seen[group]) <= 1 for group in world.groups)


@given(
    weights,
    st.integers(20, 400),
    windows,
    shuffles,
    st.integers(1, 20),
    st.integers(1, 3),
    st.booleans(),
    st.none() | st.integers(1, 200),
)
@settings(max_examples=draws(300))
def test_without_wrapping_an_epoch_repeats_no_row(
    weights, rows, window, shuffle, batch_size, world_size, in_step, size
):
    options = dict(
        window=window, shuffle=shuffle, in_step=in_step, wrap_examples=False, epoch_size=size
    )
    world, labels = weighted_world(weights, rows, not in_step, **options)
    ranks = ranks_of(world, batch_size, world_size)
    for epoch in range(2):
        rows = flat(batch for order in ranks for batch in batches(order, epoch))
        assert rows and len(set(rows)) == len(rows)
    if size is None:
        following = ranks[0].schedule._comb(batch_size).counts(ranks[0].schedule.length(0))[0]
        assert (
            np.bincount(labels[rows], minlength=len(weights)) + world_size * following
            > world.rules.class_rows
        ).any()


@given(
    st.just([]) | weights,
    windows,
    st.integers(1, 20),
    st.integers(1, 3),
    st.booleans(),
    st.integers(0, 10**6),
    st.randoms(),
)
def test_a_batch_is_the_same_however_it_is_reached(
    weights, window, batch_size, world_size, in_step, epoch, random
):
    world = (
        weighted_world(weights, 200, False, window=window, in_step=in_step)[0]
        if weights
        else World([203], window=window)
    )
    whole, alone = (ranks_of(world, batch_size, world_size)[-1] for _ in range(2))
    expected = batches(whole, epoch)
    for index in random.sample(range(len(expected)), len(expected)):
        assert np.array_equal(alone.batches(epoch, index, 1, fresh=True).rows, expected[index])


stages = st.lists(
    st.tuples(st.integers(1, 5), st.integers(2, 9), st.integers(0, 12)), min_size=2, max_size=5
)


@given(st.integers(30, 300), windows, shuffles, st.none() | st.integers(20, 500), stages)
@settings(max_examples=draws(400))
def test_changing_the_world_loses_and_repeats_nothing(rows, window, shuffle, size, stages):
    world = World([rows], window=window, shuffle=shuffle, epoch_size=size, even_batches=False)
    saved, seen, delivered = None, np.zeros(rows, int), 0
    for number, (world_size, batch_size, steps) in enumerate(stages):
        places = [(Stream(0, batch_size, rank, world_size), 0, 0) for rank in range(world_size)]
        if saved:
            places = [
                state.resume(state.parse(saved), world.rules, stream) for stream, _, _ in places
            ]
        streams, (_, epoch, batch) = [stream for stream, _, _ in places], places[0]
        while steps or batch or streams[0].detour.history if number == len(stages) - 1 else steps:
            for order in map(world.follow, streams):
                if batch < order.schedule.length(epoch):
                    got = order.batches(epoch, batch, 1).rows
                    np.add.at(seen, got, 1)
                    delivered += len(got)
            batch, steps = batch + 1, max(0, steps - 1)
            if batch >= schedule_of(world.rules, streams[0]).length(epoch):
                epoch, batch = epoch + 1, 0
                streams = [
                    schedule_of(world.rules, stream).at_start_of(epoch) for stream in streams
                ]
                assert delivered == epoch * (size or rows) and np.ptp(seen) <= 1
        saved = state.save({}, streams[0], epoch, batch)


@given(weights, st.integers(1, 3000), st.integers(0, 3000))
def test_the_closed_form_equals_counting(weights, batch_size, count):
    comb = Comb([Fraction(weight) for weight in weights], batch_size)
    assert np.array_equal(comb.used(count), comb.counts(0, count).sum(axis=0))


@given(
    weights,
    st.integers(1, 40),
    st.integers(1, 12),
    st.integers(0, 3000),
    st.integers(1, 200),
    st.booleans(),
)
def test_a_shuffled_comb_keeps_the_shares_and_has_a_closed_form(
    weights, times, batch_size, turns, count, vary
):
    weights = weights * times
    turns *= not vary
    plain = ShuffledComb([Fraction(weight) for weight in weights], batch_size, key=5, turns=turns)
    comb = plain.varied(1, count) if vary else plain
    counts = comb.counts(0, count)
    assert (counts.sum(axis=1) == batch_size).all()
    assert (abs(counts - batch_size * np.divide(weights, sum(weights))) < 1 + 1e-6).all()
    assert np.array_equal(plain.used(count), counts.sum(axis=0))
    assert np.array_equal(comb.used(count // 2), counts[: count // 2].sum(axis=0))


@pytest.mark.parametrize("size", [1, 2, 7, 4096, 4097, 65536, 100_003])
def test_each_round_of_a_cycle_is_a_new_permutation(size):
    first, second = Cycle(size, 1).take(0, 2 * size).reshape(2, size)
    assert np.array_equal(np.sort(first), np.arange(size)) and np.array_equal(
        np.sort(second), np.arange(size)
    )
    assert size < 7 or not np.array_equal(first, second)


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=40).filter(sum))
def test_the_locator_equals_a_binary_search(lengths):
    edges = edges_of(lengths)
    numbers = np.random.default_rng(0).integers(edges[-1], size=3000)
    assert np.array_equal(Locator(edges)(numbers), np.searchsorted(edges, numbers, "right") - 1)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 30)), min_size=1, max_size=8),
    st.integers(1, 12),
)
def test_a_pool_of_runs_equals_a_pool_of_its_rows(gaps_and_lengths, block_rows):
    edges = np.cumsum(np.ravel(gaps_and_lengths))
    runs = Runs(edges[::2], edges[1::2] - edges[::2])
    block_of = cut_blocks(edges[-1:], np.array([1]), block_rows)
    short, listed = Pool.of(runs, block_of), Pool.of(runs.take(np.arange(len(runs))), block_of)
    assert np.array_equal(short.blocks, listed.blocks) and np.array_equal(short.edges, listed.edges)


def test_a_batch_size_beyond_the_data_costs_nothing():
    (batch,) = batches(weighted_world([1, 2], 98, True)[0].order(1 << 30), 0)
    assert len(batch) == 100
