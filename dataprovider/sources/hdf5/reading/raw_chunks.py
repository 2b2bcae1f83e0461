"""A dataset's chunks as they are stored.

HDF5 takes 20 µs to find and read one. Listing them all takes 4 µs each, and then they come from a memory map for next
to nothing. So a reader makes that list once it has asked for enough of a dataset's chunks.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from dataprovider.files import maps
from dataprovider.sources.hdf5 import open_files
from dataprovider.sources.hdf5.stored import StoredDataset

_LISTED_AFTER = 1 / 64  # of the chunks
_MIN_LISTED, _MAX_LISTED = 1024, 1 << 19  # a list takes 24 bytes for each chunk
_DATASETS = 4096

Raw = tuple[int, memoryview | None]
"""The mask of filters that a chunk skipped, and its bytes. None if it is absent, or HDF5 should say what is wrong."""


class RawChunks:
    # Chunks that this process may still list. Dropping old lists for new ones would list the same chunks over and over.
    _allowance = 2 * _MAX_LISTED

    def __init__(self, stored: StoredDataset) -> None:
        assert stored.chunks is not None
        self._stored, self._shape = stored, stored.chunks[: stored.rank]
        self._grid = [-(-length // span) for length, span in zip(stored.shape, self._shape, strict=False)]
        self._count = count = math.prod(self._grid)
        self._until_listed = count * _LISTED_AFTER if _MIN_LISTED <= count <= _MAX_LISTED else math.inf
        self._table: Any = None

    def fetcher(self, count: int, nbytes: int) -> Any:
        """A function from a corner to `Raw`, for some `count` chunks of `nbytes`. It may reuse a buffer."""
        stored = self._stored
        self._until_listed -= count
        if self._until_listed <= 0 and self._count <= RawChunks._allowance:
            RawChunks._allowance -= self._count
            self._until_listed, self._table = math.inf, self._list()
        if self._table is not None:
            memory, table, shape = maps.maps.bytes_of(stored.holder, count * nbytes).data, self._table, self._shape

            def from_map(corner: tuple[int, ...]) -> Raw:
                offset, size, skipped = table[tuple(map(int.__floordiv__, corner, shape))].tolist()
                return skipped, memory[offset : offset + size] if size else None

            return from_map
        read = open_files.pool.dataset(stored.path, stored.name).id.read_direct_chunk
        buffer = np.empty(nbytes + nbytes // 8 + 1024, np.uint8)  # compression can make a chunk larger

        def from_hdf5(corner: tuple[int, ...]) -> Raw:
            try:
                found: Raw = read(corner[: stored.rank], out=buffer)
            except (RuntimeError, ValueError, OSError):
                return 0, None
            return found

        return from_hdf5

    def _list(self) -> Any:
        stored, numbers = self._stored, list[int]()
        opened = open_files.pool.dataset(stored.path, stored.name)
        if opened.maxshape[1:].count(None) == opened.maxshape.count(None) == 1:
            return None  # this chunk index turns its axes, and some versions of HDF5 list it without turning them back
        dataset = opened.id
        try:
            dataset.chunk_iter(lambda chunk: numbers.extend((chunk[2], chunk[3], chunk[1], *chunk[0])))
            found = np.array(numbers, np.int64).reshape(-1, 3 + stored.rank)
            # Some versions of HDF5 leave the user block out of addresses.
            memory = maps.maps.bytes_of(stored.holder, 0).data
            for offset, size, _, *corner in found[[0, len(found) // 2, -1]].tolist():
                if memory[offset : offset + size] != dataset.read_direct_chunk(tuple(corner))[1]:
                    return None
            table = np.zeros((*self._grid, 3), np.int64)
            table[tuple((found[:, 3:] // self._shape).T)] = found[:, :3]
        except (RuntimeError, ValueError, OSError, IndexError, OverflowError):
            return None
        return table


raw_chunks = lru_cache(_DATASETS)(RawChunks)
