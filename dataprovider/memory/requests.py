"""Read requests in shared memory, where fillers leave them for the coordinator and the readers.

Each bucket has a place for one, under the same number, in a segment that consumers never see.
"""

from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.memory.buckets import Buckets, geometry


class ReadRequest(NamedTuple):
    rows: Rows  # in the order of delivery
    sizes: Rows  # of the batches
    blocks: Rows  # those that must be decoded for it
    addresses: Rows  # where the cache holds each of them, or -1; the coordinator fills this in
    ahead: Rows  # blocks that later requests will need
    skips_cache: bool = False  # Its rows are read from their sources, so it has no blocks.


_ARRAYS = len(ReadRequest._fields) - 1
_HEADER_WORDS = _ARRAYS + 1
_WORD = np.dtype(np.int64).itemsize


class Requests:
    """One process's view of the read requests of all buckets."""

    def __init__(self, fd: int) -> None:
        self._places = Buckets(fd)
        self._last_place = geometry(fd)[0] - 1  # no bucket gets it
        self._settled: ReadRequest | None = None

    def settle(self, blocks: Rows, addresses: Rows) -> None:
        """Say where all blocks lie from now on."""
        self.write(
            self._last_place, ReadRequest(blocks[:0], blocks[:0], blocks, addresses, blocks[:0])
        )

    @property
    def settled(self) -> tuple[Rows, Rows]:
        self._settled = self._settled or self.read(self._last_place)
        return self._settled.blocks, self._settled.addresses

    def write(self, bucket: int, request: ReadRequest) -> None:
        """Store `skips_cache`, the length of each array of a request, and then the arrays."""
        arrays = [request.rows, request.sizes, request.blocks, request.addresses, request.ahead]
        lengths = [len(array) for array in arrays]
        n_words = _HEADER_WORDS + sum(lengths)
        words = self._words(bucket, _WORD * n_words, write=True)
        np.concatenate([[int(request.skips_cache)], lengths, *arrays], out=words[:n_words])

    def read(self, bucket: int) -> ReadRequest:
        """Return views of a request, which are good until its bucket is freed."""
        words = self._words(bucket, _WORD * _HEADER_WORDS)
        skips_cache, *lengths = words[:_HEADER_WORDS].tolist()
        n_words = _HEADER_WORDS + sum(lengths)
        if len(words) < n_words:
            words = self._words(bucket, _WORD * n_words)
        arrays = []
        start = _HEADER_WORDS
        for length in lengths:
            arrays.append(words[start : start + length])
            start += length
        rows, sizes, blocks, addresses, ahead = arrays
        return ReadRequest(rows, sizes, blocks, addresses, ahead, bool(skips_cache))

    def _words(self, bucket: int, size: int, write: bool = False) -> Rows:
        """Return at least `size` bytes of a bucket's place, as int64."""
        return self._places.map(bucket, size, write=write).array().view(np.int64)
