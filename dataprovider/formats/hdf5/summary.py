"""What `dataprovider inspect` says of an HDF5 dataset."""

import math
from typing import Any

from dataprovider.formats.hdf5 import filters, remote_nodes, storage
from dataprovider.formats.hdf5.stored import StoredDataset, chunk_grid
from dataprovider.formats.nodes import Summary

_READ_PATHS = {
    "map": "memory map",
    "chunks": "direct decoding",
    "pieces": "its sources",
    "h5py": "h5py",
}
_NEEDS_A_DEFAULT = "needs a filter, or a Field with default="


def summary_of(dataset: Any, examined: storage.ExaminedStorage) -> Summary:
    """`dataset` is h5py's."""
    stored = examined.stored
    read_path = _READ_PATHS[stored.read_path]
    if stored.read_path == "map" and stored.holder.is_remote:
        read_path = "ranged reads"
    filter_names = [filters.name_of(number) for number, _ in stored.pipeline]
    return Summary(
        shape=stored.shape[: stored.rank],
        dtype=dataset.dtype,
        chunks=str(dataset.chunks or "-"),
        filters="+".join(filter_names) or "-",
        read_path=read_path,
        reason=examined.reason,
        notes=_notes_on_unwritten_rows(dataset, examined),
    )


def _notes_on_unwritten_rows(dataset: Any, examined: storage.ExaminedStorage) -> list[str]:
    stored = examined.stored
    if stored.written_shape is not None:
        fate = _NEEDS_A_DEFAULT if examined.has_netcdf_fill else "comes as missing values"
        return [f"It was written only up to the shape {stored.written_shape}. The rest {fate}."]
    unwritten = _unwritten_share(dataset, stored)
    if not unwritten:
        return []
    rows = f"about {round(unwritten * stored.shape[0]):,} of its {stored.shape[0]:,} rows"
    fate = "comes as its fill value" if examined.written is None else _NEEDS_A_DEFAULT
    return [f"{unwritten:.1%} of it, {rows}, was never written, and {fate}."]


def _unwritten_share(dataset: Any, stored: StoredDataset) -> float:
    if not (stored.nbytes and stored.rank) or dataset.is_virtual or stored.external_folder:
        return 0
    if dataset.chunks is None:
        return 0 if dataset.id.get_storage_size() else 1
    n_chunks = math.prod(chunk_grid(stored.shape[: stored.rank], dataset.chunks))
    if stored.holder.is_remote:
        if n_chunks > storage.MAX_REMOTE_CHUNKS:
            return 0
        remote_nodes.fetch_index(dataset)
    n_written: int = dataset.id.get_num_chunks()
    return max(0, 1 - n_written / n_chunks)
