"""Copy rows out of the block cache and the sources, in the order of delivery."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.catalog import Catalog, FileRows
from dataprovider.catalog.schema import BatchField
from dataprovider.errors import DataError, blame, some
from dataprovider.files import stamps
from dataprovider.memory.cache import BlockCache
from dataprovider.memory.copying import as_bytes
from dataprovider.memory.copying import take_rows as gather
from dataprovider.memory.requests import ReadRequest
from dataprovider.sizes import KIB
from dataprovider.sources.source import Part, Source, as_rows
from dataprovider.workers.context import Context

_STAGE_BYTES = 256 * KIB  # rows on their way to scattered places pass through a buffer that stays in the CPU's cache
_PARTS_CHECKED = 8  # for each read from the cache


class Gatherer:
    def __init__(self, context: Context) -> None:
        self._sources, self._catalog = context.sources, context.catalog
        catalog = context.catalog
        self._cache = BlockCache(context.segments.cache, catalog.cached, context.cache_rows)
        self._cached = [each for each in catalog.fields if each.cache_bytes]
        self._address = np.empty(catalog.n_cacheable, np.int64)
        self._checked = 0

    def decode(self, block: int, address: int, untouched: bool) -> int:
        """Put a block into the cache, and return its rows."""
        number, rows = self._catalog.block(block)
        targets, copied = {}, []
        for field in self._cached:
            shape = (len(rows), *self._catalog.parts[number].fields[field.name].shape)
            fresh = untouched and not self._cache.make_huge(field.name, address, len(rows))
            if fresh or math.prod(shape[1:]) * field.dtype.itemsize != field.cache_bytes:
                targets[field.name] = np.empty(shape, field.dtype)
                copied.append(field.name)
            else:
                targets[field.name] = np.ndarray(shape, field.dtype, self._cache.arrays[field.name][address:])
        with self._reading(self._catalog, number, rows) as (source, part):
            source.read_into(part, rows, targets)
        for name in copied:
            self._cache.store(name, address, as_bytes(targets[name]))
        return len(rows)

    def begin(self, catalog: Catalog, request: ReadRequest) -> None:
        """Take note of where a request's blocks lie."""
        self._current = catalog
        self._address[request.blocks] = request.addresses
        shifts = request.addresses - self._catalog.block_of.edges.take(request.blocks)
        # Data that fits the cache often lies there in file order, and then no row's block need be looked up.
        self._shift = int(shifts[0]) if len(shifts) and (shifts == shifts[0]).all() else None
        self._in_one_take = bool((request.addresses >= 0).all()) and not catalog.live

    def gather(self, rows: Rows, out: Mapping[str, Array]) -> dict[str, list[Any]]:
        """Fill `out`, which has the fields of one shape, and return the rows of the others."""
        catalog = self._current
        lists: dict[str, list[Any]] = {each.name: [None] * len(rows) for each in catalog.fields if not each.fixed}
        fields = catalog.fields
        if self._in_one_take and (at_once := [each for each in self._cached if each.fixed]):
            places = self._places(rows, catalog.block_of(rows)) if self._shift is None else rows + self._shift
            for field in at_once:
                gather(self._cache.arrays[field.name], places, out[field.name])
            fields = [each for each in fields if each not in at_once]
            self._check_some()
        if fields:
            for wanted in catalog.by_part(rows):
                cached = [each for each in fields if each.cache_bytes] if wanted.part < catalog.n_static else []
                if cached:
                    self._from_cache(wanted, cached, out, lists)
                if len(cached) < len(fields):
                    self._from_source(wanted, [each for each in fields if each not in cached], out, lists)
        return lists

    def _places(self, rows: Rows, blocks: Rows) -> Rows:
        places: Rows = self._address.take(blocks) - self._catalog.block_of.edges.take(blocks)
        places += rows
        return places

    def _check_some(self) -> None:
        """Cached rows are right whatever happens to their file. A change is still reported, a few files at a time."""
        parts = self._catalog.parts
        for _ in range(min(_PARTS_CHECKED, len(parts))):
            stamps.check(parts[self._checked].stamps)
            self._checked = (self._checked + 1) % len(parts)

    def _from_source(
        self, wanted: FileRows, fields: Sequence[BatchField], out: Mapping[str, Array], lists: dict[str, list[Any]]
    ) -> None:
        number, rows, places = wanted
        with self._reading(self._current, number, rows) as (source, part):
            if not all(field.fixed for field in fields):
                values = source.read(part, rows, [field.name for field in fields])
                for field in fields:
                    _put(part, field, values[field.name], len(rows), places, out, lists)
                return
            targets = {field.name: out[field.name] for field in fields}
            if isinstance(places, slice):
                source.read_into(part, rows, targets)
                return
            step = max(1, _STAGE_BYTES // max(1, sum(field.nbytes for field in fields)))
            for start in range(0, len(rows), step):
                own, where = rows[start : start + step], places[start : start + step]
                if len(own) == 1:
                    source.read_into(part, own, {name: array[where[0] :][:1] for name, array in targets.items()})
                    continue
                staged = {each.name: np.empty((len(own), *each.shape), each.dtype) for each in fields}
                source.read_into(part, own, staged)
                for name, array in staged.items():
                    _scatter(array, where, targets[name])

    def _from_cache(
        self, wanted: FileRows, fields: Sequence[BatchField], out: Mapping[str, Array], lists: dict[str, list[Any]]
    ) -> None:
        """The slow way: for rows that differ in shape by file, and for blocks that failed or found no room."""
        catalog, (number, rows, places) = self._catalog, wanted
        part, stored = catalog.parts[number], rows + catalog.part_of.edges[number]
        blocks = catalog.block_of(stored)
        absent, cache_rows = self._address.take(blocks) < 0, self._places(stored, blocks)
        values = {each.name: np.empty((len(rows), *part.fields[each.name].shape), each.dtype) for each in fields}
        for name, array in values.items():
            target = as_bytes(array)
            target[~absent] = self._cache.arrays[name][cache_rows[~absent], : target.shape[1]]
        with self._reading(catalog, number, rows) as (source, _):
            if absent.any():
                for name, array in source.read(part, rows[absent], list(values)).items():
                    values[name][absent] = array
        for field in fields:
            _put(part, field, values[field.name], len(rows), places, out, lists)

    @contextmanager
    def _reading(self, catalog: Catalog, number: int, rows: Rows | range) -> Iterator[tuple[Source, Part]]:
        """A changed file explains a failed read best, and spoils one that succeeded."""
        part = catalog.parts[number]
        try:
            yield self._sources[catalog.source_of[number]], part
        except Exception as error:
            stamps.check(part.stamps)
            raise blame(
                f"Reading {part.name}, rows {some(rows if isinstance(rows, range) else rows.tolist())},", error
            ) from None
        stamps.check(part.stamps)


def _scatter(values: Array, places: Rows, out: Array) -> None:
    """`out[places] = values`, with each row moved as one element."""
    if width := values.nbytes // len(values):
        as_bytes(out).view(f"V{width}").reshape(-1).put(places, as_bytes(values).view(f"V{width}"), mode="clip")


def _put(
    part: Part,
    field: BatchField,
    values: Any,
    count: int,
    places: Rows | slice,
    out: Mapping[str, Array],
    lists: dict[str, list[Any]],
) -> None:
    if field.fixed:
        out[field.name][places] = as_rows(values, (count, *field.shape), part, field.name)
    elif len(values) != count:
        raise DataError(f"{part.name}: {field.name!r} gave {len(values):,} values for {count:,} rows.")
    elif isinstance(places, slice):
        lists[field.name][places] = values
    else:
        for place, value in zip(places.tolist(), values, strict=True):
            lists[field.name][place] = value
