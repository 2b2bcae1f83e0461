"""A generator's connection to the coordinator: its control socket, its channel, and the buckets' memory."""

import os
import pickle
import select
import socket
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dataprovider.comm import control, drivers, messages, runtime
from dataprovider.comm.control import Lifeline
from dataprovider.comm.driver import Channel
from dataprovider.comm.messages import Attach, Message, Ready, Refreshed
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import DataProviderError, ServiceError
from dataprovider.generator.loans import Loans
from dataprovider.memory.buckets import Buckets
from dataprovider.memory.streams import StreamSlot

_WRITE_SECONDS = 0.2  # between looks at the lifeline, while a channel is full


class Unreachable(ServiceError):
    """Nobody serves in this folder, or it ended before it answered."""


class Connection:
    """Every wait here also watches the lifeline, so a coordinator's death is an error and never a hang."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lifeline = dial(folder, generator=True)
        self._channel: Channel | None = None
        self._error: DataProviderError | None = None
        self._side_line: Lifeline | None = None
        self._asking, self._n_unanswered = threading.Lock(), 0
        self.closed = False
        _connections.add(self)
        try:
            if not isinstance(welcome := self._lifeline.receive(), control.Welcome):
                raise Unreachable("The coordinator ended while this generator was connecting.")
            if len(self._lifeline.fds) < control.N_DESCRIPTORS:
                raise ServiceError("This process has too many open files to receive the shared memory.")
            self.info = welcome.info
            self._side_line = Lifeline(socket.socket(fileno=self._lifeline.fds.pop()))
            self._side_line.socket.settimeout(None)
            buckets_fd, self.overlays_fd, streams_fd = self._lifeline.fds
            self.stream_slot = StreamSlot(streams_fd, welcome.stream_slot)
            self.buckets = Buckets(buckets_fd)
            self.loans = Loans(self.buckets)
            try:
                self._channel = drivers.resolve(pickle.loads(welcome.driver)).open(welcome.channel)
            except FileNotFoundError:
                raise Unreachable("The coordinator ended while this generator was connecting.") from None
            self._poll = select.poll()
            for fd in (self._channel.fileno(), self._lifeline.socket.fileno()):
                self._poll.register(fd, select.POLLIN)
            self.send(Attach())
        except BaseException:
            self.close()
            raise

    def send(self, message: Message) -> None:
        assert self._channel
        data = messages.encode(message)
        while not self._channel.write(data, timeout=_WRITE_SECONDS):
            self.check()

    def receive(self, block: bool) -> Ready | Refreshed | None:
        assert self._channel
        while (data := self._channel.try_read()) is None:
            if not block:
                return None
            self.check(None)
        message: Ready | Refreshed = messages.to_generator(data)
        return message

    def check(self, timeout: float | None = 0) -> None:
        """Raise if the coordinator has gone. With no `timeout`, first wait for that or for a message."""
        ended = self._error or any(fd == self._lifeline.socket.fileno() for fd, _ in self._poll.poll(timeout))
        if self.closed:  # by a signal handler, during the wait
            raise ServiceError("This generator has been closed.")
        if ended:
            self._fail()

    def _fail(self) -> NoReturn:
        if self._error is None:
            try:
                self._lifeline.receive()
                runtime.claimed(self._folder)
                self._error = ServiceError(
                    "The coordinator has died, or this generator was closed. state_dict() is still good: load it into "
                    "a new provider to go on."
                )
            except DataProviderError as error:
                self._error = error
        raise type(self._error)(str(self._error))

    def statistics(self) -> Statistics | None:
        """Any thread may ask. None if the coordinator has gone."""
        assert self._side_line
        with self._asking, suppress(OSError):
            self._side_line.send(control.Ask())
            self._n_unanswered += 1  # more than one after Ctrl-C
            while isinstance(answer := self._side_line.receive(), control.Report):
                self._n_unanswered -= 1
                if not self._n_unanswered:
                    return answer.statistics
        return None

    def interrupt(self) -> None:
        """Wake a thread that is waiting."""
        with suppress(OSError):
            self._lifeline.socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if hasattr(self, "loans"):
            self.loans.settle()
            self.buckets.forget()
        if self._channel:
            self._channel.close()
        if self._side_line:
            self._side_line.close()
        self._lifeline.close()


def dial(folder: Path, *, generator: bool, timeout: float | None = None) -> Lifeline:
    try:
        return Lifeline.dial(folder, generator=generator, timeout=timeout)
    except (FileNotFoundError, ConnectionError):
        raise Unreachable(
            f"No provider is running in {folder}. A handle works only on its provider's machine, while that runs."
        ) from None
    except OSError as error:
        raise ServiceError(f"Cannot connect to the provider in {folder}: {error.strerror}.") from None


def ask_for_statistics(folder: Path, timeout: float | None = None) -> Statistics:
    with dial(folder, generator=False, timeout=timeout) as lifeline:
        lifeline.send(control.Ask())
        if not isinstance(answer := lifeline.receive(), control.Report):
            raise Unreachable("The coordinator ended before it answered.")
        return answer.statistics


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked child must neither read its parent's messages nor hide its parent's death."""
    for connection in list(_connections):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
