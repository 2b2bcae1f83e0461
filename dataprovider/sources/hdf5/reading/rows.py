"""Read rows of a stored array that has one shape, and of those only the columns that are kept."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError, some
from dataprovider.memory.copying import as_bytes
from dataprovider.samples import values
from dataprovider.samples.stored import Box
from dataprovider.sizes import KIB, MIB
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.problems import explain
from dataprovider.sources.hdf5.reading import boxes
from dataprovider.sources.hdf5.reading.announce import announce
from dataprovider.sources.hdf5.stored import Origin, StoredDataset

WIDE_COLUMN = 4 * KIB  # columns of this size are fetched one by one, and narrower ones with their whole row
_SLAB_BYTES = 4 * MIB  # of whole rows that are in memory together while some of their columns are picked


@contextmanager
def reading(stored: StoredDataset, rows: Rows | range) -> Iterator[None]:
    """Turn an error of h5py or of a codec into one that names the rows."""
    try:
        yield
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        which = f"{rows.start} to {rows.stop - 1}" if isinstance(rows, range) else some(sorted(set(rows.tolist())))
        raise DataError(
            f"{stored.path}: {stored.name!r}, rows {which}, cannot be read: {explain(error)} "
            "filter_function can leave these rows out."
        ) from None


def read_kept(files: OpenFiles, origin: Origin, rows: Rows | range, out: Array) -> None:
    """Fill a C-contiguous array that has the type and shape of the kept columns."""
    stored, axis, kept = origin.dataset, origin.axis, origin.kept
    assert stored is not None
    if not out.size:
        return
    with reading(stored, rows):
        if kept is None:
            _read_rows(files, stored, axis, rows, None, out)
        elif isinstance(kept[0], int) and (stored.route == "chunks" or out[0, 0].nbytes >= WIDE_COLUMN):
            _read_columns(files, stored, axis, rows, np.array(kept), out)
        else:
            _read_and_pick(files, stored, axis, rows, kept, out)


def read_kept_box(files: OpenFiles, origin: Origin, box: Box, out: Array) -> None:
    """Likewise on a grid, with the axes in their stored order."""
    stored, kept = origin.dataset, origin.kept
    assert stored is not None
    whole = [range(length) for length in stored.shape]
    for axis, rows in zip(origin.axes, box, strict=True):
        whole[axis] = rows
    with reading(stored, box[0]):
        if kept is None:
            boxes.read_box(files, stored, tuple(whole), out)
        elif isinstance(kept[0], str):
            boxes.read_box(files, stored, tuple(whole), records := np.empty(out.shape, stored.dtype))
            for name in map(str, kept):
                out[name] = records[name]
        else:
            axis, columns = min(set(range(len(whole))) - set(origin.axes)), np.array(kept)
            span = _chunk_span(stored, axis)
            for places in np.split(np.arange(len(columns)), np.flatnonzero(np.diff(columns // span)) + 1):
                whole[axis] = range(columns[places[0]], columns[places[-1]] + 1)
                boxes.read_box(files, stored, tuple(whole), band := np.empty(list(map(len, whole)), stored.dtype))
                np.moveaxis(out, axis, 0)[places] = np.moveaxis(band, axis, 0)[columns[places] - whole[axis].start]


def _read_and_pick(
    files: OpenFiles,
    stored: StoredDataset,
    axis: int | None,
    rows: Rows | range,
    kept: tuple[int | str, ...],
    out: Array,
) -> None:
    shape, span = stored.row_shape(axis), _chunk_span(stored, axis)
    step = max(1, _SLAB_BYTES // (math.prod(shape) * stored.dtype.itemsize) // span) * span
    for start in range(0, len(rows), step):
        own = rows[start : start + step]
        whole = np.empty((len(own), *shape), stored.dtype)
        _read_rows(files, stored, axis, own, None, whole)
        if isinstance(kept[0], str):
            for name in map(str, kept):
                out[name][start : start + step] = whole[name]
        else:
            values.select(whole, kept, out[start : start + step])


def _read_columns(
    files: OpenFiles, stored: StoredDataset, axis: int | None, rows: Rows | range, columns: Rows, out: Array
) -> None:
    """Fetch only the bytes, or the chunks, that hold these columns. They are ascending."""
    shape = stored.row_shape(axis)
    if stored.route == "map" and not axis:
        first = np.asarray(rows)[:, None] * shape[0]
        stored.contiguous.take(files.access, (first + columns).ravel(), out.reshape(-1, *shape[1:]))
        return
    span = stored.chunks[int(axis == 0)] if stored.chunks else 1
    for _, group in itertools.groupby(range(len(columns)), lambda place: int(columns[place]) // span):
        places = list(group)
        low, high = int(columns[places[0]]), int(columns[places[-1]]) + 1
        band = np.empty((len(rows), high - low, *shape[1:]), stored.dtype)
        _read_rows(files, stored, axis, rows, range(low, high), band)
        out[:, places] = band[:, columns[places] - low]


def _read_rows(
    files: OpenFiles, stored: StoredDataset, axis: int | None, rows: Rows | range, columns: range | None, out: Array
) -> None:
    if stored.route == "map" and not axis and not isinstance(rows, range):
        stored.contiguous.take(files.access, rows, out)
        return
    box = [range(length) for length in stored.shape]
    if columns is not None:
        box[int(axis == 0)] = columns
    if stored.holder.is_remote and stored.route != "pieces" and axis is not None and not isinstance(rows, range):
        each_row = [(*box[:axis], range(row, row + 1), *box[axis + 1 :]) for row in rows.tolist()]
        files.access.network.fetched.prepare([partial(announce, files, stored, own) for own in each_row])
    if axis is None:
        boxes.read_box(files, stored, tuple(box), out[0, ...])
        out[1:] = out[0]
    elif isinstance(rows, range):
        box[axis] = rows
        boxes.read_box(files, stored, tuple(box), np.moveaxis(out, 0, axis) if axis else out)
    elif stored.route == "chunks" and axis == 0 and _chunk_span(stored, 0) == 1 and columns is None:
        chunks = boxes.Chunks(files, stored, out.nbytes)
        for place in chunks.read_ordinary(rows, as_bytes(out)):
            with reading(stored, range(row := int(rows[place]), row + 1)):
                chunks.read_row(row, out[place : place + 1])
    else:
        _read_chunk_by_chunk(files, stored, axis, rows, columns, out)


def _read_chunk_by_chunk(
    files: OpenFiles, stored: StoredDataset, axis: int, rows: Rows, columns: range | None, out: Array
) -> None:
    span = _chunk_span(stored, axis)
    order = np.argsort(rows)
    for places in np.split(order, np.flatnonzero(np.diff(rows[order] // span)) + 1):
        start = int(rows[places[0]]) // span * span
        chunk = range(start, min(start + span, stored.shape[axis]))
        decoded = np.empty((len(chunk), *out.shape[1:]), out.dtype)
        with reading(stored, chunk):
            _read_rows(files, stored, axis, chunk, columns, decoded)
        out[places] = decoded[rows[places] - start]


def _chunk_span(stored: StoredDataset, axis: int | None) -> int:
    return stored.chunks[axis] if stored.chunks and axis is not None else 1
