"""The scheduler: events in, commands out, and no I/O. So a test can drive it through any order of events."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.comm.messages import Decode, Done, Failure, Message, Plan, Read, Refreshed, Seek, Snap, Working
from dataprovider.scheduler.cache_policy import CachePolicy
from dataprovider.scheduler.positions import Positions
from dataprovider.scheduler.sizing import Sizing
from dataprovider.scheduler.snapshots import Snapshots
from dataprovider.scheduler.tasks import Assignment, Role, Tasks, Worker
from dataprovider.scheduler.totals import Totals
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


class Settle(NamedTuple):
    """Tell the readers where all blocks lie from now on."""

    blocks: Rows
    addresses: Rows


class Discard(NamedTuple):
    """Give a bucket's memory back."""

    bucket: int


class Kill(NamedTuple):
    peer: int


Command = Send | Place | Settle | Discard | Kill


class Scheduler:
    """Call `pass_time`, then any events, then `commands`; and again by `deadline` at the latest."""

    def __init__(self, sizing: Sizing, cache_policy: CachePolicy | None, expect_company: bool) -> None:
        self.sizing, self.cache_policy = sizing, cache_policy
        self.watcher = Watcher(sizing.n_buckets, cache_policy.remove if cache_policy else lambda bucket: None)
        self.positions = Positions(self.watcher, sizing.n_buckets, expect_company)
        self.tasks = Tasks(sizing.worker_timeout)
        self.snapshots = Snapshots()
        self.totals = Totals()
        self.largest_bucket = 0
        self._queues: dict[Role, deque[Assignment]] = {"filler": deque(), "reader": deque()}
        self._answers: list[Send] = []
        self._row_seconds: float | None = None
        self._row_bytes = 0.0
        self.now = 0.0

    def pass_time(self, now: float) -> None:
        self.now = now
        self.positions.pass_time(now)

    def deadline(self) -> float | None:
        times = (
            self.positions.deadline(),
            self.tasks.deadline(),
            self.cache_policy.deadline() if self.cache_policy else None,
        )
        return min((time for time in times if time is not None), default=None)

    @property
    def is_waiting_for_readers(self) -> bool:
        """Then what generators and fillers say can wait for a reader's answer, and one wake-up serves all three.

        Not while a generator has nothing read ahead: it is a newcomer, or asks for one batch at a time.
        """
        reading_ahead = all(len(position.queue) > 1 for position in self.positions.all.values())
        return reading_ahead and not self.tasks.has_idle("reader")

    # Events from generators; the others go straight to `positions` and `snapshots`.

    def seek(self, peer: int, seek: Seek) -> None:
        self.positions.seek(peer, seek)
        if self.cache_policy:
            self.cache_policy.forget(peer)

    def leave(self, peer: int) -> None:
        self.positions.leave(peer)
        self.snapshots.leave(peer, self.positions.all)
        if self.cache_policy:
            self.cache_policy.forget(peer)

    # Events from workers

    def worker_spawned(self, peer: int, role: Role) -> None:
        self.tasks.add(peer, role, self.now)

    def worker_started(self, peer: int) -> None:
        self.tasks.start(peer)

    def working(self, peer: int, working: Working) -> None:
        self.tasks.note(peer, working, self.now)

    def done(self, peer: int, answer: Done | Refreshed, request_in: Callable[[int], BlocksWanted]) -> None:
        self._conclude(self.tasks.take_back(peer, self.now), answer, request_in)

    def worker_reaped(self, peer: int, cause: str) -> None:
        """Only now can the process no longer write to its bucket or its cache slots."""
        worker = self.tasks.remove(peer)
        self.totals.restarts += 1
        for assignment in reversed(worker.assignments):
            if assignment is worker.assignments[0]:
                give_up = assignment.strike(worker.hung)
                if isinstance(assignment.task, Read):
                    assignment.task = replace(assignment.task, careful=True)
                if give_up:
                    self._give_up(assignment, f"A {worker.role} {cause}")
                    continue
            assignment.working = None
            self._queues[worker.role].appendleft(assignment)
            if assignment.bucket:
                assignment.bucket.working -= 1
                self.watcher.review(assignment.bucket)

    def _give_up(self, assignment: Assignment, what: str) -> None:
        task, bucket = assignment.task, assignment.bucket
        if isinstance(task, Decode):
            assert self.cache_policy
            self.cache_policy.decoded(task, task.blocks)  # each read tries them itself, and so names its rows
            return
        on = f" on {assignment.working.what}" if assignment.working else ""
        failure = Failure(
            "WorkerError", f"{what}{on}. That work was tried {assignment.deaths} times, and is given up."
        ).clipped()
        if isinstance(task, Read) and bucket and assignment.struck_at:
            # The batches before the fatal one are still owed.
            bucket.failure, bucket.good = failure, assignment.struck_at
            bucket.working -= 1
            self._queues["reader"].appendleft(
                Assignment(replace(task, span=replace(task.span, count=assignment.struck_at)), bucket)
            )
            self.watcher.review(bucket)
        elif isinstance(task, Snap):
            self._conclude(assignment, Refreshed(task.token, failure=failure), None)
        else:
            self._conclude(assignment, Done(failure=failure), None)

    def _conclude(
        self, assignment: Assignment, answer: Done | Refreshed, request_in: Callable[[int], BlocksWanted] | None
    ) -> None:
        task, bucket = assignment.task, assignment.bucket
        if isinstance(answer, Refreshed):
            assert isinstance(task, Snap)
            self._answers.append(Send(*self.snapshots.answered(task, answer, self.positions.all)))
        elif isinstance(task, Decode):
            assert self.cache_policy
            self.cache_policy.decoded(task, answer.failed_blocks)
            self.totals.add(answer)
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
                self._planned(bucket, answer, request_in)
            self.watcher.review(bucket)

    def _planned(self, bucket: Bucket, done: Done, request_in: Callable[[int], BlocksWanted]) -> None:
        if self.cache_policy is None:
            self._queue_reads(bucket)
        elif self.cache_policy.settled:
            self.cache_policy.table.hits += done.n_blocks
            self._queue_reads(bucket, settled=True)
        else:
            request = request_in(bucket.number)
            self.cache_policy.add(bucket, request.blocks.copy(), request.ahead.copy())

    def _queue_reads(self, bucket: Bucket, settled: bool = False) -> None:
        span = bucket.span
        bucket.reads_left = shares = self.sizing.shares(span.stream.batch_size) if span.count == 1 else 1
        for share in range(shares):
            task = Read(bucket.number, span, share, shares, slot=self._slot_of(bucket), settled=settled)
            self._queues["reader"].append(Assignment(task, bucket))

    def _slot_of(self, bucket: Bucket) -> int | None:
        return self.snapshots.slots.get(bucket.span.stream.snapshot)

    def _filled(self, bucket: Bucket, done: Done) -> None:
        self.totals.add(done)
        bucket.size = max(bucket.size, done.size)
        self.largest_bucket = max(self.largest_bucket, done.size)
        bucket.reads_left -= 1
        if done.rows:
            seconds = done.seconds / done.rows
            self._row_seconds = seconds if self._row_seconds is None else (self._row_seconds + seconds) / 2
            self._row_bytes = 0 if self.sizing.plain else done.size / done.rows
        if not bucket.reads_left:
            bucket.state = State.READY
            self.totals.buckets_filled += 1
            if self.cache_policy:
                self.cache_policy.remove(bucket)

    # Commands

    def commands(self) -> list[Command]:
        self.positions.leave_failed_buckets()
        commands: list[Command] = [Discard(number) for number in self.watcher.surplus]
        self.watcher.surplus.clear()
        commands += [Kill(worker.peer) for worker in self.tasks.newly_hung(self.now)]
        for peer, message in self.snapshots.next(self._snapshots_being_read):
            if isinstance(message, Snap):
                self._queues["filler"].append(Assignment(message))
            else:
                self._answers.append(Send(peer, message))
        commands += [answer for answer in self._answers if answer.peer in self.positions.all]  # some have left since
        self._answers = []
        for bucket, position in self.positions.claim(self._batches_in_bucket, self._batch_seconds):
            fresh = not position.n_finished and not position.queue
            task = Plan(bucket.number, bucket.span, fresh, position.reads_in_order, self._slot_of(bucket))
            self._queues["filler"].append(Assignment(task, bucket))
        if self.cache_policy and (everything := self.cache_policy.settle()):
            commands.append(Settle(*everything))
        if self.cache_policy and self.cache_policy.has_waiting_reads:
            for bucket, addresses in self.cache_policy.advance(self.now, self.positions.n_places()):
                commands.append(Place(bucket.number, addresses))
                self._queue_reads(bucket)
        commands += self._dispatch("reader")
        commands += self._dispatch("filler")
        commands += [Send(peer, ready) for peer, ready in self.positions.announce()]
        return commands

    def _snapshots_being_read(self) -> list[tuple[int, ...]]:
        return [bucket.span.stream.snapshot for bucket in self.watcher.in_use.values()]

    def _batches_in_bucket(self, batch_size: int) -> int:
        return self.sizing.batches_in_bucket(batch_size, self._row_seconds, self._row_bytes, self.totals.rows_read)

    def _batch_seconds(self, batch_size: int) -> float:
        return batch_size * (self._row_seconds or 0) / self.sizing.n_readers

    def _dispatch(self, role: Role) -> Iterator[Send]:
        while (worker := self.tasks.free(role)) and (assignment := self._next_assignment(worker)):
            self.tasks.give(worker, assignment, self.now)
            if assignment.bucket:
                assignment.bucket.working += 1
            yield Send(worker.peer, assignment.task)

    def _next_assignment(self, worker: Worker) -> Assignment | None:
        queue = self._queues[worker.role]
        while queue:
            if (assignment := queue.popleft()).bucket is None or assignment.bucket.state is not State.FREE:
                return assignment
        if worker.role == "reader" and self.cache_policy and not self.cache_policy.settled:
            task = self.cache_policy.next_urgent() or (None if worker.assignments else self.cache_policy.next_ahead())
            return Assignment(task) if task else None
        return None
