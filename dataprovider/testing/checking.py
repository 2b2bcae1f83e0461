"""What the suite's checks share: values to write, and failures that say what to mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dataprovider.array_types import Array
from dataprovider.formats import varying_type

_WORDS = ["", "a", "two words", "é", "日本語", "long" * 30]


def numbers(shape: tuple[int, ...], dtype: DTypeLike = "int32", seed: int = 0) -> Array:
    """Return values without a pattern, so that no misplaced box equals the right one."""
    random = np.random.default_rng([seed, *shape])
    values = np.zeros(shape, dtype)
    if values.dtype.names:
        for number, name in enumerate(values.dtype.names):
            values[name] = numbers(values[name].shape, values.dtype[name].base, seed + number)
    elif values.dtype.kind == "b":
        values[...] = random.integers(2, size=shape)
    else:
        values[...] = random.integers(1, 127 if values.itemsize == 1 else 2000, shape)
    return values


def texts(count: int) -> Array:
    """Return strings of many lengths, as a dataset of `varying_type(str)`."""
    values = np.empty(count, varying_type(str))
    for row in range(count):
        values[row] = _WORDS[row % len(_WORDS)] * (1 + row // len(_WORDS))
    return values


def sequences(count: int) -> Array:
    """Return arrays of many lengths, as a dataset of `varying_type("int16")`."""
    values = np.empty(count, varying_type("int16"))
    for row in range(count):
        values[row] = numbers((row % 7,), "int16", row)
    return values


def require(condition: object, message: str) -> None:
    """Fail with a message, also where Python runs without `assert`."""
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(message)


def require_equal(got: Any, expected: Any, what: str, cure: str) -> None:
    """Fail unless two arrays are equal, and name the first value that differs."""
    __tracebackhide__ = True
    got = np.asarray(got)
    expected = np.asarray(expected)
    require(
        got.shape == expected.shape,
        f"{what} has the shape {got.shape}, and not {expected.shape}. {cure}",
    )
    differs = got != expected
    if np.any(differs):
        place = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(
            f"{what} has {got[place]} at {place}, and not {expected[place]}. {cure}"
        )


@contextmanager
def succeeding(what: str, cure: str) -> Iterator[None]:
    """Turn an error into a failure that says what was tried. The error stays as its cause."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{what} raised {type(error).__name__}: {error}\n{cure}") from error
