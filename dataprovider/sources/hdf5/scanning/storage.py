"""How a dataset is stored, and from that the way to read it."""

import math
import os
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import h5py
import numpy as np
from msgspec import Struct

from dataprovider.errors import DataError
from dataprovider.files.maps import opened
from dataprovider.files.stamps import Stamp
from dataprovider.sizes import KIB, format_size
from dataprovider.sources.hdf5.open_files import OpenFiles, find
from dataprovider.sources.hdf5.reading import filters
from dataprovider.sources.hdf5.scanning import addresses, raw_records, virtual
from dataprovider.sources.hdf5.stored import Filter, StoredDataset, chunk_grid

_SAMPLE_BYTES = 4 * KIB  # at each end of a dataset, for its checksum
_SMALL_CHUNK = 2 * KIB  # below this, HDF5's loop over plain chunks beats one in Python
_SPARSE = 10_000  # ten times what deflate can achieve
# HDF5 keeps a virtual dataset's source files open, and gives fill values when it cannot open one more.
_VIRTUAL_FILES = 32
_CONVERTED = "its type in the file is not a NumPy type, so HDF5 converts it"


class Examined(Struct):
    stored: StoredDataset
    reason: str  # for the route
    stamps: list[Stamp]  # of every file that it depends on
    checksum: int
    sparse: bool  # far more is declared than the files hold
    raw: StoredDataset | None = None  # of a type that varies in length; see `raw_records`


class Examiner:
    """Examines the datasets of one part, each once, and lists as many of their chunks as `most_chunks` allows."""

    def __init__(self, files: OpenFiles, most_chunks: int = 0) -> None:
        self.files, self._chunks_left = files, most_chunks
        self._known: dict[tuple[str, str], Examined] = {}
        self.stamp_of: Callable[[str], Stamp] = cache(Stamp.of)

    def examine(self, path: str, name: str, dataset: Any = None) -> Examined:
        if (path, name) not in self._known:
            stamp = self.stamp_of(path)
            dataset = find(self.files, path, name) if dataset is None else dataset
            self._known[path, name] = self._examine(path, name, dataset, stamp)
        return self._known[path, name]

    def _examine(self, path: str, name: str, dataset: Any, stamp: Stamp) -> Examined:
        where = f"{path}: {name!r}"
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            raise DataError(f"{where} has a type that h5py cannot read: {error}") from None
        space = (0,) if dataset.shape is None else dataset.shape
        shape, nbytes = (*space, *dtype.shape), math.prod(space) * dtype.itemsize
        real = os.path.abspath(os.fsdecode(h5py.h5f.get_name(dataset.id)))
        holder = stamp if real == os.path.abspath(path) else Stamp.of(real)
        plist = dataset.id.get_create_plist()
        layout, stamps = plist.get_layout(), [stamp, holder]
        chunks = (*plist.get_chunk(), *dtype.shape) if layout == h5py.h5d.CHUNKED else None
        pipeline = _pipeline(plist)
        stored = StoredDataset(
            path, name, dtype.base, shape, len(space), "h5py", holder, chunks=chunks, pipeline=pipeline
        )
        sample = b""

        if layout == h5py.h5d.VIRTUAL:
            mappings = virtual.mappings_of(self.files, where, dataset, holder.path)
            sources = [self.examine(*each) for each in mappings.sources]
            stamps += [each for source in sources for each in source.stamps]
            stored.pipeline = pipeline = tuple({each: None for source in sources for each in source.stored.pipeline})
            stored.chunks = next((s.stored.chunks for s in sources if len(s.stored.shape) == len(shape)), None)
            sample = repr([source.checksum for source in sources]).encode()
            reason = "it is virtual"
            if len({each.path for each in stamps}) > _VIRTUAL_FILES:
                stored.most_at_once = tuple(length * _VIRTUAL_FILES for length in mappings.least_extent)
            if mappings.pieces and not dtype.hasobject:
                stored.route, reason = "pieces", "it is virtual, and made of whole rows"
                stored.sources, stored.pieces = tuple(source.stored for source in sources), mappings.pieces
        elif plist.get_external_count():
            reason = "its bytes are in external files"
            stored.external_folder, external = _external_files(where, plist, real, nbytes)
            stamps += external
            sample = _ends(external[0].path, plist.get_external(0)[1], min(nbytes, plist.get_external(0)[2]))
        elif layout == h5py.h5d.COMPACT:
            reason = "it is stored in its header"
            sample = b"" if dtype.hasobject or not nbytes else np.asarray(dataset[()]).tobytes()
        elif chunks is None:
            # Behind a user block, storage that was never allocated has an offset all the same.
            if written := nbytes > 0 and dataset.id.get_storage_size() > 0:
                stored.offset = offset = dataset.id.get_offset()
                if not dtype.hasobject and offset + dataset.id.get_storage_size() > holder.size:
                    raise DataError(f"{where} reaches beyond the end of the file, which is truncated or corrupt.")
                sample = _ends(real, offset, dataset.id.get_storage_size())
            reason = _needs_conversion(dataset) or ("" if written else "it was never written")
            if not reason:
                stored.route, reason = "map", "it is contiguous and uncompressed"
        else:
            # Asking for one chunk is unsafe while none was ever written: HDF5 then returns an uninitialised size.
            first = dataset.id.chunk_iter(lambda chunk: chunk) if hasattr(dataset.id, "chunk_iter") and nbytes else None
            if first is not None and first.size <= holder.size:
                sample = dataset.id.read_direct_chunk(first.chunk_offset)[1]
            reason = _needs_conversion(dataset) or _needs_library(
                pipeline, math.prod(chunks) * dtype.base.itemsize, first
            )
            if not reason:
                stored.route, reason = "chunks", "its chunks are decoded directly"
                self._list_chunks(stored, dataset)

        if stored.route == "h5py" and (missing := [number for number, _ in pipeline if not filters.available(number)]):
            raise DataError(
                f"{where} needs the HDF5 filter {filters.name_of(missing[0])}, which is not installed. Most filters "
                "come with `pip install hdf5plugin`; for others, set HDF5_PLUGIN_PATH."
            )
        if reason == _CONVERTED and nbytes:
            try:
                dataset[(slice(1),) * len(space)]
            except (OSError, TypeError) as error:
                raise DataError(f"{where} has a type that h5py cannot read: {error}") from None
        stamps = list(dict.fromkeys(stamps))
        sparse = nbytes > _SPARSE * sum(each.size for each in stamps)
        raw = raw_records.raw_form(stored, dataset) if dtype.hasobject else None
        if raw and raw.chunks:
            self._list_chunks(raw, dataset)
        return Examined(stored, reason, stamps, zlib.crc32(sample), sparse, raw)

    def _list_chunks(self, stored: StoredDataset, dataset: Any) -> None:
        assert stored.chunks is not None
        count = math.prod(chunk_grid(stored.shape[: stored.rank], stored.chunks))
        if count <= self._chunks_left:
            self._chunks_left -= count
            stored.chunk_list = addresses.list_chunks(stored, dataset)


def declared(stored: StoredDataset) -> str:
    return f"{stored.path}: {stored.name!r} declares the shape {stored.shape} ({format_size(stored.nbytes)})"


def _pipeline(plist: Any) -> tuple[Filter, ...]:
    found = [plist.get_filter(index) for index in range(plist.get_nfilters())]
    return tuple((number, values[0] if values else 0) for number, _, values, _ in found)


def _needs_conversion(dataset: Any) -> str:
    if dataset.dtype.hasobject:
        return "its rows vary in length"
    # h5py reports bfloat16, for one, as float32.
    if not dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype, logical=True)):
        return _CONVERTED
    return ""


def _needs_library(pipeline: tuple[Filter, ...], chunk_bytes: int, first: Any) -> str:
    if not filters.decodable(pipeline):
        return f"only HDF5 can undo its filters ({', '.join(filters.name_of(number) for number, _ in pipeline)})"
    if first is None:
        return "no chunk of it was found"
    return "its chunks are small" if not pipeline and chunk_bytes < _SMALL_CHUNK else ""


def _ends(path: str, offset: int, size: int) -> bytes:
    count = min(size, _SAMPLE_BYTES)
    with opened(path) as fd:
        return os.pread(fd, count, offset) + os.pread(fd, count, offset + size - count)


def _external_files(where: str, plist: Any, path: str, nbytes: int) -> tuple[str, list[Stamp]]:
    """HDF5 looks for external storage from the working folder. Beside the file is where people expect it."""
    entries = [plist.get_external(index) for index in range(plist.get_external_count())]
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", os.path.dirname(path))
    folders = [os.path.abspath(prefix)] if prefix else [os.path.dirname(path), os.getcwd()]
    first = os.fsdecode(entries[0][0])
    folder = next((each for each in folders if os.path.exists(os.path.join(each, first))), folders[0])
    stamps: list[Stamp] = []
    for name, offset, size in entries:
        file, used = os.path.join(folder, os.fsdecode(name)), min(size, nbytes)
        if (used or not stamps) and (not os.path.exists(file) or os.path.getsize(file) < offset + used):
            raise DataError(f"{where} keeps its bytes in {file}, which is missing or truncated.")
        stamps += [Stamp.of(file)] if used or not stamps else []
        nbytes -= used
    return folder, stamps
