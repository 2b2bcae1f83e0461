"""A list of batches, and how each rank comes to have equally many of them."""

from typing import NamedTuple, Self

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import ConfigError
from dataprovider.plan.permutation import derive, hashes
from dataprovider.plan.ranges import edges_of, expand


class Job(NamedTuple):
    """All that a plan depends on, beside the data."""

    key: int  # of all that is random in this epoch
    batch_size: int
    world_size: int
    drop_last: bool
    even_batches: bool


class BatchList(NamedTuple):
    """Batches, each of which is a stretch of one array of samples.

    Once they are dealt, batch `i` goes to rank `i % world_size`.

    Attributes:
        windows: The shuffle window of each batch. They are numbered lane by lane.
    """

    starts: Rows
    sizes: Rows
    windows: Rows

    @classmethod
    def end_to_end(cls, sizes: Rows) -> Self:
        return cls(edges_of(sizes)[:-1], sizes, np.zeros(len(sizes), np.int64))

    @classmethod
    def of_one_size(cls, n_rows: int, job: Job) -> Self:
        """Cut rows into full batches, and a short one unless that is dropped."""
        n_full, rest = divmod(n_rows, job.batch_size)
        sizes = np.full(n_full, job.batch_size)
        if rest and not job.drop_last:
            sizes = np.append(sizes, rest)
        return cls.end_to_end(sizes)

    @property
    def n_batches(self) -> int:
        return len(self.sizes)

    def at(self, places: Rows | slice) -> "BatchList":
        return BatchList(self.starts[places], self.sizes[places], self.windows[places])

    def places_of_rows(self) -> Rows:
        """Return where the samples of all batches lie in their array, batch after batch."""
        return expand(self.starts, self.sizes)


def with_more(batches: BatchList, n_more: int) -> BatchList:
    """Halve the largest batches, the last ones first, until there are `n_more` or none is left."""
    while n_more > 0 and (batches.sizes > 1).any():
        largest_first = np.argsort(batches.sizes, kind="stable")[::-1]
        chosen = largest_first[: min(n_more, int((batches.sizes > 1).sum()))]
        n_pieces = np.ones(batches.n_batches, np.int64)
        n_pieces[chosen] = 2
        first_halves = edges_of(n_pieces)[chosen]
        batches = batches.at(np.arange(batches.n_batches).repeat(n_pieces))
        second_sizes = batches.sizes[first_halves] // 2
        batches.sizes[first_halves] -= second_sizes
        batches.sizes[first_halves + 1] = second_sizes
        batches.starts[first_halves + 1] += batches.sizes[first_halves]
        n_more -= len(chosen)
    return batches


def evened(batches: BatchList, job: Job, *, drops_any: bool = False) -> BatchList:
    """Return a multiple of `world_size` batches, if all ranks must have the same number.

    Args:
        drops_any: With `drop_last`, the batches that are left out are drawn at random. Otherwise
            they are the last ones, which is fair only if the batches are in no special order.
    """
    n_over = batches.n_batches % job.world_size
    if not (job.even_batches and n_over):
        return batches
    if job.drop_last:
        if not drops_any:
            return batches.at(slice(batches.n_batches - n_over))
        tickets = hashes(derive(job.key, "dropped"), 0, batches.n_batches)
        return batches.at(np.sort(np.argsort(tickets)[n_over:]))

    halved = with_more(batches, job.world_size - n_over)
    if halved.n_batches % job.world_size:
        raise ConfigError(
            f"The sampler's {int(batches.sizes.sum()):,} rows cannot make the same number of "
            f"batches on each of {job.world_size} ranks, and rows are never repeated as padding. "
            "Set drop_last=True to leave out the odd batches, or even_batches=False to let some "
            "ranks have one batch more."
        )
    return halved


def lanes_of(n_batches: int, world_size: int) -> tuple[Rows, Rows]:
    """Cut a list into a stretch for each rank. Return the rank and the step of each batch."""
    lengths = np.full(world_size, n_batches // world_size)
    lengths[: n_batches % world_size] += 1
    return np.arange(world_size).repeat(lengths), expand(np.zeros_like(lengths), lengths)


def dealt_by_lanes(batches: BatchList, world_size: int) -> BatchList:
    """Give each rank one stretch of a list, so that it needs only the blocks of that stretch."""
    ranks, steps = lanes_of(batches.n_batches, world_size)
    order = np.empty(batches.n_batches, np.int64)
    order[steps * world_size + ranks] = np.arange(batches.n_batches)
    return batches.at(order)


def shuffled_and_dealt(batches: BatchList, job: Job, costs: Rows | None = None) -> BatchList:
    """Shuffle the batches of each window, and give each rank its lane.

    Args:
        costs: With these, the ranks' batches at one step are of like cost, as far as their
            windows have equally many.
    """
    tickets = hashes(derive(job.key, "batches"), 0, batches.n_batches)
    if costs is not None:
        # Every rank sorts its batches by cost, and then shuffles them in the same way.
        batches = batches.at(np.lexsort((costs, batches.windows)))
        _, steps = lanes_of(batches.n_batches, job.world_size)
        tickets = tickets[steps]
    return dealt_by_lanes(batches.at(np.lexsort((tickets, batches.windows))), job.world_size)
