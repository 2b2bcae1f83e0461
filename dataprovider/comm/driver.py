"""The comm driver interface. It is provisional: a later release may add to it."""

import select
import time
from abc import ABC, abstractmethod
from typing import ClassVar

MESSAGE_LIMIT = 4000
"""No message is longer than this many bytes."""
CAPACITY = 256
"""A channel holds at least this many unread messages of 100 bytes."""


class Channel(ABC):
    """One end of a bounded, two-way, ordered line between two processes.

    It never drops or splits a message.

    A channel need not notice that its other end has died, and holds nothing that another channel
    needs. A process that dies may take its last messages with it.
    """

    edge_triggered: ClassVar[bool] = True
    """False promises that `fileno` is readable whenever `try_read` would fetch something new, which
    saves calls.
    """

    @abstractmethod
    def try_read(self) -> bytes | None:
        """The next message, or None if there is none yet."""

    @abstractmethod
    def try_write(self, message: bytes) -> bool:
        """Send a message. False means that the channel is full, and nothing was sent."""

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that turns readable when a message arrives after `try_read` returned None.

        A write may use up that signal, so read again after writing and before waiting.
        """

    @abstractmethod
    def wait_writable(self, timeout: float | None) -> None:
        """Wait until a write may succeed, or for `timeout` seconds."""

    @abstractmethod
    def close(self) -> None:
        """Let go of this end. In a forked child, this must leave the parent's end working."""

    def read(self, *, block: bool = True, timeout: float | None = None) -> bytes | None:
        """The next message, or None if none came in time."""
        deadline = _deadline(block, timeout)
        while (message := self.try_read()) is None and (left := _left(deadline)) != 0:
            poll = select.poll()
            poll.register(self.fileno(), select.POLLIN)
            poll.poll(None if left is None else left * 1000)
        return message

    def write(self, message: bytes, *, block: bool = True, timeout: float | None = None) -> bool:
        """Send a message, and say whether there was room for it in time."""
        if len(message) > MESSAGE_LIMIT:
            raise ValueError(f"A message holds {MESSAGE_LIMIT} bytes at most, not {len(message)}.")
        deadline = _deadline(block, timeout)
        while not (sent := self.try_write(message)) and (left := _left(deadline)) != 0:
            self.wait_writable(left)
        return sent


class CommDriver(ABC):
    """Makes named channels.

    A driver is pickled for each process that uses it, so it must hold no open resource.

    A name is a path in a folder that only this user can open. A driver may make files whose names
    start with it; they are removed once both ends are open.
    """

    @abstractmethod
    def create(self, name: str) -> Channel:
        """The coordinator's end of a new channel.

        It writes only after it has read the other end's first message.
        """

    @abstractmethod
    def open(self, name: str) -> Channel:
        """The other end of a channel that has been created."""


def _deadline(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0
    return None if timeout is None else time.monotonic() + timeout


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())
