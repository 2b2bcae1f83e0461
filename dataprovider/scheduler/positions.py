"""Each generator's place in its stream, and how generators at the same place stay together.

A cursor claims the buckets ahead of it, `n_buckets` at most. It does not ask for a new one while a companion in the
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
_MOST_ANNOUNCED = 64  # keeps a stalled generator's channel from filling up


@dataclass(eq=False)
class Cursor:
    peer: int
    seek: Seek | None = None
    epoch: int = 0  # the first batch that it has not claimed
    batch: int = 0
    left: int | None = 0  # batches that it still wants
    queue: deque[Bucket] = field(default_factory=deque)  # claimed and not finished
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


class Cursors:
    def __init__(self, watcher: Watcher, n_buckets: int, expect_company: bool) -> None:
        self.all: dict[int, Cursor] = {}
        self._watcher, self._n_buckets, self._expect_company = watcher, n_buckets, expect_company
        self._delaying: set[Cursor] = set()
        self._now = 0.0

    def join(self, peer: int) -> None:
        self.all[peer] = Cursor(peer)

    def leave(self, peer: int) -> None:
        cursor = self.all.pop(peer)
        self._finish(cursor, len(cursor.queue), [])
        self._delaying.discard(cursor)

    def suspend(self, peer: int) -> None:
        """Serve it no more, but leave it what it may be reading."""
        self.all[peer].left = 0
        self.all[peer].seek = None

    def seek(self, peer: int, seek: Seek) -> None:
        cursor = self.all[peer]
        self._finish(cursor, len(cursor.queue), seek.held)
        cursor.seek, cursor.epoch, cursor.batch, cursor.left = seek, seek.epoch, seek.batch, seek.limit
        cursor.finished, cursor.left_behind, cursor.waiting = 0, False, False
        cursor.move(0)

    def advance(self, peer: int, advance: Advance) -> None:
        cursor = self.all[peer]
        count = advance.finished - cursor.finished
        if not 0 <= count <= cursor.announced:
            raise ValueError("A generator finished a bucket that it was not given.")
        self._finish(cursor, count, advance.held)
        cursor.finished, cursor.waiting = advance.finished, advance.waiting

    def _finish(self, cursor: Cursor, count: int, held: list[int]) -> None:
        done = [*cursor.held, *(cursor.queue.popleft() for _ in range(count))]
        cursor.announced = max(0, cursor.announced - count)
        cursor.held = [bucket for bucket in done if bucket.lent and bucket.number in held]
        for bucket in done:
            if bucket not in cursor.held:
                self._watcher.finish(bucket)

    def pass_time(self, now: float) -> None:
        elapsed, self._now = now - self._now, now
        for cursor in self.all.values():
            if cursor in self._delaying:
                cursor.patience = max(0, cursor.patience - elapsed)
                cursor.left_behind |= cursor.patience < 1e-3
            else:
                cursor.patience = min(PATIENCE, cursor.patience + _RECOVERY * elapsed)

    def deadline(self) -> float | None:
        return min((self._now + cursor.patience for cursor in self._delaying), default=None)

    def claim(
        self, count_for: Callable[[int], int], batch_seconds: Callable[[int], float]
    ) -> Iterator[tuple[Bucket, Cursor]]:
        """Let every cursor claim what it has room for, and yield the buckets that are new."""
        self._delaying = set()
        hungry = [cursor for cursor in self.all.values() if self._has_room(cursor)]
        while hungry:
            cursor = min(hungry, key=lambda each: each.place)
            assert cursor.stream
            if bucket := self._watcher.find(cursor.stream, *cursor.place):
                cursor.left_behind &= not bucket.wanted
            elif laggards := self._laggards(cursor, batch_seconds):
                if cursor.waiting and not cursor.queue:
                    self._delaying.update(laggards)
                hungry.remove(cursor)
                continue
            else:
                count = min(count_for(cursor.stream.batch_size), cursor.length - cursor.batch, cursor.left or 1 << 62)
                bucket = self._watcher.allocate(Span(cursor.stream, *cursor.place, count), cursor.peer)
                yield bucket, cursor
            bucket.started += 1
            cursor.queue.append(bucket)
            cursor.move(bucket.span.first + bucket.span.count - cursor.batch)
            if not self._has_room(cursor):
                hungry.remove(cursor)

    def _has_room(self, cursor: Cursor) -> bool:
        return cursor.left != 0 and len(cursor.queue) + len(cursor.held) < self._n_buckets

    def _companions(self, cursor: Cursor) -> list[Cursor]:
        others = (other for other in self.all.values() if other is not cursor and other.stream == cursor.stream)
        return [other for other in others if other.sociable and not other.left_behind]

    def _laggards(self, cursor: Cursor, batch_seconds: Callable[[int], float]) -> list[Cursor]:
        """Companions that could not claim a new bucket now, but that the readers could bring here in time."""
        assert cursor.seek
        laggards = []
        for other in self._companions(cursor) if cursor.sociable else ():
            distance = (cursor.epoch - other.epoch) * cursor.seek.later_length + cursor.batch - other.batch
            behind = other.place < cursor.place or (other.place == cursor.place and not self._has_room(other))
            if behind and distance * batch_seconds(cursor.seek.stream.batch_size) <= other.patience:
                laggards.append(other)
        return laggards

    def announce(self) -> Iterator[tuple[int, Ready]]:
        """Tell each generator of its ready buckets, in order."""
        for cursor in self.all.values():
            while cursor.seek and cursor.announced < min(len(cursor.queue), _MOST_ANNOUNCED):
                bucket = cursor.queue[cursor.announced]
                if bucket.state is not State.READY or (cursor.announced and cursor.queue[cursor.announced - 1].failure):
                    break
                cursor.announced += 1
                cursor.waiting = False
                bucket.lent = self._is_alone(cursor, bucket)
                if bucket.failure:
                    cursor.left = 0
                first, token = bucket.span.first, cursor.seek.token
                yield (
                    cursor.peer,
                    Ready(token, bucket.number, first, bucket.good, bucket.size, bucket.lent, bucket.failure),
                )

    def _is_alone(self, cursor: Cursor, bucket: Bucket) -> bool:
        """Where others may still join, the first buckets stay unspoilt for them."""
        if bucket.started - bucket.finished > 1 or (self._expect_company and not cursor.finished):
            return False
        end = bucket.span.epoch, bucket.span.first + bucket.span.count
        return all(other.place >= end for other in self._companions(cursor))

    def n_places(self) -> int:
        """How many groups of generators read on their own."""
        return max(1, len({(cursor.stream, cursor.place) for cursor in self.all.values() if cursor.left != 0}))
