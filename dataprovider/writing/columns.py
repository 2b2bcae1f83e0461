"""The datasets of a file that is being written. docs/formats.md describes them."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self

import h5py
import imagecodecs
import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples import values
from dataprovider.samples.conventions.written_files import FORMAT, FORMAT_ATTRIBUTE, SHAPE_ATTRIBUTE
from dataprovider.sizes import KIB, MIB

_CHUNK_BYTES = 256 * KIB  # of whole rows: a few make a block, and a small window can still hold many
_LARGEST_CHUNK = 256 * MIB  # a row beyond this is split; HDF5 allows 4 GiB
_REFERENCES_IN_CHUNK = 1024
_ZSTD = 32015
_CODECS = {
    "gzip": lambda data: imagecodecs.deflate_encode(data, level=4),
    "lzf": lambda data: imagecodecs.lzf_encode(data, out=len(data) + len(data) // 16 + 64),
    "zstd": lambda data: imagecodecs.zstd_encode(data, level=3),
}


class Table:
    """Problems with a batch are raised as `ValueError`."""

    def __init__(self, target: Any, compression: str | None) -> None:
        self._file, self._compression = h5py.File(target, "w"), compression
        self._file.attrs[FORMAT_ATTRIBUTE] = FORMAT
        self._columns: dict[str, _Fixed | _Varying] = {}
        self._joined: set[str] = set()  # the fields that come as with ragged="concat"
        self.n_rows = 0

    def append(self, batch: Mapping[str, Any]) -> None:
        fields = {name: _rows(name, value) for name, value in batch.items()}
        for name, rows in fields.items():
            lengths: Any = fields.get(f"{name}_length")
            if _is_joined(rows, lengths) and self._counts_as_joined(name, rows, lengths):
                self._joined.add(name)
                fields[name] = np.split(rows, np.cumsum(lengths)[:-1])
        if len(set(counts := {name: len(rows) for name, rows in fields.items()}.values())) != 1:
            raise ValueError(f"the fields need equally many rows, and have {dict(zip(fields, counts, strict=True))}")
        if not (count := next(iter(counts))):
            return
        if not self._columns:
            if nested := [name for name in fields for other in fields if other.startswith(f"{name}/")]:
                raise ValueError(f"{nested[0]!r} names both a field and a group of fields")
            self._columns = {name: self._column(name, fields) for name in fields}
        if fields.keys() != self._columns.keys():
            raise ValueError(f"the fields are {list(fields)}, but at first they were {list(self._columns)}")
        for name, column in self._columns.items():
            column.append(fields[name], fields.get(f"{name}_length"))
        self.n_rows += count

    def _counts_as_joined(self, name: str, rows: Any, lengths: Array) -> bool:
        """Lengths such as 0 and 2 add up to one value for each row, although the values are not the rows."""
        if len(rows) != len(lengths) or name in self._joined:
            return True
        return not self._columns and bool((lengths != 1).any()) and not _is_padded(rows, lengths)

    def _column(self, name: str, fields: Mapping[str, Any]) -> "_Fixed | _Varying":
        rows, lengths = fields[name], fields.get(f"{name}_length")
        if isinstance(rows, list):
            usual = max(rows, key=np.size)
            return _Varying(self._file, name, usual.dtype, (-1, *usual.shape[1:]), False)
        if lengths is not None and _is_padded(rows, lengths):
            shape = (-1, *rows.shape[2:]) if np.ndim(lengths) == 1 else (-1,) * (rows.ndim - 1)
            return _Varying(self._file, name, rows.dtype, shape, True)
        if rows.dtype.kind == "U":
            return _Varying(self._file, name, rows.dtype, rows.shape[1:], False)
        return _Fixed(self._file, name, rows, self._compression)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._file:
            for column in self._columns.values() if kind is None else ():
                column.finish()


def _rows(name: str, value: Any) -> Array | list[Array]:
    """An array, or a list of rows. A list of arrays always counts as ragged, since later ones may differ."""
    try:
        listed = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim)
        if listed and len(value) and all(type(row) is bytes or np.ndim(row) for row in value):
            return [_as_array(row) for row in value]
        array = _as_array(value)
    except ValueError as error:
        raise ValueError(f"{name!r} makes no array: {error}") from None
    if not array.ndim:
        raise ValueError(f"{name!r} is a single value, and has no rows")
    return array


def _as_array(value: Any) -> Array:
    """HDF5 would store JAX's bfloat16 and its like as bytes without a meaning. A wider type holds them exactly."""
    array = values.as_array(value)
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    if "int" in array.dtype.name:
        return array.astype(np.int8)
    return array.astype(np.complex64 if "complex" in array.dtype.name else np.float32)


def _is_joined(rows: Any, lengths: Any) -> bool:
    are_lengths = isinstance(lengths, np.ndarray) and lengths.dtype.kind in "iu" and lengths.ndim == 1
    return are_lengths and isinstance(rows, np.ndarray) and lengths.sum() == len(rows) and (lengths >= 0).all()


def _is_padded(rows: Array, lengths: Any) -> bool:
    """Whether `rows` is what padding to the batch's longest would make of rows with these lengths."""
    if not isinstance(lengths, np.ndarray) or lengths.dtype.kind not in "iu" or rows.ndim < 2:
        return False
    if lengths.shape[1:] not in ((), (rows.ndim - 1,)):
        return False
    longest = tuple(np.atleast_1d(lengths.max(axis=0)).tolist())
    return longest == rows.shape[1 : 1 + len(longest)] and _unpadded(rows, lengths) is not None


def _unpadded(rows: Array, lengths: Array) -> list[Array] | None:
    """None if the lengths do not fit the rows, or if something other than padding would be cut off."""
    shapes = lengths.reshape(len(rows), -1)
    if shapes.min() < 0 or (shapes > rows.shape[1 : 1 + shapes.shape[1]]).any():
        return None
    cut = [row[tuple(map(slice, shape))] for row, shape in zip(rows, shapes.tolist(), strict=True)]
    return cut if sum(map(np.count_nonzero, cut)) == np.count_nonzero(rows) else None


class _Fixed:
    """Rows of one shape. Whole chunks are compressed here and written past HDF5's own, slower filters."""

    def __init__(self, file: Any, name: str, first: Array, compression: str | None) -> None:
        self._name, self._given, self._shape = name, first.dtype, first.shape[1:]
        dtype = _storable(first.dtype)
        if dtype.kind in "mM":
            dtype = h5py.opaque_dtype(dtype)
        row_bytes = math.prod(self._shape) * dtype.itemsize
        self._buffer = np.zeros((max(1, _CHUNK_BYTES // max(1, row_bytes)), *self._shape), dtype)
        self._direct = 0 < row_bytes <= _LARGEST_CHUNK
        compression = compression if self._direct or compression != "zstd" else "gzip"
        self._encode, self._shuffle = _CODECS.get(compression or ""), bool(compression) and 1 < dtype.itemsize <= 16
        self._dataset = file.create_dataset(
            name,
            (0, *self._shape),
            dtype,
            maxshape=(None, *(length or None for length in self._shape)),
            chunks=self._buffer.shape if self._direct else True,
            compression=_ZSTD if compression == "zstd" else compression,
            shuffle=self._shuffle,
            allow_unknown_filter=True,
        )
        self._written = self._buffered = self._room = 0

    def append(self, rows: Any, lengths: Any) -> None:
        if isinstance(rows, list) and len({row.shape for row in rows}) == 1:
            rows = np.stack(rows)
        if isinstance(rows, list) or rows.shape[1:] != self._shape or rows.dtype != self._given:
            now = "differing shapes" if isinstance(rows, list) else f"{rows.dtype} {rows.shape[1:]}"
            raise ValueError(
                f"the rows of {self._name!r} have {now}, but at first they had {self._given} {self._shape}. Cast them "
                f"to one type; give ragged rows as a list of arrays, or padded with a field '{self._name}_length'"
            )
        size = len(self._buffer)
        while len(rows):
            count = min(len(rows), size - self._buffered)
            if count == size and rows.flags.c_contiguous and rows.dtype == self._buffer.dtype:
                self._write(rows[:size])
            else:
                _store(rows[:count], self._buffer[self._buffered : self._buffered + count])
                self._buffered = (self._buffered + count) % size
                if not self._buffered:
                    self._write(self._buffer)
            rows = rows[count:]

    def _write(self, chunk: Array) -> None:
        start, self._written = self._written, self._written + len(chunk)
        if self._written > self._room:
            self._room = 2 * self._written
            self._dataset.resize(self._room, 0)
        if not self._direct:
            self._dataset[start : self._written] = chunk
            return
        data = chunk.reshape(-1).view(np.uint8)
        if self._shuffle:
            data = np.ascontiguousarray(data.reshape(-1, chunk.itemsize).T).reshape(-1)
        self._dataset.id.write_direct_chunk(
            (start, *(0 for _ in self._shape)), self._encode(data) if self._encode else data
        )

    def finish(self) -> None:
        total = self._written + self._buffered
        if self._buffered:
            self._buffer[self._buffered :] = np.zeros((), self._buffer.dtype)
            self._write(self._buffer)
        # Shrinking into a chunk would make HDF5 rewrite it, through a filter that it may not have.
        last = (total - self._buffered, *(0 for _ in self._shape))
        kept = self._dataset.id.read_direct_chunk(last) if self._buffered and self._direct else None
        self._dataset.resize(last[0] if kept else total, 0)
        if kept:
            self._dataset.resize(total, 0)
            self._dataset.id.write_direct_chunk(last, kept[1])


def _storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """HDF5 has no UTF-32, so text inside a compound type is stored as UTF-8."""
    if dtype.subdtype:
        return np.dtype((_storable(dtype.base), dtype.shape))
    if dtype.names and any(_storable(dtype[name]) != dtype[name] for name in dtype.names):
        return np.dtype([(name, _storable(dtype[name])) for name in dtype.names])
    return np.dtype(f"S{dtype.itemsize}") if dtype.kind == "U" else dtype


def _store(rows: Array, out: Array) -> None:
    if rows.dtype.names and rows.dtype != out.dtype:
        for name in rows.dtype.names:
            _store(rows[name], out[name])
    else:
        out[...] = np.char.encode(rows, "utf-8", "surrogateescape") if rows.dtype.kind == "U" else rows


class _Varying:
    """Text, and ragged rows. A ragged row is stored flat, or for text as a JSON list."""

    def __init__(self, file: Any, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], padded: bool) -> None:
        self._name, self._dtype, self._shape, self._padded = name, dtype, shape, padded
        self._ragged, self._text = -1 in shape, dtype.kind == "U"
        own = () if self._ragged else shape
        stored = h5py.string_dtype() if self._text else h5py.vlen_dtype(dtype.newbyteorder("="))
        self._dataset = file.create_dataset(
            name, (0, *own), stored, maxshape=(None, *own), chunks=(_REFERENCES_IN_CHUNK, *own)
        )
        if self._ragged:
            self._dataset.attrs[SHAPE_ATTRIBUTE] = shape

    def append(self, rows: Any, lengths: Any) -> None:
        if self._padded and not isinstance(rows, list) and (rows := _unpadded(rows, lengths)) is None:
            raise ValueError(f"{self._name!r} no longer fits '{self._name}_length'; if that is no length, rename it")
        for dtype, shape in {
            (row.dtype, row.shape) for row in map(np.asarray, rows if self._ragged else rows[:1]) if row.size
        }:
            fits = len(shape) == len(self._shape) and all(a in (-1, b) for a, b in zip(self._shape, shape, strict=True))
            if not fits or (dtype != self._dtype and not (self._text and dtype.kind == "U")):
                raise ValueError(
                    f"a row of {self._name!r} has {dtype} {shape}, but the first had {self._dtype} {self._shape}"
                )
        block = np.empty((len(rows), *self._dataset.shape[1:]), self._dataset.dtype)
        if not self._ragged:
            block.reshape(-1)[:] = [each.encode(errors="surrogateescape") for each in np.ravel(rows).tolist()]
        for index, row in enumerate(rows if self._ragged else ()):
            flat = row.ravel()
            block[index] = json.dumps(flat.tolist()) if self._text else flat.astype(self._dtype.newbyteorder("="))
        start = len(self._dataset)
        self._dataset.resize(start + len(rows), 0)
        # h5py's own assignment would take rows that happen to be equally long for one more axis.
        space = self._dataset.id.get_space()
        space.select_hyperslab((start, *(0 for _ in block.shape[1:])), block.shape)
        self._dataset.id.write(h5py.h5s.create_simple(block.shape), space, block)

    def finish(self) -> None:
        pass
