"""Buckets: bytes, and a description of the arrays in them.

All buckets lie in one sparse segment, far apart, so that any of them can grow without a message. A bucket starts with
the offset and length of its description, which follows its arrays.
"""

import math
import os
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array, Bytes
from dataprovider.errors import ConfigError
from dataprovider.memory import dtypes, segment
from dataprovider.memory.mapping import PAGE, Mapping
from dataprovider.sizes import GIB, format_size

BUCKET_LIMIT = 64 * GIB
_MIN_PLACES, _MAX_PLACES = 64, 1 << 14
_ALIGNMENT = 64  # a cache line, and what JAX needs to take an array without a copy
_HEADER = struct.Struct("<QQ")


class BucketArray(Struct, array_like=True, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Section(Struct, array_like=True, gc=False):
    """Arrays that hold batches of `sizes` rows along their first axis. With no sizes they are one batch."""

    arrays: list[BucketArray]
    sizes: list[int] | None


_sections = msgspec.msgpack.Decoder(list[Section])


def create_segment(purpose: str) -> int:
    """As large as it may be: a file system or `ulimit -f` can forbid the full size."""
    fd, size = segment.create(purpose), _MAX_PLACES * BUCKET_LIMIT
    while True:
        try:
            os.ftruncate(fd, size)
            return fd
        except OSError:
            if (size := size // 2) < _MIN_PLACES * PAGE:
                raise


def geometry(fd: int) -> tuple[int, int]:
    """How many buckets a segment has places for, and the bytes of each place."""
    size = os.fstat(fd).st_size
    places = max(_MIN_PLACES, size // BUCKET_LIMIT)
    return places, size // places


def reserve(fd: int, bucket: int, size: int) -> None:
    room = geometry(fd)[1]
    segment.reserve(fd, bucket * room, min(size, room))


def discard(fd: int, bucket: int) -> None:
    room = geometry(fd)[1]
    segment.discard(fd, bucket * room, room)


class Buckets:
    """One process's maps of the buckets in a segment."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._maps: dict[int, Mapping] = {}

    def map(self, bucket: int, size: int, *, write: bool = False) -> Mapping:
        mapping = self._maps.get(bucket)
        if mapping is None or mapping.size < size:
            if size > (room := geometry(self.fd)[1]):
                raise ConfigError(
                    f"A bucket needs {format_size(size)}, and can hold {format_size(room)}. Lower batch_size or "
                    "read_multiplier, or raise any limit on the size of files (ulimit -f)."
                )
            length = min(room, max(size, 2 * mapping.size if mapping else 0))
            mapping = self._maps[bucket] = Mapping(self.fd, bucket * room, length, writable=True)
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
            stored.append(BucketArray(name, dtypes.to_text(dtype), shape, self._end))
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


def view(memory: Bytes, stored: BucketArray) -> Array:
    return np.ndarray(stored.shape, dtypes.from_text(stored.dtype), memory, stored.offset)
