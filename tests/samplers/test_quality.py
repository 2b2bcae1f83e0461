"""Statistics of the samplers' plans, the blocks that they need, and their pinned results."""

import itertools
import zlib
from collections import Counter

import numpy as np
import pytest

from dataprovider.plan.layout import Layout, Pool
from dataprovider.plan.ranges import Locator, Runs
from dataprovider.plan.sampled.epochs import Plans
from dataprovider.plan.stream import Rules, Sampling, Stream

N_ROWS = 128_000
BLOCK_ROWS = 50
RNG = np.random.default_rng(0)
LOG_NORMAL = RNG.lognormal(5, 1, N_ROWS).clip(1, 4096).astype(np.int64)
WEIGHTED = Sampling("weighted", "")
ONE_GROUP = Sampling("group", "")
SETS = Sampling("group", "", size=4)
LENGTH = Sampling("length", "")
BUDGET = Sampling("length", "", budget=16_384)
SUM = Sampling("length", "", budget=16_384, is_sum=True)


def planned(sampling, keys, n_windows=1, batch_size=32, world_size=1, epoch=0):
    """Return each rank's batches, and their windows."""
    n_rows = len(keys)
    block_of = Locator(np.append(np.arange(0, n_rows, BLOCK_ROWS), n_rows))
    pool = Pool.of(Runs(np.array([0]), np.array([n_rows])), block_of)
    layout = Layout(block_of, [pool], n_rows // n_windows, 1, in_step=False)
    rules = Rules(True, False, True, True, None, n_rows, (), (), layout.windowed, sampling=sampling)
    plan = Plans(layout, rules, lambda: keys).of(Stream(0, batch_size, 0, world_size), epoch)
    batches = [
        plan.samples[start : start + size] for start, size, _ in zip(*plan.batches, strict=True)
    ]
    of_ranks = [batches[rank::world_size] for rank in range(world_size)]
    return of_ranks, [plan.batches.windows[rank::world_size] for rank in range(world_size)]


@pytest.mark.parametrize("n_windows", [1, 10])
@pytest.mark.parametrize("share_of_rows", [0.0002, 0.01, 0.05, 0.3])
def test_weights_hold_in_each_stretch_of_sorted_data(n_windows, share_of_rows):
    n_heavy = int(N_ROWS * share_of_rows)
    weights = np.repeat(
        [0, 1 / (N_ROWS - n_heavy - 999), 1 / n_heavy], [999, N_ROWS - n_heavy - 999, n_heavy]
    )
    for batches in planned(WEIGHTED, weights, n_windows, world_size=2)[0]:
        rows = np.concatenate(batches)
        assert rows.min() >= 999
        shares = (rows >= N_ROWS - n_heavy).reshape(20, -1).mean(axis=1)
        assert abs(shares - 0.5).max() < 0.05 and abs(shares.mean() - 0.5) < 0.015


@pytest.mark.parametrize("n_windows", [1, 10])
def test_each_row_is_drawn_by_its_weight_and_with_replacement(n_windows):
    weights = np.arange(N_ROWS) % 4 * 1e-30
    counts = np.bincount(
        np.concatenate(planned(WEIGHTED, weights, n_windows)[0][0]), minlength=N_ROWS
    )
    by_weight = counts.reshape(-1, 4)
    expected = np.arange(4) / 1.5
    assert np.allclose(by_weight.mean(axis=0), expected, rtol=0.03)
    assert np.allclose(by_weight.var(axis=0), expected, rtol=0.06)  # as for Poisson's law


@pytest.mark.parametrize("n_windows", [1, 10])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_groups_meet_at_random(n_windows, is_sorted):
    groups = np.arange(N_ROWS) * 20 // N_ROWS
    if not is_sorted:
        groups = np.random.default_rng(1).permutation(groups)
    (batches,), _ = planned(SETS, groups, n_windows, batch_size=16)
    meetings = Counter()
    for batch in batches:
        meetings.update(itertools.combinations(np.unique(groups[batch]).tolist(), 2))
    counts = np.array(list(meetings.values()))
    assert len(counts) == 190
    assert counts.std() < (1.3 if n_windows == 1 or not is_sorted else 2.5) * counts.mean() ** 0.5


@pytest.mark.parametrize("sampling", [ONE_GROUP, SETS])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_each_stretch_beyond_the_window_has_groups_from_all_over(sampling, is_sorted):
    groups = np.arange(N_ROWS) // 200
    if not is_sorted:
        groups = np.random.default_rng(1).permutation(groups)
    (batches,), _ = planned(sampling, groups, n_windows=10)
    for start in range(0, len(batches) - 100, 100):
        met = np.unique(groups[np.concatenate(batches[start : start + 100])])
        assert len(met) >= 30 and len(np.unique(met // 160)) == 4


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize(
    ("sampling", "keys"),
    [
        (WEIGHTED, LOG_NORMAL),
        (WEIGHTED, np.sort(LOG_NORMAL)),
        (ONE_GROUP, RNG.integers(5, size=N_ROWS)),
        (ONE_GROUP, np.arange(N_ROWS) // 777),
        (SETS, RNG.integers(100, size=N_ROWS)),
        (SETS, np.arange(N_ROWS) // 23),
        (LENGTH, LOG_NORMAL),
        (BUDGET, LOG_NORMAL),
    ],
)
def test_a_block_is_needed_in_about_one_window(sampling, keys, world_size):
    n_needs = 0
    for batches, windows in zip(*planned(sampling, keys, 10, 32, world_size), strict=True):
        rows = np.concatenate(batches)
        window_of_row = windows.repeat(list(map(len, batches)))
        assert (np.diff(windows) >= 0).all()
        # A block that the window before has needed too is still in the cache.
        blocks = [set(rows[window_of_row == window] // BLOCK_ROWS) for window in np.unique(windows)]
        n_needs += sum(len(now - before) for before, now in itertools.pairwise([set(), *blocks]))
        assert max(map(len, blocks)) <= 1.5 * N_ROWS / BLOCK_ROWS / 10
    assert n_needs <= 1.2 * N_ROWS / BLOCK_ROWS


@pytest.mark.parametrize("n_windows", [1, 4])
@pytest.mark.parametrize("sampling", [LENGTH, BUDGET, SUM])
def test_lengths_leave_little_padding_and_ranks_of_like_cost(sampling, n_windows):
    batch_size = 1024 if sampling.budget else 32
    of_ranks, _ = planned(sampling, LOG_NORMAL, n_windows, batch_size, world_size=3)
    padded = np.array([[len(b) * LOG_NORMAL[b].max() for b in batches] for batches in of_ranks])
    filled = np.array([[LOG_NORMAL[batch].sum() for batch in batches] for batches in of_ranks])
    costs = filled if sampling.is_sum else padded
    assert filled.sum() > 0.95 * costs.sum()
    assert costs.max(axis=0).sum() < 1.05 * costs.mean(axis=0).sum()
    if sampling.budget:
        assert costs.max() <= sampling.budget and filled.mean() > 0.9 * sampling.budget
    longest = [LOG_NORMAL[batch].max() for batch in of_ranks[0]]
    assert abs(np.corrcoef(np.log(longest[1:]), np.log(longest[:-1]))[0, 1]) < 0.15


def test_epochs_differ_in_their_batches_and_not_in_their_number():
    lengths = np.tile(LOG_NORMAL, 4)
    epochs = [planned(BUDGET, lengths, 4, 1024, epoch=epoch)[0][0] for epoch in range(4)]
    assert len(set(map(len, epochs))) == 1
    first, second = ({frozenset(batch.tolist()) for batch in batches} for batches in epochs[:2])
    assert len(first & second) < 0.02 * len(first)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    "sampling", [BUDGET, SUM, Sampling("length", "", budget=4096)], ids=["pad", "sum", "tight"]
)
def test_small_windows_give_every_epoch_as_many_batches(sampling, world_size):
    lengths = LOG_NORMAL[:12_000]
    counts = set()
    for epoch in range(12):
        of_ranks, _ = planned(sampling, lengths, 8, 1024, world_size, epoch)
        counts.update(map(len, of_ranks))
        batches = list(itertools.chain(*of_ranks))
        assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(len(lengths)))
        for batch in batches:
            cost = lengths[batch].sum() if sampling.is_sum else len(batch) * lengths[batch].max()
            assert cost <= sampling.budget
    assert len(counts) == 1


PINNED = {
    "weighted": (WEIGHTED, (4250179871, 939384340)),
    "one group": (ONE_GROUP, (1952514898, 2459249496)),
    "sets": (SETS, (3583772379, 2532050462)),
    "length": (LENGTH, (3273851528, 2314122537)),
    "budget": (BUDGET, (3879854747, 252377455)),
    "sum": (SUM, (2097441520, 3552247745)),
}


@pytest.mark.parametrize("name", PINNED)
def test_the_orders_never_change(name):
    """Saved states depend on them."""
    sampling, pinned = PINNED[name]
    keys = np.arange(20_000) ** 2 % 499
    if sampling.kind == "group":
        keys = np.arange(20_000) // 90
    checksums = []
    for n_windows in (1, 3):
        of_ranks, _ = planned(sampling, keys, n_windows, 48, world_size=2, epoch=1)
        numbers = [np.append(batch, -1) for batches in of_ranks for batch in batches]
        checksums.append(zlib.crc32(np.concatenate(numbers).astype("<i8")))
    assert tuple(checksums) == pinned
