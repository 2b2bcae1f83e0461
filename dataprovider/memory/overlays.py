"""Each snapshot's rules and overlay, in a numbered slot of a segment. A filler writes them once, for everyone.

They are too large for a message: the rules alone have two numbers for each class.
"""

import os
import pickle
import struct
from typing import Any

import msgspec

from dataprovider.memory import segment
from dataprovider.memory.buckets import geometry
from dataprovider.memory.mapping import Mapping
from dataprovider.plan.stream import Rules

_LENGTHS = struct.Struct("<QQ")


def write(fd: int, slot: int, rules: Rules, overlay: object) -> None:
    first, second = msgspec.msgpack.encode(rules), pickle.dumps(overlay, protocol=5)
    data = _LENGTHS.pack(len(first), len(second)) + first + second
    n_slots, room = geometry(fd)
    if slot >= n_slots or len(data) > room:
        raise OSError("The index of a snapshot does not fit its shared memory. Raise any limit on files (ulimit -f).")
    segment.write(fd, slot * room, memoryview(data))


def read_rules(fd: int, slot: int) -> Rules:
    return msgspec.msgpack.decode(_read(fd, slot)[0], type=Rules)


def read_overlay(fd: int, slot: int) -> Any:
    return pickle.loads(_read(fd, slot)[1])


def _read(fd: int, slot: int) -> tuple[memoryview, memoryview]:
    start = slot * geometry(fd)[1]
    first, second = _LENGTHS.unpack(os.pread(fd, _LENGTHS.size, start))
    data = Mapping(fd, start + _LENGTHS.size, first + second).array().data
    return data[:first], data[first:]
