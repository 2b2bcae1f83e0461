"""Requests with one set of `storage_options`. They run on fsspec's thread, many at once, and are retried."""

import asyncio
import os
import random
import re
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import fsspec.asyn

from dataprovider.comm.messages import Traffic
from dataprovider.errors import ConfigError, DataError, DataProviderError
from dataprovider.files import stamps, urls
from dataprovider.files.remote import failures
from dataprovider.files.remote.disk_cache import DiskCache
from dataprovider.files.remote.options import StorageOptions
from dataprovider.files.remote.protocols import MAX_REQUESTS, IgnoresRange, Protocol, protocol_for
from dataprovider.files.stamps import Stamp

T = TypeVar("T")

GIVE_UP_SECONDS = 30.0  # of failing, for one request
STALL_SECONDS = 5.0  # without a byte; this doubles with each stall
_UNREACHABLE_SECONDS = 1.0  # for a server that has never answered, whose URL is more likely to be wrong
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub", "az": "adlfs"}
_PACKAGES |= {"abfs": "adlfs", "http": "aiohttp", "https": "aiohttp"}


class Client:
    """For the process that made it. Each call gives a future, whose error is a `DataError` that names the file."""

    def __init__(
        self, known: urls.KnownUrls, options: StorageOptions, disk: DiskCache | None, traffic: Traffic
    ) -> None:
        self._known, self._options, self._disk, self._traffic = known, options, disk, traffic
        self._place = options.place
        self._protocols: dict[tuple[str, ...], Protocol] = {}
        self._paths: dict[str, tuple[Protocol, str]] = {}
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._jitter = random.Random()
        self._has_given_up = self._has_answered = False
        _clients.add(self)

    def look(self, name: str) -> "Future[Stamp]":
        protocol, path = self._locate(name)

        async def look(patience: float) -> Stamp:
            size, tag = await protocol.look(path, patience)
            return Stamp(name, size, 0, 0, 0, tag)

        return _submit(self._retried(name, look, is_first_contact=True))

    def entries(self, folder: str) -> "Future[dict[str, bool]]":
        protocol, path = self._locate(folder)
        return _submit(self._retried(folder, lambda patience: protocol.entries(path, patience), is_first_contact=True))

    def read(self, file: Stamp, start: int, stop: int) -> "Future[bytes]":
        """Bytes of this very version of the file."""
        return _submit(self._read(*self._locate(file.path), file, start, stop))

    def on_disk(self, file: Stamp, ranges: list[tuple[int, int]]) -> list[bool]:
        return self._disk.has(self._key(file), ranges) if self._disk and file.version else [False] * len(ranges)

    def _key(self, file: Stamp) -> str:
        return repr((self._place, file.path, file.size, file.version))

    async def _read(self, protocol: Protocol, path: str, file: Stamp, start: int, stop: int) -> bytes:
        disk = self._disk if file.version else None
        pieces = await asyncio.to_thread(disk.read, self._key(file), start, stop) if disk else [range(start, stop)]
        found = []
        for piece in pieces:
            if isinstance(piece, range):
                found.append(await self._fetch(protocol, path, file, piece))
                if disk:
                    await asyncio.to_thread(disk.add, self._key(file), piece.start, found[-1])
            else:
                found.append(piece)
        return b"".join(found)

    async def _fetch(self, protocol: Protocol, path: str, file: Stamp, wanted: range) -> bytes:
        async def fetch(patience: float) -> bytes:
            try:
                data, version = await protocol.read(path, wanted.start, wanted.stop, patience)
            except Exception as error:
                if failures.status_of(error) in (412, 416):
                    raise stamps.changed(file.path) from None
                raise
            self._traffic.bytes_fetched += len(data)
            if version != (file.size, file.version):
                raise stamps.changed(file.path)
            if len(data) != len(wanted):
                raise IgnoresRange if len(data) > len(wanted) else EOFError("the answer was cut short")
            return data

        return await self._retried(file.path, fetch)

    async def _retried(self, name: str, request: Callable[[float], Awaitable[T]], is_first_contact: bool = False) -> T:
        """Once one request has been given up, the others do not wait again, until the server is back."""
        attempts, spent, patience, clock = 0, 0.0, STALL_SECONDS, asyncio.get_running_loop().time
        while True:
            async with self._slots:
                attempts, started = attempts + 1, clock()
                self._traffic.requests += 1
                try:
                    result = await request(patience)
                except DataProviderError:
                    raise
                except IgnoresRange:
                    raise DataError(
                        f"{name} cannot be read in pieces, since its server ignores the header Range. Download the "
                        "file, or put it on a server that supports ranges."
                    ) from None
                except Exception as raised:
                    error = raised
                else:
                    self._has_given_up, self._has_answered = False, True
                    return result
            spent += min(clock() - started, patience)  # the job may have been suspended
            patience *= 2 if clock() - started >= patience else 1
            is_unknown = is_first_contact and not self._has_answered and failures.is_unreachable(error)
            most = 0 if self._has_given_up else _UNREACHABLE_SECONDS if is_unknown else GIVE_UP_SECONDS
            if not failures.may_pass(error) or spent >= most:
                self._has_given_up |= failures.may_pass(error)
                raise failures.lasting(name, error, attempts, self._secrets(name))
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (attempts - 1)) * self._jitter.uniform(0.5, 1)
            pause = max(pause, min(GIVE_UP_SECONDS, getattr(error, "retry_after", 0) or 0))
            self._traffic.retries += 1
            await asyncio.sleep(pause)
            spent += pause

    def _secrets(self, name: str) -> list[str]:
        url = urls.pieces_of(self._known[name].secret)
        in_url = [*re.findall("=([^&]{4,})", url.query), *re.findall(":(.{4,})@", url.user)]
        return [*self._options.secrets, *in_url]

    def _locate(self, name: str) -> tuple[Protocol, str]:
        if name not in self._paths:
            url = urls.pieces_of(self._known[name].secret)
            place = (url.scheme,) if url.is_web else (url.scheme, url.user, url.host, url.chain)
            if place not in self._protocols:
                self._protocols[place] = self._connect(name, url)
            self._paths[name] = self._protocols[place], self._protocols[place].path_of(url)
        return self._paths[name]

    def _connect(self, name: str, url: urls.Pieces) -> Protocol:
        try:
            return protocol_for(url, self._options)
        except ImportError as error:
            package = _PACKAGES.get(url.scheme[:-3])
            cure = f"Run `pip install {package}`." if package else f"{error}."
            raise ConfigError(f"{name} needs a package that is not installed. {cure}") from None
        except Exception as error:
            cause = failures.hidden(f"{type(error).__name__}: {error}", self._secrets(name))
            raise ConfigError(f"fsspec cannot open {name}, given {self._options!r}. {cause}") from None


def _submit(work: Coroutine[Any, Any, T]) -> "Future[T]":
    return asyncio.run_coroutine_threadsafe(work, fsspec.asyn.get_loop())


_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()
_inherited: list[Client] = []
# A forked child must not clean its parent's connections up, which would close them for the parent too.
os.register_at_fork(after_in_child=lambda: _inherited.extend(_clients))
