"""Values of a variable-length type, taken from HDF5's global heap without HDF5, which makes an object of each.

A dataset stores a *reference* for each value: its length, the address of a *collection*, and an index in that. A
collection is a header and then its objects, end to end. Each object is a header and a value, padded to 8 bytes.
"""

import struct

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows

REFERENCE = np.dtype([("length", "<u4"), ("address", "<i8"), ("index", "<u4")])

SIGNATURE = b"GCOL\x01"
HEADER_BYTES, SMALLEST_COLLECTION = 16, 4096
_COLLECTION, _OBJECT = struct.Struct("<5s3xQ"), struct.Struct("<H6xQ")
_STEPS_BEFORE_A_LEAP = 32  # over objects that are not wanted; a leap takes as long as so many steps
_MOST_SEARCHES = 32  # in one collection; one walk finds more runs sooner
_SEARCHED_BYTES = 65_536  # HDF5 lets only a collection of one large value grow beyond this
_SLICED_FROM = 200  # bytes in an average value, from which a slice for each is quicker than a mask of all bytes
_AT_A_TIME = 32_768  # values, so that the arrays on the way stay in the CPU's cache


def values_of(file: Bytes, references: Array, sizes: Rows) -> Bytes | None:
    """The values end to end, or None if the heap is not as the references say. `file` starts at the superblock."""
    if not sizes.all():
        references, sizes = references[sizes > 0], sizes[sizes > 0]
    pieces = [np.empty(0, np.uint8)]
    for start in range(0, len(sizes), _AT_A_TIME):
        own = slice(start, start + _AT_A_TIME)
        if (found := _some_values(file, references[own], sizes[own])) is None:
            return None
        pieces.append(found)
    return pieces[-1] if len(sizes) <= _AT_A_TIME else np.concatenate(pieces)


def _some_values(file: Bytes, references: Array, sizes: Rows) -> Bytes | None:
    rooms = (sizes + (HEADER_BYTES + 7)) & -8
    addresses, indices = references["address"].copy(), references["index"].copy()  # contiguous ones compare faster
    # Values that were written together mostly follow each other, so only the first of each run is looked for.
    breaks = (addresses[1:] != addresses[:-1]) | (indices[1:] - indices[:-1] != 1)
    heads = np.concatenate([[True], breaks]).nonzero()[0]
    run_bytes = np.add.reduceat(rooms, heads)
    starts = _find_runs(file.data, addresses[heads], indices[heads], run_bytes)
    if starts is None:
        return None
    objects = np.concatenate([file[at : at + size] for at, size in zip(starts, run_bytes.tolist(), strict=True)])
    return _without_headers(objects, indices, sizes, rooms)


def size_of_collection(header: memoryview) -> int:
    """0 if this is not the header of one."""
    signature, size = _COLLECTION.unpack(header) if len(header) == HEADER_BYTES else (b"", 0)
    return size if signature == SIGNATURE else 0


def _find_runs(file: memoryview, addresses: Rows, indices: Array, run_bytes: Rows) -> list[int] | None:
    """Walk each collection once, and step over a run where it begins. Its headers are checked afterwards."""
    wanted: dict[int, dict[int, int]] = {}
    runs = list(zip(addresses.tolist(), indices.tolist(), strict=True))
    for (address, index), size in zip(runs, run_bytes.tolist(), strict=True):
        wanted.setdefault(address, {})[index] = size
    if sum(map(len, wanted.values())) < len(runs):
        return None
    found = {address: _walk(file, address, own) for address, own in wanted.items()}
    if any(len(found[address]) < len(own) for address, own in wanted.items()):
        return None
    return [found[address][index] for address, index in runs]


def _walk(file: memoryview, address: int, run_bytes: dict[int, int]) -> dict[int, int]:
    """Where the runs that start with these indices lie in one collection, as far as they do."""
    found: dict[int, int] = {}
    if not 0 < address <= len(file) - HEADER_BYTES:
        return found
    signature, size = _COLLECTION.unpack_from(file, address)
    at, end, n_passed = address + HEADER_BYTES, min(len(file), address + size), 0
    if signature == SIGNATURE and len(run_bytes) <= _MOST_SEARCHES and 0 < end - at <= _SEARCHED_BYTES:
        for index, n_bytes in run_bytes.items():
            offset = _search(file[at:end], index)
            if offset is not None and at + offset + n_bytes <= end:
                found[index] = at + offset
    while signature == SIGNATURE and len(found) < len(run_bytes) and at + HEADER_BYTES <= end:
        index, size = _OBJECT.unpack_from(file, at)
        room = (size + HEADER_BYTES + 7) & -8
        if index in run_bytes and at + run_bytes[index] <= end:
            found[index] = at
            at += run_bytes[index]
        elif (n_passed := n_passed + 1) % _STEPS_BEFORE_A_LEAP or at + room > end:
            at += room
        else:
            at += room * _count_alike(file[at:end], room, run_bytes.keys() - found.keys())
    return found


def _search(objects: memoryview, index: int) -> int | None:
    """Return the offset of an object without walking up to it, unless some value looks like its header too."""
    words = np.frombuffer(objects, "<u8", len(objects) // 8)
    places = np.flatnonzero(words[:-1] == index)
    places = places[words[places + 1] < len(objects)]
    return 8 * int(places[0]) if len(places) == 1 else None


def _count_alike(objects: memoryview, room: int, wanted: set[int]) -> int:
    """How many of the first objects take the same room, and have indices that count up without being wanted."""
    words = np.ndarray((2, len(objects) // room), "<i8", objects, 0, (8, room))
    indices = words[0].astype(np.uint16)
    first = int(indices[0])
    alike = ((words[1] + HEADER_BYTES + 7) & -8 == room) & (indices == np.arange(first, first + len(indices)))
    count = len(alike) if alike.all() else int(alike.argmin())
    return max(1, min([count, *(index - first for index in wanted if index > first)]))


def _without_headers(objects: Bytes, indices: Array, sizes: Rows, rooms: Rows) -> Bytes | None:
    """A run starts at a true object. So if each header has the size that was assumed, every next one is true too."""
    words, size = objects.view("<i8"), int(sizes[0])
    equal = bool((sizes == size).all())
    if equal:
        firsts, seconds = words.reshape(len(sizes), -1).T[:2]
    else:
        starts = rooms.cumsum() - rooms
        firsts, seconds = words.take(starts >> 3), words[1:].take(starts >> 3)
    if (firsts.astype(np.uint16) != indices).any() or (seconds != sizes).any():
        return None
    if equal:
        values = np.ndarray(len(sizes), f"V{size}", objects, HEADER_BYTES, (int(rooms[0]),))
        return values.copy().view(np.uint8)
    starts += HEADER_BYTES
    if len(objects) >= _SLICED_FROM * len(sizes):
        return np.concatenate([objects[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)])
    edges = np.concatenate([[0], np.stack([starts, starts + sizes], axis=1).ravel(), [len(objects)]])
    is_value = (np.arange(len(edges) - 1) & 1).astype(bool)
    found: Bytes = objects[np.repeat(is_value, np.diff(edges))]
    return found
