"""Reads boxes and rows of one array from its chunks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.files.folders import Folder, OpenFile
from dataprovider.formats.info import Box, DatasetInfo, element_of
from dataprovider.formats.zarr.codecs import Decoder
from dataprovider.formats.zarr.layout import Layout
from dataprovider.formats.zarr.shards import LEFT_OUT, ShardIndexes
from dataprovider.memory.copying import assign

_VARYING_BYTES = 256  # a guess at a value of variable length, to bound what is fetched ahead

Use = Callable[[int, Any], None]
"""Takes the place of a chunk among those that were asked for, and its stored bytes or None."""


class Chunks:
    """The chunks of one array, in one process."""

    def __init__(
        self, dataset: DatasetInfo, layout: Layout, folder: Folder, indexes: ShardIndexes
    ) -> None:
        assert dataset.chunks is not None
        self._array_shape = dataset.shape
        self._shape = dataset.chunks
        self._dtype = dataset.dtype
        self._is_remote = dataset.file.is_remote
        self._layout = layout
        self._folder = folder
        self._indexes = indexes
        self._decoder = Decoder(layout.encoding, dataset.dtype, dataset.chunks)
        self._fill_value = _fill_value_of(layout, dataset.dtype)
        value_bytes = _VARYING_BYTES if dataset.dtype.hasobject else dataset.dtype.itemsize
        self._nbytes = math.prod(self._shape) * value_bytes

    def read_box(self, box: Box, out: Array) -> None:
        """Fill an array of the box's shape, which has any strides."""
        overlaps = list(itertools.product(*map(_overlaps, box, self._shape)))
        positions = self._positions_in(box)

        def put(place: int, stored: Any) -> None:
            target = _part_of(out, [in_box for _, in_box in overlaps[place]])
            if stored is None:
                target[...] = self._fill_value
            elif (
                target.shape == self._shape
                and target.flags.c_contiguous
                and not out.dtype.hasobject
            ):
                self._decoder.decode_into(stored, target.reshape(-1).view(np.uint8).data)
            else:
                values = self._decoder.decode(stored)
                wanted = _part_of(values, [in_chunk for in_chunk, _ in overlaps[place]])
                if out.dtype.hasobject:
                    target[...] = wanted
                else:
                    assign(target, wanted)

        self._read(positions, put)

    def read_rows(self, rows: Rows, out: Array) -> bool:
        """Fill a C-contiguous array with scattered rows if each is one chunk, and return whether it
        did.
        """
        if self._shape != (1, *self._array_shape[1:]) or self._dtype.hasobject:
            return False
        memory = out.reshape(-1).view(np.uint8).data
        width = self._nbytes
        decode_into = self._decoder.decode_into

        def put(place: int, stored: Any) -> None:
            if stored is None:
                out[place] = self._fill_value
            else:
                decode_into(stored, memory[place * width : (place + 1) * width])

        positions = np.zeros((len(rows), len(self._shape)), np.int64)
        positions[:, 0] = rows
        self._read(positions, put)
        return True

    def will_read(self, box: Box, keep: bool) -> None:
        """Have the chunks of a box fetched."""
        if box:
            # A box that takes little of its chunks has neighbours which will want them too.
            keep = keep or 2 * len(box[0]) <= min(self._shape[0], self._array_shape[0])
        self._will_read(self._positions_in(box), keep)

    def _positions_in(self, box: Box) -> Rows:
        """Return the position of each chunk that meets a box, in C order, as `(chunks, axes)`."""
        firsts = [axis.start // length for axis, length in zip(box, self._shape, strict=True)]
        lasts = [axis[-1] // length for axis, length in zip(box, self._shape, strict=True)]
        counts = [last - first + 1 for first, last in zip(firsts, lasts, strict=True)]
        positions = np.indices(counts, np.int64).reshape(len(box), math.prod(counts)).T
        return positions + np.array(firsts, np.int64)

    def _read(self, positions: Rows, use: Use) -> None:
        """Hand the stored bytes of each chunk to `use`, file by file."""
        if self._is_remote and len(positions) > 1:
            self._will_read(positions, keep=False)
        if self._layout.sharding is not None:
            for key, places in self._by_shard(positions):
                self._read_shard(key, places, positions[places], use)
            return
        for place, position in enumerate(positions.tolist()):
            key = self._layout.key_of(position)
            contents = self._folder.read(key, self._nbytes)
            try:
                use(place, None if contents is None else contents[0])
            except ValueError as error:
                raise ValueError(
                    f"the chunk {self._folder.name_of(key)} is damaged: {error}"
                ) from None

    def _read_shard(self, key: str, places: Sequence[int], positions: Rows, use: Use) -> None:
        shard = self._folder.open(key)
        if shard is None:
            for place in places:
                use(place, None)
            return
        with shard:
            for place, (offset, size) in zip(places, self._entries(shard, positions), strict=True):
                stored = None if size == LEFT_OUT else shard.read(offset, size)
                try:
                    use(place, stored)
                except ValueError as error:
                    where = f"at byte {offset:,} of the shard {shard.stamp.path}"
                    raise ValueError(f"the chunk {where} is damaged: {error}") from None

    def _by_shard(self, positions: Rows) -> Iterable[tuple[str, list[int]]]:
        """Yield the key of each shard with some of the chunks, and their places in `positions`."""
        assert self._layout.sharding is not None
        places_by_shard = defaultdict(list)
        shards = positions // np.array(self._layout.sharding.counts, np.int64)
        for place, shard in enumerate(map(tuple, shards.tolist())):
            places_by_shard[shard].append(place)
        for shard, places in places_by_shard.items():
            yield self._layout.key_of(shard), places

    def _entries(self, shard: OpenFile, positions: Rows) -> list[list[int]]:
        """Return the offset and the size of each of some chunks in a shard."""
        sharding = self._layout.sharding
        assert sharding is not None
        within = positions % np.array(sharding.counts, np.int64)
        index = self._indexes.of(shard, sharding)
        entries: list[list[int]] = index[tuple(within.T)].reshape(-1, 2).tolist()
        return entries

    def _will_read(self, positions: Rows, keep: bool) -> None:
        if self._layout.sharding is None:
            for position in positions.tolist():
                self._folder.will_read(self._layout.key_of(position), self._nbytes, keep)
            return
        hints = []
        for key, places in self._by_shard(positions):
            hints.append(partial(self._will_read_shard, key, positions[places], keep))
        if self._is_remote:
            self._folder.access.prepare(hints)
            return
        for hint in hints:
            hint()

    def _will_read_shard(self, key: str, positions: Rows, keep: bool) -> None:
        shard = self._folder.open(key)
        if shard is None:
            return
        with shard:
            entries = self._entries(shard, positions)
            ranges = [(offset, offset + size) for offset, size in entries if size != LEFT_OUT]
            shard.will_read(ranges, keep)


def _fill_value_of(layout: Layout, dtype: np.dtype[Any]) -> Array:
    """Return the fill value as an array without axes, which can be assigned to any shape."""
    if not dtype.hasobject:
        return np.frombuffer(layout.fill_value, dtype).reshape(())
    value = np.empty((), object)
    if element_of(dtype) is None:
        value[()] = layout.fill_value.decode()
    else:
        value[()] = np.frombuffer(layout.fill_value, np.uint8)
    return value


def _part_of(array: Array, slices: list[slice]) -> Array:
    if not slices:
        return array  # Indexing would turn its only value into a scalar.
    return array[tuple(slices)]


def _overlaps(axis: range, length: int) -> list[tuple[slice, slice]]:
    """For each chunk that meets `axis`, return the part that is wanted, and where that goes in the
    box.
    """
    overlaps = []
    for start in range(axis.start - axis.start % length, axis.stop, length):
        low = max(start, axis.start)
        high = min(start + length, axis.stop)
        overlaps.append(
            (slice(low - start, high - start), slice(low - axis.start, high - axis.start))
        )
    return overlaps
