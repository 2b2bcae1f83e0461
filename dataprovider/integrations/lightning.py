"""Keeps a training loader in step with Lightning's `Trainer`.

Lightning's epochs are not a handle's. Each new trainer counts from 0, and a loader that is cycled
beside a longer one makes several passes in each. So a handle goes on from where it stands, and
Lightning's count only places a handle that has no position of its own yet.

Lightning also counts the batches of an epoch, and ends the epoch by that count. After a resume
with other sizes the count is in the old units, so it is corrected here. And it asks for a
loader's length only once, so it is told when a sampler of the user's gives an epoch another one.

This module does not import Lightning, which has two package names.
"""

import math
import sys
from contextlib import suppress
from typing import Any

from dataprovider.errors import ConfigError
from dataprovider.generator.position import Position
from dataprovider.integrations.callers import running_methods
from dataprovider.integrations.lengths import lengths_may_differ
from dataprovider.integrations.protocol import Handle


class Sampler:
    """What trainers find where a DataLoader has its sampler. It passes `set_epoch` on to a handle.

    Lightning calls `set_epoch` unasked, with a count of its own that need not be the handle's.
    That count is translated, and any other number is taken as it is.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def set_epoch(self, epoch: int) -> None:
        trainer = _running_trainer()
        if trainer is not None and _begins_training_on(trainer, self._handle, epoch):
            _begin_epoch(trainer, self._handle, epoch)
        else:
            self._handle.set_epoch(epoch)
            if trainer is not None:
                _renew_validation_length(trainer, self._handle)


def _running_trainer() -> Any:
    """Return the `Trainer` from within which this is called, or None."""
    trainer_classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if package in sys.modules:
            trainer_classes.append(sys.modules[package].Trainer)
    for frame in running_methods(tuple(trainer_classes)):
        return frame.f_locals["self"]
    return None


def _begins_training_on(trainer: Any, handle: Handle, epoch: int) -> bool:
    """Whether `epoch` is the trainer's own count, and `handle` is one of its training loaders."""
    if not trainer.training or epoch != trainer.fit_loop.epoch_progress.current.processed:
        return False
    return any(loader is handle for loader in _training_loaders(trainer))


def _begin_epoch(trainer: Any, handle: Handle, trainers_epoch: int) -> None:
    """Put a training loader where an unbroken run would have it. A second call changes nothing."""
    position = handle._position
    batch_progress = trainer.fit_loop.epoch_loop.batch_progress
    was_saved_between_epochs = _load_state_of_finished_epoch(trainer, handle)
    if position.resumed:
        _renew_training_length(trainer, handle)

    if position.resumed and not was_saved_between_epochs:
        if trainer.ckpt_path is None:
            return  # The user has loaded this state.
        # Lightning has not reset its progress yet, so that is still as the checkpoint has it.
        _correct_batch_count(trainer, epoch_is_over=batch_progress.is_last_batch)
        if not batch_progress.is_last_batch:
            return

    epoch = position.epoch
    if position.under_way:
        epoch += 1
    if not position.n_yielded and not position.resumed:
        passes_in_an_epoch = math.ceil(_steps_in_an_epoch(trainer, handle) / max(1, len(handle)))
        epoch = max(epoch, trainers_epoch * passes_in_an_epoch)
    handle.set_epoch(epoch)
    _renew_training_length(trainer, handle)


def _renew_training_length(trainer: Any, handle: Handle) -> None:
    """Set again all that Lightning has worked out from a training loader's length."""
    if not lengths_may_differ(handle):
        return
    loop = trainer.fit_loop
    for index, loader in enumerate(_training_loaders(trainer)):
        if loader is handle:
            loop._combined_loader.limits[index] = _limited(len(handle), trainer.limit_train_batches)
    if math.isinf(loop.max_batches):
        return
    loop.max_batches = len(loop._combined_loader)
    loop._data_fetcher.length = loop.max_batches
    if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))


def _renew_validation_length(trainer: Any, handle: Handle) -> None:
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None or not lengths_may_differ(handle):
        return
    for index, loader in enumerate(loop._combined_loader.flattened):
        if loader is handle:
            loop._max_batches[index] = _limited(len(handle), trainer.limit_val_batches)


def _limited(n_batches: int, limit: float) -> int:
    """Lightning's limit is a number of batches, or as a float a share of them."""
    if isinstance(limit, int):
        return min(n_batches, limit)
    return max(1, int(n_batches * limit))


def _training_loaders(trainer: Any) -> list[Any]:
    loaders: list[Any] = trainer.fit_loop._combined_loader.flattened
    return loaders


def _steps_in_an_epoch(trainer: Any, handle: Handle) -> int:
    """Beside a loader of unknown length, an epoch is taken to be one pass."""
    if math.isinf(trainer.num_training_batches):
        return len(handle)
    return int(trainer.num_training_batches)


def _load_state_of_finished_epoch(trainer: Any, handle: Handle) -> bool:
    """Load the handle's state from a checkpoint that was saved after an epoch's end.

    Lightning keeps such states without loading them. They still hold what its count of epochs
    cannot tell, such as changed class weights or the epochs of an earlier `fit`.
    Returns whether there was such a state.
    """
    states = trainer.fit_loop._combined_loader_states_to_load
    stateful_loaders = []
    for loader in _training_loaders(trainer):
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            stateful_loaders.append(loader)
    if len(states) != len(stateful_loaders):
        return False
    for index, loader in enumerate(stateful_loaders):
        if loader is handle and states[index] is not None:
            # Between epochs, Lightning lets a job go on with other data. That starts afresh.
            with suppress(ConfigError):
                handle.load_state_dict(states[index])
            states[index] = None  # The trainer keeps the list, and later epochs must not go back.
            return True
    return False


def _correct_batch_count(trainer: Any, epoch_is_over: bool) -> None:
    """Make Lightning's count of this epoch's batches leave room for exactly those that remain."""
    n_steps = trainer.num_training_batches
    if math.isinf(n_steps):
        return
    if epoch_is_over:
        n_remaining = 0
    else:
        # Only a loader that is as long as the epoch can say how much of the epoch is left.
        remainders = []
        for loader in _training_loaders(trainer):
            position = getattr(loader, "_position", None)
            if isinstance(position, Position) and len(loader) == n_steps and position.under_way:
                remainders.append(position.length - position.batch)
        if not remainders:
            return
        n_remaining = max(remainders)

    count = trainer.fit_loop.epoch_loop.batch_progress.current
    shift = n_steps - n_remaining - count.ready
    count.ready += shift
    count.started += shift
    count.processed += shift
    count.completed += shift
