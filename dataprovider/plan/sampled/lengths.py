"""`LengthSampler`: each batch has rows of like length.

Lengths within about 2% of each other make a *band*, and the rows of a band come in random order. So
the batches differ from epoch to epoch, while their number depends only on the bands' sizes.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.plan.layout import Layout
from dataprovider.plan.permutation import derive
from dataprovider.plan.sampled.dealing import (
    BatchList,
    Job,
    evened,
    shuffled_and_dealt,
    with_more,
)
from dataprovider.plan.sampled.windows import (
    edges_of_windows,
    order_by,
    shuffle_each,
    tape_of,
    windows_along,
    windows_in_a_lane,
)

_BAND_WIDTH = 48  # A band's lengths differ by one part in so many.
_WHOLE_BATCH = 1 << 24  # A row counts as a fraction of this, by how many like it make a batch.
_MOST_SPARE = 50  # To keep all epochs equally long, one batch in so many may be halved.
_TRIAL_TAPES = 3
_MOST_ATTEMPTS = 8


class Bands(NamedTuple):
    """The band of each sample, and the longest length in each. The longest band comes first."""

    of_sample: Array
    lengths: Rows

    @classmethod
    def of(cls, lengths: Array) -> Self:
        distinct = np.unique(lengths)
        limits = [0]
        while limits[-1] < distinct[-1]:
            limits.append(limits[-1] + max(1, limits[-1] // _BAND_WIDTH))
        longest = np.unique(distinct[distinct.searchsorted(limits, "right").clip(1) - 1])
        of_sample = (len(longest) - 1 - longest.searchsorted(lengths)).astype(np.uint16)
        return cls(of_sample, longest[::-1].astype(np.int64))


def plan(bands: Bands, layout: Layout, job: Job) -> tuple[Array, BatchList]:
    """Return batches of `batch_size` rows."""
    batches = evened(BatchList.of_one_size(len(bands.of_sample), job), job)
    windows = windows_along(batches.n_batches, job, windows_in_a_lane(layout, job))
    edges = edges_of_windows(windows, batches.sizes)
    samples = _sorted_in_windows(tape_of(layout, job), edges, bands, job)
    return samples, _dealt(samples, batches._replace(windows=windows), bands, layout, job)


def plan_by_budget(
    bands: Bands, budget: int, is_sum: bool, layout: Layout, job: Job
) -> tuple[Array, BatchList]:
    """Return batches of as many rows as fit the budget: by their sum, or else padded."""
    cut_for = partial(_cut, bands, budget, is_sum, layout)
    cut = cut_for(job)
    if not cut.is_steady:
        cut = _of_the_usual_length(cut, cut_for, job)

    samples = _sorted_in_windows(cut.tape, cut.edges, bands, job)
    by_window = []
    for window, sizes in enumerate(cut.sizes):
        batches = BatchList.end_to_end(sizes)
        batches = BatchList(cut.edges[window] + batches.starts, sizes, batches.windows + window)
        # All ranks go from one window to the next at the same step.
        by_window.append(with_more(batches, int(cut.steps[window % len(cut.steps)]) - len(sizes)))
    batches = BatchList(*map(np.concatenate, zip(*by_window, strict=True)))
    if layout.windowed:
        # A window may have had too few rows for its steps.
        batches = with_more(batches, cut.n_steps * job.world_size - batches.n_batches)
    return samples, _dealt(samples, evened(batches, job, drops_any=True), bands, layout, job)


class _Cut(NamedTuple):
    """A tape that is cut into windows.

    Attributes:
        sizes: Of the batches of each window.
        steps: For each window of a lane, the batches that every rank is to have there.
        is_steady: Whether every other tape would take as many steps.
    """

    tape: Array
    edges: Rows
    sizes: list[Rows]
    steps: Rows
    is_steady: bool

    @property
    def n_steps(self) -> int:
        return int(self.steps.sum())


def _cut(bands: Bands, budget: int, is_sum: bool, layout: Layout, job: Job) -> _Cut:
    tape = tape_of(layout, job)
    n_in_a_lane = windows_in_a_lane(layout, job)
    rows_that_fit = np.minimum(job.batch_size, budget // np.maximum(bands.lengths, 1))
    edges = np.array([0, len(tape)])
    n_steady = 0
    if n_in_a_lane:
        # The windows are cut so that they make equally many batches.
        n_windows = n_in_a_lane * job.world_size
        totals = (-(-_WHOLE_BATCH // rows_that_fit)).take(bands.of_sample.take(tape))
        np.cumsum(totals, out=totals)
        wanted = [number * int(totals[-1]) // n_windows for number in range(n_windows + 1)]
        edges = totals.searchsorted(wanted, "right")
        n_steady = _steady_count(int(totals[-1]) // n_windows, rows_that_fit)

    sizes = []
    for start, stop in pairwise(edges.tolist()):
        counts = np.bincount(bands.of_sample.take(tape[start:stop]))
        sizes.append(_sizes_within(budget, is_sum, job.batch_size, bands.lengths, counts))
    by_rank = np.array([*map(len, sizes)]).reshape(-1, max(1, n_in_a_lane))
    steps = by_rank.max(axis=0).clip(n_steady)
    return _Cut(tape, edges, sizes, steps, is_steady=bool(n_steady) or not n_in_a_lane)


def _of_the_usual_length(cut: _Cut, cut_for: Callable[[Job], _Cut], job: Job) -> _Cut:
    """Return a cut with as many steps as every other epoch has.

    That number is the most that a few fixed tapes take. A tape that takes more is drawn again, and
    one that takes fewer has some of its batches halved.
    """
    trials = [job._replace(key=derive(0, "trial", number)) for number in range(_TRIAL_TAPES)]
    n_steps = max(cut_for(trial).n_steps for trial in trials)
    attempts = [job._replace(key=derive(job.key, "again", n)) for n in range(_MOST_ATTEMPTS)]
    others = iter([*attempts, *trials])  # The trials are sure to fit.
    while cut.n_steps > n_steps:
        cut = cut_for(next(others))
    n_windows = len(cut.steps)
    spare_before = np.arange(n_windows + 1) * (n_steps - cut.n_steps) // n_windows
    return cut._replace(steps=cut.steps + np.diff(spare_before))


def _steady_count(share_of_window: int, rows_that_fit: Rows) -> int:
    """Return a number of batches that no window of any epoch exceeds, or 0 if that is wasteful.

    Trainers such as Lightning's ask for the length of an epoch only once. A window has more
    batches than its rows' shares add up to, because a batch's longest row sets its size. That adds
    less than the logarithm of the ratio of the largest size to the smallest.
    """
    n_spare = 3 + (int(rows_that_fit.max()) // int(rows_that_fit.min())).bit_length() * 7 // 10
    n_batches = share_of_window // _WHOLE_BATCH + 1
    if n_spare * _MOST_SPARE > n_batches:
        return 0
    return n_batches + n_spare


def _sorted_in_windows(tape: Array, edges: Rows, bands: Bands, job: Job) -> Array:
    """Sort each window by band, in place."""
    shuffle_each(tape, edges, derive(job.key, "windows"))
    for start, stop in pairwise(edges.tolist()):
        window = tape[start:stop]
        window[:] = window.take(order_by(bands.of_sample.take(window)))
    return tape


def _sizes_within(budget: int, is_sum: bool, most_rows: int, lengths: Rows, counts: Rows) -> Rows:
    """Return the sizes of the batches for so many rows of each band, from the longest band on."""
    sizes = []
    repeats = []
    n_open = 0  # the rows of a batch that may take more from the next band
    open_cost = 0
    padded_length = 0
    for band in np.flatnonzero(counts).tolist():
        length = max(1, int(lengths[band]))
        count = int(counts[band])
        if n_open:
            row_cost = length if is_sum else padded_length
            n_added = min(count, most_rows - n_open, (budget - open_cost) // row_cost)
            n_open += n_added
            open_cost += n_added * row_cost
            count -= n_added
            if not count:
                continue
            sizes.append(n_open)
            repeats.append(1)
        size = min(most_rows, budget // length)
        sizes.append(size)
        repeats.append(count // size)
        n_open = count % size
        open_cost = n_open * length
        padded_length = length
    if n_open:
        sizes.append(n_open)
        repeats.append(1)
    return np.array(sizes, np.int64).repeat(np.array(repeats, np.int64))


def _dealt(samples: Array, batches: BatchList, bands: Bands, layout: Layout, job: Job) -> BatchList:
    costs = bands.lengths[bands.of_sample[samples[batches.starts]]] * batches.sizes
    if not layout.windowed:
        # With one window, any batch can go to any rank, so neighbours in cost make a step.
        lanes = np.empty(batches.n_batches, np.int64)
        lanes[np.argsort(costs, kind="stable")] = np.arange(batches.n_batches) % job.world_size
        batches = batches._replace(windows=lanes)
    return shuffled_and_dealt(batches, job, costs)
