"""`n_readers=0`: the same batches, read by the process that asks for them."""

import dataclasses
import os
import time
from collections.abc import Iterator
from typing import Any

import cloudpickle

from dataprovider.catalog.contents import Contents
from dataprovider.comm.messages import Seat, Span
from dataprovider.comm.statistics import ConsumerStatistics, Statistics
from dataprovider.config.recipe import Recipe
from dataprovider.errors import DataProviderError, ServiceError
from dataprovider.generator.batch import Batch
from dataprovider.generator.feed import Feed, Snapshot, rows_in, unpack
from dataprovider.generator.local_reader import LocalReader
from dataprovider.plan.stream import Stream
from dataprovider.scheduler.sizing import FIELD_BYTES
from dataprovider.sizes import MIB

_SPAN_BYTES = MIB  # so that a span is still in the CPU's cache when its batches are copied out
_MAX_SPAN_ROWS = 1 << 14


class LocalProvider:
    """Opens feeds that read for themselves. A copy of a handle, forked or pickled, scans the sources anew."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = dataclasses.replace(recipe, sources=[source.frozen() for source in recipe.sources])

    def __call__(self) -> Feed:
        return LocalFeed(self._recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (cloudpickle.dumps(self._recipe),)


def _restore(recipe: bytes) -> LocalProvider:
    return LocalProvider(cloudpickle.loads(recipe))


class LocalFeed(Feed):
    """Nothing is read until a batch is asked for, and a user's code runs only for that batch."""

    def __init__(self, recipe: Recipe) -> None:
        self._pid, self._started = os.getpid(), time.monotonic()
        self._reader: LocalReader | None = LocalReader(recipe)
        self.info = self._reader.config.service_info(self._reader.catalog, n_buckets=1)
        self._batches: Iterator[Batch] = iter(())
        self._error: DataProviderError | None = None
        self._length = self._later_length = self._bucket_bytes = 0
        self._fresh = self._in_order = True
        self._began = self._waited = 0.0
        self._last_place = Stream(0, 1, 0, 1), 0, 0

    def seek(self, stream: Stream, epoch: int, batch: int, length: int, later_length: int, limit: int | None) -> None:
        self.place = self._last_place = stream, epoch, batch
        self.limit, self._length, self._later_length = limit, length, later_length
        self._batches, self._error, self._fresh, self._in_order = iter(()), None, True, limit != 1

    def next(self, block: bool = True) -> Batch | None:
        place, started = self.place, time.monotonic()
        assert place
        stream, epoch, number = place
        self.place, self._began = None, self._began or started
        if (batch := next(self._batches, None)) is None and not block:
            self.place = place
            return None
        if batch is None and self._error is None:
            self._read(stream, epoch, number)
            batch = next(self._batches, None)
        if batch is None:
            assert self._error
            raise self._error
        if number + 1 == self._length:
            epoch, number, self._length = epoch + 1, -1, self._later_length
        self.place = self._last_place = stream, epoch, number + 1
        self.limit = None if self.limit is None else self.limit - 1
        self.rows += rows_in(batch, stream)
        self._waited += time.monotonic() - started
        return batch

    def _read(self, stream: Stream, epoch: int, first: int) -> None:
        reader, count = self._open_reader(), 1
        if reader.sizing.plain:
            span_bytes = max(_SPAN_BYTES, FIELD_BYTES * len(reader.catalog.at_start.fields))
            rows = min(_MAX_SPAN_ROWS, span_bytes // max(1, reader.sizing.row_bytes))
            count = reader.sizing.read_multiplier or max(1, rows // stream.batch_size)
        span = Span(stream, epoch, first, min(count, self._length - first, self.limit or count))
        memory, done, self._error = reader.read(span, fresh=self._fresh, look_ahead=self._in_order)
        self._batches = unpack(memory, 0, lent=False) if done.good else iter(())
        self._fresh, self._bucket_bytes = False, max(self._bucket_bytes, done.size)

    def refresh(
        self, epoch: int, versions: tuple[int, ...] | None, binding: bool = True, seat: Seat | None = None
    ) -> Snapshot | None:
        self.place = None
        contents = self._open_reader().refresh(versions, binding, seat)
        return None if contents is None else Snapshot(contents.overlay.snapshot, contents.rules)

    def contents_of(self, stream: Stream) -> Contents:
        return self._open_reader().contents_at(stream.snapshot)

    def statistics(self) -> Statistics:
        reader, now = self._open_reader(), time.monotonic()
        (stream, epoch, batch), seconds = self._last_place, max(1e-9, now - (self._began or now))
        consumer = ConsumerStatistics(
            pid=self._pid,
            rank=stream.rank,
            world_size=stream.world_size,
            epoch=epoch,
            batch=batch,
            rows=self.rows,
            rows_per_second=self.rows / seconds,
            waiting_share=self._waited / seconds,
        )
        return Statistics(
            name=None,
            pid=self._pid,
            log_file=None,
            uptime_seconds=now - self._started,
            bottleneck="With n_readers=0, each batch is read while the consumer waits. Leave n_readers out for speed.",
            consumers=(consumer,),
            workers=(),
            cache_hits=reader.cache_table.hits,
            cache_misses=reader.cache_table.misses,
            n_readers=0,
            n_fillers=0,
            n_buckets=1,
            bucket_bytes=self._bucket_bytes,
            cache_bytes=reader.cache_table.capacity,
            **reader.totals.for_statistics(),
        )

    def _open_reader(self) -> LocalReader:
        if self._reader is None:
            raise ServiceError("This generator has been closed.")
        return self._reader

    @property
    def closed(self) -> bool:
        return self._reader is None or os.getpid() != self._pid

    def close(self) -> None:
        reader, self._reader, self.place, self._batches = self._reader, None, None, iter(())
        if reader and os.getpid() == self._pid:  # a forked child must not let go of what its parent holds
            reader.close()
