"""Datasets that only stand in for an empty array. Their stored values are not data."""

from typing import Any, NamedTuple

import numpy as np

from dataprovider.formats.nodes import Dataset
from dataprovider.samples.conventions import names, pickles

_MATLAB_TYPES = {
    "single": "float32",
    "logical": "uint8",
    "char": "uint16",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_MAX_AXES = 32  # HDF5's own limit


class EmptyArray(NamedTuple):
    """The type and shape that the array would have in the file, if it had any values."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def empty_array_of(dataset: Dataset) -> EmptyArray | None:
    """Return the empty array that a dataset stands in for, or None for an ordinary dataset."""
    if "MATLAB_empty" in dataset.attrs:
        return _of_matlab(dataset)
    if "value_type" in dataset.attrs:
        return _of_pandas(dataset)
    return None


def _of_matlab(dataset: Dataset) -> EmptyArray | None:
    """MATLAB stores the lengths of the axes in the place of the values."""
    if not np.any(dataset.attrs["MATLAB_empty"]) or not dataset.size or dataset.size > _MAX_AXES:
        return None
    lengths = [int(length) for length in np.ravel(dataset.read())]
    if all(lengths):  # Some writers do not record which axis is the empty one.
        lengths = [0] * len(lengths)
    type_name = _MATLAB_TYPES.get(names.attribute(dataset, "MATLAB_class"), "float64")
    return EmptyArray(np.dtype(type_name), tuple(reversed(lengths)))


def _of_pandas(dataset: Dataset) -> EmptyArray | None:
    """pandas stores one uninitialised value, and the true shape in an attribute."""
    if dataset.size == 0 and "transposed" in dataset.attrs:
        # Empty times are stored as they are, but not transposed like other blocks.
        return EmptyArray(dataset.dtype, tuple(reversed(dataset.shape)))
    if dataset.size != 1 or "shape" not in dataset.attrs:
        return None
    try:
        shape = pickles.attribute(dataset, "shape")
    except (TypeError, ValueError):
        return None
    if not isinstance(shape, tuple) or 0 not in shape:
        return None
    try:
        dtype = np.dtype(names.attribute(dataset, "value_type"))
    except TypeError:  # such as times with a zone, which are stored as integers
        dtype = np.dtype(np.int64)
    if dtype.kind not in "biufc":
        dtype = np.dtype(np.int64)
    # The attribute has a block's columns first, but a block with values is stored transposed.
    return EmptyArray(dtype, tuple(reversed(shape)))
