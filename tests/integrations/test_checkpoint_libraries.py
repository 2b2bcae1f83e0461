"""Checkpoint libraries load a state into the structure of a fresh one."""

import itertools
import json

import pytest

import dataprovider as dp
from tests.generator.test_state_form import after_changes, weighted
from tests.support import frozen
from tests.test_stored import STORED


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_loads_into_a_fresh_provider(tmp_path):
    from torch.distributed import checkpoint

    provider, resumed = after_changes(), weighted()
    checkpoint.save({"data": provider}, checkpoint_id=tmp_path / "new")
    checkpoint.load({"data": resumed}, checkpoint_id=tmp_path / "new")
    assert frozen(itertools.islice(resumed.generate(), 60)) == frozen(
        itertools.islice(provider.generate(), 60)
    )

    saved = json.loads((STORED / "states-1.json").read_text())["resharded"]
    as_version_2 = saved["state"] | {"version": 2, "order_version": 2, "mix": None}
    checkpoint.save({"data": as_version_2}, checkpoint_id=tmp_path / "old")
    with dp.DataProvider.from_config(
        STORED / "config-1.toml", **saved["options"], n_readers=0
    ) as older:
        checkpoint.load({"data": older}, checkpoint_id=tmp_path / "old")
        assert [row for batch in older for row in batch.n.tolist()] == saved["rest"]


@pytest.mark.needs("jax")
def test_a_state_is_the_same_pytree_as_a_fresh_one():
    """Orbax restores into the structure of the tree that it is given."""
    import jax

    assert jax.tree.structure(after_changes().state_dict()) == jax.tree.structure(
        weighted().state_dict()
    )
