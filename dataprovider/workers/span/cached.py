"""The block cache as a reader uses it: it decodes blocks into it, and finds their rows there."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.placement.cached_arrays import BOUNDARY, CachedArray
from dataprovider.errors import DataError, DataProviderError
from dataprovider.files.remote.network import Network
from dataprovider.memory.cache import BlockCache
from dataprovider.plan.ranges import edges_of
from dataprovider.sizes import MIB
from dataprovider.sources.source import Part, Source
from dataprovider.sources.stored import Box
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

    def __init__(self, catalog: Catalog, sources: Sequence[Source], cache: BlockCache, network: Network | None) -> None:
        self._network = network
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
