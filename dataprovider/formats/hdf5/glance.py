"""A quick look at a dataset. A file may have a hundred thousand, and h5py's objects are slow."""

import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import h5py
import numpy as np

from dataprovider.formats.hdf5 import addresses, raw_records, storage
from dataprovider.formats.hdf5.storage import StorageExaminer
from dataprovider.formats.hdf5.stored import info_of
from dataprovider.formats.info import DatasetInfo
from dataprovider.formats.nodes import Glance

_NETCDF_ATTRIBUTES = ("DIMENSION_LIST", "NAME")


def glance_at(
    examiner: StorageExaminer, path: str, name: str, telling_attributes: Sequence[str]
) -> Glance | None:
    """Carry out `Group.glance` for a local file."""
    dataset = h5py.h5d.open(examiner.files.file(path).id, name.encode())
    if h5py.h5f.get_name(dataset) != path.encode():
        return None
    if h5py.h5a.get_num_attrs(dataset):
        for attribute in (*telling_attributes, *_NETCDF_ATTRIBUTES):
            if h5py.h5a.exists(dataset, attribute.encode()):
                return None
    encoded_type = dataset.get_type().encode()
    contiguous = _of_contiguous(examiner, path, name, dataset, encoded_type)
    return contiguous or _of_chunked(examiner, path, name, dataset, encoded_type)


def _of_contiguous(
    examiner: StorageExaminer, path: str, name: str, dataset: Any, encoded_type: bytes
) -> Glance | None:
    offset = dataset.get_offset()
    dtype = _exact_type(encoded_type)
    if not offset or dtype is None:
        return None
    stamp = examiner.stamp_of(path)
    size = dataset.get_storage_size()
    shape = dataset.shape
    is_whole = size and size == math.prod(shape) * dtype.itemsize and offset + size <= stamp.size
    if not (is_whole and storage.is_in_reach(stamp)):
        return None
    info = DatasetInfo(path, name, dtype.base, (*shape, *dtype.shape), stamp, offset=offset)
    checksum = zlib.crc32(storage.ends_of(examiner.files.access, stamp, offset, size))
    return Glance((encoded_type, shape), info, checksum, np.array([[0, 0, offset]]))


@lru_cache(256)
def _exact_type(encoded_type: bytes) -> np.dtype[Any] | None:
    """Return NumPy's type for one of HDF5's, if that has the very same bytes."""
    type_id = h5py.h5t.decode(encoded_type)
    dtype: np.dtype[Any] = type_id.dtype
    if dtype.hasobject or not raw_records.is_exact(type_id):
        return None
    return dtype


def _of_chunked(
    examiner: StorageExaminer, path: str, name: str, dataset: Any, encoded_type: bytes
) -> Glance | None:
    stamp = examiner.stamp_of(path)
    examined = examiner.examine(path, name, h5py.Dataset(dataset, readonly=True))
    stored = examined.stored
    if stored.read_path != "chunks" or examined.stamps != [stamp] or examined.written is not None:
        return None
    extents = addresses.extents_of(stored, {stamp: 0})
    is_one_run = None if extents is None else len(extents) == 1
    is_listed = stored.chunk_list is not None
    likeness = (encoded_type, stored.shape, stored.chunks, stored.pipeline, is_listed, is_one_run)
    return Glance(likeness, info_of(stored), examined.checksum, extents)
