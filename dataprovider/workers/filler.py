"""The filler works out which rows and blocks a bucket needs. It also takes snapshots."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from dataprovider.catalog.contents import Contents
from dataprovider.catalog.scan import scan_snapshot, take_snapshot
from dataprovider.comm.messages import (
    CountBatches,
    Counted,
    Done,
    Failure,
    Plan,
    Refreshed,
    Snap,
    Task,
)
from dataprovider.errors import blame
from dataprovider.memory import buckets, overlays, streams
from dataprovider.memory.requests import Requests
from dataprovider.reading.plan import count_batches, plan_span, use_sampler
from dataprovider.reading.read_ahead import ReadAhead
from dataprovider.workers.context import Context
from dataprovider.workers.loop import Reply


class Filler:
    """Carries out `Plan`, `Snap` and `CountBatches`. An error goes back as that task's answer."""

    def __init__(self, context: Context, send: Reply) -> None:
        catalog = context.catalog
        self._context = context
        self._send = send
        self._requests = Requests(context.segments.requests)
        self._reserved: dict[int, int] = {}  # the bytes that each bucket has been given
        self._row_bytes = sum(info.nbytes for info in catalog.at_start.fields)
        self._read_ahead = ReadAhead(catalog, context.sources if catalog.prefetches else ())
        self._background = ThreadPoolExecutor(1, "dataprovider-sampler")

    def __call__(self, task: Task) -> None:
        assert isinstance(task, Plan | Snap | CountBatches)
        try:
            if isinstance(task, Plan):
                self._send(self._plan(task))
            elif isinstance(task, Snap):
                self._send(self._take_snapshot(task))
            else:
                self._send(self._count_batches(task))
        except Exception as error:
            failure = Failure.of(blame("Planning a read", error)).clipped()
            if isinstance(task, Plan):
                self._send(Done(failure=failure))
            elif isinstance(task, Snap):
                self._send(Refreshed(task.token, failure=failure))
            else:
                self._send(Counted(task.token, failure=failure))

    def _contents_at(self, snapshot: tuple[int, ...], slot: int | None) -> Contents:
        contents = self._context.contents_at(snapshot, slot)
        if contents.rules.sampling:
            use_sampler(contents, lambda: self._context.sampler, self._background)
        return contents

    def _count_batches(self, task: CountBatches) -> Counted:
        started = time.perf_counter()
        contents = self._contents_at(task.stream.snapshot, task.slot)
        n_batches, is_lasting = count_batches(contents, task.stream, task.epoch)
        return Counted(task.token, n_batches, is_lasting, time.perf_counter() - started)

    def _plan(self, task: Plan) -> Done:
        started = time.perf_counter()
        context = self._context
        contents = self._contents_at(task.span.stream.snapshot, task.slot)
        span = replace(
            task.span, stream=streams.restored(task.span.stream, context.segments.streams)
        )
        request, ahead = plan_span(
            context.catalog, contents, span, fresh=task.fresh, look_ahead=task.look_ahead
        )
        self._read_ahead.fetch(*ahead)
        self._requests.write(task.bucket, request)
        # Getting fresh memory is slow. Done here, it takes none of a reader's time.
        size = len(request.rows) * self._row_bytes
        if size > self._reserved.get(task.bucket, 0):
            buckets.reserve(context.segments.buckets, task.bucket, size)
            self._reserved[task.bucket] = size
        return Done(
            time.perf_counter() - started, rows=len(request.rows), n_blocks=len(request.blocks)
        )

    def _take_snapshot(self, task: Snap) -> Refreshed:
        context = self._context
        snapshot = take_snapshot(context.sources, task.snapshot, task.keep, task.seat)
        if snapshot is not None and snapshot not in task.keep:
            contents = context.catalog.contents(
                scan_snapshot(context.sources, context.catalog, snapshot, context.sampler)
            )
            overlays.write(context.segments.overlays, task.slot, contents.rules, contents.overlay)
            context.remember(task.slot, contents)
            gc.collect()  # An order refers to itself, and would keep an old snapshot's index.
        return Refreshed(task.token, snapshot)
