"""Moves batches of tensors to a device.

Only CUDA is copied to from a second thread, through pinned memory on a side stream. Other back
ends, such as MPS and XLA, make no promise about threads, so the caller's thread moves theirs.

An object that has its own `to`, such as a batch of graphs, is always moved in the caller's thread.
Its tensors cannot be reached, so they could not be handed from one CUDA stream to another.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from dataprovider.integrations.tensors import map_leaves


class Mover:
    """`begin` starts to move a batch, and `finish` returns the batch on the device."""

    def __init__(self, device: Any) -> None:
        self.pid = os.getpid()
        self._device = device
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            # This has an index. The current device, which "cuda" means, differs between threads.
            self._device = self._stream.device
            self._thread = ThreadPoolExecutor(1, "dataprovider-mover")

    def begin(self, batch: Any) -> "Future[Any]":
        if self._stream is not None:
            return self._thread.submit(self._copy_to_cuda, batch)
        moved: Future[Any] = Future()
        moved.set_result(_map_movable(self._move_tensor, batch))
        return moved

    def finish(self, moving: "Future[Any]") -> Any:
        return _map_movable(self._hand_over, moving.result())

    def _copy_to_cuda(self, batch: Any) -> Any:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            pinned = _map_movable(_pin, batch)
            moved = _map_movable(self._move_tensor, pinned)
            # So the pinned batch outlives its copy, and no other stream need wait for the copy.
            self._stream.synchronize()
        return moved

    def _move_tensor(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._device, non_blocking=self._stream is not None)

    def _hand_over(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            moved = value.to(self._device)
            if moved is None:  # It has moved its tensors in place.
                return value
            return moved
        if self._stream is not None:
            # Or the side stream could reuse this memory while the training stream still reads it.
            value.record_stream(torch.cuda.current_stream(self._device))
        return value


def _pin(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout != torch.strided:
        return value
    if 0 in value.stride():
        value = value.contiguous()  # An expanded tensor cannot be pinned as it is.
    return value.pin_memory()


def _map_movable(function: Callable[[Any], Any], batch: Any) -> Any:
    return map_leaves(function, batch, is_leaf=_has_to)


def _has_to(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))
