"""The groups and arrays of a store, as the scan sees them."""

import math
import os
import posixpath
import struct
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError
from dataprovider.files.remote.failures import NotAllowed
from dataprovider.files.stamps import Stamp
from dataprovider.formats.format import Format
from dataprovider.formats.info import DatasetInfo, Description
from dataprovider.formats.nodes import Dataset, Group, Node, Summary
from dataprovider.formats.zarr import attributes, metadata
from dataprovider.formats.zarr.hierarchy import (
    CANNOT_BE_LISTED,
    Entry,
    Hierarchy,
    NoStore,
    store_around,
)
from dataprovider.formats.zarr.layout import Encoding
from dataprovider.sizes import GIB, MIB

ROOT_ARRAY = "data"
"""The name of the array in a store that is only an array."""

_MAX_CHUNK_BYTES = 4 * GIB
_MAX_CHECKSUM_BYTES = 4 * MIB
_LEAST_HOLLOW_VALUES = 1 << 27  # A smaller array is never refused as too large.
_HOLLOW_LOOKS = 16


class _ZarrNode(Node):
    """What groups and arrays share.

    A path may lead into a store, as `era5.zarr/t2m` does. `stored_name` and `parent` then go by
    the whole store, as they do behind a link, so that the conventions find times and gene names.
    """

    _hierarchy: Hierarchy
    _entry: Entry

    def _place_in_whole_store(self) -> tuple[Group, str] | None:
        """If the path leads into a store, return that store's root, and this node's name there."""
        if around := store_around(self.path):
            store, key = around
            with suppress(NoStore, NotAllowed):
                name = posixpath.join("/", key, self._entry.key).rstrip("/")
                return self.format.open(store), name
        return None

    @property
    def stored_name(self) -> str:
        if place := self._place_in_whole_store():
            return place[1]
        return super().stored_name

    @property
    def parent(self) -> Group:
        root = self.format.open(self.path)
        own_name = super().stored_name
        is_outermost = self._entry.key == self._hierarchy.root.key
        if is_outermost and (place := self._place_in_whole_store()):
            root, own_name = place
        name = posixpath.dirname(own_name)
        parent = root.child(name)
        if isinstance(parent, Group):
            return parent
        # Some writers leave out the documents of the groups on the way to an array.
        assert isinstance(root, ZarrGroup)
        name = name.lstrip("/")
        implied = Entry(posixpath.join(root._entry.key, name), {}, self._entry.stamps)
        return ZarrGroup(self.format, root._hierarchy, name, implied)

    @property
    def native(self) -> Any:
        from dataprovider.formats.zarr.library import open_natively

        return open_natively(self._hierarchy, self._entry)


class ZarrGroup(_ZarrNode, Group):
    """A group. A store that is only an array has a root group too, with that one array in it."""

    def __init__(self, format: Format, hierarchy: Hierarchy, name: str, entry: Entry) -> None:
        super().__init__(format, hierarchy.path, name, attrs=attributes.attributes_of(entry))
        self._hierarchy = hierarchy
        self._entry = entry
        self._nodes: dict[str, Node] = {}

    @property
    def stamp(self) -> Stamp:
        """The stamp of its metadata document."""
        return self._entry.stamps[0]

    def names(self) -> Sequence[str]:
        if self._entry.is_array:
            return [ROOT_ARRAY]
        return self._hierarchy.names(self._entry.key)

    def first_names(self, count: int) -> Sequence[str]:
        if self._entry.is_array:
            return [ROOT_ARRAY]
        return sorted(self._hierarchy.possible_names(self._entry.key) or [])[:count]

    def all_names(self) -> Iterator[str]:
        return self._names_below(frozenset())

    def _names_below(self, above: frozenset[Hashable]) -> Iterator[str]:
        above |= {self.identity}
        for name in self.names():
            yield name
            node = self.child(name)
            if isinstance(node, ZarrGroup) and node.identity not in above:
                yield from (f"{name}/{inner}" for inner in node._names_below(above))

    def is_empty(self) -> bool:
        if self._entry.is_array:
            return False
        return self._hierarchy.is_empty(self._entry.key)

    def child(self, name: str) -> Node | None:
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if name.startswith("/") and self.name != "/":
            return self.format.open(self.path).child(name)
        if not steps:
            return self
        if ".." in steps or "\0" in name:
            return None
        name = "/".join(steps)
        if name not in self._nodes:
            node = self._open(name)
            if node is None:
                return None
            self._nodes[name] = node
        return self._nodes[name]

    def _open(self, name: str) -> Node | None:
        if self._entry.is_array:
            entry = self._entry if name == ROOT_ARRAY else None
        else:
            entry = self._hierarchy.entry(posixpath.join(self._entry.key, name))
        if entry is None:
            return None
        full_name = posixpath.join(self.name, name).lstrip("/")
        if not entry.is_array:
            return ZarrGroup(self.format, self._hierarchy, full_name, entry)
        try:
            return ZarrArray(self.format, self._hierarchy, full_name, entry)
        except DataError as error:
            return UnreadableArray(self.format, self.path, full_name, entry, str(error))

    def find(self, name: str) -> Node | None:
        if self._entry.is_array and name in ("/", "."):
            name = ROOT_ARRAY
        node = self.child(name)
        if node is None and self._hierarchy.is_consolidated:
            self._refuse_if_added(name)
        if (
            node is None
            and not self._entry.is_array
            and self._hierarchy.possible_names(self._entry.key) is None
        ):
            raise ConfigError(f"{self.path} has no dataset {name!r}. It {CANNOT_BE_LISTED}")
        return node

    def _refuse_if_added(self, name: str) -> None:
        """Otherwise a `default` would stand in for an array that the store has."""
        folder = self._hierarchy.root.key if name.startswith("/") else self._entry.key
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if ".." in steps or "\0" in name:
            return
        with suppress(NotAllowed):
            if self._hierarchy.read_entry(posixpath.join(folder, *steps)):
                raise _outdated(f"{self.path}: {self.name_of(name)!r}", "has been added")

    @property
    def identity(self) -> Hashable:
        """A local folder may be a link to one above it."""
        folder = self._hierarchy.folder.name_of(self._entry.key)
        if self._entry.stamps[0].is_remote:
            return folder
        return os.path.realpath(folder)


class UnreadableArray(Dataset):
    """An array with an unknown type or codec. It is in nobody's way until its values are wanted."""

    def __init__(self, format: Format, path: str, name: str, entry: Entry, problem: str) -> None:
        shape = entry.document["shape"]
        if not isinstance(shape, list) or not all(isinstance(length, int) for length in shape):
            shape = []
        super().__init__(
            format, DatasetInfo(path, name, np.dtype("V1"), tuple(shape), entry.stamps[0])
        )
        self._problem = problem

    def describe(self) -> NoReturn:
        raise DataError(self._problem)

    def read(self, rows: range | None = None, member: str | None = None) -> NoReturn:
        raise DataError(self._problem)


class ZarrArray(_ZarrNode, Dataset):
    """An array. Raises `DataError` if its metadata cannot be used."""

    def __init__(self, format: Format, hierarchy: Hierarchy, name: str, entry: Entry) -> None:
        where = f"{hierarchy.path}: {name!r}"
        self._hierarchy = hierarchy
        self._entry = entry
        self._was_checked = False  # against its own document, if the entry is a consolidated copy
        self._metadata = metadata.interpret(where, entry)
        dtype, shape, chunks, layout, _ = self._metadata
        attrs = attributes.attributes_of(entry)
        try:
            missing_value = attributes.missing_value_of(entry, dtype, layout.fill_value)
        except (ValueError, struct.error):
            raise DataError(
                f"{where} has a _FillValue that is not a number. Mend that attribute."
            ) from None
        if missing_value is not None:
            attrs["_FillValue"] = missing_value
        if dtype == np.int8 and str(attrs.get("dtype")) == "bool" and layout.encoding.rest is None:
            dtype = np.dtype(bool)  # xarray has stored booleans so.

        since = hierarchy.folder.time_after(hierarchy.opened_at, self._keys_at_the_ends())
        info = DatasetInfo(
            hierarchy.path,
            name,
            dtype,
            shape,
            file=entry.stamps[0],
            chunks=chunks,
            is_compressed=bool(layout.encoding.steps or layout.encoding.rest),
            has_cheap_chunks=not entry.stamps[0].is_remote,
            key=msgspec.json.encode(replace(layout, since=since)),
        )
        super().__init__(format, info, attrs, attributes.dimension_names_of(entry))

    @property
    def has_netcdf_defaults(self) -> bool:
        return False

    def coordinates(self, axis: int) -> Sequence[Dataset]:
        """A group inherits the coordinates of the groups above it, as in xarray's DataTree."""
        beside = super().coordinates(axis)
        dimension = dict(enumerate(self.dimension_names)).get(axis)
        if beside or dimension is None:
            return beside
        group = self.parent
        while group.stored_name != "/":
            group = group.parent
            coordinate = group.child(dimension)
            if (
                isinstance(coordinate, Dataset)
                and coordinate.dimension_names == (dimension,)
                and coordinate.shape == (self.shape[axis],)
            ):
                return [coordinate]
        return []

    def read(self, rows: range | None = None, member: str | None = None) -> Array:
        if not self._was_checked:  # Times, categories and names are read without `describe`.
            self._check_consolidated()
        return super().read(rows, member)

    def _keys_at_the_ends(self) -> list[str]:
        return [self._key_at(0), self._key_at(1)]

    def _key_at(self, share: float) -> str:
        """Return the key of the file of chunks that lies at this share of every axis."""
        _, shape, chunks, layout, _ = self._metadata
        counts = layout.sharding.counts if layout.sharding else [1] * len(shape)
        position = []
        for length, chunk_length, count in zip(shape, chunks, counts, strict=True):
            last = max(0, length - 1) // (chunk_length * count)
            position.append(int(share * last))
        return layout.key_of(position)

    def describe(self) -> Description:
        stamps = [*self._entry.stamps, *self._check_consolidated()]
        first_file, last_file = map(self._stamp_of, self._keys_at_the_ends())
        if first_file is not None:
            # While all rows come from the cache, this shows that the array was written anew.
            stamps.append(first_file)
            if self._lies_as_it_is(first_file):
                self._info = replace(self._info, file=first_file, chunks=None, offset=0, key=None)

        chunk_bytes = math.prod(self._info.chunks or ()) * self.dtype.itemsize
        if chunk_bytes > _MAX_CHUNK_BYTES:
            raise DataError(
                f"{self.where} has chunks of {chunk_bytes:,} bytes, "
                "and at most 4 GiB are decoded at once. "
                "Write it with smaller chunks."
            )
        # Decoding large chunks would slow the start, so the sizes of their files must do.
        sizes = [file.size for file in (first_file, last_file) if file is not None]
        checksum = zlib.crc32(repr(sizes).encode())
        if chunk_bytes <= _MAX_CHECKSUM_BYTES and not self.dtype.hasobject:
            with suppress(ValueError):  # A filter may leave the rows of a damaged chunk out.
                checksum = self._checksum_of_ends()
        return Description(self._info, stamps, checksum, is_hollow=self._is_hollow())

    def _is_hollow(self) -> bool:
        """Archives often declare years that are not filled yet, so one chunk of a few is enough."""
        return self.size >= _LEAST_HOLLOW_VALUES and not self._has_a_later_chunk()

    def _has_a_later_chunk(self) -> bool:
        """Look at some evenly spread chunks. The first would not show that the shape is true."""
        shares = np.linspace(1, 0, _HOLLOW_LOOKS, endpoint=False)
        keys = dict.fromkeys(map(self._key_at, shares))
        return any(map(self._stamp_of, keys))

    def summarize(self) -> Summary:
        summary = super().summarize()
        _, _, chunks, layout, codec_names = self._metadata
        filters = [name for name in codec_names if name not in ("bytes", "sharding_indexed")]
        summary = summary._replace(chunks=str(chunks), filters="+".join(filters) or "-")
        if layout.sharding is not None:
            shards = tuple(
                length * count for length, count in zip(chunks, layout.sharding.counts, strict=True)
            )
            summary = summary._replace(chunks=f"{chunks} in shards of {shards}")
        if layout.encoding.rest is not None:
            return summary._replace(
                read_path="zarr", reason="only zarr itself knows these codecs, which is slower"
            )
        if self._info.offset is None:
            return summary._replace(read_path="direct decoding")
        return summary

    def _stamp_of(self, key: str) -> Stamp | None:
        file = self._hierarchy.folder.open(key)
        if file is None:
            return None
        with file:
            return file.stamp

    def _lies_as_it_is(self, first_file: Stamp) -> bool:
        """Return whether the array is one chunk without codecs, which the package can map."""
        _, shape, chunks, layout, _ = self._metadata
        is_plain = layout.encoding == Encoding([]) and layout.sharding is None
        return is_plain and chunks == shape and first_file.size == self._info.nbytes

    def _check_consolidated(self) -> list[Stamp]:
        """Compare the array's own document with the consolidated copy, and return its stamps."""
        stamps = []
        if self._hierarchy.is_consolidated:
            with suppress(NotAllowed):
                stamps = self._compare_with(self._hierarchy.read_entry(self._entry.key))
        self._was_checked = True
        return stamps

    def _compare_with(self, own: Entry | None) -> list[Stamp]:
        if own is None:
            # Some servers have only the consolidated copy. If the chunks are gone too, the array
            # was removed, and all its rows would come as the fill value.
            if self.size and not (self._stamp_of(self._key_at(0)) or self._has_a_later_chunk()):
                raise _outdated(self.where, "has been removed")
            return []
        actual = metadata.interpret(self.where, own)
        is_same = actual.essentials == self._metadata.essentials
        if not (is_same and attributes.are_equal(own, self._entry)):
            raise _outdated(self.where, "has changed")
        return own.stamps


def _outdated(where: str, change: str) -> DataError:
    return DataError(
        f"{where} {change} since the metadata of its store was consolidated. "
        "Run zarr.consolidate_metadata on the store."
    )
