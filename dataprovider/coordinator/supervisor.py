"""Starts the fillers and readers, and replaces those that die.

Workers are forks of the coordinator, which has never run a user's code. So they start in milliseconds, and share its
modules and its catalog.
"""

import dataclasses
import logging
import socket
from contextlib import suppress
from functools import partial

from dataprovider import processes
from dataprovider.comm import control, messages
from dataprovider.comm.messages import Attach, Working
from dataprovider.coordinator.channels import Channels
from dataprovider.errors import WorkerError
from dataprovider.memory.requests import Requests
from dataprovider.scheduler.scheduler import Scheduler
from dataprovider.scheduler.tasks import Role
from dataprovider.workers import loop
from dataprovider.workers.context import Context
from dataprovider.workers.filler import Filler
from dataprovider.workers.reader import Reader

log = logging.getLogger("dataprovider")

_FALSE_STARTS = 5  # in a row, after which the provider gives up; a hang counts for all of them


@dataclasses.dataclass
class Child:
    """A worker's process, as its parent knows it."""

    process: processes.Fork
    role: Role
    number: int
    lifeline: socket.socket
    false_starts: int


class Supervisor:
    """There is a child for each worker that the scheduler knows, until it has been reaped."""

    def __init__(self, context: Context, scheduler: Scheduler, channels: Channels) -> None:
        self._context, self._scheduler, self._channels = context, scheduler, channels
        self.requests = Requests(context.segments.requests)
        self.children: dict[int, Child] = {}

    def start(self) -> None:
        for number in range(self._scheduler.sizing.n_fillers):
            self._spawn("filler", number)
        for number in range(self._scheduler.sizing.n_readers):
            self._spawn("reader", number)

    def _spawn(self, role: Role, number: int, false_starts: int = 0) -> None:
        peer = self._channels.open(self._on_message, can_wait=role == "filler")
        start = partial(Filler, self._context) if role == "filler" else partial(Reader, self._context, number)
        ours, theirs = socket.socketpair()
        with theirs:
            main = partial(loop.run, start, self._channels.driver, self._channels.name(peer), theirs)
            process = processes.Fork(main, [theirs.fileno(), *dataclasses.astuple(self._context.segments)])
        self.children[peer] = Child(process, role, number, ours, false_starts)
        self._scheduler.worker_spawned(peer, role)

    def _on_message(self, peer: int) -> None:
        while (data := self._channels.read(peer)) is not None:
            message = messages.from_worker(data)
            if isinstance(message, Attach):
                self._channels.connected(peer)
                self._scheduler.worker_started(peer)
            elif isinstance(message, Working):
                self._scheduler.working(peer, message)
                self._channels.write(peer, message)
            else:
                self._scheduler.done(peer, message, self.requests.read)

    def kill(self, peer: int) -> None:
        self.children[peer].process.kill()

    def reap(self) -> None:
        for peer, child in list(self.children.items()):
            if (status := child.process.reap()) is not None:
                self._on_message(peer)
                self._channels.close(peer)
                del self.children[peer]
                self._replace(peer, child, status)

    def _replace(self, peer: int, child: Child, status: int) -> None:
        raise_last_words(child.lifeline)
        worker, timeout = self._scheduler.tasks.workers[peer], self._scheduler.sizing.worker_timeout
        cause = (
            f"hung for {timeout:g} s (worker_timeout) and was killed"
            if worker.hung
            else processes.cause_of_death(status)
        )
        false_starts = 0 if worker.started else child.false_starts + (_FALSE_STARTS if worker.hung else 1)
        if false_starts >= _FALSE_STARTS:
            raise WorkerError(f"A {child.role} {cause} while it loaded the user's code or ran worker_init_function.")
        log.warning(
            "%s %d (pid %d) %s, and is replaced.", child.role.capitalize(), child.number, child.process.pid, cause
        )
        self._scheduler.worker_reaped(peer, cause)
        self._spawn(child.role, child.number, false_starts)

    def stop(self) -> None:
        for child in self.children.values():
            child.process.kill()
        for child in self.children.values():
            child.process.reap(now=True)
        self.children.clear()


def raise_last_words(lifeline: socket.socket) -> None:
    """Raise the error that a dead child left on its socket, if any, and close the socket."""
    with lifeline, suppress(BlockingIOError, ConnectionError):
        words = control.unframe(bytearray(lifeline.recv(1 << 16, socket.MSG_DONTWAIT)))
        if isinstance(words, control.Refusal):
            raise words.failure.error()
