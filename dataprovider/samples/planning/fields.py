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
from dataprovider.samples.planning import flat_rows
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.flat_rows import Bounds
from dataprovider.samples.planning.row_types import (
    columns_of,
    references_error,
    refuse_references,
    rounded_columns,
    row_type,
    stacked_type,
)
from dataprovider.samples.planning.terms import FoundTerm, has_names, places_of, terms_of
from dataprovider.samples.regions import Region
from dataprovider.samples.stand_ins import LackingError, OpenType
from dataprovider.samples.stored import View


class StandIn(Struct):
    """Where a field's default takes the place of stored values."""

    real: "FoundField | None"  # what the file has of the field
    rows: Region  # the stored rows that are all stand-in
    places: tuple[int, ...] | None = None  # these two are as in `Derived`
    holes: tuple[Hole, ...] = ()
    lack: str = ""  # without `real`: what the file lacks, for a message


class FoundField(Struct):
    """A field, and the datasets or the attribute behind it."""

    field: Field
    info: FieldInfo
    terms: list[FoundTerm] = []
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
    inner: "dict[str, FoundField]" = {}  # as in `Flat`
    n_columns: int | None = None
    sparse_columns: tuple[int, ...] | None = None
    node: Node | None = None  # the group of a sparse matrix
    stand_in: StandIn | None = None  # with one, the terms and the flat arrays are those of its `real`

    @property
    def is_absent(self) -> bool:
        """Whether the file has nothing of the field."""
        return self.stand_in is not None and self.stand_in.real is None

    @property
    def real(self) -> "FoundField":
        """The field without its default. An absent one, which has no terms, stays as it is."""
        return self.stand_in.real if self.stand_in and self.stand_in.real else self

    def axes_in(self, term: FoundTerm) -> tuple[int, ...]:
        """Stacked datasets may differ in their number of axes, and so in what a negative axis means."""
        given = term.field.sample_axis
        return (given % len(term.examined.info.shape),) if isinstance(given, int) else self.axes

    @property
    def axis(self) -> int | None:
        return self.axes[0] if self.axes else None

    @property
    def value_terms(self) -> list[FoundTerm]:
        """The terms that its values come from, also where those lie in flat arrays."""
        real = self.real
        return real.inner["values"].terms if real.inner else real.terms

    @property
    def packed_terms(self) -> list[FoundTerm]:
        return [term for term in self.value_terms if term.packing]

    @property
    def open_type(self) -> OpenType | None:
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
    def examined(self) -> list[Description]:
        """Of all datasets that it reads."""
        if self.real is not self:
            return self.real.examined
        inner = [each for found in self.inner.values() for each in found.examined]
        return [*(term.examined for term in self.terms), *inner, *(self.bounds.examined if self.bounds else ())]


def find_stored_field(examiner: Examiner, field: Field, path: str, group: str | None) -> FoundField:
    """Describe a field in one file or group, without regard to its default."""
    nodes = [examiner.find(path, posixpath.normpath(posixpath.join(group or "", name))) for name in field.datasets]
    if field.attribute is not None:
        constant = _attribute(nodes[0], field)
        return FoundField(
            field, FieldInfo(constant.dtype, constant.shape, field.ragged), row=constant.shape, constant=constant
        )
    if shape := sparse.shape_of(nodes[0]):
        return _sparse(examiner, field, nodes[0], shape)
    if field.is_flat:
        return _cut_from_flat(examiner, field, path, group)
    found = [terms_of(examiner, field, node) for node in nodes]
    stacked = not isinstance(field.dataset, str) or found[0][1]
    return _of_terms(examiner, field, [term for terms, _ in found for term in terms], stacked, path)


def _of_terms(examiner: Examiner, field: Field, terms: list[FoundTerm], stacked: bool, path: str) -> FoundField:
    first, axes = terms[0], [_sample_axes(term) for term in terms]
    lengths = [tuple(term.stored.shape[axis] for axis in own) for term, own in zip(terms, axes, strict=True)]
    for term, own in zip(terms, lengths, strict=True):
        if own != lengths[0]:
            raise unequal_lengths(path, (term.stored.name, own[0]), (first.stored.name, lengths[0][0]))
    found = FoundField(
        field,
        FieldInfo(TEXT, (), field.ragged),
        terms,
        stacked,
        axes=axes[0],
        name=first.stored.name,
        lengths=lengths[0],
    )
    if not all(found.lengths):
        return found

    rows = [
        row_type(term.where, term.plain_field, term.dtype, term.stored.row_shape(*own))
        for term, own in zip(terms, axes, strict=True)
    ]
    dtype, found.row = stacked_type(f"{path}: {[term.stored.name for term in terms][:8]}", rows) if stacked else rows[0]
    if first.stored.dtype.hasobject and found.axes == (0,):
        found.row_shape = written_files.row_shape_of(first.dataset)
    if found.row_shape and found.row_shape.count(-1) > 1:
        found.shapes = examiner.describe(written_files.shapes_of(first.dataset)).info
    found.row, found.window_axes = found.row_shape or found.row, _window_axes(found)
    shape = View((), dtype, found.row, reaches=field.reaches, window_axes=found.window_axes).sample_shape
    varies = FieldInfo(dtype, shape).varies
    if varies and (field.moves or found.axes not in ((), (0,)) or stacked):
        raise ConfigError(
            f"{first.where} has a variable-length type, which cannot be stacked, windowed, offset or read along "
            "another axis."
        )
    if field.ragged == "concat" and not shape:
        raise ConfigError(f"{first.where} has a single value in each row, so ragged='concat' has no axis to join.")
    blockwise = not varies and any(
        term.stored.offset is None or found.axis or term.stored.file.is_remote for term in terms
    )
    found.info = FieldInfo(dtype, shape, field.ragged, blockwise)
    return found


def unequal_lengths(where: str, one: tuple[str, int], other: tuple[str, int], axis: int = 0) -> DataError:
    along = f" on sample axis {axis}, so their grids do not agree" if axis else ""
    return DataError(
        f"{where}: {one[0]!r} has {one[1]:,} rows but {other[0]!r} has {other[1]:,}{along}. The fields of a source "
        "need the same number of rows, unless windows and offsets reach every one. For rows along another axis, use "
        "Field(sample_axis=...), and for what is the same in all rows, sample_axis=None."
    )


def _window_axes(found: FoundField) -> tuple[int, ...]:
    """With one sample axis a window comes first. With several, each stays in its place among the other axes."""
    field, term = found.field, found.terms[0]
    windowed = [axis for axis, reach in zip(found.axes, field.reaches, strict=False) if reach.window]
    if not field.on_grid:
        return (0,) * len(windowed)
    of_a_row = [axis for axis in range(len(term.stored.shape)) if axis not in found.axes]
    delivered = sorted([*windowed, *of_a_row[isinstance(term.field.columns, int) :]])
    return tuple(map(delivered.index, windowed))


def _cut_from_flat(examiner: Examiner, field: Field, path: str, group: str | None) -> FoundField:
    inner = find_stored_field(examiner, field._with(row_splits=None, row_lengths=None, ragged=None), path, group)
    (n_values,) = inner.lengths
    if inner.bounds or (inner.info.varies and n_values):
        raise ConfigError(
            f"{path}: {inner.name!r} has entries that vary in length themselves, and cannot be cut into rows."
        )
    bounds = flat_rows.bounds_of(examiner, field, path, group, n_values)
    inner = inner if n_values else _typed_although_empty(inner)
    info = FieldInfo(inner.info.dtype, (-1, *inner.row), field.ragged)
    n_rows = len(bounds.lengths)
    return FoundField(
        field,
        info,
        row=info.shape,
        axes=(0,),
        name=bounds.name,
        lengths=(n_rows,),
        bounds=bounds,
        inner={"values": inner},
    )


def _typed_although_empty(found: FoundField) -> FoundField:
    """The type of a dataset without rows does not count, but rows that are all empty still have one."""
    rows = [row_type(term.where, term.plain_field, term.dtype, term.stored.row_shape(0)) for term in found.terms]
    dtype, shape = stacked_type(found.terms[0].where, rows) if found.stacked else rows[0]
    return replace(found, info=FieldInfo(dtype, shape), row=shape)


def _sparse(examiner: Examiner, field: Field, node: Node, shape: tuple[int, int]) -> FoundField:
    path = node.path
    name = node.name
    where = node.where
    n_rows, n_columns = shape
    plain = Field(field.dataset, columns=field.columns, dtype=field.dtype)
    plain = plain._with(file=field.file, unpack=field.unpack, default=field.default)
    if not isinstance(field.dataset, str) or field not in (plain, plain._with(sample_axis=0)):
        raise ConfigError(f"{where} is a sparse matrix, whose rows are its samples. It takes only columns and dtype.")
    inner = {
        "values": find_stored_field(examiner, Field("data", unpack=field.unpack), path, name),
        "indices": find_stored_field(examiner, Field("indices", unpack=False), path, name),
    }
    inner = {own: found if found.lengths[0] else _typed_although_empty(found) for own, found in inner.items()}
    n_values = min(found.lengths[0] for found in inner.values())
    bounds = flat_rows.bounds_of(examiner, Field("data", row_splits="indptr"), path, name, n_values)
    if len(bounds.lengths) != n_rows or inner["indices"].info.dtype.kind not in "iu":
        raise DataError(f"{where} says that it has {n_rows:,} rows, but its indptr or its indices do not fit that.")
    if has_names(field):
        field = field._with(columns=places_of(where, field, (names.columns_of(node) or ("", []))[1]))
    dtype, row = row_type(where, field, inner["values"].info.dtype, (n_columns,))
    columns = columns_of(field, dtype, (n_columns,))
    return FoundField(
        field,
        FieldInfo(dtype, row),
        row=row,
        axes=(0,),
        name=name,
        lengths=(n_rows,),
        bounds=bounds,
        inner=inner,
        n_columns=n_columns,
        sparse_columns=None if columns is None else tuple(np.atleast_1d(columns).tolist()),
        node=node,
    )


def _sample_axes(term: FoundTerm) -> tuple[int, ...]:
    given, stored = term.field.sample_axis, term.stored
    if given == UNSET and len(term.examined.info.shape) > 1 and term.dataset.has_reversed_axes:
        raise ConfigError(
            f"{term.where} is in a MATLAB file, which stores axes reversed: its shape here is {stored.shape}. Say "
            "which axis the rows run along with Field(sample_axis=...); -1 is MATLAB's first."
        )
    if given is None:
        if not term.examined.has_shape:
            raise DataError(f"{term.where} is empty: it has no shape.")
        return ()
    rank = len(term.examined.info.shape)
    axes = given if isinstance(given, tuple) else (0 if given == UNSET else given,)
    for axis in axes:
        if not -rank <= axis < rank:
            raise ConfigError(
                f"{term.where} has the shape {stored.shape}, and so no axis {axis} for rows to run along. "
                "Field(sample_axis=None) makes the whole dataset one row, or repeats it beside fields that have rows."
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
    if value.dtype == object and all(isinstance(each, str | bytes) for each in value.ravel().tolist()):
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
