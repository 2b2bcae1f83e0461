"""From stored values to delivered ones: members, text, byte order and casts."""

import sys
from itertools import pairwise
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.memory.copying import as_bytes

MASKED = "it has masked values, and a batch keeps no mask. Use its filled(), and give the mask as a field of its own"


def delivered(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` in native byte order, with text as `str`, and without h5py's annotations."""
    if dtype.subdtype:
        return np.dtype((delivered(dtype.base), dtype.shape))
    if dtype.names is not None:
        members = [(name, delivered(dtype[name])) for name in dtype.names]
        if all(new == dtype[name].newbyteorder("=") for name, new in members):
            return dtype.newbyteorder("=")
        return np.dtype(members)
    return np.dtype(f"U{max(1, dtype.itemsize)}") if dtype.kind == "S" else np.dtype(dtype.str).newbyteorder("=")


def select(rows: Array, columns: int | str | tuple[int | str, ...] | None, out: Array, axis: int = 1) -> None:
    """Convert some members, or columns on `axis`, of `rows` into `out`. Members are stacked on its last axis."""
    if columns is None:
        convert(rows, out)
    elif isinstance(columns, str):
        convert(rows[columns], out)
    elif isinstance(columns, tuple) and isinstance(columns[0], str):
        for index, name in enumerate(columns):
            convert(rows[str(name)], out[..., index])
    else:
        convert(rows[(*[slice(None)] * axis, columns if isinstance(columns, int) else np.asarray(columns))], out)


def densify(records: Array, counts: Rows, out: Array, step: int | None = None) -> None:
    """Rows that each have so many records of an index and a value, into a C-contiguous array, `step` at a time."""
    flat, width, step = out.reshape(-1), out.size // len(out), step or len(out)
    places = np.repeat(np.arange(0, len(out) * width, width or 1), counts)
    places += records["index"]
    found = records["value"].copy()  # NumPy scatters aligned values five times as fast
    cuts = [0, *counts.cumsum()[step - 1 : -1 : step].tolist(), len(found)]
    for start, (low, high) in zip(range(0, len(out), step), pairwise(cuts), strict=True):
        as_bytes(out[start : start + step]).fill(0)
        flat[places[low:high]] = found[low:high]


def convert(values: Array, out: Array) -> None:
    if values.dtype.names is not None and out.dtype.names is not None:
        for old, new in zip(values.dtype.names, out.dtype.names, strict=True):
            convert(values[old], out[new])
    elif values.dtype.kind == "S" and out.dtype.kind == "U":
        out[...] = decoded(values)
    else:
        out[...] = values


def decoded(strings: Array) -> Array:
    """Fixed-width bytes as text. Widening ASCII is ten times as fast as NumPy's own cast."""
    codes = np.ascontiguousarray(strings).reshape(-1).view(np.uint8)
    if codes.size and codes.max() < 128:
        return codes.astype(np.uint32).view(f"U{strings.itemsize}").reshape(strings.shape)
    return text(strings)  # type: ignore[no-any-return]


def text(value: Any) -> Any:
    """Variable-length strings as `str`. Bytes that are not UTF-8 are kept, as h5py keeps them in attributes."""
    if isinstance(value, np.ndarray):
        return np.array([text(each) for each in value.ravel().tolist()], str).reshape(value.shape)
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def encoded(value: Any) -> Any:
    """The bytes that `text` has decoded."""
    if isinstance(value, np.ndarray):
        return np.array([encoded(each) for each in value.ravel().tolist()], bytes).reshape(value.shape)
    return value.encode("utf-8", "surrogateescape")


def has_masked_values(value: Any) -> bool:
    """Of an array, or of a list of them."""
    if (masked := sys.modules.get("numpy.ma")) is None:
        return False
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        nested = any(issubclass(kind, list | tuple | masked.MaskedArray) for kind in kinds)
        return nested and any(map(has_masked_values, value))
    return isinstance(value, masked.MaskedArray) and b"\1" in value.mask.tobytes()


def as_array(value: Any) -> Array:
    """An array of numbers or text, or else `ValueError`. Python objects never cross to another process."""
    if has_masked_values(value):
        raise ValueError(MASKED)
    if type(value) is bytes:  # as a string type, it would lose its trailing zeros
        return np.frombuffer(value, np.uint8)
    if isinstance(value, list | tuple) and value and type(value[0]) is bytes:
        return np.stack([as_array(each) for each in value])
    try:
        value = _without_tensors(value)
        array: Array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    if array.dtype.kind in "OT" and all(isinstance(each, str) for each in array.flat):
        return np.array(array.tolist(), str)
    if array.dtype.hasobject:
        raise ValueError(f"it is a {type(value).__name__} that holds neither numbers alone nor text alone")
    return _unspoilt(value, array) if isinstance(value, list | tuple) and array.size else array


def _without_tensors(value: Any) -> Any:
    """Prepare a torch tensor, or a list of them, for NumPy. float32 holds bfloat16 and its like exactly."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return [np.asarray(_without_tensors(entry)) for entry in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach()
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return tensor.cpu()


def _unspoilt(given: Any, array: Array) -> Array:
    """NumPy quietly turns numbers among strings into text, and large integers into rounded floats."""
    if array.dtype.kind == "U":
        leaves = given if array.ndim == 1 else np.asarray(given, object).flat
        if not all(isinstance(each, str) or np.asarray(each).dtype.kind == "U" for each in leaves):
            raise ValueError("it holds both numbers and text")
    elif array.dtype == np.float64 and (np.abs(array) >= 2**53).any():
        numbers = np.asarray(given, object).ravel().tolist()
        if all(isinstance(each, int | np.integer) and each >= 0 for each in numbers):
            return np.array(numbers, np.uint64).reshape(array.shape)
        if any(isinstance(each, int | np.integer) and float(each) != int(each) for each in numbers):
            raise ValueError("no one type holds all its numbers exactly")
    return array
