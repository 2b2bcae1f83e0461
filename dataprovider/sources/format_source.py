"""`FormatSource`: rows of files in any format that describes arrays and reads boxes of them."""

import itertools
import os
from collections.abc import Callable, KeysView, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined, nearest, shown, some
from dataprovider.files import paths
from dataprovider.files.access import FileAccess
from dataprovider.files.pairs import check_pairs
from dataprovider.files.remote.options import StorageOptions
from dataprovider.files.urls import is_url
from dataprovider.fingerprint import fingerprint_of
from dataprovider.formats.format import Format, GroupAddress
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.samples import masks, overlaps
from dataprovider.samples.field import Field
from dataprovider.samples.label_arrays import categories_of, label_array
from dataprovider.samples.labels import ClassName, Labels
from dataprovider.samples.origins import read as origins
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.origins.origin import Origin
from dataprovider.samples.origins.read_ahead import read_ahead
from dataprovider.samples.part import Part
from dataprovider.samples.planning import given_labels
from dataprovider.samples.planning.examiner import names_near
from dataprovider.samples.planning.group_matches import match_groups, refuse_if_it_has_data
from dataprovider.samples.planning.groups import (
    check_keys,
    checked_groups,
    has_key,
    with_keys_of,
    without_linked_repeats,
)
from dataprovider.samples.planning.lookalikes import Lookalikes
from dataprovider.samples.planning.parts import Wanted
from dataprovider.samples.planning.series import concatenated
from dataprovider.samples.split import shares_of
from dataprovider.samples.stored import Box, FlatRows
from dataprovider.sources.source import is_ours
from dataprovider.sources.stored_source import StoredSource

Fields = str | Field | Sequence[str | Field] | Mapping[str, str | Sequence[str] | Field]

_GROUPS_AT_A_TIME, _REMOTE_GROUPS_AT_A_TIME = 256, 32
_MAX_PIECES = 64  # of a local file


class Piece(NamedTuple):
    """What one process scans at a time."""

    paths: tuple[str, ...]  # a file, followed by its parallel files
    groups: Sequence[tuple[str | None, GroupAddress | None]]
    n_groups: int  # in the whole file


class FormatSource(StoredSource):
    """Rows of files in one format. It takes the arguments of `H5Source`, and every `Field`.

    A subclass only names its format: a subclass of `dataprovider.formats.Format`.

    Example:
        class NpzSource(FormatSource):
            format = NpzFormat
    """

    format: Callable[[FileAccess], Format]
    cacheable = True

    def __init__(
        self,
        path: paths.Paths,
        fields: Fields,
        *,
        groups: str | Sequence[str] | None = None,
        stride: int | Sequence[int] = 1,
        concatenate: bool = False,
        class_name: ClassName | None = None,
        label: Any = None,
        split: Sequence[Any] | None = None,
        split_by: str | Field | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(class_name=class_name, label=_checked_label(label), split=split, split_by=split_by)
        self.path, self.storage_options = paths.absolute(path), StorageOptions.checked(storage_options)
        self._label_categories = categories_of(label)
        self.fields = _named(fields)
        self.groups = None if groups is None else checked_groups(groups)
        self.stride, self.concatenate = _checked_stride(stride), concatenate
        if not isinstance(concatenate, bool):
            raise ConfigError(f"concatenate must be True or False, not {shown(concatenate)}.")
        if any(isinstance(each, Field) and each.moves for each in (self.label, split_by)):
            raise ConfigError("A label or a split_by takes no window or offset. Move the other fields instead.")
        masks = {f"{name}_mask" for name, field in self.fields.items() if field.pad}
        if clashes := masks & self.fields.keys():
            raise ConfigError(f"pad adds a field named {min(clashes)!r}, so yours needs another name.")
        presences = {f"{name}_present" for name, field in self.fields.items() if field.default is not None}
        if clashes := presences & self.fields.keys():
            raise ConfigError(f"default adds a field named {min(clashes)!r}, so yours needs another name.")
        if self.groups:
            check_keys(self._every_field, self.groups)

    def _arguments(self) -> dict[str, Any]:
        plain = all(field == Field(name) for name, field in self.fields.items())
        return {
            "path": paths.as_given(self.path),
            "fields": list(self.fields) if plain else self.fields,
            "groups": self.groups and paths.as_given(self.groups),
            "stride": None if self.stride == 1 else self.stride,
            "concatenate": self.concatenate,
        }

    def _what_is_read(self) -> str:
        described = []
        for name, field in sorted(self.fields.items()):
            field = field._with(dtype=None)
            if field.file and not self.concatenate:
                field = field._with(file=("a parallel file",))  # A part's stamps tell which.
            if self.groups is None and isinstance(field.dataset, str):
                field = field._with(dataset=field.dataset.lstrip("/"))
            described.append((name, field))
        return repr(described)

    def recipe(self) -> str:
        label = self.label if isinstance(self.label, Field | None) else fingerprint_of(self.label)
        options = {"groups": self.groups, "stride": self.stride, "concatenate": self.concatenate, "label": label}
        given = [
            f"{name}={value}" for name, value in options.items() if value not in (None, False) and str(value) != "1"
        ]
        given += [f"categories={self._label_categories}"] if self._label_categories else []
        given += [f"split_by={self.split_by}"] if isinstance(self.split_by, Field) else []
        return f"{self._class_with_format.__name__}({', '.join([str(list(self.path)), str(self.fields), *given])})"

    @property
    def _class_with_format(self) -> type:
        return next(kind for kind in type(self).__mro__ if "format" in vars(kind))

    @property
    def scan_cached(self) -> bool:  # type: ignore[override]
        """A user's function or format may depend on files and code that the cache knows nothing of."""
        has_functions = any(map(callable, [self.label, *(field.row_splits for field in self._every_field)]))
        return is_ours(self._class_with_format) and not has_functions

    @property
    def _every_field(self) -> list[Field]:
        return [each for each in [*self.fields.values(), self.label, self.split_by] if isinstance(each, Field)]

    @property
    def _wanted(self) -> Wanted:
        label, split_by = (each if isinstance(each, Field) else None for each in (self.label, self.split_by))
        return Wanted(fields=self.fields, label=label, split_by=split_by, stride=self.stride)

    def _parallel(self) -> list[Field]:
        return [field for field in dict.fromkeys(self._every_field) if field.file]

    def _given_paths(self) -> list[str]:
        return [*self.path, *(path for field in self._parallel() for path in field.file or ())]

    def locate(self) -> list[tuple[str, ...]]:
        """Each file, followed by its parallel files."""
        own, columns = self._format.list_files(self.path), {}
        for field in self._parallel():
            names = self._format.list_files(field.file or ())
            is_for_all = len(names) == 1 and (field.sample_axis is None or field.attribute is not None)
            columns[field] = names * len(own) if is_for_all else names
        try:
            paired = paths.pair_up([own, *columns.values()])
        except ValueError:
            field = next(field for field, names in columns.items() if len(names) != len(own))
            raise ConfigError(
                f"{field} has {len(columns[field]):,} parallel files, but its source has {len(own):,} files. They pair "
                "up in order, so there must be equally many. One file for all needs sample_axis=None."
            ) from None
        for number, field in enumerate(columns, 1):
            pairs = [(files[0], files[number]) for files in paired]
            check_pairs(pairs, are_listed=len(self.path) == len(field.file or ()) == len(own))
        return paired

    @property
    def _context(self) -> ReadContext:
        access = self._access
        return self._resources.pool((self.format, access), lambda: ReadContext(self.format(access)))

    @property
    def _format(self) -> Format:
        return self._context.format

    # The scan

    def divide(self, item: tuple[str, ...]) -> list[Piece]:
        if self.groups is None:
            return [Piece(item, [(None, None)], 1)]
        with self._format.checked():
            groups = list(match_groups(self._format, item[0], self.groups).items())
            if not groups:
                refuse_if_it_has_data(self._format, item[0], self.groups)
        step = _REMOTE_GROUPS_AT_A_TIME if is_url(item[0]) else max(_GROUPS_AT_A_TIME, len(groups) // _MAX_PIECES)
        return [Piece(item, groups[start : start + step], len(groups)) for start in range(0, len(groups), step)]

    def scan(self, item: Piece) -> list[Part]:
        path, *others = item.paths
        parallel, wanted = dict(zip(self._parallel(), others, strict=True)), self._wanted
        keyed = any(map(has_key, self._every_field))
        format = self._format
        format.n_parts = self._resources.n_files * item.n_groups
        groups = Lookalikes(self._context, path, wanted)
        parts = []
        errors: list[DataProviderError] = []
        for group, address in item.groups:
            for_group = with_keys_of(group, self.groups or ()) if keyed and group else None
            try:
                with format.checked():
                    part = groups.scan(group, for_group, parallel)
                part.group_address = address
                parts.append(part)
            except DataProviderError as error:
                errors.append(error)
            except READ_ERRORS as error:
                errors.append(DataError(f"{path} cannot be read: {format.explain(error)}"))
        if errors:
            raise combined(errors)
        return parts

    def labels(self, part: Part) -> Labels | None:
        """Those of a field come with the scan, and an array is cut up by `join`."""
        if not callable(self.label):
            return None
        with self._format.checked():
            return given_labels.from_function(self.label, self._node(part.name, part), part)

    def join(self, parts: list[Part]) -> list[Part]:
        parts = without_linked_repeats(parts)
        if isinstance(self.label, np.ndarray):
            parts = given_labels.from_array(self.label, self._label_categories, parts)
        if self.concatenate and len(parts) > 1 and any(part.n_rows for part in parts):
            series = concatenated(parts, self._wanted)
            cuts = [(part.overlapping_cuts, row) for part, (_, row) in zip(parts, series.members, strict=True)]
            series.overlapping_cuts = overlaps.join_cuts(cuts)
            parts = [series]
        on_grid = [given_labels.for_samples(part) if part.grid else part for part in parts]
        if any(part.n_rows for part in parts) and not any(part.n_rows for part in on_grid):
            shapes = some(list({part.grid.shape: None for part in parts if part.grid}), 3)
            raise ConfigError(f"No sample of {self!r} fits a grid of the shape {shapes}. Use a smaller window, or pad.")
        if shares_of(self.split) and not self._split_by_was_given:
            self._refuse_overlap(on_grid)
        return on_grid

    def _refuse_overlap(self, parts: list[Part]) -> None:
        fields = self._every_field
        for part in parts:
            if overlaps.samples_overlap(part, fields):
                raise ConfigError(
                    f"The samples of {part.name} overlap through a window, an offset or row_splits, so a split by row "
                    "would put the same stored values on both of its sides. Add split_by='range' for a stretch of "
                    "each file, or split_by='file' for whole files or groups. split_by='row' accepts the overlap."
                )

    def nothing_found(self) -> ConfigError:
        path, pattern = self.locate()[0][0], (self.groups or ("",))[0]
        with self._format.checked():
            offer = nearest(pattern, names_near(self._format.open(path), pattern))
        return ConfigError(f"groups={pattern!r} matches nothing in {path}. {offer}")

    def _node(self, name: str, part: Part) -> Any:
        """The file or group of a part, or of one member of a series, ready for a user's function to read."""
        self._access.expect(part.stamps if not part.members or name == part.members[0][0] else ())
        path = name if self.groups is None else _path_in(name, part)
        root = self._format.open(path)
        group = name[len(path) + 2 :]
        return root[group].native if group else root.native

    def filter(self, part: Part, function: Callable[..., Any]) -> Any:
        return self._call_filter(part.name, part, function)

    def _call_filter(self, name: str, part: Part, function: Callable[..., Any]) -> Any:
        names = [name for field in self.fields.values() if not field.file for name in field.datasets]
        with self._format.checked():
            result = function(self._node(name, part), names)
            return np.asarray(result) if hasattr(result, "chunks") else result

    def filter_mask(self, part: Part, function: Callable[..., Any]) -> Mask:
        """Each file of a series is asked by itself."""
        edges = [*([first for _, first in part.members] or [0]), part.grid.shape[0] if part.grid else part.n_rows]
        pieces = []
        for (name, _), (start, stop) in zip(part.members or [(part.name, 0)], itertools.pairwise(edges), strict=True):
            if start == stop:
                continue
            result = self._call_filter(name, part, function) if part.members else self.filter(part, function)
            if part.grid:
                shape = (stop - start, *part.grid.shape[1:])
                pieces.append(masks.of_starts(result, name, part.grid.starts_within(start, stop), shape))
            else:
                short = max(array.short[0] for array in self.layout_of(part).arrays.values())
                pieces.append(masks.of_rows(result, name, stop - start, stop - start - short))
        mask = np.concatenate(pieces)
        return part.grid.for_samples(mask, by_start=True) if part.grid else mask

    # Reading

    def _origin(self, part: Part, array: str) -> Origin:
        return self._context.origins(part.key)[array]

    def read_stored(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        for name, target in out.items():
            origins.read_rows(self._context, self._origin(part, name), rows, target)

    def read_box(self, part: Part, box: Box, array: str, out: Array) -> None:
        origins.read_box(self._context, self._origin(part, array), box, out)

    def read_varying(self, part: Part, rows: Rows, array: str) -> list[Any]:
        return origins.read_varying(self._context, self._origin(part, array), rows)

    def read_flat(self, part: Part, rows: Rows | range, array: str) -> FlatRows:
        return origins.read_flat(self._context, self._origin(part, array), rows)

    def prefetch(self, part: Part, rows: range, fields: Sequence[str]) -> None:
        views, ends = self.layout_of(part).views, np.array([rows[0], rows[-1]])
        first, last = (part.grid.starts(ends) if part.grid else ends[:, None]).tolist()
        lengths = part.grid.shape if part.grid else (part.n_rows,)
        drawn_on = {
            (term.array, views[name].reaches, views[name].short) for name in fields for term in views[name].terms
        }
        wanted = []
        for array, reaches, short in drawn_on:
            box = tuple(
                range(max(0, a + reach.offset), min(length - less, b + reach.last + 1))
                for a, b, reach, length, less in zip(first, last, reaches, lengths, short, strict=False)
            )
            wanted.append((self._origin(part, array), box))
        read_ahead(self._format, wanted, remote=False)

    def will_read(self, part: Part, wanted: Sequence[tuple[str, Box]]) -> None:
        read_ahead(self._format, [(self._origin(part, array), box) for array, box in wanted], remote=True)


def _path_in(name: str, part: Part) -> str:
    """Return the start of `path::group`. Both of those may have "::" in them, but the stamps tell."""
    # The stamp of a format whose files are folders is that of a file within.
    stamped = {stamp.path for stamp in part.stamps}
    stamped |= {path.rpartition("/")[0] for path in stamped}
    starts = itertools.accumulate(name.split("::"), "{}::{}".format)
    return next(start for start in starts if start in stamped)


def _checked_label(label: Any) -> Any:
    if isinstance(label, str | bytes):
        return Field(os.fsdecode(label))
    if label is None or isinstance(label, Field) or callable(label):
        return label
    try:
        array = label_array(label)
    except ValueError as error:
        raise ConfigError(f"label makes no array: {error}.") from None
    if not array.ndim:
        raise ConfigError(f"label must be a dataset name, a Field, an array or a function, not {shown(label)}.")
    return array


def _checked_stride(stride: Any) -> int | tuple[int, ...]:
    numbers = np.asarray(stride if isinstance(stride, int | np.integer | list | tuple | np.ndarray) else None)
    if numbers.dtype.kind not in "iu" or numbers.ndim > 1 or not numbers.size or numbers.min() < 1:
        raise ConfigError(f"stride must be 1 or more, or one such number for each sample axis, not {shown(stride)}.")
    return tuple(numbers.tolist()) if numbers.ndim else int(numbers)


def _named(fields: Any) -> dict[str, Field]:
    if isinstance(fields, Mapping):
        pairs = list(fields.items())
    else:
        given = list(fields) if isinstance(fields, list | tuple | KeysView) else [fields]
        listed = [os.fsdecode(each) if isinstance(each, bytes) else each for each in given]
        pairs = [(each.attribute or each.dataset if isinstance(each, Field) else each, each) for each in listed]
    if stacks := [name for name, _ in pairs if isinstance(name, tuple)]:
        raise ConfigError(f"A Field that stacks {shown(stacks[0])} needs a name: fields={{'x': Field(...)}}.")
    if not pairs or not all(isinstance(name, str) for name, _ in pairs):
        raise ConfigError(
            f"fields must be a dataset name, a list of names, or {{output: dataset name or Field}}, not "
            f"{shown(fields)}."
        )
    named = {name: each if isinstance(each, Field) else Field(each) for name, each in pairs}
    if len(named) < len(pairs):
        raise ConfigError(f"fields has a name twice: {shown(fields)}. Use a dict to give each a name of its own.")
    return named
