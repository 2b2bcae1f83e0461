"""`ArraySource`: rows of arrays and of .npy files."""

import copy
import errno
import mmap
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError, DataError, shown
from dataprovider.files import maps, paths
from dataprovider.files.stamps import Stamp
from dataprovider.fingerprint import fingerprint_of
from dataprovider.memory.copying import as_bytes, take_rows
from dataprovider.sources import records, values
from dataprovider.sources.field import Field
from dataprovider.sources.labels import ClassName
from dataprovider.sources.source import FieldInfo, Part
from dataprovider.sources.stored import Access, Storage, StoredArray, StoredLayout, Term, View
from dataprovider.sources.stored_source import StoredSource

_SAMPLED_ROWS = 8  # for the checksum

Npy = tuple[Stamp, int, np.dtype[Any], tuple[int, ...], bool]
"""A file, and the offset, type, shape and Fortran order of its array."""


class ArraySource(StoredSource):
    """Rows of arrays. One in memory is copied once, as the provider starts, and all workers share that copy.

    Args:
        arrays: `{name: array or ".npy" path}`. Paths may be globs, whose matches pair up in order.
        label: The name of one of the arrays, or another array with each row's class.
    """

    cacheable = True

    def __init__(
        self,
        arrays: Mapping[str, Any],
        *,
        class_name: ClassName | None = None,
        label: Any = None,
        split: Sequence[Any] | None = None,
        split_by: str | Field = "row",
    ) -> None:
        super().__init__(class_name=class_name, label=label, split=split, split_by=split_by)
        if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
            raise ConfigError(f"ArraySource takes {{name: array or '.npy' path}}, not {shown(arrays)}.")
        self._names = list(arrays)
        self._paths = {name: paths.absolute(path) for name, each in arrays.items() if (path := _path_of(each))}
        self._arrays = {name: _in_memory(name, each) for name, each in arrays.items() if name not in self._paths}

    def _arguments(self) -> dict[str, Any]:
        given = self._arrays | {name: paths.as_given(own) for name, own in self._paths.items()}
        return {"arrays": {name: given[name] for name in self._names}}

    def recipe(self) -> str:
        return f"ArraySource({self._names}, {self._paths}, {fingerprint_of([self._arrays, self.label])})"

    def locate(self) -> list[dict[str, str]]:
        files = {name: paths.list_names(own, lambda path: path.endswith(".npy")) for name, own in self._paths.items()}
        with suppress(ValueError):
            paired = paths.pair_up(list(files.values()))
            if len(paired) <= 1 or not self._arrays:
                return [dict(zip(files, each, strict=True)) for each in paired] or [{}]
        counts = {name: len(files.get(name, [name])) for name in self._names}
        raise ConfigError(f"The arrays of an ArraySource pair up in order, but their numbers differ: {counts}.")

    def scan(self, item: dict[str, str]) -> list[Part]:
        key = {name: _examine(path) for name, path in item.items()}
        part = Part(next(iter(item.values()), "<arrays>"), 0, {}, key, stamps=tuple(each[0] for each in key.values()))
        arrays = self._open(part)
        if len(set(lengths := {name: len(array) for name, array in arrays.items()}.values())) > 1:
            counts = dict(zip(arrays, lengths, strict=True))
            raise DataError(f"{part.name}: the arrays of a source need the same number of rows, and have {counts}.")
        part.n_rows = next(iter(lengths))
        for name in sorted(arrays):
            sample = arrays[name][:: max(1, part.n_rows // _SAMPLED_ROWS)][:_SAMPLED_ROWS]
            part.checksum = zlib.crc32(sample.tobytes(), part.checksum)
        for name, array in arrays.items():
            part.fields[name] = FieldInfo(values.delivered(array.dtype), array.shape[1:], None, not _is_flat(array))
        part.storage = _storage(part, arrays)
        return [part]

    def frozen(self) -> Self:
        own = copy.copy(self)
        own._arrays = {name: array.copy() for name, array in self._arrays.items()}
        return own

    def _open(self, part: Part) -> dict[str, Array]:
        return {name: self._array(part, name, 0) for name in self._names}

    def _array(self, part: Part, name: str, wanted: int) -> Array:
        if name in self._arrays:
            return self._arrays[name]
        stamp, offset, dtype, shape, fortran = part.key[name]
        memory = self._resources.maps.bytes_of(stamp, wanted)
        return np.ndarray(shape, dtype, memory, offset, order="F" if fortran else "C")

    def read_stored(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        for name, target in out.items():
            array = self._array(part, name, target.nbytes)
            if isinstance(rows, range):
                target[...] = array[rows.start : rows.stop]
            elif _is_flat(array):
                take_rows(as_bytes(array), rows, target)
            else:
                target[...] = array[rows]

    def prefetch(self, part: Part, rows: range, fields: Sequence[str]) -> None:
        for name in part.key.keys() & fields:
            stamp, offset, dtype, shape, _ = part.key[name]
            width = int(np.prod(shape[1:])) * dtype.itemsize
            maps.read_ahead(stamp.path, offset + rows.start * width, len(rows) * width)

    def filter(self, part: Part, function: Callable[..., Any]) -> Any:
        return function(self._open(part), list(self._names))


def _is_flat(array: Array) -> bool:
    return array.flags.c_contiguous


def _storage(part: Part, arrays: Mapping[str, Array]) -> Storage:
    layout, extents = StoredLayout({}, {}), {}
    for name, array in arrays.items():
        access: Access = "by block" if not _is_flat(array) else "in place" if name in part.key else "by part"
        layout.arrays[name] = StoredArray(array.dtype, array.shape[1:], "fixed", access)
        layout.views[name] = View((Term(name),), part.fields[name].dtype, array.shape[1:])
        if access == "in place":
            stamp, offset = part.key[name][:2]
            extents[name] = np.array([0, part.stamps.index(stamp), offset], np.int64).tobytes()
    return Storage(records.encode(layout), extents)


def _path_of(value: Any) -> Any:
    if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode != "c":
        # From np.load(mmap_mode=...). It may be larger than memory, so the workers map the file themselves.
        path = str(value.filename)
        same = path.endswith(".npy") and _examine(path)[1:4] == (value.offset, value.dtype, value.shape)
        return path if same else None
    if isinstance(value, list | tuple) and value:
        return (
            value
            if all(isinstance(each, os.PathLike) or (isinstance(each, str) and each.endswith(".npy")) for each in value)
            else None
        )
    return value if isinstance(value, str | os.PathLike) else None


def _in_memory(name: str, value: Any) -> Array:
    try:
        array = values.as_array(value)
    except ValueError as error:
        raise ConfigError(f"ArraySource: {name!r} makes no array: {error}") from None
    if not array.ndim:
        raise ConfigError(f"ArraySource: {name!r} is a single value, and has no rows.")
    return np.ascontiguousarray(array)


def _examine(path: str) -> Npy:
    stamp = Stamp.of(path)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise ConfigError(f"{path} is read through a map, and is larger than ulimit -v allows.") from None
        raise DataError(f"{path} is not a whole .npy file of numbers or text: {error}") from None
    if not array.ndim:
        raise DataError(f"{path} holds a single value, and has no rows.")
    return stamp, array.offset, array.dtype, array.shape, not array.flags.c_contiguous
