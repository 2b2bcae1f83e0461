"""`ArraySource`: rows of arrays and of .npy files."""

import copy
import mmap
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self

import numpy as np

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.errors import ConfigError, DataError, shown
from dataprovider.files import paths
from dataprovider.files.access import FileAccess
from dataprovider.files.pairs import check_pairs
from dataprovider.files.remote.options import StorageOptions
from dataprovider.files.urls import plain_path
from dataprovider.fingerprint import fingerprint_of
from dataprovider.memory import records
from dataprovider.memory.copying import as_bytes, take_rows
from dataprovider.samples import values
from dataprovider.samples.field import Field
from dataprovider.samples.label_arrays import categories_of, label_array
from dataprovider.samples.labels import ClassName, Labels
from dataprovider.samples.part import FieldInfo, Part
from dataprovider.samples.stored import Access, Box, Storage, StoredArray, StoredLayout, Term, View
from dataprovider.sources import label_fields, npy
from dataprovider.sources.npy import Npy
from dataprovider.sources.stored_source import StoredSource

_SAMPLED_ROWS = 8  # for the checksum


class ArraySource(StoredSource):
    """Rows of arrays. One in memory is copied once, as the provider starts, and all workers share that copy.

    Args:
        arrays: `{name: array or ".npy" path}`. Paths may be URLs, and globs, whose matches pair up in order.
        label: The name of one of the arrays, or another array with each row's class.
        storage_options: Passed to fsspec, for URLs.
    """

    cacheable = True

    def __init__(
        self,
        arrays: Mapping[str, Any],
        *,
        class_name: ClassName | None = None,
        label: Any = None,
        split: Sequence[Any] | None = None,
        split_by: str | Field | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(class_name=class_name, label=label, split=split, split_by=split_by)
        if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
            raise ConfigError(f"ArraySource takes {{name: array or '.npy' path}}, not {shown(arrays)}.")
        self._names, self.storage_options = list(arrays), StorageOptions.checked(storage_options)
        self._paths = {name: paths.absolute(path) for name, each in arrays.items() if (path := _path_of(each))}
        in_memory = {name: array for name, array in arrays.items() if name not in self._paths}
        # An array of numbers or text keeps neither of these.
        self._label_categories: list[ClassName] = []
        self._is_label_missing: Mask | None = None
        if isinstance(label, str) and label in in_memory:
            self._label_categories = categories_of(in_memory[label])
            in_memory[label], self._is_label_missing = _without_missing(in_memory[label])
        self._arrays = {name: _in_memory(name, array) for name, array in in_memory.items()}

    def _arguments(self) -> dict[str, Any]:
        given = self._arrays | {name: paths.as_given(own) for name, own in self._paths.items()}
        return {"arrays": {name: given[name] for name in self._names}}

    def recipe(self) -> str:
        contents = [self._arrays, self.label]
        if self._label_categories or self._is_label_missing is not None:
            contents += [self._label_categories, self._is_label_missing]
        return f"ArraySource({self._names}, {self._paths}, {fingerprint_of(contents)})"

    def _what_is_read(self) -> str | None:
        if len(self._names) == 1:
            return "the array"
        if self._arrays:
            return None  # What is in memory may differ.
        return f"the arrays {self._names}"

    def _given_paths(self) -> list[str]:
        return [path for own in self._paths.values() for path in own]

    def locate(self) -> list[dict[str, str]]:
        files = {name: self._access.list_names(own, is_npy) for name, own in self._paths.items()}
        paired = None
        with suppress(ValueError):
            paired = paths.pair_up(list(files.values()))
        if paired is None or (len(paired) > 1 and self._arrays):
            counts = {name: len(files.get(name, [name])) for name in self._names}
            raise ConfigError(f"The arrays of an ArraySource pair up in order, but their numbers differ: {counts}.")
        are_listed = all(len(self._paths[name]) == len(files[name]) for name in files)
        for number in range(1, len(files)):
            check_pairs([(names[0], names[number]) for names in paired], are_listed=are_listed)
        return [dict(zip(files, names, strict=True)) for names in paired] or [{}]

    def scan(self, item: dict[str, str]) -> list[Part]:
        key = {name: npy.examine(self._access, path) for name, path in item.items()}
        part = Part(next(iter(item.values()), "<arrays>"), 0, {}, key, stamps=tuple(own.stamp for own in key.values()))
        arrays: dict[str, Array | Npy] = {name: key.get(name) or self._arrays[name] for name in self._names}
        if len(set((counts := {name: array.shape[0] for name, array in arrays.items()}).values())) > 1:
            raise DataError(f"{part.name}: the arrays of a source need the same number of rows, and have {counts}.")
        part.n_rows = counts[self._names[0]]
        sampled = np.arange(0, part.n_rows, max(1, part.n_rows // _SAMPLED_ROWS))[:_SAMPLED_ROWS]
        for name in sorted(arrays):
            part.checksum = zlib.crc32(self._rows(part, name, sampled).tobytes(), part.checksum)
        accesses = {name: _access_to(array) for name, array in arrays.items()}
        for name, array in arrays.items():
            part.fields[name] = FieldInfo(
                values.delivered(array.dtype), array.shape[1:], None, accesses[name] == "by block"
            )
        part.storage = _storage(part, arrays, accesses)
        return [part]

    def labels(self, part: Part) -> Labels | None:
        labels = super().labels(part)
        if labels is not None and self._label_categories:
            return labels.with_categories(self._label_categories)
        return labels

    def _read_label(self, part: Part, rows: Rows, fields: Sequence[str]) -> Mapping[str, Any]:
        labels = self.read(part, rows, fields)[self.label]
        if self._is_label_missing is not None:
            labels = np.ma.masked_array(labels, self._is_label_missing[rows])
        return {self.label: labels}

    def frozen(self) -> Self:
        own = copy.copy(self)
        own._arrays = {name: array.copy() for name, array in self._arrays.items()}
        return own

    def _at_hand(self, part: Part, name: str, wanted: int) -> Array | None:
        """None if it is remote."""
        if name in self._arrays:
            return self._arrays[name]
        file: Npy = part.key[name]
        return None if file.stamp.is_remote else file.mapped(self._access, wanted)

    def _rows(self, part: Part, name: str, rows: Rows | range) -> Array:
        array = part.key.get(name) or self._arrays[name]
        self.read_stored(part, rows, {name: (out := np.zeros((len(rows), *array.shape[1:]), array.dtype))})
        return out

    def read_stored(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        for name, target in out.items():
            if (array := self._at_hand(part, name, target.nbytes)) is None:
                part.key[name].read(self._access, rows, target)
            elif isinstance(rows, range):
                target[...] = array[rows.start : rows.stop]
            elif array.flags.c_contiguous and target.size:
                take_rows(as_bytes(array), rows, target)
            else:
                target[...] = array[rows]

    def prefetch(self, part: Part, rows: range, fields: Sequence[str]) -> None:
        for name in part.key.keys() & fields:
            if not part.key[name].stamp.is_remote:
                part.key[name].will_read(self._access, rows)

    def will_read(self, part: Part, wanted: Sequence[tuple[str, Box]]) -> None:
        for name, box in wanted:
            if name in part.key and part.key[name].stamp.is_remote:
                part.key[name].will_read(self._access, box[0])

    def filter(self, part: Part, function: Callable[..., Any]) -> Any:
        def load(name: str) -> Array:
            return self._rows(part, name, range(part.n_rows)) if (own := self._at_hand(part, name, 0)) is None else own

        arrays = _OnDemand(self._names, load) if self._has_urls else {name: load(name) for name in self._names}
        return function(arrays, list(self._names))


class _OnDemand(Mapping[str, Array]):
    """Only the arrays that a filter looks at are fetched."""

    def __init__(self, names: list[str], load: Callable[[str], Array]) -> None:
        self._names, self._load = names, cache(load)

    def __getitem__(self, name: str) -> Array:
        return self._load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _access_to(array: Array | Npy) -> Access:
    if not isinstance(array, Npy):
        return "by part"
    return "by block" if array.fortran or array.stamp.is_remote else "in place"


def _storage(part: Part, arrays: Mapping[str, Array | Npy], accesses: Mapping[str, Access]) -> Storage:
    layout, extents = StoredLayout({}, {}), {}
    for name, array in arrays.items():
        layout.arrays[name] = StoredArray(array.dtype, array.shape[1:], "fixed", accesses[name])
        layout.views[name] = View((Term(name),), part.fields[name].dtype, array.shape[1:])
        if isinstance(array, Npy) and accesses[name] == "in place":
            extents[name] = np.array([0, part.stamps.index(array.stamp), array.offset], np.int64).tobytes()
    return Storage(records.encode(layout), extents)


def is_npy(path: str) -> bool:
    return plain_path(path).endswith(".npy")


def _path_of(value: Any) -> Any:
    if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode != "c":
        # From np.load(mmap_mode=...). It may be larger than memory, so the workers map the file themselves.
        path = str(value.filename)
        same = path.endswith(".npy") and npy.examine(FileAccess(), path)[1:4] == (
            value.offset,
            value.dtype,
            value.shape,
        )
        return path if same else None
    if isinstance(value, list | tuple) and value:
        return (
            value
            if all(isinstance(each, os.PathLike) or (isinstance(each, str) and is_npy(each)) for each in value)
            else None
        )
    return value if isinstance(value, str | os.PathLike) else None


def _without_missing(given: Any) -> tuple[Any, Mask | None]:
    """Return labels with "" or NaN for the missing ones, and which those are, if there are any."""
    try:
        labels = label_array(given)
    except ValueError:
        return given, None  # `_in_memory` says what is wrong.
    if not values.has_masked_values(labels):
        return given, None
    return label_fields.filled(labels), np.ma.getmaskarray(labels).copy()


def _in_memory(name: str, value: Any) -> Array:
    try:
        array = values.as_array(value)
    except ValueError as error:
        raise ConfigError(f"ArraySource: {name!r} makes no array: {error}") from None
    if not array.ndim:
        raise ConfigError(f"ArraySource: {name!r} is a single value, and has no rows.")
    return np.ascontiguousarray(array)
