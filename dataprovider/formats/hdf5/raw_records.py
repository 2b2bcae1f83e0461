"""Describe elements that have a type of variable length in them as they lie in the file.

HDF5 loads every value of such an element, even when it is asked for another member. In its *raw
form*, the element is a record in which a reference into the heap stands for each value.
"""

from typing import Any

import h5py
import numpy as np
from msgspec.structs import replace

from dataprovider.formats.hdf5 import addresses, filters
from dataprovider.formats.hdf5.heap import REFERENCE
from dataprovider.formats.hdf5.stored import StoredDataset


def raw_form(stored: StoredDataset, dataset: Any) -> StoredDataset | None:
    """Return the dataset with its raw type and a read path for that, or None if it has none."""
    file_properties = h5py.h5i.get_file_id(dataset.id).get_create_plist()
    raw_type = _raw_type(dataset.id.get_type())
    if raw_type is None or dataset.is_virtual:
        return None
    if file_properties.get_sizes() != (8, 8):
        return None  # Its addresses and lengths are not as wide as those in `REFERENCE`.
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return None  # A chunk that was never written would not be zeros.
    raw = replace(stored, dtype=raw_type, raw=True, heap_base=file_properties.get_userblock())

    if stored.chunks:
        # An edge chunk may be left unfiltered. With the shuffle filter alone, nothing would tell.
        is_only_shuffled = [number for number, _ in stored.pipeline] == [filters.SHUFFLE]
        if not addresses.first_chunk(dataset) or is_only_shuffled:
            return None
        if not filters.decodable(stored.pipeline):
            return None
        return replace(raw, read_path="chunks")

    size = dataset.id.get_storage_size()
    if size and size == raw.nbytes and stored.offset and stored.offset + size <= stored.holder.size:
        return replace(raw, read_path="map")
    return None


def _raw_type(type_id: Any) -> np.dtype[Any] | None:
    """Return the raw form of a type, without any member that HDF5 would have to convert.

    A type has none if its values of variable length lie within an array or an inner record.
    """
    if _is_plain_reference(type_id):
        return REFERENCE
    if type_id.get_class() != h5py.h5t.COMPOUND:
        return None
    names = []
    formats = []
    offsets = []
    # HDF5 gives the offsets as they are in memory, where a string takes less room than its
    # reference does in the file.
    growth = 0
    for index in sorted(range(type_id.get_nmembers()), key=type_id.get_member_offset):
        member = type_id.get_member_type(index)
        offset = type_id.get_member_offset(index) + growth
        if _is_plain_reference(member):
            formats.append(REFERENCE)
            growth += REFERENCE.itemsize - member.get_size()
        elif member.dtype.hasobject:
            return None
        elif is_exact(member):
            formats.append(member.dtype)
        else:
            continue
        names.append(type_id.get_member_name(index).decode(errors="replace"))
        offsets.append(offset)
    itemsize = type_id.get_size() + growth
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})


def _is_plain_reference(type_id: Any) -> bool:
    """Return whether a type is a string of any length, or a sequence of NumPy's numbers."""
    if type_id.get_class() == h5py.h5t.VLEN:
        element = type_id.get_super()
        return element.dtype.kind in "iuf" and is_exact(element)
    return bool(type_id.get_class() == h5py.h5t.STRING and type_id.is_variable_str())


def is_exact(type_id: Any) -> bool:
    """Return whether h5py's NumPy type has the very same bytes. bfloat16 comes as float32."""
    return bool(type_id.equal(h5py.h5t.py_create(type_id.dtype, logical=True)))
