"""All that fillers, readers and the coordinator do for a span, done in turn by one process."""

import copy
import os
import time
from contextlib import ExitStack, suppress

import numpy as np

from dataprovider.array_types import Bytes
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.scan import Scan, scan_snapshot, take_snapshot
from dataprovider.comm.messages import Decode, Done, Seat, Span
from dataprovider.config.recipe import Recipe
from dataprovider.coordinator import sizing
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.errors import DataError, DataProviderError
from dataprovider.files import scratch
from dataprovider.files.resources import Resources
from dataprovider.memory import buckets, segment
from dataprovider.memory.cache import BlockCache
from dataprovider.memory.requests import ReadRequest
from dataprovider.reading.gather import Gatherer
from dataprovider.reading.plan import plan_span
from dataprovider.reading.process import Process, initialise, keeping_globals
from dataprovider.reading.read import Tools, decode_blocks, read_span
from dataprovider.reading.read_ahead import ReadAhead
from dataprovider.scheduler.cache_table import CacheTable
from dataprovider.scheduler.totals import Totals
from dataprovider.sources.source import LiveSource
from dataprovider.workers.context import samples_gone


class LocalReader:
    """It has one bucket and a cache of its own. Between calls it has no file open, so the job may write to them."""

    def __init__(self, recipe: Recipe) -> None:
        processed = recipe.options.process_function is not None
        self.config = CoordinatorConfig(options=recipe.options.without_code(), processed=processed)
        self.totals = Totals()
        self._snapshots: dict[bool, Contents] = {}  # by whether an epoch is bound to it
        with ExitStack() as stack, keeping_globals():
            if (scratch_fd := scratch.create()) is not None:
                stack.callback(os.close, scratch_fd)
            self._resources = Resources(scratch_fd, disk_cache=recipe.options.open_disk_cache())
            self._sources = list(map(copy.copy, recipe.sources))
            stack.callback(self._let_go)
            self.catalog = catalog = self._scan(recipe)
            self.totals.add_traffic(catalog.scan_traffic)
            self.config.check(catalog)
            self.sizing = sizing.size(self.config, catalog)

            stack.callback(os.close, cache_fd := segment.create("cache", self.sizing.cache.usual))
            stack.callback(os.close, buckets_fd := buckets.create_segment("buckets"))
            self._buckets = buckets.Buckets(buckets_fd)
            self.cache_table = CacheTable(catalog.placement.blocks.sizes, self.sizing.cache.usual)
            self._untouched = 0
            cache = BlockCache(cache_fd, self.sizing.cache.usual)
            gatherer = Gatherer(catalog, self._sources, self._resources, cache, check_first=True)
            process = recipe.options.process_function
            self._tools = Tools(catalog, gatherer, Process(process) if process else None)
            self._read_ahead = ReadAhead(catalog, list(map(copy.copy, recipe.sources)))
            stack.callback(self._read_ahead.close)
            self.close = stack.pop_all().close

    def _scan(self, recipe: Recipe) -> Catalog:
        """`worker_init_function` is called once, and only during the scan if that needs it."""
        pending = [recipe.options.worker_init_function]

        def initialise_once(number: int) -> None:
            if pending:
                initialise(pending.pop(), number)

        catalog = Scan(self._sources, self._resources).catalog(
            recipe.options,
            recipe.options.filter_function,
            memory=sizing.memory_share(self.config),
            worker_init=lambda: initialise_once if pending[0] else None,
        )
        self._initialise = initialise_once
        if catalog.seeded or not recipe.options.uses_ray:
            initialise_once(0)
        return catalog

    def _let_go(self) -> None:
        self._resources.close_files()
        self._resources.maps.clear()
        self._resources.network.close()
        for source in self._sources:
            if isinstance(source, LiveSource):
                with suppress(DataError):  # the store may be gone
                    source.release()

    def refresh(self, versions: tuple[int, ...] | None, binding: bool, seat: Seat | None) -> Contents | None:
        known = {each.overlay.snapshot: each for each in self._snapshots.values()}
        if (snapshot := take_snapshot(self._sources, versions, list(known), seat)) is None:
            return None
        contents = known.get(snapshot) or self.catalog.contents(scan_snapshot(self._sources, self.catalog, snapshot))
        self._snapshots[binding] = contents
        return contents

    def read(self, span: Span, *, fresh: bool, look_ahead: bool) -> tuple[Bytes, Done, DataProviderError | None]:
        """The bucket, which is good until the next call; what it holds; and the error of the batch after those."""
        contents, started = self.contents_at(span.stream.snapshot), time.perf_counter()
        request, ahead = plan_span(self.catalog, contents, span, fresh=fresh, look_ahead=look_ahead)
        self._read_ahead.fetch(*ahead)
        self.totals.planning_seconds += time.perf_counter() - started
        with ExitStack() as stack:
            stack.callback(self._resources.close_files)
            if self._tools.works_by_batch:
                stack.enter_context(keeping_globals())
            if not span.stream.raw:
                self._initialise(0)
            self._fill_cache(request, stack)
            done, error = read_span(self._tools, contents, span, request, buckets.Packer(self._buckets, 0))
        self.totals.add(done)
        self.totals.buckets_filled += 1
        return self._buckets.map(0, done.size).array(), done, error

    def contents_at(self, snapshot: tuple[int, ...]) -> Contents:
        for contents in self._snapshots.values() if self.catalog.live else [self.catalog.at_start]:
            if contents.overlay.snapshot == snapshot:
                return contents
        raise samples_gone()

    def _fill_cache(self, request: ReadRequest, stack: ExitStack) -> None:
        """Decode the request's blocks, and keep them pinned until `stack` ends."""
        table = self.cache_table
        if not len(request.blocks) or (result := table.pin(request.blocks, partly=True)) is None:
            return
        pinned, absent = result
        stack.callback(table.unpin, pinned)
        failed, addresses = absent, table.address[absent]
        try:
            done = decode_blocks(self._tools, Decode(absent.tolist(), addresses.tolist(), self._untouched))
            failed = np.array(done.failed_blocks, np.int64)
        finally:  # also after Ctrl-C
            table.decoded(absent, failed)
        self._untouched = int(addresses.max(initial=self._untouched - 1)) + 1
        self.totals.add(done)
        request.addresses[:] = table.usable_addresses(request.blocks, pinned)
