"""Which failures of a request may pass, and words for those that last.

The words never hold a secret.
"""

import errno
import re
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from dataprovider.errors import DataError, clipped, without_secrets

_PASSING = re.compile(
    "Connection|Timeout|Incomplete|Payload|Streaming|Protocol|Disconnect|HTTPClientError|EOFError"
)
_UNREACHABLE = re.compile(
    "ClientConnectorError|EndpointConnectionError|ConnectionRefusedError|gaierror"
)
_NOT_ALLOWED = (
    "Check the keys in storage_options, and whether a signed URL has expired. "
    "A service keeps those of its start."
)
_EXPIRED = re.compile(r"expired|signed expiry time|not valid in the specified time frame", re.I)
_QUOTA_RESET = re.compile(r"\br=0;\s*t=(\d+)")  # in the header RateLimit, as the Hub sends it
_CURES = {
    202: "It has yet to make the file ready. Try again later.",
    401: _NOT_ALLOWED,
    403: _NOT_ALLOWED,
    404: "Check the URL.",
    407: "Check the user and the password in http_proxy and https_proxy.",
}


class NoFile(DataError):
    """The URL names nothing, or a folder."""


class NoPlainFile(NoFile):
    """The URL names a folder or a web page. That does not show that a file is missing."""


class NotAllowed(DataError):
    """The server answers 403, which some do for what is not there."""


class Status(Exception):
    """An HTTP answer without the object. Its text is never shown, since it may echo a secret."""

    def __init__(self, status: int, headers: Mapping[str, str], text: str = "") -> None:
        self.status = status
        self.headers = headers
        self.text = text


class Unreadable(Exception):
    """A server that answers, but in a way that is of no use. The message says how."""


class IgnoresRange(Unreadable):
    def __init__(self) -> None:
        super().__init__("its server ignores the header Range")


def _chain(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_kind(error: BaseException, names: re.Pattern[str]) -> bool:
    return any(names.search(kind.__name__) for each in _chain(error) for kind in type(each).__mro__)


def status_of(error: BaseException) -> int | None:
    """Each client library has its own place for it."""
    if isinstance(error, Status):
        return error.status
    for each in _chain(error):
        response = getattr(each, "response", None)
        of_boto = (
            response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if isinstance(response, dict)
            else None
        )
        places = (
            of_boto,
            *(
                getattr(own, name, None)
                for own in (each, response)
                for name in ("status", "status_code")
            ),
        )
        if found := next(
            (n for n in (*places, vars(each).get("code")) if isinstance(n, int) and n >= 300), None
        ):
            return found
    return (
        404
        if isinstance(error, FileNotFoundError)
        else 403
        if isinstance(error, PermissionError)
        else None
    )


def _headers_of(error: BaseException) -> dict[str, str]:
    """Return the headers of the answer that an error tells of, with their names in lower case."""
    for cause in _chain(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(response, "headers", None)
        if isinstance(headers, Mapping):
            return {name.lower(): value for name, value in headers.items()}
    return {}


def _s3_code_of(error: BaseException) -> str:
    """Return the code in the body of S3's answer, which tells its many kinds of 400 apart."""
    for cause in _chain(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            code = str(response.get("Error", {}).get("Code", ""))
            return code if code.isalpha() else ""
    return ""


def seconds_of(date: str) -> float | None:
    """Return an HTTP date as a time stamp, or None if it is no date."""
    from email.utils import mktime_tz, parsedate_tz  # slow to import, and local files never need it

    try:
        parts = parsedate_tz(date)
        return parts and mktime_tz(parts)
    except (ValueError, OverflowError):
        return None


def pause_asked_by(error: BaseException) -> float:
    """Return the seconds for which the server wants to be left alone (RFC 9110, 10.2.3)."""
    headers = _headers_of(error)
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    if until := seconds_of(retry_after):
        now = seconds_of(headers.get("date", "")) or time.time()  # our clock may differ
        return max(0, until - now)
    if reset := _QUOTA_RESET.search(headers.get("ratelimit", "")):
        return float(reset[1])
    return 0


def _has_expired(error: BaseException) -> bool:
    if status_of(error) not in (400, 401, 403, 410):
        return False
    headers = _headers_of(error)
    words = [
        headers.get("www-authenticate", ""),
        headers.get("x-error-message", ""),
        _s3_code_of(error),
    ]
    if isinstance(error, Status):
        words.append(error.text)
    elif not isinstance(error, FileNotFoundError):
        words.append(re.sub(r"\S*/\S*", "", str(error)))  # a path may have the word too
    return _EXPIRED.search(" ".join(words)) is not None


def may_pass(error: BaseException) -> bool:
    if _s3_code_of(error) == "RequestTimeout":
        return True
    if (status := status_of(error)) is not None:
        if status == 202:
            return "retry-after" in _headers_of(error)
        return status in (408, 429) or (status >= 500 and status != 501)
    import ssl  # slow to import, and local files never need it

    if any(isinstance(each, ssl.SSLCertVerificationError) for each in _chain(error)):
        return False
    return _is_kind(error, _PASSING) or getattr(error, "errno", None) in (
        errno.EIO,
        errno.EBUSY,
        errno.EAGAIN,
    )


def is_unreachable(error: BaseException) -> bool:
    return _is_kind(error, _UNREACHABLE)


def lasting(name: str, error: BaseException, attempts: int, secrets: list[str]) -> DataError:
    if isinstance(error, IsADirectoryError):
        return NoPlainFile(f"{name} is a folder or a web page, and no file.")
    if isinstance(error, Unreadable):
        cure = "Download the file, or put it on a server that supports ranges."
        return DataError(f"{name} cannot be read in pieces, since {error}. {cure}")
    if _has_expired(error):
        cure = "Get a new one, and start again. A service keeps the keys of its start."
        return DataError(f"{name} cannot be fetched: the token or signature has expired. {cure}")
    status = status_of(error)
    if status is not None:
        phrase = next((each.phrase for each in HTTPStatus if each == status), "")
        cause = f"the server answered {status} {phrase}".strip()
        if code := _s3_code_of(error):
            cause += f" ({code})"
        if pause := pause_asked_by(error):
            cause += f", and asks for a pause of {pause:,.0f} s"
    elif _is_kind(error, re.compile("Timeout")):
        cause = "the request stalled, and timed out"
    else:
        cause = f"{type(error).__name__}: {clipped(hidden(str(error), secrets), 300).rstrip('.')}"
    cure = _CURES.get(status or 0, "")
    if _is_kind(error, re.compile("NoCredentials")):
        cure = "Give keys in storage_options, or {'anon': True} for public data."
    tried = f", in {attempts} attempts" if attempts > 1 else ""
    kind = {403: NotAllowed, 404: NoFile}.get(status or 0, DataError)
    return kind(f"{name} cannot be fetched{tried}: {cause}. {cure}".strip())


def hidden(text: str, secrets: list[str]) -> str:
    text = without_secrets(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
