"""Any of fsspec's file systems.

They do not tell which version of an object they have read, so a look at it follows the read.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from fsspec.caching import BaseCache
from fsspec.spec import AbstractBufferedFile

from dataprovider.files.remote.protocols.base import LISTING_PATIENCE, Protocol
from dataprovider.files.remote.threads import CallingThread
from dataprovider.files.remote.versions import Version, earliest_time
from dataprovider.sizes import KIB

T = TypeVar("T")

_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "sha", "CRC")
_DATE_KEYS = ("mtime", "modificationTime", "last_modified", "LastModified", "modify", "created")
_SLOWEST_RATE = 16 * KIB  # bytes a second, since a file system does not show its progress


class FileSystem(Protocol):
    """What the asynchronous and the blocking file systems have in common.

    Args:
        kind: The file system's class.
    """

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._next_look: dict[str, asyncio.Future[Version]] = {}
        self._looks: set[asyncio.Future[Version]] = set()
        self._looking = asyncio.Lock()

    def path_of(self, url: str) -> str:
        path: str = self._kind._strip_protocol(url)
        return path

    @abstractmethod
    async def _bytes(self, path: str, wanted: range, seconds: float) -> bytes:
        """Return a range of the file as it is now."""

    async def read(self, path: str, wanted: range, patience: float) -> tuple[bytes, Version]:
        data = await self._bytes(path, wanted, 2 * patience + len(wanted) / _SLOWEST_RATE)
        if path not in self._next_look:
            self._next_look[path] = self._begin(self._look_in_turn(path, patience))
        look = self._next_look[path]
        await asyncio.wait([look])  # unlike `await look`, this lets it go on for the other reads
        return data, look.result()

    async def _look_in_turn(self, path: str, patience: float) -> Version:
        """One look serves all the reads that have ended before it begins."""
        async with self._looking:
            del self._next_look[path]
            looking = self._begin(self.look(path, patience))
            await asyncio.wait([looking], timeout=0.1)
        return await looking

    def _begin(self, look: Awaitable[Version]) -> "asyncio.Future[Version]":
        task = asyncio.ensure_future(look)
        task.add_done_callback(self._forget)
        self._looks.add(task)
        return task

    def _forget(self, look: "asyncio.Future[Version]") -> None:
        self._looks.discard(look)
        if not look.cancelled():
            look.exception()  # asyncio would complain of an error for which no read waits any more

    async def close(self) -> None:
        for look in self._looks:
            look.cancel()
        await asyncio.gather(*self._looks, return_exceptions=True)


class AsyncFileSystem(FileSystem):
    """A file system that takes many requests at once, on fsspec's thread."""

    def __init__(self, system: Any) -> None:
        super().__init__(type(system))
        self._system = system

    async def look(self, path: str, patience: float) -> Version:
        self._system.invalidate_cache()
        return _version_in(await asyncio.wait_for(self._system._info(path), 2 * patience))

    async def _bytes(self, path: str, wanted: range, seconds: float) -> bytes:
        request = self._system._cat_file(path, start=wanted.start, end=wanted.stop)
        data: bytes = await asyncio.wait_for(request, seconds)
        return data

    async def read_start(self, path: str, count: int, patience: float) -> tuple[bytes, Version]:
        """No other read could share the look at this file, so it does not wait for its turn."""
        data = await self._bytes(path, range(count), 2 * patience + count / _SLOWEST_RATE)
        version = await self.look(path, patience)
        if len(data) != min(count, version.size):
            raise EOFError("the answer was cut short")
        return data, version

    async def entries(self, path: str, patience: float) -> dict[str, bool]:
        request = self._system._ls(path, detail=True)
        return _entries_in(path, await asyncio.wait_for(request, LISTING_PATIENCE * patience))


class Connection:
    """One instance of a blocking file system. Only the thread that has made it may use it."""

    def __init__(self, system: Any) -> None:
        self.system = system
        self._open_path: str | None = None
        self._open_file: Any = None

    def look(self, path: str) -> Version:
        self.close_file()  # it may be of an earlier version
        self.system.invalidate_cache()
        return _version_in(self.system.info(path))

    def read(self, path: str, wanted: range) -> bytes:
        if path != self._open_path:
            self.close_file()
            file = self.system.open(path, "rb")
            if isinstance(file, AbstractBufferedFile):
                # It would read some megabytes ahead, which the next range seldom wants.
                file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)
            self._open_file = file
            self._open_path = path
        self._open_file.seek(wanted.start)
        data: bytes = self._open_file.read(len(wanted))
        return data

    def entries(self, path: str) -> dict[str, bool]:
        return _entries_in(path, self.system.ls(path, detail=True))

    def close_file(self) -> None:
        if self._open_path is not None:
            self._open_path = None
            self._open_file.close()


class _Line:
    """A thread with its connection, which is made when it is needed and dropped when it fails."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self.thread = CallingThread()
        self.connection: Connection | None = None
        self._connect = connect

    def use(self, work: Callable[[Connection], T]) -> T:
        if self.connection is None:
            self.connection = self._connect()
        try:
            return work(self.connection)
        except (FileNotFoundError, IsADirectoryError):
            raise
        except BaseException:
            self.connection = None  # it may be in the middle of an exchange
            raise


class BlockingFileSystem(FileSystem):
    """A file system that takes one call at a time, always from the same thread.

    Such a system often has a single connection or file position, so calls that overlap would
    get each other's bytes.
    """

    def __init__(self, kind: Any, connect: Callable[[], Connection]) -> None:
        super().__init__(kind)
        self._connect = connect
        self._line = _Line(connect)
        self._turn = asyncio.Lock()

    async def call(self, work: Callable[[Connection], T], seconds: float) -> T:
        """Return what `work` gives on the thread. The wait for its turn does not count as time."""
        async with self._turn:
            line = self._line
            if line.connection is None:
                seconds *= 3  # logging in takes several exchanges
            try:
                return await asyncio.wait_for(line.thread.call(partial(line.use, work)), seconds)
            except TimeoutError:
                # The call cannot be stopped, so it keeps its thread and its connection.
                line.thread.close()
                self._line = _Line(self._connect)
                raise

    async def look(self, path: str, patience: float) -> Version:
        return await self.call(lambda connection: connection.look(path), 2 * patience)

    async def read_start(self, path: str, count: int, patience: float) -> tuple[bytes, Version]:
        """Only look, since some of these systems fail on a range that is longer than the file."""
        return b"", await self.look(path, patience)

    async def _bytes(self, path: str, wanted: range, seconds: float) -> bytes:
        return await self.call(lambda connection: connection.read(path, wanted), seconds)

    async def entries(self, path: str, patience: float) -> dict[str, bool]:
        seconds = LISTING_PATIENCE * patience
        return await self.call(lambda connection: connection.entries(path), seconds)

    async def close(self) -> None:
        await super().close()
        self._line.thread.close()


def _version_in(info: Mapping[str, Any]) -> Version:
    if info["type"] == "directory":
        raise IsADirectoryError
    size = int(info["size"])
    for key in _TAG_KEYS:
        if info.get(key):
            tag = str(info[key])
            return Version(size, tag, is_weak=tag.startswith("W/"), written=_written_in(info))
    if "ino" in info:
        # A local file. As for a path, a new time of change drops the caches, but stops no run.
        return Version(size, str(info["mtime"]), scope=str(info.get("created")))
    for key in _DATE_KEYS:
        if date := info.get(key):
            if isinstance(date, datetime):
                date = date.timestamp()
            is_in_whole_seconds = isinstance(date, int | float) and date % 1 == 0
            if is_in_whole_seconds and key != "modificationTime":  # which counts milliseconds
                return Version.dated(size, date)
            return Version(size, str(date))
    return Version(size, is_weak=True)


def _written_in(info: Mapping[str, Any]) -> float:
    """Only the clouds' dates count.

    Others may be in a local time, or from a clock that is wrong.
    """
    for key in _DATE_KEYS:
        date = info.get(key)
        if isinstance(date, datetime) and date.tzinfo is not None:
            return earliest_time(date.timestamp())
    return 0


def _entries_in(folder: str, listing: list[Mapping[str, Any]]) -> dict[str, bool]:
    prefix = folder.strip("/")
    if prefix:
        prefix += "/"
    entries = {}
    for info in listing:
        path = info["name"].strip("/")
        name = path.removeprefix(prefix)
        if path.startswith(prefix) and name and "/" not in name:
            entries[name] = info["type"] == "directory"
    return entries
