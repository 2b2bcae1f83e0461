"""Guard 64-bit integers that share a field with floats, since float64 holds only 53 bits."""

from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import DataError

_LARGEST_SAFE = 2**53  # float64 holds every integer up to here


class RoundingError(DataError):
    """A value would be rounded, although nobody asked for a cast."""


def may_round(stored: np.dtype[Any], delivered: np.dtype[Any]) -> bool:
    """Return whether `delivered`, the common type of `stored` and others, may round it."""
    is_long_integer = stored.kind in "iu" and stored.itemsize == 8
    return is_long_integer and delivered in (np.float64, np.complex128)


def refuse_rounding(where: str, integers: Array) -> None:
    """Raise if float64 cannot hold one of these integers exactly."""
    if not integers.size or -_LARGEST_SAFE <= integers.min() <= integers.max() <= _LARGEST_SAFE:
        return
    with np.errstate(invalid="ignore"):
        as_floats = integers.astype(np.float64)
        is_rounded = as_floats.astype(integers.dtype) != integers
    # that float is one more than the type holds
    is_rounded |= as_floats == float(np.iinfo(integers.dtype).max)
    if is_rounded.any():
        raise RoundingError(
            f"{where} has the value {integers[is_rounded][0]}, which would be rounded in float64, "
            "the common type of its field. Give it a field of its own, or choose a type with "
            "Field(dtype=...)."
        )


def fit_floats(numbers: Array) -> bool:
    """Return whether float64 is sure to hold all these numbers exactly. Times are no numbers."""
    if numbers.dtype.kind not in "iu" or not numbers.size:
        return numbers.dtype.kind in "biuf"
    return max(-int(numbers.min()), int(numbers.max())) <= _LARGEST_SAFE
