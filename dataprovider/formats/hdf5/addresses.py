"""Where a dataset's bytes lie in its file."""

import array
import math
import os
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dataprovider.array_types import Rows
from dataprovider.files.maps import opened
from dataprovider.files.stamps import Stamp
from dataprovider.formats.hdf5 import remote_nodes
from dataprovider.formats.hdf5.stored import StoredDataset, chunk_grid

_USER_BLOCK_COUNTED_FROM = (1, 14, 4)  # earlier versions of HDF5 leave it out of a chunk's address


def first_chunk(dataset: Any) -> Any:
    """None if none was ever written. Asking for a chunk is then unsafe: HDF5 returns an uninitialised size."""
    return dataset.id.chunk_iter(lambda chunk: chunk) if hasattr(dataset.id, "chunk_iter") else None


def may_list_wrongly(dataset: Any) -> bool:
    """Whether its chunk index may turn its axes. Some versions of HDF5 list that without turning them back."""
    return bool(dataset.maxshape[1:].count(None) == dataset.maxshape.count(None) == 1)


def list_chunks(stored: StoredDataset, dataset: Any) -> memoryview | None:
    """What `StoredDataset.chunk_table` reads, at 4 µs for a chunk. None where HDF5's list cannot be trusted."""
    assert stored.chunks is not None
    if may_list_wrongly(dataset):
        return None
    if h5py.version.hdf5_version_tuple < _USER_BLOCK_COUNTED_FROM and dataset.file.userblock_size:
        return None
    if stored.holder.is_remote:
        remote_nodes.fetch_index(dataset)
    numbers = array.array("q")
    table = np.zeros((*chunk_grid(stored.shape[: stored.rank], stored.chunks), 3), np.int64)
    try:
        dataset.id.chunk_iter(lambda chunk: numbers.extend((chunk[2], chunk[3], chunk[1], *chunk[0])))
        found = np.array(numbers, np.int64).reshape(-1, 3 + stored.rank)
        offsets, sizes = found[:, 0], found[:, 1]
        if offsets.min() < 0 or (sizes > stored.holder.size - offsets).any():
            return None
        for offset, size, _, *corner in found[sorted({0, len(found) // 2, len(found) - 1})].tolist():
            if not _lies_at(stored.holder, dataset, tuple(corner), offset, size):
                return None
        table[tuple((found[:, 3:] // stored.chunks[: stored.rank]).T)] = found[:, :3]
    except (RuntimeError, ValueError, OSError, IndexError, OverflowError):
        return None
    return memoryview(table.tobytes())


def _lies_at(file: Stamp, dataset: Any, corner: tuple[int, ...], offset: int, size: int) -> bool:
    if file.is_remote:
        return bool(dataset.locate(corner) == (offset, offset + size))
    with opened(file.path) as fd:
        return bool(os.pread(fd, size, offset) == dataset.id.read_direct_chunk(corner)[1])


def extents_of(stored: StoredDataset, files: Mapping[Stamp, int]) -> Rows | None:
    """The runs of rows that lie in a file as they are, as in `Storage.extents`. None unless all rows do."""
    if stored.route == "map":
        return np.array([[0, files[stored.holder], stored.offset]])
    if stored.route == "pieces":
        return _extents_of_pieces(stored, files)
    if stored.chunks is None or stored.chunk_list is None or stored.pipeline or stored.chunks[1:] != stored.shape[1:]:
        return None
    offsets, sizes, _ = stored.chunk_table().reshape(-1, 3).T
    chunk_bytes = math.prod(stored.chunks) * stored.dtype.itemsize
    if (sizes != chunk_bytes).any():
        return None
    heads = np.flatnonzero(np.append(True, np.diff(offsets) != chunk_bytes))
    return np.stack([heads * stored.chunks[0], np.full(len(heads), files[stored.holder]), offsets[heads]], axis=1)


def _extents_of_pieces(virtual: StoredDataset, files: Mapping[Stamp, int]) -> Rows | None:
    of_source = [extents_of(source, files) for source in virtual.sources]
    width = virtual.nbytes // virtual.shape[0]
    stops = [start for start, _, _ in virtual.pieces[1:]] + [virtual.shape[0]]
    found = []
    for (start, source, start_there), stop in zip(virtual.pieces, stops, strict=True):
        if (extents := of_source[source]) is None:
            return None
        first = extents[:, 0].searchsorted(start_there, "right") - 1
        own = extents[first : extents[:, 0].searchsorted(start_there + stop - start)].copy()
        own[0, 2] += (start_there - own[0, 0]) * width
        own[0, 0] = start_there
        own[:, 0] += start - start_there
        found.append(own)
    return np.concatenate(found)
