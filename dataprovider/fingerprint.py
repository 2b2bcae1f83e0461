"""Text that tells one user's function or object from another, and that is the same in every
process.

Equal text must mean equal behaviour, so whatever cannot be looked into makes the text unique. A
library's code is known by its name. A user's own is followed into its helpers, classes, modules and
the globals that it names.
"""

import copyreg
import dis
import enum
import hashlib
import importlib.util
import itertools
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_HEAP_TYPE = 1 << 9  # a class that was made while the program ran
_MAX_PATHS = 2000  # strings that are tried as relative paths
_PLAIN = (str, bytes, int, float, complex, bool, type(None), range, type(...))
# What Python and its libraries note in a class, and may note differently in two processes.
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__module__",
    "__doc__",
    "__firstlineno__",
    "_abc_impl",
}
_BOOKKEEPING |= {
    "__annotations__",
    "__dataclass_fields__",
    "__orig_bases__",
    "__parameters__",
    "__annotate_func__",
}
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}


def fingerprint_of(value: Any) -> str:
    """A name, and a digest of the code and of the values that it is bound to."""
    if value is None:
        return "None"
    try:
        digest = _Digests().of([value])
    except RecursionError:
        digest = os.urandom(8)
    return f"{getattr(value, '__qualname__', type(value).__qualname__)} ({digest[:8].hex()})"


class _Digests:
    """The digest of a value is that of its parts' digests, so it is the same whether equal parts
    are shared or not.
    """

    def __init__(self) -> None:
        # by `id`, which the value in here keeps unique
        self._known: dict[int, tuple[object, bytes]] = {}
        self._paths_left = _MAX_PATHS

    def of(self, value: Any) -> bytes:
        if type(value) is str and self._paths_left:
            self._paths_left -= 1
            # it means another file elsewhere
            value = os.path.abspath(value) if os.path.lexists(value) else value
        if type(value) in _PLAIN:
            return f"{value!a},".encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself,"  # for a value that leads back to itself
            digest = hashlib.blake2b(digest_size=16)
            for part in self._parts(value):
                digest.update(part if isinstance(part, memoryview) else self.of(part))
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        yield kind.__name__
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            yield from _parts_of_code(value)
        elif kind is types.CodeType:
            yield from (
                value.co_code,
                value.co_names,
                value.co_consts,
                value.co_varnames[: value.co_argcount],
            )
        elif kind in (list, tuple):
            yield from value
        elif kind in (dict, types.MappingProxyType):
            yield from value.items()
        elif isinstance(value, os.PathLike):
            yield os.fsdecode(value)
        elif isinstance(value, set | frozenset):
            yield from sorted(_Digests().of(each) for each in value)
        elif isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
            yield from (repr(value.dtype), value.shape)
            yield (
                value.tolist()
                if value.dtype.hasobject
                else np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            )
        elif torch and isinstance(value, torch.Tensor):
            dense = torch.empty(value.numel(), dtype=value.dtype).copy_(
                value.detach().to_dense().reshape(-1)
            )
            yield from (str(value.dtype), tuple(value.shape), dense.view(torch.uint8).numpy())
        elif _draws_globally(value):
            yield value.__name__
        elif kind is np.ufunc and "vectorized" in value.__name__:  # it hides its function
            yield os.urandom(8)
        elif kind is types.MethodType:
            yield from (value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield from (value.fget, value.fset)
        else:
            yield from _parts_of_object(value)


def _parts_of_code(value: Any) -> Iterator[Any]:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    is_users = _is_users(module) or (
        isinstance(value, type) and not _can_be_imported(value, module)
    )
    if isinstance(value, types.FunctionType):
        is_users = is_users or value.__globals__ is not getattr(module, "__dict__", None)
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        yield from _globals(value) if is_users else [value.__module__]
    elif isinstance(value, enum.EnumType):
        yield from ((name, member.value) for name, member in value.__members__.items())  # type: ignore[var-annotated]
    elif isinstance(value, type) and is_users:
        yield from value.__bases__
        yield from (
            (name, each) for name, each in sorted(vars(value).items()) if name not in _BOOKKEEPING
        )
    elif is_users:
        yield from (
            (name, each) for name, each in sorted(vars(value).items()) if not name.startswith("__")
        )
    else:
        yield from (getattr(module, "__name__", None), getattr(value, "__qualname__", None))


def _parts_of_object(value: Any) -> Iterator[Any]:
    """What pickling would keep of it.

    What cannot be pickled is known by how it prints, less any address.
    """
    yield from _class_of_instance(type(value))
    yield getattr(value, "__dict__", {}).get("__wrapped__")
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        yield from (re.sub(r"0x[0-9a-f]+", "", repr(value)), getattr(value, "__dict__", None))
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        if isinstance(part, tuple):
            part = tuple(each for each in part if each is not type(value))
        if part is type(value):
            continue
        if isinstance(part, Iterator):
            yield list(part)
        else:
            yield (
                sorted(part.items(), key=lambda pair: str(pair[0])) if type(part) is dict else part
            )


def _class_of_instance(kind: type) -> Iterator[Any]:
    """Without its constructors, which have run already.

    They often name the rank, if only to print.
    """
    for base in kind.__mro__:
        module = sys.modules.get(base.__module__)
        if isinstance(base, enum.EnumType) or (
            not _is_users(module) and _can_be_imported(base, module)
        ):
            yield base
        else:
            yield from (
                pair
                for pair in sorted(vars(base).items())
                if pair[0] not in _BOOKKEEPING | _CONSTRUCTORS
            )


def _draws_globally(value: Any) -> bool:
    """Such as `random.random`.

    The global generators are seeded for each batch, so their state is no matter.
    """
    if not isinstance(value, types.MethodType | types.BuiltinMethodType):
        return False
    return any(
        getattr(sys.modules.get(name), value.__name__, None) == value
        for name in ("random", "numpy.random")
    )


def _globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals that a function uses.

    Of a user's module or of parsed arguments, only the attributes that it uses.
    """
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield step.argval, _source_of(step.argval)
            elif (
                step.opname == "LOAD_CONST"
                and isinstance(step.argval, str)
                and {"environ", "getenv"} & {*code.co_names}
            ):
                yield step.argval, os.environ.get(step.argval)
            elif step.opname == "LOAD_GLOBAL" and step.argval in ("eval", "exec", "globals"):
                yield step.argval, os.urandom(8)
            elif (
                step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__
            ):
                chain = itertools.takewhile(
                    lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :]
                )
                yield from _followed(
                    step.argval, function.__globals__[step.argval], [each.argval for each in chain]
                )


def _source_of(module: str) -> bytes | None:
    """Of a user's module that a function imports only when it runs."""
    top, *inner = module.split(".")
    with suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec(top)
        if (
            spec
            and spec.origin
            and not os.path.realpath(spec.origin).startswith(_library_folders())
        ):
            own = (
                Path(spec.origin).parent.joinpath(*inner).with_suffix(".py")
                if inner
                else Path(spec.origin)
            )
            return own.read_bytes()
    return None


def _followed(name: str, value: Any, attributes: list[str]) -> Iterator[tuple[str, Any]]:
    for attribute in attributes:
        own = getattr(value, "__dict__", {})
        is_method = isinstance(value, type) and hasattr(own.get(attribute), "__get__")
        if (
            attribute not in own
            or is_method
            or (isinstance(value, types.ModuleType) and not _is_users(value))
        ):
            break
        name, value = attribute, own[attribute]
    if name != "__name__":
        yield name, value


def _can_be_imported(kind: type, module: types.ModuleType | None) -> bool:
    return (
        not kind.__flags__ & _HEAP_TYPE
        or getattr(module, kind.__qualname__.split(".")[0], None) is not None
    )


def _is_users(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and not os.path.realpath(file).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        os.path.dirname(__file__),
    ]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)
