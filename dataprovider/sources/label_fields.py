"""A label that is also a field of the batch, and that some rows lack.

Such rows are left out, so the field takes its type from the others. They are read only if
`class_index_map` keeps them as a class.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples.label_arrays import missing_among
from dataprovider.samples.part import TEXT, FieldInfo
from dataprovider.sources import items


def present(column: Sequence[Any]) -> list[Any]:
    """Return the labels that are not missing."""
    return list(compress(column, ~missing_among(column)))


def as_field(column: Sequence[Any], info: FieldInfo) -> Any:
    """Return labels as their field has them: missing text is "", and a missing float is NaN.

    Raises:
        ValueError: If they do not fit `info`.
    """
    try:
        return items.conform(items.stack(column), info)
    except ValueError:
        is_missing = _missing_in_field(column, info)
        if not is_missing.any():
            raise

    stand_in: object
    if info.dtype == TEXT:
        stand_in = ""
    elif info.dtype.kind == "f" and not info.shape:
        stand_in = math.nan
    else:
        raise ValueError(
            f"a label is missing, which {info.dtype} cannot show. "
            "Give such rows a number of their own, or take '' out "
            "of class_index_map"
        )
    filled = [
        stand_in if missing else entry for entry, missing in zip(column, is_missing, strict=True)
    ]
    return items.conform(items.stack(filled), info)


def as_labels(column: Sequence[Any], info: FieldInfo) -> Array:
    """Return labels as an array that masks the missing ones.

    Raises:
        ValueError: If the others do not fit `info`.
    """
    is_missing = _missing_in_field(column, info)
    if is_missing.all():
        return np.ma.masked_array(np.zeros((len(column), *info.shape), info.dtype), mask=True)
    given: Array = items.conform(items.stack(list(compress(column, ~is_missing))), info)
    if not is_missing.any():
        return given
    labels = np.ma.masked_array(np.zeros((len(column), *given.shape[1:]), given.dtype), mask=True)
    labels[~is_missing] = given
    return labels


def _missing_in_field(column: Sequence[Any], info: FieldInfo) -> Array:
    if info.dtype == TEXT:
        # NaN is among text, even if these few rows have none.
        return missing_among(["", *column])[1:]
    return missing_among(column)


def filled(labels: Array) -> Array:
    """Return an array of labels without its mask. Numbers become floats, to show NaN."""
    if labels.dtype.kind in "SU":
        return np.ma.filled(labels, "")
    if labels.dtype.kind != "f":
        labels = labels.astype(np.float64)
    return np.ma.filled(labels, np.nan)
