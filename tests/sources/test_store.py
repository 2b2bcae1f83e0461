import itertools
import multiprocessing
import pickle
import sqlite3
from contextlib import closing

import numpy as np
import psutil
import pytest

import dataprovider as dp
from tests.support import frozen, gone, joined, output_of, python


def add(store, start, stop, name="set"):
    store.add(name, {"n": np.arange(start, stop), "x": np.arange(start, stop)[:, None] * np.ones(3, "f4")})


def numbers(batches):
    batches = list(batches)
    assert np.array_equal(joined(batches, "x"), joined(batches, "n")[:, None] * np.ones(3))
    return sorted(joined(batches, "n").tolist())


def held(store, name="set"):
    """What a set holds, read without a provider."""
    source = store.source(name)
    (part,) = source.scan(source.locate()[0])
    return numbers([source.read(part, np.arange(part.n_rows), ["n", "x"])])


def test_every_sample_is_equally_likely_to_be_kept():
    store, counts, trials = dp.SampleStore(capacity=10), np.zeros(50), 600
    for trial in range(trials):
        for start, stop in itertools.pairwise([0, 7, 8, 30, 50]):
            add(store, start, stop, str(trial))
        kept = held(store, str(trial))
        assert len(set(kept)) == store.count(str(trial)) == 10
        counts[kept] += 1
    assert ((counts - trials / 5) ** 2 / (trials * 0.2 * 0.8)).sum() < 90  # chi-squared, 49 degrees, p = 0.0003


def test_capacity_by_name_bounds_the_disk(tmp_path):
    store = dp.SampleStore(tmp_path, capacity={"set": 80})
    for start in range(0, 5000, 50):
        add(store, start, start + 50)
    add(store, 0, 100, "free")
    assert (store.count("set"), store.count("free"), store.count("none")) == (80, 100, 0)
    with closing(sqlite3.connect(tmp_path / "samples.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM samples").fetchone()[0] < 100 + 80 + 10
    with pytest.raises(dp.ConfigError, match="begun with capacity=80"):
        add(dp.SampleStore(tmp_path, capacity=9), 0, 1)


@pytest.mark.parametrize("change", ["add", "clear"])
def test_an_epoch_sees_one_snapshot(tmp_path, change):
    add(store := dp.SampleStore(tmp_path, capacity=100), 0, 100)
    with dp.DataProvider(
        store.source("set"), batch_size=10, read_multiplier=1, n_buckets=1, n_generators=2
    ) as provider:
        stream = iter(provider)
        first = next(stream)
        if change == "clear":
            store.clear()
        add(store, 100, 2000)
        assert numbers([first, *stream]) == numbers(provider.generators[1]) == list(range(100))
        assert numbers(provider) == held(store) and max(held(store)) > 100


def test_a_state_resumes_while_its_snapshot_lasts(tmp_path):
    add(store := dp.SampleStore(tmp_path, capacity=200), 0, 100)
    with dp.DataProvider(store.source("set"), batch_size=10) as provider:
        stream = iter(provider)
        next(stream)
        saved, rest = provider.state_dict(), frozen(stream)
    add(store, 100, 150)
    with dp.DataProvider(store.source("set"), batch_size=10) as provider:
        provider.load_state_dict(saved)
        assert frozen(provider) == rest and len(provider) == 15
    add(store, 150, 3000)
    with dp.DataProvider(store.source("set"), batch_size=10) as provider:
        with pytest.warns(UserWarning, match="resumes at the start of epoch 1"):
            provider.load_state_dict(saved)
        assert provider.epoch == 1 and numbers(provider) == held(store)


def test_lengths_may_begin_to_vary():
    (store := dp.SampleStore()).add("set", [(np.ones((2, 3)), "é")] * 2)
    with dp.DataProvider(store.source("set", longest_first=True), batch_size=9, make_file_index=True) as provider:
        assert provider[0].field_0.shape == (2, 2, 3)
        store.add("set", [(np.ones((n, 3)), "x" * n) for n in (1, 4, 0)])
        (batch,) = provider
    assert batch.field_0_length.tolist() == [4, 2, 2, 1, 0] and batch.field_1.tolist() == ["xxxx", "é", "é", "x", ""]
    assert batch.field_0.sum(axis=(1, 2)).tolist() == [12, 6, 6, 3, 0] and batch.file_index[[0, -1], 1].tolist() == [
        3,
        4,
    ]


@pytest.mark.parametrize(
    "samples",
    [[{"n": 1}], [{"n": 0.5, "x": np.ones(3)}], [{"n": 1, "x": 1}], [{"n": object(), "x": np.ones(3)}], {"n": 1}],
)
def test_an_add_that_does_not_fit_adds_nothing(samples):
    add(store := dp.SampleStore(), 0, 3)
    with pytest.raises(dp.DataError, match="Nothing was added"):
        store.add("set", [{"n": 3, "x": np.ones(3)}, *samples] if isinstance(samples, list) else samples)
    assert held(store) == [0, 1, 2]


def test_clear_removes_only_the_stores_own_data(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    store = dp.SampleStore(tmp_path)
    for name in ("set", "../other"):
        add(store, 0, 5, name)
    store.clear("set")
    assert (store.count("set"), store.count("../other")) == (0, 5)
    store.clear()
    assert store.count("../other") == 0 and (tmp_path / "model.pt").read_text() == "mine"


def test_a_foreign_or_newer_file_is_refused(tmp_path):
    dp.SampleStore(tmp_path)
    for pragma, words in [("user_version = 2", "format version 2"), ("application_id = 1", "not a sample store")]:
        with closing(sqlite3.connect(tmp_path / "samples.sqlite")) as db:
            db.execute(f"PRAGMA {pragma}")
        with pytest.raises(dp.DataError, match=words):
            dp.SampleStore(tmp_path)


ADDER = """
    import itertools, sys
    import numpy as np, dataprovider as dp
    store = dp.SampleStore(sys.argv[1])
    for start in itertools.count(int(sys.argv[2]), 100):
        n = np.arange(start, start + 100)
        store.add("set", {"n": n, "x": n[:, None] * np.ones(3)})
        print(start, flush=True)
"""


def test_what_add_acknowledged_survives_a_kill(tmp_path):
    adders = [python(ADDER, tmp_path / "new", start) for start in (0, 10**6, 2 * 10**6)]
    lines = [adder.stdout.readline() for _ in range(10) for adder in adders]
    for adder in adders:
        adder.kill()
        lines += adder.stdout.readlines()
        adder.communicate()
    starts, counts = np.unique(np.array(held(dp.SampleStore(tmp_path / "new"))) // 100 * 100, return_counts=True)
    assert set(map(int, lines)) <= set(starts) and set(counts) == {100}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_store_in_memory_reaches_other_processes(tmp_path):
    add(store := dp.SampleStore(), 0, 2)
    (tmp_path / "store").write_bytes(pickle.dumps(store))
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')).add('set', [{'n': 2, 'x': [2, 2, 2]}])"
    output_of(python(code, tmp_path / "store"))
    (child := multiprocessing.get_context("fork").Process(target=add, args=(store, 3, 5))).start()
    child.join()
    assert held(store) == [0, 1, 2, 3, 4]


def test_a_store_in_memory_goes_with_its_killed_owner(tmp_path):
    owner = python("import dataprovider as dp; s = dp.SampleStore(); print(s._volatile.path, flush=True); input()")
    folder, janitors = tmp_path / owner.stdout.readline().strip(), psutil.Process(owner.pid).children()
    assert folder.exists()
    owner.kill()
    owner.communicate()
    assert gone(janitors) and not folder.exists()
