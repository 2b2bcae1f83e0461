"""Filling the block cache: with whole blocks, or with the rows that a read finds missing."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.placement.cached_arrays import BOUNDARY, MARKS, CachedArray
from dataprovider.errors import DataError, DataProviderError
from dataprovider.files.remote.network import Network
from dataprovider.memory.cache import BlockCache
from dataprovider.memory.copying import as_bytes
from dataprovider.plan.ranges import edges_of, split_by
from dataprovider.sizes import MIB
from dataprovider.sources.source import Part, Source
from dataprovider.sources.stored import Box
from dataprovider.sources.stored_source import StoredSource
from dataprovider.workers.span.cached import CacheReader
from dataprovider.workers.span.direct import checked_read
from dataprovider.workers.span.samples import Samples

_SLAB_BYTES = 8 * MIB  # of a long block that are decoded at a time, which bounds the temporary arrays
_STAGED_BYTES = 2 * MIB  # of rows that are decoded on demand


class Decoder:
    """One process's way to put stored rows into the cache."""

    def __init__(self, catalog: Catalog, sources: Sequence[Source], cache: BlockCache, network: Network | None) -> None:
        self._catalog, self._sources, self._cache, self._network = catalog, sources, cache, network
        self._blocks = catalog.placement.blocks

    def decode_rows(self, group: int, samples: Samples, reader: CacheReader) -> int:
        """Add the rows that the arrays on demand lack, and return their number.

        Several readers may add a row at once. Each copies the same finished bytes, and marks the row only afterwards.
        """
        arrays, memory, table = self._blocks.arrays[group], self._cache.memory, self._catalog.fixed
        marks = reader.finder(group, len(arrays) - 1).locate(samples) - self._cache.address
        missing = np.flatnonzero(memory.take(marks) == 0)
        self._cache.keep_order()
        if not len(missing):
            return 0
        missing = missing[np.unique(samples.rows[missing], return_index=True)[1]]
        starts = {
            array: reader.finder(group, number).locate(samples) - self._cache.address
            for number, array in enumerate(arrays)
            if array.on_demand
        }
        step = max(1, _STAGED_BYTES // sum(array.row_bytes for array in starts))
        for number, places in split_by(samples.parts[missing], len(table.parts)):
            source, part = self._sources[table.source_of[number]], table.parts[number]
            for own in np.split(missing[places], range(step, len(places), step)):
                rows = samples.rows[own] - samples.origins[own]
                staged = [(array, np.empty((len(own), *array.shape), array.dtype)) for array in starts]
                with checked_read(part, rows):
                    _fill_fixed(source, part, rows, staged)
                for array, values in staged:
                    self._cache.put_rows(as_bytes(values), starts[array][own])
                self._cache.keep_order()
                memory[marks[own]] = 1
        return len(missing)

    def decode_blocks(self, blocks: Rows, addresses: Rows, untouched: int) -> tuple[int, list[int]]:
        """Put blocks into the cache. Returns the rows of those that are there now, and the blocks that failed.

        Args:
            untouched: The cache has never been used from this address on.
        """
        jobs, failed = list(self._jobs(blocks, addresses)), []
        if self._network:
            self._network.fetched.prepare([partial(self._announce, job) for job in jobs])
        for job in jobs:
            try:
                if job.address >= untouched:
                    self._cache.prefault(job.address, int(self._blocks.sizes[job.block]))
                _decode(job)
            except (DataProviderError, MemoryError, OSError):
                failed.append(job.block)
        good, edges = np.setdiff1d(blocks, failed) if failed else blocks, self._blocks.block_of.edges
        if any(plan.on_demand for plan in self._catalog.placement.plans):  # those rows count as they are decoded
            groups = self._blocks.group_of_part[self._blocks.part_of_block[good]]
            good = good[np.array([not plan.on_demand for plan in self._catalog.placement.plans])[groups]]
        return int((edges[good + 1] - edges[good]).sum()), failed

    def _jobs(self, blocks: Rows, addresses: Rows) -> Iterator["_Job"]:
        table = self._catalog.fixed
        for group, places in self._blocks.by_group(blocks):
            own, arrays = blocks[places], self._blocks.arrays[group]
            pieces = self._blocks.pieces(group, own)
            starts = self._blocks.starts(group, addresses[places], pieces)
            ranges = np.stack([pieces.firsts, pieces.firsts + pieces.counts, starts, starts + pieces.nbytes], axis=2)
            for block, address, of_arrays in zip(
                own.tolist(), addresses[places].tolist(), ranges.tolist(), strict=True
            ):
                targets = []
                for array, (first, last, start, stop) in zip(arrays, of_arrays, strict=True):
                    if array.on_demand:
                        continue
                    box = self._box(group, block, array) if array.rows == "grid" else (range(first, last),)
                    targets.append((array, box, self._cache.memory[start:stop]))
                number = int(self._blocks.part_of_block[block])
                yield _Job(block, address, self._sources[table.source_of[number]], table.parts[number], targets)

    def _box(self, group: int, block: int, array: CachedArray) -> Box:
        corner, lengths = (each[0].tolist() for each in self._blocks.boxes(group, np.array([block]), array))
        return tuple(range(low, low + length) for low, length in zip(corner, lengths, strict=True))

    def _announce(self, job: "_Job") -> None:
        if isinstance(job.source, StoredSource):
            views = job.source.layout_of(job.part).views
            for_each = [
                dict.fromkeys(array.arrays or [term.array for term in views[array.fields[0]].terms], box)
                for array, box, _ in job.targets
                if array.fields
            ]
            job.source.will_read(job.part, [pair for own in for_each for pair in own.items()])


class _Job(NamedTuple):
    """One block to decode: for each cached array, its stored rows and its memory."""

    block: int
    address: int
    source: Source
    part: Part
    targets: list[tuple[CachedArray, Box, Bytes]]


def _decode(job: _Job) -> None:
    source, part = job.source, job.part
    by_rows: dict[range, list[tuple[CachedArray, Bytes]]] = {}
    for array, box, memory in job.targets:
        if array == MARKS:
            memory[:] = 0
            continue
        if array.rows != "grid":
            by_rows.setdefault(box[0], []).append((array, memory))
            continue
        assert isinstance(source, StoredSource)
        shape = source.layout_of(part).arrays[array.arrays[0]].box_shape(list(map(len, box)), array.shape)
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


def _fill_fixed(source: Source, part: Part, rows: Rows | range, targets: list[tuple[CachedArray, Array]]) -> None:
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
