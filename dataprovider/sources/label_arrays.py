"""Labels that a user hands over: lists, arrays, tensors and pandas columns."""

import math
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.sources import values


def label_array(given: Any) -> Array:
    """Return labels as an array of numbers or text. It is a masked array if some are missing.

    Raises:
        ValueError: If they make no such array.
    """
    if hasattr(given, "isna") and np.asarray(given.isna()).any():  # pandas knows its own missing values
        return _with_missing(np.asarray(given, object), np.asarray(given.isna()))
    if isinstance(given, np.ndarray) and values.has_masked_values(given):
        return _with_missing(np.ma.getdata(given), np.ma.getmaskarray(given))
    if not _holds_bytes(given):
        try:
            return values.as_array(given)
        except ValueError:
            pass  # It may hold None, which the slower way below allows.

    entries = np.array(given, object)
    has_text = any(isinstance(entry, str | bytes) for entry in entries.flat)
    is_missing = np.array([_is_missing(entry, has_text) for entry in entries.flat], bool)
    return _with_missing(entries, is_missing.reshape(entries.shape))


def categories_of(given: Any) -> list[str]:
    """Return all categories of a pandas categorical, and none for other labels."""
    categories = getattr(getattr(given, "dtype", None), "categories", ())
    return [str(values.text(category)) for category in categories]


def _holds_bytes(given: Any) -> bool:
    """Bytes are text in a label, while in a field they are an array of numbers."""
    while isinstance(given, list | tuple) and given:
        given = given[0]
    return isinstance(given, bytes)


def _is_missing(entry: object, among_text: bool) -> bool:
    if entry is None or entry is np.ma.masked:
        return True
    # This is what an empty cell in a column of text becomes.
    return among_text and isinstance(entry, float) and math.isnan(entry)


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
