"""Find out how a dataset is stored, and choose the way to read it from that."""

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
from dataprovider.formats.hdf5 import (
    addresses,
    dimensions,
    filters,
    raw_records,
    remote_nodes,
    virtual,
    written,
)
from dataprovider.formats.hdf5.bit_fields import read_slices
from dataprovider.formats.hdf5.open_files import OpenFiles, address_of, refuse_if_being_written
from dataprovider.formats.hdf5.stored import Filter, StoredDataset
from dataprovider.formats.hdf5.virtual_sources import SourceName
from dataprovider.formats.hdf5.written import Boxes
from dataprovider.sizes import KIB

MAX_REMOTE_CHUNKS = 1 << 18
"""The most chunks that are listed through a URL. A larger index is fetched as it is needed."""

_FINGERPRINT_BYTES = 4 * KIB  # They are taken from each end of a dataset, for its checksum.
_SMALL_CHUNK = 2 * KIB  # Below this, HDF5's loop over plain chunks beats one in Python.
_HOLLOW_RATIO = 10_000  # This is ten times what deflate can achieve.
# HDF5 keeps a virtual dataset's source files open, and gives fill values when it cannot open one
# more. So it is asked for no more than so many at one opening.
_VIRTUAL_FILES = 32
_CONVERTED = "its type in the file is not a NumPy type, so HDF5 converts it"


class ExaminedStorage(Struct):
    """All that the scan finds out about one dataset. Readers get only `stored`."""

    stored: StoredDataset
    stamps: list[Stamp]  # of every file that the dataset depends on
    reason: str = ""  # why it has its read path, for `inspect`
    checksum: int = 0
    is_hollow: bool = False  # It declares far more bytes than its files hold.
    raw: StoredDataset | None = None  # for a type of variable length; see `raw_records`
    absent: list[str] = []  # the files that would make it longer if they appeared
    written: Boxes | None = None  # None if all was written, or if its fill value means the rest
    # The unwritten rest holds netCDF's default integer, which only unpacking marks as missing.
    has_netcdf_fill: bool = False
    source_names: list[SourceName] = []  # of a virtual dataset


class StorageExaminer:
    """Examines the datasets of one part, each once.

    Args:
        most_chunks: How many chunks it may list, over all datasets.
    """

    def __init__(self, files: OpenFiles, most_chunks: int = 0) -> None:
        self.files = files
        self._chunks_left = most_chunks
        self._examined: dict[tuple[str, str], ExaminedStorage] = {}
        self._dimensions = dimensions.UnlimitedDimensions()
        self._is_matlab: dict[str, bool] = {}
        self._stamps: dict[str, Stamp] = {}

    def stamp_of(self, path: str) -> Stamp:
        if path not in self._stamps:
            self._stamps[path] = self.files.access.stamp_of(path)
        return self._stamps[path]

    def is_matlab(self, path: str) -> bool:
        if path not in self._is_matlab:
            head = self.files.access.read(self.stamp_of(path), 0, len(b"MATLAB"))
            self._is_matlab[path] = bytes(head) == b"MATLAB"
        return self._is_matlab[path]

    def examine(self, path: str, name: str, dataset: Any = None) -> ExaminedStorage:
        """Return what is known of a dataset. `dataset` is h5py's, if the caller has opened it."""
        if (path, name) not in self._examined:
            stamp = self.stamp_of(path)
            if dataset is None:
                dataset = self.files.file(path)[name]
            self._examined[path, name] = self._examine(path, name, dataset, stamp)
        return self._examined[path, name]

    def _examine(self, path: str, name: str, dataset: Any, stamp: Stamp) -> ExaminedStorage:
        where = f"{path}: {name!r}"
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            raise DataError(f"{where} has a type that h5py cannot read: {error}") from None
        holder = self._holder_of(path, dataset, stamp)
        properties = dataset.id.get_create_plist()
        layout = properties.get_layout()

        mapped = None
        if layout == h5py.h5d.VIRTUAL:
            mapped = virtual.layout_of(self.files, where, dataset, holder.path)
            space = mapped.shape
        else:
            space = dataset.shape
        if space is None:  # HDF5's null dataspace
            space = (0,)
        shape = (*space, *dtype.shape)
        stored = StoredDataset(path, name, dtype.base, shape, len(space), "h5py", holder)
        stored.pipeline = _pipeline(properties)
        if holder != stamp:
            refuse_if_being_written(holder.path, dataset)
            stored.linked_address = address_of(dataset)

        # Each of these chooses the read path, and returns some bytes for the checksum.
        examined = ExaminedStorage(stored, [stamp, holder])
        if mapped:
            fingerprint = self._examine_virtual(examined, dataset, mapped)
        elif properties.get_external_count():
            fingerprint = _examine_external(self.files.access, examined, properties)
        elif layout == h5py.h5d.COMPACT:
            fingerprint = _examine_compact(examined, dataset)
        elif layout == h5py.h5d.CHUNKED:
            stored.chunks = (*properties.get_chunk(), *dtype.shape)
            fingerprint = self._examine_chunked(examined, dataset)
        else:
            fingerprint = _examine_contiguous(self.files.access, examined, dataset)
        _check_readable(examined, dataset)

        examined.checksum = zlib.crc32(fingerprint)
        examined.stamps = list(dict.fromkeys(examined.stamps))
        file_bytes = sum(file.size for file in examined.stamps)
        examined.is_hollow = stored.nbytes > _HOLLOW_RATIO * file_bytes
        if dtype.hasobject and is_in_reach(holder):
            examined.raw = raw_records.raw_form(stored, dataset)
        if examined.raw and examined.raw.chunks:
            self._list_chunks(examined.raw, dataset)
        # The usual contiguous dataset was written as a whole, which takes no further call to tell.
        if stored.nbytes and not stored.offset and not stored.external_folder:
            has_fill_value = written.sets_fill_value(properties)
            if mapped:
                of_sources = [self.examine(*source).written for source in mapped.sources]
                examined.written = written.written_of_virtual(
                    stored, mapped, of_sources, has_fill_value
                )
            else:
                examined.has_netcdf_fill = dimensions.fills_with_default_integer(stored, dataset)
                if examined.has_netcdf_fill or not has_fill_value:
                    examined.written = _written_boxes(examined, dataset)
        return examined

    def _holder_of(self, path: str, dataset: Any, stamp: Stamp) -> Stamp:
        """Return the file that has a dataset's bytes. An external link leads away from `path`."""
        if stamp.is_remote:
            holder: Stamp = dataset.stream.stamp
            return holder
        holder_path = os.fsdecode(h5py.h5f.get_name(dataset.id))
        if holder_path == path:
            return stamp
        return self.stamp_of(str(Path(holder_path).absolute()))

    def _examine_virtual(
        self, examined: ExaminedStorage, dataset: Any, mapped: virtual.VirtualLayout
    ) -> bytes:
        stored = examined.stored
        sources = [self.examine(path, name) for path, name in mapped.sources]
        examined.source_names = mapped.sources
        examined.absent = list(mapped.absent)
        source_filters: list[Filter] = []
        for source in sources:
            examined.stamps += source.stamps
            examined.absent += source.absent
            source_filters += source.stored.pipeline
        stored.pipeline = tuple(dict.fromkeys(source_filters))
        # The order of a numbered series is cut without regard to its sources' chunks.
        if not mapped.is_numbered:
            for source in sources:
                if len(source.stored.shape) == len(stored.shape):
                    stored.chunks = source.stored.chunks
                    break

        if mapped.pieces and not stored.dtype.hasobject:
            examined.reason = "it is virtual, and made of whole rows"
            stored.read_path = "pieces"
            stored.sources = tuple(source.stored for source in sources)
            stored.pieces = mapped.pieces
        else:
            examined.reason = "it is virtual"
            _leave_virtual_to_hdf5(examined, dataset, mapped, sources)

        if mapped.is_numbered:
            return b"[]"
        return repr([source.checksum for source in sources]).encode()

    def _examine_chunked(self, examined: ExaminedStorage, dataset: Any) -> bytes:
        stored = examined.stored
        first_chunk = addresses.first_chunk(dataset) if stored.nbytes else None
        examined.reason = _why_converted(dataset) or _why_hdf5_reads_chunks(stored, first_chunk)
        if not examined.reason:
            examined.reason = "its chunks are decoded directly"
            stored.read_path = "chunks"
            self._list_chunks(stored, dataset)

        fingerprint = b""
        if first_chunk is not None and first_chunk.size <= stored.holder.size:
            # An index that turns its axes names another chunk, which may be absent.
            with suppress(RuntimeError):
                _, fingerprint = dataset.id.read_direct_chunk(first_chunk.chunk_offset)

        dimensions.fill_up(stored, dataset, self._dimensions.shape_of(stored.holder.path, dataset))
        if stored.written_shape:
            examined.reason = "it ends before its netCDF dimension does"
        return fingerprint

    def _list_chunks(self, stored: StoredDataset, dataset: Any) -> None:
        count = math.prod(stored.chunk_counts)
        if stored.holder.is_remote and count > MAX_REMOTE_CHUNKS:
            return
        if count <= self._chunks_left and is_in_reach(stored.holder):
            self._chunks_left -= count
            stored.chunk_list = addresses.list_chunks(stored, dataset)


def is_in_reach(file: Stamp) -> bool:
    """Return whether a file's bytes can be had without HDF5."""
    return file.is_remote or maps.can_map(file)


def ends_of(access: FileAccess, file: Stamp, offset: int, size: int) -> bytes:
    """Return the first and the last bytes of a stretch of a file, for a checksum."""
    count = min(size, _FINGERPRINT_BYTES)
    starts = (offset, offset + size - count)
    if file.is_remote:
        access.will_read(file, [(start, start + count) for start in starts])
    elif count == size:
        return 2 * bytes(access.read(file, offset, count))
    return b"".join([access.read(file, start, count) for start in starts])


def _leave_virtual_to_hdf5(
    examined: ExaminedStorage,
    dataset: Any,
    mapped: virtual.VirtualLayout,
    sources: list[ExaminedStorage],
) -> None:
    """Note which files lie behind which region, or raise if HDF5 could not open them."""
    stored = examined.stored
    if stored.holder.is_remote and remote_nodes.maps_other_files(dataset):
        what = "is virtual, and not made of whole rows of fixed size. So HDF5 must open its sources"
        raise remote_nodes.refusal(stored.path, stored.name, what)
    if dataset.shape != mapped.shape:
        raise DataError(
            f"{stored.where} is virtual, and HDF5 cannot open its {len(sources):,} sources at "
            "once. Raise ulimit -n, or read the sources themselves."
        )
    paths_of_sources = []
    for source in sources:
        paths_of_sources.append(tuple(stamp.path for stamp in source.stamps))
    regions = []
    for first, last, source_number in mapped.bounds:
        regions.append((first, last, paths_of_sources[source_number]))
    stored.regions = tuple(regions)

    n_files = len({stamp.path for stamp in examined.stamps})
    if n_files > _VIRTUAL_FILES and not mapped.is_numbered:
        shapes = np.array([np.subtract(last, first) + 1 for first, last, _ in mapped.bounds])
        stored.most_at_once = tuple((shapes.min(axis=0) * _VIRTUAL_FILES).tolist())


def _examine_contiguous(access: FileAccess, examined: ExaminedStorage, dataset: Any) -> bytes:
    stored = examined.stored
    size = dataset.id.get_storage_size()
    examined.reason = _why_converted(dataset)
    # The size must tell: behind a user block, storage that was never allocated has an offset too.
    if not stored.nbytes or not size:
        examined.reason = examined.reason or "it was never written"
        return b""
    stored.offset = dataset.id.get_offset()
    if not stored.dtype.hasobject and stored.offset + size > stored.holder.size:
        raise DataError(
            f"{stored.where} reaches beyond the end of the file, which is truncated or damaged."
        )
    if not examined.reason and not is_in_reach(stored.holder):
        examined.reason = "ulimit -v forbids a map of it"
    if not examined.reason:
        examined.reason = "it is contiguous and uncompressed"
        stored.read_path = "map"
    return ends_of(access, stored.holder, stored.offset, size)


def _examine_compact(examined: ExaminedStorage, dataset: Any) -> bytes:
    examined.reason = "it is stored in its header"
    if examined.stored.dtype.hasobject or not examined.stored.nbytes:
        return b""
    return np.asarray(read_slices(dataset)).tobytes()


def _examine_external(access: FileAccess, examined: ExaminedStorage, properties: Any) -> bytes:
    """Examine a dataset whose bytes lie in raw files beside the HDF5 file."""
    stored = examined.stored
    if stored.holder.is_remote:
        raise remote_nodes.refusal(stored.path, stored.name, "must be read from external raw files")
    examined.reason = "its bytes are in external files"
    first_name, first_offset, first_size = properties.get_external(0)
    stored.external_folder = _external_folder(stored.holder.path, os.fsdecode(first_name))

    stamps: list[Stamp] = []
    bytes_left = stored.nbytes
    for index in range(properties.get_external_count()):
        name, offset, size = properties.get_external(index)
        used_bytes = min(size, bytes_left)
        if index > 0 and not used_bytes:
            continue
        path = os.path.join(stored.external_folder, os.fsdecode(name))
        if not os.path.exists(path) or os.path.getsize(path) < offset + used_bytes:
            raise DataError(
                f"{stored.where} keeps its bytes in {path}, which is missing or truncated."
            )
        stamps.append(Stamp.of(path))
        bytes_left -= used_bytes
    examined.stamps += stamps
    return ends_of(access, stamps[0], first_offset, min(stored.nbytes, first_size))


def _external_folder(path: str, first_name: str) -> str:
    """Return the folder that has the raw files of a dataset in the file at `path`.

    HDF5 looks only in the working folder, but people expect them beside the HDF5 file.
    """
    beside = os.path.dirname(path)
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", beside)
    if prefix:
        return str(Path(prefix).absolute())
    for folder in (beside, os.getcwd()):
        if os.path.exists(os.path.join(folder, first_name)):
            return folder
    return beside


def _written_boxes(examined: ExaminedStorage, dataset: Any) -> Boxes | None:
    """Return the written boxes of a dataset that is not virtual, or None if all was written."""
    stored = examined.stored
    if stored.written_shape is not None:
        boxes = None
        if dataset.size:
            within_extent = replace(stored, shape=stored.written_shape)
            boxes = written.written_chunks(within_extent, dataset, listed=stored)
        if examined.has_netcdf_fill:
            return dimensions.cut_to_extent(stored, boxes)
        return boxes
    if stored.chunks:
        return written.written_chunks(stored, dataset, listed=examined.raw or stored)
    if dataset.id.get_storage_size():
        return None
    return written.nothing(stored)


def _check_readable(examined: ExaminedStorage, dataset: Any) -> None:
    """Raise during the scan if HDF5 will have to read the dataset, and cannot."""
    stored = examined.stored
    for number, _ in stored.pipeline:
        if stored.read_path == "h5py" and not filters.available(number):
            raise DataError(
                f"{stored.where} needs the HDF5 filter {filters.name_of(number)}, which is not "
                "installed. Most filters come with `pip install hdf5plugin`; for others, set "
                "HDF5_PLUGIN_PATH."
            )
    if examined.reason == _CONVERTED and stored.nbytes:
        try:
            read_slices(dataset, (slice(1),) * stored.rank)
        except (OSError, TypeError) as error:
            raise DataError(f"{stored.where} has a type that h5py cannot read: {error}") from None


def _pipeline(properties: Any) -> tuple[Filter, ...]:
    pipeline = []
    for index in range(properties.get_nfilters()):
        number, _, parameters, _ = properties.get_filter(index)
        first_parameter = parameters[0] if parameters else 0
        pipeline.append((number, first_parameter))
    return tuple(pipeline)


def _why_converted(dataset: Any) -> str:
    """Return why HDF5 must convert a dataset's values, or "" if NumPy can take their bytes."""
    type_id = dataset.id.get_type()
    if dataset.dtype.hasobject:
        if type_id.detect_class(h5py.h5t.REFERENCE):
            return "it has members that are references"
        return "its rows vary in length"
    if not raw_records.is_exact(type_id):
        return _CONVERTED
    return ""


def _why_hdf5_reads_chunks(stored: StoredDataset, first_chunk: Any) -> str:
    """Return why a dataset's chunks are left to HDF5, or "" if they are not."""
    assert stored.chunks is not None
    if not filters.decodable(stored.pipeline):
        names = ", ".join(filters.name_of(number) for number, _ in stored.pipeline)
        return f"only HDF5 can undo its filters ({names})"
    if first_chunk is None:
        return "no chunk of it was found"
    chunk_bytes = math.prod(stored.chunks) * stored.dtype.itemsize
    if chunk_bytes < _SMALL_CHUNK and not stored.pipeline and not stored.holder.is_remote:
        return "its chunks are small"
    return ""
