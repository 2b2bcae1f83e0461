"""Questions about ranges that may overlap. Each range is a start and a stop, and none is empty."""

import numpy as np

from dataprovider.array_types import Mask, Rows


def owners_overlap(starts: Rows, stops: Rows, owners: Rows) -> bool:
    """Return whether two ranges that have different owners share a number."""
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    stops = stops[order]
    owners = owners[order]

    # It is enough to compare each range with the earlier one that reaches furthest. If it meets
    # another earlier range, that one has met the furthest too, and was compared with it.
    furthest_stop = np.maximum.accumulate(stops)
    record_holders = np.where(stops == furthest_stop, np.arange(len(stops)), 0)
    furthest_owner = owners[np.maximum.accumulate(record_holders)]
    meets_furthest = starts[1:] < furthest_stop[:-1]
    return bool((meets_furthest & (owners[1:] != furthest_owner[:-1])).any())


def meets_any(starts: Rows, stops: Rows, other_starts: Rows, other_stops: Rows) -> Mask:
    """Return, for each range, whether it shares a number with any of the other ranges."""
    n_begun = np.sort(other_starts).searchsorted(stops, "left")
    n_ended = np.sort(other_stops).searchsorted(starts, "right")
    meets: Mask = n_begun > n_ended
    return meets
