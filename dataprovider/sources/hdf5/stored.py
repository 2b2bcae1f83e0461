"""What a scan keeps of each dataset, so that a reader can go straight to its bytes."""

import math
from typing import Literal

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Rows
from dataprovider.files.stamps import Stamp
from dataprovider.sources import records

FORMAT = 1
FORMAT_ATTRIBUTE = "dataprovider_format"  # of a file from `H5Writer`
SHAPE_ATTRIBUTE = "dataprovider_row_shape"  # of its ragged datasets, whose rows are stored flat

Route = Literal["map", "chunks", "pieces", "h5py"]
Filter = tuple[int, int]
"""A filter's number, and its first parameter: for shuffle, the bytes in an element."""


class StoredDataset(Struct, array_like=True, gc=False):
    """One dataset, and where its bytes are. The axes of an array type come last in `shape` and `chunks`."""

    path: str
    name: str
    dtype: np.dtype  # as h5py gives it
    shape: tuple[int, ...]
    rank: int  # axes that HDF5 itself knows
    route: Route
    holder: Stamp  # the file that has the bytes; an external link leads to another than `path`
    offset: int = 0
    chunks: tuple[int, ...] | None = None
    pipeline: tuple[Filter, ...] = ()
    chunk_list: memoryview | None = None  # see `chunk_table`; None if there were too many to list
    external_folder: str | None = None
    most_at_once: tuple[int, ...] | None = None  # of a virtual dataset with many sources: to read at one opening
    # Of a virtual dataset that h5py reads: each mapping's first and last corner, and the files behind it.
    regions: tuple[tuple[tuple[int, ...], tuple[int, ...], tuple[str, ...]], ...] = ()
    # Of a virtual dataset that maps whole rows: its sources, and for each piece of it, in order, its first row, its
    # source, and its first row there.
    sources: "tuple[StoredDataset, ...]" = ()
    pieces: tuple[tuple[int, int, int], ...] = ()
    raw: bool = False  # `dtype` stands for bytes that HDF5 would convert, so it cannot be asked for them
    heap_base: int = 0  # of a raw one: the offset from which its references count

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def row_shape(self, axis: int | None) -> tuple[int, ...]:
        return self.shape if axis is None else self.shape[:axis] + self.shape[axis + 1 :]

    def chunk_table(self) -> Rows:
        """On the grid of chunks, each one's offset, size, and mask of skipped filters. An absent one has no size."""
        assert self.chunks is not None and self.chunk_list is not None
        return np.frombuffer(self.chunk_list, np.int64).reshape(*chunk_grid(self.shape[: self.rank], self.chunks), 3)


def chunk_grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> list[int]:
    """How many chunks lie along each axis of `shape`."""
    return [-(-length // span) for length, span in zip(shape, chunks, strict=False)]


class Origin(Struct, array_like=True, gc=False):
    """Where one stored array of one part comes from: a dataset, or an attribute's value."""

    dataset: StoredDataset | None = None
    axis: int | None = 0
    kept: tuple[int | str, ...] | None = None  # as in `StoredArray`
    member: str | None = None  # of a compound type, if the array is that member alone and varies in length
    constant: np.ndarray | None = None
    row_shape: tuple[int, ...] | None = None  # of rows that `H5Writer` stored flat
    element: np.dtype | None = None  # of a varying array's sequences, as stored; None for strings
    references: StoredDataset | None = None  # of a varying array: the dataset's raw form, if it has one


decode_origins = records.decoder(dict[str, Origin])
"""A part's key, which has the origin of each stored array. It stays encoded until a reader needs it."""
