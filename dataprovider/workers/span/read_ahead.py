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
from dataprovider.catalog.placement.choice import GroupPlan
from dataprovider.catalog.placement.extents import Extents
from dataprovider.files import maps
from dataprovider.plan.ranges import split_by
from dataprovider.sources.source import Source
from dataprovider.sources.stored import Reach

_STAYS_SECONDS = 30.0  # for which rows that were fetched are trusted to be in memory, if all of the data fits there
_AT_A_TIME = 256  # runs of rows


class ReadAhead:
    """For the fields that are not decoded by the block. Asking can wait for a busy disk, so a thread does it."""

    def __init__(self, catalog: Catalog, sources: Sequence[Source]) -> None:
        self._catalog, self._sources = catalog, sources
        self._wanted = list(map(_wanted_of, catalog.placement.plans))
        layout, room = catalog.at_start.layout, machine.memory() // 2 // catalog.row_bytes
        self._queue: queue.SimpleQueue[tuple[Rows, Rows] | None] = queue.SimpleQueue()
        self._latest = np.empty(0, np.int64)
        self._block_of = layout.block_of
        self._fetched_at = np.full(len(layout.block_of.edges), -np.inf) if layout.stored < room else None
        self._thread: threading.Thread | None = None
        # A shuffle window that memory cannot hold would be evicted before its use.
        if any(map(any, self._wanted)) and catalog.prefetches and layout.working_rows < room:
            self._thread = threading.Thread(target=self._work, name="dataprovider-read-ahead", daemon=True)
            self._thread.start()

    def fetch(self, starts: Rows, stops: Rows) -> None:
        if not (self._thread and len(starts)):
            return
        due = starts < self._catalog.fixed.n_rows
        if self._fetched_at is None:
            due &= ~np.isin(starts, self._latest)
            self._latest = starts
        else:  # asking for pages that are in memory costs a quarter as much as copying them
            blocks, now = self._block_of(starts), time.monotonic()
            due &= self._fetched_at[blocks] < now - _STAYS_SECONDS
            self._fetched_at[blocks[due]] = now
        if due.any():
            self._queue.put((starts[due], stops[due]))

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread and thread is not threading.current_thread():
            self._queue.put(None)
            thread.join()

    def _work(self) -> None:
        while (runs := self._queue.get()) is not None:
            for first in range(0, len(runs[0]), _AT_A_TIME):
                if self._thread is None:
                    return
                own = first + np.unique(runs[0][first : first + _AT_A_TIME], return_index=True)[1]
                self._ask_for(runs[0][own], runs[1][own])

    def _ask_for(self, starts: Rows, stops: Rows) -> None:
        """These are only hints: the read itself reports what is wrong."""
        contents, group_of_part = self._catalog.at_start, self._catalog.placement.blocks.group_of_part
        parts = contents.part_of(starts)
        heads = np.flatnonzero(np.append(True, (starts[1:] != stops[:-1]) | (parts[1:] != parts[:-1])))
        if not any(part.grid for part in map(contents.parts.__getitem__, set(parts.tolist()))):
            starts, stops, parts = starts[heads], np.maximum.reduceat(stops, heads), parts[heads]
        origins, ends = contents.part_of.edges[parts], contents.part_of.edges[parts + 1]
        for group, own in split_by(group_of_part[parts], len(self._wanted)):
            mapped, fields = self._wanted[group]
            for extents, reach in mapped:
                lows = (starts + reach.offset).clip(origins, ends - 1)[own]
                _ask_files(extents, lows, (stops + reach.last).clip(origins + 1, ends)[own])
            for at in own.tolist() if fields else ():
                with suppress(Exception):
                    rows = range(starts[at] - origins[at], stops[at] - origins[at])
                    self._sources[contents.source_of[parts[at]]].prefetch(contents.parts[parts[at]], rows, fields)


def _wanted_of(plan: GroupPlan) -> tuple[list[tuple[Extents, Reach]], list[str]]:
    """The mapped arrays that are wanted as whole rows, and the fields for which only their source knows the bytes."""
    mapped, fields = [], [*plan.from_source, *plan.on_demand]
    for fetch in plan.fetches:
        if not isinstance(fetch.array, str):
            continue
        if fetch.offsets is None and plan.group.layout.arrays[fetch.array].has_row_for_each_sample:
            mapped.append((plan.extents[fetch.array], fetch.view.reach))
        else:
            fields += [target.field for target in fetch.targets]
    return mapped, list(dict.fromkeys(fields))


def _ask_files(extents: Extents, starts: Rows, stops: Rows) -> None:
    files, lows, highs = extents.byte_ranges(starts, stops)
    for file, own in split_by(files, len(extents.files)):
        own = own[np.argsort(lows[own])]
        reached = np.maximum.accumulate(highs[own])
        heads = np.flatnonzero(np.append(True, lows[own[1:]] - reached[:-1] > maps.SMALL_GAP))
        ranges = zip(lows[own[heads]].tolist(), np.maximum.reduceat(reached, heads).tolist(), strict=True)
        with suppress(OSError):
            maps.read_ahead(extents.files[file].path, ranges)
