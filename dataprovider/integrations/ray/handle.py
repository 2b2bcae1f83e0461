"""The handle, and the feed that it puts between its position and the readers."""

import weakref
from collections import deque
from typing import Any

from msgspec.structs import replace

from dataprovider.comm.messages import Seat
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import DataProviderError
from dataprovider.generator.batch import Batch, batch_maker
from dataprovider.generator.feed import Feed, Snapshot
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.position import Relay
from dataprovider.integrations.ray.actors import Actors, Job, Settings
from dataprovider.integrations.wrapper import Wrapper
from dataprovider.plan.stream import Stream
from dataprovider.reading.process import batch_key


class RayHandle(Wrapper):
    """Its actors start with its first batch, and end when it is closed or dropped, or the provider stops."""

    def __init__(self, handle: GeneratorHandle, settings: Settings) -> None:
        super().__init__(handle)
        self._settings = settings
        self._feed: _ActorFeed | None = None

    @property
    def _relay(self) -> Relay:
        return self._through_actors

    def _through_actors(self, inner: Feed) -> Feed:
        if self._feed is None or self._feed.inner is not inner:
            actors = Actors(self._settings)
            self._position.on_close.append(weakref.finalize(self, actors.stop))
            self._feed = _ActorFeed(inner, actors)
        self._feed.check_place()
        return self._feed

    def _deliver(self, batch: Batch) -> Any:
        return self._handle._deliver(batch)

    def __repr__(self) -> str:
        return f"{self._handle!r}.ray({self._settings.n_actors})"

    def __reduce__(self) -> tuple[Any, ...]:
        return RayHandle, (self._handle, self._settings)


class _ActorFeed(Feed):
    """Takes raw batches ahead of its place, and keeps them in the actors' hands. A read error waits for its turn."""

    def __init__(self, inner: Feed, actors: Actors) -> None:
        self.inner, self.info, self._actors = inner, inner.info, actors
        self._jobs: deque[Job | DataProviderError] = deque()
        self._inner_place = inner.place
        self._epoch = self._length = self._later_length = 0

    def check_place(self) -> None:
        """Another handle on the position may have moved the inner feed."""
        if self.inner.place != self._inner_place:
            self.place = None

    def seek(self, stream: Stream, epoch: int, batch: int, length: int, later_length: int, limit: int | None) -> None:
        self.place = None
        self._jobs.clear()
        self._actors.forget_jobs()
        self.inner.seek(replace(stream, raw=True), epoch, batch, length, later_length, limit)
        self._epoch, self._length, self._later_length, self.limit = epoch, length, later_length, limit
        self.place, self._inner_place = (stream, epoch, batch), self.inner.place

    def _length_of(self, epoch: int) -> int:
        return self._length if epoch == self._epoch else self._later_length

    def next(self, block: bool = True) -> Batch | None:
        place, self.place = self.place, None
        assert place
        self._hand_out(block=False)
        while not self._first_is_done():
            if not block:
                self.place = place
                return None
            if not self._hand_out(block=True):
                self._actors.wait(first if isinstance(first := next(iter(self._jobs), None), Job) else None)
        if isinstance(first := self._jobs.popleft(), DataProviderError):
            raise first
        arrays = self._actors.collect(first)
        self._hand_out(block=False)
        stream, epoch, number = place
        self.limit = None if self.limit is None else self.limit - 1
        self.place = (stream, epoch + 1, 0) if number + 1 == self._length_of(epoch) else (stream, epoch, number + 1)
        return batch_maker(tuple(arrays))(array.copy() for array in arrays.values())  # Ray's own are read-only

    def _first_is_done(self) -> bool:
        return bool(self._jobs) and (not isinstance(first := self._jobs[0], Job) or self._actors.is_done(first))

    def _hand_out(self, block: bool) -> bool:
        """As many batches as the actors have room for, or with `block` one. Returns whether any was taken."""
        n_before = len(self._jobs)
        while (
            (place := self.inner.place)
            and self.inner.limit != 0
            and self._length_of(place[1])
            and self._actors.has_room
        ):
            try:
                raw = self.inner.next(block)
            except DataProviderError as error:
                self._jobs.append(error)
                break
            if raw is not None:
                self._jobs.append(self._actors.submit(raw._asdict(), batch_key(*place), *place[1:]))
            if raw is None or block:
                break
        self._inner_place = self.inner.place
        return len(self._jobs) > n_before

    def refresh(
        self, epoch: int, versions: tuple[int, ...] | None, binding: bool = True, seat: Seat | None = None
    ) -> Snapshot | None:
        return self.inner.refresh(epoch, versions, binding, seat)

    def statistics(self) -> Statistics:
        return self.inner.statistics()

    @property
    def closed(self) -> bool:
        return self.inner.closed

    def close(self) -> None:
        self._actors.stop()
