"""What trainers find where a DataLoader has its sampler."""

from dataprovider.generator.handle import GeneratorHandle
from dataprovider.integrations import lightning


class Sampler:
    """Passes `set_epoch` on to a handle.

    Lightning calls `set_epoch` unasked, with a count of its own that need not be the handle's.
    That count is translated, and any other number is taken as it is.
    """

    def __init__(self, handle: GeneratorHandle) -> None:
        self._handle = handle

    def set_epoch(self, epoch: int) -> None:
        trainer = lightning.running_trainer()
        if trainer is not None and lightning.begins_training_on(trainer, self._handle, epoch):
            lightning.begin_epoch(trainer, self._handle, epoch)
        else:
            self._handle.set_epoch(epoch)
