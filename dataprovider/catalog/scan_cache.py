"""Scans, kept in the user's cache folder. An entry is dropped when one of its files changes.

This cache is only ever a short cut: one that is missing, damaged or from another release is ignored.
"""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from dataprovider import machine
from dataprovider.errors import DataError
from dataprovider.files import maps
from dataprovider.memory import records
from dataprovider.samples.part import Part
from dataprovider.sources.source import Source
from dataprovider.version import __version__

_FORMAT = 6
_WORTH_SECONDS = 0.25  # a quicker scan leaves nothing behind
_WORTH_PARTS = 100
_MAX_FILES = 64
_decode = records.decoder(list[Part])


class ScanCache:
    """The parts of each located item of these sources, from the last scan. `save` keeps only what this scan used."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._recipes = [source.full_recipe() if source.scan_cached else "" for source in sources]
        self._path = machine.cache_folder() / "index" / _hash(_FORMAT, __version__, maps.budget(), *self._recipes)
        self._stored: dict[str, msgspec.Raw] = {}
        self._current: dict[str, msgspec.Raw | list[Part]] = {}
        self._new_parts = 0
        with suppress(OSError, msgspec.DecodeError, zlib.error):
            body = zlib.decompress(self._path.read_bytes())
            self._stored = msgspec.msgpack.decode(body, type=dict[str, msgspec.Raw])
            os.utime(self._path)

    def _name(self, number: int, item: Any) -> str:
        return f"{number}:{item!r}"

    def get_all(self, items: Sequence[tuple[int, Any]]) -> list[list[Part] | None]:
        """For each source's number and item, the parts if they are still true."""
        known = [self._decoded(number, item) for number, item in items]
        remote: dict[int, list[str]] = {}
        for (number, _), parts in zip(items, known, strict=True):
            remote.setdefault(number, []).extend(s.path for part in parts or () for s in part.stamps if s.is_remote)
        for number, names in remote.items():
            self._sources[number]._access.look_at(names)
        return [
            parts if parts and self._confirm(*item, parts) else None for item, parts in zip(items, known, strict=True)
        ]

    def _decoded(self, number: int, item: Any) -> list[Part] | None:
        if self._sources[number].scan_cached and (raw := self._stored.get(self._name(number, item))) is not None:
            with suppress(msgspec.DecodeError):
                parts: list[Part] = _decode(raw)
                return parts
        return None

    def _confirm(self, number: int, item: Any, parts: list[Part]) -> bool:
        access, stamps = self._sources[number]._access, {each for part in parts for each in part.stamps}
        try:
            if any(stamp.is_weak or access.stamp_of(stamp.path) != stamp for stamp in stamps):
                return False
            if any(access.exists(path) for part in parts for path in part.absent):
                return False
        except DataError:
            return False
        self._current[self._name(number, item)] = self._stored[self._name(number, item)]
        return True

    def put(self, number: int, item: Any, parts: list[Part]) -> None:
        if self._sources[number].scan_cached and parts:
            self._current[self._name(number, item)] = parts
            self._new_parts += len(parts)

    def save(self, seconds: float) -> None:
        if not self._new_parts or not (self._stored or seconds > _WORTH_SECONDS or self._new_parts >= _WORTH_PARTS):
            return
        folder = self._path.parent
        with suppress(OSError, UnicodeError):  # a read-only home must not stop training
            body = zlib.compress(records.encode(self._current), 1)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(body)
            os.replace(file.name, self._path)
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MAX_FILES]:
                Path(old).unlink()


def _hash(*words: object) -> str:
    return hashlib.blake2b(repr(words).encode(), digest_size=16).hexdigest()
