"""`H5Source`: rows of HDF5 files."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined, nearest, some
from dataprovider.files import paths
from dataprovider.sources.hdf5.field import Field
from dataprovider.sources.labels import ClassName
from dataprovider.sources.source import Part
from dataprovider.sources.stored_source import FlatRows, StoredSource

if TYPE_CHECKING:
    from dataprovider.sources.hdf5.open_files import OpenFiles

Fields = str | Field | Sequence[str | Field] | Mapping[str, str | Sequence[str] | Field]

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".nxs")
_GROUPS_AT_A_TIME = 256


class Piece(NamedTuple):
    """What one process scans at a time."""

    paths: tuple[str, ...]  # a file, followed by its parallel files
    groups: Sequence[str | None]
    n_groups: int  # in the whole file


class H5Source(StoredSource):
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
        masks = {f"{name}_mask" for name, field in self.fields.items() if field.pad}
        if clashes := masks & self.fields.keys():
            raise ConfigError(f"pad adds a field named {min(clashes)!r}, so yours needs another name.")

    def __repr__(self) -> str:
        return f"H5Source({list(self.path)}, {self.fields}, groups={self.groups}, label={self.label})"

    def recipe(self) -> str:
        return repr(self)

    def _parallel(self) -> list[Field]:
        return [field for field in dict.fromkeys([*self.fields.values(), self.label]) if field and field.file]

    def locate(self) -> list[tuple[str, ...]]:
        """Each file, followed by its parallel files."""
        parallel = self._parallel()
        columns = [paths.list_names(each or (), is_hdf5) for each in (self.path, *(each.file for each in parallel))]
        try:
            return paths.pair_up(columns)
        except ValueError:
            field, count = next(
                (a, len(b)) for a, b in zip(parallel, columns[1:], strict=True) if len(b) != len(columns[0])
            )
            raise ConfigError(
                f"{field} has {count:,} parallel files, but its source has {len(columns[0]):,} files. They pair up in "
                "order, so there must be equally many."
            ) from None

    def doubts(self) -> list[str]:
        reached: dict[tuple[object, str], set[int]] = {}  # the first and last stored rows, from a sample's own
        for field in self.fields.values():
            for name in field.datasets if field.attribute is None else ():
                ends = {field.offset, field.offset + (field.window or 1) - 1}
                reached.setdefault((field.file, name), set()).update(ends)
        overlaps = any(len(ends) > 1 for ends in reached.values())
        if not overlaps or self.split in (None, (0, 1)) or self.split_by != "row":
            return []
        return [
            f"The samples of {some(self.path, 1)} overlap through a window or an offset, and the split is by row. "
            "So the same stored rows are on both of its sides. Use split_by='range' or split_by='file'."
        ]

    @property
    def _files(self) -> "OpenFiles":
        from dataprovider.sources.hdf5.open_files import OpenFiles

        return self._resources.pool(OpenFiles)

    def divide(self, item: tuple[str, ...]) -> list[Piece]:
        if self.groups is None:
            return [Piece(item, [None], 1)]
        from dataprovider.sources.hdf5.open_files import match_groups

        groups = match_groups(self._files, item[0], self.groups)
        starts = range(0, len(groups), _GROUPS_AT_A_TIME)
        return [Piece(item, groups[start : start + _GROUPS_AT_A_TIME], len(groups)) for start in starts]

    def scan(self, item: Piece) -> list[Part]:
        from dataprovider.sources.hdf5.problems import explain
        from dataprovider.sources.hdf5.scanning.parts import scan_part

        path, *others = item.paths
        parallel = dict(zip(self._parallel(), others, strict=True))
        n_parts = self._resources.n_files * item.n_groups
        parts, errors = [], list[DataProviderError]()
        for group in item.groups:
            try:
                parts.append(
                    scan_part(
                        self._files, path, group, self.fields, label=self.label, parallel=parallel, n_parts=n_parts
                    )
                )
            except DataProviderError as error:
                errors.append(error)
            except (OSError, RuntimeError, KeyError, ValueError) as error:
                errors.append(DataError(f"{path} cannot be read: {explain(error)}"))
        if errors:
            raise combined(errors)
        return parts

    def nothing_found(self) -> ConfigError:
        from dataprovider.sources.hdf5.open_files import names_near

        path, pattern = self.locate()[0][0], (self.groups or ("",))[0]
        offer = nearest(pattern, names_near(self._files.file(path), pattern))
        return ConfigError(f"groups={pattern!r} matches nothing in {path}. {offer}")

    def filter(self, part: Part, function: Callable[..., Any]) -> Any:
        from dataprovider.sources.hdf5.reading.boxes import load_filters

        for origin in self._files.origins(part.key).values():
            if origin.dataset:
                load_filters(origin.dataset)
        path = part.stamps[0].path
        file, group = self._files.file(path), part.name[len(path) + 2 :]
        names = [name for field in self.fields.values() if not field.file for name in field.datasets]
        result = function(file[group] if group else file, names)
        return np.asarray(result) if hasattr(result, "id") else result

    def read_stored(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        from dataprovider.sources.hdf5.reading.rows import read_kept

        files = self._files
        for name, target in out.items():
            read_kept(files, files.origins(part.key)[name], rows, target)

    def read_varying(self, part: Part, rows: Rows, array: str) -> list[Any]:
        from dataprovider.sources.hdf5.reading.varying import read_varying

        return read_varying(self._files, self._files.origins(part.key)[array], rows)

    def read_flat(self, part: Part, rows: range, array: str) -> FlatRows:
        from dataprovider.sources.hdf5.reading.varying import read_flat

        return read_flat(self._files, self._files.origins(part.key)[array], rows)

    def prefetch(self, part: Part, rows: range, fields: Sequence[str]) -> None:
        from dataprovider.sources.hdf5.reading.read_ahead import read_ahead

        views = self.layout_of(part).views
        wanted = {(term.array, views[name].offset, views[name].length) for name in fields for term in views[name].terms}
        for array, offset, length in wanted:
            stored_rows = range(max(0, rows.start + offset), min(part.n_rows, rows.stop + offset + length - 1))
            read_ahead(self._files.origins(part.key)[array], stored_rows)


def is_hdf5(path: str) -> bool:
    """By its name, so that a damaged file is reported and not passed over, or else by its first bytes."""
    import h5py

    return path.lower().endswith(_SUFFIXES) or (os.access(path, os.R_OK) and bool(h5py.is_hdf5(path)))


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
