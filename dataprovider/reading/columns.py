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

BatchColumns = dict[str, list[Any]]
"""For each field of a batch, in order: an entry for each batch, or one array with all rows."""


def in_private_memory(kinds: Sequence[Kind]) -> list[Array]:
    """Allocate arrays that are not in a bucket."""
    return [np.empty(shape, dtype) for dtype, shape in kinds]


def fixed_kinds(catalog: Catalog, contents: Contents, n_rows: int) -> dict[str, Kind]:
    """Return the type and shape of each field whose rows have one shape. Added ones come last."""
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
) -> BatchColumns:
    """Read the fields of some batches.

    Args:
        rows: Those of all the batches, end to end.
        sizes: How many rows each batch has.
        share: The rows that this reader fills. Readers can share only if all fields are fixed.
    """
    kinds = fixed_kinds(catalog, contents, len(rows))
    arrays = dict(zip(kinds, allocate(list(kinds.values())), strict=True))
    rows_to_fill = rows[share]
    targets = arrays
    if len(rows_to_fill) < len(rows):
        targets = {name: array[share] for name, array in arrays.items()}
    varying = {}
    if len(rows_to_fill):
        varying = gatherer.gather(contents, rows_to_fill, targets)
    _fill_extras(catalog, contents, rows_to_fill, targets)

    columns: BatchColumns = {}
    for field in contents.fields:
        if field.fixed:
            columns[field.name] = [arrays[field.name]]
        else:
            edges = list(accumulate(sizes, initial=0))
            batches = list(map(slice, edges, edges[1:]))
            columns |= _by_batch(field, varying[field.name], batches, allocate)
    gatherer.confirm()
    for name in catalog.extras:
        columns[name] = [arrays[name]]
    return columns


def _fill_extras(
    catalog: Catalog, contents: Contents, rows: Rows, out: Mapping[str, Array]
) -> None:
    if "class_index" in catalog.extras or "one_hot" in catalog.extras:
        classes = contents.class_index(rows)
        if "class_index" in catalog.extras:
            out["class_index"][...] = classes
        if "one_hot" in catalog.extras:
            out["one_hot"][...] = 0
            out["one_hot"][np.arange(len(rows)), classes] = 1
    if "file_index" in catalog.extras:
        contents.file_index(rows, out["file_index"])


def _by_batch(
    field: BatchField,
    rows: list[Any] | VaryingRows,
    batches: list[slice],
    allocate: Allocate,
) -> BatchColumns:
    """Return a field whose rows vary with an entry for each batch, and its lengths if it has any.

    `VaryingRows` still lie in a file or in the cache, and are best copied straight from there.
    """
    if field.is_sparse:
        return _join_sparse(field, rows, batches, allocate)
    if field.ragged == "list":
        listed = _as_list(field, rows)
        return {field.name: [listed[batch] for batch in batches]}
    if isinstance(rows, VaryingRows):
        if rows.shapes is None and not field.has_lengths:
            return {field.name: rows.as_texts(batches)}
        if rows.shapes is not None and not field.has_any_width:
            return _pad_or_join_in_place(field, rows, batches, allocate)
        rows = rows.as_list()
    if not field.has_lengths:
        return {field.name: [np.array(rows[batch], field.dtype) for batch in batches]}
    return _pad_or_join_listed(field, [np.asarray(row) for row in rows], batches, allocate)


def _as_list(field: BatchField, rows: list[Any] | VaryingRows) -> list[Any]:
    listed = rows.as_list() if isinstance(rows, VaryingRows) else rows
    if field.dtype.kind == "S" and not field.shape:
        return list(map(bytes, listed))
    if field.dtype.kind in "US" and not field.has_any_width and field.shape:
        return [np.array(row, field.dtype) for row in listed]  # The width may differ by part.
    if isinstance(rows, VaryingRows):
        return listed
    # These rows may be the source's own objects, and `process_function` may write to them.
    return list(map(items.copied, listed))


def _pad_or_join_in_place(
    field: BatchField,
    rows: VaryingRows,
    batches: list[slice],
    allocate: Allocate,
) -> BatchColumns:
    assert rows.shapes is not None
    batch_shapes = _batch_shapes(field, rows.shapes, batches)
    arrays = allocate([(field.dtype, shape) for shape in batch_shapes])
    for batch, out in zip(batches, arrays, strict=True):
        if field.ragged == "pad":
            rows.pad_into(batch, out)
        else:
            rows.join_into(batch, out)
    return _with_lengths(field, arrays, rows.shapes)


def _pad_or_join_listed(
    field: BatchField,
    rows: list[Array],
    batches: list[slice],
    allocate: Allocate,
) -> BatchColumns:
    shapes = np.array([row.shape for row in rows], np.int64)
    arrays = []
    for batch, shape in zip(batches, _batch_shapes(field, shapes, batches), strict=True):
        dtype = field.dtype
        if field.has_any_width:
            dtype = np.result_type(*{row.dtype for row in rows[batch]})
        (out,) = allocate([(dtype, shape)])
        if field.ragged == "pad":
            pad_into(rows[batch], out)
        elif out.size:
            np.concatenate([row for row in rows[batch] if len(row)], out=out)
        arrays.append(out)
    return _with_lengths(field, arrays, shapes)


def _join_sparse(
    field: BatchField,
    rows: list[Array] | VaryingRows,
    batches: list[slice],
    allocate: Allocate,
) -> BatchColumns:
    """Part the records of sparse rows into their values and `<name>_indices`."""
    values_of_batches = []
    indices_of_batches = []
    if isinstance(rows, VaryingRows):
        lengths = rows.sizes // rows.stored.itemsize
    else:
        lengths = np.array([len(row) for row in rows], np.int64)
    for batch in batches:
        shape = (int(lengths[batch].sum()),)
        values, indices = allocate([(field.dtype, shape), (np.dtype(np.int64), shape)])
        if isinstance(rows, VaryingRows):
            pieces = [rows.joined(batch)]
        else:
            pieces = rows[batch]
        np.concatenate([piece["value"] for piece in pieces], out=values, casting="unsafe")
        np.concatenate([piece["index"] for piece in pieces], out=indices, casting="unsafe")
        values_of_batches.append(values)
        indices_of_batches.append(indices)
    return {
        field.name: values_of_batches,
        f"{field.name}_length": [lengths],
        f"{field.name}_indices": indices_of_batches,
    }


def _batch_shapes(field: BatchField, shapes: Rows, batches: list[slice]) -> list[tuple[int, ...]]:
    """Return the shape of each padded or joined batch. `shapes` is (rows, axes of a row)."""
    starts = [batch.start for batch in batches]
    if field.ragged == "concat":
        totals = np.add.reduceat(shapes[:, 0], starts).tolist()
        return [(total, *field.shape[1:]) for total in totals]
    batch_shapes = []
    for batch, longest in zip(batches, np.maximum.reduceat(shapes, starts).tolist(), strict=True):
        batch_shapes.append((batch.stop - batch.start, *longest))
    return batch_shapes


def _with_lengths(field: BatchField, arrays: list[Array], shapes: Rows) -> BatchColumns:
    """Add the field `<name>_length`. It has whole shapes if rows can differ on a later axis."""
    lengths = shapes if -1 in field.shape[1:] else shapes[:, 0].copy()
    return {field.name: arrays, f"{field.name}_length": [lengths]}
