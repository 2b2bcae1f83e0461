"""The sizes by which the order cuts a part into blocks.

Saved states depend on these numbers, so they must never change, even where they look odd.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import DataError
from dataprovider.samples import values
from dataprovider.samples.faults import fault_of, is_fault_of_rows
from dataprovider.samples.origins import varying
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.planning.fields import ScannedField
from dataprovider.samples.planning.sampling import PartShape
from dataprovider.samples.planning.stored_arrays import varying_origin
from dataprovider.samples.planning.terms import ScannedTerm

_BOUNDARY_BYTES = 4
_CHUNKS_OF_FLAT_ARRAYS = 2  # in a block; its ends do not fall on theirs, so one more is decoded
_SIZE_SAMPLE = 16  # rows that give the size of a field whose rows vary


def sample_bytes(context: ReadContext, scanned: ScannedField) -> int:
    """Return the usual size of a field's sample, with its window. Text counts its characters."""
    if scanned.info.varies:
        scanned = scanned.real
    n_rows = scanned.n_rows
    # Such rows count as they are stored, even those of a sparse matrix.
    if scanned.bounds and n_rows:
        value_bytes = sum(map(_counted_bytes, scanned.inner.values()))
        return int(scanned.bounds.lengths.mean() * value_bytes) + _BOUNDARY_BYTES
    if not scanned.info.varies or not n_rows:
        return _counted_bytes(scanned)

    row_numbers = np.unique(np.linspace(0, n_rows - 1, _SIZE_SAMPLE).astype(np.int64))
    rows = _undamaged_rows(context, scanned, row_numbers)
    total = 0
    for row in rows:
        if isinstance(row, str):
            total += len(row)
        else:
            total += row.size * (scanned.info.dtype.itemsize or row.itemsize)
    return total // max(1, len(rows))


def _undamaged_rows(context: ReadContext, scanned: ScannedField, row_numbers: Rows) -> list[Any]:
    """Read those of some rows that can be read. The batch that has another reports its error."""
    format = context.format
    read = partial(varying.read_varying, format, varying_origin(format, scanned))
    try:
        return read(row_numbers)
    except DataError as raised:
        error = raised
    if not is_fault_of_rows(error):
        raise error
    is_good = [not fault_of(partial(read, one_row)) for one_row in row_numbers[:, None]]
    if any(is_good):
        return read(row_numbers[is_good])
    if context.allows_bad_rows:  # One chunk may hold all of a small file.
        return []
    raise error


def _counted_bytes(scanned: ScannedField) -> int:
    """Return the bytes that the order counts for a sample of one shape."""
    is_converted = any(term.packing or term.categories is not None for term in scanned.terms)
    if scanned.field.dtype is not None or not is_converted:
        return scanned.info.nbytes
    types = [_counted_type(scanned, term) for term in scanned.terms]
    return math.prod(scanned.info.shape) * np.result_type(*types).itemsize


def _counted_type(scanned: ScannedField, term: ScannedTerm) -> np.dtype[Any]:
    """An unpacked value counts as its `Packing` says, and a category as its name, even a number."""
    if term.counts_as_codes:
        return term.stored_type
    if term.categories is not None:
        return values.delivered(term.categories.dtype)
    if not term.packing:
        dtype, _ = term.row_type(scanned.axes)
        return dtype
    if scanned.field.unpack:
        return np.dtype(f"f{term.packing.order_itemsize}")
    return term.stored.dtype


def row_bytes(
    fields: Mapping[str, ScannedField], sizes: Mapping[str, int], shape: PartShape, stride: int
) -> int:
    """Return what one stored row adds to a shuffle window, given each field's `sample_bytes`."""
    total = 0
    for output, scanned in fields.items():
        if scanned.real.terms and shape.repeats(scanned):
            continue  # A dataset that is repeated is stored once.
        of_one_row = sizes[output] // scanned.field.reaches[0].length
        # With a stride, the stored rows between two starts count as one sample at least.
        total += max(of_one_row, -(-sizes[output] // stride))
    return total


def block_unit(fields: Sequence[ScannedField], stride: int) -> int:
    """Return the number of rows at whose multiples a part is cut into blocks."""
    rows = chunk_rows([scanned for scanned in fields if not scanned.info.varies])
    least = _least_block_rows([scanned.real for scanned in fields], stride)
    return rows * -(-least // rows)


def _least_block_rows(fields: Sequence[ScannedField], stride: int) -> int:
    """A block has at least one sample, and a few chunks of each flat array."""
    least = stride
    for scanned in fields:
        if not scanned.bounds:
            continue
        flat_arrays = [term.stored for inner in scanned.inner.values() for term in inner.terms]
        spans = [dataset.chunks[0] for dataset in flat_arrays if dataset.chunks]
        usual_length = scanned.bounds.lengths.sum() / max(1, scanned.n_rows)
        if spans and usual_length:
            rows_in_chunks = int(_CHUNKS_OF_FLAT_ARRAYS * max(spans) / usual_length)
            least = max(least, min(scanned.n_rows, rows_in_chunks))
    return least


def chunk_rows(fields: Sequence[ScannedField]) -> int:
    """Return the fewest rows that are worth decoding together.

    A dataset whose chunks span more rows than that is decoded again for each block. That is
    accepted while it adds at most half to the work, so that long chunks of labels do not make huge
    blocks of images.
    """
    bytes_by_span = Counter[int]()  # in one row of the datasets whose chunks span so many rows
    for scanned in fields:
        if scanned.axis is None:
            continue
        for term in scanned.real.terms:
            length = term.stored.shape[scanned.axis]
            if length:
                span = min(length, term.stored.chunk_length(scanned.axis))
                bytes_by_span[span] += term.stored.nbytes // length

    spans = sorted(bytes_by_span)
    total = max(1, sum(bytes_by_span.values()))
    for index, span in enumerate(spans[:-1]):
        wasted = sum(longer * bytes_by_span[longer] for longer in spans[index + 1 :])
        rows = max(1, -(-2 * wasted // (total * span))) * span
        if rows < spans[index + 1]:
            return rows
    return max(spans, default=1)
