"""`ArrayFile`: where the values of an uncompressed array lie, and how that is read off a file."""

import errno
import math
from typing import IO, Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError
from dataprovider.files.access import FileAccess, FileStream
from dataprovider.files.maps import FileMaps
from dataprovider.files.stamps import Stamp
from dataprovider.files.urls import plain_path

_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


class ArrayFile(NamedTuple):
    """An array whose values lie in a file as they would in memory."""

    file: Stamp
    offset: int  # of its first value
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # as NumPy has them, or None for C order

    def mapped(self, access: FileAccess, n_wanted_bytes: int = 0) -> Array:
        """Return the array of a local file, read-only and without reading it."""
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        memory = access.maps.bytes_of(self.file, n_wanted_bytes)
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    @property
    def is_fortran(self) -> bool:
        """Whether the file has the transposed array in C order."""
        return self.strides == _fortran_strides(self.dtype, self.shape)


def is_npy(path: str) -> bool:
    """Return whether a path or a URL names a .npy file."""
    return plain_path(path).endswith(".npy")


def of_npy(access: FileAccess, path: str) -> ArrayFile:
    """Read the header of a .npy file."""
    stamp = access.stamp_of(path)
    try:
        with FileStream(access, stamp) if stamp.is_remote else open(path, "rb") as file:
            return _from_header(file, stamp)
    except (OSError, ValueError, EOFError) as error:
        problem = f"{path} is not a whole .npy file of numbers or text: {error}"
        if not is_npy(path):
            problem += ". For a raw file, give {'path': ..., 'dtype': ...}."
        raise DataError(problem) from None


def of_raw(
    access: FileAccess, path: str, dtype: np.dtype[Any], row_shape: tuple[int, ...]
) -> ArrayFile:
    """Describe a file that has nothing but rows of one type and shape."""
    stamp = access.stamp_of(path)
    row_bytes = math.prod(row_shape) * dtype.itemsize
    n_rows, n_extra_bytes = divmod(stamp.size, row_bytes)
    if n_extra_bytes:
        raise DataError(
            f"{path} has {stamp.size:,} bytes, which are no whole number of rows of {dtype} "
            f"{row_shape} ({row_bytes:,} bytes). Check dtype and row_shape, and that the file is "
            "not truncated."
        )
    return ArrayFile(stamp, 0, dtype, (n_rows, *row_shape))


def check_it_can_be_mapped(file: Stamp) -> None:
    """Refuse a local file at the start, if its map would fail in a reader."""
    if file.is_remote or file.is_in_memory or not file.size:
        return
    try:
        FileMaps().bytes_of(file)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise ConfigError(
                f"{file.path} is read through a map, and is larger than ulimit -v allows."
            ) from None
        raise DataError(f"{file.path} cannot be read: {error.strerror}.") from None


def _from_header(file: FileStream | IO[bytes], stamp: Stamp) -> ArrayFile:
    read_header = _HEADER_READERS.get(np.lib.format.read_magic(file))
    if read_header is not None:
        shape, is_fortran, dtype = read_header(file)
        offset = file.tell()
    elif stamp.is_remote:
        raise ValueError("names beyond Latin-1 can be read only from a local file")
    else:
        # NumPy has no other public reader for version 3. The map is private, as all of ours are.
        array = np.lib.format.open_memmap(stamp.path, "c")
        shape = array.shape
        is_fortran = not array.flags.c_contiguous
        dtype = array.dtype
        offset = array.offset

    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if offset + math.prod(shape) * dtype.itemsize > stamp.size:
        raise ValueError("it is truncated")
    # With at most one long axis, the two orders are the same.
    if is_fortran and sum(length > 1 for length in shape) > 1:
        return ArrayFile(stamp, offset, dtype, shape, _fortran_strides(dtype, shape))
    return ArrayFile(stamp, offset, dtype, shape)


def _fortran_strides(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[:axis]) * dtype.itemsize for axis in range(len(shape)))
