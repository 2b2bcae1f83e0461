"""Read a stored array from its origin, whichever kind that is."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError
from dataprovider.files import stamps
from dataprovider.memory import records
from dataprovider.plan.ranges import edges_of, expand, split_by
from dataprovider.samples import rounding
from dataprovider.samples.origins import derived, flat, missing_values, varying
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.origins.origin import Derived, Flat, Member, Origin
from dataprovider.samples.origins.rows import read_kept, read_kept_box
from dataprovider.samples.stand_ins import Default
from dataprovider.samples.stored import Box, FlatRows, StoredLayout
from dataprovider.samples.values import decoded, densify, select
from dataprovider.samples.views import fill_views


def read_rows(context: ReadContext, origin: Origin, rows: Rows | range, out: Array) -> None:
    """Fill a C-contiguous array that has the type and shape of the kept columns."""
    if origin.series:
        for member, own, places in _by_member(origin, rows):
            direct = isinstance(places, slice) and member.dtype == out.dtype
            target = out[places] if direct else np.empty((len(own), *out.shape[1:]), member.dtype)
            with _checked(member):
                read_rows(context, member.origin, own, target)
            if not direct:
                out[places] = decoded(target) if target.dtype.kind + out.dtype.kind == "SU" else target
    elif origin.derived:
        inner = origin.derived
        derived.fill(inner, (np.asarray(rows),), out, lambda target: _read_derived_rows(context, inner, rows, target))
    elif origin.presence:
        out[...] = origin.presence.samples.mask_of((np.asarray(rows),))
    elif origin.dataset is None:
        out[...] = origin.constant
    elif origin.mask is not None:
        missing_values.read_masked(origin, out, lambda plain, target: read_rows(context, plain, rows, target))
    elif origin.repeated:
        key = _key_of_constant(origin, out)
        out[...] = context.remembered(key, lambda: _read_whole(context, origin, np.empty_like(out[:1])))
    else:
        _converted(origin, out, lambda plain: read_kept(context.format, origin, rows, plain))
    _refuse_rounding(origin, out, column_axis=1)


def _key_of_constant(origin: Origin, out: Array) -> object:
    """Return all that decides a constant's values. Files that link to one dataset share its key."""
    stored = origin.dataset
    assert stored is not None
    conversion = records.encode(replace(origin, dataset=None))
    return stored.file, stored.address or stored.name, conversion, out.dtype, out.shape[1:]


def _read_whole(context: ReadContext, origin: Origin, out: Array) -> Array:
    _converted(origin, out, lambda plain: read_kept(context.format, origin, range(1), plain))
    return out


def read_box(context: ReadContext, origin: Origin, box: Box, out: Array) -> None:
    if inner := origin.derived:
        derived.fill(inner, box, out, lambda target: _read_derived_box(context, inner, box, target))
        return
    if origin.presence:
        out[...] = origin.presence.samples.mask_of(box)
        return
    if origin.mask is not None:
        missing_values.read_masked(origin, out, lambda plain, target: read_box(context, plain, box, target))
        return
    if not origin.series:
        _converted(origin, out, lambda plain: read_kept_box(context.format, origin, box, plain))
        _refuse_rounding(origin, out, column_axis=min(set(range(out.ndim + 1)) - set(origin.axes)))
        return
    for member, own, places in _by_member(origin, box[0]):
        assert isinstance(own, range)
        target = out[(*[slice(None)] * member.origin.axes[0], places)]
        with _checked(member):
            read_box(context, member.origin, (own, *box[1:]), found := np.empty(target.shape, member.dtype))
        target[...] = found


def _read_derived_rows(context: ReadContext, inner: Derived, rows: Rows | range, out: Array) -> None:
    view = inner.view
    assert view is not None
    if view.dense:
        name = view.terms[0].array
        entries = read_flat(context, inner.origins[name], rows)
        record = inner.arrays[name].dtype
        densify(entries.values.view(record), entries.sizes // record.itemsize, out)
        return

    def read_stored(arrays: Mapping[str, Array]) -> None:
        for name, target in arrays.items():
            read_rows(context, inner.origins[name], rows, target)

    if out.size:
        fill_views(StoredLayout(inner.arrays, {}), [(view, out)], read_stored)


def _read_derived_box(context: ReadContext, inner: Derived, box: Box, out: Array) -> None:
    """`out` has its sample axes first, wherever the datasets have them."""
    view = inner.view
    assert view is not None
    boxes: dict[str, Array] = {}
    for slot, term in enumerate(view.terms):
        array = inner.arrays[term.array]
        if term.array not in boxes:
            dtype, row_shape = array.kept_row
            stored = np.empty(array.box_shape(list(map(len, box)), row_shape), dtype)
            read_box(context, inner.origins[term.array], box, stored)
            boxes[term.array] = np.moveaxis(stored, array.axes, range(len(box)))
        target = out[..., slot] if view.stacked else out
        select(boxes[term.array], array.among_kept(term.columns), target, axis=len(box))


def _read_derived_varying(context: ReadContext, inner: Derived, rows: Rows | range) -> list[Any]:
    view = inner.view
    assert view is not None
    listed = read_varying(context, inner.origins[view.terms[0].array], rows)
    if view.dtype.kind in "US":
        return listed
    return [row if isinstance(row, Default) else row.astype(view.dtype, copy=False) for row in listed]


def _refuse_rounding(origin: Origin, stored: Array, column_axis: int) -> None:
    for columns in origin.unrounded:
        assert origin.dataset is not None
        where = f"{origin.dataset.path}: {origin.dataset.name!r}"
        if columns is None:
            rounding.refuse_rounding(where, stored)
        elif isinstance(columns, str):
            rounding.refuse_rounding(f"{where}, member {columns!r},", stored[columns])
        else:
            rounding.refuse_rounding(where, stored.take(np.asarray(columns), axis=column_axis))


def read_view(
    context: ReadContext, layout: StoredLayout, origins: Mapping[str, Origin], name: str, rows: Rows | range
) -> Array:
    """Rows of a view that has no window, for a layout that is not a part's own."""

    def read_stored(arrays: Mapping[str, Array]) -> None:
        for array, target in arrays.items():
            read_rows(context, origins[array], rows, target)

    view = layout.views[name]
    out = np.empty((len(rows), *view.shape), view.dtype)
    if out.size:
        fill_views(layout, [(view, out)], read_stored)
    return out


def read_flat(context: ReadContext, origin: Origin, rows: Rows | range) -> FlatRows:
    """Rows of a varying array, end to end. Only those from flat arrays need not be a range."""
    if origin.flat:
        own: Flat = origin.flat
        return flat.read_rows(own, rows, lambda name, part: read_view(context, own.layout, own.origins, name, part))
    if not origin.series:
        assert isinstance(rows, range)
        return missing_values.without_masked_bytes(
            context.format, origin, rows, varying.read_flat(context.format, origin, rows)
        )
    pieces, order = [], []
    for member, own_rows, places in _by_member(origin, rows):
        with _checked(member):
            pieces.append(read_flat(context, member.origin, own_rows))
        order.append(np.arange(len(rows))[places])
    values, sizes = np.concatenate([each.values for each in pieces]), np.concatenate([each.sizes for each in pieces])
    if isinstance(rows, range):
        shapes = [each.shapes for each in pieces if each.shapes is not None]
        return FlatRows(values, sizes, np.concatenate(shapes) if shapes else None)
    back = np.argsort(np.concatenate(order))
    return FlatRows(values[expand(edges_of(sizes)[back], sizes[back])], sizes[back])


def read_varying(context: ReadContext, origin: Origin, rows: Rows | range) -> list[Any]:
    """Each row as a `str`, or as an array of its own in native byte order."""
    if inner := origin.derived:
        return derived.varying_rows(inner, np.asarray(rows), lambda: _read_derived_varying(context, inner, rows))
    if origin.flat:
        found = read_flat(context, origin, rows)
        shape, element = origin.flat.layout.views["values"].shape, origin.flat.element
        starts, stops = origin.flat.ranges(np.asarray(rows))
        every = found.values.view(element).reshape(int((stops - starts).sum()), *shape)
        return [row.copy() for row in np.split(every, (stops - starts).cumsum()[:-1])]
    if not origin.series:
        rows = np.zeros(len(rows), np.int64) if origin.repeated else rows
        return missing_values.without_masked_text(
            context.format, origin, rows, varying.read_varying(context.format, origin, rows)
        )
    listed: list[Any] = [None] * len(rows)
    for member, own, places in _by_member(origin, rows):
        with _checked(member):
            found_there = read_varying(context, member.origin, own)
        for place, row in zip(np.arange(len(rows))[places].tolist(), found_there, strict=True):
            listed[place] = row
    return listed


def _by_member(origin: Origin, rows: Rows | range) -> Iterator[tuple[Member, Rows | range, Rows | slice]]:
    """Each member of a series that holds some of `rows`, those rows there, and their places among `rows`."""
    series, start_of = origin.series, attrgetter("start")
    if isinstance(rows, range):
        first, last = (bisect_right(series, row, key=start_of) for row in (rows[0], rows[-1]))
        for member in series[first - 1 : last]:
            start, stop = max(rows.start, member.start), min(rows.stop, member.stop)
            yield member, range(start - member.start, stop - member.start), slice(start - rows.start, stop - rows.start)
        return
    numbers = np.array([bisect_right(series, row, key=start_of) - 1 for row in rows.tolist()])
    for number, places in split_by(numbers, len(series)):
        yield series[number], rows[places] - series[number].start, places


def members_of(origin: Origin, rows: range) -> Iterator[tuple[Origin, range]]:
    for member, own, _ in _by_member(origin, rows):
        assert isinstance(own, range)
        yield member.origin, own


@contextmanager
def _checked(member: Member) -> Iterator[None]:
    yield
    stamps.check(member.stamps)


def _converted(origin: Origin, out: Array, read: Callable[[Array], None]) -> None:
    """Have `read` fill an array with values as they lie in the file, and unpack them or look their names up."""
    if origin.packing is None and origin.categories is None and origin.text is None:
        read(out)
        return
    assert origin.dataset is not None
    dtype = origin.dataset.dtype
    if origin.packing and not origin.packing.is_scaled and dtype == out.dtype:  # this spares a copy
        read(out)
        origin.packing.unpack(out.reshape(-1), out.reshape(-1))
        return
    plain = np.empty(out.shape, dtype if origin.member is None else [(origin.member, dtype[origin.member])])
    read(plain)
    if origin.packing:
        origin.packing.unpack(plain.reshape(-1), out.reshape(-1))
    elif origin.text:
        out[...] = missing_values.as_pandas_text(plain if origin.member is None else plain[origin.member], origin.text)
    elif origin.categories is not None:
        codes = plain if origin.member is None else plain[origin.member]
        if codes.size and not -1 <= codes.min() <= codes.max() < len(origin.categories) - 1:
            raise DataError(
                f"{origin.dataset.path}: {origin.dataset.name!r} has codes from {codes.min()} to {codes.max()}, but "
                f"{len(origin.categories) - 1:,} categories. Write the file again."
            )
        out[...] = origin.categories[codes]
