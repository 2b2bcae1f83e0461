"""What the order knows of the data: its blocks, its window, and which rows are samples of which
class.

The stored rows of all files are numbered in one series, and so are their blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.ranges import Joined, Locator, Runs, edges_of, expand
from dataprovider.sizes import GIB, MIB

ShuffleWindow = int | Literal["auto", "all"]

_BLOCK_BYTES = MIB  # large enough for a disk to deliver random blocks at its full rate
_MIN_BLOCKS = 64  # in an automatic window
_USUAL_BLOCKS = 256  # a small window gets small blocks, so that it still draws on this many places
_BLOCKS_PER_CLASS = 16
_MAX_BLOCKS = 1 << 20  # blocks grow beyond this count, which bounds the tables of a pass


def block_bytes(window: ShuffleWindow, total_bytes: int, n_cursors: int) -> int:
    """The size that blocks should have, where chunks allow it.

    `n_cursors` classes share the window.
    """
    window_bytes = window if isinstance(window, int) else GIB
    usual = min(_BLOCK_BYTES, window_bytes // max(_USUAL_BLOCKS, _BLOCKS_PER_CLASS * n_cursors))
    return max(usual, min(total_bytes // _MAX_BLOCKS, window_bytes // _MIN_BLOCKS))


def rows_in_block(chunk_rows: Rows, target_rows: int) -> Rows:
    """For each file, whole chunks."""
    return np.maximum(target_rows // chunk_rows, 1) * chunk_rows


def cut_blocks(file_rows: Rows, chunk_rows: Rows, target_rows: int) -> Locator:
    """Cut each file into blocks of whole chunks."""
    block_rows = rows_in_block(chunk_rows, target_rows)
    counts = -(-file_rows // block_rows)
    file_edges = edges_of(file_rows)
    starts = np.repeat(file_edges[:-1], counts) + expand(np.zeros_like(counts), counts) * np.repeat(
        block_rows, counts
    )
    return Locator(np.append(starts, file_edges[-1]))


@dataclass(frozen=True)
class Pool:
    """Samples that are shuffled together: one class, or all of the data."""

    rows: Runs | Rows | Joined  # ascending
    blocks: Rows  # the blocks that hold any of them
    edges: Rows  # where in `rows` each of those blocks begins
    stored: int  # rows in those blocks, samples or not

    @classmethod
    def of(cls, rows: Runs | Rows, block_of: Locator) -> "Pool":
        bounds = block_of.edges
        if isinstance(rows, Runs):
            first, last = block_of(rows.starts), block_of(rows.starts + rows.lengths - 1)
            touched = expand(first, last - first + 1)
            heads = np.flatnonzero(np.diff(touched, prepend=-1))
            run = np.repeat(np.arange(len(first)), last - first + 1)[heads]
            blocks = touched[heads]
            starts = edges_of(rows.lengths)[run] + np.maximum(bounds[blocks] - rows.starts[run], 0)
        else:
            few = len(rows) < len(bounds)
            blocks = (
                np.unique(block_of(rows))
                if few
                else np.flatnonzero(np.diff(np.searchsorted(rows, bounds)))
            )
            starts = np.searchsorted(rows, bounds[blocks])
        return cls(
            rows,
            blocks,
            np.append(starts, len(rows)),
            int((bounds[blocks + 1] - bounds[blocks]).sum()),
        )

    def followed_by(self, other: "Pool") -> "Pool":
        """With the samples of `other`, which all lie in later blocks."""
        if not (len(self) and len(other)):
            return self if len(self) else other
        edges = np.append(self.edges[:-1], other.edges + len(self))
        return Pool(
            Joined(self.rows, other.rows),
            np.append(self.blocks, other.blocks),
            edges,
            self.stored + other.stored,
        )

    def __len__(self) -> int:
        return len(self.rows)


class Layout:
    """The pools, and the stored rows that each may draw on at a time.

    `pools` is one pool of all samples, or one for each weighted class. `in_step` says that classes
    are mixed within blocks, so that they must move through the same windows together. With
    `sweep_rows`, so many rows draw on all of the data, however few they are.
    """

    def __init__(
        self,
        block_of: Locator,
        pools: Sequence[Pool],
        window: ShuffleWindow,
        row_bytes: int,
        in_step: bool,
        sweep_rows: int | None = None,
    ) -> None:
        self.block_of, self.pools, self.sweep_rows = block_of, pools, sweep_rows
        block_rows = np.diff(block_of.edges)
        self.blocks = np.unique(np.concatenate([pool.blocks for pool in pools]))
        self.stored = int(block_rows[self.blocks].sum())
        self.largest_block = int(block_rows[self.blocks].max(initial=1))
        if window == "auto":
            self.shuffle_window_rows = max(GIB // row_bytes, _MIN_BLOCKS * self.largest_block)
        else:
            self.shuffle_window_rows = (
                self.stored if window == "all" else max(1, window // row_bytes)
            )
        self.windowed = self.stored > self.shuffle_window_rows
        self.in_step = in_step and self.windowed and len(pools) > 1

        sizes = [self.stored] if self.in_step else [pool.stored for pool in pools]
        share = fair_share(sizes, self.shuffle_window_rows) if self.windowed else self.stored
        self._share = share
        needs = sum(
            size if size <= share else self._reach_of(share) + 2 * self.largest_block
            for size in sizes
        )
        self.working_rows = min(self.stored, max(self.shuffle_window_rows, needs))
        """Stored rows that must be at hand for no block to be decoded twice in one window."""

    def windows(self, stored: int, lanes: int, share: int | None = None) -> int:
        """How many windows each lane of a pool has. With 0, the pool is shuffled as a whole."""
        share = self._share if share is None else share
        return 0 if stored <= share else -(-stored // (lanes * self._reach_of(share)))

    def _reach_of(self, share: int) -> int:
        """A window is cut at exact rows, so it reaches into two more blocks than it fills."""
        return max(share - 2 * self.largest_block, share // 2, 1)

    def rows_needed_at_once(self) -> int:
        """`working_rows`, or more if classes in step lie in so few blocks that each keeps one of
        its own in use.
        """
        if not self.in_step:
            return self.working_rows
        n_windows = self.windows(self.stored, 1)
        own_blocks = {int(pool.blocks[0]) for pool in self.pools if len(pool.blocks) < n_windows}
        return min(self.stored, max(self.working_rows, len(own_blocks) * self.largest_block))


def fair_share(sizes: list[int], total: int) -> int:
    """The largest equal share of `total`, when those that need less take only what they need."""
    for served, size in enumerate(sorted(sizes)):
        share = total // (len(sizes) - served)
        if size > share:
            return max(share, 1)
        total -= size
    return max(sizes)
