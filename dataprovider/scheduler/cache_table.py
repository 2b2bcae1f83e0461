"""Which block lies where in the cache."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.scheduler.free_space import FreeSpace

ABSENT, DECODING, READY, BAD = range(4)

_USES_IN_AN_ENTRY = 1024  # which bounds what one eviction looks at
_STALE_SHARE = 4  # the list of uses is tidied when it has so many for each block that it could be about


class CacheTable:
    """A block that is pinned keeps its address. The others are evicted in the order of their last use.

    No call looks at more blocks than it is given or evicts, on average, however many the data or the cache has.
    """

    def __init__(self, sizes: Rows, capacity: int) -> None:
        self._sizes = sizes
        self.state = np.zeros(len(sizes), np.int8)
        self.address = np.full(len(sizes), -1, np.int64)
        self.pins = np.zeros(len(sizes), np.int32)
        self.free = FreeSpace()
        self.capacity = self.clock = self.hits = self.misses = 0
        self._pinned_bytes = self._n_cached = 0
        self._used_at = np.zeros(len(sizes), np.int64)
        # Oldest first: a time, and blocks that were used then. A block that was used again is stale here.
        self._uses: OrderedDict[int, tuple[int, Rows]] = OrderedDict()
        self._n_uses = self._n_entries = 0
        self.grow(capacity)

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.free.give_back(self.capacity, capacity)
            self.capacity = capacity

    def touch(self, blocks: Rows) -> None:
        """Note a use of distinct blocks."""
        self.clock += 1
        cached = blocks[self.state[blocks] != ABSENT]
        self._used_at[cached] = self.clock
        for start in range(0, len(cached), _USES_IN_AN_ENTRY):
            self._uses[self._n_entries] = self.clock, cached[start : start + _USES_IN_AN_ENTRY]
            self._n_entries += 1
        self._n_uses += len(cached)
        if self._n_uses > _STALE_SHARE * (self._n_cached + 64):
            for key in list(self._uses):
                self._tidy(key)

    def pin(self, blocks: Rows, *, partly: bool) -> tuple[Rows, Rows] | None:
        """Hold all of a read's blocks at once, making room for the absent ones.

        Returns the blocks that were pinned, and those among them that must now be decoded. If there is no room,
        returns None, unless `partly`: then the read has to do without some.
        """
        absent = self.state[blocks] == ABSENT
        held, wanted = blocks[~absent], blocks[absent]
        if not partly and self._sizes[blocks[self.pins[blocks] == 0]].sum() > self.capacity - self._pinned_bytes:
            return None
        self._add_pins(held)
        self.touch(held)
        self.hits += len(held)
        self.misses += len(wanted)
        if not len(wanted):
            return held, wanted
        placed = self.claim(wanted)
        self._add_pins(placed)
        return np.concatenate([held, placed]), placed

    def claim(self, blocks: Rows, spare_since: int | None = None) -> Rows:
        """Give absent blocks an address, as far as room can be made, and pin them until `decoded` is called.

        Blocks that were used at or after the clock time `spare_since` are not evicted for them.
        """
        victims, found = self._victims(self.clock + 1 if spare_since is None else spare_since), []
        for block, size in zip(blocks.tolist(), self._sizes[blocks].tolist(), strict=True):
            while (address := self.free.take(size)) is None and (victim := next(victims, None)) is not None:
                self._drop(victim)
            if address is not None:
                self.address[block] = address
                found.append(block)
        placed = np.array(found, np.int64)
        self.state[placed] = DECODING
        self._n_cached += len(placed)
        self._add_pins(placed)
        self.touch(placed)
        return placed

    def decoded(self, blocks: Rows, failed: Rows) -> None:
        self.state[blocks] = READY
        self.state[failed] = BAD
        self.unpin(blocks)

    def unpin(self, blocks: Rows) -> None:
        self.pins[blocks] -= 1
        released = blocks[self.pins[blocks] == 0]
        self._pinned_bytes -= int(self._sizes[released].sum())
        for block in released[self.state[released] == BAD].tolist():
            self._drop(block)

    def usable_addresses(self, blocks: Rows, pinned: Rows) -> Rows:
        """For a read that holds `pinned` of its `blocks`: each one's address, or -1 where it must do without."""
        usable = self.state[blocks] == READY
        if len(pinned) < len(blocks):
            usable &= np.isin(blocks, pinned)
        return np.where(usable, self.address[blocks], -1)

    def _add_pins(self, blocks: Rows) -> None:
        self._pinned_bytes += int(self._sizes[blocks[self.pins[blocks] == 0]].sum())
        self.pins[blocks] += 1

    def _victims(self, used_before: int) -> Iterator[int]:
        """Blocks that were used together go in the order of their addresses, so that their holes join."""
        n_passed = 0  # entries that still have a pinned block
        while key_and_use := next(itertools.islice(self._uses.items(), n_passed, None), None):
            key, (time, _) = key_and_use
            if time >= used_before:
                return
            blocks = self._tidy(key)
            unpinned = blocks[self.pins[blocks] == 0]
            yield from unpinned[np.argsort(self.address[unpinned])].tolist()
            if len(blocks) and len(self._tidy(key)):
                n_passed += 1

    def _tidy(self, key: int) -> Rows:
        """The blocks of an entry that are still cached, and were not used again. The rest are forgotten."""
        time, blocks = self._uses[key]
        current: Rows = blocks[self._used_at[blocks] == time]
        self._n_uses -= len(blocks) - len(current)
        if len(current):
            self._uses[key] = time, current
        else:
            del self._uses[key]
        return current

    def _drop(self, block: int) -> None:
        address = int(self.address[block])
        self.address[block], self.state[block], self._used_at[block] = -1, ABSENT, 0
        self._n_cached -= 1
        self.free.give_back(address, address + int(self._sizes[block]))
