"""The block cache as a reader uses it: it decodes blocks into it, and finds their rows there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.placement.cached_arrays import BOUNDARY, CachedArray
from dataprovider.errors import DataError, DataProviderError
from dataprovider.memory.cache import BlockCache
from dataprovider.plan.ranges import edges_of
from dataprovider.sizes import MIB
from dataprovider.sources.source import Part, Source
from dataprovider.sources.stored_source import StoredSource
from dataprovider.workers.span.direct import checked_read
from dataprovider.workers.span.finders import CachedRows
from dataprovider.workers.span.samples import Samples

_SLAB_BYTES = 8 * MIB  # of a long block that are decoded at a time, which bounds the temporary arrays


class _GroupBlocks(NamedTuple):
    """Where the arrays (first axis) of one group lie in the blocks (second axis) of a read."""

    origins: Rows
    strides: Rows
    table_ends: Rows


class CacheReader:
    """The blocks that `use` names stay where they are until the read is over, since the coordinator has pinned them."""

    def __init__(self, catalog: Catalog, sources: Sequence[Source], cache: BlockCache) -> None:
        self._catalog, self._sources, self._cache = catalog, sources, cache
        self._blocks = catalog.placement.blocks
        self._run_of_block = np.full(len(self._blocks.sizes), -1, np.int64)
        self._in_use: tuple[Rows, Rows] = np.empty(0, np.int64), np.empty(0, np.int64)
        self._of_group: dict[int, Rows] = {}
        self._located: dict[int, _GroupBlocks] = {}
        self._finders: dict[tuple[int, int], CachedRows] = {}
        self.has_all = True

    # Finding rows

    def use(self, blocks: Rows, addresses: Rows) -> None:
        """Take note of where a read's blocks lie. One that the cache lacks has the address -1."""
        present = addresses >= 0
        self.has_all, blocks, addresses = bool(present.all()), blocks[present], addresses[present]
        if np.array_equal(blocks, self._in_use[0]) and np.array_equal(addresses, self._in_use[1]):
            return
        self._run_of_block[self._in_use[0]] = -1
        self._in_use, self._located, self._finders = (blocks, addresses), {}, {}
        self._of_group = dict(self._blocks.by_group(blocks))
        for places in self._of_group.values():
            self._run_of_block[blocks[places]] = np.arange(len(places))

    def run_of(self, samples: Samples) -> Rows:
        """As (samples, 1): the place of each one's block among those of its group, or -1 if the cache lacks it."""
        if samples.cache_runs is None:
            samples.cache_runs = self._run_of_block.take(self._blocks.block_of(samples.rows))[:, None]
        return samples.cache_runs

    def finder(self, group: int, array: int) -> CachedRows:
        if (group, array) not in self._finders:
            origins, strides, _ = self._locate(group)
            self._finders[group, array] = CachedRows(origins[array], strides[array], self.run_of, self._cache)
        return self._finders[group, array]

    def values_start(self, group: int, array: int, samples: Samples) -> Rows:
        """For each sample, the address from which the table of a varying array counts."""
        table_ends: Rows = self._locate(group).table_ends[array]
        return table_ends.take(self.run_of(samples)) + BOUNDARY.itemsize

    def boxes(self, group: int, array: int, samples: Samples) -> tuple[Rows, Rows]:
        """On a grid: the corner and the lengths of what each sample's block holds."""
        blocks, runs = self._in_use[0][self._of_group[group]], self.run_of(samples)[:, 0]
        corners, lengths = self._blocks.boxes(group, blocks, self._blocks.arrays[group][array])
        return corners[runs], lengths[runs]

    def _locate(self, group: int) -> _GroupBlocks:
        if group not in self._located:
            blocks, addresses = (each[self._of_group[group]] for each in self._in_use)
            pieces = self._blocks.pieces(group, blocks)
            starts = self._blocks.starts(group, addresses, pieces) + self._cache.address
            strides = pieces.row_bytes * [each.has_row_for_each_sample for each in self._blocks.arrays[group]]
            part_starts = self._catalog.at_start.part_of.edges[self._blocks.part_of_block[blocks]]
            origins = starts - (part_starts[:, None] + pieces.firsts) * strides
            table_ends = starts + pieces.counts * pieces.row_bytes
            self._located[group] = _GroupBlocks(origins.T.copy(), strides.T.copy(), table_ends.T.copy())
        return self._located[group]

    # Decoding

    def decode(self, blocks: Rows, addresses: Rows, untouched: int) -> tuple[int, list[int]]:
        """Put blocks into the cache. Returns the rows of those that are there now, and the blocks that failed.

        Args:
            untouched: The cache has never been used from this address on.
        """
        failed = []
        for group, places in self._blocks.by_group(blocks):
            pieces = self._blocks.pieces(group, blocks[places])
            starts = self._blocks.starts(group, addresses[places], pieces)
            ranges = np.stack([pieces.firsts, pieces.firsts + pieces.counts, starts, starts + pieces.nbytes], axis=2)
            for block, address, own in zip(
                *(each.tolist() for each in (blocks[places], addresses[places], ranges)), strict=True
            ):
                try:
                    if address >= untouched:
                        self._cache.prefault(address, int(self._blocks.sizes[block]))
                    self._decode_block(group, block, own)
                except (DataProviderError, MemoryError, OSError):
                    failed.append(block)
        good, edges = np.setdiff1d(blocks, failed) if failed else blocks, self._blocks.block_of.edges
        return int((edges[good + 1] - edges[good]).sum()), failed

    def _decode_block(self, group: int, block: int, ranges: list[list[int]]) -> None:
        """For each cached array, `ranges` has the start and stop of its stored rows, and those of its bytes."""
        table, number = self._catalog.fixed, int(self._blocks.part_of_block[block])
        part, source = table.parts[number], self._sources[table.source_of[number]]
        by_rows: dict[range, list[tuple[CachedArray, Bytes]]] = {}
        for array, (first, last, start, stop) in zip(self._blocks.arrays[group], ranges, strict=True):
            memory = self._cache.memory[start:stop]
            if array.rows != "grid":
                by_rows.setdefault(range(first, last), []).append((array, memory))
                continue
            assert isinstance(source, StoredSource)
            corner, lengths = (each[0].tolist() for each in self._blocks.boxes(group, np.array([block]), array))
            shape = source.layout_of(part).arrays[array.arrays[0]].box_shape(lengths, array.shape)
            box = tuple(range(low, low + length) for low, length in zip(corner, lengths, strict=True))
            with checked_read(part, box[0]):
                source.read_box(part, box, array.arrays[0], np.ndarray(shape, array.dtype, memory))
        for rows, targets in by_rows.items():
            with checked_read(part, rows):
                _fill(source, part, rows, targets)


def _fill(source: Source, part: Part, rows: range, targets: list[tuple[CachedArray, Bytes]]) -> None:
    fixed = []
    for array, memory in targets:
        if array.rows == "varying":
            assert isinstance(source, StoredSource)
            _fill_varying(source, part, rows, array, memory)
        else:
            shape = part.fields[array.fields[0]].shape if array.rows == "by part" else array.shape
            fixed.append((array, np.ndarray((len(rows), *shape), array.dtype, memory)))
    if not fixed:
        return
    nbytes = sum(target.nbytes for _, target in fixed)
    step = max(1, len(rows) * _SLAB_BYTES // max(1, nbytes) // part.chunk_rows) * part.chunk_rows
    cuts = range(rows.start - rows.start % part.chunk_rows + step, rows.stop, step) if nbytes > 2 * _SLAB_BYTES else ()
    for start, stop in zip([rows.start, *cuts], [*cuts, rows.stop], strict=True):
        own = slice(start - rows.start, stop - rows.start)
        _fill_fixed(source, part, range(start, stop), [(array, target[own]) for array, target in fixed])


def _fill_fixed(source: Source, part: Part, rows: range, targets: list[tuple[CachedArray, Array]]) -> None:
    if as_delivered := {array.fields[0]: target for array, target in targets if not array.arrays}:
        if isinstance(source, StoredSource) and source.reads_as_stored:
            source.read_unmoved(part, rows, as_delivered)
        else:
            source.read_into(part, rows, as_delivered)
    for array, target in targets:
        if not array.arrays:
            continue
        assert isinstance(source, StoredSource)
        if len(array.arrays) == 1:
            source.read_stored(part, rows, {array.arrays[0]: target})
            continue
        members = {name: np.empty(target[name].shape, target[name].dtype) for name in array.arrays}
        source.read_stored(part, rows, members)
        for name, values in members.items():
            target[name] = values


def _fill_varying(source: StoredSource, part: Part, rows: range, array: CachedArray, memory: Bytes) -> None:
    values, sizes, shapes = source.read_flat(part, rows, array.arrays[0])
    n_entries = len(sizes) + (0 if shapes is None else shapes.size) + 1
    table_bytes = n_entries * BOUNDARY.itemsize
    if table_bytes + len(values) > len(memory) or len(values) >> 8 * BOUNDARY.itemsize:
        raise DataError(f"{part.name}: rows {rows.start} to {rows.stop - 1} do not fit their block of the cache.")
    table = memory[:table_bytes].view(BOUNDARY)
    table[-1] = len(values)
    entries = table[:-1].reshape(len(rows), -1)
    entries[:, : array.n_values] = edges_of(sizes)[:-1].reshape(len(rows), -1)
    if shapes is not None:
        entries[:, array.n_values :] = shapes
        if (entries[:, array.n_values :] != shapes).any() or (
            shapes.prod(axis=1) * array.dtype.itemsize != sizes
        ).any():
            raise DataError(f"{part.name}: rows {rows.start} to {rows.stop - 1} do not have their stored shapes.")
    memory[table_bytes : table_bytes + len(values)] = values
