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
from dataprovider.samples.stored import Reach
from dataprovider.sources.source import Source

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
        contents = self._catalog.at_start
        groups = self._catalog.placement.blocks.groups
        parts = contents.part_of(starts)
        if not any(contents.parts[number].grid for number in set(parts.tolist())):
            is_head = np.append(True, (starts[1:] != stops[:-1]) | (parts[1:] != parts[:-1]))
            heads = np.flatnonzero(is_head)
            starts = starts[heads]
            stops = np.maximum.reduceat(stops, heads)
            parts = parts[heads]

        for group, places, stretches in groups.split(starts, stops - 1):
            mapped, fields = self._wanted[group]
            for extents, reach in mapped:
                firsts = stretches.firsts + reach.offset
                lasts = stretches.lasts + reach.last
                _ask_files(extents, *extents.byte_ranges(stretches.members, firsts, lasts))
            for place in places.tolist() if fields else ():
                number = parts[place]
                first_sample = contents.part_of.edges[number]
                rows = range(starts[place] - first_sample, stops[place] - first_sample)
                with suppress(Exception):
                    source = self._sources[contents.source_of[number]]
                    source.prefetch(contents.parts[number], rows, fields)


def _wanted_of(plan: GroupPlan) -> tuple[list[tuple[Extents, Reach]], list[str]]:
    """Return the mapped arrays that are wanted as whole rows, and the fields to ask sources for."""
    mapped = []
    fields = list(plan.read_as_fields)
    for fetch in [*plan.fetches.from_memory, *plan.fetches.from_scratch]:
        has_rows = not (fetch.array.constant or plan.like_parts.on_grid)
        is_mapped = fetch.name in plan.extents
        if is_mapped and all(file.is_in_memory for file in plan.extents[fetch.name].files):
            continue
        if is_mapped and has_rows and fetch.offsets is None:
            mapped.append((plan.extents[fetch.name], fetch.view.reach))
        elif fetch.name not in plan.form.cached or fetch.array.access == "by row":
            fields += [target.field for target in fetch.targets]
    return mapped, list(dict.fromkeys(fields))


def _ask_files(extents: Extents, files: Rows, lows: Rows, highs: Rows) -> None:
    for file, own in split_by(files, len(extents.files)):
        if extents.files[file].is_in_memory:
            continue
        own = own[np.argsort(lows[own])]
        reached = np.maximum.accumulate(highs[own])
        heads = np.flatnonzero(np.append(True, lows[own[1:]] - reached[:-1] > maps.SMALL_GAP))
        ranges = zip(lows[own[heads]].tolist(), np.maximum.reduceat(reached, heads).tolist(), strict=True)
        with suppress(OSError):
            maps.read_ahead(extents.files[file].path, ranges)
