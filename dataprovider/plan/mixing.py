"""How many rows of each class a batch holds: a comb that rotates by the golden ratio.

Lay the class shares of a batch along a line, and count the teeth of a unit comb that fall in each. Every batch is then
within one row of every share, the totals stay on course, and no state is carried from batch to batch.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from dataprovider.array_types import Rows

_TURN, _CIRCLE = 1_134_903_170, 1_836_311_903  # consecutive Fibonacci numbers
_PHASE = _CIRCLE // 2
_WALK_UP_TO = 512  # batches; further than this, the closed form is quicker than counting
_REMEMBERED = 8


class Comb:
    """The rows of each class in every batch of one size. It remembers a few totals, only for speed."""

    def __init__(self, weights: Sequence[Fraction], batch_size: int, turns: int = 0) -> None:
        """Batch 0 finds the comb turned so often."""
        self._phase = (_PHASE + turns * _TURN) % _CIRCLE
        total = sum(weights)
        self._marks = [0] + [round(batch_size * _CIRCLE * part / total) for part in accumulate(weights)]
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


def _floor_sum(count: int, divisor: int, slope: int, intercept: int) -> int:
    """`sum((slope * j + intercept) // divisor for j in range(count))`, by Euclid's algorithm."""
    total = 0
    while count:
        total += slope // divisor * (count * (count - 1) // 2) + intercept // divisor * count
        slope, intercept = slope % divisor, intercept % divisor
        count, intercept = divmod(slope * count + intercept, divisor)
        slope, divisor = divisor, slope
    return total
