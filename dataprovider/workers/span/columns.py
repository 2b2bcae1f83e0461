"""From rows to the columns of some batches: gathered, padded, and with the added fields."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.schema import BatchField
from dataprovider.sources import items
from dataprovider.sources.source import TEXT
from dataprovider.workers.span.gather import Gatherer
from dataprovider.workers.span.varying import VaryingRows, pad_into

Kind = tuple[np.dtype[Any], tuple[int, ...]]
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
        "file_index": (np.dtype(np.int64), (n_rows, 2)),
    }
    kinds = {each.name: (each.dtype, (n_rows, *each.shape)) for each in contents.fields if each.fixed}
    return kinds | {name: extras[name] for name in catalog.extras}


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
    own = {name: array[share] for name, array in arrays.items()}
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
        out["file_index"][:, 0] = parts = contents.part_of(rows)
        out["file_index"][:, 1] = rows - contents.part_of.edges.take(parts)


def _by_batch(field: BatchField, rows: list[Any] | VaryingRows, batches: list[slice], allocate: Allocate) -> Columns:
    if isinstance(rows, VaryingRows) and field.ragged != "list":
        if rows.shapes is None and not field.padded:
            return {field.name: [rows.as_text(own) for own in batches]}
        if rows.shapes is not None and field.dtype != TEXT:
            longest = np.maximum.reduceat(rows.shapes, [own.start for own in batches]).tolist()
            kinds = [(field.dtype, (own.stop - own.start, *shape)) for own, shape in zip(batches, longest, strict=True)]
            for own, out in zip(batches, padded := allocate(kinds), strict=True):
                rows.pad_into(own, out)
            return {field.name: padded, f"{field.name}_length": [_lengths(field, rows.shapes)]}
    listed = rows.as_list() if isinstance(rows, VaryingRows) else rows
    if field.ragged == "list":
        if field.dtype.kind == "U" and field.dtype != TEXT and field.shape:  # its width may differ by part
            listed = [np.array(row, field.dtype) for row in listed]
        elif listed is rows:  # they may be the source's own, and `process_function` may write to them
            listed = items.copied(listed)
        return {field.name: [listed[own] for own in batches]}
    if not field.padded:
        return {field.name: [np.array(listed[own], field.dtype) for own in batches]}
    arrays = [np.asarray(row) for row in listed]
    shapes = np.array([row.shape for row in arrays], np.int64)
    padded = []
    for own in batches:
        dtype = np.result_type(*{row.dtype for row in arrays[own]}) if field.dtype == TEXT else field.dtype
        padded += allocate([(dtype, (own.stop - own.start, *shapes[own].max(axis=0).tolist()))])
        pad_into(arrays[own], padded[-1])
    return {field.name: padded, f"{field.name}_length": [_lengths(field, shapes)]}


def _lengths(field: BatchField, shapes: Rows) -> Rows:
    """Whole shapes, if rows can differ beyond their first axis."""
    return shapes if -1 in field.shape[1:] else shapes[:, 0].copy()
