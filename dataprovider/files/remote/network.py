"""All that one process has of the network."""

import os
import time
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING

import msgspec

from dataprovider.comm.messages import Traffic
from dataprovider.errors import ConfigError
from dataprovider.files import stamps
from dataprovider.files.remote import versions
from dataprovider.files.remote.disk_cache import DiskCache
from dataprovider.files.remote.failures import NoFile
from dataprovider.files.remote.fetched import Fetched, RemoteFile
from dataprovider.files.remote.options import StorageOptions
from dataprovider.files.remote.whole_files import WholeFiles
from dataprovider.files.stamps import Stamp
from dataprovider.files.urls import KnownUrls

if TYPE_CHECKING:
    from dataprovider.files.remote.client import Client

# Between two looks at files whose rows are cached: a tenth of the time so far, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0


class Network:
    """Clients, fetched bytes and counts. A forked child starts with none of them."""

    def __init__(self, disk: DiskCache | None, scratch: int | None = None) -> None:
        self._disk = disk
        self._scratch = scratch
        self._pid = 0

    def _begin(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._traffic, self._told = os.getpid(), Traffic(), Traffic()
            self._fetched = Fetched(self._traffic)
            self._whole_files = WholeFiles(self._fetched)
            self._clients: dict[int, Client] = {}
            self._files: dict[tuple[int, Stamp], RemoteFile] = {}
            self._watched: deque[RemoteFile] = deque()
            self._look: tuple[Stamp, Future[Stamp]] | None = None
            self._began = self._looked_at = time.monotonic()

    @property
    def fetched(self) -> Fetched:
        self._begin()
        return self._fetched

    @property
    def whole_files(self) -> WholeFiles:
        self._begin()
        return self._whole_files

    def client(self, known: KnownUrls, options: StorageOptions) -> "Client":
        self._begin()
        if id(known) not in self._clients:
            try:
                from dataprovider.files.remote.client import Client
            except ModuleNotFoundError as error:
                raise ConfigError(
                    f"Reading URLs needs {error.name}. "
                    "Run `pip install fsspec aiohttp`, or install the extra 'remote'."
                ) from None
            if self._disk:
                self._disk.prepare()
            self._clients[id(known)] = Client(
                known, options, self._disk, self._traffic, self._scratch
            )
        return self._clients[id(known)]

    def file(self, known: KnownUrls, options: StorageOptions, stamp: Stamp) -> RemoteFile:
        self._begin()
        if (found := self._files.get((id(known), stamp))) is None:
            found = self._files[id(known), stamp] = RemoteFile(self.client(known, options), stamp)
            self._watched.append(found)
        return found

    def watch(self) -> None:
        """Cached rows are right whatever happens to their file.

        A change is still reported, without waiting for it.
        """
        self._begin()
        if self._look and self._look[1].done():
            stamp, look = self._look
            if isinstance(look.exception(), NoFile):
                raise stamps.changed(stamp.path, "was removed")
            if not look.exception() and not versions.agree(look.result(), stamp):
                raise stamps.changed(stamp.path)
            self._look = None
        now = time.monotonic()
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (now - self._began) / 10))
        if self._watched and self._look is None and now >= self._looked_at + pause:
            self._watched.rotate()
            file = self._watched[0]
            self._look, self._looked_at = (file.stamp, file.client.look(file.stamp.path)), now

    def end_task(self) -> Traffic:
        """Let go of the bytes that it needed, and return the traffic since the last call."""
        self.fetched.release()
        self.whole_files.release()
        now, before = (msgspec.structs.astuple(each) for each in (self._traffic, self._told))
        self._told = Traffic(*now)
        return Traffic(*(a - b for a, b in zip(now, before, strict=True)))

    def close(self) -> None:
        if self._pid == os.getpid():
            self._fetched.release()
            self._whole_files.release()
            if self._look:
                self._look[1].cancel()
            for client in self._clients.values():
                client.close()
        self._pid, self._clients, self._files, self._watched = 0, {}, {}, deque()
        self._fetched = Fetched(Traffic())
        self._whole_files = WholeFiles(self._fetched)
