"""Lightning's Trainer with several loaders and with other sizes, and Lightning Fabric."""

import json
from pathlib import Path

import pytest

from tests.integrations.test_accelerate import on_two_processes
from tests.integrations.test_distributed import ROWS
from tests.support import ROOT, example, output_of, python

pytestmark = [pytest.mark.needs("lightning"), pytest.mark.timeout(300)]

PREAMBLE = """
        import logging, pathlib, lightning, torch, dataprovider as dp
        from lightning.pytorch.callbacks import ModelCheckpoint

        logging.disable(logging.INFO)

        def loader(n_rows, batch_size=4, **options):
            source = dp.ArraySource({"x": range(n_rows)}, label=[row % 2 for row in range(n_rows)])
            return dp.DataProvider(source, batch_size=batch_size, n_readers=0, **options).torch()

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
                self.steps = []
                self.validated_after = []

            def training_step(self, batch):
                self.steps.append([self.current_epoch, *(part.x.tolist() for part in batch)])
                return self.weight.sum()

            def validation_step(self, batch):
                self.validated_after.append(len(self.steps))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        def fit(loaders, checkpoint=None, save_to=None, model=None, held=None, **options):
            savers = []
            if save_to:
                savers = [
                    ModelCheckpoint(save_to, "batch-{step}", every_n_train_steps=1, save_top_k=-1),
                    ModelCheckpoint(
                        save_to, "validation-{step}", save_on_train_epoch_end=False, save_top_k=-1
                    ),
                    ModelCheckpoint(
                        save_to,
                        "epoch-{step}",
                        every_n_epochs=1,
                        save_on_train_epoch_end=True,
                        save_top_k=-1,
                        monitor="step",
                    ),
                ]
            quiet = dict(
                logger=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                accelerator="cpu",
            )
            options = (
                dict(max_epochs=3, num_sanity_val_steps=0, enable_checkpointing=bool(savers))
                | options
            )
            model = model or Model()
            trainer = lightning.Trainer(callbacks=savers, **quiet, **options)
            trainer.fit(model, loaders, held or loader(4, world_size=1), ckpt_path=checkpoint)
            return model

        def checkpoints(folder, steps):
            paths = [path for step in steps for path in pathlib.Path(folder).glob(f"*={step}.ckpt")]
            assert {path.name.split("-")[0] for path in paths} == {
                "batch",
                "validation",
                "epoch",
            }, paths
            return [(path, int(path.stem.split("=")[1])) for path in paths]
"""


def test_every_kind_of_checkpoint_resumes_exactly():
    code = """
        # The short loader has three batches, and so is cycled four times in an epoch of ten steps.
        whole = fit([loader(40), loader(12)], save_to="cycled").steps
        short = loader(12)
        passes = [[batch.x.tolist() for batch in short] for _ in range(12)]
        expected = [
            batch for epoch in range(3) for batch in sum(passes[4 * epoch : 4 * epoch + 4], [])[:10]
        ]
        assert [step[2] for step in whole] == expected
        for path, step in checkpoints("cycled", (5, 6, 10, 14, 20)):
            assert fit([loader(40), loader(12)], path).steps == whole[step:], path

        class Reloading(Model):
            def train_dataloader(self):
                return [loader(40), loader(12)]

        assert fit(None, model=Reloading(), reload_dataloaders_every_n_epochs=1).steps == whole

        # Lightning's count of epochs tells neither the weights nor the loader's first epoch.
        changed = loader(40, class_weights="balanced")
        changed.set_epoch(5)
        changed.set_class_weights({0: 3, 1: 1})
        whole = fit([changed], save_to="changed", limit_train_batches=4).steps
        for path, step in checkpoints("changed", (2, 4)):
            resumed = fit([loader(40, class_weights="balanced")], path, limit_train_batches=4)
            assert resumed.steps == whole[step:], path

        # Between epochs, a job may go on with other data.
        assert [step[0] for step in fit([loader(8)], "cycled/epoch-step=10.ckpt").steps] == [
            1,
            1,
            2,
            2,
        ]

        # A resume with other sizes finishes the epoch, and validates at its end.
        whole = fit([loader(80)], save_to="sizes", max_epochs=2).steps
        for path, step in checkpoints("sizes", (1, 10, 15, 20)):
            for batch_size, world_size in ((2, 1), (8, 1), (4, 2)):
                ranks = [
                    fit(
                        [loader(80, batch_size, rank=rank, world_size=world_size)],
                        path,
                        max_epochs=2,
                    )
                    for rank in range(world_size)
                ]
                steps = whole[:step] + [each for rank in ranks for each in rank.steps]
                for epoch in range(2):
                    rows = [row for number, batch in steps if number == epoch for row in batch]
                    assert sorted(rows) == list(range(80)), (path, batch_size, world_size, epoch)
                n_rest = sum(number == 0 for number, _ in ranks[0].steps)
                assert set(ranks[0].validated_after) - {0} == {n_rest, len(ranks[0].steps)} - {0}, (
                    path
                )

        # A sampler may give each epoch another length.
        def varying():
            return loader(40, sampler=lambda rng, epoch: rng.permutation([8, 20, 12][epoch % 3]))

        plain = varying()
        expected = [[epoch, batch.x.tolist()] for epoch in range(3) for batch in plain]
        model = fit([varying()], save_to="varying", held=varying())
        assert model.steps == expected
        assert model.validated_after == [2] * 2 + [7] * 5 + [10] * 3
        for path, step in checkpoints("varying", (1, 2, 4, 6, 7, 8)):
            resumed = fit([varying()], path)
            assert resumed.steps == expected[step:], path
            assert resumed.validated_after[-1] == 10 - step, path
        limited = fit([varying()], limit_train_batches=4).steps
        assert limited == expected[:6] + expected[7:]
    """
    output_of(python(PREAMBLE + code))


def test_the_fabric_example_resumes_with_fewer_ranks():
    script = ROOT / "examples/train_fabric.py"
    on_two_processes(script, "--devices=2", "--stop-after=7")
    batches = [
        batch for rank in range(2) for batch in json.loads(Path(f"seen-{rank}.json").read_text())
    ]
    assert len(batches) == 14
    example(script)
    batches += json.loads(Path("seen-0.json").read_text())
    rows = [tuple(row) for batch in batches for row in batch]
    assert sorted(rows[: len(ROWS)]) == sorted(rows[len(ROWS) :]) == sorted(ROWS)
