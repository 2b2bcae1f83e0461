"""A generator's position in its stream, and the fetching of the batch there."""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from dataprovider.comm.control import ServiceInfo
from dataprovider.comm.messages import Seat
from dataprovider.config import launcher
from dataprovider.errors import ConfigError, ServiceError
from dataprovider.generator.batch import Batch
from dataprovider.generator.feed import Feed
from dataprovider.options import Shard, ShardOption
from dataprovider.plan import state
from dataprovider.plan.stream import Detour, Progress, Rules, Stream
from dataprovider.plan.weighted import Weighted, schedule_of
from dataprovider.text import warn

Relay = Callable[[Feed], Feed] | None
"""Gives what stands between a feed and one of the handles on a position."""


class Position:
    """The position is always that of the next batch, and the end of an epoch is the start of the next."""

    loop: list[int] | None = None
    """The epoch of the `for` loop that is running. Each loop has its own list, and ends when that is replaced."""

    after_last_batch = False
    """`set_epoch` has named the epoch that a loaded state had finished, so the next loop is empty."""

    state_in_training: Callable[[], dict[str, Any]] | None = None
    """Set by a framework that reads ahead. It gives the state after the last batch that was trained on."""

    _loaded_state: object = None
    _reweighed_at: int | None = None  # in batches yielded
    _horizon: int | None = None  # the batches that the next seek asks for at most
    _lost = False  # the samples of the epoch under way were deleted while this position had no feed

    def __init__(
        self,
        open_feed: Callable[[], Feed],
        shard: ShardOption,
        own: Mapping[str, int] | None = None,
        check: Callable[[ServiceInfo], None] = lambda info: None,
        keep_alive: object = None,
        prefetches: bool = True,
    ) -> None:
        """`own` has the seed and the batch size, where they are not the provider's. `check` may refuse the provider."""
        self._open_feed, self._keep_alive, self.prefetches = open_feed, keep_alive, prefetches
        self.on_close: list[Callable[[], object]] = []
        self.closed: str | None = None  # why
        self._feed: Feed | None = None
        self.info = info = self._connect().info
        self.epoch = self.batch = self.yielded = 0
        self.resumed = False  # a state was loaded, and nothing has been taken since
        shard = shard or info.shard
        self.automatic, self.shard_was_given = shard == "auto", isinstance(shard, tuple)
        self.shard_is_unset = shard is None
        try:
            check(info)
            stream = Stream(info.seed, info.batch_size, *launcher.resolve(shard))
            self._follow(replace(stream, **own or {}), info.rules)
            self._check_usable()
            self.prefetch()
        except BaseException:
            self.close()
            raise

    def find_shard(self) -> None:
        """Ask the launcher again. Lightning sets its first process up only when `fit` is called."""
        if self.shard_is_unset:
            launcher.refuse_several_ranks()
        if not self.automatic or (shard := launcher.detect()) is None:
            return
        if self.stream.world_size == 1 and shard[1] > 1:
            self._join_ranks(shard)
        elif not self.under_way:
            self.move_to_shard(shard)

    def _join_ranks(self, shard: Shard) -> None:
        """Stand where the ranks do that knew their shard from the start, and ran the same program."""
        stream = replace(self.stream, rank=shard[0], world_size=shard[1])
        if self.resumed and self._loaded_state is not None:
            self._follow(replace(stream, detour=Detour()), self.rules)
            self.load(self._loaded_state)
        else:
            self._follow(stream, self.rules)
            if self.batch and self.batch >= self._length:
                self.start_epoch(self.epoch + 1)
        self._check_usable()

    def move_to_shard(self, shard: Shard) -> None:
        """With another world size, the rest of the epoch is dealt out again."""
        stream = replace(self.stream, rank=shard[0], world_size=shard[1])
        if stream.world_size != self.stream.world_size:
            stream, self.batch = replace(stream, detour=self.schedule.changed(self.epoch, self.batch, shard[1])), 0
        if stream != self.stream:
            self._follow(stream, self.rules)
            self._check_usable()

    def reweigh(self, weights: tuple[float, ...]) -> None:
        """Go on with other weights. Those in force change nothing, so a resumed loop may set them again."""
        in_force = self.stream.mix.weights if self.stream.mix else self.info.weights
        if weights == in_force:
            return
        assert isinstance(self.schedule, Weighted)
        self._follow(self.schedule.reweighed(self.epoch, self.batch, weights), self.rules)
        self.batch = 0
        # Whatever was read ahead is lost at each change. So where changes come often, less is asked for.
        lasted = None if self._reweighed_at is None else self.yielded - self._reweighed_at
        self._horizon, self._reweighed_at = lasted or None, self.yielded

    def _follow(self, stream: Stream, rules: Rules) -> None:
        self.schedule = schedule_of(rules, stream)
        self.stream, self.rules, self._length = stream, rules, self.schedule.length(self.epoch)

    def _check_usable(self) -> None:
        deal = self.schedule.usual
        if not deal.batches(0) and not self.info.live:
            raise ConfigError(
                f"drop_last=True leaves no batch: an epoch has {deal.rows:,} rows, and a batch on each of "
                f"{deal.world_size} ranks takes {deal.batch_size:,}. Lower batch_size, or set drop_last=False."
            )

    # The connection

    def _connect(self) -> Feed:
        self._feed = feed = self._open_feed()
        self._finalizer = weakref.finalize(self, feed.close)
        return feed

    @property
    def feed(self) -> Feed:
        return self._ready_feed()

    def _ready_feed(self) -> Feed:
        """After a fork or pickling, the position connects anew."""
        if self.closed:
            raise ServiceError(self.closed)
        if self._feed is None or self._feed.closed:
            feed = self._connect()
            if (feed.info.identity, feed.info.recipe) != (self.info.identity, self.info.recipe):
                self.close("The service has been restarted with other data or options. Connect again.")
                raise ServiceError(self.closed)
            self.info = feed.info
            self._hold_snapshot(feed)
            return feed
        return self._feed

    def _hold_snapshot(self, feed: Feed) -> None:
        """A new feed knows nothing of the snapshot that an epoch under way has."""
        self._lost = False
        if self.info.live and self.under_way:
            self._lost = feed.refresh(self.epoch, self.stream.snapshot) is None

    def close(self, why: str = "This generator has been closed.") -> None:
        self.closed = self.closed or why
        while self.on_close:
            self.on_close.pop()()
        if self._feed:
            self._finalizer()
        self._feed = self._keep_alive = None

    def reopen(self, open_feed: Callable[[], Feed], keep_alive: object) -> None:
        self._open_feed, self._keep_alive, self.closed = open_feed, keep_alive, None
        self._ready_feed()
        self.prefetch()

    def __getstate__(self) -> dict[str, Any]:
        kept: tuple[str, ...] = (
            "_open_feed",
            "info",
            "closed",
            "epoch",
            "batch",
            "yielded",
            "resumed",
            "stream",
            "rules",
        )
        kept += ("shard_is_unset", "after_last_batch", "_loaded_state")
        return {name: getattr(self, name) for name in (*kept, "automatic", "shard_was_given", "prefetches")}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, _feed=None, _keep_alive=None, on_close=[])
        self._follow(self.stream, self.rules)

    # Moving

    @property
    def left(self) -> int | None:
        """Batches until `max_batches`."""
        return None if self.info.max_batches is None else max(0, self.info.max_batches - self.yielded)

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.batch, self.resumed, self._lost = epoch, 0, False, False
        self.after_last_batch, self._loaded_state = False, None
        if self.stream.detour != Detour():
            self._follow(self.schedule.at_start_of(epoch), self.rules)
        self._length = self.schedule.length(epoch)

    def begin_loop(self) -> bool:
        """A `for` loop takes the rest of an epoch only if that was loaded. Returns False if it is to be empty."""
        if self.after_last_batch:
            self.find_shard()
            self.start_epoch(self.epoch)
            return False
        if self.under_way and not self.resumed and self.left != 0:
            self.start_epoch(self.epoch + 1)
        self.find_shard()
        return True

    def skip(self, count: int) -> None:
        """From the start of an epoch, as if a state from there had been loaded."""
        if count >= self._length:
            self.start_epoch(self.epoch + 1)
        else:
            self.batch, self.resumed = count, True

    def has_next(self) -> bool:
        """Whether this epoch has another batch. At an epoch's start, live sources are looked at anew."""
        if self.info.live:
            self._ready_feed()
            if self._lost:
                _warn_of_lost_samples(self.epoch)
                return False
            if not self.under_way:
                self._refresh(self.epoch, None)
        return self.batch < self._length

    @property
    def under_way(self) -> bool:
        return bool(self.batch or (self.stream.detour.history and self.stream.detour.epoch == self.epoch))

    @property
    def step_in_epoch(self) -> tuple[int, int]:
        """The epoch, and the batches that it has had, also before any change of sizes or weights."""
        return self.epoch, self.stream.detour.steps_before(self.epoch) + self.batch

    def step(self) -> None:
        self.batch, self.yielded, self.resumed = self.batch + 1, self.yielded + 1, False
        if self.batch >= self._length:
            self.start_epoch(self.epoch + 1)

    def _refresh(self, epoch: int, snapshot: tuple[int, ...] | None, binding: bool = True) -> bool:
        found = self.feed.refresh(epoch, snapshot, binding, self._seat(epoch, binding))
        if found is not None:
            self._follow(replace(self.stream, snapshot=found.versions), found.rules)
        return found is not None

    def _seat(self, epoch: int, binding: bool) -> Seat | None:
        """Ranks with providers of their own agree on a snapshot through the store. A service sees to that itself."""
        stream = self.stream
        if stream.world_size == 1 or self.info.named:
            return None
        rules = self.rules
        options = (stream.seed, stream.batch_size, rules.shuffle, rules.epoch_size, bool(rules.weights))
        return Seat(
            f"{stream.world_size} ranks with {options}", epoch, stream.rank, stream.world_size, os.getpid(), binding
        )

    def look(self) -> None:
        """Bring the sizes up to date between epochs, without fixing the next one's rows."""
        self.find_shard()
        if self.info.live and not self.under_way and not self.closed:
            self._refresh(self.epoch, None, binding=False)

    # Fetching

    def prefetch(self) -> None:
        if self.prefetches and not self.info.live and self.batch < self._length and self.left != 0:
            self._aim(None)

    def _aim(self, relay: Relay) -> Feed:
        feed = relay(self.feed) if relay else self.feed
        if feed.place != (self.stream, self.epoch, self.batch) or feed.limit == 0:
            later = 0 if self.info.live else self.schedule.usual.batches(self.stream.rank)
            limit = min((each for each in (self.left, self._horizon) if each is not None), default=None)
            feed.seek(self.stream, self.epoch, self.batch, self._length, later, limit)
            self._horizon = None
        return feed

    def fetch(self, relay: Relay = None) -> Batch:
        """The batch at the position, which stays."""
        feed, place = self._feed, (self.stream, self.epoch, self.batch)
        if relay or feed is None or feed.closed or feed.place != place or feed.limit == 0:  # most follow the last one
            feed = self._aim(relay)
        found = feed.next()
        assert found is not None
        return found

    def fetch_if_ready(self, relay: Relay) -> Batch | None:
        """Likewise, if that takes no waiting and no new snapshot."""
        if self.left == 0 or self.batch >= self._length or (self.info.live and not self.under_way):
            return None
        return self._aim(relay).next(block=False)

    def fetch_at(self, epoch: int, batch: int, relay: Relay) -> Batch:
        """Any batch of a whole epoch. The one after it is read ahead only once they are asked for in order."""
        feed, stream = relay(self.feed) if relay else self.feed, self.schedule.at_start_of(epoch)
        length = self.schedule.usual.batches(stream.rank)
        if not (in_order := feed.place == (stream, epoch, batch)) or feed.limit == 0:
            feed.seek(stream, epoch, batch, length, 0, length - batch if in_order else 1)
        found = feed.next()
        assert found is not None
        return found

    # Saved states

    def save(self) -> dict[str, Any]:
        stream = self.stream if self.under_way else replace(self.stream, snapshot=())
        return state.save(self.info.identity_in(stream.order_version), stream, self.epoch, self.batch)

    def load(self, saved: object) -> None:
        found = state.parse(saved)
        state.check(found, self.info.identity_in(found.order_version), self.stream.seed)
        self.find_shard()
        if self.info.live and found.snapshot and not self._refresh(found.epoch, found.snapshot):
            _warn_of_lost_samples(found.epoch)
            self._follow(replace(self.stream, detour=Detour(progress=Progress()), mix=found.mix).afresh(), self.rules)
            self.start_epoch(found.epoch + 1)
            self.resumed = True  # so `set_epoch` of the saved epoch does not begin that again
            return
        stream, epoch, batch = state.resume(found, self.rules, self.stream)
        try:
            schedule_of(self.rules, stream)
        except ConfigError:
            raise ConfigError(
                f"The rest of epoch {epoch} cannot make the same number of batches on each of {stream.world_size} "
                f"ranks with batch_size={stream.batch_size}, and rows are never repeated as padding. Resume with the "
                f"sizes of the state, or call set_epoch({epoch + 1}) to leave the rest out. A run with drop_last=True "
                "or even_batches=False can be resumed at any size."
            ) from None
        self.epoch, self.batch, self.resumed, self._lost = epoch, batch, True, False
        self._loaded_state = saved
        self._follow(stream, self.rules)
        if not self.closed:
            self.prefetch()


def _warn_of_lost_samples(epoch: int) -> None:
    warn(
        f"The samples of epoch {epoch} are no longer all in the store, so training resumes at the start of epoch "
        f"{epoch + 1}."
    )
