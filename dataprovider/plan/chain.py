"""Strands laid end to end, in memory and time that do not grow with the passes of an epoch."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

from dataprovider.plan.passes import Strand


class Series(NamedTuple):
    """A strand that comes `times` times, each time `period` positions further on."""

    strand: Strand
    times: int = 1
    period: int = 0

    def strand_at(self, index: int) -> Strand:
        return self.strand._replace(start=self.strand.start + index * self.period)

    def cut(self, start: int, stop: int) -> list["Series"]:
        """The end of one strand, whole ones, and the beginning of another, as far as the range has
        them.
        """
        length, found = self.strand.length, []
        while start < stop:
            index, skip = divmod(start, length)
            count = min(length - skip, stop - start)
            times = (stop - start) // length if count == length else 1
            found.append(Series(self.strand_at(index).part(skip, count), times, self.period))
            start += count * times
        return found


class Chain:
    def __init__(self, series: list[Series]) -> None:
        self._series = series
        self._edges = list(
            accumulate((each.strand.length * each.times for each in series), initial=0)
        )

    def strand_with(self, position: int) -> tuple[Strand, int]:
        """Return the strand with this position of the chain, and the positions before it there."""
        index = bisect_right(self._edges, position) - 1
        series = self._series[index]
        repeat, skipped = divmod(position - self._edges[index], series.strand.length)
        return series.strand_at(repeat), skipped

    def cut(self, skip: int, length: int) -> list[Series]:
        """`length` of the positions, after the first `skip`."""
        found, edges, stop = [], self._edges, skip + length
        for index in range(
            bisect_right(edges, skip) - 1, min(len(self._series), bisect_left(edges, stop))
        ):
            found += self._series[index].cut(
                max(0, skip - edges[index]), min(stop, edges[index + 1]) - edges[index]
            )
        return found
