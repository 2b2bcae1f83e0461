"""How the rows of an epoch are shared among ranks and cut into batches."""

from dataclasses import dataclass

from dataprovider.errors import ConfigError
from dataprovider.plan.tape import lane_bounds


@dataclass(frozen=True)
class Deal:
    """So many rows as a stretch for each rank.

    Every batch is full, except perhaps a rank's last two.
    """

    rows: int
    world_size: int
    batch_size: int
    drop_last: bool
    even_batches: bool

    def __post_init__(self) -> None:
        if self._stretches(self.rows // self.world_size) and (
            self.batch_size == 1 or self.rows < self.world_size
        ):
            raise ConfigError(
                f"{self.rows:,} rows cannot make the same number of batches on each of "
                f"{self.world_size} ranks with "
                f"batch_size={self.batch_size}, and rows are never repeated as padding. "
                "Set drop_last=True to leave "
                "out the odd rows, or even_batches=False to let some ranks have one batch more."
            )

    def _stretches(self, rows: int) -> bool:
        """Whether a rank with `rows` must make one more batch of them, to keep up with ranks that
        have a row more.
        """
        short = rows * self.world_size < self.rows
        return self.even_batches and not self.drop_last and short and rows % self.batch_size == 0

    def share(self, rank: int) -> tuple[int, int]:
        """The start and length of a rank's stretch of the epoch."""
        return lane_bounds(self.rows, self.world_size, rank)

    def batches(self, rank: int) -> int:
        rows = self.share(rank)[1]
        if self.drop_last:
            return (self.rows // self.world_size if self.even_batches else rows) // self.batch_size
        return -(-rows // self.batch_size) + self._stretches(rows)

    def taken(self, rank: int, steps: int) -> int:
        """Rows in a rank's first `steps` batches."""
        rows, batches = self.share(rank)[1], self.batches(rank)
        if steps < batches:
            return min(steps * self.batch_size, rows - 1)
        return min(batches * self.batch_size, rows)

    def size(self, rank: int, step: int) -> int:
        return self.taken(rank, step + 1) - self.taken(rank, step)

    def sizes(self, rank: int, first: int, count: int) -> list[int]:
        full = max(0, min(count, self.full_steps - first))
        return [self.batch_size] * full + [
            self.size(rank, step) for step in range(first + full, first + count)
        ]

    @property
    def full_steps(self) -> int:
        """Steps in which every rank gets a full batch."""
        return (
            self.taken(self.world_size - 1, self.rows // self.world_size // self.batch_size)
            // self.batch_size
        )
