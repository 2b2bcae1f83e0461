"""The datasets of a file that is being written: one column for each field."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import h5py
import imagecodecs
import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples.conventions.written_files import SHAPE_ATTRIBUTE
from dataprovider.sizes import KIB, MIB

# A chunk has whole rows. At this size a few make a block, and a small window still holds many.
_CHUNK_BYTES = 256 * KIB
_LARGEST_CHUNK = 256 * MIB  # A larger row is split. HDF5 allows 4 GiB.
_REFERENCES_IN_CHUNK = 1024
_ZSTD = 32015
_COMPRESSORS = {
    "gzip": lambda data: imagecodecs.deflate_encode(data, level=4),
    "lzf": lambda data: imagecodecs.lzf_encode(data, out=len(data) + len(data) // 16 + 64),
    "zstd": lambda data: imagecodecs.zstd_encode(data, level=3),
}
_DECOMPRESSORS: dict[str, Any] = {
    "gzip": imagecodecs.deflate_decode,
    "lzf": imagecodecs.lzf_decode,
    "zstd": imagecodecs.zstd_decode,
}


class FixedColumn:
    """Rows of one shape. Whole chunks are compressed here, and written past HDF5's slower filters.

    Args:
        first_rows: They give the type and the shape, and are not written yet.
    """

    def __init__(self, file: Any, name: str, first_rows: Array, compression: str | None) -> None:
        self._name = name
        self._given_type = first_rows.dtype
        self.row_shape = first_rows.shape[1:]
        dtype = _storable(first_rows.dtype)
        if dtype.kind in "mM":
            dtype = h5py.opaque_dtype(dtype)
        row_bytes = math.prod(self.row_shape) * dtype.itemsize
        chunk_rows = max(1, _CHUNK_BYTES // max(1, row_bytes))
        self._buffer = np.zeros((chunk_rows, *self.row_shape), dtype)
        self._n_buffered = 0
        self._n_written = 0
        self._capacity = 0  # The dataset grows ahead of its rows, because resizing is slow.

        self._writes_chunks = 0 < row_bytes <= _LARGEST_CHUNK
        if compression == "zstd" and not self._writes_chunks:
            compression = "gzip"  # HDF5 must compress these rows itself, and may lack zstd.
        self._compress = _COMPRESSORS.get(compression or "")
        self._decompress = _DECOMPRESSORS.get(compression or "")
        self._shuffles = bool(compression) and 1 < dtype.itemsize <= 16
        self._dataset = file.create_dataset(
            name,
            (0, *self.row_shape),
            dtype,
            maxshape=(None, *(length or None for length in self.row_shape)),
            chunks=self._buffer.shape if self._writes_chunks else True,
            compression=_ZSTD if compression == "zstd" else compression,
            shuffle=self._shuffles,
            allow_unknown_filter=True,
        )

    def append(self, rows: Any, lengths: Any) -> None:
        rows = self._checked(rows)
        chunk_rows = len(self._buffer)
        while len(rows):
            count = min(len(rows), chunk_rows - self._n_buffered)
            if count == chunk_rows and rows.flags.c_contiguous and rows.dtype == self._buffer.dtype:
                self._write(rows[:count])
            else:
                _store(rows[:count], self._buffer[self._n_buffered : self._n_buffered + count])
                self._n_buffered += count
                if self._n_buffered == chunk_rows:
                    self._n_buffered = 0
                    self._write(self._buffer)
            rows = rows[count:]

    def _checked(self, rows: Array | list[Array]) -> Array:
        """Return rows as one array, or raise if they are unlike the first."""
        if isinstance(rows, list) and len({row.shape for row in rows}) == 1:
            rows = np.stack(rows)
        if isinstance(rows, list):
            given = "differing shapes"
        elif rows.shape[1:] != self.row_shape or rows.dtype != self._given_type:
            given = f"{rows.dtype} {rows.shape[1:]}"
        else:
            return rows
        raise ValueError(
            f"the rows of {self._name!r} have {given}, but at first they had {self._given_type} "
            f"{self.row_shape}. Cast them to one type; give ragged rows as a list of arrays, or "
            f"padded with a field '{self._name}_length'"
        )

    def _corner_at(self, row: int) -> tuple[int, ...]:
        return (row,) + (0,) * len(self.row_shape)

    def _write(self, chunk: Array) -> None:
        start = self._n_written
        self._n_written += len(chunk)
        if self._n_written > self._capacity:
            self._capacity = 2 * self._n_written
            self._dataset.resize(self._capacity, 0)
        if not self._writes_chunks:
            self._dataset[start : self._n_written] = chunk
            return
        data = chunk.reshape(-1).view(np.uint8)
        if self._shuffles:
            data = np.ascontiguousarray(data.reshape(-1, chunk.itemsize).T).reshape(-1)
        if self._compress:
            data = self._compress(data)
        self._dataset.id.write_direct_chunk(self._corner_at(start), data)

    def remove(self) -> Iterator[Array]:
        """Take the dataset out of its file, and return its rows, a chunk at a time."""
        del self._dataset.file[self._name]  # HDF5 keeps the values while the dataset is open.
        starts = range(0, self._n_written, len(self._buffer))
        return itertools.chain(map(self._read, starts), [self._buffer[: self._n_buffered]])

    def _read(self, start: int) -> Array:
        """Undo `_write` for the chunk that starts at a row."""
        like = self._buffer
        if not self._writes_chunks:
            return np.asarray(self._dataset[start : start + len(like)])
        _, stored = self._dataset.id.read_direct_chunk(self._corner_at(start))
        if self._decompress:
            stored = self._decompress(stored, out=like.nbytes)
        data = np.frombuffer(stored, np.uint8)
        if self._shuffles:
            data = data.reshape(like.itemsize, -1).T.ravel()
        return data.view(like.dtype).reshape(like.shape)

    def finish(self) -> None:
        """Write the last rows, and cut the dataset to its true length."""
        last_start = self._n_written
        n_rows = self._n_written + self._n_buffered
        if self._n_buffered:
            self._buffer[self._n_buffered :] = np.zeros((), self._buffer.dtype)
            self._write(self._buffer)
        if not (self._n_buffered and self._writes_chunks):
            self._dataset.resize(n_rows, 0)
            return
        # Shrinking into a chunk would make HDF5 rewrite it, through a filter that it may not have.
        # So the last chunk is dropped as a whole, and put back.
        corner = self._corner_at(last_start)
        _, last_chunk = self._dataset.id.read_direct_chunk(corner)
        self._dataset.resize(last_start, 0)
        self._dataset.resize(n_rows, 0)
        self._dataset.id.write_direct_chunk(corner, last_chunk)


def _storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type to store. HDF5 has no UTF-32, so text in a compound type becomes UTF-8."""
    if dtype.subdtype:
        return np.dtype((_storable(dtype.base), dtype.shape))
    if dtype.names and any(_storable(dtype[name]) != dtype[name] for name in dtype.names):
        return np.dtype([(name, _storable(dtype[name])) for name in dtype.names])
    if dtype.kind == "U":
        return np.dtype(f"S{dtype.itemsize}")
    return dtype


def _store(rows: Array, out: Array) -> None:
    """Copy rows into an array of their storable type."""
    if rows.dtype.names and rows.dtype != out.dtype:
        for name in rows.dtype.names:
            _store(rows[name], out[name])
    elif rows.dtype.kind == "U":
        out[...] = np.char.encode(rows, "utf-8", "surrogateescape")
    else:
        out[...] = rows


class VaryingColumn:
    """Text, and ragged rows. A ragged row is stored flat, or for text as a JSON list.

    Args:
        row_shape: It has -1 for each axis that varies.
        is_padded: The rows come padded, with their lengths in another field.
    """

    def __init__(
        self,
        file: Any,
        name: str,
        dtype: np.dtype[Any],
        row_shape: tuple[int, ...],
        *,
        is_padded: bool = False,
    ) -> None:
        self._name = name
        self._dtype = dtype
        self.row_shape = row_shape
        self.is_padded = is_padded
        self._is_ragged = -1 in row_shape
        self._is_text = dtype.kind == "U"
        stored_shape = () if self._is_ragged else row_shape
        self._dataset = file.create_dataset(
            name,
            (0, *stored_shape),
            h5py.string_dtype() if self._is_text else h5py.vlen_dtype(dtype.newbyteorder("=")),
            maxshape=(None, *stored_shape),
            chunks=(_REFERENCES_IN_CHUNK, *stored_shape),
        )
        if self._is_ragged:
            self._dataset.attrs[SHAPE_ATTRIBUTE] = row_shape

    def append(self, rows: Any, lengths: Any) -> None:
        if self.is_padded and not isinstance(rows, list):
            rows = unpadded(rows, lengths)
            if rows is None:
                cure = "if that is no length, rename it"
                raise ValueError(f"{self._name!r} no longer fits '{self._name}_length'; {cure}")
        self._check(rows if self._is_ragged else rows[:1])
        objects = self._as_objects(rows)

        start = len(self._dataset)
        self._dataset.resize(start + len(rows), 0)
        # h5py's own assignment would take rows that happen to be equally long for one more axis.
        selection = self._dataset.id.get_space()
        selection.select_hyperslab((start,) + (0,) * (objects.ndim - 1), objects.shape)
        self._dataset.id.write(h5py.h5s.create_simple(objects.shape), selection, objects)

    def remove(self) -> Iterator[Array]:
        """Take a dataset of text that is not ragged out of its file, and return its rows."""
        del self._dataset.file[self._name]
        text = self._dataset.asstr(errors="surrogateescape")
        starts = range(0, len(text), _REFERENCES_IN_CHUNK)
        return (text[start : start + _REFERENCES_IN_CHUNK].astype(str) for start in starts)

    def let_all_axes_vary(self) -> None:
        """The rows so far are stored flat, and so stay as they are."""
        self.row_shape = (-1,) * len(self.row_shape)
        self._dataset.attrs[SHAPE_ATTRIBUTE] = self.row_shape

    def _check(self, rows: Any) -> None:
        """Raise if a row with values is unlike the first."""
        kinds = {(row.dtype, row.shape) for row in map(np.asarray, rows) if row.size}
        for dtype, shape in kinds:
            has_same_type = dtype == self._dtype or (self._is_text and dtype.kind == "U")
            if not (has_same_type and self._fits(shape)):
                first = f"{self._dtype} {self.row_shape}"
                raise ValueError(
                    f"a row of {self._name!r} has {dtype} {shape}, but the first had {first}"
                )

    def _fits(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.row_shape):
            return False
        lengths = zip(self.row_shape, shape, strict=True)
        return all(expected in (-1, given) for expected, given in lengths)

    def _as_objects(self, rows: Any) -> Array:
        """Return the rows as h5py takes them."""
        objects = np.empty((len(rows), *self._dataset.shape[1:]), self._dataset.dtype)
        if not self._is_ragged:
            strings = np.ravel(rows).tolist()
            objects.reshape(-1)[:] = [string.encode(errors="surrogateescape") for string in strings]
        elif self._is_text:
            for index, row in enumerate(rows):
                objects[index] = json.dumps(row.ravel().tolist())
        else:
            native_type = self._dtype.newbyteorder("=")
            for index, row in enumerate(rows):
                objects[index] = row.ravel().astype(native_type)
        return objects

    def finish(self) -> None:
        """Do nothing, since no rows are held back."""


def unpadded(rows: Array, lengths: Array) -> list[Array] | None:
    """Cut padded rows to their lengths, which have the shape (rows,) or (rows, axes).

    Return None if the lengths do not fit, or if something other than zeros would be cut off.
    """
    shapes = lengths.reshape(len(rows), -1)
    if shapes.min() < 0 or (shapes > rows.shape[1 : 1 + shapes.shape[1]]).any():
        return None
    cut_rows = []
    for row, shape in zip(rows, shapes.tolist(), strict=True):
        cut_rows.append(row[tuple(map(slice, shape))])
    if sum(map(np.count_nonzero, cut_rows)) != np.count_nonzero(rows):
        return None
    return cut_rows
