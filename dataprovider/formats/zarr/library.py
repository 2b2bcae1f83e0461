"""zarr-python itself: the groups that users' functions get, and chunks with rare codecs."""

import asyncio
import json
import posixpath
import warnings
from collections.abc import AsyncIterator, Iterable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.buffer import cpu
from zarr.storage import MemoryStore, StorePath

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.files.folders import Folder
from dataprovider.formats.zarr.hierarchy import V2_CONSOLIDATED, V3_DOCUMENT, Entry, Hierarchy
from dataprovider.sizes import MIB


def decode_chunk(document: str, stored: bytes) -> Array:
    """Return the values of an array of one chunk, given its metadata and that chunk's bytes."""
    array, files = _array_of_one_chunk(document)
    key = array.metadata.encode_chunk_key((0,) * array.ndim)
    files[key] = cpu.Buffer.from_bytes(stored)
    try:
        return np.ascontiguousarray(array[...], array.dtype)
    finally:
        del files[key]


@lru_cache(maxsize=256)
def _array_of_one_chunk(document: str) -> tuple[Any, dict[str, Any]]:
    files: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are advice for the store's author.
        return zarr.Array.from_dict(StorePath(MemoryStore(files)), json.loads(document)), files


def open_natively(hierarchy: Hierarchy, entry: Entry) -> Any:
    """Return zarr's own group or array, which reads through this package's access to the files."""
    store = _ReadOnlyStore(hierarchy)
    version = hierarchy.root.document["zarr_format"]
    if entry.is_array:
        return zarr.open_array(store, path=entry.key, mode="r", zarr_format=version)
    root_key = hierarchy.root.key
    options = dict(mode="r", zarr_format=version, use_consolidated=hierarchy.is_consolidated)
    root = zarr.open_group(store, path=root_key, **options)
    if entry.key == root_key:
        return root
    return root[entry.key.removeprefix(root_key).lstrip("/")]


def _without_consolidated_copy(key: str, data: bytes) -> bytes | None:
    """Return a file as a function gets it, if the rows are not read by consolidated metadata.

    zarr would trust the copy in any group, which may be outdated and tell of other rows.
    """
    name = posixpath.basename(key)
    if name == V2_CONSOLIDATED:
        return None
    if name != V3_DOCUMENT or b"consolidated_metadata" not in data:
        return data
    document = json.loads(data)
    document.pop("consolidated_metadata", None)
    return json.dumps(document).encode()


class _ReadOnlyStore(Store):  # type: ignore[misc]
    """zarr calls these methods on a thread of its own, while the caller of zarr waits."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__(read_only=True)
        self._hierarchy = hierarchy
        self._folder: Folder = hierarchy.folder

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ReadOnlyStore) and other._hierarchy is self._hierarchy

    def __str__(self) -> str:
        return self._hierarchy.path

    async def get(
        self, key: str, prototype: Any = None, byte_range: ByteRequest | None = None
    ) -> Any:
        if byte_range is None:
            data = await self._read_whole(key)
        else:
            data = self._read_range(key, byte_range)
        if data is None:
            return None
        buffer_type = cpu.Buffer if prototype is None else prototype.buffer
        return buffer_type.from_bytes(data)

    async def _read_whole(self, key: str) -> bytes | None:
        self._folder.will_read(key, MIB)
        await asyncio.sleep(0)  # zarr's other reads are announced meanwhile, and fetched together.
        contents = self._folder.read(key, MIB)
        if contents is None:
            return None
        if self._hierarchy.is_consolidated:
            return contents[0]
        return _without_consolidated_copy(key, contents[0])

    def _read_range(self, key: str, byte_range: ByteRequest) -> bytes | None:
        file = self._folder.open(key)
        if file is None:
            return None
        with file:
            wanted = range(file.stamp.size)
            if isinstance(byte_range, RangeByteRequest):
                wanted = wanted[byte_range.start : byte_range.end]
            elif isinstance(byte_range, OffsetByteRequest):
                wanted = wanted[byte_range.offset :]
            else:
                wanted = wanted[max(0, len(wanted) - byte_range.suffix) :]
            return bytes(file.read(wanted.start, len(wanted)))

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]
    ) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self.get(key, byte_range=RangeByteRequest(0, 0)) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yield only groups and arrays, which is all that reading needs."""
        for name in self._hierarchy.names(posixpath.normpath("/" + prefix).strip("/")):
            yield name

    def list_prefix(self, prefix: str) -> NoReturn:
        raise DataError(
            f"The chunks of {self} cannot be listed here. Open the store with zarr for that."
        )

    def list(self) -> NoReturn:
        self.list_prefix("")

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()
