"""Which positions of which class make each batch, where classes have weights."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.errors import ConfigError
from dataprovider.plan import progress
from dataprovider.plan.dealing import Deal
from dataprovider.plan.mixing import ClassCounts, Comb, ShuffledComb
from dataprovider.plan.permutation import derive
from dataprovider.plan.schedule import Plain, Sampled, Schedule
from dataprovider.plan.stream import Detour, Mix, Progress, Rules, Stream, Track, drawn_classes

_Combs = Callable[[int], ClassCounts]
"""Gives the comb for a batch size."""


def schedule_of(rules: Rules, stream: Stream) -> Schedule:
    if rules.sampling:
        return Sampled(rules, stream)
    return Weighted(rules, stream) if rules.weights else Plain(rules, stream)


def rows_per_sweep(rules: Rules, weights: Sequence[Fraction], lanes: int) -> list[Fraction]:
    """Return the rows of each class that a lane takes in one sweep along a shared tape."""
    if not weights:
        return []
    sweep_rows = min(rules.n_rows, rules.sweep_rows or rules.n_rows)
    per_weight = sweep_rows / (lanes * sum(weights, Fraction()))
    return [weight * per_weight for weight in weights]


def can_keep_step(rules: Rules, size: int, lanes: int, per_sweep: Fraction) -> bool:
    """Return whether every lane has the rows that a class of `size` rows needs to be `InStep`."""
    needed = 1 if rules.wrap_examples else per_sweep
    return per_sweep > 0 and size // lanes >= needed


class Weighted(Schedule):
    """Each class is a pool of its own.

    In every step the ranks together take the next positions of each.

    Attributes:
        places: Of the classes that are drawn on. `weights`, and all arrays here, follow their
            order.
        tracks: Where every class stood at the latest change, by place. None if there was none.
    """

    def __init__(self, rules: Rules, stream: Stream) -> None:
        self.provider_rules = rules
        if stream.mix:
            if not (drawn := drawn_classes(rules, stream.mix)):
                raise ConfigError(
                    "None of the classes that set_class_weights has given a weight has any rows "
                    "now."
                )
            class_rows = tuple(rules.class_counts[place] for place in drawn)
            rules = replace(
                rules,
                weights=tuple(drawn.values()),
                class_rows=class_rows,
                class_places=tuple(drawn),
            )
        self.places = rules.class_places
        self.weights = [Fraction(weight) for weight in rules.weights]
        self.tracks: list[Track] | None = None
        if stream.detour.progress is not None:
            self.tracks = progress.tracks_of(rules, stream.detour.progress)
        self._tail = lru_cache(2)(self._tail_sizes)
        self._origin = lru_cache(2)(self._start_of)
        super().__init__(rules, stream)

    # The comb

    @property
    def _varies_by_epoch(self) -> bool:
        """Without wrapping, each epoch starts the comb anew, and must still have other sets of
        classes.
        """
        return not self.rules.wrap_examples and self.rules.shuffle != "once"

    def _make_comb(self, turns: int, batch_size: int) -> ClassCounts:
        if self.stream.order_version < 3 or len(self.weights) <= self.stream.batch_size:
            return Comb(self.weights, batch_size, turns)
        comb = ShuffledComb(self.weights, batch_size, derive(self.stream.seed, "comb"), turns)
        if turns and self._varies_by_epoch:
            # so that the round under way goes on as it began
            return comb.varied(self.stream.detour.epoch)
        return comb

    @cached_property
    def _comb(self) -> _Combs:
        """After a change the comb turns on, or frequent ones would round the same classes down
        every time.
        """
        turns = 0
        if self.stream.mix or self.tracks is not None:
            detour = self.stream.detour
            turns = detour.steps_before(detour.epoch)
            if self.rules.wrap_examples:
                turns += detour.epoch * self.usual.batches(0)
        return cache(partial(self._make_comb, turns))

    def _comb_of_full_batches(self, epoch: int) -> ClassCounts:
        """Whole epochs must be equally long, so their last, incomplete round does not vary."""
        deal = self.deal(epoch)
        comb = self._comb(deal.batch_size)
        if (
            isinstance(comb, ShuffledComb)
            and self._varies_by_epoch
            and not self.stream.detour.history
        ):
            return comb.varied(epoch, deal.full_steps)
        return comb

    # The length of an epoch

    def _epoch_rows(self) -> int:
        rows = super()._epoch_rows()
        if self.rules.wrap_examples:
            return rows
        held = np.array(self.rules.class_rows)
        if self.tracks is not None and self.stream.mix:
            held = self._rows_at_hand(progress.tracks_of(self.rules, Progress()))
        rows = self._rows_that_fit(rows, held, cache(partial(self._make_comb, 0)))
        if not rows:
            raise ConfigError(
                "With wrap_examples=False, "
                f"the classes ({', '.join(f'{n:,}' for n in held[:8])} rows) cannot fill one "
                f"batch of {self.stream.batch_size:,} rows on each of {self.stream.world_size} "
                "ranks at these weights. "
                "Lower batch_size, or set wrap_examples=True."
            )
        return rows

    def _rows_at_hand(self, tracks: Sequence[Track]) -> Rows:
        sizes = self.rules.class_counts
        lanes = self.stream.world_size
        return np.array(
            [progress.rows_at_hand(tracks[place], sizes[place], lanes) for place in self.places]
        )

    def _rows_that_fit(self, rows: int, held: Rows, combs: _Combs) -> int:
        """Return how many of `rows` come before the first batch that a class cannot fill."""
        world_size = self.stream.world_size
        batch_size = self.stream.batch_size
        full_steps = rows // (world_size * batch_size)
        low = 0
        high = full_steps
        while low < high:
            middle = (low + high + 1) // 2
            if (world_size * combs(batch_size).used(middle) <= held).all():
                low = middle
            else:
                high = middle - 1
        if self.rules.epoch_size and low == full_steps:
            deal = self._deal(rows, world_size, batch_size)
            if (self._used(deal, 0, 1, combs) <= held).all():
                return rows
        return low * world_size * batch_size

    def _rows_left(self) -> int:
        if self.rules.wrap_examples:
            return super()._rows_left()
        history = self.stream.detour.history
        if not history:
            return self.epoch_rows
        if self.stream.mix and self.stream.mix.epoch_rows:
            rows = super()._rows_left()
        else:
            # The epoch's length depends on the batch size here, so only whole steps are sure to
            # fit.
            step = self.stream.world_size * self.stream.batch_size
            done = sum(world_size * batch_size * steps for world_size, batch_size, steps in history)
            rows = max(0, self.epoch_rows - done) // step * step
        if self.tracks is None:
            return rows
        return self._rows_that_fit(rows, self._rows_at_hand(self.tracks), self._comb)

    # The positions

    def _tail_sizes(self, deal: Deal) -> list[list[int]]:
        """Each rank's batch size in the steps, two at most, in which some batch is short."""
        ranks = range(deal.world_size)
        return [
            [deal.size(rank, step) for rank in ranks]
            for step in range(deal.full_steps, deal.batches(0))
        ]

    def _used(self, deal: Deal, first: int, epochs: int, combs: _Combs) -> Rows:
        """Rows of each class in `epochs` equal epochs. Each batch size has a comb of its own."""
        full = combs(deal.batch_size)
        used = deal.world_size * (full.used(first + epochs * deal.full_steps) - full.used(first))
        for sizes in self._tail(deal):
            for size, ranks in Counter(sizes).items():
                used = used + ranks * combs(size).used(epochs)
        return used

    @cached_property
    def _first_positions(self) -> Rows:
        if self.tracks is None:
            return np.zeros(len(self.weights), np.int64)
        return np.array([self.tracks[place].position for place in self.places], np.int64)

    def _start_of(self, epoch: int) -> tuple[Rows, int, int]:
        """Where `epoch` starts: each class's position, the number of its first full step, and that
        of its tail.
        """
        later = epoch - self.stream.detour.epoch if self.rules.wrap_examples else 0
        positions = self._first_positions
        if not later:
            return positions, 0, 0
        first, usual = self._rest, self.usual
        if first == usual:
            return (
                positions + self._used(usual, 0, later, self._comb),
                later * usual.full_steps,
                later,
            )
        positions = positions + self._used(first, 0, 1, self._comb)
        positions = positions + self._used(usual, first.full_steps, later - 1, self._comb)
        return positions, first.full_steps + (later - 1) * usual.full_steps, later - 1

    def _tail_counts(self, epoch: int) -> Iterator[Rows]:
        """For each step of the epoch's tail, the rows of each class (columns) on each rank."""
        phase = self._origin(epoch)[2]
        for sizes in self._tail(self.deal(epoch)):
            by_size = {size: self._comb(size).counts(phase)[0] for size in set(sizes)}
            yield np.array([by_size[size] for size in sizes])

    def _positions_after(self, epoch: int, steps: int, comb: ClassCounts) -> Rows:
        """Return each class's position once all ranks have had `steps` batches of `epoch`."""
        deal = self.deal(epoch)
        positions, first_step, _ = self._origin(epoch)
        full_steps = min(steps, deal.full_steps)
        before = comb.used(first_step)
        positions = positions + deal.world_size * (comb.used(first_step + full_steps) - before)
        for _, counts in zip(range(steps - full_steps), self._tail_counts(epoch), strict=False):
            positions = positions + counts.sum(axis=0)
        return positions

    def draws(self, epoch: int, first: int, count: int) -> Iterator[tuple[Rows, Rows]]:
        """Pairs of (a position for each class, rows of each class in each of some batches).

        A class's rows lie at that position and at every `world_size`-th one after it. A batch of
        the tail may take several pairs to complete.
        """
        deal, rank, world_size = self.deal(epoch), self.stream.rank, self.stream.world_size
        comb = self._comb_of_full_batches(epoch)
        at = self._positions_after(epoch, min(first, deal.full_steps), comb)
        if first < deal.full_steps:
            counts = comb.counts(
                self._origin(epoch)[1] + first, min(count, deal.full_steps - first)
            )
            yield at + (rank - at) % world_size, counts
            at = at + world_size * counts.sum(axis=0)
        for step, counts in zip(
            range(deal.full_steps, first + count), self._tail_counts(epoch), strict=False
        ):
            if step >= first:
                # What all ranks take stays in their lanes. The few odd rows follow, rank by rank.
                common = counts.min(axis=0)
                yield at + (rank - at) % world_size, common[None]
                odd = counts - common
                for extra in range(int(odd[rank].max())):
                    start = at + world_size * common + odd[:rank].sum(axis=0) + extra
                    yield start, (odd[rank] > extra).astype(np.int64)[None]
            at = at + counts.sum(axis=0)

    # Classes that share a tape

    @cached_property
    def per_sweep(self) -> list[Fraction]:
        """The rows of each class that a lane takes in one sweep along a shared tape."""
        lanes = self.stream.world_size
        if self.rules.wrap_examples:
            return rows_per_sweep(self.rules, self.weights, lanes)
        # One sweep must last for the epoch, or for what is left of it.
        deal = self.usual if self.tracks is None else self._rest
        totals = self._first_positions % lanes + self._used(deal, 0, 1, self._comb)
        return [Fraction(progress.longest_lane(total, lanes)) for total in totals.tolist()]

    @cached_property
    def paces(self) -> list[Fraction]:
        """The rows of the tape that each class passes for each row that it gives."""
        assert self.tracks is not None
        lanes = self.stream.world_size
        paces = [Fraction(1)] * len(self.places)
        for index, place in enumerate(self.places if self.rules.class_modes else ()):
            track = self.tracks[place]
            size = self.rules.class_counts[place]
            if track.clock is None or not self.per_sweep[index]:
                continue
            if self.rules.wrap_examples:
                paces[index] = progress.longest_lane(size, lanes) / self.per_sweep[index]
            else:
                tape_left = progress.rows_dealt(track, size) // lanes - Fraction(track.clock)
                paces[index] = max(Fraction(1), tape_left / self.per_sweep[index])
        return paces

    # Changes

    def at_start_of(self, epoch: int) -> Stream:
        detour = self.stream.detour
        if epoch < detour.epoch or not self.rules.wrap_examples:
            return self.stream.afresh()
        return (
            replace(self.stream, detour=replace(detour, history=()))
            if epoch == detour.epoch
            else self.stream
        )

    def changed(self, epoch: int, steps: int, world_size: int) -> Detour:
        history = self._history(epoch, steps)
        # so that new weights do not make it grow
        if len(history) > 1 and history[-1][:2] == history[-2][:2]:
            history = (*history[:-2], (*history[-1][:2], history[-2][2] + history[-1][2]))
        restarts = self.stream.detour.restarts
        if not (history or (epoch and self.rules.wrap_examples)):
            return Detour(progress=Progress() if self.stream.mix else None)
        if self.tracks is None and self.stream.mix:
            # An older release laid the classes out by this mix, and its passes cannot be followed.
            return Detour(epoch, history, (), restarts + 1, Progress())
        tracks = self._tracks_after(epoch, steps, world_size)
        return Detour(epoch, history, (), restarts, progress.progress_of(self.rules, tracks))

    def _tracks_after(self, epoch: int, steps: int, world_size: int) -> list[Track]:
        """Return where every class stands, for a job that goes on with `world_size` ranks."""
        positions = self._positions_after(epoch, steps, self._comb_of_full_batches(epoch))
        given = (positions - self._first_positions).tolist()
        lanes = self.stream.world_size
        pace_of: dict[int, Fraction] = {}
        if self.tracks is None:
            tracks = self._first_tracks(given)
        else:
            tracks = list(self.tracks)
            pace_of = dict(zip(self.places, self.paces, strict=True))
            for place, n_rows in zip(self.places, given, strict=True):
                tracks[place] = progress.advance(tracks[place], n_rows, pace_of[place], lanes)

        if world_size != lanes:
            for place, size in enumerate(self.rules.class_counts):
                if self.rules.mode_of(place) != "whole":
                    tracks[place] = progress.end_leg(
                        tracks[place], size, lanes, pace_of.get(place, Fraction(1))
                    )
        return tracks

    def _first_tracks(self, given: list[int]) -> list[Track]:
        """Return the tracks at a stream's first change.

        `given` has the rows of each drawn class.
        """
        lanes = self.stream.world_size
        tracks = progress.tracks_of(self.rules, Progress())
        for index, place in enumerate(self.places):
            size = self.rules.class_counts[place]
            if self.rules.mode_of(place) != "paced":
                tracks[place] = Track(given[index])
            elif can_keep_step(self.rules, size, lanes, self.per_sweep[index]):
                tracks[place] = progress.first_paced_track(
                    given[index], size, lanes, self.per_sweep[index]
                )
            elif self.per_sweep[index]:
                tracks[place] = Track(given[index])
        return tracks

    def reweighed(self, epoch: int, steps: int, weights: tuple[float, ...]) -> Stream:
        """The stream that goes on with other weights after `steps` of `epoch`, which gets no
        longer.
        """
        lanes = self.stream.world_size
        detour = self.changed(epoch, steps, lanes)
        reached = detour.progress or Progress()
        if reached.tracks and "paced" in self.rules.class_modes:
            per_sweep = dict(zip(self.places, self.per_sweep, strict=True))
            tracks = progress.bring_in_step(reached.tracks, self.rules, lanes, per_sweep)
            reached = progress.progress_of(self.rules, tracks)
        epoch_rows = 0
        if detour.history and not self.rules.wrap_examples:
            earlier = sum(
                world_size * batch_size * n for world_size, batch_size, n in self._history(epoch, 0)
            )
            epoch_rows = (self.stream.mix and self.stream.mix.epoch_rows) or earlier + self.deal(
                epoch
            ).rows
        return replace(
            self.stream, detour=replace(detour, progress=reached), mix=Mix(weights, epoch_rows)
        )
