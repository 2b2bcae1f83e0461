"""Hugging Face Accelerate, on one and on two CPU processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.test_distributed import ROWS
from tests.support import ROOT, output_of, python

pytestmark = [pytest.mark.needs("accelerate"), pytest.mark.timeout(300)]


def on_two_processes(*arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run([*launcher, *meeting, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_example_resumes_syncs_at_each_epochs_end_and_ends_its_schedule():
    logs = [[], []]
    for arguments in (["--stop-after=3"], []):
        on_two_processes(ROOT / "examples/train_accelerate.py", "--cpu", *arguments)
        for rank, log in enumerate(logs):
            log += json.loads(Path(f"log-{rank}.json").read_text())
        assert len(logs[0]) == len(logs[1]) == (12 if arguments else 42)
    for epoch in (slice(21), slice(21, None)):
        rows = [tuple(row) for log in logs for batch, _, _ in log[epoch] for row in batch]
        assert len(rows) == len(ROWS) and set(rows) == ROWS
        assert [step for step, (_, synced, _) in enumerate(logs[1][epoch]) if synced] == [
            3,
            7,
            11,
            15,
            19,
            20,
        ]
    assert logs[0][-1][2] == pytest.approx(0) and logs[0][-2][2] > 0.001


def test_skip_first_batches_with_and_without_a_loaded_state():
    code = """
        import dataprovider as dp
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)

        def loader():
            provider = dp.DataProvider(dp.ArraySource({"x": range(50)}), batch_size=5, n_readers=0)
            return accelerator.prepare(provider.torch())

        def rows(batches):
            return [batch.x.tolist() for batch in batches]

        whole = loader()
        states = [whole.state_dict() for _ in whole]
        whole.set_epoch(0)
        first, second = rows(whole), rows(whole)
        for skipped, state in [
            (0, None),
            (3, None),
            (10, None),
            (3, states[2]),
            (10, states[9]),
            (25, states[2]),
        ]:
            own = loader()
            if state:
                own.load_state_dict(state)
            rest = accelerator.skip_first_batches(own, skipped)
            assert rows(rest) == first[3 if skipped == 25 else skipped :], skipped
            assert rows(own) == second and not accelerator.gradient_state.in_dataloader

        syncs = []
        for batch in accelerator.skip_first_batches(loader(), 4):
            with accelerator.accumulate():
                syncs.append(accelerator.sync_gradients)
            for _ in whole:  # validation in between
                pass
        assert syncs == [False, False, False, True, False, True]

        def growing(rng, epoch):
            return range(10 + 15 * epoch)

        source = dp.ArraySource({"x": range(50)})
        provider = dp.DataProvider(source, batch_size=5, sampler=growing, n_readers=0)
        own = accelerator.prepare(provider.torch())
        for n_batches in (2, 5):
            ends = [accelerator.gradient_state.end_of_dataloader for _ in own]
            assert ends == [False] * (n_batches - 1) + [True]
        assert sum(rows(accelerator.skip_first_batches(own, 6)), []) == list(range(30, 40))
    """
    output_of(python(code))


def test_a_prepared_dataloader_is_refused_and_the_cure_saves_exact_states():
    code = """
        import pytest, torch, dataprovider as dp
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        for options in ({}, dict(rank=0, world_size=2)):
            provider = dp.DataProvider(
                dp.ArraySource({"x": range(50)}), batch_size=5, n_readers=0, **options
            )
            loader = provider.torch()
            prepared = accelerator.prepare(torch.utils.data.DataLoader(loader, batch_size=None))
            with pytest.raises(dp.ConfigError, match="Leave the DataLoader out"):
                list(prepared)
            assert [provider.state_dict()["batch"] for _ in accelerator.prepare(loader)][:4] == [
                1,
                2,
                3,
                4,
            ]
    """
    output_of(python(code))
