"""The stored arrays that one part's fields draw on, each once, and each field's view of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.files.stamps import Stamp
from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.formats.info import DatasetInfo, element_of
from dataprovider.samples import values
from dataprovider.samples.field import Field
from dataprovider.samples.origins import varying
from dataprovider.samples.origins.origin import Derived, Flat, Origin, Presence
from dataprovider.samples.part import TEXT, FieldInfo
from dataprovider.samples.planning.fields import ScannedField, StandIn
from dataprovider.samples.planning.row_types import as_tuple, columns_of, rounded_columns
from dataprovider.samples.planning.sampling import PartShape
from dataprovider.samples.planning.terms import ScannedTerm
from dataprovider.samples.regions import Region
from dataprovider.samples.stored import (
    Access,
    Columns,
    Reach,
    StoredArray,
    StoredLayout,
    Term,
    View,
    mask_of,
)
from dataprovider.sizes import KIB

_WIDE_ROW = 16 * KIB  # from here on, decoding a row takes longer than the calls that lead to it
# A constant up to this size is copied into each cache block. Each reader keeps a larger one once.
SMALL_CONSTANT = 4 * KIB


class _Use(NamedTuple):
    scanned: ScannedField
    term: ScannedTerm
    columns: Columns


class StoredArrays:
    """Builds the layout of a part that has rows.

    Attributes:
        layout: The stored arrays and the views. A varying array is "by block" here, whether it can
            be measured or not.
        origins: Where each stored array comes from.
        extents: As in `Storage`.
    """

    def __init__(
        self,
        format: Format,
        fields: Mapping[str, ScannedField],
        stamps: Sequence[Stamp],
        shape: PartShape,
    ) -> None:
        self._format = format
        self._shape = shape
        self.layout = StoredLayout({}, {})
        self.origins: dict[str, Origin] = {}
        self.extents: dict[str, bytes] = {}
        self._stamps = stamps
        self._files = {stamp: number for number, stamp in enumerate(stamps)}
        self._names: dict[tuple[Any, ...], str] = {}
        self._uses: dict[str, list[_Use]] = {}
        terms = {output: self._terms(output, scanned) for output, scanned in fields.items()}
        for name, uses in self._uses.items():
            self._add_fixed(name, uses)
        for output, scanned in fields.items():
            self._add_views(output, scanned, terms[output])

    def _name(self, *key: Any) -> str:
        """Return the name of a stored array. Uses with equal keys share one array."""
        return self._names.setdefault(key, str(len(self._names)))

    def _terms(self, output: str, scanned: ScannedField) -> tuple[Term, ...]:
        if scanned.stand_in:
            return (Term(self._add_derived(output, scanned, scanned.stand_in)),)
        if scanned.constant is not None:
            name = self._name(output)
            constant = scanned.constant
            self.origins[name] = Origin(constant=constant)
            self.layout.arrays[name] = StoredArray(
                constant.dtype, constant.shape, "fixed", "by part", constant=True
            )
            return (Term(name),)
        if scanned.bounds or scanned.info.varies:
            origin = replace(
                varying_origin(self._format, scanned), repeated=self._shape.repeats(scanned)
            )
            if scanned.bounds:
                name = self._name(output)
            else:
                term = scanned.terms[0]
                name = self._name(
                    id(term.description), origin.axis, term.field.columns, origin.mask is not None
                )
            self.origins[name] = origin
            array = self._varying_array(scanned, origin)
            if array.access == "by block" and varying.can_locate(self._format, origin):
                assert origin.dataset is not None
                array = replace(array, can_locate=True)
                run = [0, self._files[origin.dataset.file], 0]
                self.extents[name] = np.array(run, np.int64).tobytes()
            self.layout.arrays[name] = array
            return (Term(name),)
        terms = []
        for term in scanned.terms:
            stored = term.stored
            axes = scanned.axes_in(term)
            conversion = (
                term.packing,
                term.categories is not None,
                term.text,
                term.mask is not None,
                term.member,
            )
            name = self._name(id(term.description), stored.dtype, axes, term.dtype, *conversion)
            columns = columns_of(term.plain_field, term.dtype, stored.row_shape(*axes))
            self._uses.setdefault(name, []).append(_Use(scanned, term, columns))
            terms.append(Term(name, columns))
        return tuple(terms)

    def _add_derived(self, output: str, scanned: ScannedField, stand_in: StandIn) -> str:
        """Add the one stored array of a field whose default stands in somewhere, and return its
        name.
        """
        derived = Derived(
            f"{self._stamps[0].path}: {output!r}" if self._stamps else repr(output),
            None,
            {},
            {},
            scanned.field.default,
            stand_in.holes,
        )
        if stand_in.real:
            inner = StoredArrays(self._format, {"": stand_in.real}, self._stamps, self._shape)
            derived.view = inner.layout.views[""]
            derived.arrays = inner.layout.arrays
            derived.origins = inner.origins
        if stand_in.places is not None:
            derived.places = stand_in.places
            derived.width = scanned.row[-1]

        is_constant = scanned.field.attribute is not None or self._shape.repeats(scanned)
        like = StoredArray(
            scanned.info.dtype,
            (),
            "fixed",
            "direct",
            constant=is_constant,
            short=self._shape.short(scanned),
        )
        if self._shape.cuts_boxes(scanned):
            like = replace(like, rows="grid", axes=scanned.axes)
        array = derived_array(
            scanned.info,
            scanned.row,
            like,
            on_grid=self._shape.on_grid,
            has_data=not scanned.is_absent,
        )
        name = self._name(output)
        self.layout.arrays[name] = array
        self.origins[name] = Origin(axes=array.axes, derived=derived)
        return name

    def _varying_array(self, scanned: ScannedField, origin: Origin) -> StoredArray:
        # `H5Writer` stores ragged lists of text as JSON, which is parsed row by row.
        element = element_of(origin.dataset.dtype) if origin.dataset else None
        is_json = origin.row_shape and element is None
        access: Access = (
            "direct" if is_json or (self._shape.on_grid and scanned.axes) else "by block"
        )
        if origin.flat:
            dtype = origin.flat.element
        elif element is None:
            dtype = TEXT
        else:
            dtype = values.delivered(element.base)
        shape = scanned.row if scanned.n_columns is None else (-1,)
        return StoredArray(
            dtype,
            shape,
            "varying",
            access,
            constant=origin.repeated,
            short=self._shape.short(scanned),
        )

    def _add_fixed(self, name: str, uses: list[_Use]) -> None:
        """Add a stored array whose rows have one shape, with the columns that any of its uses
        wants.
        """
        scanned, term, _ = uses[0]
        axes = scanned.axes_in(term)
        kept = _union([use.columns for use in uses])
        dataset = _readable(term, (term.member,) if term.member else kept)
        row_shape = dataset.row_shape(*axes)
        if kept is not None and _is_whole_row(kept, dataset.dtype, row_shape):
            kept = None
        has_boxes = self._shape.cuts_boxes(scanned)

        array = StoredArray(
            term.dtype if term.is_converted else dataset.dtype,
            row_shape,
            "fixed",
            "direct",
            kept=kept,
            constant=self._shape.repeats(scanned),
            short=self._shape.short(scanned),
            computed=term.packing is not None,
        )
        unrounded = []
        for use in uses:
            for columns in rounded_columns(
                use.scanned.field, term.dtype, use.columns, use.scanned.info.dtype
            ):
                unrounded.append(array.among_kept(columns))
        origin = Origin(
            dataset,
            axis=axes[0] if axes else None,
            kept=(term.member,) if term.member else kept,
            axes=axes if has_boxes else (),
            repeated=array.constant,
            packing=term.packing,
            categories=term.values_by_code,
            text=term.text,
            mask=term.mask,
            member=term.member,
            unrounded=tuple(unrounded),
        )

        needs_a_look = term.is_converted or bool(unrounded)
        array = replace(array, access=self._choose_access(name, origin, needs_a_look))
        if has_boxes:
            array = replace(array, rows="grid", axes=axes)
        elif row_shape and all(map(_is_only_ragged, uses)):  # Parts of any shape are then alike.
            array = replace(array, shape=(-1,) * len(row_shape), rows="by part")
        self.origins[name] = origin
        self.layout.arrays[name] = array

    def _choose_access(self, name: str, origin: Origin, needs_a_look: bool) -> Access:
        """Return what it takes to get an array's rows, and note the extents of one that is in
        place.

        Args:
            needs_a_look: Whether its values must be converted or checked, and so cannot just be
                copied.
        """
        dataset = origin.dataset
        assert dataset is not None
        if not dataset.nbytes:
            return "direct"
        is_large_constant = origin.repeated and dataset.nbytes > SMALL_CONSTANT
        if dataset.file.is_remote:
            return "direct" if is_large_constant else "by block"

        extents = self._usable_extents(origin)
        if extents is not None and not needs_a_look:
            self.extents[name] = extents.astype(np.int64).tobytes()
            return "in place"
        if origin.repeated:
            return "direct" if is_large_constant else "by block"

        # Only wide rows along the first axis can be worth reading one by one.
        n_rows = 1 if origin.axis is None else dataset.shape[0]
        if origin.axes or origin.axis or dataset.nbytes // n_rows < _WIDE_ROW:
            return "by block"
        if extents is not None:
            return "direct"
        rows_share_chunks = n_rows > 1 and dataset.chunk_length(0) > 1
        if rows_share_chunks or not dataset.has_cheap_chunks:
            return "by block"
        return "by row" if dataset.is_compressed else "direct"

    def _usable_extents(self, origin: Origin) -> Rows | None:
        """Return where an array's rows lie in files, if every sample can be copied from there."""
        assert origin.dataset is not None
        if origin.axis and not origin.axes:
            return None
        extents = reads.extents_of(self._format, origin.dataset, self._files)
        is_read_by_rows = origin.axis == 0 and not origin.axes
        if extents is None or (len(extents) > 1 and not is_read_by_rows):
            return None
        return extents

    def _add_views(self, output: str, scanned: ScannedField, terms: tuple[Term, ...]) -> None:
        field = scanned.field
        array = self.layout.arrays[terms[0].array]
        view = View(
            terms,
            scanned.info.element,
            array.shape if array.rows == "by part" else scanned.row,
            stacked=scanned.stacked,
            reaches=field.reaches,
            pad=field.pad,
            short=array.short,
            window_axes=scanned.window_axes if array.rows == "grid" else None,
            dense=scanned.n_columns is not None and scanned.info.n_columns is None,
        )
        self.layout.views[output] = view
        if field.pad:
            self.layout.views[f"{output}_mask"] = mask_of(view)


def derived_array(
    info: FieldInfo,
    row: tuple[int, ...],
    like: StoredArray,
    *,
    on_grid: bool,
    has_data: bool = True,
) -> StoredArray:
    """Describe the stored array of a `Derived`.

    Args:
        row: The shape that one stored row is delivered in.
        like: Tells whether the array is constant, how short it is, and how many axes it has on a
            grid.
    """
    array = StoredArray(
        info.dtype,
        row,
        "fixed",
        "by block",
        constant=like.constant,
        short=like.short,
        computed=True,
    )
    if info.varies:
        dtype = TEXT if info.dtype.kind in "US" else info.element
        return replace(array, dtype=dtype, rows="varying", access="direct", computed=False)
    if like.rows == "grid":
        return replace(array, rows="grid", axes=tuple(range(len(like.axes))))
    if not has_data:
        return replace(array, access="by part")
    is_large_constant = like.constant and array.nbytes > SMALL_CONSTANT
    if is_large_constant or (on_grid and not like.constant):
        return replace(array, access="direct")
    return array


def add_presence(
    layout: StoredLayout,
    origins: dict[str, Origin],
    output: str,
    field: Field,
    stored_rows: Region,
    on_grid: bool,
    segments: Rows | None = None,
) -> None:
    """Add the field `<output>_present`, from the rows of `field` that are not all stand-in."""
    name = f"{output}_present"
    samples = stored_rows.reached_from(field.reaches, segments)
    array = StoredArray(np.dtype(bool), (), "fixed", "by part")
    view = View((Term(name),), array.dtype, ())
    if samples.is_uniform:
        array = replace(array, constant=True)
        samples = Region.uniform(not samples.is_empty)
    elif on_grid:
        rank = len(field.reaches)
        array = replace(
            array, rows="grid", access="by block", axes=tuple(range(rank)), short=(0,) * rank
        )
        view = replace(view, reaches=(Reach(),) * rank, short=array.short, window_axes=())
    layout.arrays[name] = array
    layout.views[name] = view
    origins[name] = Origin(presence=Presence(stored_rows, samples))


def add_flat_arrays(
    layout: StoredLayout, origins: dict[str, Origin], where: str
) -> dict[str, bytes]:
    """Add the flat array behind each varying one whose rows overlap or are out of order.

    Return `Storage.cuts`. The cache would hold such rows many times over, or decode much more than
    it holds.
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
        layout.arrays[flat_name] = StoredArray(
            view.dtype, view.shape, "flat", "by block", chunk_rows=chunk_rows
        )
        origins[flat_name] = Origin(derived=Derived(where, view, flat.layout.arrays, flat.origins))
        cuts[flat_name] = bytes(flat.bounds)
    return cuts


def varying_origin(format: Format, scanned: ScannedField) -> Origin:
    """Return the origin of a field whose rows vary, or are cut from flat arrays."""
    if scanned.bounds:
        stamps = [stamp for description in scanned.descriptions for stamp in description.stamps]
        inner = StoredArrays(format, scanned.inner, stamps, PartShape())
        numbers = scanned.bounds.numbers
        bounds = memoryview(numbers.tobytes())
        flat = Flat(
            bounds,
            numbers.ndim == 2,
            inner.layout,
            inner.origins,
            scanned.n_columns,
            scanned.sparse_columns,
            stays_sparse=scanned.info.n_columns is not None,
        )
        return Origin(flat=flat)
    term = scanned.terms[0]
    dataset = term.stored
    if isinstance(term.field.columns, str):
        dataset = term.dataset.info_of_members([term.field.columns])
    return Origin(
        dataset, scanned.axis, mask=term.mask, row_shape=scanned.row_shape, shapes=scanned.shapes
    )


def _readable(term: ScannedTerm, kept: tuple[int | str, ...] | None) -> DatasetInfo:
    """Describe the dataset without its members of varying length, which must not be read along."""
    if not term.stored.dtype.hasobject:
        return term.stored
    assert kept is not None
    return term.dataset.info_of_members([str(member) for member in kept])


def _union(picks: list[Columns]) -> tuple[int | str, ...] | None:
    """Return all columns that any of `picks` wants, or None if that takes whole rows."""
    if None in picks:
        return None
    wanted: set[Any] = {column for columns in picks for column in as_tuple(columns)}
    if len(set(map(type, wanted))) != 1:  # Some want members, and others indices.
        return None
    return tuple(sorted(wanted))


def _is_whole_row(
    kept: tuple[int | str, ...], dtype: np.dtype[Any], row_shape: tuple[int, ...]
) -> bool:
    if isinstance(kept[0], int):
        return len(kept) == row_shape[0]
    return len(kept) == len(dtype.names or ())


def _is_only_ragged(use: _Use) -> bool:
    """Return whether a field takes whole rows as they are, to be padded or joined."""
    field = use.scanned.field
    return (
        field.ragged is not None
        and use.columns is None
        and not use.scanned.stacked
        and not field.moves
    )
