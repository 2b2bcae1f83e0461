"""Datasets that lie in no file, but carry their values inside their `DatasetInfo`.

`Field(values=...)` becomes such a dataset, so that it is planned and read like any other. It may
stand beside datasets of any format, which never sees it.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.files.stamps import Stamp
from dataprovider.formats.info import Box, DatasetInfo, Description, element_of, varying_type
from dataprovider.plan.ranges import edges_of

if TYPE_CHECKING:
    from dataprovider.formats.format import Format


def describe(path: str, name: str, values: Array) -> Description:
    """Describe an array. One of objects has one axis or none, and holds `str` or flat arrays.

    Values of one size lie in `chunk_table` in C order. Others lie there end to end, after their
    N + 1 boundaries.
    """
    if values.dtype.hasobject:
        dtype, data = _end_to_end(values.ravel().tolist())
    else:
        dtype = values.dtype
        data = values.tobytes()
    # Readers remember constants by their stamp, so other values need another one.
    digest = hashlib.blake2b(data, digest_size=16).hexdigest()
    stamp = Stamp(f"<values {digest}>", len(data), 0, 0, 0, is_in_memory=True)
    info = DatasetInfo(path, name, dtype, values.shape, stamp, chunk_table=memoryview(data))
    info.has_cheap_chunks = True
    return Description(info, [], zlib.crc32(data))


def _end_to_end(entries: Sequence[str | Array]) -> tuple[np.dtype, bytes]:
    dtype = varying_type(str)
    pieces = []
    for entry in entries:
        if isinstance(entry, str):
            pieces.append(entry.encode("utf-8", "surrogateescape"))
        else:
            dtype = varying_type(entry.dtype)
            pieces.append(entry.tobytes())
    edges = edges_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
    return dtype, b"".join([edges.tobytes(), *pieces])


class InlineReader:
    """Has the reading methods of `Format`, for inline datasets."""

    def read_box(self, dataset: DatasetInfo, box: Box, out: Array) -> None:
        out[...] = _as_array(dataset)[tuple(slice(axis.start, axis.stop) for axis in box)]

    def read_rows(self, dataset: DatasetInfo, rows: Rows, out: Array) -> bool:
        out[...] = _as_array(dataset)[rows]
        return True

    def read_varying(self, dataset: DatasetInfo, rows: Rows | range) -> Array:
        edges, data = _edges_and_data(dataset)
        element = element_of(dataset.dtype)
        entries = np.empty(len(rows), object)
        for place, row in enumerate(rows):
            piece = data[edges[row] : edges[row + 1]].tobytes()
            entries[place] = piece if element is None else np.frombuffer(piece, element)
        return entries

    def locate_varying(self, dataset: DatasetInfo, rows: range) -> tuple[Rows, Rows] | None:
        return None

    def read_end_to_end(self, dataset: DatasetInfo, rows: range) -> tuple[Bytes, Rows]:
        edges, data = _edges_and_data(dataset)
        return data[edges[rows.start] : edges[rows.stop]], self.measure_varying(dataset, rows)

    def measure_varying(self, dataset: DatasetInfo, rows: range) -> Rows:
        edges, _ = _edges_and_data(dataset)
        return np.diff(edges[rows.start : rows.stop + 1])

    def will_read(self, dataset: DatasetInfo, box: Box, keep: bool) -> None:
        """The values are in memory already."""

    def extents(self, dataset: DatasetInfo, file_numbers: object) -> None:
        """The values lie in no file that could be mapped."""


_INLINE_READER = InlineReader()


def reader_of(format: "Format", dataset: DatasetInfo) -> "Format | InlineReader":
    """Return what reads a dataset of a source that has this format."""
    if dataset.file.is_in_memory and dataset.chunk_table is not None:
        return _INLINE_READER
    return format


def _as_array(dataset: DatasetInfo) -> Array:
    return np.ndarray(dataset.shape, dataset.dtype, dataset.chunk_table)


def _edges_and_data(dataset: DatasetInfo) -> tuple[Rows, Bytes]:
    assert dataset.chunk_table is not None
    edges = np.frombuffer(dataset.chunk_table, np.int64, math.prod(dataset.shape) + 1)
    return edges, np.frombuffer(dataset.chunk_table, np.uint8)[edges.nbytes :]
