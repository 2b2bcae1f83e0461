"""URLs, and the names that stand for them. A name has no password, key or signature, so it may be shown and stored."""

import hashlib
import posixpath
import re
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, quote

_URL = re.compile(r"((?:[a-z]+::)*[a-zA-Z][a-zA-Z0-9+.-]*://)([^/?]*@)?(.*?)(::.*)?", re.S)
_SIGNATURE = re.compile(r"(x-amz-|x-goog-)?signature|sig", re.I)
# What S3, CloudFront, GCS and Azure add to a URL when they sign it. The rest of a query tells objects apart.
_OF_A_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|"
    r"sig|s[vteprsi]|spr|sip|srt|sk(oid|tid|[tesv])",
    re.I,
)
_MAX_FOLDERS_MATCHED = 4  # of an absolute link; the requests grow with the square of this


class Pieces(NamedTuple):
    """Joined, they are the URL."""

    scheme: str
    user: str
    path: str  # with the host or bucket
    query: str
    chain: str  # in fsspec's `zip://a.h5::s3://bucket/all.zip`, all from the `::` on

    def __str__(self) -> str:
        return "".join(self)

    @property
    def is_web(self) -> bool:
        return self.scheme.lower().endswith(("http://", "https://"))

    @property
    def host(self) -> str:
        return "" if self.chain else self.path.partition("/")[0]


class Url(str):
    """As text, this is the name. Only `secret` is the URL as it was given."""

    secret: str

    @classmethod
    def of(cls, given: str) -> Self:
        url = cls(_name_of(given))
        url.secret = given
        return url


def is_url(path: str) -> bool:
    return not path.startswith("/") and _URL.fullmatch(path) is not None


def pieces_of(url: str) -> Pieces:
    """Beyond the web, a `?` is a glob unless it begins something like `versionId=1`."""
    found = _URL.fullmatch(url)
    assert found
    scheme, user, rest, chain = found.groups("")
    whole, (path, mark, query) = Pieces(scheme, user, rest, "", chain), rest.partition("?")
    return whole._replace(path=path, query=mark + query) if whole.is_web or "=" in query else whole


def plain_path(path: str) -> str:
    """What a suffix is looked for in."""
    return pieces_of(path).path if is_url(path) else path


def _name_of(url: str) -> str:
    if not is_url(url):
        return url
    own = pieces_of(url)
    user = "" if own.is_web else own.user if "github" in own.scheme else re.sub(":.*@", "@", own.user)
    pairs = parse_qsl(own.query[1:], keep_blank_values=True)
    if any(_SIGNATURE.fullmatch(key) for key, _ in pairs):
        pairs = [pair for pair in pairs if not _OF_A_SIGNATURE.fullmatch(pair[0])]
    query = f"?query={hashlib.blake2b(repr(pairs).encode(), digest_size=6).hexdigest()}" if pairs else ""
    return str(own._replace(user=user, query=query, chain=own.chain and f"::{_name_of(own.chain[2:])}"))


def beside(name: str, link: str) -> str:
    """The file that a relative link in `name` leads to."""
    own = pieces_of(name)
    folder = posixpath.dirname("/" + own.path.removeprefix(own.host).lstrip("/"))
    path = posixpath.normpath(posixpath.join(folder, quote(link) if own.is_web else link))
    return str(own._replace(path=own.host + (path if own.host or own.path.startswith("/") else path[1:])))


def ways_to(folder: str) -> list[str]:
    """Where a folder of another machine may lie now, seen from a file that names it. Longer matches come first."""
    steps = [step for step in folder.split("/") if step]
    lengths = range(min(len(steps), _MAX_FOLDERS_MATCHED), 0, -1)
    return [posixpath.join(*[".."] * up, *steps[-length:]) for length in lengths for up in range(length + 1)] + [""]


class KnownUrls:
    """Leads from a name back to its URL. A file that was not given itself gets the keys of one on the same host."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._by_host: dict[tuple[Pieces, str], Pieces] = {}

    def __bool__(self) -> bool:
        return bool(self._given)

    def add(self, url: Url) -> None:
        self._given[str(url)] = url.secret
        self._by_host.setdefault(_place_of(url), pieces_of(url.secret))

    def __getitem__(self, name: str) -> Url:
        url = Url(name)
        around = self._by_host.get(_place_of(name))
        url.secret = self._given.get(name) or (str(around._replace(path=pieces_of(name).path)) if around else name)
        return url


def _place_of(name: str) -> tuple[Pieces, str]:
    own = pieces_of(name)
    return own._replace(path=""), own.host
