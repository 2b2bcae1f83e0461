"""Delivers batches as tensors, for `handle.torch()`."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from dataprovider.comm.left_out import LeftOut
from dataprovider.errors import ConfigError
from dataprovider.generator.batch import Batch
from dataprovider.generator.position import Position, Relay
from dataprovider.integrations.mover import Mover
from dataprovider.integrations.tensors import to_tensors


class _MovingBatch(NamedTuple):
    place: object  # what `_place_of` gave when it was fetched
    result: "Future[Any]"
    left_out: LeftOut | None


class TensorDelivery:
    """Turns batches into tensors on a device.

    For any device but the CPU, the next batch is moved while the current one is in use. The
    position moves only when a batch is yielded, so a saved state never counts that next one.

    Args:
        deliver: Applies the `delivery_function`, whose result is converted.
        device: As the user gave it.
    """

    def __init__(self, deliver: Callable[[Batch], Any], device: Any) -> None:
        self._deliver = deliver
        self._device = torch.device("cpu" if device is None else device)
        self._moves = self._device.type != "cpu"
        # After `is_available()`, a forked child could not use CUDA. Counting has no such effect.
        if self._device.type == "cuda" and not torch.cuda.device_count():
            raise ConfigError(
                "device='cuda' needs a GPU, and torch finds none: "
                "torch.cuda.is_available() is False."
            )
        self._mover: Mover | None = None
        self._ahead: _MovingBatch | None = None

    def deliver(self, batch: Batch) -> Any:
        tensors = to_tensors(self._deliver(batch))
        if not self._moves:
            return tensors
        mover = self._mover_of_this_process()
        return mover.finish(mover.begin(tensors))

    def take(self, position: Position, relay: Relay) -> Any:
        """Deliver the batch at the position and step past it, and begin to move the next one."""
        if not self._moves:
            tensors = self.deliver(position.fetch(relay))
            position.step()
            return tensors

        mover = self._mover_of_this_process()
        ahead = self._ahead
        self._ahead = None
        if ahead and ahead.place == _place_of(position):
            position.admit(ahead.left_out)
            tensors = mover.finish(ahead.result)
        else:
            tensors = self.deliver(position.fetch(relay))
        position.step()

        with suppress(Exception):  # It is raised again when that batch's turn comes.
            fetched = position.fetch_if_ready(relay)
            if fetched is not None:
                next_batch, left_out = fetched
                on_host = to_tensors(self._deliver(next_batch))
                self._ahead = _MovingBatch(_place_of(position), mover.begin(on_host), left_out)
        return tensors

    def _mover_of_this_process(self) -> Mover:
        """Return the mover, which is made at the first batch.

        By then a launcher has chosen the device. A forked child has none of its parent's threads,
        so it makes its own.
        """
        if self._mover is None or self._mover.pid != os.getpid():
            self._mover = Mover(self._device)
            self._ahead = None
        return self._mover


def _place_of(position: Position) -> object:
    """A provider that has been started again has another feed, and its data may have changed."""
    return position.feed, position.cursor.place
