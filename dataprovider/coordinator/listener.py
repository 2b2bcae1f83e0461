"""The socket that peers connect to. It is open from the first moment, so that a caller can wait for the start."""

import logging
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec

from dataprovider.comm import control, runtime
from dataprovider.comm.messages import Failure
from dataprovider.coordinator.loop import Line, Loop, Stopped
from dataprovider.errors import DataProviderError, ServiceError
from dataprovider.version import __version__

log = logging.getLogger("dataprovider")

MALFORMED = (ValueError, RecursionError, msgspec.MsgspecError)


@dataclass(eq=False)
class Caller:
    """A peer on the socket. What it wants is known once it has said hello."""

    line: Line = field(init=False)
    hello: control.Hello | None = None
    refused: bool = False

    def refuse(self, error: DataProviderError) -> None:
        if not self.refused and self.line.open:
            self.refused = True
            self.line.send(control.Refusal(Failure.of(error)))


class Host(Protocol):
    """What the listener hands its callers to."""

    def admit(self, caller: Caller) -> None: ...

    def drop(self, caller: Caller, error: DataProviderError) -> None: ...

    def depart(self, caller: Caller) -> None: ...

    def answer(self, line: Line, request: control.Ask | control.Stop) -> None: ...


class Listener:
    """Accepts callers and checks their hello. Generators wait here until there is a host to admit them."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._socket = loop, socket.socket(socket.AF_UNIX)
        self._host: Host | None = None
        self._callers: dict[Caller, None] = {}

    def listen(self, folder: Path) -> None:
        with runtime.socket_path(runtime.control_socket(folder)) as path:
            self._socket.bind(path)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._loop.watch(self._socket.fileno(), self._accept)

    def open(self, host: Host) -> None:
        """Let in the generators that have been waiting."""
        self._host = host
        for caller in list(self._callers):
            if caller.hello and caller.hello.generator:
                host.admit(caller)

    def _accept(self) -> None:
        try:
            connected, _ = self._socket.accept()
        except OSError as error:
            if not isinstance(error, BlockingIOError | ConnectionError):
                # Out of descriptors. Callers wait in the backlog until one is closed.
                log.warning("Cannot accept another connection: %s.", error.strerror)
                self._loop.unwatch(self._socket.fileno())
            return
        self._add(connected, Caller())

    def side_line(self, pid: int) -> socket.socket:
        """A socket for a consumer to ask on. It works from any thread, and when the folder has been deleted."""
        ours, theirs = socket.socketpair()
        self._add(ours, Caller(control.Hello(__version__, pid, generator=False)))
        return theirs

    def _add(self, connected: socket.socket, caller: Caller) -> None:
        caller.line = Line(self._loop, connected, lambda: self.attend(caller))
        self._callers[caller] = None

    def attend(self, caller: Caller) -> None:
        try:
            for message in caller.line.messages() if caller.line.open else ():
                if not caller.refused:
                    self._handle(caller, message)
        except EOFError:
            self._hang_up(caller)
        except MALFORMED as error:
            self._turn_away(caller, ServiceError(f"The coordinator could not understand a message: {error}"))

    def _handle(self, caller: Caller, message: control.Control) -> None:
        if caller.hello is None and isinstance(message, control.Hello):
            if message.generator and message.version != __version__:
                problem = f"The service runs dataprovider {__version__}, and this process has {message.version}."
                self._turn_away(
                    caller, ServiceError(f"{problem} Stop the service, and start it with the same version.")
                )
                return
            caller.hello = message
            if message.generator and self._host:
                self._host.admit(caller)
        elif caller.hello is None or not isinstance(message, control.Ask | control.Stop) or caller.line.backed_up:
            raise ValueError(f"A {type(message).__name__} came out of turn.")
        elif self._host:
            self._host.answer(caller.line, message)
        elif isinstance(message, control.Stop):
            raise Stopped
        else:
            self._turn_away(caller, ServiceError("The service is still starting."))

    def _turn_away(self, caller: Caller, error: ServiceError) -> None:
        if self._host and caller.hello and caller.hello.generator:
            self._host.drop(caller, error)
        else:
            log.info("Turned a caller away: %s", error)
            caller.refuse(error)
            self._hang_up(caller)

    def _hang_up(self, caller: Caller) -> None:
        caller.line.close()
        self._callers.pop(caller, None)
        if self._host:
            self._host.depart(caller)
        self._loop.watch(self._socket.fileno(), self._accept)
