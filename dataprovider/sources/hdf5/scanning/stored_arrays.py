"""The stored arrays that the fields of one part draw on, each once, and each field's view of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from msgspec.structs import replace

from dataprovider.files.stamps import Stamp
from dataprovider.sizes import KIB
from dataprovider.sources import values
from dataprovider.sources.hdf5.scanning import addresses
from dataprovider.sources.hdf5.scanning.fields import FoundField, columns_of
from dataprovider.sources.hdf5.scanning.storage import Examined
from dataprovider.sources.hdf5.stored import Origin, StoredDataset
from dataprovider.sources.source import TEXT
from dataprovider.sources.stored import Access, Columns, StoredArray, StoredLayout, Term, View

_WIDE_ROW = 16 * KIB  # from here on, decoding a row takes longer than the calls that lead to it


class StoredArrays(NamedTuple):
    layout: StoredLayout
    origins: dict[str, Origin]
    extents: dict[str, bytes]


class _Use(NamedTuple):
    found: FoundField
    columns: Columns


def stored_arrays(fields: Mapping[str, FoundField], stamps: Sequence[Stamp]) -> StoredArrays:
    """For a part that has rows. A varying array is "by block" here, whether it can be measured or not."""
    result = StoredArrays(StoredLayout({}, {}), {}, {})
    names: dict[tuple[Any, ...], str] = {}
    uses: dict[str, tuple[Examined, list[_Use]]] = {}
    terms: dict[str, list[Term]] = {}
    for output, found in fields.items():
        if found.constant is not None:
            name = names.setdefault((output,), str(len(names)))
            result.origins[name] = Origin(constant=found.constant)
            result.layout.arrays[name] = StoredArray(found.constant.dtype, found.constant.shape, "constant", "by part")
            terms[output] = [Term(name)]
        elif found.info.varies:
            origin = varying_origin(found)
            name = names.setdefault((id(origin.dataset), origin.axis, origin.member, "varying"), str(len(names)))
            result.origins[name], result.layout.arrays[name] = origin, _varying_array(found, origin)
            terms[output] = [Term(name)]
        else:
            for examined in found.examined:
                stored = examined.stored
                name = names.setdefault((id(stored), found.axis), str(len(names)))
                columns = columns_of(found.field, stored.dtype, stored.row_shape(found.axis))
                uses.setdefault(name, (examined, []))[1].append(_Use(found, columns))
                terms.setdefault(output, []).append(Term(name, columns))
    files = {stamp: number for number, stamp in enumerate(stamps)}
    for name, (examined, own) in uses.items():
        _add_fixed(result, name, examined, own, files)
    for output, found in fields.items():
        _add_views(result.layout, output, found, tuple(terms[output]))
    return result


def varying_origin(found: FoundField) -> Origin:
    member = found.field.columns if isinstance(found.field.columns, str) else None
    stored, raw = found.examined[0].stored, found.examined[0].raw
    dtype = stored.dtype if member is None else stored.dtype[member].base
    element = None if h5py.check_string_dtype(dtype) else h5py.check_vlen_dtype(dtype)
    return Origin(stored, found.axis, member=member, row_shape=found.row_shape, element=element, references=raw)


def _varying_array(found: FoundField, origin: Origin) -> StoredArray:
    if origin.element is not None:
        return StoredArray(values.delivered(origin.element.base), found.info.shape, "varying", "by block")
    # `H5Writer` stores ragged lists of text as JSON, which is parsed row by row.
    return StoredArray(TEXT, found.info.shape, "varying", "direct" if origin.row_shape else "by block")


def _add_fixed(result: StoredArrays, name: str, examined: Examined, uses: list[_Use], files: dict[Stamp, int]) -> None:
    stored, raw = examined.stored, examined.raw
    axis, kept = uses[0].found.axis, _union([use.columns for use in uses])
    if raw and kept and set(kept) <= set(raw.dtype.names or ()):
        stored = raw
    elif stored.dtype.hasobject:  # its other members vary in length, and are not asked for
        assert kept is not None
        stored = replace(stored, dtype=np.dtype([(str(member), stored.dtype[str(member)]) for member in kept]))
        kept = None
    shape = stored.row_shape(axis)
    if kept is not None and len(kept) == (shape[0] if isinstance(kept[0], int) else len(stored.dtype.names or ())):
        kept = None
    extents = addresses.extents_of(stored, files) if not axis and stored.nbytes else None
    if extents is not None and (axis == 0 or len(extents) == 1):
        result.extents[name] = extents.astype(np.int64).tobytes()
    access: Access = "in place" if name in result.extents else _access(stored, axis)
    if shape and all(_is_only_ragged(use) for use in uses):  # then parts of any shape are alike
        array = StoredArray(stored.dtype, (-1,) * len(shape), "by part", access)
    else:
        array = StoredArray(stored.dtype, shape, "fixed", access, kept)
    result.origins[name], result.layout.arrays[name] = Origin(stored, axis, kept), array


def _union(picks: list[Columns]) -> tuple[int | str, ...] | None:
    """All that any of `picks` wants, or None if that takes whole rows."""
    wanted: set[Any] = set()
    for columns in picks:
        if columns is None:
            return None
        wanted.update(columns if isinstance(columns, tuple) else [columns])
    return tuple(sorted(wanted)) if len(set(map(type, wanted))) == 1 else None


def _is_only_ragged(use: _Use) -> bool:
    field = use.found.field
    moves = field.window is not None or field.offset != 0
    return field.ragged is not None and use.columns is None and isinstance(field.dataset, str) and not moves


def _access(stored: StoredDataset, axis: int | None) -> Access:
    if not stored.nbytes:
        return "direct"
    if stored.chunks is None or stored.chunk_list is None or axis:
        return "by block"
    n_rows = 1 if axis is None else stored.shape[0]
    if (n_rows > 1 and stored.chunks[0] > 1) or stored.nbytes // n_rows < _WIDE_ROW:
        return "by block"
    return "by row" if stored.pipeline else "direct"


def _add_views(layout: StoredLayout, output: str, found: FoundField, terms: tuple[Term, ...]) -> None:
    field, array = found.field, layout.arrays[terms[0].array]
    shape = array.shape if array.rows == "by part" else found.info.shape[field.window is not None :]
    stacked = not isinstance(field.dataset, str)
    layout.views[output] = view = View(terms, found.info.dtype, shape, stacked, field.window, field.offset, field.pad)
    if field.pad:
        layout.views[f"{output}_mask"] = replace(view, terms=(), dtype=np.dtype(bool), shape=(), stacked=False)
