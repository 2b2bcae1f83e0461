"""Attributes from JSON, and what xarray means by the metadata of an array."""

import base64
import json
import struct
from typing import Any

import numpy as np

from dataprovider.formats.info import element_of
from dataprovider.formats.zarr.hierarchy import Entry

_DIMENSIONS = "_ARRAY_DIMENSIONS"
_FILL_VALUE = "_FillValue"


def attributes_of(entry: Entry) -> dict[str, Any]:
    """Return the attributes, with numbers and lists of them in NumPy's types, as other formats have
    them.
    """
    attributes = {}
    for name, value in entry.attributes.items():
        if value is not None and name != _DIMENSIONS:
            attributes[name] = _as_numpy(value)
    return attributes


def _as_numpy(value: Any) -> Any:
    """Leave text alone, and all that makes no array of one kind of values."""
    if isinstance(value, str | dict):
        return value
    try:
        objects = np.array(value, object)
    except ValueError:
        return value
    kinds = set(map(type, objects.flat))
    if kinds == {str}:
        return objects
    if kinds <= {int, float} or kinds == {bool}:
        return np.array(value)[()]
    return value


def are_equal(first: Entry, second: Entry) -> bool:
    """Return whether two entries have the same attributes. A NaN equals a NaN here."""
    return json.dumps(first.attributes, sort_keys=True) == json.dumps(
        second.attributes, sort_keys=True
    )


def dimension_names_of(entry: Entry) -> tuple[str | None, ...]:
    """Return a name or None for each axis of an array, or nothing if it names no axes."""
    names = entry.document.get("dimension_names") or entry.attributes.get(_DIMENSIONS)
    if not isinstance(names, list) or len(names) != len(entry.document["shape"]):
        return ()
    return tuple(name if isinstance(name, str) else None for name in names)


def missing_value_of(entry: Entry, dtype: np.dtype[Any], fill_value: bytes) -> Any:
    """Return the `_FillValue` of an array as xarray finds it, or None if it has none.

    In Zarr 2, xarray keeps it as the array's fill value. That of any other array is most often 0,
    and only says what a chunk holds that was left out. In Zarr 3 it is an attribute, in which a
    float is spelt as its bytes in base 64.
    """
    is_of_xarray = entry.document["zarr_format"] == 2 and _DIMENSIONS in entry.attributes
    if is_of_xarray and entry.document.get("fill_value") is not None:
        if dtype.kind in "iufSU":
            return np.frombuffer(fill_value, dtype)[0]
        is_text = dtype.hasobject and element_of(dtype) is None
        if is_text and isinstance(entry.document["fill_value"], str):  # Old writers put a 0 here.
            return fill_value.decode()
    if dtype.kind not in "iuf":
        return attributes_of(entry).get(_FILL_VALUE)

    value = entry.attributes.get(_FILL_VALUE)
    if not isinstance(value, str):
        return attributes_of(entry).get(_FILL_VALUE)
    try:
        return np.float64(value)  # such as "NaN"
    except ValueError:
        return np.float64(struct.unpack("<d", base64.b64decode(value, validate=True))[0])
