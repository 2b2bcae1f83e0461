"""Elements that have a variable-length type in them, as they lie in the file.

HDF5 loads every value of such an element, even when it is asked for another member. Read raw, the element is a record
in which a reference stands for each value.
"""

import math
from typing import Any

import h5py
import numpy as np
from msgspec.structs import replace

from dataprovider.formats.hdf5 import addresses, filters
from dataprovider.formats.hdf5.heap import REFERENCE
from dataprovider.formats.hdf5.stored import StoredDataset


def raw_form(stored: StoredDataset, dataset: Any) -> StoredDataset | None:
    """`stored` with the type of those records, and a route to them. None if they cannot be had so."""
    file = h5py.h5i.get_file_id(dataset.id).get_create_plist()
    record = _record(dataset.id.get_type())
    if record is None or dataset.is_virtual or file.get_sizes() != (8, 8):
        return None
    if not (addresses.first_chunk(dataset) if stored.chunks else dataset.id.get_storage_size()):
        return None
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return None  # a chunk that was never written would not be zeros
    raw = replace(stored, dtype=record, raw=True, heap_base=file.get_userblock())
    if stored.chunks:
        # An edge chunk may be left unfiltered, and with the shuffle filter alone nothing would tell.
        only_shuffled = [number for number, _ in stored.pipeline] == [filters.SHUFFLE]
        return replace(raw, route="chunks") if filters.decodable(stored.pipeline) and not only_shuffled else None
    whole = dataset.id.get_storage_size() == math.prod(stored.shape) * record.itemsize
    if stored.offset and whole and stored.offset + raw.nbytes <= stored.holder.size:
        return replace(raw, route="map")
    return None


def _record(type_id: Any) -> np.dtype[Any] | None:
    """It lacks any member that HDF5 would have to convert. None for variable types within arrays or members."""
    if type_id.get_class() != h5py.h5t.COMPOUND:
        return REFERENCE if _is_plain_reference(type_id) else None
    members, growth = [], 0
    for index in sorted(range(type_id.get_nmembers()), key=type_id.get_member_offset):
        name, member = type_id.get_member_name(index).decode(errors="replace"), type_id.get_member_type(index)
        # HDF5 gives the offsets as they are in memory, where a string takes less room than its reference does.
        offset = type_id.get_member_offset(index) + growth
        if _is_plain_reference(member):
            members.append((name, REFERENCE, offset))
            growth += REFERENCE.itemsize - member.get_size()
        elif member.dtype.hasobject:
            return None
        elif _is_exact(member):
            members.append((name, member.dtype, offset))
    names, formats, offsets = map(list, zip(*members, strict=True))
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": type_id.get_size() + growth})


def _is_plain_reference(type_id: Any) -> bool:
    """Whether it is a string of any length, or a sequence of numbers that are stored as NumPy has them."""
    if type_id.get_class() == h5py.h5t.VLEN:
        return type_id.get_super().dtype.kind in "iuf" and _is_exact(type_id.get_super())
    return bool(type_id.get_class() == h5py.h5t.STRING and type_id.is_variable_str())


def _is_exact(type_id: Any) -> bool:
    return bool(type_id.equal(h5py.h5t.py_create(type_id.dtype, logical=True)))
