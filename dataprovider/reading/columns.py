"""From rows to the columns of some batches: gathered, padded, and with the added fields."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Kind, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.schema import BatchField
from dataprovider.reading.gather import Gatherer
from dataprovider.samples.varying import VaryingRows, pad_into
from dataprovider.sources import items

Allocate = Callable[[Sequence[Kind]], list[Array]]
"""Gives an empty array of each type and shape."""

Columns = dict[str, list[Any]]
"""For each field of a batch, in order: an entry for each batch, or one array with the rows of all."""


def in_private_memory(kinds: Sequence[Kind]) -> list[Array]:
    return [np.empty(shape, dtype) for dtype, shape in kinds]


def fixed_kinds(catalog: Catalog, contents: Contents, n_rows: int) -> dict[str, Kind]:
    """The arrays that have one shape for every row: the sources' fields, and then the added ones."""
    extras: dict[str, Kind] = {
        "class_index": (np.dtype(np.int64), (n_rows,)),
        "one_hot": (np.dtype(np.float32), (n_rows, len(catalog.classes.by_index))),
        "file_index": (np.dtype(np.int64), (n_rows, 1 + contents.n_sample_axes)),
    }
    return contents.fixed_kinds(n_rows) | {name: extras[name] for name in catalog.extras}


def read_columns(
    catalog: Catalog,
    contents: Contents,
    gatherer: Gatherer,
    rows: Rows,
    sizes: list[int],
    allocate: Allocate,
    share: slice = slice(None),
) -> Columns:
    """Batches of `sizes` rows. If all fields are fixed, a reader may fill only its `share` of the rows."""
    kinds = fixed_kinds(catalog, contents, len(rows))
    arrays = dict(zip(kinds, allocate(list(kinds.values())), strict=True))
    own = arrays if len(rows[share]) == len(rows) else {name: array[share] for name, array in arrays.items()}
    varying = gatherer.gather(contents, rows[share], own) if len(rows[share]) else {}
    _fill_extras(catalog, contents, rows[share], own)
    columns: Columns = {}
    for field in contents.fields:
        if field.fixed:
            columns[field.name] = [arrays[field.name]]
        else:
            edges = list(accumulate(sizes, initial=0))
            columns |= _by_batch(field, varying[field.name], list(map(slice, edges, edges[1:])), allocate)
    gatherer.confirm()
    return columns | {name: [arrays[name]] for name in catalog.extras}


def _fill_extras(catalog: Catalog, contents: Contents, rows: Rows, out: Mapping[str, Array]) -> None:
    if "class_index" in catalog.extras or "one_hot" in catalog.extras:
        classes = contents.class_index(rows)
        if "class_index" in catalog.extras:
            out["class_index"][...] = classes
        if "one_hot" in catalog.extras:
            out["one_hot"][...] = 0
            out["one_hot"][np.arange(len(rows)), classes] = 1
    if "file_index" in catalog.extras:
        contents.file_index(rows, out["file_index"])


def _by_batch(field: BatchField, rows: list[Any] | VaryingRows, batches: list[slice], allocate: Allocate) -> Columns:
    if field.ragged == "list":
        listed = _as_list(field, rows)
        return {field.name: [listed[own] for own in batches]}
    is_plain_text = isinstance(rows, VaryingRows) and rows.shapes is None and not field.has_lengths
    has_shapes = isinstance(rows, VaryingRows) and rows.shapes is not None and not field.has_any_width
    if isinstance(rows, VaryingRows) and (is_plain_text or has_shapes):
        return _from_their_place(field, rows, batches, allocate)
    listed = rows.as_list() if isinstance(rows, VaryingRows) else rows
    if not field.has_lengths:
        return {field.name: [np.array(listed[own], field.dtype) for own in batches]}
    arrays = [np.asarray(row) for row in listed]
    shapes = np.array([row.shape for row in arrays], np.int64)
    found = []
    for own, shape in zip(batches, _batch_shapes(field, shapes, batches), strict=True):
        dtype = np.result_type(*{row.dtype for row in arrays[own]}) if field.has_any_width else field.dtype
        found += allocate([(dtype, shape)])
        if field.ragged == "pad":
            pad_into(arrays[own], found[-1])
        elif found[-1].size:
            np.concatenate([row for row in arrays[own] if len(row)], out=found[-1])
    return {field.name: found, f"{field.name}_length": [_lengths(field, shapes)]}


def _as_list(field: BatchField, rows: list[Any] | VaryingRows) -> list[Any]:
    listed = rows.as_list() if isinstance(rows, VaryingRows) else rows
    if field.dtype.kind == "S" and not field.shape:
        return list(map(bytes, listed))
    if field.dtype.kind in "US" and not field.has_any_width and field.shape:  # its width may differ by part
        return [np.array(row, field.dtype) for row in listed]
    # Otherwise they may be the source's own, and `process_function` may write to them.
    return listed if isinstance(rows, VaryingRows) else list(map(items.copied, listed))


def _from_their_place(field: BatchField, rows: VaryingRows, batches: list[slice], allocate: Allocate) -> Columns:
    if rows.shapes is None:
        return {field.name: [rows.as_text(own) for own in batches]}
    arrays = allocate([(field.dtype, shape) for shape in _batch_shapes(field, rows.shapes, batches)])
    for own, out in zip(batches, arrays, strict=True):
        (rows.pad_into if field.ragged == "pad" else rows.join_into)(own, out)
    return {field.name: arrays, f"{field.name}_length": [_lengths(field, rows.shapes)]}


def _batch_shapes(field: BatchField, shapes: Rows, batches: list[slice]) -> list[tuple[int, ...]]:
    starts = [own.start for own in batches]
    if field.ragged == "concat":
        return [(total, *field.shape[1:]) for total in np.add.reduceat(shapes[:, 0], starts).tolist()]
    longest = np.maximum.reduceat(shapes, starts).tolist()
    return [(own.stop - own.start, *shape) for own, shape in zip(batches, longest, strict=True)]


def _lengths(field: BatchField, shapes: Rows) -> Rows:
    """Whole shapes, if rows can differ beyond their first axis."""
    return shapes if -1 in field.shape[1:] else shapes[:, 0].copy()
