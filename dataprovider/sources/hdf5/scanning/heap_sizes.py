"""How many bytes the rows of a variable-length type hold, so that the cache can give a block its room beforehand.

Such a dataset stores a reference into HDF5's heap for each value, which starts with the value's length. Reading those
touches none of the values. A wrong size costs speed and never a byte, since a block that does not fit is not cached.
"""

import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.errors import DataError
from dataprovider.sizes import KIB, MIB
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import boxes, filters, rows, varying
from dataprovider.sources.hdf5.stored import Origin

_REFERENCE_BYTES = 16  # the length, the address of a collection of the heap, and an index in that
_SLAB_BYTES = 4 * MIB
_MAX_REFERENCES = 1 << 30  # beyond this, the start would wait too long for them
_MAX_READ_BYTES = 64 * MIB  # of values that are read to measure them, where the references are out of reach
_MAX_SPACING = 64 * KIB  # between the places at which the total is noted; a block gets up to twice this too much
_MIN_PLACES = 16


def measure(files: OpenFiles, origin: Origin, n_rows: int, usual_bytes: int, n_places: int) -> bytes | None:
    """An entry of `Storage.sizes`, with `n_places` totals or more. None if the rows cannot be measured quickly."""
    stored = origin.dataset
    assert stored is not None
    n_references = math.prod(stored.shape)
    if not n_references or n_references > _MAX_REFERENCES:
        return None
    found = _reference_reader(files, origin)
    if found is None and n_rows * (usual_bytes + _REFERENCE_BYTES) > _MAX_READ_BYTES:
        return None
    sizes_of, row_bytes = found or (lambda own: varying.read_flat(files, origin, own).sizes, usual_bytes)

    spacing = max(1, min(n_rows // max(_MIN_PLACES, n_places), _MAX_SPACING // (usual_bytes + _REFERENCE_BYTES)))
    span = stored.chunks[0] if stored.chunks else 1
    step = max(1, _SLAB_BYTES // max(1, row_bytes) // span) * span
    totals = np.zeros(-(-n_rows // spacing) + 1, np.int64)
    for start in range(0, n_rows, step):
        own = range(start, min(n_rows, start + step))
        try:
            sizes = sizes_of(own).reshape(len(own), -1).sum(axis=1)
        except DataError:  # the read that needs these rows reports it in their place
            return None
        heads = np.unique(np.append(0, np.arange(-start % spacing, len(own), spacing)))
        totals[(start + heads) // spacing + 1] += np.add.reduceat(sizes, heads)
    return np.append(spacing, totals.cumsum()).tobytes()


def _reference_reader(files: OpenFiles, origin: Origin) -> tuple[Callable[[range], Rows], int] | None:
    """A function that gives the bytes of each value of some rows, and the bytes that it reads for each row."""
    stored = origin.dataset
    assert stored is not None
    dataset = boxes.dataset_of(files, stored)
    record = _record(dataset.id.get_type(), origin.member)
    if record is None or dataset.is_virtual or h5py.h5i.get_file_id(dataset.id).get_create_plist().get_sizes()[0] != 8:
        return None
    if stored.chunks and filters.decodable(stored.pipeline):
        references = replace(stored, dtype=record, route="chunks", raw=True)
    elif stored.offset and dataset.id.get_storage_size() == math.prod(stored.shape) * record.itemsize:
        references = replace(stored, dtype=record, route="map", raw=True)
    else:
        return None
    if references.route == "map" and references.offset + references.nbytes > stored.holder.size:
        return None
    if references.route == "chunks" and not dataset.id.get_storage_size():
        return None  # asking for a chunk is unsafe while none was ever written
    element = stored.dtype if origin.member is None else stored.dtype[origin.member]
    unit = 1 if h5py.check_string_dtype(element) else h5py.check_vlen_dtype(element).itemsize
    shape = stored.row_shape(origin.axis)

    def sizes_of(own: range) -> Rows:
        found = np.empty((len(own), *shape), record)
        rows.read_kept(files, Origin(references, origin.axis), own, found)
        sizes: Rows = found["length"].astype(np.int64) * unit
        return sizes

    return sizes_of, math.prod(shape) * record.itemsize


def _record(type_id: Any, member: str | None) -> np.dtype[Any] | None:
    """A type as large as an element in the file, whose one member is the length. None for nested variable types."""
    offset, size = 0, _REFERENCE_BYTES
    if member is not None:
        # HDF5 gives the offsets as they are in memory, where a string takes less than its reference does.
        growth = 0
        for index in sorted(range(type_id.get_nmembers()), key=type_id.get_member_offset):
            member_type = type_id.get_member_type(index)
            if type_id.get_member_name(index) == member.encode():
                offset = type_id.get_member_offset(index) + growth
            if member_type.dtype.hasobject:
                if member_type.dtype != object:
                    return None
                growth += _REFERENCE_BYTES - member_type.get_size()
        size = type_id.get_size() + growth
    return np.dtype({"names": ["length"], "formats": ["<u4"], "offsets": [offset], "itemsize": size})
