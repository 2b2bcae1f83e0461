"""Has the disk fetch whole blocks before their rows are gathered. Random rows of a cold file come 300 times slower."""

import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dataprovider import machine
from dataprovider.array_types import Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.sources.source import Source

_STAYS_SECONDS = 30.0  # for which rows that were fetched are trusted to be in memory, if all of the data fits there


class ReadAhead:
    """For the fields that do not go through the cache. Asking can block while the disk is busy, so a thread does it."""

    def __init__(self, catalog: Catalog, sources: Sequence[Source]) -> None:
        self._catalog, self._sources = catalog, sources
        self._fields = [plan.fields_by("map", "source") for plan in catalog.placement.plans]
        layout, room = catalog.at_start.layout, machine.memory() // 2 // catalog.row_bytes
        self._all_fits = layout.stored < room
        self._queue: queue.SimpleQueue[tuple[Rows, Rows] | None] = queue.SimpleQueue()
        self._latest = np.empty(0, np.int64)
        self._fetched_at: dict[int, float] = {}
        self._thread: threading.Thread | None = None
        # A shuffle window that memory cannot hold would be evicted before its use.
        if any(self._fields) and catalog.prefetches and layout.working_rows < room:
            self._thread = threading.Thread(target=self._work, name="dataprovider-read-ahead", daemon=True)
            self._thread.start()

    def fetch(self, starts: Rows, stops: Rows) -> None:
        if self._thread and len(starts):
            new = ~np.isin(starts, self._latest) & (starts < self._catalog.fixed.n_rows)
            self._queue.put((starts[new], stops[new]))
            self._latest = starts

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread and thread is not threading.current_thread():
            self._queue.put(None)
            thread.join()

    def _work(self) -> None:
        contents, group_of_part = self._catalog.at_start, self._catalog.placement.blocks.group_of_part
        while (runs := self._queue.get()) is not None:
            parts = contents.part_of(runs[0])
            origins = contents.part_of.edges[parts]
            for part, origin, start, stop in zip(*(each.tolist() for each in (parts, origins, *runs)), strict=True):
                if self._thread is None:
                    return
                fields = self._fields[group_of_part[part]]
                if fields and not self._is_there(start):
                    with suppress(Exception):  # only a hint: the read itself reports what is wrong
                        source = self._sources[contents.source_of[part]]
                        source.prefetch(contents.parts[part], range(start - origin, stop - origin), fields)

    def _is_there(self, start: int) -> bool:
        """Asking for pages that are in memory costs a quarter as much as copying them."""
        if not self._all_fits:
            return False
        now = time.monotonic()
        if now < self._fetched_at.get(start, -np.inf) + _STAYS_SECONDS:
            return True
        self._fetched_at[start] = now
        return False
