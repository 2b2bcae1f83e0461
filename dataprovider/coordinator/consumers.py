"""The peers that connect: generators, and those that only ask for the status or a stop."""

import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
import msgspec

from dataprovider.comm import control, messages, runtime
from dataprovider.comm.control import Control, Facts
from dataprovider.comm.driver import CommDriver
from dataprovider.comm.messages import Advance, Attach, Failure, Seek
from dataprovider.coordinator.loop import Line, Loop
from dataprovider.coordinator.port import Ports
from dataprovider.coordinator.scheduler import Scheduler
from dataprovider.errors import ConfigError, DataProviderError, ServiceError
from dataprovider.memory.buckets import MOST_BUCKETS
from dataprovider.version import __version__

log = logging.getLogger("dataprovider")


@dataclass(eq=False)
class Caller:
    line: Line = field(init=False)
    pid: int | None = None  # once it has said hello
    peer: int | None = None  # if it is a generator
    dropped: bool = False
    seek: Seek | None = None
    progress: Advance | None = None
    place: tuple[int, int] = (0, 0)
    batch_size: int = 0  # that was found to fit


class Consumers:
    def __init__(
        self,
        loop: Loop,
        ports: Ports,
        scheduler: Scheduler,
        facts: Facts,
        driver: str | CommDriver,
        buckets_fd: int,
        on_request: Callable[[Line, Control], None],
    ) -> None:
        self._loop, self._ports, self._scheduler, self._facts = loop, ports, scheduler, facts
        self._driver = cloudpickle.dumps(driver)
        self._buckets_fd, self._on_request = buckets_fd, on_request
        self.callers: set[Caller] = set()
        self.generators: dict[int, Caller] = {}
        self.alone_since = time.monotonic()
        self._listener = socket.socket(socket.AF_UNIX)

    def listen(self, folder: Path) -> None:
        with runtime.socket_path(runtime.control_socket(folder)) as path:
            self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connected, _ = self._listener.accept()
        except OSError as error:
            if not isinstance(error, BlockingIOError | ConnectionError):
                # Out of descriptors. Callers wait in the backlog until one is closed.
                log.warning("Cannot accept another connection: %s.", error.strerror)
                self._loop.unwatch(self._listener.fileno())
            return
        caller = Caller()
        caller.line = Line(self._loop, connected, lambda: self._on_control(caller))
        self.callers.add(caller)

    def _on_control(self, caller: Caller) -> None:
        try:
            for message in caller.line.messages() if caller.line.open else ():
                if caller.dropped:
                    continue
                if caller.pid is None and isinstance(message, control.Hello):
                    self._greet(caller, message)
                elif (
                    caller.pid is not None
                    and isinstance(message, control.Ask | control.Stop)
                    and not caller.line.backed_up
                ):
                    for peer in list(self.generators):  # so that a report has what the asker has just said
                        self._on_message(peer)
                    self._on_request(caller.line, message)
                else:
                    raise ValueError(f"A {type(message).__name__} came out of turn.")
        except EOFError:
            self._remove(caller)
        except (ValueError, msgspec.MsgspecError) as error:
            self.drop(caller, ServiceError(f"The coordinator could not understand a message: {error}"))

    def _greet(self, caller: Caller, hello: control.Hello) -> None:
        caller.pid = hello.pid
        if not hello.generator:
            return
        if hello.version != __version__:
            problem = f"The service runs dataprovider {__version__}, and this process has {hello.version}."
            self.drop(caller, ServiceError(f"{problem} Stop the service, and start it with the same version."))
            return
        try:
            if (len(self.generators) + 2) * self._facts.n_buckets > MOST_BUCKETS:
                raise OSError(f"they may have {MOST_BUCKETS:,} buckets in all; lower n_buckets")
            caller.peer = peer = self._ports.open(self._on_message)
        except Exception as error:
            self.drop(caller, ServiceError(f"The coordinator cannot take another consumer: {error}."))
            return
        self.generators[peer] = caller
        self._scheduler.cursors.join(peer)
        caller.line.send(control.Welcome(self._facts, self._ports.name(peer), self._driver), self._buckets_fd)
        log.info("Process %d has connected.", hello.pid)

    def _on_message(self, peer: int) -> None:
        if (caller := self.generators.get(peer)) is None:
            return
        try:
            while (data := self._ports.read(peer)) is not None:
                message = messages.from_generator(data)
                if isinstance(message, Advance):
                    self._scheduler.cursors.advance(peer, message)
                    caller.progress, caller.place = message, (message.epoch, message.batch)
                elif isinstance(message, Seek):
                    if (size := message.stream.batch_size) != caller.batch_size:
                        rules = self._facts.rules
                        self._scheduler.sizing.check_batch(size, rules.epoch_size or rules.n_rows)
                    self._scheduler.seek(peer, message)
                    caller.seek, caller.place, caller.batch_size = message, (message.epoch, message.batch), size
                elif isinstance(message, Attach):
                    self._ports.connected(peer)
                else:
                    self._scheduler.refresh(peer, message)
        except ConfigError as error:
            self.drop(caller, error)
        except (ValueError, msgspec.MsgspecError) as error:
            self.drop(caller, ServiceError(f"The coordinator could not understand a message: {error}"))

    def drop(self, caller: Caller, error: DataProviderError) -> None:
        """Serve a peer no more. A generator keeps its buckets until it hangs up, since it may still be reading."""
        if caller.dropped:
            return
        log.info("Dropped process %s: %s", caller.pid, error)
        caller.dropped = True
        caller.line.send(control.Refusal(Failure.of(error)))
        if caller.peer is None:
            self._remove(caller)
        else:
            self._ports.close(caller.peer)
            self._scheduler.cursors.suspend(caller.peer)

    def _remove(self, caller: Caller) -> None:
        caller.line.close()
        self.callers.discard(caller)
        if caller.peer in self.generators:
            del self.generators[caller.peer]
            self._ports.close(caller.peer)
            self._scheduler.leave(caller.peer)
            self.alone_since = time.monotonic()
            log.info("Process %d has left.", caller.pid)
        self._loop.watch(self._listener.fileno(), self._accept)

    def dismiss(self, error: DataProviderError) -> None:
        """Tell every generator why the coordinator ends, and forget those that have gone already."""
        for caller in list(self.generators.values()):
            self._on_control(caller)
            if caller.line.open:
                self.drop(caller, error)
