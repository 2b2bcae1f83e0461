"""What users stored with a release opens in every later one.

Never change or make anew what this file compares with.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dataprovider as dp
from dataprovider.catalog.selection import splits_of
from dataprovider.plan.stream import Detour, Stream
from tests import corrected_states, released_states, released_streams
from tests.plan.world import World, batches
from tests.support import joined

STORED = Path(__file__).parent / "stored"
LABELS = np.arange(30_000) ** 2 % 7 % 3
WEIGHTED = dict(labels=LABELS, weights=[1, 0.25, 3])
ORDERS = {
    "small": (dict(files=[40, 60]), Stream(0, 7, 0, 1)),
    "whole": (dict(files=[30_000]), Stream(5, 100, 1, 3)),
    "once": (dict(files=[30_000], shuffle="once", epoch_size=7001), Stream(0, 100, 0, 2)),
    "windows": (dict(files=[9000, 21_000], window=6000, chunk=11), Stream(1, 64, 2, 3)),
    "resharded": (
        dict(files=[30_000], window=6000),
        Stream(1, 64, 1, 3, Detour(0, ((2, 50, 9),), ((0, 2),))),
    ),
    "weights": (dict(files=[30_000], **WEIGHTED), Stream(2, 37, 6, 7)),
    "weights, windows": (
        dict(files=[30_000], window=6000, **WEIGHTED),
        Stream(2, 37, 0, 2, Detour(restarts=1)),
    ),
    "labels in step": (
        dict(files=[30_000], window=6000, in_step=True, **WEIGHTED),
        Stream(2, 37, 1, 2),
    ),
    "no wrapping": (
        dict(files=[30_000], window=6000, in_step=True, wrap_examples=False, **WEIGHTED),
        Stream(2, 37, 0, 1),
    ),
}


def digest(arrays):
    return hashlib.sha256(repr([array.tolist() for array in arrays]).encode()).hexdigest()[:16]


def digests():
    found = {}
    for name, (world, stream) in ORDERS.items():
        order = World(**world).follow(stream)
        found[name] = digest(batch for epoch in (0, 1, 1000) for batch in batches(order, epoch))
    source = dp.ArraySource({"x": [0]}, split=(0.2, 0.7))
    found["split"] = digest(
        splits_of([source], [dp.Part("", rows, {}) for rows in (3000, 5000)], [0, 0])
    )
    process = lambda batch, rng: {"seed": np.uint64(rng.bit_generator.seed_seq.entropy)}  # noqa: E731
    found["seeds"] = digest(
        seed
        for (seed,) in dp.DataProvider(
            dp.ArraySource({"x": [0, 1]}), batch_size=1, process_function=process
        )
    )
    return found


def test_the_order_is_pinned():
    assert digests() == json.loads((STORED / "order.json").read_text())


@pytest.mark.parametrize("name", released_streams.CASES)
def test_whole_streams_are_pinned(name, tmp_path):
    """A case whose order was corrected has a second digest, and keeps the first after an older
    state.
    """
    pinned = json.loads((STORED / "streams.json").read_text())
    assert released_streams.record(name, tmp_path) == pinned.get(f"{name}, order 2", pinned[name])
    if f"{name}, order 2" in pinned:
        (tmp_path / "again").mkdir()
        assert released_streams.record(name, tmp_path / "again", resumed=True) == pinned[name]


def test_a_written_file_of_version_1():
    (batch,) = dp.DataProvider(
        [[STORED / "written-1.h5", ["n", "word", "steps"]]], batch_size=500, shuffle=False
    )
    assert batch.n.tolist() == list(range(120)) and batch.word.tolist() == [
        f"é{n}" for n in range(120)
    ]
    assert np.array_equal(batch.steps_length, batch.n % 4)
    assert np.array_equal(batch.steps.sum(axis=(1, 2)), 2 * batch.n * (batch.n % 4))


@pytest.mark.parametrize("name", ["plain", "resharded", "weighted"])
def test_a_config_and_states_of_version_1(name):
    saved = json.loads((STORED / "states-1.json").read_text())[name]
    with dp.DataProvider.from_config(STORED / "config-1.toml", **saved["options"]) as provider:
        provider.load_state_dict(saved["state"])
        assert joined(provider, "n").tolist() == saved["rest"]


def test_a_store_of_version_1(tmp_path):
    store = dp.SampleStore(shutil.copytree(STORED / "store-1", tmp_path / "store"))
    store.add("games", [{"n": n, "moves": np.arange(n % 5), "name": str(n)} for n in range(30, 60)])
    (batch,) = dp.DataProvider(store.source("games"), batch_size=99, shuffle=False)
    assert batch.n.tolist() == json.loads((STORED / "store-1/kept.json").read_text())
    assert np.array_equal(batch.moves_length, batch.n % 5) and batch.name.tolist() == list(
        map(str, batch.n)
    )


def test_a_state_of_version_2_with_a_mix():
    saved = json.loads((STORED / "states-2.json").read_text())
    with dp.DataProvider.from_config(STORED / "config-1.toml", **saved["options"]) as provider:
        provider.load_state_dict(saved["state"])
        assert joined(provider, "n").tolist() == saved["rest"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", released_states.CASES)
def test_a_state_goes_on_in_its_own_order_also_once_it_is_saved_again(name, version, tmp_path):
    saved = json.loads((STORED / f"resumes-{version}.json").read_text())[name]
    options = released_states.CASES[name](tmp_path)
    with (
        released_states.provider_of(options) as provider,
        released_states.provider_of(options) as again,
    ):
        provider.load_state_dict(saved["state"])
        again.load_state_dict(provider.state_dict())
        assert released_states.rest_of(provider) == released_states.rest_of(again) == saved["rest"]


@pytest.mark.parametrize("name", released_states.CASES)
def test_a_new_job_saves_the_pinned_state_of_version_3(name, tmp_path):
    assert (
        released_states.record(name, tmp_path)
        == json.loads((STORED / "resumes-3.json").read_text())[name]
    )


@pytest.mark.filterwarnings("ignore:.*label")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a split of files in another order", "choice of rows.*chose these rows wrongly"),
        ("a split with a stride", "choice of rows.*chose these rows wrongly"),
        ("empty labels", "n_rows was 48 and is now 32.*chose these rows wrongly"),
        ("labels that spell numbers", "class_index_map was None.*gave the classes other indices"),
    ],
)
def test_a_state_whose_rows_or_classes_were_wrong_is_refused_by_name(name, words, tmp_path):
    saved = json.loads((STORED / "corrected-2.json").read_text())[name]
    with corrected_states.provider_of(name, tmp_path) as provider:
        with pytest.raises(dp.ConfigError, match=words) as caught:
            provider.load_state_dict(saved["state"])
        assert "set_epoch(2)" in str(caught.value)
        provider.set_epoch(2)
        assert len(set(joined(provider, "x"))) == provider.n_rows


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a split by row", {}),
        ("a split by file", {}),
        ("numbers whose indices are not shown", {}),
        ("labels that spell numbers", dict(class_index_map=sorted(set(corrected_states.DIGITS)))),
    ],
)
def test_a_state_whose_rows_and_classes_are_the_same_goes_on(name, options, tmp_path):
    saved = json.loads((STORED / "corrected-2.json").read_text())[name]
    with corrected_states.provider_of(name, tmp_path, **options) as provider:
        provider.load_state_dict(saved["state"])
        assert [[array.tolist() for array in batch] for batch in provider] == saved["rest"]
        provider.load_state_dict(provider.state_dict())
