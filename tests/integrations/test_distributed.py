"""Real DDP over gloo, under torchrun as two nodes on loopback and under Ray Train."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dataprovider import service
from tests.support import ROOT, example, output_of, python

pytestmark = [pytest.mark.needs("torch"), pytest.mark.timeout(300)]

ROWS = {(file, row) for file, count in enumerate([601, 900, 502]) for row in range(count)}


def torchrun(nodes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={len(nodes)}",
        "--master-addr=127.0.0.1",
    ]
    script = [f"--master-port={port}", ROOT / "examples/train_ddp.py", *arguments]
    agents = [
        subprocess.Popen([*common, f"--node-rank={node}", f"--nproc-per-node={count}", *script])
        for node, count in enumerate(nodes)
    ]
    try:
        assert [agent.wait() for agent in agents] == [0] * len(nodes)
    finally:
        for agent in agents:
            agent.terminate()
    assert len(service.running()) >= len(nodes)


def ray(nodes, *arguments):
    example("train_ray.py", "--workers", sum(nodes), *arguments)
    assert service.running()  # Ray has killed its workers' process groups


def seen(world_size):
    """The batches of all ranks, which must be equally many for each."""
    paths = [Path(f"seen-{rank}.json") for rank in range(world_size)]
    shards = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    assert len(set(map(len, shards))) == 1
    return [batch for shard in shards for batch in shard]


@pytest.fixture(params=[torchrun, pytest.param(ray, marks=pytest.mark.needs("ray"))])
def launch(request, local_ray):
    return request.param


def test_a_checkpoint_resumes_at_another_world_size(launch):
    launch([1, 1], "--stop-after=7")
    before = seen(2)
    launch(nodes := [2, 1] if launch is torchrun else [1])
    rows = [tuple(row) for batch in before + seen(sum(nodes)) for row in batch]
    assert len(before) == 14 and len(rows) == len(ROWS) and set(rows) == ROWS


def test_every_rank_keeps_the_class_mix(launch):
    launch([1, 1], "--class-weights=balanced")
    batches = seen(2)
    assert all(abs((np.array(batch)[:, 0] == 0).sum() - len(batch) / 2) < 1 for batch in batches)
    background = [tuple(row) for batch in batches for row in batch if row[0]]
    assert len(set(background)) == len(background) > 1000


@pytest.mark.needs("ray")
def test_a_trial_of_ray_tune_is_one_rank(local_ray, tmp_path):
    code = """
        import sys, ray, ray.train, ray.tune

        def trial(_):
            import ray.train, dataprovider as dp

            with dp.DataProvider(
                dp.ArraySource({"x": range(8)}), batch_size=2, world_size="auto"
            ) as provider:
                ray.tune.report({"batches": len(provider)})

        ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
        (result,) = ray.tune.Tuner(
            trial, run_config=ray.tune.RunConfig(storage_path=sys.argv[1], verbose=0)
        ).fit()
        assert result.metrics["batches"] == 4
    """
    output_of(python(code, tmp_path))
