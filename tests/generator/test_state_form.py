"""The form of a saved state, and what checkpoint libraries make of it."""

import itertools

import numpy as np
import pytest

import dataprovider as dp
from tests.support import frozen, write

ROWS = np.arange(600)


def weighted(**options):
    source = dp.ArraySource({"x": ROWS}, label=ROWS % 3)
    usual = dict(batch_size=12, class_weights="balanced", shuffle_window=800, n_readers=0)
    return dp.DataProvider(source, **usual | options)


def after_changes():
    """A job that has had other sizes and other weights."""
    earlier = weighted(rank=0, world_size=2)
    list(itertools.islice(earlier, 3))
    provider = weighted()
    provider.load_state_dict(earlier.state_dict())
    provider.set_class_weights({0: 1, 1: 0, 2: 2})
    next(provider.generate())
    return provider


def structure(state):
    assert all(value is None or type(value) in (int, bool, str, dict) for value in state.values())
    return {
        key: structure(value) if isinstance(value, dict) else None for key, value in state.items()
    }


def test_every_state_has_the_same_keys_and_no_lists(tmp_path):
    (store := dp.SampleStore()).add("set", {"x": ROWS})
    patches = dp.H5Source(
        write(tmp_path / "a.h5", x=np.zeros((9, 9))), dp.Field("x", sample_axis=(0, 1), window=2)
    )
    providers = [
        dp.DataProvider(source, batch_size=4, n_readers=0)
        for source in (store.source("set"), patches)
    ]
    for provider in providers:
        next(provider.generate())
    for provider in [*providers, after_changes()]:
        assert structure(provider.state_dict()) == structure(weighted().state_dict())


def test_another_grid_is_still_told_apart(tmp_path):
    path = write(tmp_path / "a.h5", x=np.zeros((12, 12)))
    field = dp.Field("x", sample_axis=(0, 1))
    first, second = (
        dp.DataProvider(dp.H5Source(path, field, stride=stride), batch_size=4, n_readers=0)
        for stride in [(1, 2), (2, 1)]
    )
    with pytest.raises(dp.ConfigError, match="grids was"):
        second.load_state_dict(first.state_dict())


def test_numbers_may_come_back_as_arrays():
    provider, resumed = after_changes(), weighted()
    state = provider.state_dict()
    resumed.load_state_dict(state | {"batch": np.array(state["batch"]), "version": np.int64(3)})
    assert frozen(resumed) == frozen(itertools.islice(provider.generate(), len(provider) - 7))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"detour": "{"}, "not what state_dict"),
        ({"mix": None}, "not what state_dict"),
        ({"snapshot": '"a"'}, "not what state_dict"),
        ({"order_version": 99}, "Upgrade"),
    ],
)
def test_a_damaged_state_is_refused(change, words):
    with pytest.raises(dp.ConfigError, match=words):
        weighted().load_state_dict(after_changes().state_dict() | change)
