"""The filler turns a place in a stream into a read request, and sizes its bucket."""

import queue
import threading
import time
from contextlib import suppress
from functools import lru_cache

import numpy as np

from dataprovider import machine
from dataprovider.array_types import Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.comm.messages import Done, Failure, Plan, Refresh, Refreshed, Task
from dataprovider.errors import blame
from dataprovider.memory import buckets
from dataprovider.memory.requests import ReadRequest, Requests
from dataprovider.plan.order import Order
from dataprovider.plan.stream import Stream
from dataprovider.sources.source import LiveSource
from dataprovider.workers.context import Context
from dataprovider.workers.loop import Reply

_STREAMS = 64  # whose orders are kept ready
_ROWS_THAT_MISS_NO_BLOCK = 16  # for each block; with more, it is not worth finding out which they touch
_NONE = np.empty(0, np.int64)


class Filler:
    def __init__(self, context: Context, send: Reply) -> None:
        self._context, self._send = context, send
        self._requests = Requests(context.segments.requests)
        self._order = lru_cache(_STREAMS)(self._new_order)
        self._reserved: dict[int, int] = {}
        self._row_bytes = sum(each.nbytes for each in context.catalog.fields)
        self._read_ahead = ReadAhead(context)

    def __call__(self, task: Task) -> None:
        assert isinstance(task, Plan | Refresh)
        try:
            self._send(self._plan(task) if isinstance(task, Plan) else self._refresh(task))
        except Exception as error:
            failure = Failure.of(blame("Planning a read", error)).clipped()
            self._send(
                Done(0, failure=failure) if isinstance(task, Plan) else Refreshed(task.token, None, failure=failure)
            )

    def _new_order(self, stream: Stream) -> Order:
        catalog = self._context.catalog_at(stream.snapshot)
        return Order(catalog.layout, catalog.rules, stream)

    def _plan(self, task: Plan) -> Done:
        started, span = time.perf_counter(), task.span
        catalog = self._context.catalog_at(span.stream.snapshot)
        rows, sizes, ahead = self._order(span.stream).batches(span.epoch, span.first, span.count, task.fresh)
        if not task.look_ahead:
            ahead = _NONE
        self._read_ahead.fetch(ahead)
        blocks = _cached_blocks(catalog, rows)
        request = ReadRequest(rows, np.array(sizes), blocks, blocks, ahead[ahead < catalog.n_cacheable])
        self._requests.write(task.bucket, request)
        if (size := len(rows) * self._row_bytes) > self._reserved.get(task.bucket, 0):
            buckets.reserve(self._context.segments.buckets, task.bucket, size)
            self._reserved[task.bucket] = size
        return Done(time.perf_counter() - started, rows=len(rows))

    def _refresh(self, task: Refresh) -> Refreshed:
        live = [source for source in self._context.sources if isinstance(source, LiveSource)]
        versions = [
            source.snapshot(task.snapshot[index] if task.snapshot else None, [each[index] for each in task.keep])
            for index, source in enumerate(live)
        ]
        snapshot = tuple(version for version in versions if version is not None)
        if len(snapshot) < len(live):
            return Refreshed(task.token, None)
        rules = self._context.catalog_at(snapshot).rules
        return Refreshed(task.token, snapshot, rules.n_rows, rules.class_rows, rules.windowed)


def _cached_blocks(catalog: Catalog, rows: Rows) -> Rows:
    limit, every = catalog.n_cacheable, catalog.layout.blocks
    if not limit:
        return _NONE
    if catalog.rules.shuffle and not catalog.rules.windowed and len(rows) > _ROWS_THAT_MISS_NO_BLOCK * len(every):
        return every[every < limit]
    blocks = catalog.block_of(rows)
    if limit > 16 * len(blocks):
        return np.unique(blocks[blocks < limit])
    seen = np.zeros(limit + 1, bool)
    seen.put(blocks, True, mode="clip")
    return np.flatnonzero(seen[:limit])


class ReadAhead:
    """Has the disk fetch whole blocks before their rows are gathered. Random rows of a cold file come 300 times slower.

    Asking can block while the disk is busy, so a thread does it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        catalog = context.catalog
        self._fields = [each.name for each in catalog.fields if not each.cache_bytes]
        # A window that memory cannot hold would be evicted before its use.
        fits = catalog.layout.working_rows * catalog.row_bytes < machine.memory() // 2
        self._wanted = bool(self._fields) and fits and catalog.prefetches
        self._queue: queue.SimpleQueue[Rows] = queue.SimpleQueue()
        self._latest = _NONE
        if self._wanted:
            self._sources = context.sources
            threading.Thread(target=self._work, daemon=True).start()

    def fetch(self, blocks: Rows) -> None:
        if self._wanted and len(blocks):
            self._queue.put(blocks[~np.isin(blocks, self._latest)])
            self._latest = blocks

    def _work(self) -> None:
        catalog = self._context.catalog
        while True:
            blocks = self._queue.get()
            for block in blocks[blocks < catalog.n_static_blocks].tolist():
                part, rows = catalog.block(block)
                with suppress(Exception):  # only a hint: the read itself reports what is wrong
                    self._sources[catalog.source_of[part]].prefetch(catalog.parts[part], rows, self._fields)
