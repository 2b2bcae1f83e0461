"""`class_counts` and `set_class_weights`."""

import itertools
import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataprovider as dp
from dataprovider import service
from tests.support import draws, frozen, joined, write

LABELS = np.random.default_rng(0).choice(3, 600, p=[0.6, 0.3, 0.1])


def provider(labels=LABELS, **options):
    source = dp.ArraySource({"x": np.arange(len(labels))}, label=labels)
    return dp.DataProvider(
        source, **dict(batch_size=12, class_weights="balanced", n_readers=0) | options
    )


def mix(batch, n_classes=3):
    return np.bincount(batch.class_index, minlength=n_classes).tolist()


@pytest.mark.parametrize("weights", [None, "balanced"])
def test_counts_are_those_after_splits_and_filters(tmp_path, weights):
    labelled = write(tmp_path / "a.h5", x=np.arange(600), y=LABELS * 2)
    sources = [
        dp.H5Source(labelled, "x", label="y", split=(0, 0.5)),
        dp.H5Source(
            write(tmp_path / "b.h5", x=np.arange(600)),
            "x",
            class_name="whole",
            split=[(0, 0.1), (0.5, 0.6)],
            split_by="range",
        ),
    ]
    options = dict(
        batch_size=1000, n_readers=0, filter_function={0: lambda file, _: file["x"][:] < 100}
    )
    plain = dp.DataProvider(sources, **options)
    seen = Counter(plain.classes[index] for index in plain[0].class_index)
    counts = dp.DataProvider(sources, class_weights=weights, **options).class_counts
    assert (
        list(counts.items()) == [(name, seen[name]) for name in [0, 1, 2, 3, 4, "whole"]]
        and counts["whole"] == 120
    )
    by_file = [sources[1], dp.H5Source(labelled, "x", class_name="all")]
    assert dp.DataProvider(by_file, batch_size=1, n_readers=0).class_counts == {
        "whole": 120,
        "all": 600,
    }
    assert dp.DataProvider(dp.H5Source(labelled, "x"), batch_size=1, n_readers=0).class_counts == {}


WEIGHTS = st.lists(st.integers(0, 3), min_size=3, max_size=3).filter(any)


@settings(max_examples=draws(30))
@given(
    first=WEIGHTS,
    changes=st.dictionaries(st.integers(0, 70), WEIGHTS, max_size=6),
    world=st.integers(1, 3),
    saved_at=st.integers(0, 70),
    options=st.fixed_dictionaries(
        dict(
            shuffle=st.sampled_from([True, False, "once"]),
            shuffle_window=st.sampled_from(["auto", 2000]),
            epoch_size=st.sampled_from([None, 301]),
            drop_last=st.booleans(),
        )
    ),
)
def test_any_changes_keep_the_mix_and_the_epochs_and_resume_exactly(
    first, changes, world, saved_at, options
):
    def run(rank, state=None, start=0):
        handle = provider(
            class_weights=dict(enumerate(first)), rank=rank, world_size=world, **options
        )
        if state:
            handle.load_state_dict(json.loads(json.dumps(state)))
        batches, epochs, saved, stream = [], [], None, handle.generate()
        for step in range(start, 80):
            if step in changes:
                handle.set_class_weights(dict(enumerate(changes[step])))
            saved = handle.state_dict() if step == saved_at else saved
            epochs.append(handle.epoch)
            batches.append(next(stream))
        return batches, epochs, saved, len(handle)

    runs = [run(rank) for rank in range(world)]
    for rank, (batches, epochs, _, length) in enumerate(runs):
        assert epochs == [step // length for step in range(80)]
        weights = first
        for step, batch in enumerate(batches):
            weights = changes.get(step, weights)
            assert np.abs(mix(batch) - len(batch.x) * np.divide(weights, sum(weights))).max() <= 1
            assert np.array_equal(LABELS[batch.x], batch.class_index)
        assert frozen(run(rank, runs[0][2], saved_at)[0]) == frozen(batches[saved_at:])
    if not options["drop_last"]:
        assert sum(len(batch.x) for batches, *_ in runs for batch in batches[:length]) == (
            options["epoch_size"] or 600
        )


def test_the_ranks_share_a_class_after_a_change():
    rows = []
    for rank in range(2):
        with provider(rank=rank, world_size=2) as handle:
            stream = handle.generate()
            list(itertools.islice(stream, 7))
            handle.set_class_weights({0: 1, 1: 0, 2: 0})
            rows += joined(itertools.islice(stream, (LABELS == 0).sum() // 24 - 3), "x").tolist()
    assert len(set(rows)) == len(rows) > 250 and not LABELS[rows].any()


@pytest.mark.parametrize("wrap", [True, False])
@pytest.mark.slow
def test_a_thousand_changes_keep_the_epochs_length_and_the_states_size(wrap):
    labels = np.arange(2400) % 2
    with provider(labels, batch_size=2, n_readers=1, wrap_examples=wrap) as handle:
        sizes, mixes = [], []
        for step, batch in enumerate(handle):
            mixes.append(mix(batch, 2))
            handle.set_class_weights({0: step % 2, 1: 1 - step % 2})
            sizes.append(len(json.dumps(handle.state_dict())))
        # Without wrapping, the epoch ends when the second class cannot fill another batch.
        assert (
            mixes == [[1, 1], *[[0, 2], [2, 0]] * 600][: 1200 if wrap else 1198]
            and max(sizes) <= sizes[0] + 16
        )
        assert len(handle) == (1200 if wrap else 600)


def test_a_break_after_a_change_goes_on_with_the_next_epoch():
    with provider() as handle:
        for _ in handle:
            handle.set_class_weights({0: 0, 1: 1, 2: 1})
            break
        copy = pickle.loads(pickle.dumps(handle))
        batches = list(handle)
        assert (handle.epoch, len(batches), mix(batches[0])) == (2, 50, [0, 6, 6]) and frozen(
            copy
        ) == frozen(batches)


def test_a_resume_at_another_world_size_keeps_the_mix_and_the_rows_of_the_epoch():
    with provider(rank=0, world_size=2) as handle:
        stream = handle.generate()
        next(stream)
        handle.set_class_weights({0: 0, 1: 3, 2: 1})
        next(stream)
        state = handle.state_dict()
    rest = []
    for rank in range(3):
        with provider(rank=rank, world_size=3) as handle:
            handle.load_state_dict(state)
            rest.append(list(handle))
    assert sum(len(batch.x) for own in rest for batch in own) == 600 - 48
    assert all(mix(batch) == [0, 9, 3] for own in rest for batch in own[:-1])


def test_one_consumer_of_a_service_changes_a_mix_of_thousands_of_classes(isolated):
    labels = np.arange(6000) % 2000
    usual = frozen([provider(labels, batch_size=100)[0]])
    with (
        dp.connect("mix", start=provider(labels, batch_size=100, n_readers=1)) as one,
        dp.connect("mix") as other,
    ):
        for chosen in (5, 1999):
            one.set_class_weights(dict.fromkeys(range(2000), 0) | {chosen: 1})
            assert set(next(one.generate()).class_index) == {chosen}
        assert frozen([next(other.generate())]) == usual and other.state_dict()["mix"] == "null"
    assert os.listdir(f"{isolated}/mix.sockets") == ["control"]
    service.stop("mix")


def test_a_compressed_class_that_is_turned_on_is_decoded_once(tmp_path):
    sources = [
        dp.H5Source(
            write(tmp_path / f"{name}.h5", options, x=np.arange(5000) + 5000 * name),
            "x",
            class_name=name,
        )
        for name, options in enumerate([None, dict(compression="gzip", chunks=(100,))])
    ]
    with dp.DataProvider(sources, batch_size=50, class_weights={0: 1, 1: 0}, n_readers=1) as handle:
        handle.set_class_weights({0: 0, 1: 1})
        assert sorted(joined(handle, "x")) == sorted([*range(5000, 10000)] * 2)
        assert handle.statistics().rows_decoded == 5000


def test_the_mix_holds_in_a_store_that_grows():
    store = dp.SampleStore()
    store.add("s", {"x": np.arange(40), "y": np.arange(40) % 2})
    with dp.DataProvider(
        store.source("s", label="y"), batch_size=4, class_weights="balanced"
    ) as handle:
        handle.set_class_weights({0: 3, 1: 1})
        assert [mix(batch, 2) for batch in handle] == [[3, 1]] * 10
        store.add("s", {"x": np.arange(8), "y": np.ones(8, int)})
        assert (
            handle.class_counts == {0: 20, 1: 28}
            and [mix(batch, 2) for batch in handle] == [[3, 1]] * 12
        )


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({0: 1, 1: 1}, "no weight for 2"),
        ({0: 1, 1: 1, 2: 1, "cat": 1}, "'cat', which is not a class"),
        ({0: 0, 1: 0, 2: 0}, "above 0"),
        ({0: -1, 1: 1, 2: 1}, "0 or more"),
        (None, "above 0"),
        (list(range(10**5)), "must be a dict"),
    ],
)
def test_bad_weights_change_nothing(weights, words):
    with provider() as handle:
        before = handle.state_dict()
        with pytest.raises(dp.ConfigError, match=words) as caught:
            handle.set_class_weights(weights)
        assert handle.state_dict() == before and len(str(caught.value)) < 300


def test_a_provider_without_weights_says_what_it_needs():
    with pytest.raises(dp.ConfigError, match="class_weights='balanced'"):
        provider(class_weights=None).set_class_weights("balanced")


@pytest.mark.parametrize("every", [1, 10])
def test_weights_that_change_often_starve_no_class(every):
    handle, counts = provider(np.arange(400) % 4, batch_size=8), np.zeros(4)
    for step, batch in enumerate(itertools.islice(handle.generate(), 500)):
        counts += mix(batch, 4)
        if step % every == 0:
            handle.set_class_weights({0: 1, 1: 1, 2: 1, 3: np.array(0.05 + 1e-9 * step)})
    assert np.abs(counts - 4000 * np.array([1, 1, 1, 0.05]) / 3.05).max() < 6
