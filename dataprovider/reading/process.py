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
from dataprovider.samples import values
from dataprovider.sources import items

_globals_lock = threading.RLock()  # one for the process, as the generators that it guards are
os.register_at_fork(after_in_child=_globals_lock._at_fork_reinit)  # type: ignore[attr-defined]


def batch_key(stream: Stream, epoch: int, batch: int) -> int:
    """The seed of everything random in one batch."""
    return derive(stream.seed, "batch", epoch, stream.rank, stream.detour.steps_before(epoch) + batch)


def seed_globals(key: int) -> None:
    """Make what a batch draws independent of the reader that gets it. Each generator gets a seed of its own."""
    random.seed(derive(key, "python"))
    np.random.seed(derive(key, "numpy") % (1 << 32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(derive(key, "torch"))


def globals_state() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(legacy=False), torch and torch.default_generator.get_state()


def set_globals(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        sys.modules["torch"].default_generator.set_state(state[2])


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Afterwards, the generators that `seed_globals` sets are as they were before. Threads take turns in here."""
    with _globals_lock:
        state = globals_state()
        numpy: Any = np.random
        callers = numpy.get_bit_generator()
        if not isinstance(callers, np.random.MT19937):
            numpy.set_bit_generator(np.random.MT19937(0))  # the kind that a reader has
        try:
            yield
        finally:
            numpy.set_bit_generator(callers)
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
        except (TypeError, ValueError):  # built-in functions may have no signature
            parameters = {}
        self._function, self._takes_rng = function, "rng" in parameters
        self._takes_epoch = "epoch" in list(parameters)[1:] and parameters["epoch"].default is inspect.Parameter.empty

    def __call__(self, batch: dict[str, Any], key: int, epoch: int, number: int) -> dict[str, Array]:
        extras: dict[str, Any] = {"epoch": epoch} if self._takes_epoch else {}
        extras |= {"rng": np.random.default_rng(key)} if self._takes_rng else {}
        try:
            result = self._function(batch, **extras)
        except (Exception, SystemExit) as error:
            if isinstance(error, AttributeError) and error.obj is batch and error.name in batch:
                error.add_note(f"process_function gets a dict. Write batch[{error.name!r}].")
            if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
                error.add_note("process_function gets the batch first, and then only `rng` and `epoch`, by name.")
            raise blame(f"process_function, on batch {number} of epoch {epoch},", error) from error
        fields = items.members(
            (result,) if isinstance(result, np.ndarray) else tuple(result) if isinstance(result, list) else result
        )
        if fields is None:
            raise WorkerError(f"process_function must return a dict or a sequence of arrays, not {shown(result)}.")
        return {name: _as_array(name, value) for name, value in items.flatten(fields).items()}


def _as_array(name: object, value: Any) -> Array:
    try:
        return values.as_array(value)
    except ValueError as error:
        raise WorkerError(
            f"process_function returned {name!r}, which makes no array: {error}. Pad or stack it."
        ) from None
