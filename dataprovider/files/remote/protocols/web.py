"""HTTP and HTTPS, with the options of fsspec's file system for them."""

import asyncio
import string
import urllib.request
from collections.abc import Mapping
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

import aiohttp
from yarl import URL

from dataprovider.files.remote.failures import IgnoresRange, Status, Unreadable
from dataprovider.files.remote.protocols import answers
from dataprovider.files.remote.protocols.base import LISTING_PATIENCE, Protocol
from dataprovider.files.remote.versions import UNKNOWN_SIZE, Version
from dataprovider.sizes import KIB, MIB

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 20
_HEADERS_OF_THE_ORIGIN = ("authorization", "cookie", "host")
_OPTIONS_OF_THE_ORIGIN = ("auth", "cookies")
_COMPLAINT_BYTES = 4 * KIB


class _Target(NamedTuple):
    """Where a request goes. Credentials are sent only until a redirect leaves the first origin."""

    url: URL
    is_redirected: bool = False
    gets_credentials: bool = True


class Web(Protocol):
    """One web server, and wherever it redirects to.

    Args:
        system: fsspec's file system, which has the user's options.
        headers: Sent in addition to the user's own.
    """

    def __init__(self, system: Any, headers: Mapping[str, str] | None = None) -> None:
        self._system = system
        self._session: Any = None
        self._session_options = dict(system.client_kwargs)
        self._options = dict(system.kwargs)
        self._follows_redirects = self._options.pop("allow_redirects", True)
        # The session would send its headers to every host, so they go with each request instead.
        self._headers = dict(headers or {})
        self._headers.update(self._session_options.pop("headers", None) or {})
        self._headers.update(self._options.pop("headers", None) or {})
        # The same holds for its password and its cookies.
        self._usual_auth = self._session_options.pop("auth", None)
        if cookies := self._session_options.pop("cookies", None):
            self._options["cookies"] = dict(cookies) | dict(self._options.get("cookies") or {})
        self._proxies: dict[URL, str | None] = {}
        self._targets: dict[str, _Target] = {}  # where each path was last redirected to
        self._pathfinders: dict[str, asyncio.Event] = {}  # set once the path has been answered
        self._may_redirect = True

    def path_of(self, url: str) -> str:
        return url

    async def look(self, path: str, patience: float) -> Version:
        """Ask for the first byte, and not with HEAD, which a signed URL does not allow."""
        wanted = range(1)
        async with await self._ask_origin(path, _range_header(wanted), patience) as answer:
            if answer.status == 416:
                return answers.version_of(answer.headers, 0)
            await _raise_unless_object(answer)
            is_page = answer.content_type == "text/html"
            if is_page and (answer.status == 200 or answer.url.path.endswith("/")):
                raise IsADirectoryError
            if (
                answer.status == 200
                and answer.content_length
                and "Content-Range" not in answer.headers
            ):
                # A server that knows no ranges will do for files that are only ever read whole.
                return answers.version_of(answer.headers, answer.content_length)
            version = (await _range_in(answer, wanted))[1]
        if version.size != UNKNOWN_SIZE:
            return version
        # Only the head of this answer is read.
        async with await self._ask_origin(path, {}, patience) as answer:
            await _raise_unless_object(answer)
            if answer.status != 200 or answer.content_length is None:
                raise Unreadable("its server does not tell its size")
            return version._replace(size=answer.content_length)

    async def read(self, path: str, wanted: range, patience: float) -> tuple[bytes, Version]:
        async with await self._ask(path, _range_header(wanted), patience) as answer:
            await _raise_unless_object(answer)
            return await _range_in(answer, wanted)

    async def entries(self, path: str, patience: float) -> dict[str, bool]:
        """Read an index page. fsspec's own listing misses some links, such as `./a.h5`."""
        folder, mark, query = path.partition("?")
        target = self._first_target(f"{folder.rstrip('/')}/{mark}{query}")
        async with asyncio.timeout(LISTING_PATIENCE * patience):
            answer, target = await self._follow(target, {}, 3 * patience)
            async with answer:
                await _raise_unless_object(answer)
                if answer.content_type != "text/html":
                    return {}
                return _entries_on(await answer.text(errors="replace"), str(answer.url))

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    # Redirects

    async def _ask(self, path: str, headers: Mapping[str, str], patience: float) -> Any:
        """Ask for a range where the path last led, as a host that redirects often has a quota."""
        for _ in range(2):  # the second time, another request may have found the new way
            if self._may_redirect and path in self._pathfinders and path not in self._targets:
                await self._pathfinders[path].wait()
            if (target := self._targets.get(path)) is None:
                break
            is_stale = True
            try:
                answer = (await self._follow(target, headers, patience))[0]
                is_stale = answer.status not in (206, 429, 503)
            except asyncio.CancelledError:
                is_stale = False
                raise
            finally:
                # The target may have been signed for a short time, or its host may be gone.
                if is_stale and self._targets.get(path) is target:
                    del self._targets[path]
            if not is_stale:
                return answer
            answer.release()
        return await self._ask_origin(path, headers, patience)

    async def _ask_origin(self, path: str, headers: Mapping[str, str], patience: float) -> Any:
        """Ask the URL itself, and note where it leads."""
        answered = self._pathfinders.setdefault(path, asyncio.Event())
        try:
            first_target = self._first_target(path)
            answer, target = await self._follow(first_target, headers, patience)
            if answer.status == 206:
                self._may_redirect = target.url != first_target.url
                if self._may_redirect:
                    self._targets[path] = target
            return answer
        finally:
            self._pathfinders.pop(path, None)
            answered.set()

    def _first_target(self, path: str) -> _Target:
        if "?" in path:  # a signature holds only for the URL as it is spelt
            return _Target(_as_spelt(path))
        return _Target(self._system.encode_url(path))

    async def _follow(
        self, target: _Target, headers: Mapping[str, str], patience: float
    ) -> tuple[Any, _Target]:
        """Return the first answer that is no redirect, and where it came from."""
        for _ in range(_MAX_REDIRECTS):
            answer = await self._send(target, headers, patience)
            location = answer.headers.get("Location")
            if not (answer.status in _REDIRECTS and location and self._follows_redirects):
                return answer, target
            answer.release()
            target = _redirected(target, location)
        raise Unreadable(f"its server redirects more than {_MAX_REDIRECTS} times in a row")

    async def _send(self, target: _Target, headers: Mapping[str, str], patience: float) -> Any:
        if self._session is None:
            self._session = await self._system.get_client(**self._session_options)
        timeout = aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience)
        options = {"timeout": timeout, "read_bufsize": MIB, **self._options}
        if "proxy" not in options and not {"proxy", "trust_env"} & self._session_options.keys():
            options["proxy"] = self._proxy_for(target.url.origin())
        if not options.get("auth") and not target.url.user:
            options["auth"] = self._usual_auth
        if target.is_redirected:
            options.pop("params", None)
        all_headers = dict(self._headers)
        if not target.gets_credentials:
            for name in _OPTIONS_OF_THE_ORIGIN:
                options.pop(name, None)
            for name in self._headers:
                if name.lower() in _HEADERS_OF_THE_ORIGIN:
                    del all_headers[name]
        all_headers.update(headers)
        all_headers["Accept-Encoding"] = "identity"
        options["auto_decompress"] = "Range" not in headers
        return await self._session.get(
            target.url, headers=all_headers, allow_redirects=False, **options
        )

    def _proxy_for(self, origin: URL) -> str | None:
        """Return the environment's proxy for a host.

        aiohttp's `trust_env` would look for it on a thread for every request, and would add
        passwords from .netrc as well.
        """
        if origin not in self._proxies:
            proxies = urllib.request.getproxies()
            proxy = proxies.get(origin.scheme) or proxies.get("all")
            if proxy and "://" not in proxy:
                proxy = f"http://{proxy}"
            if urllib.request.proxy_bypass(f"{origin.host}:{origin.port}"):
                proxy = None
            if proxy and not proxy.startswith("http"):
                proxy = None  # aiohttp cannot speak SOCKS
            self._proxies[origin] = proxy
        return self._proxies[origin]


def _as_spelt(url: str) -> URL:
    """Escape only what no URL may hold, such as a space."""
    return URL(quote(url, safe=string.punctuation, errors="surrogateescape"), encoded=True)


def _redirected(target: _Target, location: str) -> _Target:
    url = _as_spelt(urljoin(str(target.url), location))
    if url.scheme not in ("http", "https"):
        raise Unreadable(f"its server redirects to {url.scheme}://")
    origins = {(each_url.scheme, each_url.host, each_url.port) for each_url in (url, target.url)}
    if len(origins) > 1:
        return _Target(url, is_redirected=True, gets_credentials=False)
    if target.url.user and not url.user:
        url = url.with_user(target.url.user).with_password(target.url.password)
    return _Target(url, is_redirected=True, gets_credentials=target.gets_credentials)


def _range_header(wanted: range) -> dict[str, str]:
    return {"Range": f"bytes={wanted.start}-{wanted.stop - 1}"}


async def _raise_unless_object(answer: Any) -> None:
    """Only 200 and 206 carry the object. The body of any other answer may say what is wrong."""
    if answer.status not in (200, 206):
        complaint = b""
        if answer.status in (400, 401, 403, 410):
            complaint = await answer.content.read(_COMPLAINT_BYTES)
        raise Status(answer.status, answer.headers, complaint.decode(errors="replace"))


async def _range_in(answer: Any, wanted: range) -> tuple[bytes, Version]:
    # An object that is stored with gzip is sent as it is stored, and known by its first bytes.
    coding = answer.headers.get("Content-Encoding", "").lower()
    if coding in ("br", "compress", "deflate", "zstd"):
        raise Unreadable(f"its server sends it only in the coding {coding!r}")
    span = answers.span_of(answer.status, answer.headers, wanted)
    count = min(span.sent.stop, wanted.stop) - span.sent.start
    if count < len(span.sent):
        body = await answer.content.readexactly(count)
    else:
        body = await answer.read()
    if len(body) > count:
        raise IgnoresRange
    if len(body) < count:
        raise EOFError("the answer was cut short")
    version = answers.version_of(answer.headers, span.object_size)
    return body[wanted.start - span.sent.start :], version


def _entries_on(page: str, page_url: str) -> dict[str, bool]:
    """Return the links of an index page that lead into its folder."""
    folder = urlsplit(page_url)
    entries = {}
    for target in _Links(page).targets:
        link = urlsplit(urljoin(page_url, target))
        parent, _, name = link.path.removesuffix("/").rpartition("/")
        is_inside = unquote(parent) == unquote(folder.path).rstrip("/")
        if name and link.hostname == folder.hostname and is_inside:
            entries[quote(unquote_to_bytes(name))] = link.path.endswith("/")
    return entries


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for key, value in attrs if (tag, key) == ("a", "href") and value]
