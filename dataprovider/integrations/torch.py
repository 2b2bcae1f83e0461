"""`handle.torch()`: the same handle, yielding tensors."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from dataprovider.errors import ConfigError
from dataprovider.generator.batch import Batch
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.position import Position
from dataprovider.integrations import loader_parts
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
        self._own_mover: _Mover | None = None
        self._ahead: tuple[object, Future[Any]] | None = None

    @property
    def _mover(self) -> "_Mover | None":
        """Made at the first batch, when a launcher has chosen the device. A forked child has none of its threads."""
        if self._moves and (self._own_mover is None or self._own_mover.pid != os.getpid()):
            self._own_mover, self._ahead = _Mover(torch.device(self._device)), None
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

    def _on_host(self, batch: Batch) -> Any:
        return _map(_as_tensor, self._handle._deliver(batch))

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


class _Mover:
    """Copies batches to a device on a thread of its own; for CUDA, through pinned memory on a side stream."""

    def __init__(self, device: Any) -> None:
        self.pid, self._stream = os.getpid(), None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            device = self._stream.device  # with its index, since the current device differs from thread to thread
        self._device, self._thread = device, ThreadPoolExecutor(1, "dataprovider-mover")

    def begin(self, batch: Any) -> "Future[Any]":
        return self._thread.submit(self._move, batch)

    def _move(self, batch: Any) -> Any:
        if self._stream is None:
            return _map_tensors(lambda tensor: tensor.to(self._device), batch)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            pinned = _map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)
            moved = _map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True), pinned)
            self._stream.synchronize()  # so the batch outlives its copy, and no other stream need wait for it
        return moved

    def finish(self, moving: "Future[Any]") -> Any:
        batch = moving.result()
        if self._stream is not None:
            # Or the side stream could reuse this memory while the training stream still reads it.
            current = torch.cuda.current_stream(self._device)
            _map_tensors(lambda tensor: tensor.record_stream(current), batch)
        return batch


def _as_tensor(value: Any) -> Any:
    """Text and compound types, which torch lacks, pass through."""
    if (
        isinstance(value, np.ndarray)
        and value.dtype.type.__module__ == "ml_dtypes"
        and hasattr(torch, value.dtype.name)
    ):
        return _as_tensor(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))  # such as bfloat16
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc" or value.dtype.char in "gG":
        return value
    if min(value.strides, default=0) < 0:  # a delivery_function may have flipped it
        value = value.copy()
    return torch.from_numpy(value)


def _map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    return _map(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        items = [_map(function, each) for each in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        return {key: _map(function, each) for key, each in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        mapped = copy.copy(tree)  # without a call of its __init__, and even if it is frozen
        for field in dataclasses.fields(tree):
            object.__setattr__(mapped, field.name, _map(function, getattr(tree, field.name, None)))
        return mapped
    return function(tree)
