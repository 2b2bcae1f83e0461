"""The argument `storage_options`."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dataprovider.errors import ConfigError

_OF_THE_PLACE = re.compile(r"endpoint(_url)?|host|port|account_name|fo|revision|org|repo|sha")
_SHORTEST_SECRET = 4


class StorageOptions(dict[str, Any]):
    """What fsspec is given. It does not print its values."""

    @classmethod
    def checked(cls, given: Any) -> "StorageOptions":
        if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
            raise ConfigError(f"storage_options must be a dict of fsspec's options, not a {type(given).__name__}.")
        return cls(given or {})

    def __repr__(self) -> str:
        return f"<storage_options {', '.join(self)}>"

    @property
    def place(self) -> str:
        """A digest of the options that say where a URL leads. New keys leave it as it is."""
        found = sorted((key, str(value)) for key, value in _leaves("", self) if _OF_THE_PLACE.fullmatch(key))
        found += [("params", repr(self["params"]))] if "params" in self else []  # the query of a web URL
        return hashlib.blake2b(repr(found).encode(), digest_size=6).hexdigest() if found else ""

    @property
    def secrets(self) -> list[str]:
        texts = (
            value for key, value in _leaves("", self) if isinstance(value, str) and not _OF_THE_PLACE.fullmatch(key)
        )
        return [text for text in texts if len(text) >= _SHORTEST_SECRET]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from (leaf for name, each in value.items() for leaf in _leaves(str(name), each))
    elif isinstance(value, list | tuple):
        yield from (leaf for each in value for leaf in _leaves(key, each))
    else:
        yield key, value
