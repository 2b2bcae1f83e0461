"""The coordinator's ends of the channels."""

import glob
import itertools
import os
from collections.abc import Callable
from contextlib import suppress

from dataprovider.comm import messages, runtime
from dataprovider.comm.driver import Channel, CommDriver
from dataprovider.coordinator.loop import Loop


class Channels:
    """One channel for each peer, by the peer's number."""

    def __init__(self, loop: Loop, driver: CommDriver, home: runtime.Home) -> None:
        self._loop, self.driver, self._home = loop, driver, home
        self._names: dict[int, str] = {}
        self._open: dict[int, tuple[Channel, Callable[[], None]]] = {}
        self._numbers = itertools.count()
        self._written: set[int] = set()

    def open(self, on_message: Callable[[int], None], *, can_wait: bool) -> int:
        peer = next(self._numbers)
        name = runtime.channel(self._home.path(), peer)
        channel, self._names[peer] = self.driver.create(name), name
        self._open[peer] = channel, lambda: on_message(peer)
        self._loop.watch(channel.fileno(), self._open[peer][1], can_wait=can_wait)
        channel.try_read()  # arms the descriptor
        return peer

    def name(self, peer: int) -> str:
        return self._names[peer]

    def connected(self, peer: int) -> None:
        """Both ends are open, so the name is no longer needed."""
        for path in glob.glob(glob.escape(self.name(peer)) + "*"):
            with suppress(OSError):
                os.unlink(path)

    def read(self, peer: int) -> bytes | None:
        return self._open[peer][0].try_read() if peer in self._open else None

    def write(self, peer: int, message: messages.Message) -> bool:
        if peer not in self._open:
            return False
        channel = self._open[peer][0]
        if channel.edge_triggered:
            self._written.add(peer)
        return channel.try_write(messages.encode(message))

    def rearm(self) -> list[Callable[[], None]]:
        """Callbacks for the channels whose signal a write may have used up."""
        written, self._written = self._written, set()
        return [self._open[peer][1] for peer in written if peer in self._open]

    def close(self, peer: int) -> None:
        if peer in self._open:
            channel, _ = self._open.pop(peer)
            self._loop.unwatch(channel.fileno())
            channel.close()
            self.connected(peer)
            del self._names[peer]
