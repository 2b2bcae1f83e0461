"""The Unix socket that every peer holds to the coordinator, whichever comm driver is in use.

It carries the rare, long messages and the memory's descriptors, and its closing tells of a death.
`Hello` and `Refusal` must never change, so that any two releases can tell that they differ.
"""

import os
import socket
import struct
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from dataprovider.comm import runtime
from dataprovider.comm.messages import Failure
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ServiceError
from dataprovider.plan.state import Identity
from dataprovider.plan.stream import Rules
from dataprovider.version import __version__

SPARE_SECONDS = 30.0
"""An interpreter that was started ahead of its coordinator ends if it is not claimed so soon."""

REQUEST_LIMIT = 1 << 16  # bytes in a message to the coordinator
# that come with a `Welcome`: the buckets, the overlays, the streams, and a socket for asking
N_DESCRIPTORS = 4
_LENGTH = struct.Struct("<I")


class Control(Struct, tag=True):
    pass


class Hello(Control):
    version: str
    pid: int
    generator: bool  # whether the peer wants batches, or only to ask and tell


class Refusal(Control):
    """The last message before the coordinator hangs up."""

    failure: Failure


class ServiceInfo(Struct, kw_only=True):
    """What a generator must know of the data and the options."""

    rules: Rules
    identity: Identity
    identity_before_order_3: Identity
    files: list[str]
    other_files: list[str]  # that are read too: parallel and joined ones, and targets of links
    classes: list[str | int | None]  # by index
    class_places: list[tuple[str | int, int]]  # each class that the data mentions, and its index
    left_out: list[str | int]  # these are no classes
    weights: tuple[float, ...]  # by place; empty if there are none
    # the type and row shape of each, before any process_function
    fields: dict[str, tuple[str, tuple[int, ...]]]
    processed: bool
    warnings: list[str]
    seed: int
    batch_size: int
    shard: tuple[int, int] | Literal["auto"] | None
    max_batches: int | None
    max_bad_rows: int
    n_buckets: int
    live: bool  # whether the data changes between epochs
    shared: bool  # whether other generators are expected
    named: bool  # whether it is a service, which jobs connect to
    recipe: dict[str, str]  # the sources and options as text, to compare with another job's
    config: str | None  # the file that they came from
    delivery: bytes | None  # a service's own delivery_function, pickled

    def identity_in(self, order_version: int) -> Identity:
        return self.identity if order_version >= 3 else self.identity_before_order_3


class Welcome(Control):
    info: ServiceInfo
    channel: str
    driver: bytes  # pickled, since it may be a user's own
    stream_slot: int  # see `memory/streams.py`


class Scanning(Control):
    done: int
    total: int


class Started(Control):
    pid: int
    warnings: list[str]


class Taken(Control):
    """Another coordinator has the name."""


class Ended(Control):
    """The coordinator ends as it was told to."""


class Ask(Control):
    """For the statistics."""


class Report(Control):
    statistics: Statistics


class Stop(Control):
    """End, once the writers have finished."""


_decode = msgspec.msgpack.Decoder(
    Hello | Refusal | Welcome | Scanning | Started | Taken | Ended | Ask | Report | Stop
).decode


def frame(message: Control) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def unframe(buffer: bytearray, limit: int | None = None) -> Control | None:
    """Take one whole message off the front of `buffer`, if it has one."""
    if len(buffer) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack_from(buffer)
    if limit is not None and length > limit:
        raise ValueError(f"A message claims to be {length:,} bytes long.")
    if len(buffer) < (end := _LENGTH.size + length):
        return None
    body, buffer[:end] = bytes(buffer[_LENGTH.size : end]), b""
    message: Control = _decode(body)
    return message


class Lifeline:
    """A peer's blocking end of the socket."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.fds: list[int] = []
        self._buffer = bytearray()

    @classmethod
    def dial(cls, folder: Path, *, generator: bool, timeout: float | None = None) -> "Lifeline":
        """Connect and say hello. Raises `OSError` if nobody listens."""
        lifeline = cls(socket.socket(socket.AF_UNIX))
        try:
            lifeline.socket.settimeout(None)
            with runtime.socket_path(runtime.control_socket(folder)) as path:
                lifeline.socket.connect(path)
            lifeline.socket.settimeout(timeout)
            lifeline.socket.sendall(frame(Hello(__version__, os.getpid(), generator)), _NO_SIGNAL)
        except BaseException:
            lifeline.close()
            raise
        return lifeline

    def send(self, message: Control) -> None:
        """Send, if anyone is there. The next `receive` tells if not."""
        try:
            self.socket.sendall(frame(message), _NO_SIGNAL)
        except ConnectionError:
            return

    def receive(self) -> Control | None:
        """The next message, or None once the other end has closed. A refusal is raised."""
        while (message := unframe(self._buffer)) is None:
            try:
                data, fds, _, _ = socket.recv_fds(self.socket, 1 << 18, N_DESCRIPTORS)
            except ConnectionError:
                return None
            except TimeoutError:
                raise ServiceError(
                    "The coordinator does not answer. Is its process suspended?"
                ) from None
            for fd in fds:
                os.set_inheritable(fd, False)
            self.fds += fds
            if not data:
                return None
            self._buffer += data
        if isinstance(message, Refusal):
            raise message.failure.error()
        return message

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())

    def __enter__(self) -> "Lifeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)
