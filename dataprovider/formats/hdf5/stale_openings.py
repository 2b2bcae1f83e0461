"""Keep HDF5 from describing a file as it was before it changed.

All openings of one file in a process share HDF5's cache of its metadata. An earlier provider, or
the traceback of an error, may keep an opening alive while another program writes the file anew. A
new opening would then give the old shapes and addresses for the new bytes.
"""

import os
from typing import Any, NamedTuple

import h5py


class _FirstOpening(NamedTuple):
    file_number: Any  # HDF5's, which is the same for all openings that share a cache
    size: int
    modified: int


_first_openings: dict[tuple[int, int], _FirstOpening] = {}  # by device and inode


def is_stale(path: str, file: Any) -> bool:
    """Return whether a newly opened file has changed since an opening whose cache it shares."""
    status = os.stat(path)
    key = (status.st_dev, status.st_ino)
    now = _FirstOpening(file.id.fileno, status.st_size, status.st_mtime_ns)
    first = _first_openings.get(key)
    if first is not None and first.file_number == now.file_number:
        return first != now
    _first_openings[key] = now
    return False


def close_all_openings(file: Any) -> None:
    """Close all that this process has open of a stale file, since none of it reads correctly."""
    objects = h5py.h5f.get_obj_ids(file.id, h5py.h5f.OBJ_ALL & ~h5py.h5f.OBJ_FILE)
    openings = h5py.h5f.get_obj_ids(file.id, h5py.h5f.OBJ_FILE)
    for identifier in [*objects, *openings]:
        while identifier.valid:
            h5py.h5i.dec_ref(identifier)
