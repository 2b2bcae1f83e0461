"""Hugging Face's Trainer, which resumes a loader from its count of steps alone."""

import math
import sys

from dataprovider.errors import ConfigError
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.integrations.callers import running_methods


def refuse_resume_at_other_size(handle: GeneratorHandle) -> None:
    """Raise if a Trainer is about to skip batches of epochs that had another length when it saved.

    A checkpoint has the steps, and the epochs that they made. The Trainer works its place out from
    the steps and today's length of an epoch, so the two agree unless that length has changed.
    """
    module = sys.modules.get("transformers.trainer")
    if module is None:
        return
    for frame in running_methods(module.Trainer):
        trainer = frame.f_locals["self"]
        batches_in_a_step = trainer.args.gradient_accumulation_steps
        steps_in_an_epoch = math.ceil(len(handle) / batches_in_a_step)
        epoch, step = divmod(trainer.state.global_step, steps_in_an_epoch)
        resumed_at = epoch + step * batches_in_a_step / len(handle)
        saved_at = trainer.state.epoch
        if saved_at and not math.isclose(resumed_at, saved_at):
            raise ConfigError(
                f"The checkpoint was saved after {saved_at:.6g} epochs, and the Trainer would go on "
                f"after {resumed_at:.6g}, which would repeat or lose rows. Resume with the same number "
                "of processes, batch_size and gradient_accumulation_steps, or set "
                f"ignore_data_skip=True to begin epoch {epoch} afresh."
            )
        return
