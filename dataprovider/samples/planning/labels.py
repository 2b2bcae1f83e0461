"""The labels of one part, and the values that it is split by.

On a grid they have an entry for each stored position on the field's own sample axes, in C order.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.samples import values
from dataprovider.samples.conventions import names
from dataprovider.samples.labels import MISSING, Labels, NoClass, as_label, read_labels
from dataprovider.samples.origins import read as origins
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.part import FieldInfo, Part
from dataprovider.samples.planning import order_sizes
from dataprovider.samples.planning.defaults import find_field
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.fields import FoundField
from dataprovider.samples.planning.stored_arrays import Extent, StoredArrays
from dataprovider.samples.split_keys import SplitKeys, keys_from_names, read_keys
from dataprovider.sizes import MIB

Read = Callable[[range], Any]
Coded = TypeVar("Coded", Labels, SplitKeys)


def labels_of(examiner: Examiner, part: Part, found: FoundField, path: str, group: str | None) -> Labels:
    label, info = found.field, found.info
    if -1 in info.shape or info.nbytes > MIB or found.bounds:
        raise DataError(f"{part.name}: {label.dataset!r} has rows of shape {info.shape}, which cannot be labels.")
    if found.terms and found.terms[0].categories is not None and not found.stacked:
        labels = _of_categorical(examiner.context, part, found)
        labels.names = [as_label(name) for name in labels.names if not isinstance(name, NoClass)]
        categories = [name.decode(errors="backslashreplace") for name in found.terms[0].categories]
        return labels.with_categories(categories)

    read = _reader(examiner.context, part, found)
    markers = _missing_markers(found)
    is_cast = label.dtype is not None and label.dtype.kind in "biu"
    if is_cast:
        uncast = find_field(examiner, label._with(dtype=np.dtype(np.float64)), path, group)
        read = _checking_cast(read, _reader(examiner.context, part, uncast), _missing_markers(uncast))
    elif markers.size and info.dtype.kind in "iuf":
        read = _masking(read, markers)
    labels = _for_every_row(part, found, read, read_labels)

    marking_texts = set(map(as_label, markers.tolist())) if markers.dtype.kind == "U" else set()
    for code, name in enumerate(labels.names):
        if name in marking_texts:
            labels.names[code] = MISSING
        elif is_cast and isinstance(name, NoClass) and name.problem == "is NaN":
            labels.names[code] = NoClass(name.where, "is NaN, or does not fit the type that it is cast to")
    return labels


def _missing_markers(found: FoundField) -> Array:
    """Return the values that, as the field delivers them, stand for a missing label."""
    if len(found.real.terms) != 1:
        return np.empty(0)
    term = found.real.terms[0]
    if term.packing or term.mask:
        return np.array([np.nan])
    markers: list[Any] = []
    for attribute in ("_FillValue", "missing_value"):
        value = names.attribute(term.dataset, attribute)
        if value is not None:
            markers += map(values.text, np.ravel(value).tolist())
    return np.array(markers)


def _is_marked(labels: Array, markers: Array) -> Array:
    if markers.dtype.kind not in "iuf":
        return np.zeros(labels.shape, bool)
    is_marked: Array = np.isin(labels, markers)
    if np.isnan(markers).any():
        is_marked |= np.isnan(labels)
    return is_marked


def _masking(read: Read, markers: Array) -> Read:
    def read_masked(rows: range) -> Array:
        labels = read(rows)
        return np.ma.masked_array(labels, _is_marked(labels, markers))

    return read_masked


def _checking_cast(read: Read, read_uncast: Read, markers: Array) -> Read:
    """A cast to integers would turn NaN, and numbers that do not fit, into some class or other."""

    def read_checked(rows: range) -> Array:
        labels = read(rows)
        uncast = read_uncast(rows)
        if labels.dtype.kind == "b":
            is_lost = np.isnan(uncast)
        else:
            limits = np.iinfo(labels.dtype)
            whole = np.trunc(uncast)
            is_lost = ~((limits.min <= whole) & (whole <= limits.max))
        if is_lost.any():
            labels = np.where(is_lost, np.nan, labels)
        return np.ma.masked_array(labels, _is_marked(uncast, markers))

    return read_checked


def keys_of(context: ReadContext, part: Part, found: FoundField) -> SplitKeys:
    if -1 in found.info.shape or found.bounds:
        raise DataError(f"{part.name}: split_by needs one value for each row, and {found.field} has many.")
    if found.terms and found.terms[0].categories is not None and not found.stacked:
        named = _of_categorical(context, part, found, as_codes=found.terms[0].counts_as_codes)
        return keys_from_names(list(map(str, named.names)), named.codes)
    # A key decides a row's side, and so must never change. pandas' text counts as it is stored.
    found = replace(found, terms=[replace(term, text=None) for term in found.terms])
    return _for_every_row(part, found, _reader(context, part, found), read_keys)


def _for_every_row(part: Part, found: FoundField, read: Read, classify: Callable[..., Coded]) -> Coded:
    field = found.field
    where = f"{part.name}: {f'attribute {field.attribute!r}' if field.attribute else repr(field.dataset)}"
    chunk_rows = order_sizes.chunk_rows([found]) * math.prod(found.lengths[1:])
    labels = classify(read, math.prod(found.lengths), where, chunk_rows)
    if labels.codes is None:
        return labels
    if isinstance(labels, Labels) and not found.axes:  # one row that is one-hot
        labels.names.insert(0, labels.names.pop(int(labels.codes[0])))
        return replace(labels, codes=None)
    lengths = part.grid.shape if part.grid else (part.n_rows,)
    missing = [(0, most - own) for most, own in zip(lengths, found.lengths, strict=False)]  # those are no samples
    return replace(labels, codes=np.pad(labels.codes.reshape(found.lengths), missing, "edge").ravel())


def _of_categorical(context: ReadContext, part: Part, found: FoundField, as_codes: bool = False) -> Labels:
    """By its codes, since only their few names need be decoded."""
    term = found.terms[0]
    assert term.categories is not None
    dtype = values.delivered(term.stored.dtype if term.member is None else term.stored.dtype[term.member])
    plain = replace(term, categories=None, category_numbers=None, field=term.field._with(dtype=None))
    codes = replace(found, terms=[plain], info=FieldInfo(dtype, found.info.shape))
    labels = _for_every_row(part, codes, _reader(context, part, codes), read_labels)
    if as_codes:
        return Labels([str(code) for code in labels.names], labels.codes)
    categories: list[str | int | NoClass] = []
    for code in labels.names:
        if not (isinstance(code, int) and -1 <= code < len(term.categories) - 1):
            raise DataError(f"{term.where} has the code {code}, but {len(term.categories) - 1:,} categories.")
        categories.append(term.categories[code].decode(errors="backslashreplace"))  # The code -1 finds "".
    return Labels(categories, labels.codes)


def _reader(context: ReadContext, part: Part, found: FoundField) -> Read:
    """A function that gives some entries of a field, while the part is being scanned."""
    found = replace(found, field=found.field._with(ragged=None))  # Within one part, its rows have one shape.
    arrays = StoredArrays(context.format, {"": found}, part.stamps, Extent(on_grid=len(found.axes) > 1))
    layout, section = arrays.layout, math.prod(found.lengths[1:])
    term = layout.views[""].terms[0]
    array, origin = layout.arrays[term.array], arrays.origins[term.array]

    def read(own: range) -> Any:
        if found.info.varies:
            return origins.read_varying(context, origin, own)
        with np.errstate(invalid="ignore"):
            return (
                read_grid(own) if array.rows == "grid" else origins.read_view(context, layout, arrays.origins, "", own)
            )

    def read_grid(own: range) -> Array:
        box = (range(own.start // section, own.stop // section), *map(range, found.lengths[1:]))
        dtype, row_shape = array.kept_row
        origins.read_box(
            context, origin, box, stored := np.empty(array.box_shape(list(map(len, box)), row_shape), dtype)
        )
        rows = np.moveaxis(stored, array.axes, range(len(box))).reshape(len(own), *row_shape)
        values.select(rows, array.among_kept(term.columns), out := np.empty((len(own), *found.row), found.info.dtype))
        return out

    return read
