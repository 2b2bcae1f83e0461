"""The background writers. One that is killed starts again, since its file appears only when it is complete."""

import logging
import socket
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from dataprovider import processes
from dataprovider.coordinator.supervisor import raise_last_words
from dataprovider.errors import DataProviderError, WorkerError
from dataprovider.workers import writer
from dataprovider.workers.context import Context

log = logging.getLogger("dataprovider")

_ATTEMPTS = 4


class _Writer(NamedTuple):
    process: processes.Fork
    number: int
    attempt: int
    lifeline: socket.socket


class Writers:
    """The writers' processes that still run, and the errors of those that have failed for good."""

    def __init__(self, context: Context, batches: Callable[[], Iterable[object]]) -> None:
        self._context, self._batches = context, batches
        self.running: dict[int, _Writer] = {}  # by pid
        self.failures: list[DataProviderError] = []

    def spawn(self, number: int, attempt: int = 1) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            main = partial(writer.run, self._context, number, self._batches, theirs)
            process = processes.Fork(main, [theirs.fileno(), self._context.segments.functions])
        self.running[process.pid] = _Writer(process, number, attempt, ours)

    def reap(self) -> None:
        for pid, (process, number, attempt, lifeline) in list(self.running.items()):
            if (status := process.reap()) is None:
                continue
            del self.running[pid]
            try:
                raise_last_words(lifeline)
                if status and attempt == _ATTEMPTS:
                    raise WorkerError(f"Writer {number} {processes.cause_of_death(status)}, {attempt} times in all.")
            except DataProviderError as error:
                log.warning("%s", error)
                self.failures.append(error)
            else:
                if status:
                    log.warning("Writer %d %s, and starts again.", number, processes.cause_of_death(status))
                    self.spawn(number, attempt + 1)

    def stop(self) -> None:
        for each in self.running.values():
            each.process.reap(now=True)
