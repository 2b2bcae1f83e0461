"""What one process keeps open for the sources of one provider."""

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar

from dataprovider.files.access import FileAccess
from dataprovider.files.maps import FileMaps
from dataprovider.files.remote.disk_cache import DiskCache
from dataprovider.files.remote.network import Network
from dataprovider.files.remote.options import StorageOptions
from dataprovider.files.urls import Url, credentials_in


class Pool(Protocol):
    def clear(self) -> None: ...


P = TypeVar("P", bound=Pool)


class Resources:
    """Maps and open files, shared by all sources so that their limits hold for the process.

    A pickled one is empty.

    Args:
        scratch: The descriptor of the provider's scratch file.
        owner: The process that lives as long as the provider does, and what tells the provider from
            others in it.
        disk_cache: Where fetched bytes are kept.
    """

    def __init__(
        self,
        scratch: int | None = None,
        owner: tuple[int, str] | None = None,
        disk_cache: DiskCache | None = None,
    ) -> None:
        self.scratch, self.owner = scratch, owner or (os.getpid(), os.urandom(8).hex())
        self.maps, self.network = FileMaps(), Network(disk_cache, scratch)
        self._accesses: list[tuple[set[str], FileAccess]] = []
        self.n_files = 1
        """How many files the scan has found, which share what it may keep of them."""
        self.allows_bad_rows = False
        """Whether the scan may pass over a row that fails, since `max_bad_rows` is set."""
        self._pools: dict[Any, Any] = {}

    def access(self, options: StorageOptions, paths: Iterable[str]) -> FileAccess:
        """Return the way to a source's files.

        Sources share one only if they have the same options and credentials, since one name may
        lead to another object for another user.
        """
        given_urls = [path for path in paths if isinstance(path, Url)]
        credentials = {credentials_in(url.secret) for url in given_urls} - {""}
        for other_credentials, access in self._accesses:
            if access.options == options and other_credentials == credentials:
                break
        else:
            access = FileAccess(self.maps, self.network, options)
            self._accesses.append((credentials, access))
        access.learn(given_urls)
        return access

    def pool(self, key: Hashable, make: Callable[[], P]) -> P:
        """Return this process's one pool of open files for a key, and make it on first use."""
        if key not in self._pools:
            self._pools[key] = make()
        pool: P = self._pools[key]
        return pool

    def close_files(self) -> None:
        """They are opened again when they are needed."""
        for pool in self._pools.values():
            pool.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Resources, ()
