"""The values that a field delivers for codes of categories, and for numbers that may be missing.

A missing number is NaN, as in the NumPy array that pandas makes of such a column. Integers and
booleans have no NaN, so they come as float64 if any is missing in any file, and otherwise
keep their type.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.formats.nodes import Dataset
from dataprovider.samples import values
from dataprovider.samples.field import Field
from dataprovider.sizes import MIB

_SLAB_BYTES = 16 * MIB


def names_by_code(categories: Array) -> Array:
    """Return each category as UTF-8 text, and a last, empty one for the missing code -1."""
    entries = list(categories) if categories.dtype.kind in "mM" else categories.tolist()
    encoded = [values.encoded(str(values.text(entry))) for entry in entries]
    return np.array([*encoded, b""], bytes)


def numbers_by_code(categories: Array, may_be_missing: bool) -> Array:
    """Likewise for numbers and times, with NaN or NaT last.

    Integers have 0 there if no code is missing.
    """
    categories = categories.astype(values.delivered(categories.dtype))
    if categories.dtype.kind in "mM":
        return np.append(categories, np.array("NaT", categories.dtype))
    if categories.dtype.kind in "biu":
        if not may_be_missing:
            return np.append(categories, np.zeros(1, categories.dtype))
        categories = categories.astype(np.float64)
    return np.append(categories, np.array(np.nan, categories.dtype))


def refuse_rounding(where: str, field: Field) -> None:
    """For integers that do not fit the floats which missing values call for: raise, unless a cast
    is asked for.
    """
    if field.dtype is None:
        raise DataError(
            f"{where} has missing values, "
            "which come as NaN, and integers that a float would round. "
            "Fill the missing ones in, or accept the rounding with Field(dtype='float64')."
        )


def refuse_cast_of_missing(where: str, cast: np.dtype[Any] | None) -> None:
    """Raise if a field with missing numbers is cast to a type that has no NaN."""
    if cast is not None and cast.kind in "biu":
        raise DataError(
            f"{where} has missing values, which come as NaN, and {cast} has no NaN. "
            "Give a float for "
            "dtype, or fill the missing values in."
        )


def slabs_of(dataset: Dataset, member: str | None = None) -> Iterator[Array]:
    """Read a whole dataset, or one member of its records, a bounded number of rows at a time."""
    if not dataset.shape:
        yield dataset.read(member=member)
        return
    n_rows = dataset.shape[0]
    rows_in_a_slab = max(1, _SLAB_BYTES * n_rows // max(1, dataset.size * dataset.dtype.itemsize))
    for start in range(0, n_rows, rows_in_a_slab):
        yield dataset.read(range(start, start + rows_in_a_slab), member)


def has_missing_codes(dataset: Dataset, member: str | None = None) -> bool:
    return any((codes < 0).any() for codes in slabs_of(dataset, member))
