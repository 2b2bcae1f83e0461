"""Config files: the keys of `DataProvider`, and one `[[sources]]` table for each source."""

import importlib
import inspect
import io
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from dataprovider.comm import drivers
from dataprovider.config import specifications
from dataprovider.config.modules import import_beside
from dataprovider.errors import ConfigError, nearest, shown
from dataprovider.files.paths import PathLike, absolute
from dataprovider.files.urls import is_url
from dataprovider.options import OPTIONS
from dataprovider.samples.field import Field
from dataprovider.samples.labels import ClassName
from dataprovider.sources.arrays import ArraySource
from dataprovider.sources.dataset import DatasetSource
from dataprovider.sources.hdf5 import H5Source
from dataprovider.sources.source import Source
from dataprovider.sources.store.store import SampleStore
from dataprovider.sources.text.source import TextSource
from dataprovider.sources.zarr import ZarrSource
from dataprovider.text import encoding_of
from dataprovider.writing.writer import H5Writer

VERSION = 1


def _stored(
    folder: str,
    name: str,
    ragged: Any = None,
    longest_first: bool = False,
    class_name: Any = None,
    label: Any = None,
    split: Any = None,
    split_by: str | None = None,
) -> Source:
    common = dict(class_name=class_name, label=label, split=split, split_by=split_by)
    return SampleStore(folder).source(name, ragged=ragged, longest_first=longest_first, **common)


_KINDS: dict[str, Callable[..., Source]] = {
    "hdf5": H5Source,
    "zarr": ZarrSource,
    "array": ArraySource,
    "dataset": DatasetSource,
    "text": TextSource,
    "store": _stored,
}
_TELLING_KEYS = {"arrays": "array", "dataset": "dataset", "folder": "store", "parse": "text"}


def load(path: PathLike, overrides: Mapping[str, Any]) -> tuple[list[Source], dict[str, Any]]:
    """Return the sources and the options in a file. `overrides` replace options, and may name code as the file does."""
    if is_url(name := absolute(path, "A config")[0]):
        raise ConfigError(f"A config must be a local TOML file, not {name}. `dataprovider inspect --config` makes one.")
    file = Path(name)
    try:
        return _Reader(file.parent).provider(_parse(file), overrides)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error.__cause__


def _parse(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
    except OSError as error:
        offer = nearest(file.name, os.listdir(file.parent)) if file.parent.is_dir() and not file.exists() else ""
        raise ConfigError(f"{error.strerror}. {offer}".strip()) from None
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        cure = " Write paths with backslashes in 'single quotes'." if "\\" in text else ""
        raise ConfigError(f"this is not valid TOML: {error}.{cure}") from None


class _Reader:
    """Turns parsed tables into sources and options. Paths and modules are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def provider(self, table: dict[str, Any], overrides: Mapping[str, Any]) -> tuple[list[Source], dict[str, Any]]:
        if (version := table.pop("version", VERSION)) != VERSION:
            raise ConfigError(f"it has version = {version!r}, and this release reads version {VERSION}.")
        _known(table, ["sources", *OPTIONS], "")
        entries = table.pop("sources", None)
        if not isinstance(entries, list) or not entries or not all(isinstance(each, dict) for each in entries):
            raise ConfigError("it needs one [[sources]] table for each source, with double brackets.")
        sources, weights = [], dict[ClassName, float]()
        for number, entry in enumerate(entries, 1):
            try:
                weight = entry.pop("weight", None)
                sources.append(self._source(entry))
                specifications.add_weight(weights, sources[-1].class_name, weight)
            except ConfigError as error:
                raise ConfigError(f"[[sources]] number {number}: {error}") from error.__cause__
        table = {key: value for key, value in table.items() if key not in overrides}
        for key, value in table.items():
            if key == "filter_function" and isinstance(value, dict):
                table[key] = {name: self._named(key, each) for name, each in value.items()}
            elif key.endswith("_function"):
                table[key] = self._named(key, value)
            elif key == "disk_cache":
                table[key] = self._path(value)
            elif key == "writers":
                if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
                    raise ConfigError("it needs one [[writers]] table for each writer, with double brackets.")
                table[key] = [self._build(H5Writer, each) for each in value]
            elif key == "comm_driver" and value not in drivers.NAMES and ":" in str(value):
                table[key] = self._named(key, value)()
        table["class_weights"] = specifications.merge_weights(weights, table.get("class_weights"))
        if isinstance(indices := table.get("class_index_map"), dict):
            table["class_index_map"] = {name: _none_or(index) for name, index in indices.items()}
        for key, value in overrides.items():
            table[key] = self._override(key, value)
        return sources, table

    def _override(self, key: str, value: Any) -> Any:
        """A keyword is a Python value already, unless it is the name of some code."""
        if key == "filter_function" and isinstance(value, Mapping):
            return {name: self._override(key, function) for name, function in value.items()}
        if not isinstance(value, str) or key not in OPTIONS:
            return value
        if key.endswith("_function"):
            return self._named(key, value)
        if key == "comm_driver" and ":" in value:
            return self._named(key, value)()
        return value

    def _source(self, table: dict[str, Any]) -> Source:
        telling = next((kind for key, kind in _TELLING_KEYS.items() if key in table), None)
        kind = table.pop("kind", telling or specifications.kind_of(self._path(table.get("path"))))
        if kind == "array" and "path" in table:
            table["arrays"] = specifications.one_array(table.pop("path"), table.pop("fields", None))
        if not isinstance(kind, str) or kind not in _KINDS:
            raise ConfigError(f"there is no kind {kind!r}. {nearest(kind, _KINDS)}")
        if isinstance(fields := table.get("fields"), dict):
            table["fields"] = {name: self._field(each, name) for name, each in fields.items()}
        elif isinstance(fields, list):
            table["fields"] = [self._field(each) for each in fields]
        if kind in ("hdf5", "zarr") and isinstance(label := table.get("label"), str) and self._names_a_function(label):
            table["label"] = self._named("label", label)
        for key in table.keys() & {"label", "split_by"}:
            table[key] = self._field(table[key])
        if kind == "dataset" and "dataset" in table:
            found = self._named("dataset", table["dataset"])
            table["dataset"] = found() if inspect.isclass(found) or inspect.isfunction(found) else found
        source: Source = self._build(_KINDS[kind], table, ["kind", "weight"])
        return source

    def _field(self, value: Any, name: str | None = None) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value.keys() & {"sample_axis", "window"}:
            value[key] = list(map(_none_or, value[key])) if isinstance(value[key], list) else _none_or(value[key])
        if isinstance(splits := value.get("row_splits"), str) and self._names_a_function(splits):
            value["row_splits"] = self._named("row_splits", splits)
        return self._build(Field, ({"dataset": name} if name else {}) | value)

    def _build(self, make: Callable[..., Any], table: dict[str, Any], also: Iterable[str] = ()) -> Any:
        parameters = inspect.signature(make).parameters
        _known(table, [*parameters, *also], " Options of the provider go above the first table.")
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in table:
                raise ConfigError(f"the key {name!r} is missing.")
        return make(**{key: self._value(key, value) for key, value in table.items()})

    def _value(self, key: str, value: Any) -> Any:
        if key in ("path", "file", "folder"):
            return self._path(value)
        if key == "arrays" and isinstance(value, dict):
            return {name: self._path(each) for name, each in value.items()}
        if key in ("parse", "pre_write_function"):
            return self._named(key, value)
        return value

    def _path(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._path(each) for each in value]
        is_local = isinstance(value, str) and value and not is_url(value)
        return self._folder / os.path.expanduser(value) if is_local else value

    def _names_a_function(self, text: str) -> bool:
        """Where a dataset's name may stand as well, which can have a colon too."""
        if not re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", text):
            return False
        top = re.split("[.:]", text)[0]
        importlib.invalidate_caches()
        return bool(PathFinder.find_spec(top, [str(self._folder)]) or top in sys.modules or PathFinder.find_spec(top))

    def _named(self, key: str, name: Any) -> Any:
        """The object called `"module:name"`. The module may lie beside the config file."""
        module, _, attribute = str(name).partition(":")
        if not (isinstance(name, str) and module and attribute):
            raise ConfigError(f'{key} must be written "module:name", not {shown(name)}.')
        try:
            found = import_beside(self._folder, module)
        except Exception as error:
            raise ConfigError(f"{key}: cannot import {module!r}: {error!r}") from error
        try:
            return reduce(getattr, attribute.split("."), found)
        except AttributeError:
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ConfigError(f"{key}: {module!r} has no {attribute!r}. {nearest(attribute, public)}") from None


def _none_or(value: Any) -> Any:
    """TOML has no None."""
    return None if value in ("none", "None") else value


def _known(table: Mapping[str, Any], valid: list[str], misplaced: str) -> None:
    for key in table:
        if key not in valid:
            offer = misplaced if key in OPTIONS else f" {nearest(key, valid)}"
            raise ConfigError(f"there is no key {key!r} here.{offer}")
