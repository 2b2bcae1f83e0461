"""Checks of the values that users give as options.

A check takes the option's name and its value. It returns the value in the one form that the rest
of the package handles, or raises a `ConfigError` that names the option.
"""

import math
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dataprovider import own_sampler
from dataprovider.comm import drivers
from dataprovider.comm.driver import CommDriver
from dataprovider.errors import ConfigError, shown
from dataprovider.files import paths
from dataprovider.samplers import BuiltInSampler
from dataprovider.samples.class_names import ClassName, tidied
from dataprovider.sizes import parse_size
from dataprovider.writing.writer import H5Writer

Check = Callable[[str, Any], Any]
Function = Callable[..., Any]

_LARGEST_INTEGER = 1 << 62


def _is_word(value: Any, *words: str) -> bool:
    """Compare safely: `value` may be an array, whose `==` gives no bool."""
    return isinstance(value, str) and value in words


def optional(check: Check) -> Check:
    """Return a check that lets None through, and gives every other value to `check`."""

    def check_unless_none(name: str, value: Any) -> Any:
        if value is None:
            return None
        return check(name, value)

    return check_unless_none


# Numbers


def integer(
    name: str, value: Any, least: int = 1, most: int = _LARGEST_INTEGER, otherwise: str = ""
) -> int:
    """Check an integer from `least` to `most`. `otherwise` tells the user what else is allowed."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and least <= int(value) <= most:
        return int(value)
    bounds = f"of {least} or more"
    if most < _LARGEST_INTEGER or (is_integer and int(value) > most):
        bounds = f"from {least} to {most:,}"
    raise ConfigError(f"{name} must be an integer {bounds}{otherwise}, not {shown(value)}.")


def integer_from(least: int, most: int = _LARGEST_INTEGER) -> Check:
    return lambda name, value: integer(name, value, least, most)


def integer_or_auto(least: int, most: int) -> Check:
    """Return a check of an integer, which gives None for `"auto"`."""

    def check(name: str, value: Any) -> int | None:
        if _is_word(value, "auto"):
            return None
        return integer(name, value, least, most, otherwise=", or 'auto'")

    return check


def seed(name: str, value: Any) -> int:
    return integer(name, value, 0, (1 << 64) - 1)


def world_size(name: str, value: Any) -> Any:
    if _is_word(value, "auto"):
        return value
    return integer(name, value, otherwise=", or 'auto'")


def seconds(name: str, value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigError(
            f"{name} must be a positive number of seconds, "
            f"or None for no limit, not {shown(value)}."
        )
    if value == math.inf:
        return None
    return float(value)


def size_or_auto(name: str, value: Any) -> int | None:
    """Check a number of bytes, such as `"8GiB"`. `"auto"` gives None."""
    if _is_word(value, "auto"):
        return None
    return _size(name, value, alternatives="'auto'")


def shuffle_window(name: str, value: Any) -> Any:
    if _is_word(value, "auto", "all"):
        return value
    return _size(name, value, alternatives="'auto' or 'all'")


def _size(name: str, value: Any, alternatives: str) -> int:
    try:
        return parse_size(value, name)
    except ConfigError as error:
        raise ConfigError(f"{error} It may also be {alternatives}.") from None


# Switches


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {shown(value)}.")
    return bool(value)


def shuffle(name: str, value: Any) -> Any:
    if _is_word(value, "once"):
        return value
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True, False or 'once', not {shown(value)}.")
    return bool(value)


# Classes


def _by_class(name: str, value: Any, check_entry: Check) -> dict[ClassName, Any]:
    """Check a dict that has an entry for each class."""
    is_dict = isinstance(value, Mapping)
    if not is_dict or not all(isinstance(key, str | numbers.Integral) for key in value):
        raise ConfigError(
            f"{name} must be a dict whose keys are classes, which are strings or integers: "
            f"{shown(value)}."
        )
    entries: dict[ClassName, Any] = {}
    for key, entry in value.items():
        class_name = tidied(str(key)) if isinstance(key, str) else int(key)
        entry = check_entry(f"{name}[{key!r}]", entry)
        if entries.setdefault(class_name, entry) != entry:
            raise ConfigError(
                f"{name} has different entries for {key!a} and another spelling of it. Names that "
                "differ only by outer space or Unicode normal form are one class, so give one "
                "entry."
            )
    return entries


def class_index_map(name: str, value: Any) -> dict[ClassName, int | None]:
    """Check a dict of indices, or a list of the classes in the order of their indices."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        if all(isinstance(entry, str | numbers.Integral | None) for entry in value):
            value = _indices_of_listed_classes(name, value)
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"{name} must be a list of classes, "
            f"or a dict of each class's index, not {shown(value)}."
        )
    return _by_class(name, value, optional(_class_index))


def _indices_of_listed_classes(name: str, classes: Any) -> dict[Any, int]:
    index_of = {}
    for index, class_name in enumerate(classes):
        if class_name in index_of:
            raise ConfigError(
                f"{name} lists the class {class_name!r} twice. A class has one index."
            )
        if class_name is not None:
            index_of[class_name] = index
    return index_of


def _class_index(name: str, value: Any) -> int:
    return integer(name, value, 0, otherwise=", or None")


def weight(name: str, value: Any) -> float:
    if getattr(value, "ndim", None) == 0:  # such as a loss, as a tensor
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= sys.float_info.max:
        raise ConfigError(
            f"{name} must be a weight, which is a finite number of 0 or more, not {shown(value)}."
        )
    return float(value)


def class_weights(name: str, value: Any) -> Any:
    if _is_word(value, "balanced"):
        return value
    if isinstance(value, str):
        raise ConfigError(f"{name} must be {{class: weight}} or 'balanced', not {shown(value)}.")
    weights = _by_class(name, value, weight)
    if not any(weights.values()):
        raise ConfigError(f"{name} must give some class a weight above 0.")
    return weights


# Code and files


def function(name: str, value: Any) -> Function | None:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be a function, not {shown(value)}.")
    checked: Function | None = value
    return checked


def function_or_one_by_class(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return _by_class(name, value, function)
    return function(name, value)


def sampler(name: str, value: Any) -> Any:
    if value is not None and not isinstance(value, BuiltInSampler):
        own_sampler.check(value)
    return value


def comm_driver(name: str, value: Any) -> Any:
    if isinstance(value, CommDriver) or _is_word(value, *drivers.NAMES):
        return value
    raise ConfigError(f"{name} must be 'queue', 'zmq' or a CommDriver object, not {shown(value)}.")


def writers(name: str, value: Any) -> tuple[H5Writer, ...]:
    if value is None:
        return ()
    listed = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(writer, H5Writer) for writer in listed):
        raise ConfigError(f"{name} must be a list of H5Writer objects, not {shown(value)}.")
    if len({writer.path for writer in listed}) < len(listed):
        raise ConfigError("Two writers have the same path. Give each a file of its own.")
    return listed


def folder(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a folder, not {shown(value)}.")
    return paths.to_write(value, name)
