"""Batches out of buckets, one after another, as arrays that belong to their receiver."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from dataprovider.array_types import Array, Bytes
from dataprovider.comm.messages import Advance, Ready, Refresh, Refreshed, Seek
from dataprovider.errors import ServiceError
from dataprovider.generator.batch import Batch, batch_maker
from dataprovider.generator.connection import Connection
from dataprovider.memory import buckets
from dataprovider.plan.stream import Stream
from dataprovider.sizes import KIB

# Arrays up to this size are copied. It costs a microsecond, and a list of kept labels then pins no bucket.
_COPIED_UP_TO = 16 * KIB
_REPORT_SECONDS = 0.25  # within a bucket, between reports to the coordinator and checks that it lives


class Feed:
    def __init__(self, folder: Path) -> None:
        self.connection = Connection(folder)
        self.info = self.connection.info
        self.place: tuple[Stream, int, int] | None = None
        """Where the next batch comes from. None if a seek must come first."""
        self.limit: int | None = None
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._seek: Seek | None = None
        self._ready: Ready | None = None
        self._batches: Iterator[Batch] | None = None
        self._token = self._finished = self.rows = self._epoch = self._batch = 0
        self._began = self._waited = self._report_at = 0.0

    def seek(self, stream: Stream, epoch: int, batch: int, length: int, later_length: int, limit: int | None) -> None:
        with self._lock:
            self._check_open()
            self.place = self._ready = self._batches = None
            while self.connection.receive(block=False):
                pass
            self._token += 1
            self._seek = Seek(
                self._token, stream, epoch, batch, length, later_length, limit, self.connection.loans.open()
            )
            self.connection.send(self._seek)
            self._finished, self._epoch, self._batch, self.limit = 0, epoch, batch, limit
            self.place = stream, epoch, batch

    def next(self, block: bool = True) -> Batch | None:
        """The batch at `place`. After an exception, even Ctrl-C, a seek must come first."""
        with self._lock:
            seek, self.place = self._seek, None
            assert seek
            now = time.monotonic()
            if self._ready is None:
                self._check_open()
                self.connection.check()
                self._began = self._began or now
                if not self._take_bucket(block):
                    self.place = seek.stream, self._epoch, self._batch
                    return None
            ready = self._ready
            assert ready
            if self._batches is None or self._batch >= ready.first + ready.count:
                assert ready.failure
                raise ready.failure.error()
            if now > self._report_at:
                self._check_open()
                self.connection.check()
                self.report()
            batch = next(self._batches)
            self.rows += len(first) if batch and (first := next(iter(batch))).ndim else seek.stream.batch_size
            self._batch += 1
            emptied = self._batch == ready.first + ready.count and not ready.failure
            if self._batch == (seek.length if self._epoch == seek.epoch else seek.later_length):
                self._epoch, self._batch = self._epoch + 1, 0
            if emptied:
                self._ready = self._batches = None
                self._finished += 1
                self.report()
            if self.limit is not None:
                self.limit -= 1
            self.place = seek.stream, self._epoch, self._batch
            return batch

    def _take_bucket(self, block: bool) -> bool:
        assert self._seek
        ready = self.connection.receive(block=False)
        while not (isinstance(ready, Ready) and ready.token == self._seek.token):
            if ready is not None:
                ready = self.connection.receive(block=False)
            elif block:
                started = time.monotonic()
                if self.info.shared:
                    self.report(waiting=True)
                ready = self.connection.receive(block=True)
                self._waited += time.monotonic() - started
            else:
                return False
        self._ready = ready
        if ready.count:
            # Half of the buckets at most are lent, so the rest keep the stream going whatever the consumer keeps.
            lent = ready.lent and len(self.connection.loans.open()) < self.info.n_buckets // 2
            connection = self.connection
            memory = (
                connection.loans.borrow(ready.bucket, ready.size)
                if lent
                else connection.buckets.map(ready.bucket, ready.size).array()
            )
            self._batches = _unpack(memory, self._batch - ready.first, lent)
        return True

    def report(self, waiting: bool = False) -> None:
        with self._lock:
            if self._seek and not self.connection.closed:
                now = time.monotonic()
                self._report_at, seconds = now + _REPORT_SECONDS, now - (self._began or now)
                held, place = self.connection.loans.open(), (self._epoch, self._batch)
                self.connection.send(Advance(self._finished, held, *place, self.rows, seconds, self._waited, waiting))

    def refresh(self, epoch: int, snapshot: tuple[int, ...] | None, binding: bool = True) -> Refreshed:
        with self._lock:
            self._check_open()
            self.place = None  # buckets that are announced meanwhile are passed over
            self._token += 1
            self.connection.send(Refresh(self._token, epoch, snapshot, binding))
            while not (
                isinstance(answer := self.connection.receive(block=True), Refreshed) and answer.token == self._token
            ):
                pass
            if answer.failure:
                raise answer.failure.error()
            return answer

    def _check_open(self) -> None:
        if self.connection.closed:
            raise ServiceError("This generator has been closed.")

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a fork has closed the connection already
        self.connection.interrupt()
        with self._lock:
            self.place = self._ready = self._batches = None
            self.connection.close()


def _unpack(memory: Bytes, skip: int, lent: bool) -> Iterator[Batch]:
    for section in buckets.sections(memory):
        sizes = section.sizes
        if skip >= (count := len(sizes) if sizes else 1):
            skip -= count
            continue
        # Built-in iterators do the work of each batch. After a training step, every line of Python is a cache miss.
        edges, columns = list(accumulate(sizes or (), initial=0))[skip:], []
        for stored in section.arrays:
            array = buckets.view(memory, stored)
            pieces: Iterable[Array] = map(array.__getitem__, map(slice, edges, edges[1:])) if sizes else [array]
            copied = not lent or array.nbytes <= _COPIED_UP_TO * count
            columns.append(map(np.ndarray.copy, pieces) if copied else pieces)
        make = batch_maker(tuple(each.name for each in section.arrays))
        yield from map(make, zip(*columns, strict=True) if columns else [()])
        skip = 0
