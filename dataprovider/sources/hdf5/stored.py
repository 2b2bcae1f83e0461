"""What a scan keeps of each field, so that a reader can go straight to its bytes."""

from functools import lru_cache
from typing import Literal

import numpy as np
from msgspec import Struct

from dataprovider.files.stamps import Stamp
from dataprovider.sources import records

FORMAT = 1
FORMAT_ATTRIBUTE = "dataprovider_format"  # of a file from `H5Writer`
SHAPE_ATTRIBUTE = "dataprovider_row_shape"  # of its ragged datasets, whose rows are stored flat

Route = Literal["map", "chunks", "h5py"]
Filter = tuple[int, int]
"""A filter's number, and its first parameter: for shuffle, the bytes in an element."""


class StoredDataset(Struct, frozen=True, array_like=True, gc=False):
    """One dataset. The axes of an array type count as the last axes of `shape` and `chunks`."""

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
    external_folder: str | None = None
    piece: tuple[int, ...] | None = None  # of a virtual dataset with many sources: the most to read at one opening


class Origin(Struct, array_like=True, gc=False):
    """Where one field of one part comes from: datasets, or an attribute's value."""

    arrays: tuple[StoredDataset, ...] = ()
    axis: int | None = 0
    constant: np.ndarray | None = None
    row_shape: tuple[int, ...] | None = None  # of rows that `H5Writer` stored flat


_decode = records.decoder(dict[str, Origin])


@lru_cache(1024)
def origins(key: bytes) -> dict[str, Origin]:
    """A part's key stays encoded until it is needed: as objects, those of 100,000 parts take seconds to hand over."""
    found: dict[str, Origin] = _decode(key)
    return found
