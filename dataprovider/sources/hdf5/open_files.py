"""Opening HDF5 files: read-only, a bounded number at a time, and with errors that say what is wrong."""

import errno
import fcntl
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

import h5py

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, nearest
from dataprovider.files.access import FileAccess
from dataprovider.files.remote import collector
from dataprovider.files.stamps import Stamp
from dataprovider.files.urls import is_url
from dataprovider.sources.hdf5 import stale_openings
from dataprovider.sources.hdf5.problems import BEING_WRITTEN, explain, why_not_opened
from dataprovider.sources.hdf5.remote_nodes import RemoteFile
from dataprovider.sources.hdf5.stored import Origin, decode_origins

_MAX_FILES = 24  # with their external links, these stay well within a limit of 256 descriptors
_MAX_DATASETS = 256
_MAX_PARTS = 1024
_MAX_SUGGESTIONS = 2000
_CHUNK_CACHE = 4 << 20
_HEAD_BYTES = 64
_MAX_CONSTANT_BYTES, _ENTRY_BYTES = 256 << 20, 1024


def open_file(path: str, locking: bool | None = None, *, is_retry: bool = False) -> Any:
    """Open with HDF5's lock, which tells whether someone is writing, and then give the lock up.

    Keeping it would make a user's own writes fail for no visible reason. `locking=False` would clash with any other
    opening of the file in this process, such as by a `process_function`. If `locking` is given, nothing else is tried.
    """
    try:
        try:
            file = h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE, locking=None if locking else locking)
        except OSError as error:
            if locking or "lock" not in str(error) or error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
                raise
            file = h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE, locking=False)  # a file system without locks
    except OSError as error:
        head = partial(FileAccess().read, Stamp(path, 0, 0, 0, 0), 0, _HEAD_BYTES)
        raise DataError(f"{path} {why_not_opened(head, error)}") from None
    try:
        refuse_if_being_written(path, file)
    except DataError:
        file.close()  # the error's traceback would keep the writer's file open
        raise
    if stale_openings.is_stale(path, file):
        stale_openings.close_all_openings(file)
        if is_retry:  # HDF5 itself holds it, as the source of a virtual dataset
            raise DataError(f"{path} was changed while this process had it open. Stop the provider that has it.")
        return open_file(path, locking, is_retry=True)
    if h5py.h5f.get_obj_count(file.id) == 1:  # or else it is the lock of another opening in this process
        with suppress(OSError, NotImplementedError):
            fcntl.flock(file.id.get_vfd_handle(), fcntl.LOCK_UN)
    return file


def refuse_if_being_written(path: str, node: Any) -> None:
    """Raise if this process has opened the file of a group or dataset for writing. HDF5 then shares that opening."""
    if h5py.h5i.get_file_id(node.id).get_intent() & h5py.h5f.ACC_RDWR:
        raise DataError(f"{path} {BEING_WRITTEN}")


class OpenFiles:
    """The files, datasets and parts that one process used last, and its way to their bytes."""

    def __init__(self, access: FileAccess) -> None:
        self.access, self.maps = access, access.maps
        self.failure: DataError | None = None
        """Of a remote read, which h5py or a user's function may have swallowed."""
        self._scout: OpenFiles | None = None
        self.origins: Callable[[bytes], dict[str, Origin]] = lru_cache(_MAX_PARTS)(decode_origins)
        self._constants: OrderedDict[object, Array] = OrderedDict()
        self._constant_bytes = 0
        self._files: OrderedDict[str, Any] = OrderedDict()
        self._datasets: OrderedDict[tuple[str, str], Any] = OrderedDict()

    def file(self, path: str) -> Any:
        if path not in self._files:
            if len(self._files) >= _MAX_FILES:
                self.close(next(iter(self._files)))
            self._files[path] = self._open_remote(path) if is_url(path) else open_file(path)
        self._files.move_to_end(path)
        return self._files[path]

    def _open_remote(self, path: str) -> RemoteFile:
        stamp = self.access.stamp_of(path)
        try:
            return RemoteFile(self, stamp, _CHUNK_CACHE)
        except OSError as error:
            raise DataError(f"{path} {why_not_opened(lambda: self.head(path), error)}") from None

    def head(self, path: str) -> bytes:
        return bytes(self.access.read(self.access.stamp_of(path), 0, _HEAD_BYTES))

    @property
    def scout(self) -> "OpenFiles":
        """The same files opened again, for reads that are broken off. No row ever comes from these."""
        if self._scout is None:
            self._scout = OpenFiles(self.access)
            self._scout._scout = self._scout
        return self._scout

    @contextmanager
    def confirmed(self) -> Iterator[None]:
        """For any use of h5py outside a reader's task. It raises the failure of a remote read in here."""
        self.failure = None
        try:
            with collector.paused() if self.access.urls else nullcontext():
                yield
        finally:
            if self.failure:
                raise self.failure from None

    def dataset(self, path: str, name: str, external_folder: str | None = None) -> Any:
        file = self.file(path)
        if (path, name) not in self._datasets:
            if len(self._datasets) >= _MAX_DATASETS:
                self._datasets.popitem(last=False)
            self._datasets[path, name] = file[name] if is_url(path) else _open_dataset(file, name, external_folder)
        return self._datasets[path, name]

    def remembered(self, key: object, read: Callable[[], Array]) -> Array:
        """A file's constant, which is decoded once for as long as it stays among the latest."""
        if key not in self._constants:
            self._constants[key] = read()
            self._constant_bytes += self._constants[key].nbytes + _ENTRY_BYTES
            while self._constant_bytes > _MAX_CONSTANT_BYTES and len(self._constants) > 1:
                self._constant_bytes -= self._constants.popitem(last=False)[1].nbytes + _ENTRY_BYTES
        self._constants.move_to_end(key)
        return self._constants[key]

    def close(self, path: str) -> None:
        for key in [key for key in self._datasets if key[0] == path]:
            del self._datasets[key]
        self._files.pop(path, None)  # it closes with its last object, so one that is still in use stays valid

    def clear(self) -> None:
        self._datasets.clear()
        self._files.clear()
        if self._scout and self._scout is not self:
            self._scout.clear()


def _open_dataset(file: Any, name: str, external_folder: str | None) -> Any:
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    if external_folder:
        access.set_efile_prefix(os.fsencode(external_folder))
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)


def find(files: OpenFiles, path: str, name: str) -> Any:
    """The dataset or group called `name`, or an error that offers the nearest name."""
    file = files.file(path)
    try:
        return file[name]
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        link, problem = None, explain(error)
    with suppress(KeyError, OSError, RuntimeError, ValueError):
        link = file.get(name, getlink=True)
    if isinstance(link, h5py.ExternalLink):
        raise DataError(f"{path}: {name!r} is a link to {link.path!r} in {link.filename}, which cannot be opened.")
    if isinstance(link, h5py.SoftLink):
        raise DataError(f"{path}: {name!r} is a link to {link.path!r}, which does not exist.")
    if link is not None:
        raise DataError(f"{path}: {name!r} cannot be opened: {problem}")
    raise ConfigError(f"{path} has no dataset {name!r}. {nearest(name, names_near(file, name))}")


def names_near(file: Any, name: str) -> list[str]:
    """Some names in the file: first those in the deepest group on the way to `name` that exists."""
    steps = name.strip("/").split("/")
    prefixes = ["/".join(steps[:depth]) for depth in range(len(steps) - 1, 0, -1)]
    waiting = [*(prefix for prefix in prefixes if isinstance(child(file, prefix), h5py.Group)), ""][:1]
    names: list[str] = []
    while waiting and len(names) < _MAX_SUGGESTIONS:
        prefix = waiting.pop(0)
        if isinstance(group := child(file, prefix or "/"), h5py.Group):
            own = [f"{prefix}/{key}".lstrip("/") for key, _ in zip(group, range(_MAX_SUGGESTIONS), strict=False)]
            names += own
            waiting += own[:32] if len(names) < 200 else []
    return names


def address_of(node: Any) -> int:
    """Return where the header of a group or dataset lies in the file that holds it. All its names share that."""
    address: int = h5py.h5g.get_objinfo(node.id).objno[0]  # h5o.get_info would read a dataset's whole index
    return address


def child(group: Any, name: str) -> Any:
    try:
        return group[name.encode(errors="surrogateescape")]
    except (KeyError, OSError, RuntimeError, ValueError):
        return None
