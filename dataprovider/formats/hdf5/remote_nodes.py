"""h5py's files, groups and datasets, over a remote file.

HDF5 takes a file object for *every* file: it would follow a link, or read a virtual dataset's source, in the very file
that names it. So such an opening is made to fail. Links are then followed here, and anything else is refused.
"""

import atexit
import itertools
import math
import posixpath
import struct
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import h5py
import numpy as np

from dataprovider.errors import DataError
from dataprovider.files.access import FileAccess, Stream
from dataprovider.files.stamps import Stamp
from dataprovider.formats.hdf5.heap_guard import check_collection, starts_a_collection
from dataprovider.memory.copying import address_of
from dataprovider.sizes import KIB

Corner = tuple[int, ...]
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_LINKS = 16  # in a row, as in HDF5
_MAX_ANNOUNCED = 1 << 17  # chunks of one read
_CHUNKS_IN_A_LEAF = 28  # of an index, at least; asking for one in so many has all of it fetched
_HEADER_BYTES = KIB


class Opener(Protocol):
    """What a remote file needs of the pool of open files that it belongs to."""

    access: FileAccess
    failure: DataError | None

    @property
    def scout(self) -> "Opener": ...

    def file(self, path: str) -> Any: ...

    def dataset(self, path: str, name: str) -> Any: ...


class _Stream(Stream):
    """What HDF5 reads from."""

    def __init__(self, files: Opener, stamp: Stamp) -> None:
        super().__init__(files.access, stamp)
        self.files = files
        self.length_bytes = 8
        self.is_open = self.has_strayed = False
        self.marker, self.marked_offset = 0, 0
        """A read into the buffer at this address is not carried out. Only its offset is noted."""
        self._base = self._refused = -1  # where the signature is, and where HDF5 looks for it next

    def readinto(self, buffer: Any) -> int:
        target, offset = memoryview(buffer).cast("B"), self.position
        if self.marker and address_of(np.frombuffer(target, np.uint8)) == self.marker:
            self.marked_offset = offset
            return len(target)
        if self.is_open and len(target) == len(_SIGNATURE) and offset in (self._base, self._refused):
            self.has_strayed, self._refused, count = True, max(512, 2 * offset), 0
        else:
            try:
                count = super().readinto(target)
                if starts_a_collection(target[:count]):
                    check_collection(partial(self.access.read, self.stamp), offset, self.length_bytes)
            except DataError as error:
                self.files.failure = error
                raise
        target[count:] = bytes(len(target) - count)
        if not self.is_open and bytes(target[:8]) == _SIGNATURE and self._base < 0:
            self._base = offset
        if bytes(target[:5]) in (b"TREE\0", b"SNOD\1"):
            self._announce_children(target)
        return len(target)

    def _announce_children(self, node: memoryview) -> None:
        """HDF5 would go through a group's index one node after another. A wrong guess here costs only a request."""
        (count,) = struct.unpack_from("<H", node.tobytes().ljust(8), 6)
        first, step = (32, 16) if bytes(node[:4]) == b"TREE" else (16, 40)
        places = range(first, min(len(node) - 7, first + count * step), step)
        starts = [self._base + struct.unpack_from("<Q", node, at)[0] for at in places]
        self.access.will_read(self.stamp, [(start, start + _HEADER_BYTES) for start in starts], keep=True)


class _Node:
    stream: _Stream
    _root: "RemoteFile | None" = None

    @property
    def file(self) -> Any:
        return self if self._root is None else self._root


class _Container(_Node):
    """A remote group or file, which follows external links itself."""

    def __getitem__(self, name: Any) -> Any:
        return self._find(name, _MAX_LINKS)

    def _find(self, name: Any, links_left: int) -> Any:
        self.stream.has_strayed = False
        try:
            node = h5py.Group.__getitem__(self, name)
        except (KeyError, OSError, RuntimeError):
            if not (self.stream.has_strayed and links_left):
                raise
            self.stream.has_strayed = False
            return self._through_link(name.decode() if isinstance(name, bytes) else name, links_left - 1)
        if isinstance(node, h5py.Group | h5py.Dataset):
            node.__class__ = RemoteGroup if isinstance(node, h5py.Group) else RemoteDataset
            node.stream, node._root = self.stream, self.file
        return node

    def _through_link(self, name: str, links_left: int) -> Any:
        """The first link on the way to `name` is followed here."""
        group: Any = self.file if name.startswith("/") else self
        steps = [step for step in name.split("/") if step]
        while not isinstance(link := group.get(steps[0], getlink=True), h5py.SoftLink | h5py.ExternalLink):
            group = group[steps.pop(0)]
        if isinstance(link, h5py.ExternalLink):
            files = self.stream.files
            path = files.access.linked(self.stream.stamp.path, link.filename)
            if not files.access.exists(path):
                raise KeyError(f"{path} does not exist")
            group = files.file(path)
        return group._find(posixpath.join(link.path, *steps[1:]), links_left)


class RemoteGroup(_Container, h5py.Group):  # type: ignore[misc]
    pass


class RemoteFile(_Container, h5py.File):  # type: ignore[misc]
    def __init__(self, files: Opener, stamp: Stamp, chunk_cache: int) -> None:
        self.stream = _Stream(files, stamp)
        h5py.File.__init__(self, self.stream, "r", rdcc_nbytes=chunk_cache)
        self.stream.is_open = True
        self.stream.length_bytes = self.id.get_create_plist().get_sizes()[1]
        _open[id(self)] = self

    @property
    def filename(self) -> str:
        return self.stream.stamp.path


class RemoteDataset(_Node, h5py.Dataset):  # type: ignore[misc]
    """It announces the chunks of each read, which HDF5 would fetch one after another."""

    def __getitem__(self, index: Any, *rest: Any, **options: Any) -> Any:
        self._refuse_other_files()
        self._announce(index)
        return super().__getitem__(index, *rest, **options)

    def read_direct(self, dest: Any, source_sel: Any = None, dest_sel: Any = None) -> None:
        self._refuse_other_files()
        self._announce(() if source_sel is None else source_sel)
        super().read_direct(dest, source_sel, dest_sel)

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        self._refuse_other_files()
        return super().__array__(*arguments, **options)

    def _announce(self, index: Any) -> None:
        if self.chunks:
            with suppress(TypeError, ValueError, IndexError):  # h5py says what is wrong with it
                starts = _chunk_starts(index, self.shape, self.chunks)
                if 1 < math.prod(map(len, starts)) <= _MAX_ANNOUNCED:
                    announce_chunks(self.stream.files, self.stream.stamp.path, self.name, itertools.product(*starts))

    def _refuse_other_files(self) -> None:
        path = self.stream.stamp.path
        if self.id.get_create_plist().get_external_count():
            raise refusal(path, self.name, "must be read from external raw files")
        if self.is_virtual and any(each.file_name != "." for each in self.virtual_sources()):
            raise refusal(path, self.name, "is virtual, and HDF5 would have to open its sources")

    def locate(self, corner: Corner) -> tuple[int, int] | None:
        """The bytes of a chunk in the file, for which only the index is read. None if it was never written."""
        buffer = np.empty(2 * math.prod(self.chunks) * self.dtype.itemsize + KIB, np.uint8)
        self.stream.marker, self.stream.marked_offset = address_of(buffer), 0
        try:
            size = len(self.id.read_direct_chunk(corner, out=buffer)[1])
        except (RuntimeError, ValueError, OSError):
            return None
        finally:
            self.stream.marker = 0
        return (self.stream.marked_offset, self.stream.marked_offset + size) if self.stream.marked_offset else None


def refusal(path: str, name: str, what: str) -> DataError:
    return DataError(f"{path}: {name!r} {what}, which cannot be done through a URL. Read a local copy, or the sources.")


def _chunk_starts(index: Any, shape: tuple[int, ...], chunks: tuple[int, ...]) -> list[Sequence[int]]:
    given = [each for each in (index if isinstance(index, tuple) else (index,)) if not isinstance(each, str)]
    at = next((at for at, each in enumerate(given) if each is ...), len(given))
    given[at : at + 1] = [slice(None)] * (len(shape) - len(given) + (at < len(given)))
    starts: list[Sequence[int]] = []
    for each, length, span in zip(given, shape, chunks, strict=True):
        if isinstance(each, slice) and (rows := range(length)[each]).step <= span:
            starts.append(range(rows.start - rows.start % span, rows.stop, span) if rows else ())
        else:
            picked = np.asarray(range(length)[each] if isinstance(each, slice) else each)
            starts.append(
                (np.unique((picked.nonzero()[0] if picked.dtype == bool else picked) % length // span) * span).tolist()
            )
    return starts


def announce_chunks(
    files: Opener, path: str, name: str, corners: Iterable[Corner], *, keep: bool = False, only_index: bool = False
) -> None:
    """Have chunks fetched whose places are not known yet."""
    prepare, wanted = files.access.network.fetched.prepare, list(corners)

    def one(dataset: RemoteDataset, corner: Corner) -> None:
        if (found := dataset.locate(corner)) and not only_index:
            files.access.will_read(dataset.stream.stamp, [found], keep=keep)

    def every() -> None:
        dataset = files.scout.dataset(path, name)
        prepare([partial(one, dataset, corner) for corner in wanted])

    prepare([every])


def fetch_index(dataset: RemoteDataset) -> None:
    """All the nodes on each of its levels at once. HDF5 would list its chunks one node after another."""
    counts = [-(-length // span) for length, span in zip(dataset.shape, dataset.chunks, strict=True)]
    if (total := math.prod(counts)) > _CHUNKS_IN_A_LEAF:
        places = np.unravel_index(np.append(np.arange(0, total, _CHUNKS_IN_A_LEAF), total - 1), counts)
        corners = map(tuple, (np.transpose(places) * dataset.chunks).tolist())
        announce_chunks(dataset.stream.files, dataset.stream.stamp.path, dataset.name, corners, only_index=True)


_open: "weakref.WeakValueDictionary[int, RemoteFile]" = weakref.WeakValueDictionary()


@atexit.register
def _close_all() -> None:
    """HDF5 would close them after Python has ended, and crash on their file objects."""
    for file in list(_open.values()):
        file.close()
