"""Take values of variable length from HDF5's global heap, without making an object of each.

A dataset stores a *reference* for each value: its length, the address of a *collection*, and an
index in that collection. A collection is a header and then its objects, end to end. An object is a
header and a value, padded to 8 bytes. Nothing in the file says where the object with an index lies.

Values that were written together mostly follow each other. Such a *run* is cut out in one piece,
so only its first object has to be found.
"""

import array
import struct
from collections.abc import Callable, Hashable

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.sizes import KIB, MIB

REFERENCE = np.dtype([("length", "<u4"), ("address", "<i8"), ("index", "<u4")])

SIGNATURE = b"GCOL\x01"
HEADER_BYTES = 16  # of a collection, and of an object too
SMALLEST_COLLECTION = 4 * KIB
OBJECT_HEADER = struct.Struct("<H6xQ")  # the index, and the size of the value
_COLLECTION_HEADER = struct.Struct("<5s3xQ")  # the signature, and the size with this header

# After so many searches in one collection, it is cheaper to list all of its objects.
_MAX_SEARCHES = 16
# HDF5 lets only a collection with one large value grow beyond this.
_MAX_SEARCHED_BYTES = 64 * KIB
# A process keeps the offsets of about 16 million objects, and then starts anew.
_MAX_REMEMBERED_BYTES = 64 * MIB
_BYTES_PER_COLLECTION = 300  # what Python takes to remember one
# From this average size of a value, a slice for each is quicker than a mask over all bytes.
_SLICED_FROM_BYTES = 200
# The arrays for so many values stay in the CPU's cache.
_VALUES_AT_A_TIME = 32_768


def size_of_collection(header: memoryview) -> int:
    """Return the size that a collection's header states, or 0 if these bytes are not such a one."""
    if len(header) != HEADER_BYTES:
        return 0
    signature, size = _COLLECTION_HEADER.unpack(header)
    if signature != SIGNATURE:
        return 0
    return int(size)


def collection_in(file: memoryview, address: int) -> memoryview:
    """Return the collection at an address, or no bytes. `file` starts at the superblock."""
    if address <= 0:
        return file[:0]
    size = size_of_collection(file[address : address + HEADER_BYTES])
    return file[address : address + size]


class ObjectFinder:
    """Finds objects in collections, and remembers enough to keep that cheap.

    Rows that are stored out of order come back to every collection in every read. So a collection
    is searched only a few times. Then its objects are listed once, and looked up from there on.
    """

    def __init__(self) -> None:
        self._n_searches: dict[Hashable, int] = {}
        self._offsets: dict[Hashable, array.array[int]] = {}
        self._remembered_bytes = 0

    def find(self, key: Hashable, collection: memoryview, indices: list[int]) -> list[int] | None:
        """Return the offsets of objects in a collection, or None if one of them is not there.

        Args:
            key: Tells this collection from all others, also from those of other files.
            collection: Its bytes, with its header.
            indices: Those of the wanted objects.
        """
        if len(collection) < 2 * HEADER_BYTES:
            return None
        if key not in self._offsets:
            if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
                self._forget()
            searched = self._search(key, collection, indices)
            if searched is not None:
                return searched
            self._offsets[key] = _list_objects(collection)
            self._remembered_bytes += 4 * len(self._offsets[key])
        offset_of_index = self._offsets[key]
        if max(indices) >= len(offset_of_index):
            return None
        offsets = [offset_of_index[index] for index in indices]
        if 0 in offsets:
            return None
        return offsets

    def _search(
        self, key: Hashable, collection: memoryview, indices: list[int]
    ) -> list[int] | None:
        """Return None if the collection has been searched often enough, or if a search fails."""
        if key not in self._n_searches:
            self._n_searches[key] = 0
            self._remembered_bytes += _BYTES_PER_COLLECTION
        self._n_searches[key] += len(indices)
        if self._n_searches[key] > _MAX_SEARCHES:
            return None
        offsets = []
        for index in indices:
            offset = _search_object(collection, index)
            if offset is None:
                return None
            offsets.append(offset)
        return offsets

    def _forget(self) -> None:
        self._n_searches.clear()
        self._offsets.clear()
        self._remembered_bytes = 0


def _search_object(collection: memoryview, index: int) -> int | None:
    """Return an object's offset without walking up to it, unless a value looks like its header."""
    first_index, _ = OBJECT_HEADER.unpack_from(collection, HEADER_BYTES)
    if index == first_index:
        return HEADER_BYTES
    if len(collection) > _MAX_SEARCHED_BYTES:
        return None
    words = np.frombuffer(collection, "<u8", len(collection) // 8)
    candidates = np.flatnonzero(words[:-1] == index)
    stated_sizes = words[candidates + 1]
    candidates = candidates[stated_sizes < len(collection)]
    if len(candidates) != 1:
        return None
    return 8 * int(candidates[0])


def _list_objects(collection: memoryview) -> "array.array[int]":
    """Walk a collection, and return the offset of each object by its index. 0 means none."""
    offsets = array.array("I", [0])
    last_offset = min(len(collection), 1 << 32) - HEADER_BYTES
    offset = HEADER_BYTES
    while offset <= last_offset:
        index, size = OBJECT_HEADER.unpack_from(collection, offset)
        if index == len(offsets):
            offsets.append(offset)
        elif index:  # HDF5 reuses the indices of deleted objects. Index 0 is free space.
            offsets.extend([0] * (index + 1 - len(offsets)))
            offsets[index] = offset
        offset += (size + HEADER_BYTES + 7) & -8
    return offsets


class Heap:
    """The heap of one file.

    Args:
        file_key: Tells this version of the file from all other files and versions.
        collection_at: Returns the collection at an address, or no bytes if there is none.
        finder: Shared by all reads of a process.
    """

    def __init__(
        self,
        file_key: Hashable,
        collection_at: Callable[[int], memoryview],
        finder: ObjectFinder,
    ) -> None:
        self._file_key = file_key
        self._collection_at = collection_at
        self._finder = finder

    def read(self, references: Array, sizes: Rows) -> Bytes | None:
        """Return the values end to end, or None if the heap is not as the references say.

        Both arrays have the shape (values,). `sizes` are in bytes.
        """
        if not sizes.all():  # An empty value has no object.
            references = references[sizes > 0]
            sizes = sizes[sizes > 0]
        pieces = []
        for start in range(0, len(sizes), _VALUES_AT_A_TIME):
            stop = start + _VALUES_AT_A_TIME
            piece = self._read_some(references[start:stop], sizes[start:stop])
            if piece is None:
                return None
            pieces.append(piece)
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([np.empty(0, np.uint8), *pieces])

    def _read_some(self, references: Array, sizes: Rows) -> Bytes | None:
        object_sizes = (sizes + (HEADER_BYTES + 7)) & -8
        addresses = references["address"].copy()  # Contiguous arrays compare faster.
        indices = references["index"].copy()
        starts_a_run = np.ones(len(sizes), bool)
        starts_a_run[1:] = (addresses[1:] != addresses[:-1]) | (indices[1:] - indices[:-1] != 1)
        firsts = np.flatnonzero(starts_a_run)
        run_sizes = np.add.reduceat(object_sizes, firsts)
        runs = self._cut_runs(
            addresses[firsts].tolist(), indices[firsts].tolist(), run_sizes.tolist()
        )
        if runs is None:
            return None
        objects = np.frombuffer(bytearray().join(runs), np.uint8)
        if len(objects) != run_sizes.sum():  # A run went past the end of its collection.
            return None
        if (sizes == sizes[0]).all():
            return _equal_values_in(objects, indices, int(sizes[0]))
        return _unequal_values_in(objects, indices, sizes, object_sizes)

    def _cut_runs(
        self,
        addresses: list[int],
        first_indices: list[int],
        run_sizes: list[int],
    ) -> list[memoryview] | None:
        """Return the bytes of each run, in the order given. Each collection is visited once."""
        runs_at: dict[int, list[int]] = {}
        for run, address in enumerate(addresses):
            runs_at.setdefault(address, []).append(run)
        pieces = [memoryview(b"")] * len(addresses)
        for address, runs in runs_at.items():
            collection = self._collection_at(address)
            indices = [first_indices[run] for run in runs]
            offsets = self._finder.find((self._file_key, address), collection, indices)
            if offsets is None:
                return None
            for run, offset in zip(runs, offsets, strict=True):
                pieces[run] = collection[offset : offset + run_sizes[run]]
        return pieces


# A run starts at a true object. So if each header has the index and the size that the references
# give, every next header is a true one too. Both of these functions return None if not.


def _equal_values_in(objects: Bytes, indices: Array, size: int) -> Bytes | None:
    """Return the values in objects that lie end to end, and whose values all have `size` bytes."""
    words = objects.view("<i8").reshape(len(indices), -1)
    if (words[:, 0].astype(np.uint16) != indices).any() or (words[:, 1] != size).any():
        return None
    stride = len(objects) // len(indices)
    values = np.ndarray(len(indices), f"V{size}", objects, HEADER_BYTES, (stride,))
    return values.copy().view(np.uint8)


def _unequal_values_in(
    objects: Bytes, indices: Array, sizes: Rows, object_sizes: Rows
) -> Bytes | None:
    """Return the values in objects that lie end to end. The other arrays have one entry each."""
    words = objects.view("<i8")
    object_starts = object_sizes.cumsum() - object_sizes
    first_words = object_starts >> 3
    stated_indices = words.take(first_words).astype(np.uint16)
    stated_sizes = words[1:].take(first_words)
    if (stated_indices != indices).any() or (stated_sizes != sizes).any():
        return None

    starts = object_starts + HEADER_BYTES
    stops = starts + sizes
    if len(objects) >= _SLICED_FROM_BYTES * len(sizes):
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        return np.concatenate([objects[start:stop] for start, stop in bounds])
    # The stretches between these edges are in turn to be dropped and to be kept.
    edges = np.concatenate([[0], np.stack([starts, stops], axis=1).ravel(), [len(objects)]])
    is_value = (np.arange(len(edges) - 1) & 1).astype(bool)
    values: Bytes = objects[np.repeat(is_value, np.diff(edges))]
    return values
