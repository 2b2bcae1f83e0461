"""Which failures of a request may pass, and words for those that last. The words never hold a secret."""

import errno
import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from dataprovider.errors import DataError, clipped, without_secrets

_PASSING = re.compile("Connection|Timeout|Incomplete|Payload|Streaming|Protocol|Disconnect|HTTPClientError|EOFError")
_UNREACHABLE = re.compile("ClientConnectorError|EndpointConnectionError|ConnectionRefusedError|gaierror")
_NOT_ALLOWED = (
    "Check the keys in storage_options, and whether a signed URL has expired. A service keeps those of its start."
)
_CURES = {401: _NOT_ALLOWED, 403: _NOT_ALLOWED, 404: "Check the URL."}


class NoFile(DataError):
    """The URL names nothing, or a folder."""


class NotAllowed(DataError):
    """The server refuses these keys."""


def _chain(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_kind(error: BaseException, names: re.Pattern[str]) -> bool:
    return any(names.search(kind.__name__) for each in _chain(error) for kind in type(each).__mro__)


def status_of(error: BaseException) -> int | None:
    """Each client library has its own place for it."""
    for each in _chain(error):
        response = getattr(each, "response", None)
        of_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        places = (
            of_boto,
            *(getattr(own, name, None) for own in (each, response) for name in ("status", "status_code")),
        )
        if found := next((n for n in (*places, vars(each).get("code")) if isinstance(n, int) and n >= 300), None):
            return found
    return 404 if isinstance(error, FileNotFoundError) else 403 if isinstance(error, PermissionError) else None


def may_pass(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or (status >= 500 and status != 501)
    import ssl  # slow to import, and local files never need it

    if any(isinstance(each, ssl.SSLCertVerificationError) for each in _chain(error)):
        return False
    return _is_kind(error, _PASSING) or getattr(error, "errno", None) in (errno.EIO, errno.EBUSY, errno.EAGAIN)


def is_unreachable(error: BaseException) -> bool:
    return _is_kind(error, _UNREACHABLE)


def lasting(name: str, error: BaseException, attempts: int, secrets: list[str]) -> DataError:
    if isinstance(error, IsADirectoryError):
        return NoFile(f"{name} is a folder or a web page, and no file.")
    status = status_of(error)
    if status is not None:
        phrase = next((each.phrase for each in HTTPStatus if each == status), "")
        cause = f"the server answered {status} {phrase}".strip()
    elif _is_kind(error, re.compile("Timeout")):
        cause = "the request stalled, and timed out"
    else:
        cause = f"{type(error).__name__}: {clipped(hidden(str(error), secrets), 300).rstrip('.')}"
    cure = _CURES.get(status or 0, "")
    if _is_kind(error, re.compile("NoCredentials")):
        cure = "Give keys in storage_options, or {'anon': True} for public data."
    tried = f", in {attempts} attempts" if attempts > 1 else ""
    kind = {401: NotAllowed, 403: NotAllowed, 404: NoFile}.get(status or 0, DataError)
    return kind(f"{name} cannot be fetched{tried}: {cause}. {cure}".strip())


def hidden(text: str, secrets: list[str]) -> str:
    text = without_secrets(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
