"""What a scan keeps of an HDF5 dataset, so that a reader can go straight to its bytes."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.files.contiguous import Contiguous
from dataprovider.files.stamps import Stamp
from dataprovider.formats.info import DatasetInfo
from dataprovider.memory import records

ReadPath = Literal["map", "chunks", "pieces", "h5py"]
"""How a dataset is read.

- map: it is contiguous and uncompressed, and the package reads it without this format.
- chunks: its chunks are fetched and decoded without HDF5.
- pieces: it is virtual and made of whole rows, which are read from its sources.
- h5py: HDF5 does all the work.
"""

Filter = tuple[int, int]
"""A filter's number, and its first parameter: for shuffle, the bytes in an element."""

Corner = tuple[int, ...]
"""An index on each axis, such as that of the first value of a chunk."""

Piece = tuple[int, int, int]
"""Whole rows of a virtual dataset: their start, their source's number, and their start in that."""

_NO_FILE = Stamp("", 0, 0, 0, 0)


class StoredDataset(Struct, array_like=True, gc=False, omit_defaults=True):
    """One dataset, and where its bytes are.

    HDF5 has types that are arrays themselves. Their axes come last in `shape` and `chunks`.
    """

    path: str
    name: str
    dtype: np.dtype  # as h5py gives it
    shape: tuple[int, ...]
    rank: int  # the number of axes that HDF5 itself knows
    read_path: ReadPath
    holder: Stamp  # the file that has the bytes; an external link leads to another than `path`
    offset: int = 0
    chunks: tuple[int, ...] | None = None
    pipeline: tuple[Filter, ...] = ()
    chunk_list: memoryview | None = None  # see `chunk_table`; None if there were too many to list
    external_folder: str | None = None
    # Of a dataset behind an external link: its header in `holder`, where `name` means nothing.
    linked_address: int = 0

    # Of a virtual dataset that h5py reads: each mapping's first and last corner and the files
    # behind it. If those are many, also the largest box to read at one opening.
    regions: tuple[tuple[Corner, Corner, tuple[str, ...]], ...] = ()
    most_at_once: tuple[int, ...] | None = None
    # Of a virtual dataset that maps whole rows: its sources, and its pieces in order.
    sources: "tuple[StoredDataset, ...]" = ()
    pieces: tuple[Piece, ...] = ()

    # Of a netCDF variable that is shorter than its dimensions: the shape in the file, and one value
    # to fill the rest with.
    written_shape: tuple[int, ...] | None = None
    filling: bytes = b""

    # Of a type that varies in length; see `raw_records`.
    raw: bool = False  # `dtype` stands for bytes that HDF5 would convert, so it cannot be asked
    references: DatasetInfo | None = None  # the raw form of the dataset, if that is within reach
    heap_base: int = 0  # the offset from which the references count
    member: str | None = None  # the one member of its records that `dtype` and `shape` describe

    @property
    def where(self) -> str:
        """The file and the name, for the start of a message."""
        return f"{self.path}: {self.name!r}"

    @property
    def chunk_counts(self) -> list[int]:
        """How many chunks lie along each axis that HDF5 knows."""
        assert self.chunks is not None
        return chunk_grid(self.shape[: self.rank], self.chunks)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def contiguous(self) -> Contiguous:
        """The dataset's bytes, if it has an `offset`."""
        return Contiguous(self.holder, self.offset, self.dtype, self.shape)

    def chunk_table(self) -> Rows:
        """Return each chunk's offset, size and mask of skipped filters, on the grid of chunks.

        A chunk that was never written has the size 0.
        """
        assert self.chunk_list is not None
        return np.frombuffer(self.chunk_list, np.int64).reshape(*self.chunk_counts, 3)


def chunk_grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> list[int]:
    """Return how many chunks lie along each axis of `shape`."""
    return [-(-length // span) for length, span in zip(shape, chunks, strict=False)]


def stops_of(pieces: tuple[Piece, ...], n_rows: int) -> list[int]:
    """Return the row at which each piece stops, in a virtual dataset of `n_rows`."""
    return [start for start, _, _ in pieces[1:]] + [n_rows]


def pieces_of(virtual: StoredDataset, rows: range) -> Iterator[tuple[StoredDataset, range, slice]]:
    """Yield each source that holds some of `rows`, those rows in it, and their places in `rows`."""
    pieces = virtual.pieces
    first_index = bisect_right(pieces, rows.start, key=itemgetter(0)) - 1
    for index in range(first_index, len(pieces)):
        piece_start, source, source_start = pieces[index]
        if piece_start >= rows.stop:
            return
        start = max(piece_start, rows.start)
        stop = rows.stop
        if index + 1 < len(pieces):
            stop = min(stop, pieces[index + 1][0])
        shift = source_start - piece_start
        places = slice(start - rows.start, stop - rows.start)
        yield virtual.sources[source], range(start + shift, stop + shift), places


def info_of(stored: StoredDataset) -> DatasetInfo:
    """Describe a dataset for the package. What only this format understands goes into the key."""
    info = DatasetInfo(stored.path, stored.name, stored.dtype, stored.shape, stored.holder)
    info.address = stored.linked_address
    if stored.read_path == "map":
        info.offset = stored.offset
        return info
    info.chunks = stored.chunks
    info.is_compressed = bool(stored.pipeline)
    info.has_cheap_chunks = stored.chunk_list is not None
    info.chunk_table = stored.chunk_list
    info.key = records.encode(replace(stored, path="", name="", holder=_NO_FILE, chunk_list=None))
    return info


def stored_of(info: DatasetInfo) -> StoredDataset:
    """Undo `info_of`, for a dataset that has a key."""
    return info.prepared(_decode)


def _decode(info: DatasetInfo) -> StoredDataset:
    stored: StoredDataset = _decode_key(info.key)
    stored.path = info.path
    stored.name = info.name
    stored.holder = info.file
    stored.chunk_list = info.chunk_table
    return stored


_decode_key = records.decoder(StoredDataset)
