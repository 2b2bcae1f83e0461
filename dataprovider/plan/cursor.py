"""The one answer to "which batch comes next?".

A handle, its feed and the scheduler each keep a cursor on the same stream. They differ only in how
far ahead they are: the scheduler's is at the next batch to read, and the handle's at the next batch
to yield. A seek hands a copy from each to the next.
"""

from msgspec import Struct
from msgspec.structs import replace

from dataprovider.plan.stream import Count, Stream


class Cursor(Struct, array_like=True):
    """A place in a stream, and how far one may go on from there.

    The end of an epoch is the start of the next. A cursor that was made from a stream alone wants
    no batch.
    """

    stream: Stream = Stream(seed=0, batch_size=1, rank=0, world_size=1)
    epoch: Count = 0
    batch: Count = 0

    length: Count = 0
    """The batches in this epoch."""

    later_length: Count = 0
    """The batches in each later epoch. If that is not known yet, as with a sample store, this is 0,
    and the cursor stops at the end of this epoch."""

    limit: Count | None = None
    """How many more batches are wanted at most."""

    @property
    def place(self) -> tuple[Stream, int, int]:
        """What identifies the next batch."""
        return self.stream, self.epoch, self.batch

    @property
    def wants_more(self) -> bool:
        return self.limit != 0 and self.batch < self.length

    def wanted_in_epoch(self, at_most: int) -> int:
        """Return how many of the next `at_most` batches are wanted, and lie in this epoch."""
        count = min(at_most, self.length - self.batch)
        if self.limit is None:
            return count
        return min(count, self.limit)

    def advance(self, count: int = 1) -> None:
        """Move past `count` batches of this epoch."""
        if self.limit is not None:
            self.limit = max(0, self.limit - count)
        self.batch += count
        if self.batch >= self.length:
            self.epoch += 1
            self.batch = 0
            self.length = self.later_length

    def copy(self) -> "Cursor":
        return replace(self)
