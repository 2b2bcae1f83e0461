"""One pass over data that is larger than the window.

The blocks of a pool are laid end to end in a random order: the *tape*. It is cut at exact rows into
one *lane* for each rank, and each lane into equal windows, whose rows are shuffled. So a rank
decodes only its own share.
"""

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.layout import Pool
from dataprovider.plan.permutation import derive, hashes, shuffles
from dataprovider.plan.ranges import Runs, edges_of


def spread(n_blocks: int, n_windows: int, key: int) -> Rows:
    """A place on the tape for each block, such that every window draws evenly on the whole data.

    Each run of `n_windows` neighbouring blocks gives one to each window. Files are often sorted by
    class, and a plain shuffle of the blocks would leave the class shares of a window to chance.
    """
    n_windows = min(n_windows, n_blocks)
    phase = derive(key, "phase") % n_windows
    runs = -(-(phase + n_blocks) // n_windows)
    window = shuffles(derive(key, "deal"), n_windows, 0, runs).ravel()[phase : phase + n_blocks]
    within = hashes(derive(key, "within"), 0, n_blocks) >> np.uint64(32)
    places: Rows = (window << 32) | within.astype(np.int64)
    return places


def lane_bounds(size: int, lanes: int, lane: int) -> tuple[int, int]:
    """The start and length of one of `lanes` nearly equal stretches of `size` rows.

    The longer ones come first.
    """
    length, longer = divmod(size, lanes)
    return lane * length + min(lane, longer), length + (lane < longer)


def window_at(index: int, length: int, n_windows: int) -> int:
    """The window that holds row `index` of a lane, where window `k` starts at `k * length //
    n_windows`.
    """
    return ((index + 1) * n_windows - 1) // length


class Tape:
    """A pool's blocks in the order of `places`, addressed by row."""

    def __init__(self, pool: Pool, places: Rows) -> None:
        self._pool = pool
        self._order = np.argsort(places, kind="stable")
        self._edges = edges_of(np.diff(pool.edges)[self._order])

    def _span(self, start: int, stop: int) -> slice:
        return slice(
            int(self._edges.searchsorted(start, "right")) - 1, int(self._edges.searchsorted(stop))
        )

    def stretch(self, start: int, stop: int) -> Runs:
        """The positions in the pool that lie on this stretch."""
        span = self._span(start, stop)
        begins, ends = self._edges[:-1][span], self._edges[1:][span]
        skipped = np.maximum(start - begins, 0)
        return Runs(
            self._pool.edges[self._order[span]] + skipped, np.minimum(ends, stop) - begins - skipped
        )

    def blocks(self, start: int, stop: int) -> Rows:
        return self._pool.blocks[self._order[self._span(start, stop)]]
