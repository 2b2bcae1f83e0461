"""Text that tells one user's function from another, and that is the same in every process."""

import functools
import hashlib
import types
from typing import Any

_DEPTH = 4


def describe(value: Any) -> str:
    """A function's name, and a digest of its code and of the values that it is bound to."""
    if value is None:
        return "None"
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return f"{name} ({hashlib.blake2b(_text(value, _DEPTH).encode(errors='replace'), digest_size=4).hexdigest()})"


def _text(value: Any, depth: int) -> str:
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if hasattr(value, "tobytes") and hasattr(value, "dtype"):
        return "objects" if value.dtype.hasobject else hashlib.blake2b(value.tobytes()).hexdigest()
    if not depth or isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return str(getattr(value, "__name__", ""))
    parts: Any
    if isinstance(value, types.FunctionType):
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *map(_content, value.__closure__ or ())]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, *value.co_consts]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, dict | set | frozenset):
        return repr(sorted(_text(each, depth) for each in (value.items() if isinstance(value, dict) else value)))
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = [type(value), getattr(value, "__dict__", None)]
    return repr([_text(each, depth - 1) for each in parts])


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
