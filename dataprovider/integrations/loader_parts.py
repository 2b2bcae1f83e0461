"""The `dataset` and `batch_sampler` of a torch handle.

Accelerate's `skip_first_batches` builds a DataLoader from these two, and drops the first entries of
the batch sampler. So an entry stands for one step of a loop over the handle. The dataset moves the
handle to the first step that it is asked for, and the skipped batches are never read.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from dataprovider.integrations.protocol import Handle
from dataprovider.integrations.transformers import refuse_resume_at_other_size


class _Loop:
    """One loop over a handle.

    It begins at the first step that is taken, unless a loaded state has gone into the epoch.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._position = handle._position
        self._is_empty = not self._position.begin_loop()
        self._epoch = self._position.epoch
        self._batches: Iterator[Any] | None = None

    def has_step(self, number: int) -> bool:
        position = self._position
        if self._is_empty:
            return False
        has_begun = self._batches is not None or position.under_way
        if not has_begun and number >= len(self._handle):
            # The whole epoch was skipped. A state from its last batch is at the next one already.
            if not position.resumed:
                position.skip(number)
            return False
        return position.epoch == self._epoch and position.batches_left != 0

    def take(self, number: int) -> Any:
        if self._batches is None:
            if number and not self._position.under_way and self._position.has_next():
                self._position.skip(number)
            self._batches = iter(self._handle)
        return next(self._batches)


class BatchSampler:
    """Yields a list of one entry for each batch: the loop, and the number of its step."""

    def __init__(self, handle: Handle) -> None:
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
    """Gives the batch for an entry of the batch sampler. Its `len` is the rows."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __len__(self) -> int:
        return self._handle.n_rows

    def __getitems__(self, entries: Sequence[tuple[_Loop, int]]) -> Any:
        [(loop, number)] = entries
        return loop.take(number)
