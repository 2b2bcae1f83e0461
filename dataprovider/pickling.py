"""Pickles of a user's code, whose tracebacks show its file and its lines wherever it runs."""

import io
import linecache
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle
from msgspec import Struct


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle forgets where code came from, and a notebook's cell has no file to look its lines up in."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Struct):  # there may be very many, and nothing is special about them
            return NotImplemented
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        make, arguments = self.dispatch_table[CodeType](value)
        return _restore, (make, arguments, value.co_filename, linecache.getlines(value.co_filename))


def _restore(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str, lines: list[str]) -> CodeType:
    if lines:
        linecache.cache[file] = (0, None, lines, file)
    return make(*arguments).replace(co_filename=file)


def dumps(value: object, **options: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), **options).dump(value)
    return buffer.getvalue()
