"""What one field of one file or group will look like, and whether it can be read at all."""

import posixpath

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, nearest
from dataprovider.formats.info import DatasetInfo, Description
from dataprovider.formats.nodes import Node
from dataprovider.samples import rounding, values
from dataprovider.samples.conventions import names, sparse, written_files
from dataprovider.samples.field import UNSET, Field
from dataprovider.samples.origins.origin import Hole
from dataprovider.samples.part import BYTES, TEXT, FieldInfo
from dataprovider.samples.planning import boundaries
from dataprovider.samples.planning.boundaries import Bounds
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.row_types import (
    columns_of,
    references_error,
    refuse_references,
    rounded_columns,
    row_type,
    stacked_type,
)
from dataprovider.samples.planning.terms import ScannedTerm, has_names, places_of, terms_of
from dataprovider.samples.regions import Region
from dataprovider.samples.stand_ins import LackingError, OpenType
from dataprovider.samples.stored import View


class StandIn(Struct):
    """Where a field's default takes the place of stored values."""

    real: "ScannedField | None"  # what the file has of the field
    rows: Region  # the stored rows that are all stand-in
    places: tuple[int, ...] | None = None  # these two are as in `Derived`
    holes: tuple[Hole, ...] = ()
    lack: str = ""  # without `real`: what the file lacks, for a message


class ScannedField(Struct):
    """A field, and the datasets or the attribute behind it."""

    field: Field
    info: FieldInfo
    terms: list[ScannedTerm] = []
    stacked: bool = False
    row: tuple[int, ...] = ()  # the shape that one stored row is delivered in
    axes: tuple[int, ...] = ()  # the sample axes; none if the whole dataset is one row
    window_axes: tuple[int, ...] = ()  # as in `View`
    name: str = ""  # of the dataset that has its rows
    lengths: tuple[int, ...] = ()  # on each sample axis
    row_shape: tuple[int, ...] | None = None  # of rows that `H5Writer` stored flat
    shapes: DatasetInfo | None = None  # as in `Origin`
    constant: Array | None = None  # an attribute, as it is delivered
    # Of rows that are cut from flat arrays:
    bounds: Bounds | None = None
    inner: "dict[str, ScannedField]" = {}  # as in `Flat`
    n_columns: int | None = None
    sparse_columns: tuple[int, ...] | None = None
    node: Node | None = None  # the group of a sparse matrix
    # with one, the terms and the flat arrays are those of its `real`
    stand_in: StandIn | None = None

    @property
    def is_absent(self) -> bool:
        """Whether the file has nothing of the field."""
        return self.stand_in is not None and self.stand_in.real is None

    @property
    def real(self) -> "ScannedField":
        """The field without its default. An absent one, which has no terms, stays as it is."""
        if self.stand_in and self.stand_in.real:
            return self.stand_in.real
        return self

    def axes_in(self, term: ScannedTerm) -> tuple[int, ...]:
        """Stacked datasets may differ in their number of axes, and so in what a negative axis
        means.
        """
        given = term.field.sample_axis
        if isinstance(given, int):
            return (given % len(term.description.info.shape),)
        return self.axes

    @property
    def axis(self) -> int | None:
        return self.axes[0] if self.axes else None

    @property
    def n_rows(self) -> int:
        """The length of the first sample axis. Without one, the whole dataset is one row."""
        return self.lengths[0] if self.lengths else 1

    @property
    def value_terms(self) -> list[ScannedTerm]:
        """The terms that its values come from, also where those lie in flat arrays."""
        real = self.real
        return real.inner["values"].terms if real.inner else real.terms

    @property
    def packed_terms(self) -> list[ScannedTerm]:
        return [term for term in self.value_terms if term.packing]

    @property
    def open_type(self) -> OpenType | None:
        """Why the field's type may still be made to agree with that of other parts, if it may."""
        if self.is_absent:
            return OpenType("absent", self.field.default, self.field.dtype)
        if self.field.dtype is not None:
            return None
        if self.stand_in and self.stand_in.places is not None:
            return OpenType("partly absent", self.field.default)
        if self.terms and all(term.may_become_floats for term in self.terms):
            return OpenType("may be missing")
        return OpenType("unpacked") if self.packed_terms else None

    @property
    def descriptions(self) -> list[Description]:
        """The description of each dataset that the field reads."""
        real = self.real
        descriptions = [term.description for term in real.terms]
        for inner in real.inner.values():
            descriptions += inner.descriptions
        if real.bounds:
            descriptions += real.bounds.descriptions
        return descriptions


def find_stored_field(
    examiner: Examiner, field: Field, path: str, group: str | None
) -> ScannedField:
    """Describe a field in one file or group, without regard to its default."""
    if field.values:
        return _of_outside_values(examiner, field, path, group)
    nodes = [
        examiner.find(path, posixpath.normpath(posixpath.join(group or "", name)))
        for name in field.datasets
    ]
    if field.attribute is not None:
        constant = _attribute(nodes[0], field)
        return ScannedField(
            field,
            FieldInfo(constant.dtype, constant.shape, field.ragged),
            row=constant.shape,
            constant=constant,
        )
    if shape := sparse.shape_of(nodes[0]):
        return _sparse(examiner, field, nodes[0], shape)
    if field.is_flat:
        return _cut_from_flat(examiner, field, path, group)

    terms = []
    is_stacked = isinstance(field.dataset, tuple)
    for node in nodes:
        terms_of_node, has_many_columns = terms_of(examiner, field, node)
        terms += terms_of_node
        is_stacked |= has_many_columns
    return _of_terms(examiner, field, terms, is_stacked)


def _of_outside_values(
    examiner: Examiner, field: Field, path: str, group: str | None
) -> ScannedField:
    dataset = examiner.outside_dataset(field, path, group)
    if dataset.is_whole and field.moves:
        raise ConfigError(f"{field.values} has one value for {dataset.path}, and so no window.")
    if dataset.is_whole:
        field = field._with(sample_axis=None)
    elif field.sample_axis is None:  # A mapping by segments has become a value for each row.
        field = field._with(sample_axis=0)
    terms, _ = terms_of(examiner, field, dataset)
    return _of_terms(examiner, field, terms, is_stacked=False)


def _of_terms(
    examiner: Examiner, field: Field, terms: list[ScannedTerm], is_stacked: bool
) -> ScannedField:
    first = terms[0]
    path = first.stored.path
    axes = [_sample_axes(term) for term in terms]
    lengths = _lengths_along(first, axes[0])
    for term, term_axes in zip(terms, axes, strict=True):
        other_lengths = _lengths_along(term, term_axes)
        if other_lengths != lengths:
            raise unequal_lengths(
                path, (term.stored.name, other_lengths[0]), (first.stored.name, lengths[0])
            )
    unknown_type = FieldInfo(TEXT, (), field.ragged)
    scanned = ScannedField(
        field,
        unknown_type,
        terms,
        is_stacked,
        axes=axes[0],
        name=first.stored.name,
        lengths=lengths,
    )
    if not all(lengths):
        return scanned  # The type of a dataset without rows does not count.

    rows = [term.row_type(term_axes) for term, term_axes in zip(terms, axes, strict=True)]
    dtype, scanned.row = rows[0]
    if is_stacked:
        first_names = [term.stored.name for term in terms[:8]]
        dtype, scanned.row = stacked_type(f"{path}: {first_names}", rows)
    if first.stored.dtype.hasobject and scanned.axes == (0,):
        _apply_written_shape(examiner, scanned)
    scanned.window_axes = _window_axes(scanned)
    shape = View(
        (), dtype, scanned.row, reaches=field.reaches, window_axes=scanned.window_axes
    ).sample_shape

    varies = FieldInfo(dtype, shape).varies
    if varies and (field.moves or scanned.axes not in ((), (0,)) or is_stacked):
        raise ConfigError(
            f"{first.where} has a variable-length type, "
            "which cannot be stacked, windowed, offset or read along "
            "another axis."
        )
    if field.ragged == "concat" and not shape:
        raise ConfigError(
            f"{first.where} has a single value in each row, so ragged='concat' has no axis to join."
        )
    is_in_place = not scanned.axis and all(_lies_in_a_local_file(term.stored) for term in terms)
    scanned.info = FieldInfo(dtype, shape, field.ragged, blockwise=not (varies or is_in_place))
    return scanned


def _lengths_along(term: ScannedTerm, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(term.stored.shape[axis] for axis in axes)


def _lies_in_a_local_file(dataset: DatasetInfo) -> bool:
    return dataset.offset is not None and not dataset.file.is_remote


def _apply_written_shape(examiner: Examiner, scanned: ScannedField) -> None:
    """Give rows that `H5Writer` stored flat their shape again."""
    dataset = scanned.terms[0].dataset
    scanned.row_shape = written_files.row_shape_of(dataset)
    if not scanned.row_shape:
        return
    scanned.row = scanned.row_shape
    if scanned.row_shape.count(-1) > 1:
        scanned.shapes = examiner.describe(written_files.shapes_of(dataset)).info


def unequal_lengths(
    where: str, one: tuple[str, int], other: tuple[str, int], axis: int = 0
) -> DataError:
    """Return the error for two datasets, which are each given by their name and length."""
    along = f" on sample axis {axis}, so their grids do not agree" if axis else ""
    return DataError(
        f"{where}: {one[0]!r} has {one[1]:,} rows but {other[0]!r} has {other[1]:,}{along}. "
        "The fields of a source "
        "need the same number of rows, unless windows and offsets reach every one. "
        "For rows along another axis, use "
        "Field(sample_axis=...), and for what is the same in all rows, sample_axis=None."
    )


def _window_axes(scanned: ScannedField) -> tuple[int, ...]:
    """With one sample axis a window comes first.

    With several, each stays in its place among the other axes.
    """
    field = scanned.field
    term = scanned.terms[0]
    windowed = [
        axis for axis, reach in zip(scanned.axes, field.reaches, strict=False) if reach.window
    ]
    if not field.on_grid:
        return (0,) * len(windowed)
    row_axes = [axis for axis in range(len(term.stored.shape)) if axis not in scanned.axes]
    if isinstance(term.field.columns, int):
        row_axes = row_axes[1:]  # A single column drops its axis.
    delivered_axes = sorted([*windowed, *row_axes])
    return tuple(map(delivered_axes.index, windowed))


def _cut_from_flat(examiner: Examiner, field: Field, path: str, group: str | None) -> ScannedField:
    inner = find_stored_field(
        examiner, field._with(row_splits=None, row_lengths=None, ragged=None), path, group
    )
    (n_values,) = inner.lengths
    if inner.bounds or (inner.info.varies and n_values):
        raise ConfigError(
            f"{path}: {inner.name!r} has entries that vary in length themselves, "
            "and cannot be cut into rows."
        )
    bounds = boundaries.bounds_of(examiner, field, path, group, n_values)
    inner = _typed_even_if_empty(inner)
    info = FieldInfo(inner.info.dtype, (-1, *inner.row), field.ragged)
    n_rows = len(bounds.lengths)
    return ScannedField(
        field,
        info,
        row=info.shape,
        axes=(0,),
        name=bounds.name,
        lengths=(n_rows,),
        bounds=bounds,
        inner={"values": inner},
    )


def _typed_even_if_empty(flat: ScannedField) -> ScannedField:
    """The type of a dataset without rows does not count, but rows that are all empty still have
    one.
    """
    if flat.n_rows:
        return flat
    rows = [term.row_type((0,)) for term in flat.terms]
    dtype, shape = stacked_type(flat.terms[0].where, rows) if flat.stacked else rows[0]
    return replace(flat, info=FieldInfo(dtype, shape), row=shape)


def _sparse(examiner: Examiner, field: Field, node: Node, shape: tuple[int, int]) -> ScannedField:
    path = node.path
    name = node.name
    where = node.where
    n_rows, n_columns = shape
    plain = Field(field.dataset, columns=field.columns, dtype=field.dtype)
    plain = plain._with(file=field.file, unpack=field.unpack, default=field.default)
    if field.ragged == "concat":
        plain = plain._with(ragged="concat")
    if not isinstance(field.dataset, str) or field not in (plain, plain._with(sample_axis=0)):
        raise ConfigError(
            f"{where} is a sparse matrix, whose rows are its samples. "
            "It takes only columns and dtype, and ragged='concat' to stay sparse."
        )
    flat_fields = {
        "values": Field("data", unpack=field.unpack),
        "indices": Field("indices", unpack=False),
    }
    inner = {}
    for role, flat_field in flat_fields.items():
        inner[role] = _typed_even_if_empty(find_stored_field(examiner, flat_field, path, name))
    n_values = min(flat.n_rows for flat in inner.values())
    bounds = boundaries.bounds_of(
        examiner, Field("data", row_splits="indptr"), path, name, n_values
    )
    if len(bounds.lengths) != n_rows or inner["indices"].info.dtype.kind not in "iu":
        raise DataError(
            f"{where} says that it has {n_rows:,} rows, "
            "but its indptr or its indices do not fit that."
        )
    if has_names(field):
        _, column_names = names.columns_of(node) or ("", [])
        field = field._with(columns=places_of(where, field, column_names))
    dtype, row = row_type(where, field, inner["values"].info.dtype, (n_columns,))
    columns = columns_of(field, dtype, (n_columns,))
    info = FieldInfo(dtype, row)
    if field.ragged:
        info = _staying_sparse(where, field, info)
    return ScannedField(
        field,
        info,
        row=info.shape,
        axes=(0,),
        name=name,
        lengths=(n_rows,),
        bounds=bounds,
        inner=inner,
        n_columns=n_columns,
        sparse_columns=None if columns is None else tuple(np.atleast_1d(columns).tolist()),
        node=node,
    )


def _staying_sparse(where: str, field: Field, dense: FieldInfo) -> FieldInfo:
    if not dense.shape:
        raise ConfigError(
            f"{where}: a single column has one value in each row, so ragged='concat' has no axis "
            "to join. Give the column in a list."
        )
    if field.default is not None and field.default.shape:
        raise ConfigError(f"{where} stays sparse, so its default is an empty row. Give default=0.")
    return FieldInfo(dense.dtype, (-1,), "concat", n_columns=dense.shape[0])


def _sample_axes(term: ScannedTerm) -> tuple[int, ...]:
    """Return the axes of a term's dataset that rows run along, with none negative."""
    given = term.field.sample_axis
    stored = term.stored
    if given == UNSET and len(term.description.info.shape) > 1 and term.dataset.has_reversed_axes:
        raise ConfigError(
            f"{term.where} is in a MATLAB file, which stores axes reversed: "
            f"its shape here is {stored.shape}. Say "
            "which axis the rows run along with Field(sample_axis=...); -1 is MATLAB's first."
        )
    if given is None:
        if not term.description.has_shape:
            raise DataError(f"{term.where} is empty: it has no shape.")
        return ()
    rank = len(term.description.info.shape)
    if given == UNSET:
        given = 0
    axes = given if isinstance(given, tuple) else (given,)
    for axis in axes:
        if not -rank <= axis < rank:
            raise ConfigError(
                f"{term.where} has the shape {stored.shape}, "
                f"and so no axis {axis} for rows to run along. "
                "Field(sample_axis=None) makes the whole dataset one row, "
                "or repeats it beside fields that have rows."
            )
    if len({axis % rank for axis in axes}) < len(axes):
        raise ConfigError(f"{term.where}: sample_axis={given} names an axis twice.")
    return tuple(axis % rank for axis in axes)


def _attribute(node: Node, field: Field) -> Array:
    name = str(field.attribute)
    if name not in node.attrs:
        raise LackingError(f"{node.where} has no attribute {name!r}. {nearest(name, node.attrs)}")
    where = f"{node.where}, attribute {name!r},"
    stored_value = node.attrs[name]
    if isinstance(stored_value, Node):
        raise references_error(where, "object references")
    value = np.asarray(stored_value)
    refuse_references(where, value.dtype)
    if value.dtype == object and all(
        isinstance(entry, str | bytes) for entry in value.ravel().tolist()
    ):
        value = values.text(value)
    if value.dtype.kind == "U" and field.dtype is not None and field.dtype == BYTES:
        value = values.encoded(value)
    dtype, shape = row_type(where, field, value.dtype, value.shape)
    if FieldInfo(dtype, shape).varies:
        raise DataError(f"{where} has a variable-length type, which makes no array.")
    columns = columns_of(field, value.dtype, value.shape)
    for member in rounded_columns(field, value.dtype, columns, dtype):
        rounding.refuse_rounding(where, value[str(member)])
    out = np.empty((1, *shape), dtype)
    with np.errstate(invalid="ignore"):
        values.select(value[None], columns, out)
    return out.reshape(shape)
