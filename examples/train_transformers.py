"""Hugging Face's Trainer, on windows of a token file.

A second run resumes from the last checkpoint.

python examples/train_transformers.py --stop-after 13
python examples/train_transformers.py
"""

import argparse
import json
from pathlib import Path

import h5py
import numpy as np
import transformers
from transformers.trainer_utils import get_last_checkpoint

import dataprovider as dp

VOCABULARY = 400
CONTEXT = 8


class ProviderTrainer(transformers.Trainer):
    """Takes torch handles for its datasets.

    They yield whole batches, so they are the loaders too.
    """

    def get_train_dataloader(self):
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset=None):
        return eval_dataset or self.eval_dataset

    def get_test_dataloader(self, test_dataset):
        return test_dataset


class StopAfter(transformers.TrainerCallback):
    """Stands in for a job that runs out of time."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = True
            control.should_training_stop = True


def as_inputs(batch):
    """The Trainer passes a dict's entries to the model by name."""
    return {"input_ids": batch.tokens, "labels": batch.tokens}


def loader(split):
    windows = {"tokens": dp.Field("tokens", window=CONTEXT)}
    source = dp.H5Source("tokens.h5", windows, stride=CONTEXT, split=split, split_by="range")
    return dp.DataProvider(
        source, batch_size=4, world_size="auto", delivery_function=as_inputs
    ).torch()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--stop-after", type=int, help="steps")
    stop_after = parser.parse_args().stop_after

    arguments = transformers.TrainingArguments(
        "checkpoints",
        num_train_epochs=3,
        eval_strategy="epoch",
        use_cpu=True,
        report_to=[],
    )
    with arguments.main_process_first():
        Path("checkpoints").mkdir(exist_ok=True)
        if not Path("tokens.h5").exists():
            with h5py.File("tokens.h5", "w") as file:
                file["tokens"] = np.arange(VOCABULARY)

    sizes = dict(vocab_size=VOCABULARY, n_positions=CONTEXT, n_embd=16, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    )
    seen = []

    def note_first_tokens(module, _, inputs):
        if module.training:
            seen.append(inputs["input_ids"][:, 0].tolist())

    model.register_forward_pre_hook(note_first_tokens, with_kwargs=True)

    with loader((0, 0.8)) as train, loader((0.8, 1)) as validation:
        trainer = ProviderTrainer(
            model,
            arguments,
            train_dataset=train,
            eval_dataset=validation,
            callbacks=[StopAfter(stop_after)],
        )
        trainer.train(resume_from_checkpoint=get_last_checkpoint("checkpoints"))
    Path(f"seen-{arguments.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
