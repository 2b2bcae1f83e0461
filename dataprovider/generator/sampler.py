"""What trainers find where a DataLoader has its sampler."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataprovider.generator.handle import GeneratorHandle


class Sampler:
    """Passes `set_epoch` on to a handle.

    Lightning calls it unasked, and counts from 0 in each new trainer. Its count is therefore taken to begin where the
    handle stands, so that a second `fit` repeats nothing, and a state that the user has loaded is kept.
    """

    def __init__(self, handle: "GeneratorHandle") -> None:
        self._handle = handle

    def set_epoch(self, epoch: int) -> None:
        position = self._handle._position
        if "lightning" in sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]:
            if epoch == 0 or (position.resumed and position.under_way):
                position.epochs_before_trainer = max(0, position.epoch - epoch)
            epoch += position.epochs_before_trainer
        self._handle.set_epoch(epoch)
