"""A field as found in a file that lacks some of it, or that has rows of it which were never
written.
"""

import posixpath
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Mask
from dataprovider.errors import ConfigError, DataError
from dataprovider.formats.info import Description
from dataprovider.samples import values
from dataprovider.samples.field import Field
from dataprovider.samples.origins.origin import Hole
from dataprovider.samples.part import FieldInfo
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.fields import ScannedField, StandIn, find_stored_field
from dataprovider.samples.planning.row_types import as_tuple, columns_of
from dataprovider.samples.planning.terms import ScannedTerm
from dataprovider.samples.regions import Region
from dataprovider.samples.stand_ins import LackingError, Unwritten
from dataprovider.samples.stored import View


def find_field(examiner: Examiner, field: Field, path: str, group: str | None) -> ScannedField:
    """Describe a field in one file or group, with its default in the place of what is not there."""
    try:
        return _with_default_in_holes(find_stored_field(examiner, field, path, group))
    except LackingError as error:
        lack = error
    if field.default is None:
        raise ConfigError(f"{lack} If only some files lack it, give Field(default=...).")

    if lack.columns == (str(field.columns),):  # A frame has taken the tuple for one name.
        field = field._with(columns=lack.columns[0])
    wanted = field.columns if lack.columns else field.dataset
    if not isinstance(wanted, tuple):
        return absent(field, str(lack))
    if lack.columns:
        lacking = set(lack.columns)
        places = [place for place, name in enumerate(wanted) if name not in lacking]
    else:
        places = [
            place
            for place, name in enumerate(field.datasets)
            if _exists(examiner, path, group, name)
        ]
    if not places:
        return absent(field, str(lack))
    present = tuple(wanted[place] for place in places)
    narrowed = field._with(columns=present) if lack.columns else field._with(dataset=present)
    try:
        real = find_stored_field(examiner, narrowed, path, group)
    except LackingError as error:
        raise ConfigError(str(error)) from None
    if real.info.n_columns is not None:
        return _with_default_in_holes(_with_empty_columns(real, places, len(wanted), lack))
    if all(real.lengths) and not _has_on_last_axis(real, len(places)):
        raise ConfigError(
            f"{lack} A default stands in only for a whole field, or for entries of its last axis."
        )
    return _with_default_in_holes(real, tuple(places), len(wanted))


def with_lengths_of_others(
    name: str, fields: dict[Field, ScannedField]
) -> dict[Field, ScannedField]:
    """Give each field that a part lacks altogether as many rows as the longest of the others."""
    completed = dict(fields)
    for field, scanned in fields.items():
        if not (scanned.stand_in and scanned.is_absent and scanned.axes):
            continue
        lengths = []
        for axis in range(len(scanned.axes)):
            known = [
                other.lengths[axis]
                for other in fields.values()
                if not other.is_absent and len(other.axes) > axis
            ]
            if not known:
                raise DataError(
                    f"{name}: a default cannot stand in, "
                    "since no other field tells how many rows there are. Add one "
                    f"that does, or leave this file or group out. {scanned.stand_in.lack}"
                )
            lengths.append(max(known))
        completed[field] = replace(scanned, lengths=tuple(lengths))
    return completed


def unwritten_rows(scanned: ScannedField) -> Iterator[Unwritten]:
    """Yield the rows of a field that were never written, and for which nothing stands in."""
    if scanned.field.default is None:
        for where, hole in _holes(scanned):
            yield Unwritten(where, hole.rows, scanned.field.reaches)


def _exists(examiner: Examiner, path: str, group: str | None, name: str) -> bool:
    try:
        examiner.find(path, posixpath.normpath(posixpath.join(group or "", name)))
    except LackingError:
        return False
    return True


def _with_empty_columns(
    real: ScannedField, places: list[int], width: int, lack: LackingError
) -> ScannedField:
    """Give a matrix that stays sparse the columns that it lacks. It has those at `places`."""
    assert real.field.default is not None and real.sparse_columns and real.n_columns
    if real.field.default.array != 0:
        raise ConfigError(
            f"{lack} A matrix that stays sparse has no entries in such a column. Give default=0."
        )
    columns = real.n_columns + np.arange(width)  # No entry has an index beyond the stored columns.
    columns[places] = real.sparse_columns
    info = replace(real.info, n_columns=width)
    return replace(real, info=info, sparse_columns=tuple(columns.tolist()))


def _has_on_last_axis(scanned: ScannedField, n_entries: int) -> bool:
    """Whether the field's last axis has exactly the datasets or the columns that were found."""
    if scanned.row[-1:] != (n_entries,):
        return False
    picks_indices = any(
        isinstance(term.field.columns, tuple) and isinstance(term.field.columns[0], int)
        for term in scanned.terms
    )
    return scanned.stacked or not picks_indices or len(scanned.row) == 1


def absent(field: Field, lack: str) -> ScannedField:
    """The type and the shape are guesses, until those of the other parts are known.

    So are the lengths.
    """
    assert field.default is not None
    dtype = values.delivered(field.default.dtype)
    if field.dtype is not None and field.dtype.itemsize:
        dtype = field.dtype
    field.default.check(f"{field.dataset!r}", dtype, field.default.shape)
    row = field.default.shape
    for names in (field.columns, field.dataset):
        if isinstance(names, tuple) and not field.default.shape:
            row = (*row, len(names))

    axes = tuple(range(len(field.reaches))) if field.has_rows else ()
    window_axes = tuple(range(sum(reach.window is not None for reach in field.reaches)))
    shape = View((), dtype, row, reaches=field.reaches, window_axes=window_axes).sample_shape
    return ScannedField(
        field,
        FieldInfo(field.default.widened(dtype), shape, field.ragged),
        row=row,
        axes=axes,
        window_axes=window_axes,
        name=field.datasets[0],
        lengths=(1,) * len(axes),
        stand_in=StandIn(None, Region.uniform(True, len(field.reaches)), lack=lack),
    )


def _with_default_in_holes(
    real: ScannedField, places: tuple[int, ...] | None = None, width: int = 0
) -> ScannedField:
    """`places` has those of the last axis, of so many, that `real` fills. None stands for all."""
    default = real.field.default
    if default is None or not all(real.lengths):
        return real
    row = real.row
    shape = real.info.shape
    if places is not None:
        row = (*row[:-1], width)
        shape = View(
            (), real.info.dtype, row, reaches=real.field.reaches, window_axes=real.window_axes
        ).sample_shape
    where = real.terms[0].where if real.terms else repr(real.field.attribute or real.field.dataset)
    may_get_wider = (
        places is not None and real.field.dtype is None and real.info.dtype.kind in "biufc"
    )
    if not may_get_wider:  # or else it is checked once the other parts have told the type
        default.check(where, real.info.dtype, row)
    holes = [hole for _, hole in _holes(real)]
    if places is None and not holes:
        return real

    has_holes_in_all = len(holes) == (len(real.terms) if real.stacked else 1)
    rows = Region.uniform(False, len(real.field.reaches))
    if has_holes_in_all:
        rows = reduce(and_, [hole.rows for hole in holes])
    if places is not None:
        holes = [
            hole if hole.slot is None else replace(hole, slot=places[hole.slot]) for hole in holes
        ]
    return ScannedField(
        real.field,
        replace(real.info, dtype=default.widened(real.info.dtype), shape=shape),
        row=row,
        axes=real.axes,
        window_axes=real.window_axes,
        name=real.name,
        lengths=real.lengths,
        row_shape=real.row_shape,
        stand_in=StandIn(real, rows, places, tuple(holes)),
    )


def _holes(scanned: ScannedField) -> Iterator[tuple[str, Hole]]:
    """Yield the rows of each of a field's datasets that were never written, with that dataset for a
    message.
    """
    if all(description.written is None for description in scanned.descriptions) or not all(
        scanned.lengths
    ):
        return
    if scanned.bounds:
        yield from _holes_of_cut_rows(scanned)
    for slot, term in enumerate(scanned.terms):
        if term.packing and term.description.has_netcdf_fill:
            continue
        axes = scanned.axes_in(term)
        rows = _unwritten(term.description, axes, _picked_columns(term, axes))
        if not rows.is_empty:
            yield term.where, Hole(rows, slot if scanned.stacked else None)


def _holes_of_cut_rows(scanned: ScannedField) -> Iterator[tuple[str, Hole]]:
    """A row that is cut from flat arrays counts as unwritten if any of its values is, or its length
    or boundary.
    """
    assert scanned.bounds
    numbers = scanned.bounds.numbers
    starts, stops = numbers.T if numbers.ndim == 2 else (numbers[:-1], numbers[1:])
    masks: dict[str, Mask] = {}
    for inner in scanned.inner.values():
        for where, hole in _holes(inner):
            masks[where] = hole.rows.meets(starts, stops) | masks.get(where, False)
    for description in scanned.bounds.descriptions:
        rows = np.arange(len(starts))
        # of N + 1 boundaries, a row's own is its stop
        rows += description.info.shape[0] - len(starts)
        masks[description.info.where] = _unwritten(description, (0,)).mask_of((rows,))
    if damaged := [where for where, mask in masks.items() if mask.any()]:
        yield damaged[0], Hole(Region.of_mask(np.logical_or.reduce(list(masks.values()))), None)


def _picked_columns(term: ScannedTerm, axes: tuple[int, ...]) -> Sequence[int] | None:
    columns = columns_of(term.plain_field, term.dtype, term.stored.row_shape(*axes))
    return [column for column in as_tuple(columns) if isinstance(column, int)] or None


def _unwritten(
    description: Description, axes: tuple[int, ...], columns: Sequence[int] | None = None
) -> Region:
    """Return the stored rows of which no value was ever written, or none in `columns`."""
    boxes = description.written
    stored = description.info
    if boxes is None:
        return Region.uniform(False, len(axes) or 1)
    column_axis = min(set(range(len(stored.shape))) - set(axes), default=None)
    if columns is not None and column_axis is not None:
        n_columns_before = np.unique(columns).searchsorted(boxes[:, :, column_axis])
        boxes = boxes[n_columns_before[:, 0] < n_columns_before[:, 1]]
    if not axes or not len(boxes):
        return Region.uniform(not len(boxes), len(axes) or 1)
    return Region.outside_of(
        boxes[:, 0, axes], boxes[:, 1, axes], [stored.shape[axis] for axis in axes]
    )
