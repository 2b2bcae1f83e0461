"""Turns what a `process_function` returns into arrays. A list of arrays is padded for that.

One batch cannot tell whether a list of equal arrays is always so, as decoded images are, or only
by chance, as in a last batch of one row. The first kind must gain no field, or `x, y = batch` would
fail, and the second must not lose `<name>_length`. So the name of such a list gets the mark
`EQUAL_ROWS`, and its `Batch` gives the lengths to whoever asks for them by name.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import WorkerError
from dataprovider.memory.buckets import EQUAL_ROWS
from dataprovider.samples import values
from dataprovider.samples.casts import exactly_as
from dataprovider.samples.varying import pad_into
from dataprovider.sources import items


def as_arrays(fields: Mapping[str, Any]) -> dict[str, Array]:
    """Return an array for each field. A padded one is followed by its lengths."""
    arrays = {}
    for name, value in fields.items():
        try:
            array, shapes = _stacked_or_padded(value)
        except ValueError as error:
            raise WorkerError(
                f"process_function returned {name!r}, which makes no array: {error}."
            ) from None

        length_name = f"{name}_length"
        if shapes is None:
            implies_lengths = _is_list(value) and array.ndim > 1 and length_name not in fields
            arrays[name + EQUAL_ROWS if implies_lengths else name] = array
            continue
        arrays[name] = array
        if length_name in fields:
            _check_given_lengths(name, fields[length_name], shapes)
        elif (shapes[:, 1:] == shapes[0, 1:]).all():
            arrays[length_name] = shapes[:, 0].copy()
        else:
            arrays[length_name] = shapes
    return arrays


def _is_list(value: Any) -> bool:
    """An array of objects counts as a list, since pandas and h5py keep ragged rows in those."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1
    return isinstance(value, list | tuple)


def _stacked_or_padded(value: Any) -> tuple[Array, Rows | None]:
    """Return one array, and if its rows differ in size, their shapes as (rows, axes of a row)."""
    try:
        return values.as_array(value), None
    except ValueError:
        if not _is_list(value):
            raise
        rows = [values.as_array(row) for row in value]
        if not any(row.ndim for row in rows):
            raise

    rows = _with_one_type(rows)
    shapes = np.array([row.shape for row in rows], np.int64)
    dtype = np.result_type(*{row.dtype for row in rows})  # Strings may still differ in width.
    padded = np.empty((len(rows), *shapes.max(axis=0)), dtype)
    pad_into(rows, padded)
    if (shapes == shapes[0]).all():
        return padded, None
    return padded, shapes


def _with_one_type(rows: list[Array]) -> list[Array]:
    """Give all rows their common type and number of axes, or raise `ValueError`.

    Empty rows have no say in the type, since NumPy and torch take `[]` for floats.
    """
    filled = [row for row in rows if row.size] or rows
    info = items.field_info(filled)
    if info is None:
        return rows
    n_axes = len(info.shape)
    empty_shape = (0, *(max(0, length) for length in info.shape[1:]))
    converted = []
    for row in rows:
        if row.shape == (0,) and n_axes:
            row = row.reshape(empty_shape)
        if row.ndim != n_axes:
            raise ValueError("its values differ in their number of axes")
        converted.append(exactly_as(row, info.dtype))
    return converted


def _check_given_lengths(name: str, given: Any, shapes: Rows) -> None:
    """A function may return the lengths or the shapes of a list itself, but nothing else."""
    try:
        lengths = values.as_array(given)
    except ValueError:
        lengths = np.empty(0)
    if np.array_equal(lengths, shapes[:, 0]) or np.array_equal(lengths, shapes):
        return
    raise WorkerError(
        f"A batch would have two fields named '{name}_length'. process_function returned {name!r} "
        f"as a list of arrays that differ in size, and a '{name}_length' that does not have their "
        "lengths. Rename that field, or leave it out."
    )
