"""Rows `[path, datasets, class_name, weight]`, which are short for a source and a weight."""

import os
from collections.abc import Mapping
from typing import Any

from dataprovider import checks
from dataprovider.errors import ConfigError, shown
from dataprovider.formats.arrays.array_file import is_npy
from dataprovider.samples.class_names import ClassName, tidied
from dataprovider.sources.arguments import checked_fields
from dataprovider.sources.arrays import ArraySource
from dataprovider.sources.hdf5 import H5Source
from dataprovider.sources.source import Source
from dataprovider.sources.text.source import TextSource, is_text
from dataprovider.sources.zarr import ZarrSource, is_zarr

_FORM = "a source such as H5Source(path, fields), or a row [path, datasets, class_name, weight]"


def resolve(given: Any, class_weights: Any) -> tuple[list[Source], Any]:
    """Return the sources, and `class_weights` with the weights of the rows added."""
    entries = given
    if not isinstance(given, list | tuple):
        entries = [given]
    elif given and isinstance(given[0], str | os.PathLike):
        entries = [given]  # It is one row, and no list of rows.
    if not entries:
        raise ConfigError(f"There are no sources. Give {_FORM}, or a list of them.")
    sources: list[Source] = []
    weights: dict[ClassName, float] = {}
    for entry in entries:
        if isinstance(entry, Source):
            sources.append(entry)
            continue
        if not isinstance(entry, list | tuple) or not 2 <= len(entry) <= 4:
            raise ConfigError(f"Each source must be {_FORM}, not {shown(entry)}.")
        path, datasets, class_name, weight = (*entry, None, None)[:4]
        source = _source_for(path, datasets, class_name)
        sources.append(source)
        add_weight(weights, source.class_name, weight)
    return sources, merge_weights(weights, class_weights)


def _source_for(path: Any, datasets: Any, class_name: Any) -> Source:
    kind = kind_of(path)
    if kind == "array":
        return ArraySource(one_array(path, datasets), datasets, class_name=class_name)
    if kind == "hdf5":
        return H5Source(path, datasets, class_name=class_name)
    if kind == "zarr":
        return ZarrSource(path, datasets, class_name=class_name)
    if datasets is None or callable(datasets):
        return TextSource(path, datasets, class_name=class_name)
    name = _one_name(
        datasets,
        f"{shown(path)} is read line by line, "
        "so it takes a parse function, or one name for the line",
    )
    return TextSource(path, lambda line: [{name: line}], class_name=class_name)


def one_array(path: Any, fields: Any) -> dict[str, Any]:
    """Return the `arrays` of a source with one path. Its array has the name that the fields use."""
    names = set()
    if fields is not None:
        names = {name for field in checked_fields(fields).values() for name in field.names_in_file}
    if len(names) != 1:
        raise ConfigError(
            f"{shown(path)} holds one array, so it takes one name for that, not {shown(fields)}."
        )
    return {names.pop(): path}


def _one_name(given: Any, rule: str) -> str:
    name = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if not isinstance(name, str):
        raise ConfigError(f"{rule}, not {shown(given)}.")
    return name


def kind_of(path: Any) -> str:
    """The kind of source that a file's name suggests."""
    name = str(path[0] if isinstance(path, list | tuple) and path else path)
    if is_zarr(name):
        return "zarr"
    return "array" if is_npy(name) else "text" if is_text(name) else "hdf5"


def add_weight(weights: dict[ClassName, float], class_name: ClassName | None, weight: Any) -> None:
    """Put a source's weight into `weights`, unless its class has another one there."""
    if weight is None:
        return
    if class_name is None:
        raise ConfigError(
            f"The weight {shown(weight)} belongs to no class. Give its source a class_name."
        )
    weight = checks.weight(f"The weight of {class_name!r}", weight)
    if weights.setdefault(class_name, weight) != weight:
        raise ConfigError(
            f"The class {class_name!r} has the weights {weights[class_name]:g} and {weight:g}. A "
            "weight is that of the whole class, so all that name it must agree."
        )


def merge_weights(weights: dict[ClassName, float], class_weights: Any) -> Any:
    """Join the weights of the sources with the option `class_weights`."""
    if not weights:
        return class_weights
    if class_weights is None:
        return weights
    if not isinstance(class_weights, Mapping):
        raise ConfigError(
            f"The sources have weights, and class_weights is {shown(class_weights)}. "
            "Give one or the other."
        )
    for name, weight in class_weights.items():
        add_weight(weights, tidied(name) if isinstance(name, str) else name, weight)
    return weights
