"""The second half of reading a span: its rows become batches in a bucket."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.comm.messages import Decode, Done, Span, Traffic
from dataprovider.errors import DataProviderError, blame
from dataprovider.files.remote import collector
from dataprovider.memory.buckets import Packer
from dataprovider.memory.requests import ReadRequest
from dataprovider.plan.tape import lane_bounds
from dataprovider.reading import raw
from dataprovider.reading.columns import Columns, in_private_memory, read_columns
from dataprovider.reading.gather import Gatherer
from dataprovider.reading.process import Process, batch_key, seed_globals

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
        return bool(self.process or self.catalog.seeded or self.catalog.longest_first)

    def task(self) -> AbstractContextManager[None]:
        return collector.paused() if self.gatherer.network else nullcontext()

    def end_task(self) -> Traffic | None:
        return self.gatherer.network.end_task() if self.gatherer.network else None


def decode_blocks(tools: Tools, task: Decode) -> Done:
    """A block that fails is only marked. The read that needs it tries again, and reports the error in its place."""
    started, done = time.perf_counter(), Done()
    blocks, addresses = np.array(task.blocks, np.int64), np.array(task.addresses, np.int64)
    with tools.task():
        done.rows_decoded, done.failed_blocks = tools.gatherer.decoder.decode_blocks(blocks, addresses, task.untouched)
    done.traffic = tools.end_task()
    done.seconds = done.decoding_seconds = time.perf_counter() - started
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
    """Fill a bucket up to the first batch that fails, and return that one's error too.

    Args:
        share: This reader's number among so many that fill one large batch together.
        settled: All blocks and their addresses, in place of the request's own.
        announce: With it, each batch is read by itself.
    """
    started, done, error = time.perf_counter(), Done(), None
    gatherer = tools.gatherer
    gatherer.rows_decoded, gatherer.decoding_seconds = 0, 0.0
    sizes = request.sizes[: span.count].tolist()
    rows = request.rows[: sum(sizes)]
    try:
        gatherer.cache.use(*settled or (request.blocks, request.addresses), needed=request.blocks)
        with tools.task():
            if tools.works_by_batch or not _read_at_once(tools, contents, rows, sizes, packer, share, announce, done):
                for size, batch in zip(
                    sizes, _batches(tools, contents, span, rows, sizes, announce, done), strict=True
                ):
                    packer.add({name: [array] for name, array in batch.items()}, None)
                    done.good, done.rows = done.good + 1, done.rows + size
    except Exception as raised:
        error = blame("Filling a bucket", raised)
    done.size = packer.seal() if done.good else 0
    done.rows_decoded, done.decoding_seconds = gatherer.rows_decoded, gatherer.decoding_seconds
    done.traffic = tools.end_task()
    done.seconds = time.perf_counter() - started
    return done, error


def _read_at_once(
    tools: Tools,
    contents: Contents,
    rows: Rows,
    sizes: list[int],
    packer: Packer,
    share: tuple[int, int],
    announce: Announce | None,
    done: Done,
) -> bool:
    """Gather straight into the bucket, where all who share it work out the same layout. False: go batch by batch."""
    if announce:
        if len(sizes) > 1:
            return False
        announce(0, rows)
    start, length = lane_bounds(len(rows), share[1], share[0])
    try:
        own = slice(start, start + length)
        columns = read_columns(tools.catalog, contents, tools.gatherer, rows, sizes, packer.allocate, own)
    except DataProviderError:
        if len(sizes) == 1:
            raise
        packer.clear()
        return False
    packer.add(columns, sizes)
    done.good, done.rows = len(sizes), length
    return True


def _batches(
    tools: Tools, contents: Contents, span: Span, rows: Rows, sizes: list[int], announce: Announce | None, done: Done
) -> Iterator[dict[str, Any]]:
    catalog = tools.catalog

    def read(own_rows: Rows, own_sizes: list[int]) -> Columns:
        return read_columns(catalog, contents, tools.gatherer, own_rows, own_sizes, in_private_memory)

    together = None
    if len(sizes) > 1 and tools.works_by_batch and not (announce or catalog.seeded):
        with suppress(DataProviderError):  # going batch by batch finds the first that fails
            together = read(rows, sizes)
    for index, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
        if announce:
            announce(index, rows[start:stop])
        key = batch_key(span.stream, span.epoch, span.first + index)
        if tools.process or catalog.seeded:
            seed_globals(key)
        started = time.perf_counter()
        if together is None:
            batch = {name: only for name, (only,) in read(rows[start:stop], [stop - start]).items()}
        else:
            batch = {name: each[index] if len(each) > 1 else each[0][start:stop] for name, each in together.items()}
        if catalog.longest_first:
            batch = _longest_first(contents, batch)
        if not catalog.seeded:  # or else the reading was the user's code too
            started = time.perf_counter()
        if span.stream.raw:
            batch = raw.pack(batch, seeded=catalog.seeded)
        elif tools.process:
            batch = tools.process(batch, key, span.epoch, span.first + index)
        done.user_seconds += time.perf_counter() - started
        yield batch


def _longest_first(contents: Contents, batch: dict[str, Any]) -> dict[str, Any]:
    if (field := next((each for each in contents.fields if each.ragged), None)) is None:
        return batch
    if field.has_lengths:
        lengths = batch[f"{field.name}_length"].reshape(len(batch[field.name]), -1)[:, 0]
    else:
        lengths = np.array([len(row) for row in batch[field.name]])
    order = np.argsort(-lengths, kind="stable")
    return {name: [rows[at] for at in order] if isinstance(rows, list) else rows[order] for name, rows in batch.items()}
