"""Keeps a saved state exact while Keras's `fit` reads ahead.

TensorFlow takes batches from a dataset long before it trains on them, and JAX takes one early on an
accelerator. A dataset is not told when their turn comes, but a callback is. So this callback joins
the running `fit`, and remembers the state before each batch that is still waiting.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import keras

from dataprovider.generator.tally import Tally
from dataprovider.integrations.callers import running_methods
from dataprovider.integrations.protocol import Handle


class _WaitingBatch(NamedTuple):
    state_before: dict[str, Any]
    tally_before: Tally
    ends_pass: bool


class ReadAhead(keras.callbacks.Callback):  # type: ignore[misc]
    """The batches that `fit` has taken from one dataset, and has not trained on yet.

    Args:
        handle: The dataset's handle.
        lock: The dataset's lock, which its reading thread holds while it moves the handle.
        on_end: Called under that lock when `fit` ends.
    """

    def __init__(
        self, handle: Handle, lock: AbstractContextManager[Any], on_end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._handle = handle
        self._lock = lock
        self._on_end = on_end
        self._is_fitting = False
        self._callbacks: Any = None  # those of the `fit` that began the latest epoch
        self._has_trained = False  # in that epoch
        self._waiting: deque[_WaitingBatch] = deque()
        self._n_begun_unread = 0  # batches whose step has begun before they were read
        self._place = (0, 0)  # where the last read left the handle

    def begin_epoch(self, variables: dict[str, Any]) -> bool:
        """Join the `fit` that is beginning an epoch. Returns whether batches were given back.

        Batches wait from one epoch to the next only within one `fit`. Others are given back: those
        that Keras took to build the model, and those of a `fit` that an exception has ended.

        Args:
            variables: What `variables_of_running_fit` returns.
        """
        callbacks = variables.get("callbacks")
        n_given_back = 0
        if self._waiting and not (self._has_trained and callbacks is self._callbacks):
            n_given_back = self.give_back()
        self._is_fitting = bool(variables)
        self._callbacks = callbacks
        self._has_trained = False
        self._n_begun_unread = 0

        # While `fit` takes its first look at the data, it has not made its list of callbacks yet.
        if isinstance(callbacks, keras.callbacks.CallbackList) and self not in callbacks.callbacks:
            self.set_model(callbacks.model)
            callbacks.callbacks = [*callbacks.callbacks, self]
        return n_given_back > 0

    @contextmanager
    def reading(self, ends_pass: bool) -> Iterator[None]:
        """Note the batch that is read within this block. The caller holds the lock."""
        if not self._is_fitting:
            yield
            return
        position = self._handle._position
        state_before = position.save()
        tally_before = position.tally
        yield
        self._waiting.append(_WaitingBatch(state_before, tally_before, ends_pass))
        self._place = position.step_in_epoch
        position.state_in_training = self._state
        position.tally_in_training = self._tally
        self._release_begun_batches()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        with self._lock:
            if self._is_fitting:
                self._has_trained = True
                self._n_begun_unread += self.model.steps_per_execution
                self._release_begun_batches()

    def on_train_end(self, logs: Any = None) -> None:
        with self._lock:
            if self._is_fitting:
                self._is_fitting = False
                self._on_end()

    def _release_begun_batches(self) -> None:
        while self._waiting and self._n_begun_unread:
            self._n_begun_unread -= 1
            if self._waiting.popleft().ends_pass:
                self._n_begun_unread = 0  # A pass's last step may have fewer batches than others.

    def _is_ahead(self) -> bool:
        """Whether batches are waiting, and nobody has moved the handle since they were read."""
        position = self._handle._position
        is_untouched = (
            position.state_in_training is not None and position.step_in_epoch == self._place
        )
        return bool(self._waiting) and is_untouched

    def _state(self) -> dict[str, Any]:
        with self._lock:
            if self._is_ahead():
                return copy.deepcopy(self._waiting[0].state_before)
            return self._handle._position.save()

    def _tally(self) -> Tally:
        with self._lock:
            if self._is_ahead():
                return self._waiting[0].tally_before
            return self._handle._position.tally

    def give_back(self) -> int:
        """Move the handle back to the first waiting batch. Returns how many were waiting."""
        n_unused = 0
        if self._is_ahead():
            n_unused = len(self._waiting)
            position = self._handle._position
            position.n_yielded -= n_unused
            self._handle.load_state_dict(self._waiting[0].state_before)
            position.tally = self._waiting[0].tally_before  # A state lists only the first rows.
            # After training, the handle stands as after a `break`. A mere look has begun nothing.
            position.resumed = not self._has_trained
        self.forget()
        return n_unused

    def forget(self) -> None:
        """Keras has dropped the batches that were waiting."""
        self._waiting.clear()
        self._handle._position.state_in_training = None
        self._handle._position.tally_in_training = None


def variables_of_running_fit() -> dict[str, Any]:
    """Return the local variables of the `fit` that is calling. Its validation gets none."""
    for frame in running_methods(keras.Model):
        method = frame.f_code.co_name
        if method == "fit":
            return frame.f_locals
        if method in ("evaluate", "predict"):
            break
    return {}
