"""Who lies where in the block cache. Only the coordinator has this table, and it does no I/O.

An address is a row number: a block lies at the same rows of every cached field's array.
"""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from dataprovider.array_types import Rows

ABSENT, DECODING, READY, BAD = range(4)


class CacheTable:
    def __init__(self, block_rows: Rows, capacity: int) -> None:
        self._rows = block_rows
        self.state = np.zeros(len(block_rows), np.int8)
        self.address = np.full(len(block_rows), -1, np.int64)
        self.pins = np.zeros(len(block_rows), np.int32)
        self._used_at = np.zeros(len(block_rows), np.int64)
        self._clock = 0
        self._free: list[tuple[int, int]] = []  # (start, stop), sorted, never adjacent
        self.capacity = self.free_rows = 0
        self.hits = self.misses = 0
        self.grow(capacity)

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._give_back(self.capacity, capacity)
            self.capacity = capacity

    def touch(self, blocks: Rows) -> None:
        self._clock += 1
        self._used_at[blocks] = self._clock

    def pin(self, blocks: Rows, *, partly: bool) -> tuple[Rows, Rows] | None:
        """Hold all of a read's blocks at once, making room for the absent ones.

        Returns the blocks that were pinned, and those among them that must now be decoded. If there is no room,
        returns None, unless `partly`: then the read has to do without some.
        """
        absent = self.state[blocks] == ABSENT
        held, wanted = blocks[~absent], blocks[absent]
        self.pins[held] += 1
        needed = int(self._rows[wanted].sum())
        if needed > self.free_rows and not partly and needed > self.free_rows + self._rows[self._unpinned()].sum():
            self.pins[held] -= 1
            return None
        self.touch(blocks)
        self.hits += len(held)
        self.misses += len(wanted)
        if not len(wanted):
            return held, wanted
        placed = self.claim(wanted)
        self.pins[placed] += 1
        return np.concatenate([held, placed]), placed

    def claim(self, blocks: Rows, spare_since: int | None = None) -> Rows:
        """Give absent blocks an address, as far as room can be made, and pin them until `decoded` is called.

        Blocks that were used at or after the clock time `spare_since` are not evicted for them.
        """
        victims, placed = self._victims(spare_since), []
        for block, rows in zip(blocks.tolist(), self._rows[blocks].tolist(), strict=True):
            while (address := self._take(rows)) is None and (victim := next(victims, None)) is not None:
                self._drop(victim)
            if address is not None:
                self.address[block], self.state[block] = address, DECODING
                self.pins[block] += 1
                placed.append(block)
        return np.array(placed, np.int64)

    @property
    def clock(self) -> int:
        return self._clock

    def decoded(self, blocks: Rows, failed: Rows) -> None:
        self.state[blocks] = READY
        self.state[failed] = BAD
        self.unpin(blocks)

    def unpin(self, blocks: Rows) -> None:
        self.pins[blocks] -= 1
        for block in blocks[self.state[blocks] == BAD].tolist():
            if not self.pins[block]:
                self._drop(block)

    def _unpinned(self) -> Rows:
        return np.flatnonzero((self.state == READY) & (self.pins == 0))

    def _victims(self, spare_since: int | None) -> Iterator[int]:
        blocks = self._unpinned()
        if spare_since is not None:
            blocks = blocks[self._used_at[blocks] < spare_since]
        yield from blocks[np.lexsort((self.address[blocks], self._used_at[blocks]))].tolist()

    def _drop(self, block: int) -> None:
        address = int(self.address[block])
        self.address[block], self.state[block] = -1, ABSENT
        self._give_back(address, address + int(self._rows[block]))

    def _take(self, rows: int) -> int | None:
        for index, (start, stop) in enumerate(self._free):
            if stop - start >= rows:
                self._free[index : index + 1] = [(start + rows, stop)] if stop - start > rows else []
                self.free_rows -= rows
                return start
        return None

    def _give_back(self, start: int, stop: int) -> None:
        self.free_rows += stop - start
        low = high = bisect_left(self._free, (start, stop))
        if low and self._free[low - 1][1] == start:
            low, start = low - 1, self._free[low - 1][0]
        if high < len(self._free) and self._free[high][0] == stop:
            high, stop = high + 1, self._free[high][1]
        self._free[low:high] = [(start, stop)]
