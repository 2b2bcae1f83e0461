"""How many rows of each class a batch holds: a comb that rotates by the golden ratio.

Lay the class shares of a batch along a line, and count the teeth of a unit comb that fall in each.
Every batch is then within one row of every share, the totals stay on course, and no state is
carried from batch to batch.
"""

import copy
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.permutation import derive, join, shuffles

_TURN, _CIRCLE = 1_134_903_170, 1_836_311_903  # consecutive Fibonacci numbers
_PHASE = _CIRCLE // 2
_WALK_UP_TO = 512  # batches; further than this, the closed form is quicker than counting
_REMEMBERED = 8
_LONG_ROUND = 1024  # batches; a round is only longer if it must be to hold every class
_EVERY_ROUND = 1 << 62
_MAX_ROUND_ROWS = 1 << 30  # so that a comb's marks fit in 64 bits


class ClassCounts(Protocol):
    """The rows of each class in every batch of one size."""

    def counts(self, first: int, count: int = 1) -> Rows:
        """Return the rows of each class (columns) in each of `count` batches."""

    def used(self, batches: int) -> Rows:
        """Return the rows of each class in the first `batches` batches."""


class Comb:
    """The rows of each class in every batch of one size.

    It remembers a few totals, only for speed.
    """

    def __init__(self, weights: Sequence[Fraction], batch_size: int, turns: int = 0) -> None:
        """Batch 0 finds the comb turned so often."""
        self._phase = (_PHASE + turns * _TURN) % _CIRCLE
        total = sum(weights)
        self._marks = [0] + [
            round(batch_size * _CIRCLE * part / total) for part in accumulate(weights)
        ]
        self._known: dict[int, Rows] = {0: np.zeros(len(weights), np.int64)}

    def counts(self, first: int, count: int = 1) -> Rows:
        """Rows of each class (columns) in each of `count` batches."""
        phases = (self._phase + (first % _CIRCLE + np.arange(count)) * _TURN) % _CIRCLE
        counts: Rows = np.diff((phases[:, None] + np.array(self._marks)) // _CIRCLE)
        return counts

    def used(self, batches: int) -> Rows:
        """Rows of each class in the first `batches` batches."""
        known = max(known for known in self._known if known <= batches)
        if batches - known <= _WALK_UP_TO:
            used: Rows = self._known[known] + self.counts(known, batches - known).sum(axis=0)
        else:
            sums = [_floor_sum(batches, _CIRCLE, _TURN, mark + self._phase) for mark in self._marks]
            used = np.array([high - low for low, high in pairwise(sums)])
        self._known.pop(batches, None)
        self._known[batches] = used
        if len(self._known) > _REMEMBERED:
            del self._known[next(known for known in self._known if known)]
        return used


class ShuffledComb:
    """For more classes than a batch has rows, where a plain comb would make the same few sets of
    them.

    Batches come in *rounds*, which are long enough for most classes to come up. A plain comb gives
    each class its rows in a round. The classes are then lined up in a random order, and their rows
    dealt to the round's batches in turn, like cards. So each batch is still within one row of every
    share, and the rows that were used before any batch still have a closed form.
    """

    def __init__(
        self, weights: Sequence[Fraction], batch_size: int, key: int, turns: int = 0
    ) -> None:
        """Batch 0 is the one that would otherwise have the number `turns`."""
        self._key = key
        self._turns = turns
        self._n_classes = len(weights)
        median_share = batch_size * sorted(weights)[len(weights) // 2] / sum(weights)
        for_median_class = min(
            math.ceil(1 / median_share), _LONG_ROUND, _MAX_ROUND_ROWS // batch_size
        )
        self._length = max(math.ceil(len(weights) / batch_size), for_median_class)

        line = shuffles(derive(key, "line"), self._n_classes)[0]
        self._places_on_line = np.argsort(line)
        self._rounds = Comb([weights[index] for index in line.tolist()], self._length * batch_size)
        self._n_varied_rounds = 0
        self._varied_key = key

    def varied(self, variant: int, batches: int | None = None) -> "ShuffledComb":
        """Return a comb that deals its rounds otherwise.

        With `batches`, only the rounds that end within so many batches are dealt otherwise. If the
        comb starts with a round, those batches then keep their totals.
        """
        comb = copy.copy(self)
        comb._n_varied_rounds = (
            _EVERY_ROUND if batches is None else (self._turns + batches) // self._length
        )
        comb._varied_key = derive(self._key, "variant", variant)
        return comb

    def _deal(self, first: int, count: int) -> tuple[Rows, Rows, Rows]:
        """Deal `count` rounds. Each result has a row for each of them.

        Returns:
            Where each class's rows start in the round, where they stop, and each batch's first row.
        """
        totals = self._rounds.counts(first, count)[:, self._places_on_line]
        lines = self._shuffles("classes", self._n_classes, first, count)
        stops = np.empty_like(totals)
        np.put_along_axis(stops, lines, np.take_along_axis(totals, lines, 1).cumsum(axis=1), 1)
        return stops - totals, stops, self._shuffles("batches", self._length, first, count)

    def _shuffles(self, purpose: str, size: int, first: int, count: int) -> Rows:
        """Return a permutation of `range(size)` for each of `count` rounds."""
        n_varied = min(count, max(0, self._n_varied_rounds - first))
        pieces = []
        if n_varied:
            pieces.append(shuffles(derive(self._varied_key, purpose), size, first, n_varied))
        if n_varied < count:
            pieces.append(
                shuffles(derive(self._key, purpose), size, first + n_varied, count - n_varied)
            )
        return join(pieces)

    def counts(self, first: int, count: int = 1) -> Rows:
        """Rows of each class (columns) in each of `count` batches."""
        first_round, skipped = divmod(self._turns + first, self._length)
        rounds, batches = np.divmod(skipped + np.arange(count), self._length)
        starts, stops, first_rows = self._deal(first_round, int(rounds[-1]) + 1)
        shifts = self._length - 1 - first_rows[rounds, batches][:, None]
        counts: Rows = (stops[rounds] + shifts) // self._length - (
            starts[rounds] + shifts
        ) // self._length
        return counts

    def used(self, batches: int) -> Rows:
        """Rows of each class in the first `batches` batches."""
        used: Rows = self._used_before(self._turns + batches) - self._used_before(self._turns)
        return used

    def _used_before(self, batch: int) -> Rows:
        number, n_batches = divmod(batch, self._length)
        used: Rows = self._rounds.used(number)[self._places_on_line]
        if not n_batches:
            return used
        (starts,), (stops,), (first_rows,) = self._deal(number, 1)
        # How many of the first rows that are dealt in a turn go to those batches.
        in_a_turn = np.bincount(first_rows[:n_batches] + 1, minlength=self._length + 1).cumsum()

        def dealt_before(rows: Rows) -> Rows:
            dealt: Rows = rows // self._length * n_batches + in_a_turn[rows % self._length]
            return dealt

        return used + dealt_before(stops) - dealt_before(starts)


def _floor_sum(count: int, divisor: int, slope: int, intercept: int) -> int:
    """`sum((slope * j + intercept) // divisor for j in range(count))`, by Euclid's algorithm."""
    total = 0
    while count:
        total += slope // divisor * (count * (count - 1) // 2) + intercept // divisor * count
        slope, intercept = slope % divisor, intercept % divisor
        count, intercept = divmod(slope * count + intercept, divisor)
        slope, divisor = divisor, slope
    return total
