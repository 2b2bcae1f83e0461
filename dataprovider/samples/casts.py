"""Casts that change no value. Rows from a user's code must fit their promised type."""

from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples.values import as_array

_NUMBERS = "biufc"


def exactly_as(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values` in the type `dtype`, or raise `ValueError` if that would change one of them.

    A type of strings that has no width takes strings of any width.
    """
    is_any_width = dtype.kind in "US" and dtype.itemsize == 0
    if values.dtype == dtype or (is_any_width and values.dtype.kind == dtype.kind):
        return values
    if values.size == 0:
        return np.zeros(values.shape, dtype)
    if dtype.names is not None and values.dtype.names == dtype.names:
        records = np.zeros(values.shape, dtype)
        for name in dtype.names:
            if values.dtype[name].shape != dtype[name].shape:
                raise _misfit(values, dtype)
            records[name] = exactly_as(values[name], dtype[name].base)
        return records
    if _family(values.dtype) != _family(dtype) or _family(dtype) == "V":
        raise _misfit(values, dtype)
    with np.errstate(all="ignore"):
        cast = _cast(values, dtype)
        # Both are needed: the first may round large integers, and the second may wrap them back.
        is_equal = (cast == values) & (_cast(cast, values.dtype) == values)
        is_missing = (cast != cast) & (values != values)  # NaN and NaT
    if not (is_equal | is_missing).all():
        raise _misfit(values, dtype)
    return cast


def as_declared(rows: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Return an array or list of rows as `dtype`, or raise `ValueError` if a value would change.

    Args:
        shape: That of one row, with -1 for an axis that varies. Only such a shape is checked.
    """
    if -1 in shape:
        return [_row_as_declared(row, dtype, shape) for row in rows]
    if dtype.kind in "US" and dtype.itemsize == 0 and not shape:
        kind = str if dtype.kind == "U" else bytes
        if not all(isinstance(row, kind) for row in rows):
            raise ValueError(
                f"it has the type {kind.__name__}, and not all of these values are such"
            )
        return rows
    return _array_as_declared(rows, dtype)


def _row_as_declared(row: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Check one ragged row, with its shape. Padding would broadcast a row that is too narrow."""
    array = _array_as_declared(row, dtype)
    if array.shape == (0,) and shape[0] == -1:  # an empty list
        return array.reshape([max(0, length) for length in shape])
    lengths = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(declared not in (-1, given) for declared, given in lengths):
        raise ValueError(f"it has the shape {shape}, and a row has {array.shape}")
    return array


def _array_as_declared(values: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.names is not None and not isinstance(values, np.ndarray):
        # The rows are tuples, with an entry for each member.
        records = np.array(values, [(name, object, dtype[name].shape) for name in dtype.names])
        array = np.zeros(records.shape, dtype)
        for name in dtype.names:
            array[name] = _array_as_declared(records[name].tolist(), dtype[name].base)
        return array
    if dtype.kind == "S":  # `as_array` would take bytes for rows of uint8
        return exactly_as(np.asarray(values), dtype)
    return exactly_as(as_array(values), dtype)


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast without NumPy's warning about imaginary parts that are dropped."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        values = values.real
    return values.astype(dtype)


def _family(dtype: np.dtype[Any]) -> str:
    """Types of one family can be cast to each other."""
    if dtype.kind in _NUMBERS or dtype.type.__module__ == "ml_dtypes":
        return _NUMBERS
    return dtype.kind


def _misfit(values: Array, dtype: np.dtype[Any]) -> ValueError:
    kind = "text" if dtype == np.dtype(str) else dtype
    return ValueError(f"it has the type {kind}, which cannot hold these {values.dtype} values")
