"""Chooses the way in which each pool is shuffled."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial

from dataprovider.array_types import Rows
from dataprovider.plan.courses import Continued, Paced, Shifted
from dataprovider.plan.layout import Layout, Pool
from dataprovider.plan.passes import InOrder, InStep, Passes, Swept, Whole, Windowed
from dataprovider.plan.permutation import derive
from dataprovider.plan.rare import RareClasses, find_rare
from dataprovider.plan.stream import Rules, Stream, Track
from dataprovider.plan.tape import spread
from dataprovider.plan.weighted import Weighted, can_keep_step, rows_per_sweep


def passes_alone(layout: Layout, rules: Rules, pool: Pool, key: int, lanes: int) -> Passes:
    """Return the passes of a pool that need not keep in step with any other."""
    if not rules.shuffle:
        return InOrder(pool)
    if not layout.windows(pool.stored, lanes):
        return Whole(pool, key, rules.shuffle == "once")
    return _on_own_tape(layout, rules, pool, key, lanes)


def _on_own_tape(layout: Layout, rules: Rules, pool: Pool, key: int, lanes: int) -> Windowed:
    once = rules.shuffle == "once"
    n_windows = layout.windows(pool.stored, lanes)
    if layout.sweep_rows and layout.sweep_rows < rules.n_rows:
        per_visit = max(1, layout.sweep_rows // (len(layout.pools) * lanes * n_windows))
        return Swept(pool, key, once, lanes, n_windows, per_visit)
    return Windowed(pool, key, once, lanes, n_windows)


def passes_of_classes(layout: Layout, widest: Layout, schedule: Weighted, key: int) -> list[Passes]:
    """Return the passes of each class that the schedule draws on.

    A class can only go on where it was if its tape and shuffle windows stay as they are. So they
    are those that the provider's own weights give, whatever `set_class_weights` has said since.

    Args:
        layout: Has the classes that the provider's weights draw on.
        widest: Has all classes with rows. It serves those that only later weights turn on.
    """
    stream = schedule.stream
    if schedule.tracks is None:
        group = _Group(layout, schedule.rules, stream, key, schedule.weights)
        return [group.from_the_start(index, rows) for index, rows in enumerate(schedule.per_sweep)]

    rules = schedule.provider_rules
    filled_places = [place for place, count in enumerate(rules.class_counts) if count]
    groups = [
        (
            _Group(layout, rules, stream, key, list(map(Fraction, rules.weights))),
            rules.class_places,
        ),
        (_Group(widest, rules, stream, derive(key, "turned on"), []), filled_places),
    ]
    per_sweep = dict(zip(schedule.places, schedule.per_sweep, strict=True))
    paces = dict(zip(schedule.places, schedule.paces, strict=True))
    passes: dict[int, Passes] = {}
    for group, places in groups:
        group.weigh([per_sweep.get(place, Fraction()) for place in places])
        for index, place in enumerate(places):
            if place in paces and place not in passes:
                passes[place] = group.going_on(index, schedule.tracks[place], paces[place])
    return [passes[place] for place in schedule.places]


class _Group:
    """The classes of one layout.

    Args:
        first_weights: Those under which the classes' passes began. Empty if none was drawn on.
    """

    def __init__(
        self,
        layout: Layout,
        rules: Rules,
        stream: Stream,
        key: int,
        first_weights: Sequence[Fraction],
    ) -> None:
        self._layout = layout
        self._rules = rules
        self._key = key
        self._lanes = stream.world_size
        self._once = rules.shuffle == "once"
        self._shares_tape = layout.in_step and bool(rules.shuffle)
        self._finds_rare = self._shares_tape and rules.wrap_examples and stream.order_version > 1
        self._first_per_sweep = cache(partial(rows_per_sweep, rules, first_weights))
        self._shared_tape = lru_cache(4)(self._spread)
        self._per_sweep: Sequence[Fraction] = ()

    def weigh(self, per_sweep: Sequence[Fraction]) -> None:
        """Say how many rows of each pool a lane takes in a sweep under the weights in force."""
        self._per_sweep = per_sweep

    def from_the_start(self, index: int, per_sweep: Fraction) -> Passes:
        """Return a class's passes in a stream whose weights and sizes have never changed."""
        pool = self._layout.pools[index]
        if not self._shares_tape:
            return passes_alone(self._layout, self._rules, pool, self._key_of(index), self._lanes)
        if index in self._first_rare.sweeps:
            return self._rare_passes(
                index, self._first_rare, per_sweep / self._first_rare.sweeps[index]
            )
        if can_keep_step(self._rules, len(pool), self._lanes, per_sweep):
            return self._in_step(index, self._lanes, per_sweep)
        return self._out_of_step(index, self._lanes)

    def going_on(self, index: int, track: Track, pace: Fraction) -> Passes:
        """Return a class's passes from its track on."""
        pool = self._layout.pools[index]
        key = self._key_of(index)
        if not self._shares_tape:
            if not (track.origin or track.legs):
                return passes_alone(self._layout, self._rules, pool, key, self._lanes)
            return Continued(
                partial(_on_own_tape, self._layout, self._rules, pool, key), track, self._lanes
            )

        if index in self._first_rare.sweeps:
            per_sweep = self._first_per_sweep(self._lanes)[index] / self._first_rare.sweeps[index]
            return Shifted(self._rare_passes(index, self._first_rare, per_sweep), track.origin)
        if index in self._rare_now.sweeps:
            # Another pace would move the class on its tape, so the pace changes only by doubling.
            lane_rows = Fraction(len(pool), self._lanes)
            rounds = self._per_sweep[index] / self._rare_now.sweeps[index] // lane_rows
            per_sweep = lane_rows * 2 ** (rounds.bit_length() - 1)
            return Shifted(self._rare_passes(index, self._rare_now, per_sweep), track.origin)
        if track.clock is None:
            return Continued(partial(self._out_of_step, index), track, self._lanes)

        def first_passes(lanes: int) -> Windowed:
            return self._in_step(index, lanes, self._first_per_sweep(lanes)[index])

        in_step_for = first_passes if self._rules.wrap_examples else None
        turn_key = key if self._once and self._rules.wrap_examples else None
        return Paced(
            partial(self._on_shared_tape, index), track, self._lanes, pace, in_step_for, turn_key
        )

    def _key_of(self, index: int) -> int:
        return derive(self._key, index)

    @cached_property
    def _first_rare(self) -> RareClasses:
        return self._find_rare(self._first_per_sweep(self._lanes))

    @cached_property
    def _rare_now(self) -> RareClasses:
        return self._find_rare(self._per_sweep)

    def _find_rare(self, per_sweep: Sequence[Fraction]) -> RareClasses:
        if not (self._finds_rare and per_sweep):
            return RareClasses(0, {}, self._layout.shuffle_window_rows)
        return find_rare(self._layout, [rows * self._lanes for rows in per_sweep])

    def _rare_passes(self, index: int, rare: RareClasses, per_sweep: Fraction) -> Passes:
        pool = self._layout.pools[index]
        n_windows = self._layout.windows(pool.stored, self._lanes, rare.share)
        if n_windows and len(pool) >= self._lanes:
            return InStep(
                pool, self._key_of(index), self._once, self._lanes, n_windows, None, per_sweep
            )
        return Whole(pool, self._key_of(index), self._once)

    def _n_windows(self, lanes: int) -> int:
        return self._layout.windows(self._layout.stored, lanes, self._first_rare.rest)

    def _spread(self, lanes: int, sweep: int) -> Rows:
        key = derive(self._key, "tape", sweep)
        return spread(len(self._layout.blocks), lanes * self._n_windows(lanes), key)

    def _places_of(self, index: int, lanes: int) -> Callable[[int], Rows]:
        blocks = self._layout.blocks.searchsorted(self._layout.pools[index].blocks)
        return lambda sweep: self._shared_tape(lanes, sweep)[blocks]

    def _in_step(self, index: int, lanes: int, per_sweep: Fraction) -> Windowed:
        pool = self._layout.pools[index]
        places = self._places_of(index, lanes)
        return InStep(
            pool, self._key_of(index), self._once, lanes, self._n_windows(lanes), places, per_sweep
        )

    def _on_shared_tape(self, index: int, lanes: int) -> Windowed:
        pool = self._layout.pools[index]
        places = self._places_of(index, lanes)
        return Windowed(
            pool, self._key_of(index), self._once, lanes, self._n_windows(lanes), places
        )

    def _out_of_step(self, index: int, lanes: int) -> Windowed:
        pool = self._layout.pools[index]
        return Windowed(pool, self._key_of(index), self._once, lanes, self._n_windows(lanes))
