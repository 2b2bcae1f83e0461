"""The samples that one group of parts gives to a read."""

from functools import cached_property

from dataprovider.array_types import Rows
from dataprovider.plan.ranges import Locator
from dataprovider.sources.stored import View


class Samples:
    """Each is named by its row among all the provider's rows.

    Args:
        places: Where each goes among the rows of the read. None if these are all of them, in order.
    """

    def __init__(self, rows: Rows, places: Rows | None, part_of: Locator) -> None:
        self.rows, self.places, self._part_of = rows, places, part_of
        self.cache_runs: Rows | None = None
        """What `CacheReader.run_of` has found, which all cached arrays share."""
        self.starts: Rows | None = None
        """On a grid, likewise: where each one starts, as (samples, axes)."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def column(self) -> Rows:
        """The rows, as (samples, 1)."""
        return self.rows[:, None]

    @cached_property
    def parts(self) -> Rows:
        return self._part_of(self.rows)

    @cached_property
    def origins(self) -> Rows:
        """The first row of each one's part."""
        return self._part_of.edges.take(self.parts)

    def bounds(self, view: View) -> tuple[Rows, Rows]:
        """The first and the last stored row that a view has in each one's part."""
        return self.origins, self._part_of.edges.take(self.parts + 1) - (1 + view.short[0])

    def only(self, chosen: Rows) -> "Samples":
        """Those at some places among these."""
        places = chosen if self.places is None else self.places.take(chosen)
        return Samples(self.rows.take(chosen), places, self._part_of)
