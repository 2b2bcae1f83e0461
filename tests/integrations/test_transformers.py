"""Hugging Face's Trainer, with tiny models that are built here."""

import pytest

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

        def trainer(kind, batch_size=4, **more):
            seen.clear()
            options = dict(num_train_epochs=3, gradient_accumulation_steps=2, save_steps=1, use_cpu=True, report_to=[])
            source = dp.ArraySource({"x": range(19)})
            provider = dp.DataProvider(source, batch_size=batch_size, n_readers=0, delivery_function=dict)
            arguments = transformers.TrainingArguments("out", **options, **more)
            return kind(Model(1, 1), arguments, train_dataset=provider.torch())

        plain = trainer(transformers.Trainer)
        with pytest.raises(dp.ConfigError, match="trainer.get_train_dataloader = lambda: provider.torch"):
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

        with pytest.raises(dp.ConfigError, match="after 1.8 epochs.*ignore_data_skip=True to begin epoch 2"):
            trainer(example.ProviderTrainer, batch_size=5).train("out/checkpoint-5")
        trainer(example.ProviderTrainer, batch_size=5, ignore_data_skip=True).train("out/checkpoint-5")
        assert seen[0] == sum(whole[10:], [])[:5]
    """
    output_of(python(code))
