"""Rows that differ in size, and that are copied only once the width of their batch is known.

In the cache, a block of such rows is a table, followed by the values. For each row, the table has
the start of each of its values, and then its shape if several axes vary. The end of the last value
closes the table.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.memory.copying import (
    STAGE_BYTES,
    address_of,
    as_bytes,
    copy_rows,
    copy_uneven_rows,
    join_rows,
    views_of,
)
from dataprovider.plan.ranges import edges_of
from dataprovider.samples import values
from dataprovider.samples.in_memory import RowsInMemory
from dataprovider.samples.part import BYTES, TEXT
from dataprovider.samples.stored import FlatRows, StoredArray

TABLE_NUMBER = np.dtype(np.uint32)
_MAX_STEPS = 16


def n_values_in_row(array: StoredArray) -> int:
    """A row of text may be an array of strings. Any other row is one value."""
    if array.dtype == TEXT:
        return math.prod(array.shape)
    return 1


def table_row_bytes(array: StoredArray) -> int:
    n_numbers = n_values_in_row(array)
    if array.shape.count(-1) > 1:
        n_numbers += len(array.shape)
    return n_numbers * TABLE_NUMBER.itemsize


def write_block(array: StoredArray, rows: FlatRows, memory: Bytes) -> None:
    """Write the table and the values of some rows.

    Raises:
        ValueError: If they do not fit, or their shapes contradict their sizes.
    """
    n_values = n_values_in_row(array)
    n_rows = len(rows.sizes) // n_values
    table_bytes = n_rows * table_row_bytes(array) + TABLE_NUMBER.itemsize
    most_bytes = min(len(memory) - table_bytes, np.iinfo(TABLE_NUMBER).max)
    if len(rows.values) > most_bytes:
        raise ValueError("do not fit their block of the cache")

    table = memory[:table_bytes].view(TABLE_NUMBER)
    table[-1] = len(rows.values)
    entries = table[:-1].reshape(n_rows, -1)
    entries[:, :n_values] = edges_of(rows.sizes)[:-1].reshape(n_rows, -1)
    if rows.shapes is not None:
        entries[:, n_values:] = rows.shapes
        fit_the_table = (entries[:, n_values:] == rows.shapes).all()
        fit_the_sizes = (rows.shapes.prod(axis=1) * array.dtype.itemsize == rows.sizes).all()
        if not (fit_the_table and fit_the_sizes):
            raise ValueError("do not have their stored shapes")
    memory[table_bytes : table_bytes + len(rows.values)] = rows.values


def _shapes_from_sizes(array: StoredArray, sizes: Rows) -> Rows:
    """Return the shapes of rows in which one axis varies."""
    step_bytes = max(1, -math.prod(array.shape) * array.dtype.itemsize)
    return np.where(np.array(array.shape) < 0, sizes[:, None] // step_bytes, array.shape)


@dataclass(frozen=True, kw_only=True)
class VaryingRows:
    """Arrays, or strings in UTF-8, that still lie in a map, in the cache or in scratch memory."""

    addresses: Rows  # of each row; for text, of each string of each row
    sizes: Rows  # in bytes
    shapes: Rows | None  # of each row; None for text
    stored: np.dtype[Any]
    delivered: np.dtype[Any]
    scratch: Bytes | None = None  # memory that some of the addresses lead to, and that must last

    @classmethod
    def in_blocks(
        cls, array: StoredArray, memory: RowsInMemory, rows: Rows, delivered: np.dtype[Any]
    ) -> "VaryingRows":
        """Look rows up in the tables of their blocks. To `memory`, a row is its entry there."""
        entry_bytes = table_row_bytes(array)
        # The number after an entry is the end of its last value.
        entries = np.empty((len(rows), entry_bytes // TABLE_NUMBER.itemsize + 1), TABLE_NUMBER)
        copy_rows(memory.addresses(rows), entries[0].nbytes, as_bytes(entries))
        numbers = entries.astype(np.int64)
        n_values = n_values_in_row(array)
        starts = numbers[:, :n_values]
        sizes = np.diff(starts, append=numbers[:, -1:])

        origins, _, stops = memory.runs
        first_values = origins + stops * entry_bytes + TABLE_NUMBER.itemsize
        addresses = first_values.take(memory.run_of(rows))[:, None] + starts
        shapes: Rows | None = None
        if array.dtype == TEXT:
            addresses = addresses.reshape(len(rows), *array.shape)
            sizes = sizes.reshape(len(rows), *array.shape)
        else:
            addresses = addresses[:, 0]
            sizes = sizes[:, 0]
            if array.shape.count(-1) > 1:
                shapes = numbers[:, n_values:-1]
            else:
                shapes = _shapes_from_sizes(array, sizes)
        return cls(
            addresses=addresses, sizes=sizes, shapes=shapes, stored=array.dtype, delivered=delivered
        )

    @classmethod
    def end_to_end(
        cls, array: StoredArray, rows: FlatRows, delivered: np.dtype[Any]
    ) -> "VaryingRows":
        """Describe rows of numbers that a source has just read."""
        return cls(
            addresses=address_of(rows.values) + edges_of(rows.sizes)[:-1],
            sizes=rows.sizes,
            shapes=_shapes_from_sizes(array, rows.sizes),
            stored=array.dtype,
            delivered=delivered,
            scratch=rows.values,
        )

    @classmethod
    def cut(
        cls,
        flat: StoredArray,
        memory: RowsInMemory,
        starts: Rows,
        stops: Rows,
        delivered: np.dtype[Any],
    ) -> "VaryingRows":
        """Cut rows from a flat array. Those in several blocks are joined in scratch memory."""
        lengths = stops - starts
        sizes = lengths * flat.nbytes
        filled = np.flatnonzero(lengths)
        broken = filled[~memory.are_unbroken(starts[filled], lengths[filled])]
        places = edges_of(sizes[broken])
        scratch = np.empty(places[-1] + 1, np.uint8)
        memory.copy_ranges(starts[broken], lengths[broken], scratch, places[:-1])

        addresses = np.full(len(starts), address_of(scratch))
        addresses[filled] = memory.addresses(starts[filled])
        addresses[broken] = address_of(scratch) + places[:-1]
        shapes = np.empty((len(starts), 1 + len(flat.shape)), np.int64)
        shapes[:, 0] = lengths
        shapes[:, 1:] = flat.shape
        return cls(
            addresses=addresses,
            sizes=sizes,
            shapes=shapes,
            stored=flat.dtype,
            delivered=delivered,
            scratch=scratch,
        )

    def as_list(self, chosen: slice = slice(None)) -> list[Any]:
        """Return each row as a `str`, or as an array of its own."""
        pieces = views_of(self.addresses[chosen].ravel(), self.sizes[chosen].ravel())
        if self.shapes is None:
            return self._as_strings(pieces)
        rows = []
        for piece, shape in zip(pieces, self.shapes[chosen].tolist(), strict=True):
            row = np.empty(shape, self.delivered)
            values.convert(np.frombuffer(piece, self.stored).reshape(shape), row)
            rows.append(row)
        return rows

    def _as_strings(self, pieces: list[memoryview]) -> list[Any]:
        strings: list[Any]
        if self.delivered == BYTES:
            strings = [bytes(piece) for piece in pieces]
        else:
            strings = [str(piece, "utf-8", "surrogateescape") for piece in pieces]
        if self.sizes.ndim == 1:
            return strings
        row_shape = self.sizes.shape[1:]
        in_row = math.prod(row_shape)
        return [
            np.array(strings[first : first + in_row], self.delivered).reshape(row_shape)
            for first in range(0, len(strings), in_row)
        ]

    def as_text(self, chosen: slice) -> Array:
        """Return an array of strings that is as wide as the longest."""
        sizes = self.sizes[chosen]
        codes = np.zeros((sizes.size, max(1, sizes.max())), np.uint8)
        copy_uneven_rows(self.addresses[chosen].ravel(), sizes.ravel(), codes)
        strings = codes.view(f"S{codes.shape[1]}").reshape(sizes.shape)
        if self.delivered == BYTES:
            return strings
        return values.decoded(strings)

    def joined(self, chosen: slice) -> Array:
        """Return the values of some rows end to end, flat and in their stored type."""
        return join_rows(self.addresses[chosen], self.sizes[chosen]).view(self.stored)

    def join_into(self, chosen: slice, out: Array) -> None:
        if out.size:
            values.convert(self.joined(chosen).reshape(out.shape), out)

    def densify_into(self, out: Array, places: Rows | None) -> None:
        """Make dense rows of records that each have an index and a value.

        A few rows are zeroed at a time, so that they are still in the CPU's cache when their values
        follow. The records of several such steps are joined at once.
        """
        zeroed_rows = max(1, STAGE_BYTES // out[:1].nbytes)
        record_bytes = max(1, int(self.sizes.mean()) * zeroed_rows)
        joined_rows = zeroed_rows * min(_MAX_STEPS, max(1, STAGE_BYTES // record_bytes))
        for start in range(0, len(self.sizes), joined_rows):
            chosen = slice(start, start + joined_rows)
            sizes = self.sizes[chosen]
            if places is None:
                dense = out[chosen]
            else:
                dense = np.empty((len(sizes), *out.shape[1:]), out.dtype)
            records = self.joined(chosen)
            values.densify(records, sizes // self.stored.itemsize, dense, zeroed_rows)
            if places is not None:
                out[places[chosen]] = dense

    def pad_into(self, chosen: slice, out: Array) -> None:
        assert self.shapes is not None
        if (self.shapes[chosen, 1:] != out.shape[2:]).any():
            pad_into(self.as_list(chosen), out)
            return
        if not out.size:
            return
        padded = out
        if out.dtype != self.stored:
            padded = np.empty(out.shape, self.stored)
        as_bytes(padded)[:, self.sizes[chosen].min() :] = 0
        copy_uneven_rows(self.addresses[chosen], self.sizes[chosen], as_bytes(padded))
        if padded is not out:
            values.convert(padded, out)


def pad_into(rows: list[Array], out: Array) -> None:
    as_bytes(out)[...] = 0
    for target, row in zip(out, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
