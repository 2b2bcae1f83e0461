"""Each generator's place in its stream, and how generators at the same place stay together.

A position claims the buckets ahead of it, `n_buckets` at most. It does not ask for a new one while a companion in the
same stream cannot claim it too. A companion that keeps others waiting uses up its patience and is left behind; from
then on it gets reads of its own, and loses nothing.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dataprovider.comm.messages import Advance, Ready, Seek, Span
from dataprovider.plan.stream import Stream
from dataprovider.scheduler.watcher import Bucket, State, Watcher

PATIENCE = 2.0  # seconds that one generator may keep others waiting
_RECOVERY = 0.05  # seconds of that regained in each second
_MAX_ANNOUNCED = 64  # keeps a stalled generator's channel from filling up


@dataclass(eq=False)
class TrackedPosition:
    """What the coordinator knows of one generator."""

    peer: int
    seek: Seek | None = None
    epoch: int = 0  # the first batch that it has not claimed
    batch: int = 0
    left: int | None = 0  # batches that it still wants
    queue: deque[Bucket] = field(default_factory=deque)  # claimed and not finished
    joined: dict[Bucket, tuple[int, int | None]] = field(
        default_factory=dict
    )  # in its middle, at this batch and `left`
    announced: int = 0  # of the queue
    finished: int = 0
    held: list[Bucket] = field(default_factory=list)  # finished, but its batches are still in use
    waiting: bool = False
    patience: float = PATIENCE
    left_behind: bool = False

    @property
    def stream(self) -> Stream | None:
        return self.seek.stream if self.seek else None

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.batch

    @property
    def length(self) -> int:
        assert self.seek
        return self.seek.length if self.epoch == self.seek.epoch else self.seek.later_length

    @property
    def sociable(self) -> bool:
        """Random access neither waits nor is waited for."""
        return self.left != 0 and self.seek is not None and self.seek.limit != 1

    def move(self, count: int) -> None:
        self.batch += count
        if self.left is not None:
            self.left = max(0, self.left - count)
        if self.batch >= self.length:
            self.epoch, self.batch = self.epoch + 1, 0
            if not self.length:
                self.left = 0


class Positions:
    """Each generator's queue holds consecutive buckets of its stream, from the one that it is reading on."""

    def __init__(self, watcher: Watcher, n_buckets: int, expect_company: bool) -> None:
        self.all: dict[int, TrackedPosition] = {}
        self._watcher, self._n_buckets, self._expect_company = watcher, n_buckets, expect_company
        self._delaying: set[TrackedPosition] = set()
        self._now = 0.0

    def join(self, peer: int) -> None:
        self.all[peer] = TrackedPosition(peer)

    def leave(self, peer: int) -> None:
        position = self.all.pop(peer)
        self._finish(position, len(position.queue), [])
        self._delaying.discard(position)

    def suspend(self, peer: int) -> None:
        """Serve it no more, but leave it what it may be reading."""
        self.all[peer].left = 0
        self.all[peer].seek = None

    def seek(self, peer: int, seek: Seek) -> None:
        position = self.all[peer]
        self._finish(position, len(position.queue), seek.held)
        position.seek, position.epoch, position.batch, position.left = seek, seek.epoch, seek.batch, seek.limit
        position.finished, position.left_behind, position.waiting = 0, False, False
        position.move(0)

    def advance(self, peer: int, advance: Advance) -> None:
        position = self.all[peer]
        count = advance.finished - position.finished
        if not 0 <= count <= position.announced:
            raise ValueError("A generator finished a bucket that it was not given.")
        self._finish(position, count, advance.held)
        position.finished, position.waiting = advance.finished, advance.waiting

    def _finish(self, position: TrackedPosition, count: int, held: list[int]) -> None:
        done = [*position.held, *(position.queue.popleft() for _ in range(count))]
        position.announced = max(0, position.announced - count)
        position.joined = {bucket: place for bucket, place in position.joined.items() if bucket in position.queue}
        position.held = [bucket for bucket in done if bucket.lent and bucket.number in held]
        for bucket in done:
            if bucket not in position.held:
                self._watcher.finish(bucket)

    def pass_time(self, now: float) -> None:
        elapsed, self._now = now - self._now, now
        for position in self.all.values():
            if position in self._delaying:
                position.patience = max(0, position.patience - elapsed)
                position.left_behind |= position.patience < 1e-3
            else:
                position.patience = min(PATIENCE, position.patience + _RECOVERY * elapsed)

    def deadline(self) -> float | None:
        return min((self._now + position.patience for position in self._delaying), default=None)

    def claim(
        self, count_for: Callable[[int], int], batch_seconds: Callable[[int], float]
    ) -> Iterator[tuple[Bucket, TrackedPosition]]:
        """Let every position claim what it has room for, and yield the buckets that are new."""
        self._delaying = set()
        hungry = [position for position in self.all.values() if self._has_room(position)]
        while hungry:
            position = min(hungry, key=lambda each: each.place)
            assert position.stream
            if bucket := self._watcher.find(position.stream, *position.place):
                position.left_behind &= not bucket.wanted
            elif laggards := self._laggards(position, batch_seconds):
                if position.waiting and not position.queue:
                    self._delaying.update(laggards)
                hungry.remove(position)
                continue
            else:
                count = min(
                    count_for(position.stream.batch_size), position.length - position.batch, position.left or 1 << 62
                )
                bucket = self._watcher.allocate(Span(position.stream, *position.place, count), position.peer)
                yield bucket, position
            if position.batch > bucket.span.first:
                position.joined[bucket] = position.batch, position.left
            bucket.started += 1
            position.queue.append(bucket)
            position.move(bucket.span.first + bucket.span.count - position.batch)
            if not self._has_room(position):
                hungry.remove(position)

    def leave_failed_buckets(self) -> None:
        for position in self.all.values():
            self._leave_failed(position)

    def _leave_failed(self, position: TrackedPosition) -> None:
        """A shared bucket that has failed before the batch that a generator wants of it has no error for that one."""
        for bucket, (batch, left) in position.joined.items():
            if position.seek and bucket.failure and batch > bucket.span.first + bucket.good:
                for _ in range(len(position.queue) - position.queue.index(bucket)):
                    self._watcher.finish(position.queue.pop())
                position.epoch, position.batch, position.left = bucket.span.epoch, batch, left
                position.joined = {each: place for each, place in position.joined.items() if each in position.queue}
                return

    def _has_room(self, position: TrackedPosition) -> bool:
        return position.left != 0 and len(position.queue) + len(position.held) < self._n_buckets

    def _companions(self, position: TrackedPosition) -> list[TrackedPosition]:
        others = (other for other in self.all.values() if other is not position and other.stream == position.stream)
        return [other for other in others if other.sociable and not other.left_behind]

    def _laggards(self, position: TrackedPosition, batch_seconds: Callable[[int], float]) -> list[TrackedPosition]:
        """Companions that could not claim a new bucket now, but that the readers could bring here in time."""
        assert position.seek
        laggards = []
        for other in self._companions(position) if position.sociable else ():
            distance = (position.epoch - other.epoch) * position.seek.later_length + position.batch - other.batch
            behind = other.place < position.place or (other.place == position.place and not self._has_room(other))
            if behind and distance * batch_seconds(position.seek.stream.batch_size) <= other.patience:
                laggards.append(other)
        return laggards

    def announce(self) -> Iterator[tuple[int, Ready]]:
        """Tell each generator of its ready buckets, in order."""
        for position in self.all.values():
            while position.seek and position.announced < min(len(position.queue), _MAX_ANNOUNCED):
                bucket = position.queue[position.announced]
                if bucket.state is not State.READY or (
                    position.announced and position.queue[position.announced - 1].failure
                ):
                    break
                position.announced += 1
                position.waiting = False
                bucket.lent = self._is_alone(position, bucket)
                if bucket.failure:
                    position.left = 0
                first, token = bucket.span.first, position.seek.token
                yield (
                    position.peer,
                    Ready(token, bucket.number, first, bucket.good, bucket.size, bucket.lent, bucket.failure),
                )

    def _is_alone(self, position: TrackedPosition, bucket: Bucket) -> bool:
        """Where others may still join, the first buckets stay unspoilt for them."""
        if bucket.started - bucket.finished > 1 or (self._expect_company and not position.finished):
            return False
        end = bucket.span.epoch, bucket.span.first + bucket.span.count
        return all(other.place >= end for other in self._companions(position))

    def n_places(self) -> int:
        """How many groups of generators read on their own."""
        return max(1, len({(position.stream, position.place) for position in self.all.values() if position.left != 0}))
