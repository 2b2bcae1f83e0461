"""A .npy file, local or remote."""

import errno
import math
from typing import IO, Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError, DataError
from dataprovider.files.access import FileAccess, Stream
from dataprovider.files.contiguous import Contiguous
from dataprovider.files.maps import FileMaps
from dataprovider.files.stamps import Stamp


class Npy(NamedTuple):
    stamp: Stamp
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool

    def mapped(self, access: FileAccess, wanted: int) -> Array:
        memory = access.maps.bytes_of(self.stamp, wanted)
        return np.ndarray(self.shape, self.dtype, memory, self.offset, order="F" if self.fortran else "C")

    def _laid_out(self, rows: range) -> tuple[Contiguous, list[range]]:
        """In Fortran's order, a file has the transposed array."""
        step = -1 if self.fortran else 1
        box = [rows, *map(range, self.shape[1:])]
        return Contiguous(self.stamp, self.offset, self.dtype, self.shape[::step]), box[::step]

    def will_read(self, access: FileAccess, rows: range) -> None:
        array, box = self._laid_out(rows)
        access.will_read(self.stamp, array.ranges(box) if all(box) else ())

    def read(self, access: FileAccess, rows: Rows | range, out: Array) -> None:
        """Without a map."""
        if not out.size:
            return
        if isinstance(rows, range):
            array, box = self._laid_out(rows)
            array.read_box(access, box, out.T if self.fortran else out)
        elif not self.fortran:
            self._laid_out(range(0))[0].take(access, rows, out)
        else:
            n_columns = math.prod(self.shape[1:])
            places = (np.arange(n_columns)[:, None] * self.shape[0] + rows).ravel()
            self._laid_out(range(0))[0].take(access, places, values := np.empty(len(places), self.dtype))
            out[...] = values.reshape(out.shape[::-1]).T


def examine(access: FileAccess, path: str) -> Npy:
    stamp = access.stamp_of(path)
    try:
        with Stream(access, stamp) if stamp.is_remote else open(path, "rb") as file:
            found = _from_header(file, stamp)
        if not stamp.is_remote:
            FileMaps().bytes_of(stamp)  # a map that does not fit is refused now
    except (OSError, ValueError, EOFError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise ConfigError(f"{path} is read through a map, and is larger than ulimit -v allows.") from None
        raise DataError(f"{path} is not a whole .npy file of numbers or text: {error}") from None
    if not found.shape:
        raise DataError(f"{path} holds a single value, and has no rows.")
    return found


def _from_map(stamp: Stamp) -> Npy:
    """NumPy has no other public reader for version 3. The map is private, as all of ours are."""
    array = np.lib.format.open_memmap(stamp.path, "c")
    return Npy(stamp, array.offset, array.dtype, array.shape, not array.flags.c_contiguous)


def _from_header(file: Stream | IO[bytes], stamp: Stamp) -> Npy:
    headers = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
    if (read := headers.get(np.lib.format.read_magic(file))) is None:
        if stamp.is_remote:
            raise ValueError("names beyond Latin-1 can be read only from a local file")
        return _from_map(stamp)
    shape, fortran, dtype = read(file)
    if dtype.hasobject or file.tell() + math.prod(shape) * dtype.itemsize > stamp.size:
        raise ValueError("it holds Python objects" if dtype.hasobject else "it is truncated")
    return Npy(stamp, file.tell(), dtype, shape, fortran and sum(length > 1 for length in shape) > 1)
