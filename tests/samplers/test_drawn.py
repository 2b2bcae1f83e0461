"""What every sampler promises, in drawn mixtures of data, ranks, resumes and shuffle windows."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import dataprovider as dp
from tests.support import chained, draws

DRAWS = draws(64)
KINDS = ["weighted", "group", "sets", "length", "budget", "sum", "rows", "batches"]


@dataclass
class Case:
    seed: int
    kind: str
    n_rows: int
    n_groups: int
    is_sorted: bool
    is_skewed: bool
    compression: str | None
    split: tuple | None
    size: int
    batch_size: int
    world_sizes: list[int]  # before and after a resume
    shuffle_window: str
    drop_last: bool
    even_batches: bool
    epoch: int


def draw_case(random):
    pick = random.choice
    size = pick([1, 2, 4])
    return Case(
        seed=random.randrange(10_000),
        kind=pick(KINDS),
        n_rows=random.randint(150, 900),
        n_groups=pick([4, 5, 30, 120]),
        is_sorted=pick([True, False]),
        is_skewed=pick([True, False]),
        compression=pick([None, "gzip"]),
        split=pick([None, None, (0, 0.7)]),
        size=size,
        batch_size=size * pick([2, 3, 4]),
        world_sizes=[pick([1, 2, 3]), pick([1, 2, 4])],
        shuffle_window=pick(["auto", "1KiB", "6KiB"]),
        drop_last=pick([False, False, True]),
        even_batches=pick([True, True, False]),
        epoch=pick([0, 3]),
    )


CASES = st.randoms(use_true_random=True).map(draw_case)
BUDGET = 40


class Data:
    def __init__(self, case, folder):
        self.case = case
        rng = np.random.default_rng(case.seed)
        chances = rng.random(case.n_groups) ** (4 if case.is_skewed else 0.1)
        self.groups = rng.choice(case.n_groups, case.n_rows, p=chances / chances.sum())
        self.lengths = rng.integers(0, 14, case.n_rows)
        self.weights = rng.random(case.n_rows) ** 8 * rng.integers(2, size=case.n_rows)
        if case.is_sorted:
            for column in (self.groups, self.lengths, self.weights):
                column.sort()
        self.path = folder / "a.h5"
        columns = dict(
            id=np.arange(case.n_rows),
            group=self.groups,
            weight=self.weights,
            length=self.lengths,
            flat=np.arange(case.n_rows).repeat(self.lengths),
        )
        with h5py.File(self.path, "w") as file:
            for name, values in columns.items():
                file.create_dataset(name, data=values, chunks=(8,), compression=case.compression)

    def provider(self, rank=0, world_size=1, **options):
        case = self.case
        ragged = "concat" if case.kind == "sum" else "pad"
        fields = {"id": "id", "x": dp.Field("flat", row_lengths="length", ragged=ragged)}
        usual = dict(
            batch_size=case.batch_size,
            shuffle_window=case.shuffle_window,
            drop_last=case.drop_last,
            even_batches=case.even_batches,
            sampler=self._sampler(),
            n_readers=0,
        )
        source = dp.H5Source(self.path, fields, split=case.split)
        return dp.DataProvider(source, rank=rank, world_size=world_size, **usual | options)

    def _sampler(self):
        return {
            "weighted": dp.WeightedSampler("weight"),
            "group": dp.GroupSampler(dp.Field("group")),
            "sets": dp.GroupSampler(dp.Field("group"), size=self.case.size),
            "length": dp.LengthSampler("x"),
            "budget": dp.LengthSampler("x", budget=BUDGET),
            "sum": dp.LengthSampler("x", budget=BUDGET),
            "rows": lambda rng, epoch: own_rows(epoch),
            "batches": lambda rng, epoch: np.array_split(own_rows(epoch), 11 + epoch),
        }[self.case.kind]

    def ids_of(self, batch):
        """Check all that holds for one batch."""
        case = self.case
        ids = batch.id
        lengths = self.lengths[ids]
        assert 0 < len(ids) <= (case.batch_size if case.kind != "batches" else 100)
        assert np.array_equal(batch.x_length, lengths)
        values = (
            batch.x
            if case.kind == "sum"
            else batch.x[np.arange(batch.x.shape[1]) < lengths[:, None]]
        )
        assert np.array_equal(values, ids.repeat(lengths))
        if case.kind in ("budget", "sum"):
            assert batch.x.size <= BUDGET
        elif case.kind == "weighted":
            assert self.weights[ids].all()
        elif case.kind == "group":
            assert len(set(self.groups[ids])) == 1
        elif case.kind == "sets":
            counts = Counter(self.groups[ids].tolist())
            assert list(counts.values()) == [case.size] * (case.batch_size // case.size)
            for group in counts:
                n_distinct = len(set(ids[self.groups[ids] == group]))
                assert n_distinct == min(case.size, (self.groups[self.all_ids] == group).sum())
        return ids.tolist()


def own_rows(epoch):
    return (np.arange(70 + epoch) * (7 + epoch)) % 50


def in_steps(of_ranks):
    """Return the ranks' batches in the order of their steps."""
    n_steps = max(map(len, of_ranks))
    return [batches[step] for step in range(n_steps) for batches in of_ranks if step < len(batches)]


def check(case, n_readers):
    note(case)
    with tempfile.TemporaryDirectory() as folder:
        data = Data(case, Path(folder))
        with data.provider(sampler=None, shuffle=False, drop_last=False) as plain:
            data.all_ids = np.concatenate([batch.id for batch in plain])
        assume(len(set(data.groups[data.all_ids])) >= 4)
        before, after = case.world_sizes

        whole = []
        states = []
        for rank in range(before):
            with data.provider(rank, before, n_readers=n_readers) as provider:
                provider.set_epoch(case.epoch)
                length = len(provider)
                whole.append([])
                for batch in provider:
                    whole[-1].append(data.ids_of(batch))
                    if len(whole[-1]) == 2:
                        states.append(provider.state_dict())
                assert len(whole[-1]) == length
                following = [data.ids_of(batch) for batch in provider]
                assert following != whole[-1]
                assert case.kind in ("rows", "batches", "budget", "sum") or len(following) == length

        assume(len(whole[-1]) > 3)
        rest = []
        for rank in range(after):
            with data.provider(rank, after) as provider:
                provider.load_state_dict(states[0])
                rest.append([data.ids_of(batch) for batch in provider])

    for of_ranks in (whole, rest):
        n_batches = [len(batches) for batches in of_ranks]
        assert max(n_batches) - min(n_batches) <= (0 if case.even_batches else 1)
    check_epoch(data, chained(in_steps(whole)))
    if before == after:
        assert rest == [batches[2:] for batches in whole]
    resumed = chained(in_steps([batches[:2] for batches in whole]) + in_steps(rest))
    check_epoch(data, resumed)
    if not case.drop_last and case.kind != "sets":
        assert sorted(resumed) == sorted(chained(in_steps(whole)))


def check_epoch(data, ids):
    case = data.case
    assert set(ids) <= set(data.all_ids)
    if case.kind in ("rows", "batches"):
        expected = data.all_ids[own_rows(case.epoch)].tolist()
        assert ids == (expected[: len(ids)] if case.drop_last else expected)
    elif case.drop_last:
        assert case.kind in ("weighted", "sets") or len(set(ids)) == len(ids)
    elif case.kind == "weighted":
        assert len(ids) == len(data.all_ids)
    elif case.kind == "sets":
        assert set(ids) == set(data.all_ids)
    else:
        assert sorted(ids) == data.all_ids.tolist()


def check_unless_nothing_fits(case, n_readers):
    try:
        check(case, n_readers)
    except dp.ConfigError as error:
        # Many tiny groups may make no full batch, or only batches of one row.
        causes = ("drop_last=True leaves no batch", "cannot make the same number")
        assume(not (case.kind == "group" and any(cause in str(error) for cause in causes)))
        raise


@pytest.mark.timeout(3 * DRAWS + 120)
@settings(max_examples=DRAWS)
@given(CASES)
def test_in_the_caller(case):
    check_unless_nothing_fits(case, n_readers=0)


@pytest.mark.slow
@pytest.mark.timeout(3 * DRAWS + 120)
@settings(max_examples=max(1, DRAWS // 16))
@given(CASES)
def test_with_workers(case):
    case.world_sizes[0] = min(2, case.world_sizes[0])
    check_unless_nothing_fits(case, n_readers=2)
