"""The second half of reading a span: its rows become batches in a bucket."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.comm.left_out import with_note
from dataprovider.comm.messages import Decode, Done, Span, Traffic
from dataprovider.errors import DataProviderError, blame
from dataprovider.files.remote import collector
from dataprovider.memory.buckets import Packer
from dataprovider.memory.requests import ReadRequest
from dataprovider.plan.tape import lane_bounds
from dataprovider.reading import raw
from dataprovider.reading.bad_rows import BadRowSearch, Description
from dataprovider.reading.columns import Allocate, BatchColumns, in_private_memory, read_columns
from dataprovider.reading.gather import Gatherer
from dataprovider.reading.process import Process, batch_key
from dataprovider.seeding import seed_globals

Announce = Callable[[int, Rows], None]
"""Is told each batch's place in its span, and its rows, before any of them is read."""


@dataclass(frozen=True)
class Tools:
    """What a process reads with, whichever span it is."""

    catalog: Catalog
    gatherer: Gatherer
    process: Process | None

    @property
    def works_by_batch(self) -> bool:
        """Whether each batch needs a step of its own between its rows and its bucket."""
        return bool(self.process or self.catalog.seeded or self.catalog.longest_first)

    def task(self) -> AbstractContextManager[None]:
        """Return the context for one task. With remote files, it pauses the garbage collector."""
        if self.gatherer.network:
            return collector.paused()
        return nullcontext()

    def end_task(self) -> Traffic | None:
        """Return what the task has fetched from remote files."""
        if self.gatherer.network:
            return self.gatherer.network.end_task()
        return None


def decode_blocks(tools: Tools, task: Decode) -> Done:
    """Decode blocks into the cache.

    A block that fails is only marked. The read that needs it tries again, and so reports the error
    at its true place in the stream.
    """
    started = time.perf_counter()
    blocks = np.array(task.blocks, np.int64)
    addresses = np.array(task.addresses, np.int64)
    decoder = tools.gatherer.decoder
    done = Done()
    with tools.task():
        done.rows_decoded, done.failed_blocks = decoder.decode_blocks(
            blocks, addresses, task.untouched
        )
    done.traffic = tools.end_task()
    done.seconds = time.perf_counter() - started
    done.decoding_seconds = done.seconds
    return done


def read_span(
    tools: Tools,
    contents: Contents,
    span: Span,
    request: ReadRequest,
    packer: Packer,
    *,
    share: tuple[int, int] = (0, 1),
    settled: tuple[Rows, Rows] | None = None,
    announce: Announce | None = None,
) -> tuple[Done, DataProviderError | None]:
    """Fill a bucket up to the first batch that fails, and return that batch's error too.

    Args:
        share: This reader's number, and how many readers fill one large batch together.
        settled: All blocks and their addresses, in place of the request's own.
        announce: With it, each batch is read by itself.
    """
    started = time.perf_counter()
    gatherer = tools.gatherer
    gatherer.rows_decoded = 0
    gatherer.decoding_seconds = 0.0
    reader = _SpanReader(tools, contents, span, request, packer, announce)
    blocks, addresses = settled or (request.blocks, request.addresses)
    error = None
    try:
        gatherer.cache.use(blocks, addresses, needed=request.blocks)
        if request.skips_cache:
            gatherer.cache.has_all = False
        with tools.task():
            if tools.works_by_batch or not reader.read_at_once(share):
                reader.read_batch_by_batch()
    except Exception as raised:
        error = blame("Filling a bucket", raised)

    done = reader.done
    done.size = packer.seal() if done.good else 0
    done.rows_past_the_cache = done.rows if request.skips_cache else 0
    done.rows_decoded = gatherer.rows_decoded
    done.decoding_seconds = gatherer.decoding_seconds
    done.traffic = tools.end_task()
    done.seconds = time.perf_counter() - started
    return done, error


class _SpanReader:
    """Reads the batches of one span into a bucket, and counts them in `done` as it goes."""

    def __init__(
        self,
        tools: Tools,
        contents: Contents,
        span: Span,
        request: ReadRequest,
        packer: Packer,
        announce: Announce | None,
    ) -> None:
        self._tools = tools
        self._contents = contents
        self._span = span
        self._packer = packer
        self._announce = announce
        self._max_bad_rows = tools.catalog.options.max_bad_rows
        self._sizes: list[int] = request.sizes[: span.count].tolist()
        self._rows = request.rows[: sum(self._sizes)]
        self.done = Done()

    def read_at_once(self, share: tuple[int, int]) -> bool:
        """Gather all batches straight into the bucket. Return False if they must go one by one.

        Readers that share a bucket all work out the same layout, and each fills its own rows. One
        that meets bad rows fills nothing, and asks that a single reader do the batch again.
        """
        if self._announce:
            if len(self._sizes) > 1:
                return False
            self._announce(0, self._rows)
        reader_number, n_readers = share
        start, length = lane_bounds(len(self._rows), n_readers, reader_number)
        try:
            columns = self._read(
                self._rows, self._sizes, self._packer.allocate, slice(start, start + length)
            )
        except DataProviderError as raised:
            error = raised
        else:
            self._packer.add(columns, self._sizes)
            self.done.good = len(self._sizes)
            self.done.rows = length
            return True

        self._packer.clear()
        if len(self._sizes) > 1:
            return False  # Going batch by batch finds the first that fails.
        BadRowSearch(self._max_bad_rows).refuse_hopeless(error)
        self.done.needs_one_reader = n_readers > 1
        return self.done.needs_one_reader

    def read_batch_by_batch(self) -> None:
        """Take each batch through private memory, and through any function of the user's."""
        together = self._read_together()
        for index, (start, stop) in enumerate(pairwise(accumulate(self._sizes, initial=0))):
            rows = self._rows[start:stop]
            if self._announce:
                self._announce(index, rows)
            batch = None
            if together is not None:
                batch = _batch_of(together, index, slice(start, stop))
            self._add_batch(self._span.first + index, rows, batch)

    def _add_batch(self, number: int, rows: Rows, batch: dict[str, Any] | None) -> None:
        """Put one batch into the bucket. It is read here, unless it is given."""
        tools = self._tools
        span = self._span
        is_seeded = tools.catalog.seeded
        key = batch_key(span.stream, span.epoch, number)
        search = BadRowSearch(self._max_bad_rows)

        started = time.perf_counter()
        if batch is None:
            batch, rows = self._read_good_rows(key, rows, search)
        elif tools.process:
            seed_globals(key)
        batch, rows_in_batch = self._in_final_order(batch, rows)
        if not is_seeded:  # A seeded source is the user's code, so reading counts as that too.
            started = time.perf_counter()

        def once_more() -> tuple[dict[str, Any], Description]:
            fresh_batch, _ = self._in_final_order(self._read_batch(key, rows), rows)
            return fresh_batch, Description.of(self._contents, rows_in_batch)

        if span.stream.raw:
            description = Description.of(self._contents, rows_in_batch) if search.limit else None
            batch = raw.pack(batch, search, description, seeded=is_seeded)
        else:
            if tools.process:
                batch = search.process(tools.process, batch, (key, span.epoch, number), once_more)
            batch = with_note(batch, search.left_out)
        self.done.user_seconds += time.perf_counter() - started

        self._packer.add({name: [array] for name, array in batch.items()}, None)
        self.done.good += 1
        self.done.rows += len(rows)

    def _read_good_rows(
        self, key: int, rows: Rows, search: BadRowSearch
    ) -> tuple[dict[str, Any], Rows]:
        """Return a batch of those rows that can be read, and which they are."""
        try:
            return self._read_batch(key, rows), rows
        except DataProviderError as raised:
            error = raised
        rows = search.readable_rows(error, self._contents, rows, partial(self._read_batch, key))
        return self._read_batch(key, rows), rows

    def _read_batch(self, key: int, rows: Rows) -> dict[str, Any]:
        """Seed the global generators for a batch, and read some rows into private memory."""
        if self._tools.process or self._tools.catalog.seeded:
            seed_globals(key)
        columns = self._read(rows, [len(rows)], in_private_memory)
        return {name: entry for name, (entry,) in columns.items()}

    def _in_final_order(self, batch: dict[str, Any], rows: Rows) -> tuple[dict[str, Any], Rows]:
        if self._tools.catalog.longest_first:
            return _longest_first(self._contents, batch, rows)
        return batch, rows

    def _read_together(self) -> BatchColumns | None:
        """Gather the rows of all batches in one go, which is quicker, where that is allowed."""
        if len(self._sizes) <= 1 or not self._tools.works_by_batch:
            return None
        if self._announce or self._tools.catalog.seeded:
            return None
        try:
            return self._read(self._rows, self._sizes, in_private_memory)
        except DataProviderError:
            return None  # Going batch by batch finds the first that fails.

    def _read(
        self, rows: Rows, sizes: list[int], allocate: Allocate, share: slice = slice(None)
    ) -> BatchColumns:
        tools = self._tools
        return read_columns(
            tools.catalog, self._contents, tools.gatherer, rows, sizes, allocate, share
        )


def _batch_of(columns: BatchColumns, index: int, rows: slice) -> dict[str, Any]:
    """Return one of several batches, given its place and its rows among them."""
    batch = {}
    for name, entries in columns.items():
        if len(entries) > 1:
            batch[name] = entries[index]
        else:
            batch[name] = entries[0][rows]
    return batch


def _longest_first(
    contents: Contents, batch: dict[str, Any], row_numbers: Rows
) -> tuple[dict[str, Any], Rows]:
    """Sort a batch and the numbers of its rows by the lengths of its first ragged field."""
    ragged_fields = [field for field in contents.fields if field.ragged]
    if not ragged_fields:
        return batch, row_numbers
    field = ragged_fields[0]
    if field.has_lengths:
        lengths = batch[f"{field.name}_length"].reshape(len(batch[field.name]), -1)[:, 0]
    else:
        lengths = np.array([len(row) for row in batch[field.name]])
    order = np.argsort(-lengths, kind="stable")
    in_order = {}
    for name, rows in batch.items():
        if isinstance(rows, list):
            in_order[name] = [rows[place] for place in order]
        else:
            in_order[name] = rows[order]
    return in_order, row_numbers[order]
