"""Sort the fields of batches into the columns of a file. docs/formats.md describes the result.

Ragged rows may come in three forms, as a provider delivers them: as a list of arrays, *padded*
with a field `<name>_length`, or *joined* end to end with such a field.
"""

from collections.abc import Mapping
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
        self.n_rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file:
            if error_type is None:
                for column in self._columns.values():
                    column.finish()

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def append(self, batch: Mapping[str, Any]) -> None:
        """Add a batch. The first one that has rows decides the columns."""
        fields = {name: _as_rows(name, value) for name, value in batch.items()}
        for name, rows in fields.items():
            lengths: Any = fields.get(f"{name}_length")
            if self._is_joined(name, rows, lengths):
                self._joined_fields.add(name)
                cuts = np.cumsum(lengths)[:-1]
                fields[name] = np.split(rows, cuts)
                indices = fields.get(f"{name}_indices")  # of a sparse matrix
                if isinstance(indices, np.ndarray) and indices.shape == np.shape(rows):
                    if f"{name}_indices_length" not in fields:
                        fields[f"{name}_indices"] = np.split(indices, cuts)

        counts = {name: len(rows) for name, rows in fields.items()}
        if len(set(counts.values())) != 1:
            raise ValueError(f"the fields need equally many rows, and have {counts}")
        n_rows = max(counts.values())
        if not n_rows:
            return

        if not self._columns:
            _refuse_nested_names(list(fields))
            self._columns = {name: self._new_column(name, fields) for name in fields}
        if fields.keys() != self._columns.keys():
            raise ValueError(
                f"the fields are {list(fields)}, but at first they were {list(self._columns)}"
            )
        for name, column in self._columns.items():
            column.append(fields[name], fields.get(f"{name}_length"))
        self.n_rows += n_rows

    def _is_joined(self, name: str, field: Any, lengths: Any) -> bool:
        """Return whether a field holds rows of these lengths end to end."""
        if not isinstance(field, np.ndarray) or not _are_integers(lengths) or lengths.ndim != 1:
            return False
        if lengths.sum() != len(field) or (lengths < 0).any():
            return False
        if len(field) != len(lengths) or name in self._joined_fields:
            return True
        # There is one value for each row, as in a plain field. But lengths such as 0 and 2 add up
        # to that too. The first batch decides.
        return not self._columns and bool((lengths != 1).any()) and not _is_padded(field, lengths)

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
