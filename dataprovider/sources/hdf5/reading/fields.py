"""Carry out a `Field`: read its rows, and apply its window, columns, stacking and cast."""

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError, some
from dataprovider.files import maps
from dataprovider.sizes import KIB
from dataprovider.sources import values
from dataprovider.sources.hdf5.field import Field
from dataprovider.sources.hdf5.reading import boxes
from dataprovider.sources.hdf5.stored import Origin, StoredDataset

_WIDE_COLUMN = 4 * KIB  # columns of this size are fetched one by one, and narrower ones with their whole row
_READ_ERRORS = (OSError, RuntimeError, ValueError, KeyError)  # h5py's, and imagecodecs' which are RuntimeErrors


def members(field: Field, dtype: np.dtype[Any]) -> str | tuple[str, ...] | None:
    """The members of a compound type that the field picks. A cast to a plain type picks them all."""
    columns = field.columns
    if columns is None:
        return dtype.names if field.dtype is not None and field.dtype.names is None else None
    if isinstance(columns, tuple):
        return tuple(map(str, columns)) if isinstance(columns[0], str) else None
    return columns if isinstance(columns, str) else None


def select(field: Field, rows: Array, out: Array) -> None:
    """Apply the field's columns and cast to whole stored rows."""
    chosen = members(field, rows.dtype)
    if isinstance(chosen, tuple):
        for index, name in enumerate(chosen):
            values.convert(rows[name], out[..., index])
    elif chosen is not None:
        values.convert(rows[chosen], out)
    else:
        values.convert(rows if field.columns is None else rows[:, np.asarray(field.columns)], out)


def stored_rows(field: Field, rows: Rows | range) -> Rows:
    """The stored rows of each sample, some of which may lie beyond the edge."""
    starts = (np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows) + field.offset
    return starts if field.window is None else starts[:, None] + np.arange(field.window)


def read_fixed(field: Field, origin: Origin, n_rows: int, rows: Rows | range, out: Array) -> None:
    if origin.constant is not None:
        out[...] = origin.constant
    elif not out.size:
        return
    elif field.window is None and not field.offset:
        _read_stack(field, origin, rows, out)
    else:
        # A block also has rows that are no samples. They are clipped like the padded ones, and never delivered.
        wanted = stored_rows(field, rows).ravel()
        inside = wanted.clip(0, n_rows - 1)
        flat = out.reshape(len(wanted), *out.shape[1 if field.window is None else 2 :])
        if isinstance(rows, range):
            span = range(int(inside[0]), int(inside[-1]) + 1)
            block = np.empty((len(span), *flat.shape[1:]), out.dtype)
            _read_stack(field, origin, span, block)
            maps.gather(maps.as_bytes(block), inside - span.start, flat)
        else:
            _read_stack(field, origin, inside, flat)
        if field.pad == "zero":
            maps.as_bytes(flat)[wanted != inside] = 0


def _read_stack(field: Field, origin: Origin, rows: Rows | range, out: Array) -> None:
    for index, stored in enumerate(origin.arrays):
        target = out if isinstance(field.dataset, str) else out[..., index]
        try:
            _read_dataset(field, stored, origin.axis, rows, target)
        except _READ_ERRORS as error:
            raise _unreadable(stored, rows, error) from None


def _read_dataset(field: Field, stored: StoredDataset, axis: int | None, rows: Rows | range, out: Array) -> None:
    shape = stored.shape if axis is None else stored.shape[:axis] + stored.shape[axis + 1 :]
    if field.columns is not None and members(field, stored.dtype) is None:
        columns = np.atleast_1d(field.columns) % shape[0]
        target = out if isinstance(field.columns, tuple) else out[:, None]
        if math.prod(shape[1:]) * stored.dtype.itemsize >= _WIDE_COLUMN or stored.route == "chunks":
            with _staged(stored, (len(rows), len(columns), *shape[1:]), target) as staged:
                _read_columns(stored, axis, shape, rows, columns, staged)
            return
    if field.columns is None and members(field, stored.dtype) is None:
        with _staged(stored, (len(rows), *shape), out) as staged:
            _read_rows(stored, axis, rows, None, staged)
    else:
        whole = np.empty((len(rows), *shape), stored.dtype)
        _read_rows(stored, axis, rows, None, whole)
        select(field, whole, out)


@contextmanager
def _staged(stored: StoredDataset, shape: tuple[int, ...], out: Array) -> Iterator[Array]:
    """An array for stored values: `out` itself where that is possible."""
    if out.dtype == stored.dtype and out.flags.c_contiguous:
        yield out
    else:
        yield (staged := np.empty(shape, stored.dtype))
        values.convert(staged, out)


def _read_columns(
    stored: StoredDataset, axis: int | None, shape: tuple[int, ...], rows: Rows | range, columns: Rows, out: Array
) -> None:
    """Fetch only the bytes, or the chunks, that hold these columns."""
    if stored.route == "map" and not axis:
        first = np.asarray(rows)[:, None] * shape[0]
        _gather(stored, (first + columns).ravel(), out.reshape(-1, *shape[1:]))
        return
    span = stored.chunks[int(axis == 0)] if stored.chunks else 1
    for _, group in itertools.groupby(np.argsort(columns).tolist(), lambda place: int(columns[place]) // span):
        places = list(group)
        low, high = int(columns[places[0]]), int(columns[places[-1]]) + 1
        band = np.empty((len(rows), high - low, *shape[1:]), stored.dtype)
        _read_rows(stored, axis, rows, range(low, high), band)
        out[:, places] = band[:, columns[places] - low]


def _read_rows(stored: StoredDataset, axis: int | None, rows: Rows | range, columns: range | None, out: Array) -> None:
    if stored.route == "map" and not axis and not isinstance(rows, range):
        _gather(stored, rows, out)
        return
    box = [range(length) for length in stored.shape]
    if columns is not None:
        box[int(axis == 0)] = columns
    if axis is None:
        boxes.read_box(stored, tuple(box), out[0, ...])
        out[1:] = out[0]
    elif isinstance(rows, range):
        box[axis] = rows
        boxes.read_box(stored, tuple(box), np.moveaxis(out, 0, axis) if axis else out)
    else:
        span = stored.chunks[axis] if stored.chunks else 1
        for number in np.unique(rows // span).tolist():
            chunk, own = range(number * span, min((number + 1) * span, stored.shape[axis])), rows // span == number
            decoded = np.empty((len(chunk), *out.shape[1:]), out.dtype)
            try:
                _read_rows(stored, axis, chunk, columns, decoded)
            except _READ_ERRORS as error:
                raise _unreadable(stored, chunk, error) from None
            out[own] = decoded[rows[own] - chunk.start]


def _gather(stored: StoredDataset, rows: Rows, out: Array) -> None:
    width = out.nbytes // len(out)
    end = stored.offset + math.prod(stored.shape) * stored.dtype.itemsize
    maps.gather(maps.maps.bytes_of(stored.holder, out.nbytes)[stored.offset : end].reshape(-1, width), rows, out)


def read_varying(field: Field, origin: Origin, rows: Rows) -> list[Any]:
    """Rows of a variable-length type: each a `str` or an array."""
    (stored,) = origin.arrays
    distinct, places = np.unique(rows, return_inverse=True)
    try:
        dataset = boxes.dataset_of(stored)
        if origin.axis is None:
            found = np.empty(1, object)
            found[0] = dataset[()] if field.columns is None else dataset[field.columns]
        elif len(stored.shape) == 1 and not dataset.is_virtual:
            # h5py's own lists of rows take time that grows with the square of their length.
            found, selection = np.empty(len(distinct), dataset.dtype), dataset.id.get_space()
            selection.select_elements(distinct[:, None])
            dataset.id.read(h5py.h5s.create_simple(found.shape), selection, found)
        else:
            found = np.concatenate([dataset[row : row + 1] for row in distinct.tolist()])
    except _READ_ERRORS as error:
        raise _unreadable(stored, rows, error) from None
    element = dataset.dtype.base if field.columns is None else dataset.dtype.base[field.columns].base
    found = found[field.columns] if found.dtype.names and isinstance(field.columns, str) else found
    if not h5py.check_string_dtype(element):
        base = h5py.check_vlen_dtype(element)
        dtype = values.delivered(base.base) if field.dtype is None else field.dtype
        delivered = [_as_stored(found[place], base).astype(dtype) for place in places.tolist()]
    elif origin.row_shape:
        delivered = [np.array(json.loads(found[place]), str) for place in places.tolist()]
    else:
        return [values.text(found[place]) for place in places.tolist()]
    if origin.row_shape is None:
        return delivered
    shapes = [origin.row_shape] * len(rows)
    if origin.row_shape.count(-1) > 1:
        shapes = dataset.file[f"{dataset.name}_length"][distinct][places].tolist()
    return [row.reshape(shape) for row, shape in zip(delivered, shapes, strict=True)]


def _as_stored(row: Array, base: np.dtype[Any]) -> Array:
    """h5py labels the elements of a variable-length row as native without swapping their bytes."""
    return row.view(base) if row.dtype.isnative and not base.isnative and row.dtype == base.newbyteorder("=") else row


def read_ahead(field: Field, origin: Origin, n_rows: int, rows: range) -> None:
    start, stop = max(0, rows.start + field.offset), min(n_rows, rows.stop + field.offset + (field.window or 1) - 1)
    for stored in origin.arrays:
        if stored.route != "map" or origin.axis or start >= stop:
            continue
        width = math.prod(stored.shape) * stored.dtype.itemsize // n_rows
        spans = [(start * width, (stop - start) * width)]
        if field.columns is not None and members(field, stored.dtype) is None:
            count = stored.shape[int(origin.axis == 0)]
            if (size := width // count) >= 16 * _WIDE_COLUMN:
                columns = (np.atleast_1d(field.columns) % count).tolist()
                spans = [(row * width + column * size, size) for row in range(start, stop) for column in columns]
        for offset, size in spans:
            maps.read_ahead(stored.holder.path, stored.offset + offset, size)


def _unreadable(stored: StoredDataset, rows: Rows | range, error: Exception) -> DataError:
    which = f"{rows.start} to {rows.stop - 1}" if isinstance(rows, range) else some(sorted(set(rows.tolist())))
    return DataError(
        f"{stored.path}: {stored.name!r}, rows {which}, cannot be read: {error}. The file is probably corrupt there; "
        "restore it, or leave these rows out with filter_function."
    )
