"""Samples as Python objects: arrays, numbers and text, alone or in tuples and dicts.

These become named columns.
"""

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import DataError, shown
from dataprovider.samples import values
from dataprovider.samples.casts import exactly_as
from dataprovider.samples.part import TEXT, FieldInfo

_UNCHANGING = (int, float, str, bytes, np.number, np.bool_)
_BUFFERS = (np.ndarray, bytearray)


def members(item: Any) -> dict[str, Any] | None:
    """The named members of a dict or a tuple. None for anything else, which is one value."""
    if isinstance(item, Mapping):
        named = {str(name): value for name, value in item.items()}
        if len(named) < len(item):
            raise DataError(
                f"The keys {shown(list(item))} become names of fields, "
                "and two of them are equal as text."
            )
        return named
    if isinstance(item, tuple):
        return dict(
            zip(
                getattr(item, "_fields", None) or [f"field_{n}" for n in range(len(item))],
                item,
                strict=True,
            )
        )
    return None


def copied(item: Any) -> Any:
    """An item that stays as it is when its maker refills the original, and may be written to."""
    if isinstance(item, _BUFFERS):
        return item.copy()
    if type(item) is tuple:  # the usual item, ahead of the slower checks
        return tuple(map(copied, item))
    if isinstance(item, _UNCHANGING):
        return item
    if isinstance(item, (dict, Mapping)):
        return {name: copied(value) for name, value in item.items()}
    if isinstance(item, list):
        return item.copy() if item and isinstance(item[0], _UNCHANGING) else list(map(copied, item))
    if isinstance(item, tuple):
        make: Any = getattr(item, "_make", tuple)
        return make(map(copied, item))
    return (
        item.detach().clone()
        if hasattr(item, "detach") and hasattr(item, "clone")
        else copy.copy(item)
    )


def columns(items: Sequence[Any], name: str = "") -> dict[str, Sequence[Any]]:
    """Each member of all items.

    Members of members are called `outer/inner`. Raises `ValueError` if items differ.
    """
    first = items[0]
    if (names := members(first)) is None:
        return {name or "field_0": items}
    try:
        if len(set(map(len, items))) > 1:
            raise KeyError
        parts = [
            [item[key] for item in items]
            for key in (first if isinstance(first, Mapping) else range(len(first)))
        ]
    except (KeyError, TypeError, IndexError):
        each = [members(item) or {} for item in items]
        odd = [
            name
            for name in {name: None for own in each for name in own}
            if not all(name in own for own in each)
        ]
        raise ValueError(f"not all of them have the members {odd or list(names)}") from None
    found: dict[str, Sequence[Any]] = {}
    for member, part in zip(names, parts, strict=True):
        inner = columns(part, f"{name}/{member}" if name else member)
        if twice := inner.keys() & found.keys():
            raise ValueError(
                f"two members would be called {min(twice)!r}, "
                "since members of members are flattened"
            )
        found |= inner
    return found


def stack(column: Sequence[Any]) -> Array | list[Array]:
    """One array, or a list of them if their shapes differ.

    Raises `ValueError` for values that make no array.
    """
    torch = sys.modules.get("torch")
    try:
        # torch would promote tensors of different types, and round integers on the way.
        if (
            torch
            and isinstance(column[0], torch.Tensor)
            and len({getattr(row, "dtype", None) for row in column}) == 1
        ):
            return values.as_array(torch.stack(list(column)))
        return values.as_array(column)
    except (ValueError, RuntimeError, TypeError) as error:
        rows = [values.as_array(each) for each in column]
        if len({row.shape for row in rows}) == 1:
            raise ValueError(str(error)) from None
        return rows


def flatten(columns: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dicts within a dict of columns become columns called `outer/inner`."""
    found: dict[str, Any] = {}
    for name, column in columns.items():
        own = (
            flatten(column, f"{prefix}{name}/")
            if isinstance(column, Mapping)
            else {f"{prefix}{name}": column}
        )
        if twice := own.keys() & found.keys():
            raise DataError(
                f"Two fields would be called {min(twice)!r}, "
                "since dicts within dicts are flattened."
            )
        found |= own
    return found


def field_info(stacked: Array | list[Array]) -> FieldInfo | None:
    """None if there are only empty lists, which could be of any type."""
    kinds = (
        {(a.dtype, a.shape) for a in stacked}
        if isinstance(stacked, list)
        else {(stacked.dtype, stacked.shape[1:])}
    )
    empty = (np.dtype(float), (0,))
    infos = [
        FieldInfo(TEXT if dtype.kind == "U" else dtype, shape) for dtype, shape in kinds - {empty}
    ]
    return widest([*infos, *([None] if empty in kinds else [])])


def widest(infos: Sequence[FieldInfo | None]) -> FieldInfo | None:
    """One description that holds for all. Raises `ValueError` if there is none."""
    if not (known := [info for info in infos if info]):
        return None
    dtypes, shapes = {info.dtype for info in known}, {info.shape for info in known}
    if len(dtypes) > 1 and not all(dtype.kind in "biufc" for dtype in dtypes):
        raise ValueError(
            f"it has the types {sorted('text' if each == TEXT else str(each) for each in dtypes)}"
        )
    if len({len(shape) for shape in shapes}) > 1 or (None in infos and shapes == {()}):
        raise ValueError("its values differ in their number of axes")
    if np.dtype(np.uint64) in dtypes and all(dtype.kind in "biu" for dtype in dtypes):
        dtypes = {np.dtype(np.uint64)}  # NumPy would choose float64
    shape = tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in zip(*shapes, strict=True))
    return FieldInfo(
        dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes),
        (-1, *shape[1:]) if None in infos else shape,
    )


def conform(stacked: Array | list[Array], info: FieldInfo) -> Any:
    """Rows of the type that `info` promises.

    Raises `ValueError` where a cast would change a value.
    """
    if isinstance(stacked, list):
        if -1 not in info.shape:
            shapes = list(dict.fromkeys([info.shape, *(row.shape for row in stacked)]))
            raise ValueError(f"it has the shapes {shapes[0]} and {shapes[1]}")
        return [conform(row[None], info)[0] for row in stacked]
    shape = stacked.shape[1:]
    if shape == (0,) and info.shape[:1] == (-1,):
        return np.zeros(
            (len(stacked), 0, *(max(0, length) for length in info.shape[1:])), info.dtype
        )
    if len(shape) != len(info.shape) or any(
        want not in (-1, got) for want, got in zip(info.shape, shape, strict=True)
    ):
        raise ValueError(f"it has the shapes {info.shape} and {shape}")
    return exactly_as(stacked, info.dtype)
