"""Hugging Face's Trainer, with tiny models that are built here."""

import textwrap
from pathlib import Path

import pytest

from tests.integrations.test_accelerate import on_two_processes
from tests.support import output_of, python

pytestmark = [pytest.mark.needs("transformers", "accelerate"), pytest.mark.timeout(300)]


def test_the_trainer_resumes_on_the_very_next_batch_and_refuses_a_handle_as_a_dataset():
    code = """
        import json, pathlib, sys, pytest, torch, transformers, dataprovider as dp
        import train_transformers as example

        seen = []
        for sys.argv[1:] in (["--stop-after=13"], []):
            example.main()
            seen.append(json.loads(pathlib.Path("seen-0.json").read_text()))
        with example.loader((0, 0.8)) as loader:
            expected = [batch["input_ids"][:, 0].tolist() for _ in range(3) for batch in loader]
        assert seen == [expected[:13], expected[13:]] and len(expected) == 30

        class Model(torch.nn.Linear):
            def forward(self, x):
                seen.append(x.tolist())
                return {"loss": (self.weight * x).mean()}

        def trainer(kind, batch_size=4, sampler=None, **more):
            seen.clear()
            options = dict(
                num_train_epochs=3,
                gradient_accumulation_steps=2,
                save_steps=1,
                use_cpu=True,
                report_to=[],
            )
            source = dp.ArraySource({"x": range(19)})
            provider = dp.DataProvider(
                source, batch_size=batch_size, sampler=sampler, n_readers=0, delivery_function=dict
            )
            arguments = transformers.TrainingArguments("out", **options, **more)
            return kind(Model(1, 1), arguments, train_dataset=provider.torch())

        plain = trainer(transformers.Trainer)
        with pytest.raises(
            dp.ConfigError, match="trainer.get_train_dataloader = lambda: provider.torch"
        ):
            plain.train()
        assert not seen
        plain.get_train_dataloader = lambda: plain.train_dataset.torch()
        plain.train()
        whole = list(seen)
        assert sorted(sum(whole, [])) == sorted([*range(19)] * 3)

        # An epoch has five batches, which make three steps.
        for step, n_batches in ((1, 2), (3, 5), (5, 9), (7, 12)):
            trainer(example.ProviderTrainer).train(f"out/checkpoint-{step}")
            assert seen == whole[n_batches:], step

        with pytest.raises(
            dp.ConfigError, match="after 1.8 epochs.*ignore_data_skip=True to begin epoch 2"
        ):
            trainer(example.ProviderTrainer, batch_size=5).train("out/checkpoint-5")
        trainer(example.ProviderTrainer, batch_size=5, ignore_data_skip=True).train(
            "out/checkpoint-5"
        )
        assert seen[0] == sum(whole[10:], [])[:5]

        by_parity = dp.GroupSampler([row % 2 for row in range(19)])
        trainer(example.ProviderTrainer, sampler=by_parity).train()
        whole = list(seen)
        assert sorted(sum(whole, [])) == sorted([*range(19)] * 3) and len(whole) == 18
        trainer(example.ProviderTrainer, sampler=by_parity).train("out/checkpoint-4")
        assert seen == whole[8:]
        with pytest.raises(dp.ConfigError, match="2 batches in epoch 0 and 3 in epoch 1"):
            trainer(example.ProviderTrainer, sampler=lambda _, epoch: range(8 + epoch)).train()
        assert not seen
    """
    output_of(python(code))


def test_evaluation_on_two_processes_counts_every_row_once():
    code = """
        import numpy as np, pytest, torch, transformers, dataprovider as dp
        from train_transformers import ProviderTrainer

        class Model(torch.nn.Linear):
            def forward(self, x, labels=None):
                outputs = {"logits": x, "wide": x[:, None].expand(-1, 3)}
                return outputs if labels is None else {"loss": x.mean(), **outputs}

        def loader(n_rows, names=("x", "labels"), first=0, world_size="auto", **options):
            source = dp.ArraySource({name: first + np.arange(n_rows, dtype="f4") for name in names})
            options |= dict(
                batch_size=4, world_size=world_size, n_readers=0, delivery_function=dict
            )
            return dp.DataProvider(source, **options).torch()

        def metrics(prediction):
            logits, wide = prediction.predictions
            assert logits.tolist() == wide[:, 2].tolist() == prediction.label_ids.tolist()
            return {"rows": sorted(logits.tolist())}

        for as_objects in (False, True):
            options = dict(use_cpu=True, report_to=[], eval_use_gather_object=as_objects)
            arguments = transformers.TrainingArguments("out", ddp_backend="gloo", **options)
            trainer = ProviderTrainer(Model(1, 1), arguments, compute_metrics=metrics)
            assert arguments.world_size == 2
            for n_rows in (19, 17, 16, 3):
                result = trainer.evaluate(loader(n_rows))
                assert result["eval_rows"] == list(range(n_rows))
                assert result["eval_loss"] == pytest.approx((n_rows - 1) / 2)

        assert trainer.evaluate(loader(19, world_size=1))["eval_rows"] == list(range(19))
        sharded_by_hand = loader(9, first=9 * arguments.process_index, world_size=1)
        assert trainer.evaluate(sharded_by_hand)["eval_rows"] == list(range(18))

        in_file_order = loader(19, ["x"], shuffle=False, world_size=1)
        assert trainer.predict(in_file_order).predictions[0].tolist() == list(range(19))
        with pytest.raises(dp.ConfigError, match="not be in file order.*world_size=1"):
            trainer.predict(loader(19, shuffle=False))
        with pytest.raises(dp.ConfigError, match="Leave even_batches=False out"):
            trainer.evaluate(loader(17, even_batches=False))
        torch.distributed.destroy_process_group()
    """
    Path("evaluate_shards.py").write_text(textwrap.dedent(code))
    on_two_processes("evaluate_shards.py")
