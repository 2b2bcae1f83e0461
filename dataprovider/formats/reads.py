"""How the package reads a dataset through its format: boxes, scattered rows, and hints.

These functions keep the promises that `Format` makes to its subclasses. They read contiguous
datasets by themselves, and they hand a format only the `DatasetInfo` that it has made.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError, of_rows, some
from dataprovider.files.access import FileAccess
from dataprovider.files.contiguous import Contiguous
from dataprovider.files.stamps import Stamp
from dataprovider.formats.info import Box, DatasetInfo
from dataprovider.formats.inline import reader_of
from dataprovider.sizes import KIB

if TYPE_CHECKING:
    from dataprovider.formats.format import Format

READ_ERRORS = (OSError, RuntimeError, ValueError, KeyError)
"""What a format may raise for data that it cannot read."""

_KEPT_PAGE = 64 * KIB


def seen_as(dataset: DatasetInfo, dtype: np.dtype[Any]) -> DatasetInfo:
    """Describe the same bytes as values of another type, which has the same size."""
    return replace(
        dataset, dtype=dtype, key=None, chunk_table=None, original=dataset.original or dataset
    )


def seen_as_bytes(dataset: DatasetInfo) -> DatasetInfo:
    """Describe each opaque value as a last axis of bytes."""
    width = dataset.dtype.itemsize
    as_bytes = seen_as(dataset, np.dtype(np.uint8))
    as_bytes.shape = (*dataset.shape, width)
    if dataset.chunks is not None:
        as_bytes.chunks = (*dataset.chunks, width)
    return as_bytes


@contextmanager
def naming_rows(format: "Format", dataset: DatasetInfo, rows: Rows | range) -> Iterator[None]:
    """Turn an error of a format or a codec into one that names the rows."""
    try:
        yield
    except READ_ERRORS as error:
        if isinstance(rows, range):
            which = f"{rows.start} to {rows.stop - 1}"
        else:
            which = some(sorted(set(rows.tolist())))
        problem = (
            f"{dataset.where}, rows {which}, cannot be read: {format.explain(error)} "
            "filter_function can leave these rows out."
        )
        raise of_rows(DataError(problem)) from None


def read_box(format: "Format", dataset: DatasetInfo, box: Box, out: Array) -> None:
    """Fill `out`, which has the box's shape, the dataset's type and any strides."""
    if not out.size:
        return
    original = dataset.original
    if dataset.offset is not None:
        dataset.contiguous.read_box(format.access, box, out)
    elif original is None:
        reader_of(format, dataset).read_box(dataset, box, out)
    elif original.shape == dataset.shape:
        reader_of(format, original).read_box(original, box, out.view(original.dtype))
    else:
        opaque = np.empty(out.shape[:-1], original.dtype)
        reader_of(format, original).read_box(original, box[:-1], opaque)
        as_bytes = opaque.reshape(*opaque.shape, 1).view(np.uint8)
        out[...] = as_bytes[..., box[-1].start : box[-1].stop]


def read_rows(
    format: "Format",
    dataset: DatasetInfo,
    axis: int | None,
    rows: Rows | range,
    out: Array,
    columns: range | None = None,
) -> None:
    """Fill a C-contiguous array, which has an entry on its first axis for each of `rows`.

    Args:
        axis: The axis that the rows run along. With None, each row is the whole dataset.
        rows: A stretch of rows, or any rows in any order.
        columns: The only positions that are wanted on the first axis of a row.
    """
    box = [range(length) for length in dataset.shape]
    if columns is not None:
        box[int(axis == 0)] = columns

    if axis is None:
        read_box(format, dataset, tuple(box), out[0, ...])
        out[1:] = out[0]
        return
    if isinstance(rows, range):
        box[axis] = rows
        if axis:
            out = np.moveaxis(out, 0, axis)
        read_box(format, dataset, tuple(box), out)
        return

    has_whole_rows = axis == 0 and columns is None
    if has_whole_rows and dataset.offset is not None:
        dataset.contiguous.take(format.access, rows, out)
        return
    if dataset.file.is_remote:
        boxes = [(*box[:axis], range(row, row + 1), *box[axis + 1 :]) for row in rows.tolist()]
        hints = [partial(will_read, format, dataset, row_box) for row_box in boxes]
        format.access.network.fetched.prepare(hints)
    if not (has_whole_rows and _read_at_once(format, dataset, rows, out)):
        _read_chunk_by_chunk(format, dataset, axis, rows, out, columns)


def _read_at_once(format: "Format", dataset: DatasetInfo, rows: Rows, out: Array) -> bool:
    """Try `Format.read_rows`, and return whether it has filled `out`.

    An error is dropped. The caller then reads chunk by chunk, which names the rows at fault.
    """
    original = dataset.original or dataset
    if original.shape != dataset.shape:
        return False
    with suppress(*READ_ERRORS):
        return reader_of(format, original).read_rows(original, rows, out.view(original.dtype))
    return False


def _read_chunk_by_chunk(
    format: "Format", dataset: DatasetInfo, axis: int, rows: Rows, out: Array, columns: range | None
) -> None:
    span = dataset.chunk_length(axis)
    order = np.argsort(rows)
    chunk_changes = np.flatnonzero(np.diff(rows[order] // span)) + 1
    for places in np.split(order, chunk_changes):
        start = int(rows[places[0]]) // span * span
        chunk = range(start, min(start + span, dataset.shape[axis]))
        decoded = np.empty((len(chunk), *out.shape[1:]), out.dtype)
        with naming_rows(format, dataset, chunk):
            read_rows(format, dataset, axis, chunk, decoded, columns)
        out[places] = decoded[rows[places] - start]


def will_read(format: "Format", dataset: DatasetInfo, box: Box, keep: bool = False) -> None:
    """Have the bytes of a box fetched from the disk or the network, without waiting for them."""
    if not all(box):
        return
    if dataset.offset is not None:
        will_read_contiguous(format.access, dataset.contiguous, box, keep)
    else:
        original = dataset.original or dataset
        reader_of(format, original).will_read(original, box[: len(original.shape)], keep)


def will_read_contiguous(access: FileAccess, array: Contiguous, box: Box, keep: bool) -> None:
    """With `keep`, whole pages are fetched, so that the next small boxes are there already."""
    if not keep:
        access.will_read(array.file, array.ranges(box))
        return
    pages = []
    for start, stop in array.ranges(box):
        before = (start - array.offset) % _KEPT_PAGE
        after = (array.offset - stop) % _KEPT_PAGE
        pages.append((start - before, min(stop + after, array.offset + array.nbytes)))
    access.will_read(array.file, pages, keep=True)


def extents_of(
    format: "Format", dataset: DatasetInfo, file_numbers: Mapping[Stamp, int]
) -> Rows | None:
    """Return where the rows lie as they are, as `Format.extents` does, for any dataset."""
    if dataset.offset is not None:
        return np.array([[0, file_numbers[dataset.file], dataset.offset]])
    return reader_of(format, dataset).extents(dataset.original or dataset, file_numbers)
