"""Boxes and rows of an array that lies in a file as it would in memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.files.access import FileAccess
from dataprovider.files.maps import SMALL_GAP
from dataprovider.files.remote.fetched import Range
from dataprovider.files.stamps import Stamp
from dataprovider.memory.copying import as_bytes, take_rows
from dataprovider.sizes import MIB

_SLAB_BYTES = 4 * MIB


class Contiguous(NamedTuple):
    """An array in C order at an offset of a file, read without its format's library."""

    file: Stamp
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _strides(self) -> list[int]:
        return [
            math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            for axis in range(len(self.shape))
        ]

    def ranges(self, box: Sequence[range]) -> Iterator[Range]:
        return (own for _, own in self._pieces(box))

    def _pieces(self, box: Sequence[range]) -> Iterator[tuple[tuple[Any, ...], Range]]:
        """Parts of the box that are each fetched in one go: their places in it, and their bytes in
        the file.
        """
        strides, itemsize = self._strides, self.dtype.itemsize
        spans = [itemsize]  # of the box's last axes, ever more of them
        for axis, stride in zip(box[::-1], strides[::-1], strict=True):
            if len(axis) > 1 and stride - spans[-1] >= SMALL_GAP:
                break
            spans.append(spans[-1] + (len(axis) - 1) * stride)
        n_outer = len(box) + 1 - len(spans)
        first = self.offset + sum(
            axis.start * stride for axis, stride in zip(box, strides, strict=True)
        )
        for corner in itertools.product(*(range(len(axis)) for axis in box[:n_outer])):
            start = first + sum(map(int.__mul__, corner, strides))
            yield (*corner, ...), (start, start + spans[-1])

    def read_box(self, access: FileAccess, box: Sequence[range], out: Array) -> None:
        """`out` has the box's shape, and any strides."""
        if box and out.flags.c_contiguous and out.shape[1:] == self.shape[1:]:
            access.read_into(self.file, self.offset + box[0].start * self._strides[0], out)
        elif self.file.is_remote:
            access.will_read(self.file, self.ranges(box))
            for place, (start, _) in self._pieces(box):
                self._copy(access, start, out[place])
        else:
            whole = np.ndarray(
                self.shape, self.dtype, access.maps.bytes_of(self.file, out.nbytes), self.offset
            )
            out[...] = whole[tuple(slice(axis.start, axis.stop) for axis in box)]

    def _copy(self, access: FileAccess, start: int, out: Array) -> None:
        strides = self._strides[len(self.shape) - out.ndim :]
        size = (
            sum((length - 1) * stride for length, stride in zip(out.shape, strides, strict=True))
            + out.itemsize
        )
        if size <= _SLAB_BYTES or not out.ndim:
            out[...] = np.ndarray(
                out.shape, self.dtype, access.read(self.file, start, size), 0, strides
            )
        elif len(out) == 1:
            self._copy(access, start, out[0, ...])
        else:
            self._copy(access, start, out[: len(out) // 2])
            self._copy(access, start + len(out) // 2 * strides[0], out[len(out) // 2 :])

    def take(self, access: FileAccess, rows: Rows, out: Array) -> None:
        """Rows of the width that `out` has, which is C-contiguous."""
        width = out.nbytes // len(out)
        if not self.file.is_remote:
            file = access.maps.bytes_of(self.file, out.nbytes)
            take_rows(file[self.offset : self.offset + self.nbytes], rows, out)
            return
        heads = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts, counts = self.offset + rows[heads] * width, np.diff(heads, append=len(rows))
        access.will_read(
            self.file, zip(starts.tolist(), (starts + counts * width).tolist(), strict=True)
        )
        for start, head, count in zip(
            starts.tolist(), heads.tolist(), counts.tolist(), strict=True
        ):
            access.read_into(self.file, start, as_bytes(out)[head : head + count])
