"""What a file holds, and how it would be read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py

from dataprovider.errors import DataError, DataProviderError
from dataprovider.files import paths
from dataprovider.sizes import GIB, KIB, MIB, format_size
from dataprovider.sources.hdf5 import open_files
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.problems import explain
from dataprovider.sources.hdf5.reading import filters
from dataprovider.sources.hdf5.scanning import names, storage
from dataprovider.sources.hdf5.source import is_hdf5
from dataprovider.sources.hdf5.stored import StoredDataset, chunk_grid

_ROUTES = {"map": "memory map", "chunks": "direct decoding", "pieces": "its sources", "h5py": "h5py"}
_REPACK = "`dataprovider pack` rewrites it with chunks that suit shuffling."
_LONG_BLOCK = 64 * MIB  # 64 such blocks make a window of 4 GiB
_MANY_CHUNKS = 1000


@dataclass
class Entry:
    name: str
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    chunks: tuple[int, ...] | None = None
    filters: list[str] = field(default_factory=list)
    read_path: str | None = None  # None if it cannot be read
    reason: str = ""
    warnings: list[str] = field(default_factory=list)


def expand(given: Sequence[str]) -> list[str]:
    return paths.expand(paths.absolute(given), is_hdf5)


def entries(files: OpenFiles, path: str) -> list[Entry]:
    examiner, found = storage.Examiner(files), []
    for name in _dataset_names(files, path):
        found.append(entry := Entry(name))
        try:
            dataset = open_files.find(files, path, name)
            examined = examiner.examine(path, name, dataset)
            entry.shape, entry.chunks = examined.stored.shape[: examined.stored.rank], dataset.chunks
            entry.dtype = "text" if h5py.check_string_dtype(dataset.dtype) else _type_name(dataset.dtype)
        except (DataProviderError, OSError, RuntimeError) as error:
            entry.reason = str(error).removeprefix(f"{path}: ")
            continue
        entry.filters = [filters.name_of(number) for number, _ in examined.stored.pipeline]
        entry.read_path, entry.reason = _ROUTES[examined.stored.route], examined.reason
        entry.warnings = [*_warnings(examined.stored), *_notes(dataset, examined)]
    return found


def _type_name(dtype: Any) -> str:
    if (base := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {base}"
    return f"compound ({', '.join(dtype.names)})" if dtype.names else str(dtype)


def _warnings(stored: StoredDataset) -> list[str]:
    found, nbytes = [], stored.nbytes
    if stored.chunks and nbytes:
        chunk = math.prod(stored.chunks) * stored.dtype.itemsize
        block = nbytes // stored.shape[0] * min(stored.chunks[0], stored.shape[0])
        if block > _LONG_BLOCK and nbytes > GIB and stored.chunks[0] > 1:
            found.append(
                f"Its chunks span {stored.chunks[0]:,} rows, so {format_size(block)} must be decoded to get any one "
                f"row, and a shuffle window takes {format_size(min(nbytes, 64 * block))}. {_REPACK}"
            )
        if chunk < 4 * KIB and nbytes > _MANY_CHUNKS * chunk:
            found.append(f"Its chunks hold only {format_size(chunk)}, which makes it slow to read. {_REPACK}")
    return found


def _notes(dataset: Any, examined: storage.Examined) -> Iterator[str]:
    yield from (text for _, text in examined.doubts)
    if names.packing_of(dataset):
        yield "It is packed with scale_factor or add_offset. Field(unpack=True) applies them."
    if unwritten := _unwritten_share(dataset, examined.stored):
        rows = f"about {round(unwritten * examined.stored.shape[0]):,} of its {examined.stored.shape[0]:,} rows"
        yield f"{unwritten:.1%} of it, {rows}, was never written, and comes as fill values. Filter such rows out."


def _unwritten_share(dataset: Any, stored: StoredDataset) -> float:
    if not (stored.nbytes and stored.rank) or dataset.is_virtual or stored.external_folder:
        return 0
    if not dataset.id.get_storage_size():
        return 1
    if dataset.chunks is None:
        return 0
    n_written: int = dataset.id.get_num_chunks()
    return max(0, 1 - n_written / math.prod(chunk_grid(stored.shape[: stored.rank], dataset.chunks)))


def _dataset_names(files: OpenFiles, path: str) -> list[str]:
    """Also those behind soft and external links, and links that are broken."""
    file = files.file(path)
    found: list[str] = []
    try:
        file.id.links.visit(lambda name: found.append(name.decode(errors="surrogateescape")))
    except (OSError, RuntimeError) as error:
        raise DataError(f"{path} cannot be listed: {explain(error)}") from None
    return [
        name
        for name in sorted(found, key=paths.natural)
        if not isinstance(open_files.child(file, name), h5py.Group | h5py.Datatype)
    ]
