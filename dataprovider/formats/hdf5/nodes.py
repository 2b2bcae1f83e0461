"""h5py's groups, datasets and attributes, as the interface of `dataprovider.formats` has them."""

import itertools
import os
import posixpath
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.files.urls import is_url
from dataprovider.formats.format import Format
from dataprovider.formats.hdf5 import dimensions, filters, heap_guard
from dataprovider.formats.hdf5.bit_fields import has_bit_fields, read_slices
from dataprovider.formats.hdf5.glance import glance_at
from dataprovider.formats.hdf5.open_files import NOT_FOUND, child, refuse_broken_link
from dataprovider.formats.hdf5.storage import ExaminedStorage, StorageExaminer
from dataprovider.formats.hdf5.stored import StoredDataset, info_of
from dataprovider.formats.hdf5.summary import summary_of
from dataprovider.formats.info import DatasetInfo, Description
from dataprovider.formats.nodes import Dataset, Glance, Group, LinkKind, Node, Summary

_LINK_KINDS: dict[int, LinkKind] = {h5py.h5l.TYPE_SOFT: "soft", h5py.h5l.TYPE_EXTERNAL: "external"}


class Hdf5Node(Node):
    """What groups, datasets and named types have in common.

    Args:
        examiner: Shared by all nodes that were found from one root.
        opened: h5py's object.
    """

    def __init__(
        self, format: Format, examiner: StorageExaminer, path: str, name: str, opened: Any
    ) -> None:
        Node.__init__(self, format, path, name, _Attributes(format, examiner, path, opened))
        self.examiner = examiner
        self.opened = opened

    @property
    def stored_name(self) -> str:
        return str(self.opened.name)

    @property
    def parent(self) -> Group:
        parent = self._stored_beside(self.opened.parent)
        assert isinstance(parent, Group)
        return parent

    @property
    def native(self) -> Any:
        filters.load_plugins()  # A user's function may read any dataset.
        return self.opened

    def _stored_beside(self, opened: Any) -> "Hdf5Node":
        holder = _holder_of(self.path, self.opened)
        return _wrap(self.format, self.examiner, holder, str(opened.name), opened)


def _holder_of(path: str, opened: Any) -> str:
    """Return the file that holds an object. Behind a link, that is another than `path`."""
    if not is_url(path):
        return os.fsdecode(h5py.h5f.get_name(opened.id))
    if hasattr(opened, "stream"):
        return str(opened.stream.stamp.path)
    return path


def _wrap(format: Format, examiner: StorageExaminer, path: str, name: str, opened: Any) -> Hdf5Node:
    if isinstance(opened, h5py.Dataset):
        return Hdf5Dataset(format, examiner, path, name, opened)
    if isinstance(opened, h5py.Group):
        return Hdf5Group(format, examiner, path, name, opened)
    return Hdf5Node(format, examiner, path, name, opened)


class _Attributes(Mapping[str, Any]):
    """Reads attributes when they are asked for, past the guard of the heap.

    A reference comes as the node that it leads to.
    """

    def __init__(self, format: Format, examiner: StorageExaminer, path: str, opened: Any) -> None:
        self._format = format
        self._examiner = examiner
        self._path = path
        self._opened = opened
        self._count: int | None = None

    def __len__(self) -> int:
        if self._count is None:
            self._count = h5py.h5a.get_num_attrs(self._opened.id)
        return self._count

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self._opened.attrs)

    def __contains__(self, name: object) -> bool:
        return bool(len(self) and h5py.h5a.exists(self._opened.id, os.fsencode(str(name))))

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        return self[name]

    def __getitem__(self, name: str) -> Any:
        value = heap_guard.read_attribute(self._opened, name)
        if isinstance(value, h5py.Empty) and value.dtype.kind == "S":
            return b""  # This is how netCDF and PyTables store an empty string.
        if isinstance(value, h5py.Reference):
            with suppress(*NOT_FOUND):
                target = self._opened.file[value]
                holder = _holder_of(self._path, self._opened)
                return _wrap(self._format, self._examiner, holder, str(target.name), target)
            return np.array(value, h5py.ref_dtype)
        return value


class Hdf5Group(Hdf5Node, Group):
    """A file, or a group in it."""

    def names(self) -> Sequence[str]:
        # h5py's own iteration is slower, and would give a name that is not UTF-8 as bytes.
        names: list[bytes] = []
        self.opened.id.links.iterate(names.append)
        return [name.decode(errors="surrogateescape") for name in names]

    def first_names(self, count: int) -> Sequence[str]:
        return [os.fsdecode(name) for name in itertools.islice(self.opened, count)]

    def all_names(self) -> Iterator[str]:
        names: list[bytes] = []
        self.opened.id.links.visit(names.append)
        return (name.decode(errors="surrogateescape") for name in names)

    def is_empty(self) -> bool:
        return not len(self.opened)

    def child(self, name: str) -> Node | None:
        opened = child(self.opened, name)
        if opened is None:
            return None
        return _wrap(self.format, self.examiner, self.path, self.name_of(name), opened)

    def find(self, name: str) -> Node | None:
        node = self.child(name)
        if node is None:
            refuse_broken_link(self.opened, name, f"{self.path}: {self.name_of(name)!r}")
        elif isinstance(node, Hdf5Dataset) and node.is_bare_dimension:
            return self.child(dimensions.name_of_variable(self.opened, name, node.where))
        return node

    @property
    def identity(self) -> Hashable:
        identity: Hashable = self.opened.id
        return identity

    def link_kind(self, name: str) -> LinkKind:
        link = self.opened.id.links.get_info(name.encode(errors="surrogateescape"))
        return _LINK_KINDS.get(link.type, "hard")

    def glance(self, name: str, telling_attributes: Sequence[str]) -> Glance | None:
        return glance_at(self.examiner, self.path, name, telling_attributes)


class Hdf5Dataset(Hdf5Node, Dataset):
    """A dataset. Where its type is an array, the axes of that come last in `shape`."""

    @cached_property
    def _whole_type(self) -> np.dtype[Any]:
        try:
            dtype: np.dtype[Any] = self.opened.dtype
        except (TypeError, ValueError) as error:
            raise DataError(f"{self.where} has a type that h5py cannot read: {error}") from None
        return dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self._whole_type
        if dtype == np.uint8 and self.opened.id.get_type().get_class() == h5py.h5t.BITFIELD:
            return np.dtype(np.uint8, metadata={"bitfield": True})
        return dtype.base

    @property
    def shape(self) -> tuple[int, ...]:
        if self.opened.shape is None:
            return (0,)
        return (*self.opened.shape, *self._whole_type.shape)

    @property
    def examined(self) -> ExaminedStorage:
        """All that the scan finds out about how the dataset is stored."""
        return self.examiner.examine(self.path, self.name, self.opened)

    def describe(self) -> Description:
        examined = self.examined
        stored = examined.stored
        if not stored.dtype.names:
            stored = self._with_references(stored)
        written = examined.written
        if written is not None:
            # The axes of an array type lie within one element, so every box covers them.
            element_box = np.array([[0] * len(stored.shape), stored.shape], np.int64)
            element_boxes = np.tile(element_box[:, stored.rank :], (len(written), 1, 1))
            written = np.concatenate([written, element_boxes], axis=2)
        return Description(
            info_of(stored),
            examined.stamps,
            checksum=examined.checksum,
            absent=examined.absent,
            written=written,
            has_netcdf_fill=examined.has_netcdf_fill,
            is_hollow=examined.is_hollow,
            has_shape=stored.shape != (0,) or self.opened.shape is not None,
        )

    def summarize(self) -> Summary:
        filters.load_plugins()
        return summary_of(self.opened, self.examined)

    def _with_references(self, stored: StoredDataset) -> StoredDataset:
        raw = self.examined.raw
        if raw is None:
            return stored
        return replace(stored, references=info_of(raw), heap_base=raw.heap_base)

    def info_of_members(self, members: Sequence[str]) -> DatasetInfo:
        stored = self.examined.stored
        first_type = stored.dtype[members[0]]
        if first_type.hasobject:
            shape = (*stored.shape, *first_type.shape)
            alone = replace(stored, dtype=first_type.base, shape=shape, member=members[0])
            return info_of(self._with_references(alone))
        raw = self.examined.raw
        if raw and set(members) <= set(raw.dtype.names or ()):
            return info_of(raw)
        dtype = np.dtype([(member, stored.dtype[member]) for member in members])
        return info_of(replace(stored, dtype=dtype))

    def read(self, rows: range | None = None, member: str | None = None) -> Array:
        if self.opened.shape is None:
            return np.empty(0, self.dtype)
        slices: tuple[slice, ...] = ()
        if rows is not None and self.opened.shape:
            slices = (slice(rows.start, rows.stop),)
        try:
            return self._read_slices(slices, member)
        except OSError:
            if not filters.load_plugins():
                raise
        return self._read_slices(slices, member)

    def _read_slices(self, slices: tuple[slice, ...], member: str | None) -> Array:
        dataset = heap_guard.guarded(self.opened)
        if member is None:
            return np.asarray(read_slices(dataset, slices))
        if has_bit_fields(dataset):
            return np.asarray(read_slices(dataset, slices)[member])
        return np.asarray(dataset.fields(member)[slices])

    @property
    def is_bare_dimension(self) -> bool:
        return "NAME" in self.attrs and dimensions.is_stub(self.opened)

    @property
    def can_grow(self) -> bool:
        return None in (self.opened.maxshape or ())[:1]

    @property
    def dimension_names(self) -> tuple[str | None, ...]:
        names: list[str | None] = []
        for axis in range(self.ndim if self.attrs else 0):
            scales = self.coordinates(axis)
            names.append(posixpath.basename(scales[0].stored_name) if scales else None)
        return tuple(names)

    def coordinates(self, axis: int) -> Sequence[Dataset]:
        if not self.attrs or axis >= self.opened.ndim:
            return []
        if axis == 0 and self.opened.is_scale:
            return [self]
        if "DIMENSION_LIST" not in self.attrs:
            return []
        axes = heap_guard.dimension_scales(self.opened)
        try:
            scales = [self._stored_beside(scale) for scale in axes[axis].values()]
        except (*NOT_FOUND, IndexError, TypeError):
            return []  # A dataset that was copied without its coordinates still refers to them.
        return [scale for scale in scales if isinstance(scale, Dataset)]

    @property
    def netcdf_fill_value(self) -> Any:
        # Only the fill value tells an older netCDF file. Its variables all have dimensions.
        if "DIMENSION_LIST" in self.attrs and self._whole_type.kind == "f":
            return self.opened.fillvalue
        return None

    @property
    def has_reversed_axes(self) -> bool:
        return self.examiner.is_matlab(self.examined.stored.holder.path)

    def sources(self) -> Iterator[Dataset]:
        for path, name in self.examined.source_names:
            opened = self.examiner.files.file(path)[name]
            yield Hdf5Dataset(self.format, self.examiner, path, name, opened)
