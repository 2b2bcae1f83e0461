"""The coordinator's event loop. It sleeps until a descriptor, a signal or a deadline wakes it."""

import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from dataprovider.comm import control
from dataprovider.comm.control import Control
from dataprovider.processes import WARNING_SIGNALS

_LONGEST_WAIT = 2_000_000  # seconds; epoll takes milliseconds as an int
# A wait for a deadline takes this share of what is left at a time, which is all that a suspension can use up of it.
_STEP_SHARE, _SHORTEST_STEP = 1 / 8, 0.1
_LATENESS = 0.1  # seconds beyond a wait's end that still count
_MAX_DELAY = 0.02  # seconds for which a descriptor that can wait is left alone


class Stopped(Exception):
    """The coordinator has been told to end, or its owner has gone."""


class Loop:
    """A callback for each descriptor. Signals arrive through a pipe, so they never interrupt a callback.

    `now` is a clock that stands still while the job is suspended or frozen, so that no time-out runs out then.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._urgent = selectors.DefaultSelector()  # without those that can wait
        self.on_child: Callable[[], None] = lambda: None
        self.on_request_to_end: Callable[[], None] = lambda: None
        self.now = self._woke_at = time.monotonic()
        self._signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *WARNING_SIGNALS):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self.watch(self._signals, self._on_signal)

    def watch(self, fd: int, callback: Callable[[], None], *, write: bool = False, can_wait: bool = False) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if write else 0)
        for selector in [self._selector] if can_wait else [self._selector, self._urgent]:
            (selector.modify if fd in selector.get_map() else selector.register)(fd, events, callback)

    def unwatch(self, fd: int) -> None:
        for selector in (self._selector, self._urgent):
            with suppress(KeyError):
                selector.unregister(fd)

    def wait(self, timeout: float | None, *, lazily: bool = False) -> list[Callable[[], None]]:
        """The callbacks that are due. One may be stale by its turn, and must then do nothing.

        Args:
            lazily: For a moment, the descriptors that can wait do not end the sleep. They come along with the others.
        """
        if timeout is not None:
            timeout = max(0, min(timeout, max(_SHORTEST_STEP, timeout * _STEP_SHARE), _LONGEST_WAIT))
        left = timeout
        if lazily and (left is None or left > _MAX_DELAY):
            if self._urgent.select(_MAX_DELAY):
                left = 0
            elif left is not None:
                left -= _MAX_DELAY
        ready = self._selector.select(left)
        before, self._woke_at = self._woke_at, time.monotonic()
        self.now += min(self._woke_at - before, math.inf if timeout is None else timeout + _LATENESS)
        return [key.data for key, _ in ready]

    def _on_signal(self) -> None:
        if set(os.read(self._signals, 4096)) & {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}:
            self.on_request_to_end()
        self.on_child()


class Line:
    """The coordinator's end of a control socket. It never blocks, so no peer can hold the coordinator up."""

    def __init__(self, loop: Loop, connected: socket.socket, on_ready: Callable[[], None]) -> None:
        self.socket, self._loop, self._on_ready = connected, loop, on_ready
        self.open = True
        self._incoming, self._outgoing = bytearray(), bytearray()
        connected.setblocking(False)
        loop.watch(connected.fileno(), on_ready)

    def messages(self) -> Iterator[Control]:
        """What has arrived. Raises `EOFError` once the peer has gone, and `ValueError` for a malformed message."""
        if self._outgoing:
            self._flush()
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise EOFError
        self._incoming += data
        try:
            while self.open and (message := control.unframe(self._incoming, control.REQUEST_LIMIT)) is not None:
                yield message
        except ValueError:
            self._incoming.clear()
            raise

    @property
    def backed_up(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: Control, fds: Sequence[int] = ()) -> None:
        """Descriptors can go only with a line's first message."""
        data = control.frame(message)
        if fds:
            with suppress(OSError):
                data = data[socket.send_fds(self.socket, [data[:1]], fds) :]
        self._outgoing += data
        self._flush()

    def _flush(self) -> None:
        try:
            del self._outgoing[: self.socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()
        if self.open:
            self._loop.watch(self.socket.fileno(), self._on_ready, write=bool(self._outgoing))

    def drain(self, seconds: float) -> None:
        """Block until everything is sent, as the coordinator ends."""
        with suppress(OSError):
            self.socket.settimeout(seconds)
            self.socket.sendall(self._outgoing)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.unwatch(self.socket.fileno())
            self.socket.close()
