"""Labels that a user hands over: lists, arrays, tensors and pandas columns."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Mask
from dataprovider.samples import values
from dataprovider.samples.class_names import ClassName


def label_array(given: Any) -> Array:
    """Return labels as an array of numbers or text. It is a masked array if some are missing.

    Raises:
        ValueError: If they make no such array.
    """
    # pandas knows its own missing values
    if hasattr(given, "isna") and np.asarray(given.isna()).any():
        return _with_missing(np.asarray(given, object), np.asarray(given.isna()))
    if isinstance(given, np.ndarray) and values.has_masked_values(given):
        return _with_missing(np.ma.getdata(given), np.ma.getmaskarray(given))
    if not _holds_bytes(given):
        try:
            return values.as_array(given)
        except ValueError:
            pass  # It may hold None, which the slower way below allows.

    entries = np.array(given, object)
    is_missing = missing_among(entries.ravel().tolist())
    return _with_missing(entries, is_missing.reshape(entries.shape))


def categories_of(given: Any) -> list[ClassName]:
    """Return all categories of a pandas categorical, and none for other labels."""
    if hasattr(given, "iloc") and given.shape[1:] == (1,):  # a frame of one column
        given = given.iloc[:, 0]
    categories = getattr(getattr(given, "dtype", None), "categories", ())
    return [_class_name(category) for category in categories]


def _class_name(category: object) -> ClassName:
    """Name a category as the rows that have it are named."""
    if isinstance(category, int) or (isinstance(category, float) and category.is_integer()):
        return int(category)
    return str(values.text(category))


def missing_among(entries: Sequence[Any]) -> Mask:
    """Return, for each of some Python objects, whether it stands for a missing label."""
    is_missing = np.zeros(len(entries), bool)
    types = set(map(type, entries))
    # the usual labels, ahead of the slower loop
    if types == {int} or (types == {str} and all(entries)):
        return is_missing

    pandas_missing = getattr(sys.modules.get("pandas"), "NA", None)
    has_text = any(isinstance(entry, str | bytes) for entry in entries)
    for number, entry in enumerate(entries):
        if isinstance(entry, str):
            is_missing[number] = not entry
        elif isinstance(entry, float):
            # NaN is what an empty cell in a column of text becomes.
            is_missing[number] = has_text and math.isnan(entry)
        elif entry is None or entry is pandas_missing or entry is np.ma.masked:
            is_missing[number] = True
    return is_missing


def _holds_bytes(given: Any) -> bool:
    """Bytes are text in a label, while in a field they are an array of numbers."""
    while isinstance(given, list | tuple) and given:
        given = given[0]
    return isinstance(given, bytes)


def _with_missing(entries: Array, is_missing: Array) -> Array:
    if entries.dtype.hasobject:
        present = values.as_array([values.text(entry) for entry in entries[~is_missing].tolist()])
        if present.ndim != 1:
            raise ValueError("its entries are not single numbers or strings")
        entries = np.zeros(entries.shape, present.dtype)
        entries[~is_missing] = present
    if not is_missing.any():
        return entries
    return np.ma.masked_array(entries, is_missing)
