"""The feed of a provider or a service that has a coordinator."""

import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from dataprovider.comm.messages import Advance, Ready, Refresh, Refreshed, Seat, Seek
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ServiceError
from dataprovider.generator.batch import Batch
from dataprovider.generator.connection import Connection
from dataprovider.generator.feed import Feed, Snapshot, rows_in, unpack
from dataprovider.memory import overlays
from dataprovider.plan.stream import Stream

_REPORT_SECONDS = 0.25  # within a bucket, between reports to the coordinator and checks that it lives


class CoordinatorFeed(Feed):
    """Takes the buckets that the coordinator announces, and tells it which are finished."""

    def __init__(self, folder: Path) -> None:
        self.connection = Connection(folder)
        self.info = self.connection.info
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._seek: Seek | None = None
        self._ready: Ready | None = None
        self._batches: Iterator[Batch] | None = None
        self._token = self._finished = self._epoch = self._batch = 0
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
            self.connection.send(replace(self._seek, stream=self.connection.stream_slot.shortened(stream)))
            self._finished, self._epoch, self._batch, self.limit = 0, epoch, batch, limit
            self.place = stream, epoch, batch

    def next(self, block: bool = True) -> Batch | None:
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
            self.rows += rows_in(batch, seek.stream)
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
            self._batches = unpack(memory, self._batch - ready.first, lent)
        return True

    def report(self, waiting: bool = False) -> None:
        with self._lock:
            if self._seek and not self.connection.closed:
                now = time.monotonic()
                self._report_at, seconds = now + _REPORT_SECONDS, now - (self._began or now)
                held, place = self.connection.loans.open(), (self._epoch, self._batch)
                self.connection.send(Advance(self._finished, held, *place, self.rows, seconds, self._waited, waiting))

    def refresh(
        self, epoch: int, versions: tuple[int, ...] | None, binding: bool = True, seat: Seat | None = None
    ) -> Snapshot | None:
        with self._lock:
            self._check_open()
            self.place = None  # buckets that are announced meanwhile are passed over
            self._token += 1
            self.connection.send(Refresh(self._token, epoch, versions, binding, seat))
            while not (
                isinstance(answer := self.connection.receive(block=True), Refreshed) and answer.token == self._token
            ):
                pass
            if answer.failure:
                raise answer.failure.error()
            if answer.snapshot is None:
                return None
            return Snapshot(answer.snapshot, overlays.read_rules(self.connection.overlays_fd, answer.slot))

    def statistics(self) -> Statistics:
        if self._lock.acquire(blocking=False):  # or another thread is waiting for a batch
            try:
                self.connection.check()
                self.report()
            finally:
                self._lock.release()
        if (found := self.connection.statistics()) is None:
            raise ServiceError("The coordinator has ended, or this generator was closed.")
        return found

    @property
    def closed(self) -> bool:
        return self.connection.closed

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
