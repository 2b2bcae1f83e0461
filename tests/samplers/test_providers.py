"""Samplers with each kind of source, with the service, and with bad input."""

import itertools
import os
import pickle
import random
import signal

import h5py
import numpy as np
import pytest

import dataprovider as dp
from dataprovider.catalog.scan import Scan
from dataprovider.coordinator import sizing
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.files.resources import Resources
from dataprovider.options import Options
from tests.support import chained, cli, frozen, joined, numbered, row_numbers, workers_of, write

N_ROWS = 60
LENGTHS = np.arange(N_ROWS) * 7 % 10 + 1
ROWS = [np.full(length, row, "i4") for row, length in enumerate(LENGTHS)]


def source_of(kind, folder):
    """Each row has its number `id`, a `weight`, a `group` and a ragged `x`."""
    ids = np.arange(N_ROWS)
    columns = dict(id=ids, weight=(ids % 3 == 0) * 1.0, group=ids % 5)
    items = [
        {name: values[row] for name, values in columns.items()} | {"x": ROWS[row]} for row in ids
    ]
    if kind == "dataset":
        return dp.DatasetSource(items, ragged="pad")
    if kind == "text":
        (folder / "a.txt").write_text("".join(f"{row}\n" for row in ids))
        return dp.TextSource(folder / "a.txt", lambda line: [items[int(line)]])
    if kind == "store":
        store = dp.SampleStore(folder / "store")
        store.add("set", items)
        return store.source("set", ragged="pad")
    for half in (0, 1):
        with h5py.File(folder / f"{half}.h5", "w") as file:
            rows = slice(30 * half, 30 * half + 30)
            file.update({name: values[rows] for name, values in columns.items()})
            file.create_dataset("x", (30,), h5py.vlen_dtype("i4"))[...] = np.array(
                ROWS[rows], object
            )
            file["row"] = np.arange(30)
    fields = {name: name for name in columns}
    fields["x"] = dp.Field("x", index="row") if kind == "join" else "x"
    return dp.H5Source(folder / "*.h5", fields, concatenate=kind == "series")


@pytest.mark.parametrize("kind", ["hdf5", "series", "join", "dataset", "text", "store"])
def test_every_kind_of_source(tmp_path, kind):
    source = source_of(kind, tmp_path)

    def epoch(sampler):
        with dp.DataProvider(source, batch_size=6, sampler=sampler, n_readers=0) as provider:
            return list(provider)

    assert set(joined(epoch(dp.WeightedSampler("weight")), "id") % 3) == {0}
    only_one = dp.WeightedSampler(np.arange(N_ROWS) == 41)
    if kind != "store":
        assert set(joined(epoch(only_one), "id")) == {41}
    by_group = epoch(dp.GroupSampler(dp.Field("group")))
    assert [len(set(batch.group)) for batch in by_group] == [1] * 10
    for sampler in (dp.LengthSampler("x"), dp.GroupSampler("shape")):
        batches = epoch(sampler)
        assert sorted(joined(batches, "id")) == list(range(N_ROWS))
        assert all((batch.x == batch.id[:, None]).all() for batch in batches)
    assert joined(epoch(lambda rng, epoch: [59, 0, 0, 31]), "id").tolist() == [59, 0, 0, 31]


def test_files_classes_and_shapes_that_differ_by_file(tmp_path):
    for number, width in enumerate([2, 3, 2]):
        write(tmp_path / f"{number}.h5", x=np.full((10, width), number), y=np.arange(10) % 2)
    source = dp.H5Source(tmp_path, dp.Field("x", ragged="pad"), label="y")

    def epoch(by):
        return list(dp.DataProvider(source, batch_size=5, sampler=dp.GroupSampler(by), n_readers=0))

    assert [len(set(batch.x.ravel())) for batch in epoch("file")] == [1] * 6
    assert [len(set(batch.class_index)) for batch in epoch("class")] == [1] * 6
    assert {frozenset(batch.x.ravel()) for batch in epoch("shape")} >= {
        frozenset([0, 2]),
        frozenset([1]),
    }
    assert all(len(set(batch.x_length)) == 1 for batch in epoch("shape"))


def test_an_array_runs_through_all_sources(tmp_path):
    for first in (0, 10, 20):
        write(tmp_path / f"{first:02}.h5", id=np.arange(first, first + 10))
    sources = [
        dp.H5Source(tmp_path / "[01]0.h5", {"id": dp.Field("id", window=2)}),
        dp.DatasetSource([{"id": np.array([row, row])} for row in range(100, 105)]),
        dp.H5Source(tmp_path / "20.h5", {"id": dp.Field("id", window=2)}, stride=2),
    ]
    stored = np.r_[0:20, 100:105, 20:30]
    samples = np.r_[0:9, 10:19, 100:105, 20:30:2]

    def epoch(sampler):
        provider = dp.DataProvider(sources, batch_size=99, sampler=sampler, n_readers=0)
        return [batch.id[:, 0] for batch in provider]

    (drawn,) = epoch(dp.WeightedSampler(np.isin(stored, [3, 12, 104, 22, 23])))
    assert set(drawn) == {3, 12, 104, 22}
    assert sorted(map(sorted, epoch(dp.GroupSampler(stored % 3)))) == [
        sorted(samples[samples % 3 == group]) for group in range(3)
    ]
    with pytest.raises(dp.ConfigError, match="20 entries, but the 3 sources together have 35"):
        epoch(dp.WeightedSampler(np.ones(20)))


def test_a_length_is_that_of_the_first_axis_that_varies(tmp_path):
    """As for recordings of (channels, time)."""
    for length in (1, 50, 2, 49):
        write(tmp_path / f"{length}.h5", x=np.ones((4, length)))
    files = dp.H5Source(tmp_path, dp.Field("x", sample_axis=None, ragged="pad"))
    items = dp.DatasetSource([{"x": np.ones((4, n))} for n in (1, 50, 2, 49)], ragged="pad")
    for source in (files, items):
        sampler = dp.LengthSampler("x", budget=60)
        provider = dp.DataProvider(source, batch_size=4, sampler=sampler, n_readers=0)
        assert sorted(batch.x.shape for batch in provider) == [(1, 4, 49), (1, 4, 50), (2, 4, 2)]


class RandomCrops:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"x": np.ones(np.random.randint(1, 30))}


def test_shapes_that_are_random_are_refused_where_a_promise_rests_on_them():
    def epoch(sampler):
        source = dp.DatasetSource(RandomCrops(), ragged="pad")
        return list(dp.DataProvider(source, batch_size=5, sampler=sampler, n_readers=0))

    for sampler in (dp.LengthSampler("x", budget=40), dp.GroupSampler("shape")):
        with pytest.raises(dp.ConfigError, match=r"another shape each time.*process_function"):
            epoch(sampler)
    assert len(epoch(dp.LengthSampler("x"))) == 4


def test_weights_on_a_grid_count_at_each_start(tmp_path):
    x = np.arange(400).reshape(20, 20)
    path = write(tmp_path / "a.h5", x=x, foreground=np.isin(x, [42, 130, 399]))
    source = dp.H5Source(path, dp.Field("x", sample_axis=(0, 1), window=3), stride=2)
    sampler = dp.WeightedSampler(dp.Field("foreground", sample_axis=(0, 1)))
    with dp.DataProvider(
        source, batch_size=50, epoch_size=50, sampler=sampler, n_readers=0
    ) as provider:
        assert set(provider[0].x[:, 0, 0]) == {42, 130}


def test_a_store_that_grows_gets_a_plan_for_each_snapshot(tmp_path):
    source = source_of("store", tmp_path)
    with dp.DataProvider(
        source, batch_size=6, sampler=dp.LengthSampler("x"), n_readers=1
    ) as provider:
        batches = iter(provider)
        next(batches)
        state = provider.state_dict()
        new = dict(id=60, weight=1.0, group=0, x=np.zeros(30, "i4"))
        dp.SampleStore(tmp_path / "store").add("set", [new])
        rest = frozen(batches)
        assert (len(rest), len(provider)) == (9, 11)
        provider.load_state_dict(state)
        assert frozen(provider) == rest
        assert sorted(joined(list(provider), "id")) == list(range(61))


def growing(rng, epoch):
    return [rng.permutation(100)[: 3 + batch] for batch in range(4 + epoch)]


def test_the_length_is_that_of_the_current_epoch_whatever_dies(tmp_path):
    source = dp.H5Source(numbered(tmp_path / "a.h5", 100), "x")
    expected = dp.DataProvider(source, batch_size=8, sampler=growing, n_readers=0)
    with dp.DataProvider(source, batch_size=8, sampler=growing, n_readers=2) as provider:
        for epoch in range(3):
            assert len(provider) == 4 + epoch
            last = provider[-1]
            copy = pickle.loads(pickle.dumps(provider.generators[0]))
            batches = []
            for batch in provider:
                assert len(provider) == 4 + epoch
                batches.append(batch)
            workers_of(provider, "filler")[0].send_signal(signal.SIGKILL)
            assert frozen(batches) == frozen(expected) == frozen(copy)
            assert frozen([last]) == frozen(batches[-1:])
            copy.close()
        assert frozen(itertools.islice(provider.generate(), 20)) == frozen(
            itertools.islice(expected.generate(), 20)
        )


def test_ranks_of_a_service_and_a_config(tmp_path):
    source_of("hdf5", tmp_path)
    config = 'batch_size = 8\nsampler = {}\n[[sources]]\npath = "*.h5"\nfields = ["id", "x"]\n'
    (tmp_path / "a.toml").write_text(config.format('{ kind = "length", field = "x", budget = 20 }'))
    (tmp_path / "b.toml").write_text(
        config.format('{ kind = "group", by = { dataset = "group" } }')
    )
    handles = [
        dp.connect("s", start=tmp_path / "a.toml", rank=rank, world_size=3) for rank in range(3)
    ]
    with pytest.raises(dp.ServiceError, match="sampler"):
        dp.connect("s", start=tmp_path / "b.toml")
    epochs = [list(handle) for handle in handles]
    assert cli("stop", "s").returncode == 0
    assert len(set(map(len, epochs))) == 1
    assert sorted(joined(chained(epochs), "id")) == list(range(N_ROWS))
    assert max(batch.x.size for batch in chained(epochs)) <= 20


def test_rows_from_all_over_large_data_pass_the_cache_by(tmp_path):
    path = numbered(tmp_path / "a.h5", 40_000, chunks=(50, 4), compression="gzip")

    def totals(sampler, **options):
        options |= dict(batch_size=100, shuffle_window="32KiB", n_readers=1, sampler=sampler)
        with dp.DataProvider(dp.H5Source(path, "x"), **options) as provider:
            assert row_numbers(provider) == list(sampler(None, 0))
            return provider.statistics()

    def scattered(rng, epoch):
        return np.arange(3000) * 7919 % 40_000

    in_order = totals(lambda rng, epoch: range(3000))
    assert in_order.cache_misses and "whose rows" not in in_order.bottleneck
    past_the_cache = totals(scattered)
    assert (
        not past_the_cache.cache_misses and "the sampler, whose rows" in past_the_cache.bottleneck
    )
    assert totals(scattered, cache_size="2MiB").cache_misses


def test_buckets_are_sized_by_the_budget_and_not_by_its_cap(tmp_path):
    source = source_of("hdf5", tmp_path)
    options = Options(batch_size=1 << 30)
    catalog = Scan([source], Resources()).catalog(options, None, dp.LengthSampler("x", budget=22))
    sizes = sizing.size(CoordinatorConfig(options=options, processed=False), catalog)
    assert sizes.usual_rows(1 << 30) == 4
    assert (
        sizes.batches_in_bucket(1 << 30, row_seconds=1e-6, row_bytes=0, bucket_bytes=4 << 20) > 100
    )


class Stateful:
    """It has generators of its own, and shuffles its list in place."""

    def __init__(self):
        self.rows = list(range(20))
        self.generators = random.Random(0)
        self.numpy = np.random.default_rng()
        self.epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.generators.shuffle(self.rows)
        return iter([self.epoch, self.numpy.integers(20), np.random.randint(20), *self.rows])


def test_a_sampler_is_seeded_and_told_its_epoch():
    def provider(seed=0, **options):
        source = dp.ArraySource({"x": range(20)})
        return dp.DataProvider(source, batch_size=23, sampler=Stateful(), seed=seed, **options)

    with provider(n_readers=0) as first, provider(n_readers=1) as second:
        epochs = [next(iter(first)).x.tolist() for _ in range(3)]
        second.set_epoch(2)
        assert second[0].x.tolist() == epochs[2]
    assert [rows[0] for rows in epochs] == [0, 1, 2] and epochs[0][3:] != epochs[1][3:]
    assert provider(seed=1, n_readers=0)[0].x.tolist() != epochs[0]
    once = provider(shuffle="once", n_readers=0)
    assert frozen(once) == frozen(once)


def test_generators_are_seeded_wherever_a_sampler_keeps_them():
    outside = np.random.default_rng(0)
    nested = {"inner": [random.Random(0)]}
    shuffle = np.random.permutation
    source = dp.ArraySource({"x": range(20)})
    for sampler in (
        lambda *_: outside.permutation(20),
        lambda *_: nested["inner"][0].sample(range(20), 20),
        lambda *_: shuffle(20),
    ):
        provider = dp.DataProvider(source, batch_size=20, sampler=sampler, n_readers=0)
        epochs = [joined(provider, "x").tolist() for _ in range(3)]
        assert len(set(map(tuple, epochs))) == 3 and sorted(epochs[2]) == list(range(20))
        provider.set_epoch(1)
        assert provider[0].x.tolist() == epochs[1]


class CountsItsEpochs:
    epoch = 0

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).integers(60, size=2000)
        self.epoch += 1


class Endless:
    def __init__(self, num_processes=1):
        self.num_processes = num_processes

    def __len__(self):
        return 60

    def __iter__(self):
        return itertools.cycle(range(60))


@pytest.mark.needs("torch")
def test_torchs_samplers():
    import torch
    from torch.utils import data

    def epochs(sampler):
        source = dp.ArraySource({"x": range(10)})
        provider = dp.DataProvider(source, batch_size=4, sampler=sampler, n_readers=0)
        return [[batch.x.tolist() for batch in provider] for _ in range(2)]

    in_threes = data.BatchSampler(data.SequentialSampler(range(10)), 3, drop_last=False)
    assert epochs(in_threes)[0] == list(in_threes)
    assert epochs(data.WeightedRandomSampler([0, 0, 1], 5))[0] == [[2] * 4, [2]]
    for generator in (None, torch.Generator().manual_seed(3)):
        first, second = epochs(data.RandomSampler(range(10), generator=generator))
        assert first != second and sorted(chained(first)) == list(range(10))
    whole = data.DistributedSampler(range(10), num_replicas=1, rank=0)
    second = chained(epochs(whole)[1])
    whole.set_epoch(1)
    assert second == list(whole)
    sharded = data.DistributedSampler(range(10), num_replicas=2, rank=0)
    with pytest.raises(dp.ConfigError, match="already sharded for 2 ranks"):
        epochs(data.BatchSampler(sharded, 2, drop_last=False))


def test_a_state_knows_the_sampler_and_its_batch_size(tmp_path):
    source = source_of("hdf5", tmp_path)

    def provider(sampler, batch_size=6):
        return dp.DataProvider(source, batch_size=batch_size, sampler=sampler, n_readers=0)

    weights = np.ones(N_ROWS)
    first = provider(dp.WeightedSampler(weights))
    at_the_start = first.state_dict()
    next(iter(first))
    for other in (None, dp.WeightedSampler(weights.cumsum()), dp.LengthSampler("x"), [0]):
        with pytest.raises(dp.ConfigError, match="sampler was"):
            provider(other).load_state_dict(first.state_dict())
    with pytest.raises(dp.ConfigError, match="sampler was None"):
        first.load_state_dict(provider(None).state_dict())
    with pytest.raises(dp.ConfigError, match="damaged"):
        first.load_state_dict(first.state_dict() | {"batch": 11})

    larger = provider(dp.WeightedSampler(weights), batch_size=12)
    with pytest.raises(dp.ConfigError, match=r"batch_size=6\. Resume with that size"):
        larger.load_state_dict(first.state_dict())
    larger.load_state_dict(at_the_start)
    assert len(list(larger)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(sampler=lambda rng, epoch: [0, 60, -1]), "2 row numbers .* such as 60. There are 60"),
        (dict(sampler=[]), "gave no rows"),
        (dict(sampler=[[0], []]), "empty batch"),
        (dict(sampler=[0.5]), "must give row numbers"),
        (dict(sampler=np.ones(60, bool)), "must give row numbers"),
        (dict(sampler=lambda rng, epoch: 3), "must give row numbers"),
        (dict(sampler=iter([1])), "used up by the first epoch"),
        (dict(sampler=Stateful), "Give an object of it"),
        (dict(sampler=CountsItsEpochs()), "all epochs would be the same. Give it .*set_epoch"),
        (dict(sampler=Endless()), "has not ended"),
        (dict(sampler=Endless(num_processes=2)), "already sharded for 2 ranks"),
        (dict(sampler="length"), "must be a WeightedSampler"),
        (dict(sampler=lambda *_: np.random.default_rng().permutation(60)), "other rows each time"),
        (dict(sampler=lambda rng: [0]), "raised TypeError"),
        (dict(sampler=dp.WeightedSampler(np.zeros(60))), "all 0"),
        (dict(sampler=dp.WeightedSampler(np.arange(60) - 2)), r"2 of .* negative.*0\.h5 rows 0, 1"),
        (dict(sampler=dp.WeightedSampler([np.nan] * 60)), "NaN"),
        (dict(sampler=dp.WeightedSampler([1, 2])), "2 entries, but"),
        (dict(sampler=dp.WeightedSampler("weigth")), "Did you mean 'weight'"),
        (dict(sampler=dp.GroupSampler("file", size=4)), "multiple of 4, and not 6"),
        (dict(sampler=dp.GroupSampler("file", size=2)), "3 different groups, but there are only 2"),
        (dict(sampler=dp.GroupSampler("class")), "needs classes"),
        (dict(sampler=dp.LengthSampler("id")), "no such field 'id'.*'x'"),
        (dict(sampler=dp.LengthSampler("x", budget=9)), "6 rows are longer than the budget of 9"),
        (dict(sampler=[0], shuffle=False), "leave shuffle=False out"),
        (dict(sampler=[0], class_weights="balanced"), "Leave one out"),
        (dict(sampler=[0], epoch_size=5), "leave epoch_size out"),
        (dict(sampler=[0], drop_last=True), "leaves no batch"),
        (dict(sampler=[0], rank=0, world_size=2), "cannot make the same number of batches"),
    ],
)
def test_bad_input_is_refused_at_the_start(tmp_path, options, message):
    with pytest.raises(dp.DataProviderError, match=message):
        dp.DataProvider(source_of("hdf5", tmp_path), batch_size=6, n_readers=0, **options).start()


def test_an_error_in_a_later_epoch_comes_at_its_place():
    source = dp.ArraySource({"x": range(3)})
    with dp.DataProvider(
        source, batch_size=2, sampler=lambda _, epoch: [epoch] * 4, n_readers=1
    ) as provider:
        assert [joined(provider, "x").tolist() for _ in range(3)] == [[0] * 4, [1] * 4, [2] * 4]
        with pytest.raises(dp.ConfigError, match="out of range"):
            list(provider)


def test_a_sampler_that_kills_its_worker_is_named():
    def sampler(rng, epoch):
        return os._exit(1) if epoch == 2 else [epoch]

    source = dp.ArraySource({"x": range(3)})
    with dp.DataProvider(source, batch_size=2, sampler=sampler, n_readers=1) as provider:
        assert [joined(provider, "x").tolist() for _ in range(2)] == [[0], [1]]
        with pytest.raises(dp.WorkerError, match="while it ran the sampler for epoch 2"):
            list(provider)


def test_a_rest_that_is_too_short_for_more_ranks_names_the_cure():
    def provider(**options):
        source = dp.ArraySource({"x": range(9)})
        return dp.DataProvider(source, batch_size=4, sampler=range(9), n_readers=0, **options)

    alone = provider()
    states = [alone.state_dict() for _ in alone]
    second = provider(rank=1, world_size=2)
    with pytest.raises(dp.ConfigError, match=r"world_size=1, or call set_epoch\(1\)"):
        second.load_state_dict(states[1])
    second.set_epoch(1)
    assert len(list(second)) == 2


def test_an_empty_later_epoch_does_not_end_the_stream_silently():
    def shrinking(rng, epoch):
        return range(16 if epoch == 0 else 3)

    options = dict(batch_size=8, drop_last=True, sampler=shrinking, n_readers=0)
    with dp.DataProvider(dp.ArraySource({"x": range(16)}), **options) as provider:
        batches = provider.generate()
        assert joined(itertools.islice(batches, 2), "x").tolist() == list(range(16))
        with pytest.raises(dp.ConfigError, match="no batch in epoch 1"):
            next(batches)
