"""The buckets' states and counters. The watcher frees a bucket when all who started it have finished."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from dataprovider.comm.messages import Failure, Span
from dataprovider.plan.stream import Stream


class State(Enum):
    FREE = "free"
    FILLING = "filling"
    READY = "ready"


@dataclass(eq=False)
class Bucket:
    """One use of a bucket's memory. The next use of the same number is another object."""

    number: int
    span: Span
    owner: int  # the generator that asked for it first
    state: State = State.FILLING
    n_started: int = 0  # generators that have claimed it
    n_finished: int = 0  # and those that are done with it
    working: int = 0  # tasks that a worker holds
    reads_left: int = 0
    lent: bool = False  # its receiver may write to it, so nobody else can have it
    good: int = 0  # batches before the failure, or all of them
    size: int = 0
    failure: Failure | None = None

    @property
    def wanted(self) -> bool:
        return self.n_started > self.n_finished


class Watcher:
    """A bucket is in use while a generator wants it or a worker holds a task for it, and its number is then its own."""

    def __init__(self, n_spare: int, on_free: Callable[[Bucket], None]) -> None:
        self.in_use: dict[int, Bucket] = {}
        self.surplus: list[int] = []
        """Numbers whose memory should be given back before they are used again."""
        self._n_spare, self._on_free = n_spare, on_free
        self._spare: list[int] = []  # the last one is the likeliest to be in the CPU's cache
        self._bare: list[int] = []
        self._by_epoch: dict[tuple[Stream, int], list[Bucket]] = {}

    def allocate(self, span: Span, owner: int) -> Bucket:
        free = self._spare or self._bare
        bucket = Bucket(free.pop() if free else len(self.in_use), span, owner, good=span.count)
        self.in_use[bucket.number] = bucket
        self._by_epoch.setdefault((span.stream, span.epoch), []).append(bucket)
        return bucket

    def find(self, stream: Stream, epoch: int, batch: int) -> Bucket | None:
        """A bucket that can be shared, and holds or will hold this batch."""
        for bucket in self._by_epoch.get((stream, epoch), ()):
            if 0 <= batch - bucket.span.first < bucket.span.count and not bucket.lent and not bucket.failure:
                return bucket
        return None

    def finish(self, bucket: Bucket) -> None:
        bucket.n_finished += 1
        self.review(bucket)

    def review(self, bucket: Bucket) -> None:
        if bucket.wanted or bucket.working or bucket.state is State.FREE:
            return
        bucket.state = State.FREE
        del self.in_use[bucket.number]
        key = bucket.span.stream, bucket.span.epoch
        self._by_epoch[key].remove(bucket)
        if not self._by_epoch[key]:
            del self._by_epoch[key]
        self._spare.append(bucket.number)
        if len(self._spare) > self._n_spare:
            self._bare.append(self._spare.pop(0))
            self.surplus.append(self._bare[-1])
        self._on_free(bucket)

    @property
    def spare(self) -> list[int]:
        return list(self._spare)
