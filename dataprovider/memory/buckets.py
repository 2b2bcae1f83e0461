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

from dataprovider import machine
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
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Section(Struct, array_like=True, gc=False):
    """Batches of `sizes` rows, or with no sizes one batch of any shapes.

    A field has an array for each batch, or one array with the rows of all.
    """

    fields: dict[str, list[BucketArray]]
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


def largest_bucket() -> int:
    """The room that `create_segment` gives a bucket."""
    return min(BUCKET_LIMIT, (1 << machine.file_size_limit().bit_length() - 1) // _MIN_PLACES)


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
    """Lays arrays into one bucket. Those that come from `allocate` are in place already, and the others are copied."""

    def __init__(self, buckets: Buckets, bucket: int) -> None:
        self._buckets, self._bucket = buckets, bucket
        self.clear()

    def clear(self) -> None:
        self._sections: list[Section] = []
        self._placed: dict[int, tuple[Array, BucketArray]] = {}  # by `id`, which the array in here keeps unique
        self._end = _ALIGNMENT

    def allocate(self, kinds: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]) -> list[Array]:
        """Arrays of these types and shapes, to be filled and then added."""
        places = []
        for dtype, shape in kinds:
            places.append(BucketArray(dtypes.to_text(dtype), shape, self._end))
            self._end += math.prod(shape) * dtype.itemsize
            self._end += -self._end % _ALIGNMENT
        memory = self._buckets.map(self._bucket, self._end, write=True).array()
        arrays = [view(memory, place) for place in places]
        self._placed.update((id(array), (array, place)) for array, place in zip(arrays, places, strict=True))
        return arrays

    def add(self, fields: dict[str, list[Array]], sizes: list[int] | None) -> None:
        """Add a section."""
        foreign = [array for arrays in fields.values() for array in arrays if id(array) not in self._placed]
        copies = self.allocate([(array.dtype.newbyteorder("="), array.shape) for array in foreign])
        for copy, array in zip(copies, foreign, strict=True):
            copy[...] = array
        copied = iter(copies)
        described = {
            name: [self._placed[id(array if id(array) in self._placed else next(copied))][1] for array in arrays]
            for name, arrays in fields.items()
        }
        self._sections.append(Section(described, sizes))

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
