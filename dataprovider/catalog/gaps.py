"""Leave out the samples that would reach across a gap in time, or out of their segment."""

from collections.abc import Sequence

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import DataError
from dataprovider.plan.ranges import expand
from dataprovider.samples.part import Part


def without_crossings(runs: Rows, parts: Sequence[Part]) -> Rows:
    """Cut the samples that cross a gap or the edge of a segment out of some runs of samples.

    Args:
        runs: As (runs, 3): a part's number, and a start and a stop among its samples. They are
            sorted by all three.

    Returns:
        The runs that are left, in the same form.
    """
    pieces = []
    n_done = 0
    for number, part in enumerate(parts):
        if not part.gaps and part.segments is None:
            continue
        first, last = runs[:, 0].searchsorted([number, number + 1])
        left = runs[first:last, 1:]
        if part.segments is not None:
            left = intersection(left, _runs_of_segments(part, part.segments))
        if part.gaps:
            left = intersection(left, _unbroken_runs(part))
        pieces += [runs[n_done:first], np.insert(left, 0, number, axis=1)]
        n_done = last
    if not pieces:
        return runs
    runs_left = np.concatenate([*pieces, runs[n_done:]])
    if len(runs) and not len(runs_left) and any(part.gaps for part in parts):
        name = next(part.name for part in parts if part.gaps)
        raise DataError(
            f"Every sample of {name} would cross a gap in its times. Use a shorter window or "
            "offset, or check that no file is missing, and that the files are listed in the order "
            "of their times."
        )
    return runs_left


def _runs_of_segments(part: Part, edges: Rows) -> Rows:
    """Return the samples of each segment, which keep as far from its edges as from the part's."""
    first, stop = part.samples or (0, part.n_rows)
    runs = np.stack([edges[:-1] + first, edges[1:] - (part.n_rows - stop)], axis=1)
    not_empty: Rows = runs[runs[:, 0] < runs[:, 1]]
    return not_empty


def _unbroken_runs(part: Part) -> Rows:
    """Return the samples whose stored rows all lie between two gaps.

    They are sorted runs, with the shape (runs, 2): a start and a stop.
    """
    gaps = np.array(part.gaps, np.int64)
    after_gaps = gaps - min(0, part.reach[0])
    before_gaps = gaps - max(0, part.reach[1])
    if part.segments is not None:
        # Only the samples of its own segment can cross a gap, and none crosses one at an edge.
        edges = part.segments
        after_gaps = np.minimum(after_gaps, edges[edges.searchsorted(gaps)])
        before_gaps = np.maximum(before_gaps, edges[edges.searchsorted(gaps, "right") - 1])
    starts = np.append(0, after_gaps)
    stops = np.append(before_gaps, part.n_stored_rows)
    runs = np.stack([starts, stops], axis=1)
    if part.grid:
        runs = np.concatenate([part.grid.runs(start, stop) for start, stop in runs.tolist()])
    runs = runs[runs[:, 0] < runs[:, 1]]
    return runs[np.argsort(runs[:, 0])]


def intersection(runs: Rows, others: Rows) -> Rows:
    """All three are (runs, 2) starts and stops, which are sorted and do not overlap."""
    firsts = others[:, 1].searchsorted(runs[:, 0], "right")
    counts = others[:, 0].searchsorted(runs[:, 1]) - firsts
    met = others[expand(firsts, counts)]
    meeting = runs.repeat(counts, axis=0)
    return np.stack(
        [np.maximum(meeting[:, 0], met[:, 0]), np.minimum(meeting[:, 1], met[:, 1])], axis=1
    )
