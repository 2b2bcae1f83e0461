"""Rare classes among labels that go beyond the shuffle window.

A class that moves in step with the others is served from its rows in the current window, however
few those are. So one that is drawn again and again, and that lies in few blocks, gets a share of
the window to itself. Together such classes take half of it at most, and the blocks that they go
through add less than one pass to a sweep over the data.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from dataprovider.plan.layout import Layout, fair_share

_MIN_DRAWS = 2  # of each row of a class in one sweep
_MIN_GAIN = 2  # times as many of its rows must be at hand as would be in step
_EXTRA_DECODING = Fraction(1, 2)  # of a pass


class RareClasses(NamedTuple):
    share: int  # the stored rows that each may draw on at a time
    # by pool: how often it goes along its own tape while the others go along theirs
    sweeps: dict[int, int]
    rest: int  # of the shuffle window, for the others


def find_rare(layout: Layout, draws: Sequence[Fraction]) -> RareClasses:
    """`draws` has the rows that one sweep takes of each pool, over all lanes."""
    pools, window = layout.pools, layout.shuffle_window_rows
    repeated = [index for index, pool in enumerate(pools) if draws[index] >= _MIN_DRAWS * len(pool)]
    repeated.sort(key=lambda index: pools[index].stored)

    def share_among(count: int) -> int:
        return fair_share([pools[index].stored for index in repeated[:count]], window // 2)

    def gains(count: int) -> bool:
        """Whether the last of so many does, and then all before it do."""
        share, stored = share_among(count), pools[repeated[count - 1]].stored
        fits = stored <= share
        return fits or (
            share >= 2 * layout.largest_block
            and share * layout.stored >= _MIN_GAIN * window * stored
        )

    count, high = 0, len(repeated)
    while count < high:
        middle = (count + high + 1) // 2
        count, high = (middle, high) if gains(middle) else (count, middle - 1)
    if not count:
        return RareClasses(0, {}, window)

    rare, share = repeated[:count], share_among(count)
    n_moving = max(1, sum(pools[index].stored > share for index in rare))
    budget = _EXTRA_DECODING * layout.stored / n_moving
    sweeps = {
        index: max(1, min(budget // pools[index].stored, draws[index] // len(pools[index])))
        for index in rare
    }
    return RareClasses(
        share, sweeps, window - sum(min(share, pools[index].stored) for index in rare)
    )
