"""`ArraysFormat`: some named arrays behind the interface of `dataprovider.formats`."""

import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.files.access import FileAccess
from dataprovider.files.contiguous import Contiguous
from dataprovider.files.stamps import Stamp
from dataprovider.formats import Box, Dataset, DatasetInfo, Description, Format, Group
from dataprovider.formats.arrays.array_file import ArrayFile
from dataprovider.formats.nodes import Node

_MAX_HINTED_SPREAD = 4  # A strided box is read ahead if it lies within so many times its bytes.

SPARSE_MEMBERS = ("data", "indices", "indptr", "shape")
"""A sparse matrix `X` is the arrays `X/data` and so on, as SciPy's CSR format has them."""


class ArraysFormat(Format):
    """Arrays that each have a file or some memory of their own, and count as one file together.

    No path leads to such a set, so the scan makes a format for each. Readers need only the
    `DatasetInfo`. The package reads arrays in C order by itself, so the methods here get only those
    with other strides, which their `key` has.

    Args:
        arrays: What `open` gives, under any path.
    """

    def __init__(self, access: FileAccess, arrays: Mapping[str, ArrayFile] | None = None) -> None:
        super().__init__(access)
        self._arrays = arrays or {}

    def open(self, path: str) -> "ArrayGroup":
        return ArrayGroup(self, path, self._arrays)

    def stamp_of(self, path: str) -> Stamp:
        files = [array.file for array in self._arrays.values()]
        return next((file for file in files if file.path == path), files[0])

    def read_box(self, dataset: DatasetInfo, box: Box, out: Array) -> None:
        array = _array_of(dataset)
        if array.is_fortran:
            _transposed(array).read_box(self.access, box[::-1], out.T)
        else:
            slices = tuple(slice(axis.start, axis.stop) for axis in box)
            out[...] = array.mapped(self.access, out.nbytes)[slices]

    def read_rows(self, dataset: DatasetInfo, rows: Rows, out: Array) -> bool:
        array = _array_of(dataset)
        if not array.file.is_remote:
            out[...] = array.mapped(self.access, out.nbytes)[rows]
            return True
        # Only a .npy file can be remote. It is in Fortran's order, and so has column after column.
        n_columns = math.prod(array.shape[1:])
        places = np.arange(n_columns)[:, None] * array.shape[0] + rows
        values = np.empty(places.size, array.dtype)
        _transposed(array).take(self.access, places.ravel(), values)
        out[...] = values.reshape(out.shape[::-1]).T
        return True

    def will_read(self, dataset: DatasetInfo, box: Box, keep: bool) -> None:
        array = _array_of(dataset)
        if array.is_fortran:
            self.access.will_read(array.file, _transposed(array).ranges(box[::-1]))
            return
        start = array.offset
        stop = array.offset + array.dtype.itemsize
        for axis, stride in zip(box, array.strides or (), strict=True):
            start += min(axis[0] * stride, axis[-1] * stride)
            stop += max(axis[0] * stride, axis[-1] * stride)
        box_bytes = math.prod(map(len, box)) * array.dtype.itemsize
        if stop - start <= _MAX_HINTED_SPREAD * box_bytes:
            self.access.will_read(array.file, [(start, stop)])


class ArrayGroup(Group):
    """Arrays side by side. A slash in a name means nothing here, except for `SPARSE_MEMBERS`."""

    def __init__(self, format: ArraysFormat, path: str, arrays: Mapping[str, ArrayFile]) -> None:
        super().__init__(format, path)
        self._arrays = arrays
        # The planner tidies the names that it asks for, as it would a path.
        self._names = {posixpath.normpath(name): name for name in arrays}

    def names(self) -> Sequence[str]:
        return list(self._arrays)

    def child(self, name: str) -> Node | None:
        given_name = self._names.get(posixpath.normpath(name))
        if given_name is not None:
            return _ArrayDataset(
                self.format, _info_of(self.path, given_name, self._arrays[given_name])
            )
        if not name.strip("/."):
            return self
        return self._sparse_matrix(posixpath.normpath(name))

    def _sparse_matrix(self, name: str) -> Group | None:
        member_names = [f"{name}/{member}" for member in SPARSE_MEMBERS]
        if not all(member in self._names for member in member_names):
            return None
        *members, shape = (self[member] for member in member_names)
        attributes = {"encoding-type": "csr_matrix", "shape": shape.read()}
        return Group(self.format, self.path, name, members, attributes)

    @property
    def native(self) -> Mapping[str, Array]:
        """The arrays by their names.

        Local ones are maps, and remote ones are fetched when asked for.
        """
        arrays = _ArraysOnDemand(self, self._arrays)
        if any(array.file.is_remote for array in self._arrays.values()):
            return arrays
        return dict(arrays)


class _ArrayDataset(Dataset):
    def describe(self) -> Description:
        """`ArraySource` has a checksum of its own, over all arrays of a part."""
        return Description(self._info, [self._info.file])

    @property
    def parent(self) -> Group:
        """An empty group, so that no convention takes a neighbour for categories or names."""
        return Group(self.format, self.path)


class _ArraysOnDemand(Mapping[str, Array]):
    def __init__(self, group: ArrayGroup, arrays: Mapping[str, ArrayFile]) -> None:
        self._group = group
        self._arrays = arrays
        self._fetched: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        array = self._arrays[name]
        if not array.file.is_remote:
            return array.mapped(self._group.format.access)
        if name not in self._fetched:
            self._fetched[name] = self._group[name].read()
        return self._fetched[name]

    def __contains__(self, name: Any) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def _info_of(path: str, name: str, array: ArrayFile) -> DatasetInfo:
    info = DatasetInfo(path, name, array.dtype, array.shape, array.file)
    if array.strides is None:
        info.offset = array.offset
        return info
    info.key = [array.offset, *array.strides]
    # A row that lies in one piece, as in `rows[::2]`, is copied as quickly as from any map.
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    row_span = array.dtype.itemsize
    for length, stride in zip(array.shape[1:], array.strides[1:], strict=True):
        row_span += (length - 1) * abs(stride)
    info.has_cheap_chunks = abs(array.strides[0]) >= row_bytes or row_span <= row_bytes
    return info


def _array_of(dataset: DatasetInfo) -> ArrayFile:
    offset, *strides = dataset.key
    return ArrayFile(dataset.file, offset, dataset.dtype, dataset.shape, tuple(strides))


def _transposed(array: ArrayFile) -> Contiguous:
    return Contiguous(array.file, array.offset, array.dtype, array.shape[::-1])
