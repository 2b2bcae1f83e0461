"""Say why a file cannot be opened or read, in words that name the cure."""

import errno
import os
from collections.abc import Callable

# What a file is, by its first bytes.
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"\x1f\x8b": "compressed with gzip. Unpack it with `gunzip`",
    b"PK\x03\x04": "a zip archive. Unpack it with `unzip`",
    b"CDF": "in the netCDF-3 format. Convert it with `nccopy -k nc4`",
    b"MATLAB 5.0": "in MATLAB's older format. Save it again with `save(..., '-v7.3')`",
    b"\x0e\x03\x13\x01": "in the HDF4 format. Convert it with `h4toh5`",
    b"\x93NUMPY": "a NumPy array. Read it with ArraySource",
    b"<!doctype html": "a web page. Download the file again",
    b"<html": "a web page. Download the file again",
}
_CURES = {errno.ENOMEM: "Is ulimit -v too low?", errno.EMFILE: "Raise ulimit -n."}

BEING_WRITTEN = (
    "is still open for writing, perhaps in SWMR mode. Rows that change cannot be shuffled, so "
    "close it there first, or read a copy."
)
_IF_CRASHED = "If its writer crashed, `h5clear -s` resets the mark, but data may be missing."
_TRUNCATED = "is truncated: it is shorter than its header says. Copy or download it again."
_IF_DAMAGED = "If h5py or h5dump fails on it too, and it was once readable, it is damaged."


def why_not_opened(read_head: Callable[[], bytes | memoryview], error: OSError) -> str:
    """Return the rest of a sentence that begins with a file's path.

    Args:
        read_head: Returns the first bytes of the file.
        error: What h5py raised when it tried to open the file.
    """
    text = str(error)
    is_marked = "already open for write" in text or "SWMR write access" in text
    if is_marked or error.errno == errno.EAGAIN:
        return f"{BEING_WRITTEN} {_IF_CRASHED}"
    if "truncated file" in text:
        return f"{_TRUNCATED} ({text})"
    if "signature not found" in text:
        return not_hdf5(bytes(read_head()))
    return f"cannot be opened: {explain(error)}"


def not_hdf5(head: bytes) -> str:
    """Return the rest of a sentence that says what a file with these first bytes is instead."""
    if not head:
        return "is not an HDF5 file: it is empty. Leave it out."
    for signature, what in _OTHER_FORMATS.items():
        if head.lower().startswith(signature.lower()):
            return f"is not an HDF5 file: it is {what}."
    return "is not an HDF5 file. Leave it out, or convert it."


def explain(error: BaseException) -> str:
    """Return a sentence about an error from h5py.

    Only the system's errors tell their cause. With any other, the file may well be valid.
    """
    if isinstance(error, OSError) and error.errno:
        return f"{os.strerror(error.errno)}. {_CURES.get(error.errno, '')}".rstrip()
    return f"{error}. {_IF_DAMAGED}"
