"""`H5Source`: rows of HDF5 files."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined, nearest
from dataprovider.files import paths
from dataprovider.sources.hdf5.field import Field
from dataprovider.sources.hdf5.stored import origins
from dataprovider.sources.labels import ClassName
from dataprovider.sources.source import Part, Source

Fields = str | Field | Sequence[str | Field] | Mapping[str, str | Sequence[str] | Field]

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".nxs")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_GROUPS_AT_A_TIME = 256


class H5Source(Source):
    """Rows of HDF5 files.

    Args:
        path: A file, glob or folder, or a list of them. Matches come in natural order.
        fields: A dataset name, a list of names, or `{output name: dataset name or Field}`.
        groups: A glob or a list of names. Each match counts as a file, and `fields` are relative to it.
        class_name: The class of every row.
        label: Instead of `class_name`, a dataset name or `Field` with each row's class.
        split: A share such as `(0, 0.9)`, scattered over the data and the same for every seed.
        split_by: `"file"` keeps files and groups whole.
    """

    cacheable = True
    scan_cached = True

    def __init__(
        self,
        path: paths.Paths,
        fields: Fields,
        *,
        groups: str | Sequence[str] | None = None,
        class_name: ClassName | None = None,
        label: str | Field | None = None,
        split: Sequence[float] | None = None,
        split_by: str = "row",
    ) -> None:
        if not isinstance(label, str | Field | None):
            raise ConfigError(f"label must be a dataset name or a Field, not {label!r}.")
        label = Field(label) if isinstance(label, str) else label
        super().__init__(class_name=class_name, label=label, split=split, split_by=split_by)
        self.path = paths.absolute(path)
        self.fields = _named(fields)
        self.groups = None if groups is None else _group_names(groups)
        if label and (label.window or label.offset):
            raise ConfigError("A label takes no window or offset. Move the other fields instead.")
        self._masks = {f"{name}_mask": field for name, field in self.fields.items() if field.pad}
        if clashes := self._masks.keys() & self.fields.keys():
            raise ConfigError(f"pad adds a field named {min(clashes)!r}, so yours needs another name.")

    def __repr__(self) -> str:
        return f"H5Source({list(self.path)}, {self.fields}, groups={self.groups}, label={self.label})"

    def recipe(self) -> str:
        return repr(self)

    def _parallel(self) -> list[Field]:
        return [field for field in dict.fromkeys([*self.fields.values(), self.label]) if field and field.file]

    def locate(self) -> list[tuple[str, ...]]:
        """Each file, followed by its parallel files."""
        own = paths.expand(self.path, is_hdf5)
        columns = [own]
        for field in self._parallel():
            columns.append(paths.expand(field.file or (), is_hdf5))
            if len(columns[-1]) != len(own):
                raise ConfigError(
                    f"{field} has {len(columns[-1]):,} parallel files, but its source has {len(own):,} files. They "
                    "pair up in order, so there must be equally many."
                )
        return list(zip(*columns, strict=True))

    def divide(self, item: tuple[str, ...]) -> list[tuple[tuple[str, ...], Sequence[str | None]]]:
        if self.groups is None:
            return [(item, [None])]
        from dataprovider.sources.hdf5.open_files import match_groups

        groups = match_groups(item[0], self.groups)
        return [(item, groups[at : at + _GROUPS_AT_A_TIME]) for at in range(0, len(groups), _GROUPS_AT_A_TIME)]

    def scan(self, item: tuple[tuple[str, ...], Sequence[str | None]]) -> list[Part]:
        from dataprovider.sources.hdf5.scanning.parts import scan_part

        (path, *others), groups = item
        parallel = dict(zip(self._parallel(), others, strict=True))
        parts, errors = [], list[DataProviderError]()
        for group in groups:
            try:
                parts.append(scan_part(path, group, self.fields, self.label, parallel))
            except DataProviderError as error:
                errors.append(error)
            except (OSError, RuntimeError, KeyError, ValueError) as error:
                errors.append(DataError(f"{path} cannot be read, and may be corrupt: {error}"))
        if errors:
            raise combined(errors)
        return parts

    def nothing_found(self) -> ConfigError:
        from dataprovider.sources.hdf5 import open_files

        path, pattern = self.locate()[0][0], (self.groups or ("",))[0]
        offer = nearest(pattern, open_files.names_near(open_files.pool.file(path), pattern))
        return ConfigError(f"groups={pattern!r} matches nothing in {path}. {offer}")

    def filter(self, part: Part, function: Callable[..., Any]) -> Any:
        from dataprovider.sources.hdf5 import open_files
        from dataprovider.sources.hdf5.reading import boxes

        for origin in origins(part.key).values():
            for stored in origin.arrays:
                boxes.load_filters(stored)
        path = part.stamps[0].path
        file, group = open_files.pool.file(path), part.name[len(path) + 2 :]
        names = [name for field in self.fields.values() if not field.file for name in field.datasets]
        return (
            np.asarray(result) if hasattr(result := function(file[group] if group else file, names), "id") else result
        )

    @cached_property
    def _reading(self) -> ModuleType:
        from dataprovider.sources.hdf5.reading import fields

        return fields

    def read(self, part: Part, rows: Rows, fields: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in fields:
            if (info := part.fields[name]).varies:
                found[name] = self._reading.read_varying(self.fields[name], origins(part.key)[name], rows)
            else:
                found[name] = np.empty((len(rows), *info.shape), info.dtype)
                self.read_into(part, rows, {name: found[name]})
        return found

    def read_into(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        for name, target in out.items():
            if name in self._masks:
                stored = self._reading.stored_rows(self._masks[name], rows)
                target[...] = (stored >= 0) & (stored < part.n_rows)
            else:
                self._reading.read_fixed(self.fields[name], origins(part.key)[name], part.n_rows, rows, target)

    def prefetch(self, part: Part, rows: range, fields: Sequence[str]) -> None:
        for name in fields:
            if name in self.fields:
                self._reading.read_ahead(self.fields[name], origins(part.key)[name], part.n_rows, rows)


def is_hdf5(path: str) -> bool:
    """By its name, so that a damaged file is reported and not passed over, or else by its first bytes."""
    if path.lower().endswith(_SUFFIXES):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def _named(fields: Any) -> dict[str, Field]:
    if isinstance(fields, Mapping):
        pairs = list(fields.items())
    else:
        listed = list(fields) if isinstance(fields, list | tuple) else [fields]
        pairs = [(each.attribute or each.dataset if isinstance(each, Field) else each, each) for each in listed]
    if not pairs or not all(isinstance(name, str) for name, _ in pairs):
        raise ConfigError(
            f"fields must be a dataset name, a list of names, or {{output: dataset name or Field}}, not {fields!r}."
        )
    named = {name: each if isinstance(each, Field) else Field(each) for name, each in pairs}
    if len(named) < len(pairs):
        raise ConfigError(f"fields has a name twice: {fields!r}. Use a dict to give each a name of its own.")
    return named


def _group_names(groups: Any) -> tuple[str, ...]:
    names = (groups,) if isinstance(groups, str) else tuple(groups) if hasattr(groups, "__iter__") else ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"groups must be a glob or a list of names, not {groups!r}.")
    return tuple(map(str, names))
