"""Why a file cannot be opened or read, in words that name the cure."""

import errno
import os
from collections.abc import Callable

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
_LIMITS = {errno.ENOMEM: "Is ulimit -v too low?", errno.EMFILE: "Raise ulimit -n."}

BEING_WRITTEN = (
    "is still open for writing, perhaps in SWMR mode. Rows that change cannot be shuffled, so close it there first, or "
    "read a copy."
)


def why_not_opened(head: Callable[[], bytes | memoryview], error: OSError) -> str:
    """The rest of a sentence about the file. `head` gives its first bytes."""
    text = str(error)
    if error.errno == errno.EAGAIN or "already open for write" in text or "SWMR write access" in text:
        return f"{BEING_WRITTEN} If its writer crashed, `h5clear -s` resets the mark, but data may be missing."
    if "truncated file" in text:
        return f"is truncated: it is shorter than its header says. Copy or download it again. ({text})"
    if "signature not found" in text:
        return not_hdf5(bytes(head()))
    return f"cannot be opened: {explain(error)}"


def not_hdf5(head: bytes) -> str:
    known = (what for start, what in _OTHER_FORMATS.items() if head.lower().startswith(start.lower()))
    what = next(known, None) if head else "empty. Leave it out"
    return f"is not an HDF5 file: it is {what}." if what else "is not an HDF5 file. Leave it out, or convert it."


def explain(error: BaseException) -> str:
    """Only the system's errors tell their cause. With any other, the file may well be valid."""
    if isinstance(error, OSError) and error.errno:
        return f"{os.strerror(error.errno)}. {_LIMITS.get(error.errno, '')}".rstrip()
    return f"{error}. If h5py or h5dump fails on it too, and it was once readable, it is damaged."
