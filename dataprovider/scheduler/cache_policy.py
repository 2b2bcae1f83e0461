"""Get each read's blocks into the cache: pin them all at once, have the absent ones decoded, and decode ahead."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.comm.messages import Decode
from dataprovider.scheduler.cache_table import ABSENT, DECODING, READY, CacheTable
from dataprovider.scheduler.cache_turns import CacheTurns
from dataprovider.scheduler.sizing import Sizing
from dataprovider.scheduler.watcher import Bucket
from dataprovider.sizes import MIB

# Small blocks are decoded several to a task, and more while there are so many that every reader still gets some tasks.
_MIN_TASK_BYTES, _MAX_TASK_BYTES, _TASKS_PER_READER = 2 * MIB, 16 * MIB, 4
_TASK_BLOCKS = 128
_ROOM_TO_DECODE_AHEAD = 1.5  # shuffle windows for each group of consumers
# Fresh cache pages come quicker through system calls, as huge pages or in bulk, but such calls take turns.
_MAX_READERS_FOR_PREFAULT = 4


@dataclass
class _Need:
    """The blocks of one bucket's read."""

    blocks: Rows
    ahead: Rows
    pinned: Rows | None = None


class CachePolicy:
    """Decides which blocks are decoded when. A read is let go only once all its blocks are pinned and decoded."""

    def __init__(self, block_bytes: Rows, wanted: Rows, sizing: Sizing) -> None:
        """`wanted` has all the blocks that any read may need."""
        self._wanted, self._decoded_bytes = wanted, 0
        self.settled = False
        """They are all there. None is claimed or evicted any more, so a read needs no pins."""
        self.table = CacheTable(block_bytes, sizing.cache.usual)
        self._block_bytes, self._sizing = block_bytes, sizing
        self._needs: dict[Bucket, _Need] = {}  # oldest first, like the next two
        self._unpinned: dict[Bucket, None] = {}
        self._incomplete: dict[Bucket, None] = {}  # pinned, with blocks that are being decoded
        self._has_decoded = False  # since those were last looked at
        self._ahead: dict[int, tuple[Rows, int]] = {}  # by owner: the blocks, and the cache's clock at the time
        self._ahead_stuck = False
        self._urgent: deque[Decode] = deque()
        self._decoding = 0
        self._untouched = 0 if sizing.n_readers <= _MAX_READERS_FOR_PREFAULT else 1 << 62
        self._turns = CacheTurns()
        self._roomy = True

    def add(self, bucket: Bucket, blocks: Rows, ahead: Rows) -> None:
        self._needs[bucket] = _Need(blocks, ahead)
        self._unpinned[bucket] = None

    def remove(self, bucket: Bucket) -> None:
        need = self._needs.pop(bucket, None)
        self._unpinned.pop(bucket, None)
        self._incomplete.pop(bucket, None)
        if need and need.pinned is not None:
            self.table.unpin(need.pinned)
            self._ahead_stuck = False

    def forget(self, owner: int) -> None:
        self._ahead.pop(owner, None)

    @property
    def has_waiting_reads(self) -> bool:
        return bool(self._needs) or self._turns.deadline is not None

    def settle(self) -> tuple[Rows, Rows] | None:
        """Once, as soon as all are decoded: the blocks and their addresses."""
        if (
            self.settled
            or self._decoding
            or not self._sizing.cache.total <= min(self._decoded_bytes, self.table.capacity)
        ):
            return None
        self.settled = bool((self.table.state[self._wanted] == READY).all())
        if not self.settled:
            return None
        self._ahead.clear()
        return self._wanted, self.table.address[self._wanted]

    def deadline(self) -> float | None:
        return self._turns.deadline

    def advance(self, now: float, n_places: int) -> list[tuple[Bucket, Rows]]:
        """Pin the waiting reads, oldest first. Return those whose blocks are decoded, with each block's address in the
        cache (-1 where the reader must fetch the rows itself). `n_places` groups of consumers read on their own."""
        sizes, table = self._sizing.cache, self.table
        table.grow(min(sizes.most, n_places * sizes.usual))
        windows = math.inf if table.capacity >= sizes.total else table.capacity / max(1, sizes.working)
        self._roomy = windows >= _ROOM_TO_DECODE_AHEAD * n_places
        to_check = list(self._incomplete) if self._has_decoded else []
        self._has_decoded = False
        for bucket in self._admitted(int(windows) if windows < n_places else None, now):
            if not self._pin(bucket):
                break
            to_check.append(bucket)

        supplied = []
        for bucket in to_check:
            need = self._needs[bucket]
            assert need.pinned is not None
            if not (table.state[need.pinned] == DECODING).any():
                del self._incomplete[bucket]
                self._turns.served(bucket.owner, now)
                supplied.append((bucket, table.usable_addresses(need.blocks, need.pinned)))
        return supplied

    def _admitted(self, n_seats: int | None, now: float) -> list[Bucket]:
        """The waiting reads whose turn it is. No `n_seats` means room for all."""
        if n_seats is None:
            self._turns.end()
            return list(self._unpinned)
        waiting, busy = [bucket.owner for bucket in self._unpinned], {bucket.owner for bucket in self._needs}
        owners = self._turns.admit(waiting, busy, n_seats, now)
        return [bucket for bucket in self._unpinned if bucket.owner in owners]

    def _pin(self, bucket: Bucket) -> bool:
        need = self._needs[bucket]
        # If nothing else holds the cache and there is still no room, waiting cannot help.
        alone = not self._decoding and len(self._unpinned) == len(self._needs)
        blocks = need.blocks[self.table.state[need.blocks] == READY] if self.settled else need.blocks
        if (result := self.table.pin(blocks, partly=alone)) is None:
            return False
        need.pinned, absent = result
        del self._unpinned[bucket]
        self._incomplete[bucket] = None
        while len(absent):
            count = self._task_length(absent)
            self._urgent.append(self._task(absent[:count]))
            absent = absent[count:]
        if len(need.ahead) and self._roomy and not self.settled:
            ahead = np.array(list(dict.fromkeys(need.ahead.tolist())))
            self.table.touch(ahead)
            self._ahead[bucket.owner] = ahead, self.table.clock
        return True

    def next_urgent(self) -> Decode | None:
        return self._urgent.popleft() if self._urgent else None

    def next_ahead(self) -> Decode | None:
        """Work for a reader that has none. It evicts nothing that is still to be used."""
        for owner, (blocks, clock) in list(self._ahead.items()) if self._roomy and not self._ahead_stuck else ():
            blocks = blocks[self.table.state[blocks] == ABSENT]
            if not len(blocks):
                del self._ahead[owner]
                continue
            self._ahead[owner] = blocks, clock
            if len(placed := self.table.claim(blocks[: self._task_length(blocks)], spare_since=clock)):
                return self._task(placed)
        self._ahead_stuck = bool(self._ahead)
        return None

    def _task_length(self, blocks: Rows) -> int:
        sizes = self._block_bytes[blocks[:_TASK_BLOCKS]].cumsum()
        share = int(sizes[0]) * len(blocks) // (_TASKS_PER_READER * self._sizing.n_readers)
        nbytes = _MAX_TASK_BYTES if self._sizing.fetches else min(_MAX_TASK_BYTES, max(_MIN_TASK_BYTES, share))
        return max(1, int(sizes.searchsorted(nbytes, "right")))

    def _task(self, blocks: Rows) -> Decode:
        addresses = self.table.address[blocks]
        task = Decode(blocks.tolist(), addresses.tolist(), self._untouched)
        self._untouched = max(self._untouched, int((addresses + self._block_bytes[blocks]).max()))
        self._decoding += 1
        return task

    def decoded(self, task: Decode, failed: list[int]) -> None:
        self._decoding -= 1
        self._has_decoded = True
        self._decoded_bytes += int(self._block_bytes[task.blocks].sum())
        self.table.decoded(np.array(task.blocks, np.int64), np.array(failed, np.int64))
