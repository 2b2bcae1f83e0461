"""The collections of a remote file's heap that some references point into."""

from functools import partial

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.files.access import FileAccess
from dataprovider.files.remote.fetched import Range
from dataprovider.formats.hdf5.heap import HEADER_BYTES, SMALLEST_COLLECTION, size_of_collection
from dataprovider.formats.hdf5.stored import StoredDataset
from dataprovider.plan.ranges import edges_of


def announce(
    access: FileAccess, stored: StoredDataset, references: Array, sizes: Rows, keep: bool = False
) -> list[Range]:
    """Have them fetched, and say where they lie. A collection's size is guessed, until its header is there."""
    addresses, places = np.unique(references["address"][sizes > 0], return_inverse=True)
    guesses = np.bincount(places, sizes[sizes > 0] + HEADER_BYTES).astype(np.int64) + HEADER_BYTES
    starts = addresses + stored.heap_base
    stops = starts + np.maximum(guesses, SMALLEST_COLLECTION)
    access.will_read(stored.holder, zip(starts.tolist(), stops.tolist(), strict=True), keep=keep)
    headers = [partial(access.read, stored.holder, max(0, start), HEADER_BYTES) for start in starts.tolist()]
    access.network.fetched.prepare(headers)
    ranges = [(at, at + size_of_collection(header())) for at, header in zip(starts.tolist(), headers, strict=True)]
    access.will_read(stored.holder, ranges, keep=keep)
    return ranges


def excerpt(access: FileAccess, stored: StoredDataset, references: Array, sizes: Rows) -> tuple[Bytes, Array]:
    """The collections end to end, and the references as they then are."""
    ranges = announce(access, stored, references, sizes)
    pieces = [
        memoryview(bytes(HEADER_BYTES)),
        *(access.read(stored.holder, start, stop - start) for start, stop in ranges),
    ]
    moved, starts = references.copy(), np.array([start for start, _ in ranges]) - stored.heap_base
    moved["address"] = edges_of(list(map(len, pieces)))[1:][starts.searchsorted(references["address"])]
    return np.frombuffer(b"".join(pieces), np.uint8), moved
