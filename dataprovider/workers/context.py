"""What a worker inherits from the coordinator."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dataprovider import nesting
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.errors import DataError, blame
from dataprovider.files.remote.disk_cache import DiskCache
from dataprovider.files.resources import Resources
from dataprovider.memory import overlays, shared_pickle
from dataprovider.options import Options
from dataprovider.sources.source import Source


@dataclass(frozen=True, kw_only=True)
class Segments:
    """Descriptors of the shared memory, and of the scratch file."""

    sources: int
    functions: int
    filters: int  # `filter_function` and the sampler
    buckets: int
    requests: int
    overlays: int
    streams: int
    cache: int
    scratch: int | None


class Context:
    """The catalog, the shared memory, and the way to the user's code.

    The coordinator makes this, but never touches `sources` or `options`. So each worker unpickles
    its own, after the fork.
    """

    def __init__(
        self, catalog: Catalog, segments: Segments, cache_bytes: int, disk: DiskCache | None
    ) -> None:
        self.catalog = catalog
        self.segments = segments
        self.cache_bytes = cache_bytes
        self.resources = Resources(segments.scratch, (os.getpid(), ""), disk)
        self._in_slot: dict[int, Contents] = {}

    @cached_property
    def sources(self) -> Sequence[Source]:
        sources: Sequence[Source] = load(self.segments.sources, "the sources")
        for source in sources:
            source.use(self.resources)
        return sources

    @cached_property
    def options(self) -> Options:
        """The options, with the user's code that runs in readers and writers."""
        options: Options = load(self.segments.functions, "the functions")
        return options

    @cached_property
    def sampler(self) -> Any:
        if not self.catalog.sampling:
            return None
        _, sampler = load(self.segments.filters, "the sampler")
        return sampler

    def contents_at(self, snapshot: tuple[int, ...], slot: int | None) -> Contents:
        """Return the data as of a snapshot. One is kept for each slot, so old ones are let go."""
        if not self.catalog.live:
            return self.catalog.at_start
        if slot is None:
            raise samples_gone()
        if slot not in self._in_slot or self._in_slot[slot].overlay.snapshot != snapshot:
            self.remember(
                slot, self.catalog.contents(overlays.read_overlay(self.segments.overlays, slot))
            )
        assert self._in_slot[slot].overlay.snapshot == snapshot
        return self._in_slot[slot]

    def remember(self, slot: int, contents: Contents) -> None:
        self._in_slot[slot] = contents


def samples_gone() -> DataError:
    return DataError(
        "The samples of this epoch are no longer all in the store. Go on with the next epoch."
    )


def load(fd: int, what: str) -> Any:
    """Unpickle what the training job has left in shared memory. An error names it `what`."""
    try:
        with nesting.loading():
            return shared_pickle.unpack(fd)
    except Exception as error:
        raise blame(f"Loading {what} in a worker", error) from None
