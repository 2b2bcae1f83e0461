"""The reader decodes blocks into the cache, and fills buckets."""

import time
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.comm.messages import Decode, Done, Failure, Read, Task, Working
from dataprovider.errors import DataProviderError, blame
from dataprovider.memory.buckets import Buckets, Packer
from dataprovider.memory.requests import Requests
from dataprovider.plan.ranges import edges_of
from dataprovider.plan.tape import lane_bounds
from dataprovider.workers import finish
from dataprovider.workers.context import Context
from dataprovider.workers.gather import Gatherer
from dataprovider.workers.loop import Reply


class Reader:
    def __init__(self, context: Context, number: int, send: Reply) -> None:
        self._context, self._send = context, send
        self._buckets = Buckets(context.segments.buckets)
        self._requests = Requests(context.segments.requests)
        self._gatherer = Gatherer(context)
        functions = context.functions
        self._process = finish.Process(functions.process_function) if functions.process_function else None
        self._user_seconds = 0.0
        if functions.worker_init_function:
            try:
                functions.worker_init_function(number)
            except (Exception, SystemExit) as error:
                raise blame("worker_init_function", error) from None

    def __call__(self, task: Task) -> None:
        assert isinstance(task, Decode | Read)
        started, self._user_seconds = time.perf_counter(), 0.0
        done = self._decode(task) if isinstance(task, Decode) else self._read(task)
        done.seconds, done.user_seconds = time.perf_counter() - started, self._user_seconds
        self._send(done)

    def _decode(self, task: Decode) -> Done:
        """A block that fails is only marked. The read that needs it tries again, and reports the error in its place."""
        done = Done(0)
        for block, address in zip(task.blocks, task.addresses, strict=True):
            try:
                done.rows += self._gatherer.decode(block, address, address >= task.untouched)
            except (DataProviderError, MemoryError, OSError):
                done.failed_blocks.append(block)
        return done

    def _read(self, task: Read) -> Done:
        packer, good, rows, failure = Packer(self._buckets, task.bucket), 0, 0, None
        try:
            catalog = self._context.catalog_at(task.span.stream.snapshot)
            request = self._requests.read(task.bucket)
            self._gatherer.begin(catalog, request)
            sizes = request.sizes[: task.span.count]
            wanted = request.rows[: sizes.sum()]
            if self._is_plain(catalog) and (len(sizes) == 1 or not task.careful):
                self._announce(task, catalog, 0, wanted)
                try:
                    return self._read_at_once(task, catalog, wanted, sizes)
                except DataProviderError:
                    if len(sizes) == 1:
                        raise
            for batch, size in zip(self._batches(task, catalog, wanted, sizes), sizes.tolist(), strict=True):
                packer.add(batch)
                good, rows = good + 1, rows + size
        except Exception as error:
            failure = Failure.of(blame("Filling a bucket", error)).clipped()
        return Done(0, rows=rows, good=good, size=packer.seal() if good else 0, failure=failure)

    def _is_plain(self, catalog: Catalog) -> bool:
        return self._process is None and catalog.uniform

    def _read_at_once(self, task: Read, catalog: Catalog, rows: Rows, sizes: Rows) -> Done:
        """Gather straight into the bucket. Readers that share it all work out the same layout."""
        packer = Packer(self._buckets, task.bucket)
        arrays = packer.allocate(finish.fixed_shapes(catalog, len(rows)), sizes.tolist())
        if task.shares > 1:
            start, length = lane_bounds(len(rows), task.shares, task.share)
            rows, arrays = rows[start:][:length], {name: array[start:][:length] for name, array in arrays.items()}
        if len(rows):
            self._gatherer.gather(rows, arrays)
            finish.fill_extras(catalog, rows, arrays)
        return Done(0, rows=len(rows), good=len(sizes), size=packer.seal())

    def _batches(self, task: Read, catalog: Catalog, rows: Rows, sizes: Rows) -> Iterator[dict[str, Array]]:
        span, gathered = task.span, None
        if len(sizes) > 1 and not (self._is_plain(catalog) or task.careful or catalog.seeded):
            try:
                gathered = self._gather(catalog, rows)
            except DataProviderError:
                gathered = None  # going batch by batch finds the first that fails
        for index, (start, stop) in enumerate(pairwise(edges_of(sizes).tolist())):
            self._announce(task, catalog, index, rows[start:stop])
            key = finish.batch_key(span.stream, span.epoch, span.first + index)
            if self._process or catalog.seeded:
                finish.seed_globals(key)
            started = time.perf_counter()
            if gathered is None:
                batch = finish.assemble(catalog, *self._gather(catalog, rows[start:stop]), slice(None))
            else:
                batch = finish.assemble(catalog, *gathered, slice(start, stop))
            if not catalog.seeded:
                started = time.perf_counter()
            if self._process:
                batch = self._process(batch, key, f"batch {span.first + index} of epoch {span.epoch}")
            self._user_seconds += time.perf_counter() - started
            yield batch

    def _gather(self, catalog: Catalog, rows: Rows) -> tuple[dict[str, Array], dict[str, list[object]]]:
        arrays = {name: np.empty(shape, dtype) for name, dtype, shape in finish.fixed_shapes(catalog, len(rows))}
        lists = self._gatherer.gather(rows, arrays)
        finish.fill_extras(catalog, rows, arrays)
        return arrays, lists

    def _announce(self, task: Read, catalog: Catalog, batch: int, rows: Rows) -> None:
        if task.careful:
            self._send(Working(batch, catalog.name_rows(rows).encode()[:2000].decode(errors="ignore")))
