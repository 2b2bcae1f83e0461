"""Buckets: bytes, and a description of the arrays in them.

All buckets lie in one sparse segment, far apart, so that any of them can grow without a message. A bucket starts with
the offset and length of its description, which follows its arrays.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dataprovider.memory import dtypes, segment
from dataprovider.memory.mapping import Bytes, Mapping
from dataprovider.sizes import GIB

Array = NDArray[Any]

BUCKET_LIMIT = 64 * GIB
MOST_BUCKETS = 1 << 14
_ALIGNMENT = 64  # a cache line, and what JAX needs to take an array without a copy
_HEADER = struct.Struct("<QQ")


class Stored(Struct, array_like=True, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Section(Struct, array_like=True, gc=False):
    """Arrays that hold batches of `sizes` rows along their first axis. With no sizes they are one batch."""

    arrays: list[Stored]
    sizes: list[int] | None


_sections = msgspec.msgpack.Decoder(list[Section])


def create_segment(purpose: str) -> int:
    return segment.create(purpose, MOST_BUCKETS * BUCKET_LIMIT)


def reserve(fd: int, bucket: int, size: int) -> None:
    segment.reserve(fd, bucket * BUCKET_LIMIT, size)


def discard(fd: int, bucket: int) -> None:
    segment.discard(fd, bucket * BUCKET_LIMIT, BUCKET_LIMIT)


class Buckets:
    """One process's maps of the buckets in a segment."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._maps: dict[int, Mapping] = {}

    def map(self, bucket: int, size: int, *, write: bool = False) -> Mapping:
        mapping = self._maps.get(bucket)
        if mapping is None or mapping.size < size:
            if size > BUCKET_LIMIT:
                raise MemoryError(f"A bucket holds 64 GiB at most, and this one needs {size:,} bytes.")
            room = min(BUCKET_LIMIT, max(size, 2 * mapping.size if mapping else 0))
            mapping = self._maps[bucket] = Mapping(self.fd, bucket * BUCKET_LIMIT, room, writable=True)
            if write:
                reserve(self.fd, bucket, size)
            mapping.populate(0, size, write=write)
        return mapping

    def forget(self, bucket: int | None = None) -> None:
        """Drop the map of one bucket, or of all."""
        if bucket is None:
            self._maps.clear()
        else:
            self._maps.pop(bucket, None)


class Packer:
    """Lays arrays into one bucket."""

    def __init__(self, buckets: Buckets, bucket: int) -> None:
        self._buckets, self._bucket = buckets, bucket
        self._sections: list[Section] = []
        self._end = _ALIGNMENT

    def allocate(
        self, fields: Sequence[tuple[str, np.dtype[Any], tuple[int, ...]]], sizes: list[int] | None
    ) -> dict[str, Array]:
        """Add a section, and return its arrays to be filled."""
        stored = []
        for name, dtype, shape in fields:
            stored.append(Stored(name, dtypes.describe(dtype), shape, self._end))
            self._end += math.prod(shape) * dtype.itemsize
            self._end += -self._end % _ALIGNMENT
        self._sections.append(Section(stored, sizes))
        memory = self._buckets.map(self._bucket, self._end, write=True).array()
        return {each.name: view(memory, each) for each in stored}

    def add(self, batch: dict[str, Array]) -> None:
        fields = [(name, array.dtype.newbyteorder("="), array.shape) for name, array in batch.items()]
        for name, target in self.allocate(fields, None).items():
            target[...] = batch[name]

    def seal(self) -> int:
        """Write the description, and return the bucket's size."""
        description = msgspec.msgpack.encode(self._sections)
        size = self._end + len(description)
        memory = self._buckets.map(self._bucket, size, write=True).array().data
        memory[self._end : size] = description
        _HEADER.pack_into(memory, 0, self._end, len(description))
        return size


def sections(memory: Bytes) -> list[Section]:
    start, length = _HEADER.unpack_from(memory.data)
    return _sections.decode(memory[start : start + length].tobytes())


def view(memory: Bytes, stored: Stored) -> Array:
    return np.ndarray(stored.shape, dtypes.parse(stored.dtype), memory, stored.offset)
