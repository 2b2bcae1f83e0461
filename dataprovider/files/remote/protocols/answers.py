"""What the status and the headers of an HTTP answer mean, by RFC 9110."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dataprovider.files.remote.failures import IgnoresRange, Status, seconds_of
from dataprovider.files.remote.versions import UNKNOWN_SIZE, Version, earliest_time

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.I)


class Span(NamedTuple):
    """Which bytes of an object the body of an answer has."""

    sent: range
    object_size: int


def span_of(status: int, headers: Mapping[str, str], wanted: range) -> Span:
    """Return what an answer to a request for `wanted` has. It always has the first wanted byte.

    The names in `headers` must be found in lower case.
    """
    if status not in (200, 206):
        raise Status(status, headers)
    length = UNKNOWN_SIZE
    if headers.get("content-length", "").isdecimal():
        length = int(headers["content-length"])

    content_range = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
    if content_range is None:
        # A server may always send the whole object, which will do if no less was wanted.
        if status == 200 and wanted.start == 0 and 0 <= length <= wanted.stop:
            return Span(range(length), length)
        raise IgnoresRange

    first, last, total = content_range.groups()
    sent = range(int(first), int(last) + 1)
    if wanted.start not in sent or length > len(sent):
        raise IgnoresRange
    return Span(sent, UNKNOWN_SIZE if total == "*" else int(total))


def version_of(headers: Mapping[str, str], size: int) -> Version:
    """Return the version that an answer is of. Only a strong ETag promises the same bytes."""
    tag = headers.get("etag", "")
    modified = seconds_of(headers.get("last-modified", ""))
    now = seconds_of(headers.get("date", ""))
    written = earliest_time(modified, now)
    if tag and not tag.startswith("W/"):
        return Version(size, tag, written=written)
    return Version.dated(size, modified, now)._replace(tag=tag.removeprefix("W/"), written=written)
