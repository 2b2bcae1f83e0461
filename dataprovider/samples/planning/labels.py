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
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.fields import ScannedField
from dataprovider.samples.planning.sampling import PartShape
from dataprovider.samples.planning.stored_arrays import StoredArrays
from dataprovider.samples.split_keys import SplitKeys, keys_from_names, keys_of_field, read_keys
from dataprovider.sizes import MIB

Read = Callable[[range], Any]
Coded = TypeVar("Coded", Labels, SplitKeys)


def labels_of(
    examiner: Examiner, part: Part, scanned: ScannedField, as_type: Callable[[Any], ScannedField]
) -> Labels:
    """Read the class of each stored row. `as_type` finds the same field with another `dtype`."""
    label = scanned.field
    info = scanned.info
    if -1 in info.shape or info.nbytes > MIB or scanned.bounds:
        raise DataError(
            f"{part.name}: {label.dataset!r} has rows of shape {info.shape}, "
            "which cannot be labels."
        )
    if scanned.terms and scanned.terms[0].categories is not None and not scanned.stacked:
        labels = _of_categorical(examiner.context, part, scanned)
        labels.names = [as_label(name) for name in labels.names if not isinstance(name, NoClass)]
        categories = [
            name.decode(errors="backslashreplace") for name in scanned.terms[0].categories
        ]
        return labels.with_categories(categories)

    read = field_reader(examiner.context, scanned)
    markers = _missing_markers(scanned)
    is_cast = label.dtype is not None and label.dtype.kind in "biu"
    if is_cast:
        uncast = as_type(np.dtype(np.float64))
        read = _checking_cast(
            read, field_reader(examiner.context, uncast), _missing_markers(uncast)
        )
    elif markers.size and info.dtype.kind in "iuf":
        read = _masking(read, markers)
    labels = _for_every_row(part, scanned, read, read_labels)

    marking_texts = set(map(as_label, markers.tolist())) if markers.dtype.kind == "U" else set()
    for code, name in enumerate(labels.names):
        if name in marking_texts:
            labels.names[code] = MISSING
        elif is_cast and isinstance(name, NoClass) and name.problem == "is NaN":
            labels.names[code] = NoClass(
                name.where, "is NaN, or does not fit the type that it is cast to"
            )
    return labels


def _missing_markers(scanned: ScannedField) -> Array:
    """Return the values that, as the field delivers them, stand for a missing label."""
    if len(scanned.real.terms) != 1:
        return np.empty(0)
    term = scanned.real.terms[0]
    if term.packing or term.mask or term.field.values:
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


def keys_of(context: ReadContext, part: Part, scanned: ScannedField) -> SplitKeys:
    """Read the value that each stored row is split by."""
    if -1 in scanned.info.shape or scanned.bounds:
        raise DataError(
            f"{part.name}: split_by needs one value for each row, and {scanned.field} has many."
        )
    classify = keys_of_field(scanned.field)
    is_categorical = scanned.terms and scanned.terms[0].categories is not None
    if is_categorical and not scanned.stacked and classify is read_keys:
        named = _of_categorical(context, part, scanned, as_codes=scanned.terms[0].counts_as_codes)
        return keys_from_names(list(map(str, named.names)), named.codes)
    # A key decides a row's side, and so must never change. pandas' text counts as it is stored.
    scanned = replace(scanned, terms=[replace(term, text=None) for term in scanned.terms])
    return _for_every_row(part, scanned, field_reader(context, scanned), classify)


def _for_every_row(
    part: Part, scanned: ScannedField, read: Read, classify: Callable[..., Coded]
) -> Coded:
    """Have `classify` go through all of a field, and return an entry for each stored row."""
    field = scanned.field
    subject = f"attribute {field.attribute!r}" if field.attribute else repr(field.dataset)
    chunk_rows = order_sizes.chunk_rows([scanned]) * math.prod(scanned.lengths[1:])
    labels = classify(read, math.prod(scanned.lengths), f"{part.name}: {subject}", chunk_rows)
    if labels.codes is None:
        return labels
    # The whole part has one label, which is one-hot.
    if isinstance(labels, Labels) and not scanned.axes:
        its_class = labels.names.pop(int(labels.codes[0]))
        labels.names.insert(0, its_class)
        return replace(labels, codes=None)

    # The field may be shorter than its part. No sample starts there, so any code will do.
    part_lengths = part.grid.shape if part.grid else (part.n_rows,)
    padding = [
        (0, longest - length)
        for longest, length in zip(part_lengths, scanned.lengths, strict=False)
    ]
    codes = np.pad(labels.codes.reshape(scanned.lengths), padding, "edge")
    return replace(labels, codes=codes.ravel())


def _of_categorical(
    context: ReadContext, part: Part, scanned: ScannedField, as_codes: bool = False
) -> Labels:
    """Go by the codes, since then only their few names need be decoded."""
    term = scanned.terms[0]
    assert term.categories is not None
    dtype = values.delivered(term.stored_type)
    plain = replace(
        term, categories=None, category_numbers=None, field=term.field._with(dtype=None)
    )
    codes = replace(scanned, terms=[plain], info=FieldInfo(dtype, scanned.info.shape))
    labels = _for_every_row(part, codes, field_reader(context, codes), read_labels)
    if as_codes:
        return Labels([str(code) for code in labels.names], labels.codes)
    categories: list[str | int | NoClass] = []
    for code in labels.names:
        if not (isinstance(code, int) and -1 <= code < len(term.categories) - 1):
            raise DataError(
                f"{term.where} has the code {code}, but {len(term.categories) - 1:,} categories."
            )
        # The code -1 finds "".
        categories.append(term.categories[code].decode(errors="backslashreplace"))
    return Labels(categories, labels.codes)


def field_reader(context: ReadContext, scanned: ScannedField) -> Read:
    """Return a function that gives some entries of a field, while the part is being scanned."""
    # One part's rows have one shape.
    scanned = replace(scanned, field=scanned.field._with(ragged=None))
    stamps = [stamp for description in scanned.descriptions for stamp in description.stamps]
    arrays = StoredArrays(
        context.format, {"": scanned}, stamps, PartShape(on_grid=len(scanned.axes) > 1)
    )
    term = arrays.layout.views[""].terms[0]
    array = arrays.layout.arrays[term.array]
    origin = arrays.origins[term.array]

    def read(entries: range) -> Any:
        if scanned.info.varies:
            return origins.read_varying(context, origin, entries)
        with np.errstate(invalid="ignore"):
            if array.rows == "grid":
                return read_grid(entries)
            return origins.read_view(context, arrays.layout, arrays.origins, "", entries)

    def read_grid(entries: range) -> Array:
        """The entries are always whole positions on the first sample axis."""
        section = math.prod(scanned.lengths[1:])
        box = (
            range(entries.start // section, entries.stop // section),
            *map(range, scanned.lengths[1:]),
        )
        dtype, row_shape = array.kept_row
        stored = np.empty(array.box_shape([len(axis) for axis in box], row_shape), dtype)
        origins.read_box(context, origin, box, stored)
        rows = np.moveaxis(stored, array.axes, range(len(box))).reshape(len(entries), *row_shape)
        out = np.empty((len(entries), *scanned.row), scanned.info.dtype)
        values.select(rows, array.among_kept(term.columns), out)
        return out

    return read
