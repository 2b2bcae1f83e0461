"""What a worker inherits from the coordinator."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from dataprovider.catalog import scan
from dataprovider.catalog.catalog import Catalog
from dataprovider.config.options import Functions, Options
from dataprovider.errors import blame
from dataprovider.files.resources import Resources
from dataprovider.memory import shared_pickle
from dataprovider.sources.source import Source


@dataclass(frozen=True)
class Segments:
    """Descriptors of the shared memory."""

    sources: int
    functions: int
    buckets: int
    requests: int
    cache: int
    scratch: int | None


class Context:
    def __init__(self, options: Options, catalog: Catalog, segments: Segments, cache_rows: int) -> None:
        self.options, self.catalog, self.segments, self.cache_rows = options, catalog, segments, cache_rows
        self.catalog_at = lru_cache(2)(self._catalog_at)

    @cached_property
    def sources(self) -> Sequence[Source]:
        sources: Sequence[Source] = load(self.segments.sources, "the sources")
        resources = Resources(self.segments.scratch, os.getppid())
        for source in sources:
            source.use(resources)
        return sources

    @cached_property
    def functions(self) -> Functions:
        functions: Functions = load(self.segments.functions, "the functions")
        return functions

    def _catalog_at(self, snapshot: tuple[int, ...]) -> Catalog:
        return scan.again(self.sources, self.catalog, self.options, snapshot) if snapshot else self.catalog


def load(fd: int, what: str) -> Any:
    try:
        return shared_pickle.unpack(fd)
    except Exception as error:
        raise blame(f"Loading {what} in a worker", error) from None
