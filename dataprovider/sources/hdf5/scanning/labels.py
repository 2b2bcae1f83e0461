"""The labels of one part, and the values that it is split by.

On a grid they have an entry for each stored position on the field's own sample axes, in C order.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.sizes import MIB
from dataprovider.sources import values
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import origins
from dataprovider.sources.hdf5.scanning import order_sizes
from dataprovider.sources.hdf5.scanning.fields import FoundField, find_field
from dataprovider.sources.hdf5.scanning.storage import Examiner
from dataprovider.sources.hdf5.scanning.stored_arrays import Extent, StoredArrays
from dataprovider.sources.labels import MISSING, Labels, NoClass, read_keys, read_labels
from dataprovider.sources.source import FieldInfo, Part

Read = Callable[[range], Any]


def labels_of(examiner: Examiner, part: Part, found: FoundField, path: str, group: str | None) -> Labels:
    label, info = found.field, found.info
    if -1 in info.shape or info.nbytes > MIB or found.bounds:
        raise DataError(f"{part.name}: {label.dataset!r} has rows of shape {info.shape}, which cannot be labels.")
    if found.terms and found.terms[0].categories is not None and not found.stacked:
        return _of_categorical(examiner.files, part, found)
    read = _reader(examiner.files, part, found)
    if label.dtype is not None and label.dtype.kind in "biu":
        uncast = find_field(examiner, label._with(dtype=np.dtype(np.float64)), path, group)
        read = _masking_losses(read, _reader(examiner.files, part, uncast), label.dtype)
    labels = _for_every_row(part, found, read, read_labels)
    missing = "" if found.terms and (found.terms[0].text or found.terms[0].mask) else None
    return Labels([MISSING if name == missing else name for name in labels.names], labels.codes)


def keys_of(files: OpenFiles, part: Part, found: FoundField) -> Labels:
    if -1 in found.info.shape or found.bounds:
        raise DataError(f"{part.name}: split_by needs one value for each row, and {found.field} has many.")
    if found.terms and found.terms[0].categories is not None and not found.stacked:
        keys = _of_categorical(files, part, found)
        return Labels(["" if name == MISSING else name for name in keys.names], keys.codes)
    return _for_every_row(part, found, _reader(files, part, found), read_keys)


def _for_every_row(part: Part, found: FoundField, read: Read, classify: Callable[..., Labels]) -> Labels:
    field = found.field
    where = f"{part.name}: {f'attribute {field.attribute!r}' if field.attribute else repr(field.dataset)}"
    chunk_rows = order_sizes.chunk_rows([found]) * math.prod(found.lengths[1:])
    labels = classify(read, math.prod(found.lengths), where, chunk_rows)
    if labels.codes is None:
        return labels
    if not found.axes:  # one row that is one-hot
        labels.names.insert(0, labels.names.pop(int(labels.codes[0])))
        return Labels(labels.names, None)
    lengths = part.grid.shape if part.grid else (part.n_rows,)
    missing = [(0, most - own) for most, own in zip(lengths, found.lengths, strict=False)]  # those are no samples
    return Labels(labels.names, np.pad(labels.codes.reshape(found.lengths), missing, "edge").ravel())


def _of_categorical(files: OpenFiles, part: Part, found: FoundField) -> Labels:
    """By its codes, since only their few names need be decoded."""
    term = found.terms[0]
    assert term.categories is not None
    dtype = values.delivered(term.stored.dtype if term.member is None else term.stored.dtype[term.member])
    plain = replace(term, categories=None, category_numbers=None, field=term.field._with(dtype=None))
    codes = replace(found, terms=[plain], info=FieldInfo(dtype, found.info.shape))
    labels = _for_every_row(part, codes, _reader(files, part, codes), read_labels)
    names: list[str | int | NoClass] = []
    for code in labels.names:
        if not (isinstance(code, int) and -1 <= code < len(term.categories) - 1):
            raise DataError(f"{term.where} has the code {code}, but {len(term.categories) - 1:,} categories.")
        names.append(MISSING if code < 0 else term.categories[code].decode(errors="backslashreplace"))
    return Labels(names, labels.codes)


def _reader(files: OpenFiles, part: Part, found: FoundField) -> Read:
    """A function that gives some entries of a field, while the part is being scanned."""
    arrays = StoredArrays({"": found}, part.stamps, Extent(on_grid=len(found.axes) > 1))
    layout, section = arrays.layout, math.prod(found.lengths[1:])
    term = layout.views[""].terms[0]
    array, origin = layout.arrays[term.array], arrays.origins[term.array]

    def read(own: range) -> Any:
        if found.info.varies:
            return origins.read_varying(files, origin, own)
        with np.errstate(invalid="ignore"):
            return read_grid(own) if array.rows == "grid" else origins.read_view(files, layout, arrays.origins, "", own)

    def read_grid(own: range) -> Array:
        box = (range(own.start // section, own.stop // section), *map(range, found.lengths[1:]))
        dtype, row_shape = array.kept_row
        origins.read_box(files, origin, box, stored := np.empty(array.box_shape(list(map(len, box)), row_shape), dtype))
        rows = np.moveaxis(stored, array.axes, range(len(box))).reshape(len(own), *row_shape)
        values.select(rows, array.among_kept(term.columns), out := np.empty((len(own), *found.row), found.info.dtype))
        return out

    return read


def _masking_losses(read: Read, read_uncast: Read, dtype: np.dtype[Any]) -> Read:
    """A cast turns NaN, and numbers that do not fit, into some class or other."""

    def read_masked(own: range) -> Array:
        whole = np.trunc(read_uncast(own))
        low, high = (-np.inf, np.inf) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.ma.masked_array(read(own), ~((low <= whole) & (whole <= high)))

    return read_masked
