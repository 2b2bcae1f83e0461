"""The feed that stands between a position and the provider's feed, and has Ray process batches."""

import weakref
from collections import deque

from msgspec.structs import replace

from dataprovider.errors import DataProviderError
from dataprovider.generator.batch import Batch, batch_maker
from dataprovider.generator.feed import Feed
from dataprovider.integrations.protocol import Handle
from dataprovider.integrations.ray.actors import Actors, Job, Settings
from dataprovider.plan.cursor import Cursor
from dataprovider.reading.process import batch_key


class ActorRelay:
    """Returns the `ActorFeed` for a provider's feed. Its actors end when this object is dropped."""

    def __init__(self, settings: Settings, handle: Handle) -> None:
        self._settings = settings
        self._handle = handle
        self._feed: ActorFeed | None = None

    def __call__(self, inner: Feed) -> Feed:
        if self._feed is None or self._feed.inner is not inner:
            actors = Actors(self._settings)
            self._handle._position.on_close.append(weakref.finalize(self, actors.stop))
            self._feed = ActorFeed(inner, actors)
        self._feed.check_inner_feed()
        return self._feed


class ActorFeed(Feed):
    """Takes unprocessed batches from the inner feed, ahead of its own cursor, for the actors."""

    def __init__(self, inner: Feed, actors: Actors) -> None:
        super().__init__()
        self.inner = inner
        self._actors = actors
        self._inner_left_at = inner.cursor.copy()
        # One entry for each batch from the cursor on. A read's error waits here for its turn.
        self._jobs: deque[Job | DataProviderError] = deque()
        self._has_read_error = False

    def check_inner_feed(self) -> None:
        """Notice if another handle on the position has moved the inner feed."""
        is_stopped_by_error = self._has_read_error and self.inner.must_seek
        if not is_stopped_by_error and not self.inner.stands_at(self._inner_left_at):
            self.must_seek = True

    def seek(self, cursor: Cursor) -> None:
        self.must_seek = True
        self._jobs.clear()
        self._has_read_error = False
        self._actors.forget_jobs()
        self.inner.seek(replace(cursor, stream=replace(cursor.stream, raw=True)))
        self._inner_left_at = self.inner.cursor.copy()
        self.cursor = cursor
        self.must_seek = False

    def next(self, block: bool = True) -> Batch | None:
        self.must_seek = True
        self._submit_ready_batches()
        while not self._first_is_done():
            if not block:
                self.must_seek = False
                return None
            if not self._submit_one(block=True):
                self._actors.wait(self._first_job())

        first = self._jobs.popleft()
        if isinstance(first, DataProviderError):
            raise first
        arrays = self._actors.collect(first)
        self._submit_ready_batches()
        copies = [array.copy() for array in arrays.values()]  # Ray's own arrays are read-only.
        self.cursor.advance()
        self.must_seek = False
        return batch_maker(tuple(arrays))(copies)

    def _first_job(self) -> Job | None:
        if self._jobs and isinstance(self._jobs[0], Job):
            return self._jobs[0]
        return None

    def _first_is_done(self) -> bool:
        job = self._first_job()
        if job is None:
            return bool(self._jobs)  # An error needs no waiting.
        return self._actors.is_done(job)

    def _submit_ready_batches(self) -> None:
        while self._submit_one(block=False):
            pass

    def _submit_one(self, block: bool) -> bool:
        """Give the inner feed's next batch to an actor. Returns whether the queue has grown."""
        inner = self.inner
        if inner.must_seek or not inner.cursor.wants_more or not self._actors.has_room():
            return False
        stream, epoch, number = inner.cursor.place
        try:
            batch = inner.next(block)
        except DataProviderError as error:
            self._jobs.append(error)
            self._has_read_error = True
            return True
        if batch is None:
            return False
        self._inner_left_at = inner.cursor.copy()
        job = Job(batch._asdict(), batch_key(stream, epoch, number), epoch, number)
        self._actors.submit(job)
        self._jobs.append(job)
        return True
