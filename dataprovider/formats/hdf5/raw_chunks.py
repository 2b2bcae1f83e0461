"""A dataset's chunks as they are stored.

HDF5 takes 20 µs to find and read one. Those that the scan has listed come from a memory map for next to nothing.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dataprovider.formats.hdf5.open_files import OpenFiles
from dataprovider.formats.hdf5.stored import StoredDataset

Raw = tuple[int, memoryview | None]
"""The mask of filters that a chunk skipped, and its bytes. None if it is absent, or HDF5 should say what is wrong."""

Fetch = Callable[[tuple[int, ...]], Raw]
"""Takes a chunk's corner. It may reuse a buffer."""


def fetcher(files: OpenFiles, stored: StoredDataset, chunk_bytes: int, wanted: int) -> Fetch:
    """For chunks that decode to `chunk_bytes` each, and to about `wanted` in all."""
    if stored.chunk_list is None:
        return _from_hdf5(files, stored, chunk_bytes)
    assert stored.chunks is not None
    table, shape = stored.chunk_table(), stored.chunks[: stored.rank]
    if stored.holder.is_remote:
        read = partial(files.access.network.fetched.read, files.access.remote(stored.holder))

        def from_network(corner: tuple[int, ...]) -> Raw:
            offset, size, skipped = table[tuple(map(int.__floordiv__, corner, shape))].tolist()
            return skipped, read(offset, offset + size) if size else None

        return from_network
    memory = files.maps.bytes_of(stored.holder, wanted).data

    def from_map(corner: tuple[int, ...]) -> Raw:
        offset, size, skipped = table[tuple(map(int.__floordiv__, corner, shape))].tolist()
        return skipped, memory[offset : offset + size] if size else None

    return from_map


def _from_hdf5(files: OpenFiles, stored: StoredDataset, chunk_bytes: int) -> Fetch:
    read = files.dataset(stored.path, stored.name).id.read_direct_chunk
    buffer = np.empty(chunk_bytes + chunk_bytes // 8 + 1024, np.uint8)  # compression can make a chunk larger

    def fetch(corner: tuple[int, ...]) -> Raw:
        try:
            found: Raw = read(corner[: stored.rank], out=buffer)
        except (RuntimeError, ValueError, OSError):
            return 0, None
        return found

    return fetch
