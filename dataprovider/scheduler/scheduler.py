"""The scheduler: events in, commands out, and no I/O. So a test can drive it through any order of events."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.comm.messages import Decode, Done, Failure, Message, Plan, Read, Refresh, Refreshed, Seek, Working
from dataprovider.scheduler.cache_policy import Supply
from dataprovider.scheduler.positions import Cursors
from dataprovider.scheduler.sizing import Sizing
from dataprovider.scheduler.snapshots import Snapshots
from dataprovider.scheduler.tasks import Crew, Job, Role, Worker
from dataprovider.scheduler.watcher import Bucket, State, Watcher


class BlocksWanted(Protocol):
    """What the scheduler needs of a read request."""

    @property
    def blocks(self) -> Rows: ...

    @property
    def ahead(self) -> Rows: ...


class Send(NamedTuple):
    peer: int
    message: Message


class Place(NamedTuple):
    """Write the addresses of its blocks into a bucket's read request."""

    bucket: int
    addresses: Rows


class Discard(NamedTuple):
    """Give a bucket's memory back."""

    bucket: int


class Kill(NamedTuple):
    peer: int


Command = Send | Place | Discard | Kill


@dataclass
class Totals:
    planning_seconds: float = 0
    reading_seconds: float = 0
    decoding_seconds: float = 0
    user_function_seconds: float = 0
    rows_read: int = 0
    buckets_filled: int = 0
    rows_decoded: int = 0
    restarts: int = 0


class Scheduler:
    """Call `pass_time`, then any events, then `commands`; and again by `deadline` at the latest."""

    def __init__(self, sizing: Sizing, supply: Supply | None, expect_company: bool) -> None:
        self.sizing, self.supply = sizing, supply
        self.watcher = Watcher(sizing.n_buckets, supply.remove if supply else lambda bucket: None)
        self.cursors = Cursors(self.watcher, sizing.n_buckets, expect_company)
        self.crew = Crew(sizing.worker_timeout)
        self.snapshots = Snapshots()
        self.totals = Totals()
        self.largest_bucket = 0
        self._queues: dict[Role, deque[Job]] = {"filler": deque(), "reader": deque()}
        self._commands: list[Command] = []
        self._row_seconds: float | None = None
        self._row_bytes = 0.0
        self._now = 0.0

    def pass_time(self, now: float) -> None:
        self._now = now
        self.cursors.pass_time(now)

    def deadline(self) -> float | None:
        times = self.cursors.deadline(), self.crew.deadline(), self.supply.deadline() if self.supply else None
        return min((time for time in times if time is not None), default=None)

    # Events from generators; the others go straight to `cursors` and `snapshots`.

    def seek(self, peer: int, seek: Seek) -> None:
        self.cursors.seek(peer, seek)
        if self.supply:
            self.supply.forget(peer)

    def leave(self, peer: int) -> None:
        self.cursors.leave(peer)
        self.snapshots.leave(peer)
        if self.supply:
            self.supply.forget(peer)

    # Events from workers

    def worker_spawned(self, peer: int, role: Role) -> None:
        self.crew.hire(peer, role, self._now)

    def worker_started(self, peer: int) -> None:
        self.crew.start(peer)

    def working(self, peer: int, working: Working) -> None:
        self.crew.note(peer, working, self._now)

    def done(self, peer: int, answer: Done | Refreshed, request_in: Callable[[int], BlocksWanted]) -> None:
        self._conclude(self.crew.take_back(peer, self._now), answer, request_in)

    def worker_reaped(self, peer: int, cause: str) -> None:
        """Only now can the process no longer write to its bucket or its cache slots."""
        worker = self.crew.remove(peer)
        self.totals.restarts += 1
        for job in reversed(worker.jobs):
            if job is worker.jobs[0]:
                give_up = job.strike(worker.hung)
                if isinstance(job.task, Read):
                    job.task = replace(job.task, careful=True)
                if give_up:
                    self._give_up(job, f"A {worker.role} {cause}")
                    continue
            job.working = None
            self._queues[worker.role].appendleft(job)
            if job.bucket:
                job.bucket.working -= 1
                self.watcher.review(job.bucket)

    def _give_up(self, job: Job, what: str) -> None:
        task, bucket = job.task, job.bucket
        if isinstance(task, Decode):
            assert self.supply
            self.supply.decoded(task, task.blocks)  # each read tries them itself, and so names its rows
            return
        on = f" on {job.working.what}" if job.working else ""
        failure = Failure(
            "WorkerError", f"{what}{on}. That work was tried {job.deaths} times, and is given up."
        ).clipped()
        if isinstance(task, Read) and bucket and job.struck_at:
            # The batches before the fatal one are still owed.
            bucket.failure, bucket.good = failure, job.struck_at
            bucket.working -= 1
            self._queues["reader"].appendleft(Job(replace(task, span=replace(task.span, count=job.struck_at)), bucket))
            self.watcher.review(bucket)
        elif isinstance(task, Refresh):
            self._conclude(job, Refreshed(task.token, None, failure=failure), None)
        else:
            self._conclude(job, Done(0, failure=failure), None)

    def _conclude(self, job: Job, answer: Done | Refreshed, request_in: Callable[[int], BlocksWanted] | None) -> None:
        task, bucket = job.task, job.bucket
        if isinstance(answer, Refreshed):
            assert isinstance(task, Refresh)
            self.snapshots.answered(job.asker if job.asker in self.cursors.all else None, task, answer)
            if job.asker in self.cursors.all:
                self._commands.append(Send(job.asker, answer))
        elif isinstance(task, Decode):
            assert self.supply
            self.supply.decoded(task, answer.failed_blocks)
            self.totals.decoding_seconds += answer.seconds
            self.totals.rows_decoded += answer.rows
        else:
            assert bucket
            bucket.working -= 1
            if answer.failure and (bucket.failure is None or answer.good < bucket.good):
                bucket.failure, bucket.good = answer.failure, answer.good
            if isinstance(task, Read):
                self._filled(bucket, answer)
            elif answer.failure:
                bucket.state = State.READY
            else:
                assert request_in
                self.totals.planning_seconds += answer.seconds
                self._planned(bucket, request_in(bucket.number) if self.supply else None)
            self.watcher.review(bucket)

    def _planned(self, bucket: Bucket, request: BlocksWanted | None) -> None:
        if self.supply and request:
            self.supply.add(bucket, request.blocks.copy(), request.ahead.copy())
        else:
            self._queue_reads(bucket)

    def _queue_reads(self, bucket: Bucket) -> None:
        span = bucket.span
        bucket.reads_left = shares = self.sizing.shares(span.stream.batch_size) if span.count == 1 else 1
        self._queues["reader"].extend(Job(Read(bucket.number, span, share, shares), bucket) for share in range(shares))

    def _filled(self, bucket: Bucket, done: Done) -> None:
        totals = self.totals
        totals.reading_seconds += done.seconds - done.user_seconds
        totals.user_function_seconds += done.user_seconds
        totals.rows_read += done.rows
        bucket.size = max(bucket.size, done.size)
        self.largest_bucket = max(self.largest_bucket, done.size)
        bucket.reads_left -= 1
        if done.rows:
            seconds = done.seconds / done.rows
            self._row_seconds = seconds if self._row_seconds is None else (self._row_seconds + seconds) / 2
            self._row_bytes = 0 if self.sizing.plain else done.size / done.rows
        if not bucket.reads_left:
            bucket.state = State.READY
            totals.buckets_filled += 1
            if self.supply:
                self.supply.remove(bucket)

    # Commands

    def commands(self) -> list[Command]:
        commands = self._commands
        commands += [Discard(number) for number in self.watcher.surplus]
        self.watcher.surplus.clear()
        commands += [Kill(worker.peer) for worker in self.crew.newly_hung(self._now)]
        for peer, message in self.snapshots.next():
            if isinstance(message, Refresh):
                self._queues["filler"].append(Job(message, asker=peer))
            elif peer in self.cursors.all:
                commands.append(Send(peer, message))
        for bucket, cursor in self.cursors.claim(self._batches_in_bucket, self._batch_seconds):
            fresh = not cursor.finished and not cursor.queue
            self._queues["filler"].append(Job(Plan(bucket.number, bucket.span, fresh, cursor.sociable), bucket))
        if self.supply:
            for bucket, addresses in self.supply.advance(self._now, self.cursors.n_places()):
                commands.append(Place(bucket.number, addresses))
                self._queue_reads(bucket)
        self._dispatch("reader")
        self._dispatch("filler")
        commands += [Send(peer, ready) for peer, ready in self.cursors.announce()]
        self._commands = []
        return commands

    def _batches_in_bucket(self, batch_size: int) -> int:
        return self.sizing.batches_in_bucket(batch_size, self._row_seconds, self._row_bytes, self.totals.rows_read)

    def _batch_seconds(self, batch_size: int) -> float:
        return batch_size * (self._row_seconds or 0) / self.sizing.n_readers

    def _dispatch(self, role: Role) -> None:
        while (worker := self.crew.free(role)) and (job := self._next_job(worker)):
            self.crew.give(worker, job, self._now)
            if job.bucket:
                job.bucket.working += 1
            self._commands.append(Send(worker.peer, job.task))

    def _next_job(self, worker: Worker) -> Job | None:
        queue = self._queues[worker.role]
        while queue:
            if (job := queue.popleft()).bucket is None or job.bucket.state is not State.FREE:
                return job
        if worker.role == "reader" and self.supply:
            task = self.supply.next_urgent() or (None if worker.jobs else self.supply.next_ahead())
            return Job(task) if task else None
        return None
