"""The collections of a remote file's heap that some references point into."""

from functools import partial

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.files.access import FileAccess
from dataprovider.files.remote.fetched import Range
from dataprovider.plan.ranges import edges_of
from dataprovider.sources.hdf5.reading.heap import HEADER_BYTES, SMALLEST_COLLECTION, size_of_collection
from dataprovider.sources.hdf5.stored import StoredDataset


def announce(access: FileAccess, raw: StoredDataset, references: Array, sizes: Rows, keep: bool = False) -> list[Range]:
    """Have them fetched, and say where they lie. A collection's size is guessed, until its header is there."""
    addresses, places = np.unique(references["address"][sizes > 0], return_inverse=True)
    guesses = np.bincount(places, sizes[sizes > 0] + HEADER_BYTES).astype(np.int64) + HEADER_BYTES
    starts = addresses + raw.heap_base
    stops = starts + np.maximum(guesses, SMALLEST_COLLECTION)
    access.will_read(raw.holder, zip(starts.tolist(), stops.tolist(), strict=True), keep=keep)
    headers = [partial(access.read, raw.holder, max(0, start), HEADER_BYTES) for start in starts.tolist()]
    access.network.fetched.prepare(headers)
    ranges = [(at, at + size_of_collection(header())) for at, header in zip(starts.tolist(), headers, strict=True)]
    access.will_read(raw.holder, ranges, keep=keep)
    return ranges


def excerpt(access: FileAccess, raw: StoredDataset, references: Array, sizes: Rows) -> tuple[Bytes, Array]:
    """The collections end to end, and the references as they then are."""
    ranges = announce(access, raw, references, sizes)
    pieces = [
        memoryview(bytes(HEADER_BYTES)),
        *(access.read(raw.holder, start, stop - start) for start, stop in ranges),
    ]
    moved, starts = references.copy(), np.array([start for start, _ in ranges]) - raw.heap_base
    moved["address"] = edges_of(list(map(len, pieces)))[1:][starts.searchsorted(references["address"])]
    return np.frombuffer(b"".join(pieces), np.uint8), moved
