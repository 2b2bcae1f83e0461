"""The user's `process_function`, and the seeds of all that is random in a batch."""

import inspect
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.checks import Function
from dataprovider.errors import WorkerError, blame, shown
from dataprovider.plan.permutation import derive
from dataprovider.plan.stream import Stream
from dataprovider.reading.returned import as_arrays
from dataprovider.sources import items

_globals_lock = threading.RLock()  # The generators that it guards are global too.
os.register_at_fork(after_in_child=_globals_lock._at_fork_reinit)  # type: ignore[attr-defined]


def batch_key(stream: Stream, epoch: int, batch: int) -> int:
    """Return the seed of everything random in one batch."""
    return derive(
        stream.seed, "batch", epoch, stream.rank, stream.detour.steps_before(epoch) + batch
    )


def seed_globals(key: int) -> None:
    """Seed each global generator, so that a batch draws the same in whichever reader gets it."""
    random.seed(derive(key, "python"))
    np.random.seed(derive(key, "numpy") % (1 << 32))
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(derive(key, "torch"))


def globals_state() -> tuple[Any, ...]:
    """Return the states of Python's, NumPy's and torch's global generators."""
    torch = sys.modules.get("torch")
    of_torch = torch.default_generator.get_state() if torch else None
    return random.getstate(), np.random.get_state(legacy=False), of_torch


def set_globals(state: tuple[Any, ...]) -> None:
    of_python, of_numpy, of_torch = state
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    if of_torch is not None:
        sys.modules["torch"].default_generator.set_state(of_torch)


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Put the global generators back as they were afterwards. Threads take turns in here."""
    with _globals_lock:
        state = globals_state()
        numpy: Any = np.random
        callers_generator = numpy.get_bit_generator()
        if not isinstance(callers_generator, np.random.MT19937):
            numpy.set_bit_generator(np.random.MT19937(0))  # This is the kind that a reader has.
        try:
            yield
        finally:
            numpy.set_bit_generator(callers_generator)
            set_globals(state)


def initialise(function: Function | None, number: int) -> None:
    """Call a `worker_init_function`."""
    try:
        if function:
            function(number)
    except (Exception, SystemExit) as error:
        raise blame("worker_init_function", error) from error


class Process:
    """A user's `process_function`, whose results are turned into named arrays."""

    def __init__(self, function: Function) -> None:
        try:
            parameters = dict(inspect.signature(function).parameters)
        except (TypeError, ValueError):  # A built-in function may have no signature.
            parameters = {}
        self._function = function
        self._takes_rng = "rng" in parameters
        # The first parameter gets the batch, whatever its name. An epoch with a default is kept.
        self._takes_epoch = False
        if "epoch" in list(parameters)[1:]:
            self._takes_epoch = parameters["epoch"].default is inspect.Parameter.empty

    def __call__(
        self, batch: dict[str, Any], key: int, epoch: int, number: int
    ) -> dict[str, Array]:
        """Process the batch with this number in an epoch. `key` is from `batch_key`."""
        keywords: dict[str, Any] = {}
        if self._takes_epoch:
            keywords["epoch"] = epoch
        if self._takes_rng:
            keywords["rng"] = np.random.default_rng(key)
        try:
            result = self._function(batch, **keywords)
        except (Exception, SystemExit) as error:
            _add_hint(error, batch)
            raise blame(f"process_function, on batch {number} of epoch {epoch},", error) from error

        if isinstance(result, np.ndarray):
            fields = items.members((result,))
        elif isinstance(result, list):
            fields = items.members(tuple(result))
        else:
            fields = items.members(result)
        if fields is None:
            expected = "a dict or a sequence of arrays"
            raise WorkerError(f"process_function must return {expected}, not {shown(result)}.")
        return as_arrays(items.flatten(fields))


def _add_hint(error: BaseException, batch: dict[str, Any]) -> None:
    """Explain the two usual mistakes in a `process_function`."""
    if isinstance(error, AttributeError) and error.obj is batch and error.name in batch:
        error.add_note(f"process_function gets a dict. Write batch[{error.name!r}].")
    # Without a frame of the function in the traceback, the call itself has failed.
    if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
        error.add_note(
            "process_function gets the batch first, and then only `rng` and `epoch`, by name."
        )
