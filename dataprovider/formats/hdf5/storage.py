"""How a dataset is stored, and from that the way to read it."""

import math
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.errors import DataError
from dataprovider.files import maps
from dataprovider.files.access import FileAccess
from dataprovider.files.stamps import Stamp
from dataprovider.formats.hdf5 import addresses, dimensions, filters, raw_records, remote_nodes, virtual, written
from dataprovider.formats.hdf5.bit_fields import read_slices
from dataprovider.formats.hdf5.open_files import OpenFiles, address_of, refuse_if_being_written
from dataprovider.formats.hdf5.stored import Filter, StoredDataset, chunk_grid
from dataprovider.formats.hdf5.written import Boxes
from dataprovider.sizes import KIB

_SAMPLE_BYTES = 4 * KIB  # at each end of a dataset, for its checksum
_SMALL_CHUNK = 2 * KIB  # below this, HDF5's loop over plain chunks beats one in Python
MAX_REMOTE_CHUNKS = 1 << 18  # that are listed; of a larger index, only the parts that are needed are fetched
_SPARSE = 10_000  # ten times what deflate can achieve
# HDF5 keeps a virtual dataset's source files open, and gives fill values when it cannot open one more.
_VIRTUAL_FILES = 32
_CONVERTED = "its type in the file is not a NumPy type, so HDF5 converts it"


class Examined(Struct):
    """A dataset, and what the scan has found out beside the way to its bytes."""

    stored: StoredDataset
    stamps: list[Stamp]  # of every file that it depends on
    reason: str = ""  # for the route
    checksum: int = 0
    sparse: bool = False  # far more is declared than the files hold
    raw: StoredDataset | None = None  # of a type that varies in length; see `raw_records`
    absent: list[str] = []  # as in `Part`
    written: Boxes | None = None  # None if all of it was written, or if its fill value is meant for the rest
    has_netcdf_fill: bool = False  # the rest holds netCDF's default integer, which only unpacking marks as missing
    source_names: list[virtual.SourceName] = []  # of a virtual dataset


class Examiner:
    """Examines the datasets of one part, each once, and lists as many of their chunks as `most_chunks` allows."""

    def __init__(self, files: OpenFiles, most_chunks: int = 0) -> None:
        self.files, self._chunks_left = files, most_chunks
        self._known: dict[tuple[str, str], Examined] = {}
        self._dimensions = dimensions.UnlimitedDimensions()
        self._heads: dict[str, bytes] = {}
        self._stamps: dict[str, Stamp] = {}

    def stamp_of(self, path: str) -> Stamp:
        if path not in self._stamps:
            self._stamps[path] = self.files.access.stamp_of(path)
        return self._stamps[path]

    def is_matlab(self, path: str) -> bool:
        if path not in self._heads:
            self._heads[path] = bytes(self.files.access.read(self.stamp_of(path), 0, 6))
        return self._heads[path] == b"MATLAB"

    def examine(self, path: str, name: str, dataset: Any = None) -> Examined:
        if (path, name) not in self._known:
            stamp = self.stamp_of(path)
            if dataset is None:
                dataset = self.files.file(path)[name]
            self._known[path, name] = self._examine(path, name, dataset, stamp)
        return self._known[path, name]

    def _examine(self, path: str, name: str, dataset: Any, stamp: Stamp) -> Examined:
        where = f"{path}: {name!r}"
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            raise DataError(f"{where} has a type that h5py cannot read: {error}") from None
        if stamp.is_remote:
            holder = dataset.stream.stamp
        else:
            real = os.fsdecode(h5py.h5f.get_name(dataset.id))
            holder = stamp if real == path else self.stamp_of(str(Path(real).absolute()))
        plist = dataset.id.get_create_plist()
        layout = plist.get_layout()
        mappings = virtual.mappings_of(self.files, where, dataset, holder.path) if layout == h5py.h5d.VIRTUAL else None
        space = mappings.shape if mappings else dataset.shape
        space = (0,) if space is None else space
        stored = StoredDataset(path, name, dtype.base, (*space, *dtype.shape), len(space), "h5py", holder)
        stored.pipeline = _pipeline(plist)
        if holder != stamp:
            refuse_if_being_written(holder.path, dataset)
            stored.linked_address = address_of(dataset)

        found = Examined(stored, [stamp, holder])
        if mappings:
            sample = self._virtual(found, dataset, mappings)
        elif plist.get_external_count():
            if holder.is_remote:
                raise remote_nodes.refusal(path, name, "must be read from external raw files")
            found.reason = "its bytes are in external files"
            stored.external_folder, external = _external_files(where, plist, holder.path, stored.nbytes)
            found.stamps += external
            _, offset, size = plist.get_external(0)
            sample = ends_of(self.files.access, external[0], offset, min(stored.nbytes, size))
        elif layout == h5py.h5d.COMPACT:
            found.reason = "it is stored in its header"
            sample = b"" if dtype.hasobject or not stored.nbytes else np.asarray(read_slices(dataset)).tobytes()
        elif layout == h5py.h5d.CHUNKED:
            stored.chunks = (*plist.get_chunk(), *dtype.shape)
            sample = self._chunked(found, dataset)
        else:
            sample = _contiguous(self.files.access, found, dataset, where)
        if layout == h5py.h5d.CHUNKED:
            dimensions.fill_up(where, stored, dataset, self._dimensions.shape_of(holder.path, dataset))
            if stored.written_shape:
                found.reason = "it ends before its netCDF dimension does"
        _check_readable(found, dataset, where)

        found.stamps, found.checksum = list(dict.fromkeys(found.stamps)), zlib.crc32(sample)
        found.sparse = stored.nbytes > _SPARSE * sum(each.size for each in found.stamps)
        found.raw = raw_records.raw_form(stored, dataset) if dtype.hasobject and is_in_reach(holder) else None
        if found.raw and found.raw.chunks:
            self._list_chunks(found.raw, dataset)
        if stored.nbytes:
            found.written = self._written(found, dataset, plist, mappings)
        return found

    def _written(self, found: Examined, dataset: Any, plist: Any, mappings: virtual.Mappings | None) -> Boxes | None:
        stored = found.stored
        if stored.offset or stored.external_folder:  # the usual contiguous dataset, which needs no further call
            return None
        if mappings:
            of_sources = [self.examine(*source).written for source in mappings.sources]
            return written.written_of_virtual(stored, mappings, of_sources, written.sets_fill_value(plist))
        found.has_netcdf_fill = dimensions.fills_with_default_integer(stored, dataset)
        if written.sets_fill_value(plist) and not found.has_netcdf_fill:
            return None
        if stored.written_shape is not None:
            within_extent = replace(stored, shape=stored.written_shape)
            boxes = written.written_chunks(within_extent, dataset, listed=stored) if dataset.size else None
            return dimensions.cut_to_extent(stored, boxes) if found.has_netcdf_fill else boxes
        if stored.chunks:
            return written.written_chunks(stored, dataset, listed=found.raw or stored)
        return None if dataset.id.get_storage_size() else written.nothing(stored)

    # Each of these chooses the route, and returns some of the dataset's bytes for its checksum.

    def _virtual(self, found: Examined, dataset: Any, mappings: virtual.Mappings) -> bytes:
        stored, sources = found.stored, [self.examine(*each) for each in mappings.sources]
        found.stamps += [each for source in sources for each in source.stamps]
        found.absent = [*mappings.absent, *(each for source in sources for each in source.absent)]
        stored.pipeline = tuple({each: None for source in sources for each in source.stored.pipeline})
        found.source_names = mappings.sources
        numbered = mappings.numbered  # the order of such a dataset is cut without regard to its sources' chunks
        alike = (each.stored.chunks for each in sources if len(each.stored.shape) == len(stored.shape) and not numbered)
        stored.chunks = next(alike, None)
        if mappings.pieces and not stored.dtype.hasobject:
            stored.route, found.reason = "pieces", "it is virtual, and made of whole rows"
            stored.sources, stored.pieces = tuple(source.stored for source in sources), mappings.pieces
        else:
            found.reason = "it is virtual"
            if stored.holder.is_remote and any(each.file_name != "." for each in dataset.virtual_sources()):
                what = "is virtual, and not made of whole rows of fixed size. So HDF5 must open its sources"
                raise remote_nodes.refusal(stored.path, stored.name, what)
            paths = [tuple(stamp.path for stamp in source.stamps) for source in sources]
            stored.regions = tuple((low, high, paths[number]) for low, high, number in mappings.bounds)
            if dataset.shape != mappings.shape:
                raise DataError(
                    f"{stored.path}: {stored.name!r} is virtual, and HDF5 cannot open its {len(sources):,} sources at "
                    "once. Raise ulimit -n, or read the sources themselves."
                )
            if len({each.path for each in found.stamps}) > _VIRTUAL_FILES and not numbered:
                lengths = np.array([np.subtract(high, low) + 1 for low, high, _ in mappings.bounds])
                stored.most_at_once = tuple((lengths.min(axis=0) * _VIRTUAL_FILES).tolist())
        return b"[]" if numbered else repr([source.checksum for source in sources]).encode()

    def _chunked(self, found: Examined, dataset: Any) -> bytes:
        stored = found.stored
        assert stored.chunks is not None
        first = addresses.first_chunk(dataset) if stored.nbytes else None
        chunk_bytes = math.prod(stored.chunks) * stored.dtype.itemsize
        found.reason = _needs_conversion(dataset) or _needs_library(stored.pipeline, first)
        if not (found.reason or stored.pipeline or stored.holder.is_remote) and chunk_bytes < _SMALL_CHUNK:
            found.reason = "its chunks are small"
        if not found.reason:
            stored.route, found.reason = "chunks", "its chunks are decoded directly"
            self._list_chunks(stored, dataset)
        if first is None or first.size > stored.holder.size:
            return b""
        with suppress(RuntimeError):  # an index that turns its axes names another chunk, which may be absent
            sample: bytes = dataset.id.read_direct_chunk(first.chunk_offset)[1]
            return sample
        return b""

    def _list_chunks(self, stored: StoredDataset, dataset: Any) -> None:
        assert stored.chunks is not None
        count = math.prod(chunk_grid(stored.shape[: stored.rank], stored.chunks))
        most = min(self._chunks_left, MAX_REMOTE_CHUNKS) if stored.holder.is_remote else self._chunks_left
        if count <= most and is_in_reach(stored.holder):
            self._chunks_left -= count
            stored.chunk_list = addresses.list_chunks(stored, dataset)


def is_in_reach(file: Stamp) -> bool:
    """Whether its bytes can be had without HDF5."""
    return file.is_remote or maps.can_map(file)


def _contiguous(access: FileAccess, found: Examined, dataset: Any, where: str) -> bytes:
    stored, size = found.stored, dataset.id.get_storage_size()
    # Behind a user block, storage that was never allocated has an offset all the same.
    if not (stored.nbytes and size):
        found.reason = _needs_conversion(dataset) or "it was never written"
        return b""
    stored.offset = dataset.id.get_offset()
    if not stored.dtype.hasobject and stored.offset + size > stored.holder.size:
        raise DataError(f"{where} reaches beyond the end of the file, which is truncated or damaged.")
    found.reason = _needs_conversion(dataset) or ("" if is_in_reach(stored.holder) else "ulimit -v forbids a map of it")
    if not found.reason:
        stored.route, found.reason = "map", "it is contiguous and uncompressed"
    return ends_of(access, stored.holder, stored.offset, size)


def _check_readable(found: Examined, dataset: Any, where: str) -> None:
    stored = found.stored
    if stored.route == "h5py" and (missing := [n for n, _ in stored.pipeline if not filters.available(n)]):
        raise DataError(
            f"{where} needs the HDF5 filter {filters.name_of(missing[0])}, which is not installed. Most filters "
            "come with `pip install hdf5plugin`; for others, set HDF5_PLUGIN_PATH."
        )
    if found.reason == _CONVERTED and stored.nbytes:
        try:
            read_slices(dataset, (slice(1),) * stored.rank)
        except (OSError, TypeError) as error:
            raise DataError(f"{where} has a type that h5py cannot read: {error}") from None


def _pipeline(plist: Any) -> tuple[Filter, ...]:
    found = [plist.get_filter(index) for index in range(plist.get_nfilters())]
    return tuple((number, values[0] if values else 0) for number, _, values, _ in found)


def _needs_conversion(dataset: Any) -> str:
    if dataset.dtype.hasobject:
        holds_references = dataset.id.get_type().detect_class(h5py.h5t.REFERENCE)
        return "it has members that are references" if holds_references else "its rows vary in length"
    # h5py reports bfloat16, for one, as float32.
    if not dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype, logical=True)):
        return _CONVERTED
    return ""


def _needs_library(pipeline: tuple[Filter, ...], first: Any) -> str:
    if not filters.decodable(pipeline):
        return f"only HDF5 can undo its filters ({', '.join(filters.name_of(number) for number, _ in pipeline)})"
    return "no chunk of it was found" if first is None else ""


def ends_of(access: FileAccess, file: Stamp, offset: int, size: int) -> bytes:
    count = min(size, _SAMPLE_BYTES)
    starts = (offset, offset + size - count)
    if file.is_remote:
        access.will_read(file, [(start, start + count) for start in starts])
    elif count == size:
        return 2 * bytes(access.read(file, offset, count))
    return b"".join([access.read(file, start, count) for start in starts])


def _external_files(where: str, plist: Any, path: str, nbytes: int) -> tuple[str, list[Stamp]]:
    """HDF5 looks for external storage from the working folder. Beside the file is where people expect it."""
    entries = [plist.get_external(index) for index in range(plist.get_external_count())]
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", os.path.dirname(path))
    folders = [str(Path(prefix).absolute())] if prefix else [os.path.dirname(path), os.getcwd()]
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
