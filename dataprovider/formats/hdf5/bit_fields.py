"""Read datasets that have bit fields, which is how PyTables, and so pandas, stores booleans.

From version 3.12 on, PyTables declares that only one bit of such a byte counts. h5py can convert
bit fields only if all their bits do, so these are read without a conversion.
"""

from typing import Any

import h5py
import numpy as np


def read_slices(dataset: Any, slices: tuple[slice, ...] = ()) -> Any:
    """Return `dataset[slices]`, also where h5py has no conversion for the bit fields in it."""
    if not has_bit_fields(dataset):
        return dataset[slices]
    box = [range(length) for length in dataset.shape]
    for axis, rows in enumerate(slices):
        box[axis] = box[axis][rows]
    shape = tuple(map(len, box))
    values = np.empty(shape, dataset.dtype)
    if not values.size:
        return values
    selection = dataset.id.get_space()
    if box:
        selection.select_hyperslab(tuple(rows.start for rows in box), shape)
    memory_type = _memory_type(dataset.id.get_type())
    dataset.id.read(h5py.h5s.create_simple(shape), selection, values, memory_type)
    return values


def has_bit_fields(dataset: Any) -> bool:
    return dataset.id.get_type().detect_class(h5py.h5t.BITFIELD) and not dataset.dtype.hasobject


def _memory_type(stored: Any) -> Any:
    """Return the type that h5py would read into, but with the bit fields as they are stored."""
    if not stored.detect_class(h5py.h5t.BITFIELD):
        return h5py.h5t.py_create(stored.dtype)
    if stored.get_class() == h5py.h5t.ARRAY:
        return h5py.h5t.array_create(_memory_type(stored.get_super()), stored.get_array_dims())
    if stored.get_class() != h5py.h5t.COMPOUND:
        return stored
    dtype = stored.dtype
    compound = h5py.h5t.create(h5py.h5t.COMPOUND, dtype.itemsize)
    for number, name in enumerate(dtype.names):
        member = _memory_type(stored.get_member_type(number))
        compound.insert(stored.get_member_name(number), dtype.fields[name][1], member)
    return compound
