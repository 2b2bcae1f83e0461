"""`handle.torch()`: the same handle, yielding tensors."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch

from dataprovider.errors import ConfigError
from dataprovider.generator.batch import Batch
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.position import Position
from dataprovider.integrations import loader_parts, transformers_evaluation
from dataprovider.integrations.mover import Mover
from dataprovider.integrations.tensors import to_tensors
from dataprovider.integrations.wrapper import Wrapper


class TorchHandle(Wrapper):
    """Yields tensors.

    For another device than the CPU, the next batch is moved while this one is in use. The position moves only when a
    batch is yielded, so a saved state never counts that one.
    """

    prefetch_factor = None  # Accelerate copies it into a DataLoader without workers

    def __init__(self, handle: GeneratorHandle, device: Any) -> None:
        super().__init__(handle)
        self._device = device
        self._moves = device is not None and torch.device(device).type != "cpu"
        # Not is_available(), after which a forked child could not use CUDA.
        if self._moves and torch.device(device).type == "cuda" and not torch.cuda.device_count():
            raise ConfigError("device='cuda' needs a GPU, and torch finds none: torch.cuda.is_available() is False.")
        self._own_mover: Mover | None = None
        self._ahead: tuple[object, Future[Any]] | None = None

    @property
    def _mover(self) -> Mover | None:
        """Made at the first batch, when a launcher has chosen the device. A forked child has none of its threads."""
        if self._moves and (self._own_mover is None or self._own_mover.pid != os.getpid()):
            self._own_mover, self._ahead = Mover(torch.device(self._device)), None
        return self._own_mover

    @property
    def dataset(self) -> loader_parts.Dataset:
        """Its `len` is the rows."""
        return loader_parts.Dataset(self)

    @property
    def batch_sampler(self) -> loader_parts.Steps:
        return loader_parts.Steps(self)

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch

    @property
    def batch_size(self) -> int:
        return self._position.stream.batch_size

    @batch_size.setter
    def batch_size(self, same: int) -> None:
        """`__setattr__` has refused any other."""

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        trainer = transformers_evaluation.evaluating_trainer(self)
        if trainer is None:
            return batches
        return transformers_evaluation.gathered_exactly(trainer, self, batches)

    def _on_host(self, batch: Batch) -> Any:
        return to_tensors(self._handle._deliver(batch))

    def _deliver(self, batch: Batch) -> Any:
        tensors = self._on_host(batch)
        return self._mover.finish(self._mover.begin(tensors)) if self._mover else tensors

    def _take(self, position: Position) -> Any:
        if self._mover is None:
            return super()._take(position)
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] == (position.feed, position.stream, position.epoch, position.batch):
            batch = self._mover.finish(ahead[1])
        else:
            batch = self._deliver(position.fetch(self._relay))
        position.step()
        with suppress(Exception):  # it is raised again when that batch's turn comes
            if (following := position.fetch_if_ready(self._relay)) is not None:
                place = position.feed, position.stream, position.epoch, position.batch
                self._ahead = place, self._mover.begin(self._on_host(following))
        return batch

    def torch(self, device: Any = None) -> GeneratorHandle:
        return self._handle.torch(device)

    def __repr__(self) -> str:
        return f"{self._handle!r}.torch({'' if self._device is None else repr(self._device)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchHandle, (self._handle, self._device)
