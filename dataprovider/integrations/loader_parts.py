"""The `dataset` and `batch_sampler` of a torch handle.

Accelerate's `skip_first_batches` builds a DataLoader from these, and drops the sampler's first entries. So an entry
stands for a step of one loop over the handle, and skipped batches are never read.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from dataprovider.generator.handle import GeneratorHandle
from dataprovider.integrations.transformers import refuse_resume_at_other_size


class _Loop:
    """It begins at the first step that is taken, unless a loaded state has gone into the epoch already."""

    def __init__(self, handle: GeneratorHandle) -> None:
        self._handle, self._position = handle, handle._position
        self._is_empty = not self._position.begin_loop()
        self._epoch = self._position.epoch
        self._batches: Iterator[Any] | None = None

    def has_step(self, number: int) -> bool:
        position = self._position
        if self._is_empty:
            return False
        if self._batches is None and not position.under_way and number >= len(self._handle):
            if not position.resumed:  # a state from after the last batch is at the next epoch already
                position.skip(number)
            return False
        return position.epoch == self._epoch and position.left != 0

    def take(self, number: int) -> Any:
        if self._batches is None:
            if number and not self._position.under_way and self._position.has_next():
                self._position.skip(number)
            self._batches = iter(self._handle)
        return next(self._batches)


class Steps:
    """The batch sampler."""

    def __init__(self, handle: GeneratorHandle) -> None:
        self._handle = handle

    def __len__(self) -> int:
        return len(self._handle)

    def set_epoch(self, epoch: int) -> None:
        """Hugging Face's Trainer calls this on the loader that `skip_first_batches` has built."""
        refuse_resume_at_other_size(self._handle)
        self._handle.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[tuple[_Loop, int]]]:
        loop = _Loop(self._handle)
        for number in itertools.takewhile(loop.has_step, itertools.count()):
            yield [(loop, number)]


class Dataset:
    """Its `len` is the rows."""

    def __init__(self, handle: GeneratorHandle) -> None:
        self._handle = handle

    def __len__(self) -> int:
        return self._handle.n_rows

    def __getitems__(self, steps: Sequence[tuple[_Loop, int]]) -> Any:
        ((loop, number),) = steps
        return loop.take(number)
