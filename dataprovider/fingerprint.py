"""Text that tells one user's function or object from another, and that is the same in every process."""

import functools
import hashlib
import os
import types
from contextlib import suppress
from typing import Any

import numpy as np

_DEPTH = 40


def fingerprint_of(value: Any) -> str:
    """A name, and a digest of the code and of the values that it is bound to."""
    if value is None:
        return "None"
    digest = _Digest(getattr(value, "__module__", None))
    digest.add(value, _DEPTH)
    return f"{getattr(value, '__qualname__', type(value).__qualname__)} ({digest.hash.hexdigest()})"


class _Digest:
    """Globals are followed only in the module `home` and the main script, since a library's hold caches."""

    def __init__(self, home: str | None) -> None:
        self.hash = hashlib.blake2b(digest_size=4)
        self._homes = home, "__main__"
        self._seen: dict[int, object] = {}

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if type(value).__module__ == "torch" and hasattr(value, "detach"):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, str | bytes | int | float | complex | np.dtype | None):
            self.hash.update(f"{value!r},".encode(errors="replace"))
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
            self.add(value.__name__, depth)
        elif depth and id(value) not in self._seen:
            if not isinstance(value, tuple | frozenset):  # whether equal constants are one object is up to Python
                self._seen[id(value)] = value
            for part in self._parts(value):
                self.add(part, depth - 1)
            self.hash.update(b";")

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, types.FunctionType):
            cells = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    cells.append(cell.cell_contents)
            used = _globals(value) if value.__module__ in self._homes else []
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *used]
        if isinstance(value, types.CodeType):
            return [value.co_code, *value.co_names, *value.co_consts]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint_of, value))
        if isinstance(value, dict):
            return [each for key in sorted(value, key=str) for each in (key, value[key])]
        if isinstance(value, list | tuple | range):
            return [repr(value)] if isinstance(value, range) else list(value)
        kind = type(value)
        methods = [getattr(kind, name, None) for name in ("__call__", "__getitem__", "forward")]
        slots = [getattr(value, name, None) for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        return [kind, *methods, getattr(value, "__dict__", None), *slots]


def _globals(function: types.FunctionType) -> list[Any]:
    """The globals that a function names. Of an object such as parsed arguments, only the attributes that it names."""
    names, codes = set[str](), [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    found = []
    for value in (function.__globals__[name] for name in sorted(names & function.__globals__.keys())):
        record = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, types.ModuleType))
        found.append({name: each for name, each in vars(value).items() if name in names} if record else value)
    return found
