import pytest

import dataprovider as dp
from dataprovider.config import launcher
from tests.support import numbered


@pytest.mark.parametrize(
    ("environment", "shard"),
    [
        ("", (0, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2)),
        ("LOCAL_RANK=1 NODE_RANK=1 LOCAL_WORLD_SIZE=4 WORLD_SIZE=8", (5, 8)),
        ("SLURM_PROCID=2 SLURM_NTASKS=4", (2, 4)),
        ("SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 ENVIRONMENT=BATCH", (1, 2)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH", (0, 1)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=6 WORLD_SIZE=8", (6, 8)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3", (1, 3)),
        ("RANK=1", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("LOCAL_RANK=1", "RANK is not set"),
        ("SLURM_PROCID=1", "SLURM_NTASKS is not set"),
        ("RANK=one WORLD_SIZE=2", "RANK is 'one'"),
        ("RANK=2 WORLD_SIZE=2", "disagree"),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8", "LOCAL_WORLD_SIZE"),
    ],
)
def test_auto_reads_the_launcher(monkeypatch, environment, shard):
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    if isinstance(shard, tuple):
        assert launcher.resolve("auto") == shard
    else:
        with pytest.raises(dp.ConfigError, match=shard):
            launcher.resolve("auto")


def test_a_launcher_that_appears_after_the_start_is_followed(tmp_path, monkeypatch):
    source = dp.H5Source(numbered(tmp_path / "a.h5", 40), "x")
    with dp.DataProvider(source, batch_size=10, world_size="auto") as provider:
        monkeypatch.setenv("LOCAL_RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert len(provider) == len(list(provider)) == 2
    with pytest.warns(UserWarning, match="rank 0 of 2, but world_size is not set"):
        assert len(dp.DataProvider(source, batch_size=10)) == 4
