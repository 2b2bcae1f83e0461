"""One request to a server, through one of fsspec's file systems.

`cat_file` does not tell which version of an object it has read. So HTTP and S3, whose answers do, are asked through
their file systems' own sessions. With any other, a look at the object follows the read.
"""

import asyncio
import re
from collections.abc import Mapping
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

import fsspec

from dataprovider.files.urls import Pieces
from dataprovider.sizes import KIB, MIB

MAX_REQUESTS = 64
"""In flight, for one process."""
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "sha", "CRC", "mtime", "modify", "last_modified", "created")
_SLOWEST_RATE = 16 * KIB  # bytes a second, for a file system that does not show its progress
_LISTING_PATIENCE = 12  # times that for one request, since a long listing takes many


class Version(NamedTuple):
    size: int
    tag: str  # empty if the server tells of none


class Status(Exception):
    """An answer without the bytes."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        self.status, self.retry_after = status, float(retry_after) if retry_after.isdecimal() else 0


class IgnoresRange(Exception):
    pass


class Protocol:
    """Any file system. `patience` is the seconds after which a silent request is given up."""

    def __init__(self, system: Any) -> None:
        self._system = system
        self._next_look: dict[str, asyncio.Future[Version]] = {}
        self._looking = asyncio.Lock()

    def path_of(self, url: Pieces) -> str:
        path: str = self._system._strip_protocol(url.scheme.rpartition("::")[2] + url.user + url.path + url.query)
        return path

    async def _call(self, method: str, seconds: float, *arguments: Any, **options: Any) -> Any:
        async with asyncio.timeout(seconds):
            if self._system.async_impl:
                return await getattr(self._system, f"_{method}")(*arguments, **options)
            return await asyncio.to_thread(getattr(self._system, method), *arguments, **options)

    async def look(self, path: str, patience: float) -> Version:
        self._system.invalidate_cache()
        info = await self._call("info", 2 * patience, path)
        if info["type"] == "directory":
            raise IsADirectoryError
        return Version(int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))

    async def read(self, path: str, start: int, stop: int, patience: float) -> tuple[bytes, Version]:
        seconds = 2 * patience + (stop - start) / _SLOWEST_RATE
        data = await self._call("cat_file", seconds, path, start=start, end=stop)
        if path not in self._next_look:
            self._next_look[path] = asyncio.ensure_future(self._look_in_turn(path, patience))
        return data, await asyncio.shield(self._next_look[path])

    async def _look_in_turn(self, path: str, patience: float) -> Version:
        """One look serves all the reads that have ended before it begins."""
        async with self._looking:
            del self._next_look[path]
            looking = asyncio.ensure_future(self.look(path, patience))
            await asyncio.wait([looking], timeout=0.1)
        return await looking

    async def entries(self, path: str, patience: float) -> dict[str, bool]:
        """Each name in a folder, and whether it is a folder too."""
        found = await self._call("ls", _LISTING_PATIENCE * patience, path, detail=True)
        inside = path.strip("/") and path.strip("/") + "/"
        names = {each["name"].strip("/"): each["type"] == "directory" for each in found}
        own = {name.removeprefix(inside): is_folder for name, is_folder in names.items() if name.startswith(inside)}
        return {name: is_folder for name, is_folder in own.items() if name and "/" not in name}


class _Web(Protocol):
    def path_of(self, url: Pieces) -> str:
        return str(url)

    async def look(self, path: str, patience: float) -> Version:
        """Not with HEAD, which a signed URL does not allow."""
        return (await self.read(path, 0, 1, patience))[1]

    async def read(self, path: str, start: int, stop: int, patience: float) -> tuple[bytes, Version]:
        import aiohttp
        import yarl

        options = {"timeout": aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience), **self._system.kwargs}
        headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # A signature holds only for the URL as it is spelt.
        url = yarl.URL(path, encoded=True) if "?" in path and " " not in path else self._system.encode_url(path)
        session = await self._system.set_session()
        async with session.get(url, headers=headers, auto_decompress=False, read_bufsize=MIB, **options) as answer:
            tag = answer.headers.get("ETag", "").removeprefix("W/") or answer.headers.get("Last-Modified", "")
            if answer.status == 416 and not start:
                return b"", Version(0, tag)
            if answer.status >= 300:
                raise Status(answer.status, answer.headers.get("Retry-After", ""))
            size = _size_in(answer.headers.get("Content-Range"), answer.content_length, start, stop)
            if size is None:
                raise IsADirectoryError if answer.content_type == "text/html" else IgnoresRange
            return await answer.read(), Version(size, tag)

    async def entries(self, path: str, patience: float) -> dict[str, bool]:
        """The links of an index page that lead into its folder. fsspec's own listing misses some, such as `./a.h5`."""
        url = self._system.encode_url(path.partition("?")[0].rstrip("/") + "/")
        session = await self._system.set_session()
        async with asyncio.timeout(_LISTING_PATIENCE * patience / 4), session.get(url, **self._system.kwargs) as answer:
            if answer.status >= 300:
                raise Status(answer.status, answer.headers.get("Retry-After", ""))
            page = await answer.text(errors="replace") if answer.content_type == "text/html" else ""
        folder, found = urlsplit(str(answer.url)), {}
        for link in (urlsplit(urljoin(folder.geturl(), each)) for each in _Links(page).targets):
            parent, _, name = link.path.removesuffix("/").rpartition("/")
            if name and link.hostname == folder.hostname and unquote(parent) == unquote(folder.path).rstrip("/"):
                found[quote(unquote_to_bytes(name))] = link.path.endswith("/")
        return found


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for key, value in attrs if (tag, key) == ("a", "href") and value]


class _S3(Protocol):
    async def read(self, path: str, start: int, stop: int, patience: float) -> tuple[bytes, Version]:
        bucket, key, version = self._system.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        request |= {"VersionId": version} if version else {}
        answer = await self._call("call_s3", patience, "get_object", **request)
        try:
            if (size := _size_in(answer.get("ContentRange"), answer.get("ContentLength"), start, stop)) is None:
                raise IgnoresRange
            pieces = []
            while piece := await asyncio.wait_for(answer["Body"].read(stop - start), patience):
                pieces.append(piece)
            return b"".join(pieces), Version(size, answer.get("ETag", ""))
        finally:
            answer["Body"].close()


def _size_in(content_range: str | None, length: int | None, start: int, stop: int) -> int | None:
    """Of the whole object. None if the answer is not the range that was asked for."""
    if found := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", content_range or ""):
        return int(found[2]) if int(found[1]) == start else None
    return length if not start and length is not None and length <= stop else None


def protocol_for(url: Pieces, options: Mapping[str, Any]) -> Protocol:
    own: dict[str, Any] = dict(options, skip_instance_cache=True)
    is_s3 = url.scheme in ("s3://", "s3a://")
    if is_s3:  # its client would retry unseen, and keep only ten connections
        usual = {"max_pool_connections": MAX_REQUESTS, "retries": {"total_max_attempts": 1}}
        own["config_kwargs"] = usual | options.get("config_kwargs", {})
    system, _ = fsspec.core.url_to_fs(str(url), **own)
    if is_s3:
        system.retries = 1
        return _S3(system)
    return _Web(system) if url.is_web and "::" not in url.scheme else Protocol(system)
