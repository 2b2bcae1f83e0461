"""The stored arrays that the fields of one part draw on, each once, and each field's view of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.files.stamps import Stamp
from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.formats.info import DatasetInfo, element_of
from dataprovider.samples import values
from dataprovider.samples.field import Field
from dataprovider.samples.origins.origin import Derived, Flat, Origin, Presence
from dataprovider.samples.part import TEXT, FieldInfo
from dataprovider.samples.planning.fields import FoundField, StandIn
from dataprovider.samples.planning.row_types import columns_of, rounded_columns
from dataprovider.samples.planning.terms import FoundTerm
from dataprovider.samples.regions import Region
from dataprovider.samples.stored import Access, Columns, Reach, StoredArray, StoredLayout, Term, View, mask_of
from dataprovider.sizes import KIB

_WIDE_ROW = 16 * KIB  # from here on, decoding a row takes longer than the calls that lead to it
SMALL_CONSTANT = 4 * KIB  # each cache block may hold a copy of it; a larger one is kept once by each reader


class Extent(NamedTuple):
    """What the fields of a part have in common."""

    lengths: tuple[int, ...] = ()  # the longest on each sample axis; none if each field is taken by itself
    on_grid: bool = False

    def repeats(self, found: FoundField) -> bool:
        return not found.axes and (self.on_grid or self.lengths not in ((), (1,)))

    def short(self, found: FoundField) -> tuple[int, ...]:
        return tuple(most - own for most, own in zip(self.lengths, found.lengths, strict=False)) or (0,)

    def cuts_boxes(self, found: FoundField) -> bool:
        has_boxes = bool(found.real.terms) or found.is_absent
        return self.on_grid and has_boxes and bool(found.axes) and not found.info.varies


class _Use(NamedTuple):
    found: FoundField
    term: FoundTerm
    columns: Columns


class StoredArrays:
    """For a part that has rows. A varying array is "by block" here, whether it can be measured or not."""

    def __init__(
        self, format: Format, fields: Mapping[str, FoundField], stamps: Sequence[Stamp], extent: Extent
    ) -> None:
        self.layout, self._extent = StoredLayout({}, {}), extent
        self._format = format
        self.origins: dict[str, Origin] = {}
        self.extents: dict[str, bytes] = {}
        self._stamps = stamps
        self._files = {stamp: number for number, stamp in enumerate(stamps)}
        self._names: dict[tuple[Any, ...], str] = {}
        self._uses: dict[str, list[_Use]] = {}
        terms = {output: self._terms(output, found) for output, found in fields.items()}
        for name, uses in self._uses.items():
            self._add_fixed(name, uses)
        for output, found in fields.items():
            self._add_views(output, found, terms[output])

    def _name(self, *key: Any) -> str:
        return self._names.setdefault(key, str(len(self._names)))

    def _terms(self, output: str, found: FoundField) -> tuple[Term, ...]:
        if found.stand_in:
            return (Term(self._add_derived(output, found, found.stand_in)),)
        if found.constant is not None:
            name, constant = self._name(output), found.constant
            self.origins[name] = Origin(constant=constant)
            self.layout.arrays[name] = StoredArray(constant.dtype, constant.shape, "fixed", "by part", constant=True)
            return (Term(name),)
        if found.bounds or found.info.varies:
            origin = replace(varying_origin(self._format, found), repeated=self._extent.repeats(found))
            if found.bounds:
                name = self._name(output)
            else:
                term = found.terms[0]
                name = self._name(id(term.examined), origin.axis, term.field.columns, origin.mask is not None)
            self.origins[name], self.layout.arrays[name] = origin, self._varying_array(found, origin)
            return (Term(name),)
        terms = []
        for term in found.terms:
            stored, axes = term.stored, found.axes_in(term)
            conversion = term.packing, term.categories is not None, term.text, term.mask is not None, term.member
            name = self._name(id(term.examined), stored.dtype, axes, term.dtype, *conversion)
            columns = columns_of(term.plain_field, term.dtype, stored.row_shape(*axes))
            self._uses.setdefault(name, []).append(_Use(found, term, columns))
            terms.append(Term(name, columns))
        return tuple(terms)

    def _add_derived(self, output: str, found: FoundField, stand_in: StandIn) -> str:
        """Add the one stored array of a field whose default stands in somewhere, and return its name."""
        derived = Derived(f"{self._stamps[0].path}: {output!r}", None, {}, {}, found.field.default, stand_in.holes)
        if stand_in.real:
            inner = StoredArrays(self._format, {"": stand_in.real}, self._stamps, self._extent)
            derived.view = inner.layout.views[""]
            derived.arrays = inner.layout.arrays
            derived.origins = inner.origins
        if stand_in.places is not None:
            derived.places = stand_in.places
            derived.width = found.row[-1]

        is_constant = found.field.attribute is not None or self._extent.repeats(found)
        like = StoredArray(
            found.info.dtype, (), "fixed", "direct", constant=is_constant, short=self._extent.short(found)
        )
        if self._extent.cuts_boxes(found):
            like = replace(like, rows="grid", axes=found.axes)
        array = derived_array(found.info, found.row, like, on_grid=self._extent.on_grid, has_data=not found.is_absent)
        name = self._name(output)
        self.layout.arrays[name] = array
        self.origins[name] = Origin(axes=array.axes, derived=derived)
        return name

    def _varying_array(self, found: FoundField, origin: Origin) -> StoredArray:
        # `H5Writer` stores ragged lists of text as JSON, which is parsed row by row.
        element = element_of(origin.dataset.dtype) if origin.dataset else None
        is_json = origin.row_shape and element is None
        access: Access = "direct" if is_json or (self._extent.on_grid and found.axes) else "by block"
        if origin.flat:
            dtype = origin.flat.element
        elif element is None:
            dtype = TEXT
        else:
            dtype = values.delivered(element.base)
        shape = found.row if found.n_columns is None else (-1,)
        return StoredArray(dtype, shape, "varying", access, constant=origin.repeated, short=self._extent.short(found))

    def _add_fixed(self, name: str, uses: list[_Use]) -> None:
        found, term, _ = uses[0]
        axes, kept = found.axes_in(term), _union([use.columns for use in uses])
        stored = _readable(term, (term.member,) if term.member else kept)
        shape = stored.row_shape(*axes)
        if kept is not None and len(kept) == (shape[0] if isinstance(kept[0], int) else len(stored.dtype.names or ())):
            kept = None
        boxes, repeated = self._extent.cuts_boxes(found), self._extent.repeats(found)
        self.origins[name] = origin = Origin(
            stored,
            axes[0] if axes else None,
            (term.member,) if term.member else kept,
            axes=axes if boxes else (),
            repeated=repeated,
            packing=term.packing,
            categories=term.values_by_code,
            text=term.text,
            mask=term.mask,
            member=term.member,
        )
        is_converted = term.is_converted
        array = StoredArray(term.dtype if is_converted else stored.dtype, shape, "fixed", "direct", kept, repeated)
        origin.unrounded = tuple(
            array.among_kept(columns)
            for use in uses
            for columns in rounded_columns(use.found.field, term.dtype, use.columns, use.found.info.dtype)
        )
        needs_a_look = is_converted or bool(origin.unrounded)
        array = replace(array, access=self._access(name, origin, needs_a_look), short=self._extent.short(found))
        array = replace(array, computed=term.packing is not None)
        if boxes:
            array = replace(array, rows="grid", axes=axes)
        elif shape and all(_is_only_ragged(use) for use in uses):  # then parts of any shape are alike
            array = replace(array, shape=(-1,) * len(shape), rows="by part")
        self.layout.arrays[name] = array

    def _access(self, name: str, origin: Origin, needs_a_look: bool) -> Access:
        """It also notes the extents of an array that is in place: one whose values need not be converted or checked."""
        stored, axis = origin.dataset, origin.axis
        assert stored is not None
        if not stored.nbytes:
            return "direct"
        if stored.file.is_remote:
            return "direct" if origin.repeated and stored.nbytes > SMALL_CONSTANT else "by block"
        by_rows = axis == 0 and not origin.axes
        extents = reads.extents_of(self._format, stored, self._files) if origin.axes or not axis else None
        is_whole = extents is not None and (by_rows or len(extents) == 1)
        if extents is not None and is_whole and not needs_a_look:
            self.extents[name] = extents.astype(np.int64).tobytes()
            return "in place"
        if origin.repeated:
            return "by block" if stored.nbytes <= SMALL_CONSTANT else "direct"
        n_rows = 1 if axis is None else stored.shape[0]
        if origin.axes or axis or stored.nbytes // n_rows < _WIDE_ROW:
            return "by block"
        if is_whole:
            return "direct"
        if not stored.has_cheap_chunks or (n_rows > 1 and stored.chunk_length(0) > 1):
            return "by block"
        return "by row" if stored.is_compressed else "direct"

    def _add_views(self, output: str, found: FoundField, terms: tuple[Term, ...]) -> None:
        field, array = found.field, self.layout.arrays[terms[0].array]
        self.layout.views[output] = view = View(
            terms,
            found.info.dtype,
            array.shape if array.rows == "by part" else found.row,
            stacked=found.stacked,
            reaches=field.reaches,
            pad=field.pad,
            short=array.short,
            window_axes=found.window_axes if array.rows == "grid" else None,
            dense=found.n_columns is not None,
        )
        if field.pad:
            self.layout.views[f"{output}_mask"] = mask_of(view)


def derived_array(
    info: FieldInfo, row: tuple[int, ...], like: StoredArray, *, on_grid: bool, has_data: bool = True
) -> StoredArray:
    """Describe the stored array of a `Derived`.

    Args:
        row: The shape that one stored row is delivered in.
        like: Tells whether the array is constant, how short it is, and how many axes it has on a grid.
    """
    array = StoredArray(info.dtype, row, "fixed", "by block", constant=like.constant, short=like.short, computed=True)
    if info.varies:
        dtype = TEXT if info.dtype.kind in "US" else info.dtype
        return replace(array, dtype=dtype, rows="varying", access="direct", computed=False)
    if like.rows == "grid":
        return replace(array, rows="grid", axes=tuple(range(len(like.axes))))
    if not has_data:
        return replace(array, access="by part")
    if array.nbytes > SMALL_CONSTANT if like.constant else on_grid:
        return replace(array, access="direct")
    return array


def add_presence(
    layout: StoredLayout, origins: dict[str, Origin], output: str, field: Field, stored_rows: Region, on_grid: bool
) -> None:
    """Add the field `<output>_present`, given the stored rows of `field` that are not all stand-in."""
    name = f"{output}_present"
    samples = stored_rows.reached_from(field.reaches)
    array = StoredArray(np.dtype(bool), (), "fixed", "by part")
    view = View((Term(name),), array.dtype, ())
    if samples.is_uniform:
        array = replace(array, constant=True)
        samples = Region.uniform(not samples.is_empty)
    elif on_grid:
        rank = len(field.reaches)
        array = replace(array, rows="grid", access="by block", axes=tuple(range(rank)), short=(0,) * rank)
        view = replace(view, reaches=(Reach(),) * rank, short=array.short, window_axes=())
    layout.arrays[name] = array
    layout.views[name] = view
    origins[name] = Origin(presence=Presence(stored_rows, samples))


def add_flat_arrays(layout: StoredLayout, origins: dict[str, Origin], where: str) -> dict[str, bytes]:
    """Add the flat array behind each varying one whose rows overlap or are out of order.

    Return `Storage.cuts`. The cache would hold such rows many times over, or decode much more than it holds.
    """
    cuts = {}
    for name, array in list(layout.arrays.items()):
        flat = origins[name].flat
        if flat is None or not flat.paired or array.access != "by block" or 0 in array.shape:
            continue
        starts, stops = flat.ranges(slice(None))
        if (starts[1:] >= stops[:-1]).all() or (starts == stops).all():
            continue
        view = flat.layout.views["values"]
        first_dataset = next(origins[name].datasets())
        chunk_rows = first_dataset.chunks[0] if first_dataset.chunks else 1
        flat_name = f"values of {name}"
        layout.arrays[name] = replace(array, cut_from=flat_name)
        layout.arrays[flat_name] = StoredArray(view.dtype, view.shape, "flat", "by block", chunk_rows=chunk_rows)
        origins[flat_name] = Origin(derived=Derived(where, view, flat.layout.arrays, flat.origins))
        cuts[flat_name] = bytes(flat.bounds)
    return cuts


def varying_origin(format: Format, found: FoundField) -> Origin:
    if found.bounds:
        inner, numbers = (
            StoredArrays(format, found.inner, [stamp for each in found.examined for stamp in each.stamps], Extent()),
            found.bounds.numbers,
        )
        bounds = memoryview(numbers.tobytes())
        flat = Flat(bounds, numbers.ndim == 2, inner.layout, inner.origins, found.n_columns, found.sparse_columns)
        return Origin(flat=flat)
    term = found.terms[0]
    dataset = term.stored
    if isinstance(term.field.columns, str):
        dataset = term.dataset.info_of_members([term.field.columns])
    return Origin(dataset, found.axis, mask=term.mask, row_shape=found.row_shape, shapes=found.shapes)


def _readable(term: FoundTerm, kept: tuple[int | str, ...] | None) -> DatasetInfo:
    """Describe the dataset without its members that vary in length, which must not be read along."""
    if not term.stored.dtype.hasobject:
        return term.stored
    assert kept is not None
    return term.dataset.info_of_members([str(member) for member in kept])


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
    return field.ragged is not None and use.columns is None and not use.found.stacked and not field.moves
