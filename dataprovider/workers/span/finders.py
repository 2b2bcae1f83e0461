"""The address of a stored row in this process: in the map of its file, or in its cache block."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from dataprovider.array_types import Mask, Rows
from dataprovider.catalog.placement.extents import Extents
from dataprovider.files.maps import FileMaps
from dataprovider.memory.cache import BlockCache
from dataprovider.memory.copying import RowRuns, address_of
from dataprovider.workers.span.samples import Samples

_MAX_MAPPED_AT_ONCE = 32  # more files than this are mapped as their rows are wanted


class RowFinder(ABC):
    """Stored rows lie in *runs*, one after another. `rows` has a line for each sample, within that one's part."""

    @abstractmethod
    def runs(self, samples: Samples, rows: Rows) -> Rows | None:
        """The run of each of `rows`, or of each sample. None if it makes no difference."""

    @abstractmethod
    def addresses(self, runs: Rows | None, rows: Rows) -> Rows: ...

    @abstractmethod
    def unbroken(self, firsts: Rows, length: int) -> Mask | bool:
        """Whether `length` rows from each of `firsts` on lie in one run, provided that they are in one part."""

    @property
    @abstractmethod
    def grid(self) -> RowRuns | None:
        """A quicker way to whole rows, if there may be one."""

    def locate(self, samples: Samples) -> Rows:
        """The address of each sample's own row."""
        return self.addresses(self.runs(samples, samples.column), samples.column)[:, 0]


class MappedRows(RowFinder):
    """It keeps the maps that it has used alive."""

    def __init__(self, extents: Extents, maps: FileMaps) -> None:
        self._extents, self._maps = extents, maps
        self._bases = np.zeros(len(extents.files), np.int64)  # 0 until a file is mapped
        self._held: list[object] = []
        self._one_width = bool((extents.widths == extents.widths[0]).all())

    def runs(self, samples: Samples, rows: Rows) -> Rows | None:
        if len(self._extents.shifts) == 1:
            return None
        return self._extents.run_of(rows.ravel()).reshape(rows.shape)

    def addresses(self, runs: Rows | None, rows: Rows) -> Rows:
        extents, own = self._extents, np.zeros(1, np.int64) if runs is None else runs
        if len(self._held) < len(self._bases):
            self._map(extents.file_of_run.take(own))
            origins = self._bases.take(extents.file_of_run.take(own)) + extents.shifts.take(own)
        else:
            origins = self._origins.take(own, mode="clip")
        found: Rows = rows * (extents.widths[0] if self._one_width else extents.widths.take(own))
        found += origins
        return found

    @cached_property
    def _origins(self) -> Rows:
        """Once all files are mapped: for each run, the address that row 0 of the provider would have."""
        origins: Rows = self._bases.take(self._extents.file_of_run) + self._extents.shifts
        return origins

    def unbroken(self, firsts: Rows, length: int) -> Mask | bool:
        return len(self._extents.shifts) == 1 or firsts + length <= self._extents.stops.take(
            self._extents.run_of(firsts)
        )

    @cached_property
    def grid(self) -> RowRuns | None:
        extents = self._extents
        if len(extents.files) > _MAX_MAPPED_AT_ONCE or not extents.widths[0]:
            return None
        self._map(np.arange(len(extents.files)))
        ends = self._bases + [stamp.size for stamp in extents.files]
        return RowRuns(self._origins, int(extents.widths[0]), int(self._bases.min()), int(ends.max()))

    def _map(self, files: Rows) -> None:
        for file in np.unique(files[self._bases.take(files) == 0]).tolist():
            memory = self._maps.bytes_of(self._extents.files[file])
            self._held.append(memory)
            self._bases[file] = address_of(memory)


class CachedRows(RowFinder):
    """One cached array, in the blocks of one read. A run is a block, by its place among those.

    Args:
        origins: For each block, the address that row 0 of the provider would have.
        strides: For each block, the bytes from a row to the next.
        run_of: Finds the run of each sample, as (samples, 1).
    """

    def __init__(self, origins: Rows, strides: Rows, run_of: Callable[[Samples], Rows], cache: BlockCache) -> None:
        self._origins, self._strides, self._run_of, self._cache = origins, strides, run_of, cache
        self._one_stride = bool((strides == strides[0]).all())
        # Data that fits the cache often lies there in file order, and then no row's block need be looked up.
        self._one_run = self._one_stride and bool((origins == origins[0]).all())

    def runs(self, samples: Samples, rows: Rows) -> Rows | None:
        return None if self._one_run else self._run_of(samples)

    def addresses(self, runs: Rows | None, rows: Rows) -> Rows:
        strides = self._strides[0] if runs is None or self._one_stride else self._strides.take(runs)
        found: Rows = rows * strides
        found += self._origins[0] if runs is None else self._origins.take(runs)
        return found

    def unbroken(self, firsts: Rows, length: int) -> Mask | bool:
        return True

    @cached_property
    def grid(self) -> RowRuns | None:
        if not (self._one_stride and self._strides[0]):
            return None
        low = self._cache.address
        return RowRuns(self._origins, int(self._strides[0]), low, low + len(self._cache.memory))
