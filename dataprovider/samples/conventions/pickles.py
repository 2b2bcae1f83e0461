"""The plain values in the attributes that PyTables pickles, such as a list of column names.

A pickle is never loaded, since that can run any code. PyTables always uses protocol 0, which is
text, and this module only parses that text. Where the pickle would import or call something, the
result has an inert `PythonObject`.
"""

import codecs
import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.formats.nodes import Node

_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


@dataclass(eq=False)
class PythonObject:
    """Stands for a class, a function, or what calling one would have given."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None


def attribute(node: Node, name: str) -> Any:
    """Return a pickled attribute, or raise `ValueError` if it is no pickle."""
    return parse(bytes(node.attrs[name]))


def parse(data: bytes) -> Any:
    """Return the lists, tuples, dicts, numbers and text that a pickle of protocol 0 describes."""
    try:
        return _parse(io.BytesIO(data))
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"their pickle is malformed: {error!r}") from None


def _parse(stream: io.BytesIO) -> Any:
    stack: list[Any] = []
    marks: list[int] = []  # where each unfinished container starts on the stack
    remembered: dict[bytes, Any] = {}

    def line() -> bytes:
        return stream.readline().removesuffix(b"\n")

    def since_mark() -> list[Any]:
        start = marks.pop()
        items = stack[start:]
        del stack[start:]
        return items

    while (code := stream.read(1)) != b".":
        match code:
            case b"I" | b"L" | b"F" | b"S" | b"V":
                stack.append(_literal(code, line()))
            case b"N":
                stack.append(None)
            case b"(":
                marks.append(len(stack))
            case b"l":
                stack.append(since_mark())
            case b"t":
                stack.append(tuple(since_mark()))
            case b"d":
                since_mark()  # Protocol 0 starts each dict empty.
                stack.append({})
            case b"a":
                item = stack.pop()
                stack[-1].append(item)
            case b"s":
                value = stack.pop()
                key = stack.pop()
                if not isinstance(key, tuple):  # Hashing nested tuples can take exponential time.
                    stack[-1][key] = value
            case b"p":
                remembered[line()] = stack[-1]
            case b"g":
                stack.append(remembered[line()])
            case b"c":
                stack.append(PythonObject(f"{line().decode()}.{line().decode()}"))
            case b"R":
                arguments = stack.pop()
                stack.append(_result_of(stack.pop().name, arguments))
            case b"b":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise ValueError("they are not a pickle of protocol 0")
    return stack.pop()


def _literal(code: bytes, line: bytes) -> int | float | str:
    if code == b"V":
        return line.decode("raw-unicode-escape")
    if code == b"S":
        # Python 2's strings are quoted bytes. PyTables reads them as Latin-1, and so does this.
        return codecs.decode(line[1:-1], "unicode-escape")
    if code == b"F":
        return float(line)
    if line in (b"00", b"01"):
        return line == b"01"
    return int(line.removesuffix(b"L"))


def _result_of(function: str, arguments: tuple[Any, ...]) -> Any:
    """Recognise NumPy's numbers and strings, which are common as column names."""
    if function == "_codecs.encode":
        return arguments[0]  # Bytes stay Latin-1 text, like the strings of Python 2.
    if function in _NUMPY_SCALARS:
        dtype, content = arguments
        byte_order = dtype.state[1]
        type_code = dtype.arguments[0]
        if type_code[0] in "biufU":
            return np.frombuffer(content.encode("latin-1"), byte_order + type_code).item()
    return PythonObject(function, arguments)
