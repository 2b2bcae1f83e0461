"""The endless order of one pool: pass after pass.

Positions count rows from the start of the first pass. Within a pass, position `p` belongs to lane
`p % lanes`, so a rank that takes every `lanes`-th position stays in one lane, while the ranks
together use up a prefix.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.layout import Pool
from dataprovider.plan.permutation import Cycle, derive, join
from dataprovider.plan.ranges import Runs
from dataprovider.plan.tape import Tape, lane_bounds, spread, window_at

_BLOCKS_AHEAD = 16  # how far a read in file order looks ahead
_AT_A_TIME = 16_384  # positions, so that the arrays on the way stay in the CPU's cache


class Strand(NamedTuple):
    """`length` positions, `step` apart."""

    start: int
    length: int
    step: int

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step

    def part(self, skip: int, length: int) -> "Strand":
        return Strand(self.start + skip * self.step, length, self.step)


class Passes(ABC):
    """Which of a pool's rows is at each position. A subclass is one way to shuffle."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    @abstractmethod
    def indices(self, strand: Strand) -> Rows:
        """The index in the pool of the row at each position."""

    @abstractmethod
    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        """Blocks worth fetching now: those of this window and the next, if the strand enters a
        window or is `fresh`.

        The next window may lie in the next pass only with `next_pass`.
        """


class InOrder(Passes):
    """No shuffle: every pass is in the order of the files."""

    def indices(self, strand: Strand) -> Rows:
        return (strand.start % len(self.pool) + np.arange(strand.length) * strand.step) % len(
            self.pool
        )

    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        size = len(self.pool)
        before, now = self.pool.edges.searchsorted(
            [(strand.start - strand.step) % size, strand.last % size], "right"
        )
        return [self.pool.blocks[now - 1 : now + _BLOCKS_AHEAD]] if fresh or before != now else []


class Whole(Passes):
    """Every pass is a shuffle of the whole pool."""

    def __init__(self, pool: Pool, key: int, once: bool) -> None:
        super().__init__(pool)
        self._cycle = Cycle(len(pool), key, repeat=once)

    def indices(self, strand: Strand) -> Rows:
        return self._cycle.take(*strand)

    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        return [self.pool.blocks] if fresh else []


class Visit(NamedTuple):
    """A position's place in a window."""

    sweep: int  # the pass, or for classes in step the sweep over the data
    start: int  # the window's stretch of the tape
    stop: int
    used: int  # rows that this visit has taken from the window before the position
    left: int  # rows that it takes from the position on
    last: bool  # whether it is the lane's last window


class Windowed(Passes):
    """Every pass has a new tape, and shuffles each of its windows. A strand's step must be `lanes`.

    Classes that share a tape are given `places`, which has the place of each of their blocks in a
    pass.
    """

    def __init__(
        self,
        pool: Pool,
        key: int,
        once: bool,
        lanes: int,
        n_windows: int,
        places: Callable[[int], Rows] | None = None,
    ) -> None:
        super().__init__(pool)
        self._shared_places = places
        self._key, self._once, self._lanes, self._n_windows = key, once, lanes, n_windows
        self._tape = lru_cache(2)(lambda sweep: Tape(pool, self._places(sweep)))
        self._window = lru_cache(2)(self._shuffled)

    def _places(self, sweep: int) -> Rows:
        if self._shared_places:
            return self._shared_places(sweep)
        return spread(
            len(self.pool.blocks), self._lanes * self._n_windows, derive(self._key, "tape", sweep)
        )

    def visit(self, position: int) -> Visit:
        sweep, offset = divmod(position, len(self.pool))
        index, lane = divmod(offset, self._lanes)
        origin, length = lane_bounds(len(self.pool), self._lanes, lane)
        start, stop = self._bounds(index, length)
        return Visit(
            sweep, origin + start, origin + stop, index - start, stop - index, stop == length
        )

    def _bounds(self, index: int, length: int) -> tuple[int, int]:
        window = window_at(index, length, self._n_windows)
        return window * length // self._n_windows, (window + 1) * length // self._n_windows

    def _stretch(self, visit: Visit) -> tuple[int, int, int]:
        return 0 if self._once else visit.sweep, visit.start, visit.stop

    def _shuffled(self, sweep: int, start: int, stop: int) -> tuple[Cycle, Runs]:
        cycle = Cycle(stop - start, derive(self._key, "window", sweep, start), repeat=self._once)
        return cycle, self._tape(sweep).stretch(start, stop)

    def indices(self, strand: Strand) -> Rows:
        pieces = []
        while strand.length:
            visit = self.visit(strand.start)
            count = min(visit.left, strand.length, _AT_A_TIME)
            cycle, stretch = self._window(*self._stretch(visit))
            pieces.append(stretch.take(cycle.take(visit.used, count)))
            strand = strand.part(count, strand.length - count)
        return join(pieces)

    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        visits = [now := self.visit(strand.last)]
        before = strand.start - strand.step
        if not fresh and before >= 0 and self.visit(before)[:3] == now[:3]:
            return []
        if next_pass or not now.last:
            visits.append(self.visit(strand.last + now.left * self._lanes))
        return [
            self._tape(sweep).blocks(start, stop)
            for sweep, start, stop in map(self._stretch, visits)
        ]

    def blocks_at(self, position: int) -> Rows:
        """Return the blocks of the shuffle window that has this position."""
        sweep, start, stop = self._stretch(self.visit(position))
        return self._tape(sweep).blocks(start, stop)


class Swept(Windowed):
    """A pass goes along its tape many times, and each visit takes the next `per_visit` rows of a
    window's shuffle.

    Random crops have so many starts that a whole training would otherwise stay in the first window.
    """

    def __init__(
        self, pool: Pool, key: int, once: bool, lanes: int, n_windows: int, per_visit: int
    ) -> None:
        super().__init__(pool, key, once, lanes, n_windows)
        self._per_visit = per_visit

    def visit(self, position: int) -> Visit:
        sweep, offset = divmod(position, len(self.pool))
        index, lane = divmod(offset, self._lanes)
        origin, length = lane_bounds(len(self.pool), self._lanes, lane)
        count, per_visit = self._n_windows, self._per_visit
        # rows of each window; a last visit takes the rest
        in_whole_visits = length // count // per_visit * per_visit
        if index < count * in_whole_visits:
            visits, within = divmod(index, per_visit)
            earlier, window = divmod(visits, count)
            used, left = earlier * per_visit + within, per_visit - within
        else:
            index, rest = index - count * in_whole_visits, length - count * in_whole_visits
            window = window_at(index, rest, count)
            used, left = (
                in_whole_visits + index - window * rest // count,
                (window + 1) * rest // count - index,
            )
        start, stop = window * length // count, (window + 1) * length // count
        return Visit(sweep, origin + start, origin + stop, used, left, False)


class InStep(Windowed):
    """One of several classes that share blocks, and so move through the windows together.

    All use the same order of blocks, given by `places`. Each cuts its own rows into equal windows,
    so every row of a class is as likely as any other. A sweep over the data takes `per_sweep` rows
    of this class from each lane: it goes round a window's rows several times if the class is rare,
    and takes only some if it is common. Without `places`, the class has a tape of its own, and only
    keeps that pace.
    """

    def __init__(
        self,
        pool: Pool,
        key: int,
        once: bool,
        lanes: int,
        n_windows: int,
        places: Callable[[int], Rows] | None,
        per_sweep: Fraction,
    ) -> None:
        super().__init__(pool, key, once, lanes, n_windows, places)
        self._per_sweep = per_sweep

    def visit(self, position: int) -> Visit:
        taken, lane = divmod(position, self._lanes)
        origin, length = lane_bounds(len(self.pool), self._lanes, lane)
        # An exact fraction: rounding here would let the classes drift apart over many epochs.
        rate = self._per_sweep / length
        sweep, index = divmod(ceil((taken + 1) / rate) - 1, length)
        start, stop = self._bounds(index, length)
        begin, end = (floor((sweep * length + edge) * rate) for edge in (start, stop))
        # With one fixed shuffle, each visit goes on from the last, or some rows of a common class
        # would never come.
        earlier = floor(sweep * (stop - start) * rate) if self._once else 0
        return Visit(
            sweep,
            origin + start,
            origin + stop,
            earlier + taken - begin,
            end - taken,
            stop == length,
        )
