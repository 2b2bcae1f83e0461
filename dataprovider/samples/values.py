"""From stored values to delivered ones: members, text, byte order and casts."""

import sys
from typing import Any

import numpy as np

from dataprovider.array_types import Array

_MASKED_CURE = "Use its filled(), and give the mask as a field of its own"
MASKED = f"it has masked values, and a batch keeps no mask. {_MASKED_CURE}"


def delivered(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a type in native byte order, with text as `str`, and without h5py's annotations."""
    if dtype.subdtype:
        return np.dtype((delivered(dtype.base), dtype.shape))
    if dtype.names is not None:
        members = [(name, delivered(dtype[name])) for name in dtype.names]
        if all(member == dtype[name].newbyteorder("=") for name, member in members):
            return dtype.newbyteorder("=")  # This keeps the members' offsets.
        return np.dtype(members)
    if dtype.kind == "S":
        return np.dtype(f"U{max(1, dtype.itemsize)}")
    return np.dtype(dtype.str).newbyteorder("=")


def select(
    rows: Array, columns: int | str | tuple[int | str, ...] | None, out: Array, axis: int = 1
) -> None:
    """Convert some members of `rows`, or some columns on `axis`, into `out`.

    Several members are stacked on the last axis of `out`.
    """
    if columns is None:
        convert(rows, out)
    elif isinstance(columns, str):
        convert(rows[columns], out)
    elif isinstance(columns, tuple) and isinstance(columns[0], str):
        for index, name in enumerate(columns):
            convert(rows[str(name)], out[..., index])
    else:
        earlier_axes = (slice(None),) * axis
        picked = columns if isinstance(columns, int) else np.asarray(columns)
        convert(rows[(*earlier_axes, picked)], out)


def convert(values: Array, out: Array) -> None:
    """Do `out[...] = values`, but decode bytes as UTF-8, also in the members of records."""
    if values.dtype.names is not None and out.dtype.names is not None:
        for old, new in zip(values.dtype.names, out.dtype.names, strict=True):
            convert(values[old], out[new])
    elif values.dtype.kind == "S" and out.dtype.kind == "U":
        out[...] = decoded(values)
    else:
        out[...] = values


def decoded(strings: Array) -> Array:
    """Return fixed-width bytes as text. Widening ASCII is ten times as fast as NumPy's cast."""
    codes = np.ascontiguousarray(strings).reshape(-1).view(np.uint8)
    if codes.size and codes.max() < 128:
        return codes.astype(np.uint32).view(f"U{strings.itemsize}").reshape(strings.shape)
    return text(strings)  # type: ignore[no-any-return]


def text(value: Any) -> Any:
    """Return a string, or an array of them, as `str`.

    Bytes that are not UTF-8 are kept as surrogates, as h5py keeps them in attributes.
    """
    if isinstance(value, np.ndarray):
        strings = [text(string) for string in value.ravel().tolist()]
        return np.array(strings, str).reshape(value.shape)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value


def encoded(value: Any) -> Any:
    """Undo `text`."""
    if isinstance(value, np.ndarray):
        strings = [encoded(string) for string in value.ravel().tolist()]
        return np.array(strings, bytes).reshape(value.shape)
    return value.encode("utf-8", "surrogateescape")


def has_masked_values(value: Any) -> bool:
    """Return whether an array, or any array in a list, has a value that NumPy masks."""
    numpy_ma = sys.modules.get("numpy.ma")
    if numpy_ma is None:  # Then no masked array exists, and the import is slow.
        return False
    if isinstance(value, list | tuple):
        types = set(map(type, value))
        may_hold_some = any(issubclass(kind, list | tuple | numpy_ma.MaskedArray) for kind in types)
        return may_hold_some and any(map(has_masked_values, value))
    return isinstance(value, numpy_ma.MaskedArray) and b"\1" in value.mask.tobytes()


def as_array(value: Any) -> Array:
    """Return a user's value as an array of numbers or text, or raise `ValueError`.

    Python objects are refused, because they never cross to another process.
    """
    if has_masked_values(value):
        raise ValueError(MASKED)
    if type(value) is bytes:  # As a string type, it would lose its trailing zeros.
        return np.frombuffer(value, np.uint8)
    if isinstance(value, list | tuple) and value and type(value[0]) is bytes:
        return np.stack([as_array(row) for row in value])
    try:
        value = _without_tensors(value)
        array: Array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    if array.dtype.kind in "OT" and all(isinstance(entry, str) for entry in array.flat):
        return np.array(array.tolist(), str)
    if array.dtype.hasobject:
        kind = type(value).__name__
        raise ValueError(f"it is a {kind} that holds neither numbers alone nor text alone")
    if isinstance(value, list | tuple) and array.size:
        return _with_exact_values(value, array)
    return array


def _without_tensors(value: Any) -> Any:
    """Prepare a torch tensor, or a list of them, for NumPy."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return [np.asarray(_without_tensors(entry)) for entry in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach()
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()  # NumPy lacks bfloat16 and its like. float32 holds them exactly.
    return tensor.cpu()


def _with_exact_values(given: Any, array: Array) -> Array:
    """Check the array that NumPy has made of a list, and mend it or raise if a value has changed.

    NumPy quietly turns numbers among strings into text, and large integers into rounded floats.
    """
    if array.dtype.kind == "U":
        entries = given if array.ndim == 1 else np.asarray(given, object).flat
        for entry in entries:
            if not isinstance(entry, str) and np.asarray(entry).dtype.kind != "U":
                raise ValueError("it holds both numbers and text")
    elif array.dtype == np.float64 and (np.abs(array) >= 2**53).any():
        numbers = np.asarray(given, object).ravel().tolist()
        integers = [number for number in numbers if isinstance(number, int | np.integer)]
        if len(integers) == len(numbers) and all(integer >= 0 for integer in integers):
            return np.array(numbers, np.uint64).reshape(array.shape)
        if any(float(integer) != int(integer) for integer in integers):
            raise ValueError("no one type holds all its numbers exactly")
    return array
