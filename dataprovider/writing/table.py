"""Sort the fields of batches into the columns of a file. docs/formats.md describes the result.

Ragged rows may come in three forms, as a provider delivers them: as a list of arrays, *padded*
with a field `<name>_length`, or *joined* end to end with such a field.
"""

from collections.abc import Collection, Mapping
from typing import Any, Self

import h5py
import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples import values
from dataprovider.samples.conventions.written_files import FORMAT, FORMAT_ATTRIBUTE
from dataprovider.writing.columns import FixedColumn, VaryingColumn, unpadded


class Table:
    """An HDF5 file that grows by batches. Problems with a batch are raised as `ValueError`."""

    def __init__(self, target: Any, compression: str | None) -> None:
        self._file = h5py.File(target, "w")
        self._file.attrs[FORMAT_ATTRIBUTE] = FORMAT
        self._compression = compression
        self._columns: dict[str, FixedColumn | VaryingColumn] = {}
        self._joined_fields: set[str] = set()
        # These have had only lengths of 1, and so may be plain fields or joined ones.
        self._undecided_fields: set[str] = set()
        self.n_rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file:
            if error_type is None:
                for column in self._columns.values():
                    column.finish()

    def append(self, batch: Mapping[str, Any], implied_lengths: Collection[str] = ()) -> None:
        """Add a batch. The first one that has rows decides the names and the types.

        Args:
            batch: The fields, by their names.
            implied_lengths: The fields `<name>_length` that the batch lacks only because those
                rows happen to be equally long.
        """
        fields = {name: _as_rows(name, value) for name, value in batch.items()}
        for name in fields:
            self._split_if_joined(name, fields)

        counts = {name: len(rows) for name, rows in fields.items()}
        if len(set(counts.values())) != 1:
            raise ValueError(f"the fields need equally many rows, and have {counts}")
        n_rows = max(counts.values())
        if not n_rows:
            return

        if not self._columns:
            _refuse_nested_names(list(fields))
            self._columns = {name: self._new_column(name, fields) for name in fields}
        for name in list(fields):
            if f"{name}_length" in implied_lengths:
                self._add_implied_lengths(name, fields)
            self._fit_lengths(name, fields)
        if fields.keys() != self._columns.keys():
            raise ValueError(
                f"the fields are {list(fields)}, but at first they were {list(self._columns)}"
            )
        for name, column in self._columns.items():
            column.append(fields[name], fields.get(f"{name}_length"))
        self.n_rows += n_rows

    def _split_if_joined(self, name: str, fields: dict[str, Any]) -> None:
        """Turn a joined field into a list of rows, and likewise the indices of a sparse matrix."""
        field = fields[name]
        lengths: Any = fields.get(f"{name}_length")
        is_undecided = not self._columns or name in self._undecided_fields
        if not self._is_joined(name, field, lengths, is_undecided):
            if is_undecided and _are_integers(lengths) and (lengths == 1).all():
                self._undecided_fields.add(name)
            else:
                self._undecided_fields.discard(name)
            return

        joined = [name]
        indices = fields.get(f"{name}_indices")
        if isinstance(indices, np.ndarray) and indices.shape == field.shape:
            if f"{name}_indices_length" not in fields:
                joined.append(f"{name}_indices")
        for joined_name in joined:
            column = self._columns.get(joined_name)
            if name in self._undecided_fields and column and -1 not in column.row_shape:
                dtype = fields[joined_name].dtype
                self._make_ragged(joined_name, dtype, (1, *column.row_shape), is_padded=False)
            fields[joined_name] = np.split(fields[joined_name], np.cumsum(lengths)[:-1])
        self._undecided_fields.discard(name)
        self._joined_fields.add(name)

    def _add_implied_lengths(self, name: str, fields: dict[str, Any]) -> None:
        """Give a field of equal rows its lengths, unless all rows so far are like these."""
        rows = fields[name]
        column = self._columns.get(name)
        if column and rows.shape[1:] != column.row_shape:
            fields[f"{name}_length"] = np.full(len(rows), rows.shape[1], np.int64)

    def _fit_lengths(self, name: str, fields: dict[str, Any]) -> None:
        """Make a padded field and its column agree on which axes vary.

        The first batch may have had equal rows by chance, or rows that differ on one axis only.
        """
        length_name = f"{name}_length"
        rows = fields[name]
        lengths: Any = fields.get(length_name)
        column = self._columns.get(name)
        if not column or isinstance(rows, list) or not _are_integers(lengths):
            return
        if rows.ndim - 1 != len(column.row_shape):
            return
        if length_name not in self._columns:
            if -1 in column.row_shape or not _is_padded(rows, lengths):
                return
            self._start_column(length_name, np.full(self.n_rows, column.row_shape[0], np.int64))
            column = self._make_ragged(name, rows.dtype, column.row_shape, is_padded=True)
        if not (isinstance(column, VaryingColumn) and column.is_padded) or rows.ndim < 3:
            return

        later_axes = column.row_shape[1:]
        if -1 not in later_axes:
            if lengths.ndim == 1 and rows.shape[2:] == later_axes:
                return
            self._store_whole_shapes(length_name, later_axes)
            column.let_all_axes_vary()
        if lengths.ndim == 1:
            fields[length_name] = _as_shapes(lengths, rows.shape[2:])

    def _make_ragged(
        self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], *, is_padded: bool
    ) -> VaryingColumn:
        """Write the equal rows of a field again, as ragged rows that each have this shape."""
        pieces = self._columns[name].remove()
        column = VaryingColumn(self._file, name, dtype, (-1, *shape[1:]), is_padded=is_padded)
        for rows in filter(len, pieces):
            column.append(list(rows.reshape(len(rows), *shape)), None)
        self._columns[name] = column
        return column

    def _store_whole_shapes(self, length_name: str, later_axes: tuple[int, ...]) -> None:
        old = self._columns[length_name]
        self._start_column(length_name, _as_shapes(np.concatenate(list(old.remove())), later_axes))

    def _start_column(self, name: str, rows: Array) -> None:
        self._columns[name] = FixedColumn(self._file, name, rows, self._compression)
        self._columns[name].append(rows, None)

    def _is_joined(self, name: str, field: Any, lengths: Any, is_undecided: bool) -> bool:
        """Return whether a field holds rows of these lengths end to end."""
        if not isinstance(field, np.ndarray) or not _are_integers(lengths) or lengths.ndim != 1:
            return False
        if lengths.sum() != len(field) or (lengths < 0).any():
            return False
        if len(field) != len(lengths) or name in self._joined_fields:
            return True
        # There is one value for each row, as in a plain field. But lengths such as 0 and 2 add up
        # to that too. The first batch with a length other than 1 decides.
        return is_undecided and bool((lengths != 1).any()) and not _is_padded(field, lengths)

    def _new_column(self, name: str, fields: Mapping[str, Any]) -> FixedColumn | VaryingColumn:
        rows = fields[name]
        lengths: Any = fields.get(f"{name}_length")
        if isinstance(rows, list):
            largest = max(rows, key=np.size)  # An empty row may have any type and shape.
            return VaryingColumn(self._file, name, largest.dtype, (-1, *largest.shape[1:]))
        if _is_padded(rows, lengths):
            n_varying_axes = 1 if lengths.ndim == 1 else rows.ndim - 1
            shape = (-1,) * n_varying_axes + rows.shape[1 + n_varying_axes :]
            return VaryingColumn(self._file, name, rows.dtype, shape, is_padded=True)
        if rows.dtype.kind == "U":
            return VaryingColumn(self._file, name, rows.dtype, rows.shape[1:])
        return FixedColumn(self._file, name, rows, self._compression)


def _refuse_nested_names(names: list[str]) -> None:
    for name in names:
        if any(other.startswith(f"{name}/") for other in names):
            raise ValueError(f"{name!r} names both a field and a group of fields")


def _as_rows(name: str, value: Any) -> Array | list[Array]:
    """Return a field as one array, or as a list of rows if it is ragged."""
    try:
        if _is_ragged(value):
            return [_as_array(row) for row in value]
        array = _as_array(value)
    except ValueError as error:
        raise ValueError(f"{name!r} makes no array: {error}") from None
    if not array.ndim:
        raise ValueError(f"{name!r} is a single value, and has no rows")
    return array


def _is_ragged(value: Any) -> bool:
    """A list of arrays counts as ragged even if they are alike, since later ones may differ."""
    holds_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    if not (isinstance(value, list) or holds_objects) or not len(value):
        return False
    return all(type(row) is bytes or np.ndim(row) for row in value)


def _as_array(value: Any) -> Array:
    array = values.as_array(value)
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    # HDF5 would store JAX's bfloat16 and its like as bytes without a meaning. A wider type holds
    # them exactly.
    if "int" in array.dtype.name:
        return array.astype(np.int8)
    if "complex" in array.dtype.name:
        return array.astype(np.complex64)
    return array.astype(np.float32)


def _as_shapes(lengths: Array, later_axes: tuple[int, ...]) -> Array:
    """Return the shapes, as (rows, axes), of rows that differ only in their lengths."""
    shapes = np.tile(np.array([0, *later_axes], lengths.dtype), (len(lengths), 1))
    shapes[:, 0] = lengths.ravel()
    return shapes


def _are_integers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _is_padded(rows: Array, lengths: Any) -> bool:
    """Return whether `rows` is what padding to the longest makes of rows with these lengths."""
    if not _are_integers(lengths) or rows.ndim < 2:
        return False
    if lengths.shape[1:] not in ((), (rows.ndim - 1,)):  # They are lengths, or whole shapes.
        return False
    longest = tuple(np.atleast_1d(lengths.max(axis=0)).tolist())
    return longest == rows.shape[1 : 1 + len(longest)] and unpadded(rows, lengths) is not None
