"""The sizes by which the order cuts a part into blocks. Saved states depend on them, so they must never change."""

import math
from collections.abc import Sequence

import numpy as np

from dataprovider.samples import values
from dataprovider.samples.origins import varying
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.planning.fields import FoundField
from dataprovider.samples.planning.row_types import row_type
from dataprovider.samples.planning.stored_arrays import varying_origin

_BOUNDARY_BYTES = 4
_CHUNKS_OF_FLAT_ARRAYS = 2  # in a block, whose ends do not fall on theirs, so that one more is decoded
_SIZE_SAMPLE = 16  # rows that give the size of a field whose rows vary


def row_bytes(context: ReadContext, found: FoundField, n_rows: int) -> int:
    """Of a sample as it is delivered, and so with its window. Text counts its characters."""
    if found.info.varies:
        found = found.real
    if found.bounds and n_rows:  # as it is stored, which for a sparse matrix is far less
        value_bytes = sum(_counted_bytes(each) for each in found.inner.values())
        return int(found.bounds.lengths.mean() * value_bytes) + _BOUNDARY_BYTES
    if not found.info.varies or not n_rows:
        return _counted_bytes(found)
    sample = np.unique(np.linspace(0, n_rows - 1, _SIZE_SAMPLE).astype(np.int64))
    rows = varying.read_varying(context.format, varying_origin(context.format, found), sample)
    sizes = [
        len(row) if isinstance(row, str) else row.size * (found.info.dtype.itemsize or row.itemsize) for row in rows
    ]
    return sum(sizes) // len(rows)


def _counted_bytes(found: FoundField) -> int:
    """Return the bytes of a sample of one shape. An unpacked value counts as its `Packing` says.

    A category counts as its name, also where it is delivered as a number.
    """
    is_converted = any(term.packing or term.categories is not None for term in found.terms)
    if found.field.dtype is not None or not is_converted:
        return found.info.nbytes
    types = []
    for term in found.terms:
        if term.counts_as_codes:
            types.append(term.stored.dtype if term.member is None else term.stored.dtype[term.member])
        elif term.categories is not None:
            types.append(values.delivered(term.categories.dtype))
        elif not term.packing:
            types.append(row_type(term.where, term.plain_field, term.dtype, term.stored.row_shape(*found.axes))[0])
        elif found.field.unpack:
            types.append(np.dtype(f"f{term.packing.order_itemsize}"))
        else:
            types.append(term.stored.dtype)
    return math.prod(found.info.shape) * np.result_type(*types).itemsize


def least_block_rows(fields: Sequence[FoundField], stride: int) -> int:
    """A block has at least one sample, and a few chunks of each flat array."""
    least = stride
    for found in fields:
        spans = [each.stored.chunks[0] for inner in found.inner.values() for each in inner.terms if each.stored.chunks]
        if found.bounds and spans and (usual := found.bounds.lengths.sum() / max(1, found.lengths[0])):
            least = max(least, min(found.lengths[0], int(_CHUNKS_OF_FLAT_ARRAYS * max(spans) / usual)))
    return least


def chunk_rows(fields: Sequence[FoundField]) -> int:
    """The fewest rows that are worth decoding together.

    A dataset whose chunks span more rows than that is decoded again for each block. That is accepted while it adds
    at most half to the work, so that long chunks of labels do not make huge blocks of images.
    """
    row_bytes: dict[int, int] = {}  # of the datasets whose chunks span so many rows
    for found in fields:
        for stored in (each.stored for each in found.real.terms):
            if found.axis is not None and (length := stored.shape[found.axis]):
                span = min(length, stored.chunks[found.axis]) if stored.chunks else 1
                row_bytes[span] = row_bytes.get(span, 0) + stored.nbytes // length
    spans, total = sorted(row_bytes), max(1, sum(row_bytes.values()))
    for index, span in enumerate(spans[:-1]):
        wasted = sum(longer * row_bytes[longer] for longer in spans[index + 1 :])
        rows = max(1, -(-2 * wasted // (total * span))) * span
        if rows < spans[index + 1]:
            return rows
    return spans[-1] if spans else 1
