"""The argument `storage_options`."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from dataprovider.errors import ConfigError
from dataprovider.files import urls
from dataprovider.fingerprint import fingerprint_of

_OF_THE_PLACE = re.compile(r"endpoint(_url)?|host|port|account_name|fo|revision|org|repo|sha")
_SHORTEST_SECRET = 4
# The protocols in which the path names the object, and what says where it is in the environment.
_S3 = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_GOOGLE = ("STORAGE_EMULATOR_HOST",)
_CLOUDS = {"s3": _S3, "s3a": _S3, "gs": _GOOGLE, "gcs": _GOOGLE, "hf": ("HF_ENDPOINT",)}


class StorageOptions(dict[str, Any]):
    """What fsspec is given. It does not print its values."""

    @classmethod
    def checked(cls, given: Any) -> "StorageOptions":
        if given is not None and not (
            isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
        ):
            raise ConfigError(
                f"storage_options must be a dict of fsspec's options, not a {type(given).__name__}."
            )
        return cls(given or {})

    def __repr__(self) -> str:
        return f"<storage_options {', '.join(self)}>"

    def scope_of(self, url: str) -> str:
        """Return a digest of all that may pick the object at a URL, and that its name leaves out.

        A web server may send each user, token or header another object. In a cloud's storage the
        path alone names it, so there new keys leave the digest as it is.
        """
        protocol = urls.pieces_of(url).protocol
        if protocol not in _CLOUDS:
            return urls.secret_digest(self._fingerprint) + urls.credentials_digest(url)
        place = sorted(
            (key, str(value)) for key, value in _leaves("", self) if _OF_THE_PLACE.fullmatch(key)
        )
        if not place:
            place = [(name, os.environ[name]) for name in _CLOUDS[protocol] if name in os.environ]
        return urls.secret_digest(repr(place)) if place else ""

    def scope_of_all(self, paths: Iterable[str]) -> str:
        """Return one such digest for the URLs among `paths`, or "" if there is nothing to tell."""
        scopes = [self.scope_of(path.secret) for path in paths if isinstance(path, urls.Url)]
        if not any(scopes):
            return ""
        return hashlib.blake2b(repr(scopes).encode(), digest_size=8).hexdigest()

    @cached_property
    def _fingerprint(self) -> str:
        leaves = sorted(_leaves("", self), key=lambda leaf: leaf[0])
        return fingerprint_of(leaves) if leaves else ""

    @property
    def secrets(self) -> list[str]:
        texts = (
            value
            for key, value in _leaves("", self)
            if isinstance(value, str) and not _OF_THE_PLACE.fullmatch(key)
        )
        return [text for text in texts if len(text) >= _SHORTEST_SECRET]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from (leaf for name, each in value.items() for leaf in _leaves(str(name), each))
    elif isinstance(value, list | tuple):
        yield from (leaf for each in value for leaf in _leaves(key, each))
    else:
        yield key, value
