"""Where the rows of one stored array lie in the files, for all parts of a group."""

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.placement.groups import PartGroup
from dataprovider.files.stamps import Stamp
from dataprovider.plan.ranges import Locator, expand


class Extents:
    """Runs of rows, numbered as all the provider's rows are. No run goes beyond its part.

    Row `r` of run `k` lies in `files[file_of_run[k]]`, at the offset `shifts[k] + r * widths[k]`. The width is 0
    for a constant or a grid, so that all samples lead to its first byte.
    """

    def __init__(self, group: PartGroup, array: str, part_edges: Rows) -> None:
        encoded = [part.storage.extents[array] for part in group.parts if part.storage]
        first_rows, stamp_places, offsets = np.frombuffer(b"".join(encoded), np.int64).reshape(-1, 3).T
        members = np.cumsum(first_rows == 0) - 1
        starts = part_edges[group.numbers][members] + first_rows
        self.stops = np.minimum(np.append(starts[1:], part_edges[-1]), part_edges[group.numbers + 1][members])
        self.run_of = Locator(np.concatenate([[0], starts[1:], self.stops[-1:]]))
        stored = group.layout.arrays[array]
        self.widths = group.row_bytes(array)[members] * stored.has_row_for_each_sample
        self.shifts = offsets - starts * self.widths

        numbers: dict[Stamp, int] = {}
        stamps = (
            group.parts[member].stamps[at] for member, at in zip(members.tolist(), stamp_places.tolist(), strict=True)
        )
        self.file_of_run = np.array([numbers.setdefault(stamp, len(numbers)) for stamp in stamps], np.int64)
        self.files = list(numbers)

    def byte_ranges(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows, Rows]:
        """For these stretches of rows, each within a part: the file, the start and the stop of each piece."""
        first, last = self.run_of(starts), self.run_of(stops - 1)
        runs, counts = expand(first, last - first + 1), last - first + 1
        lows = np.maximum(starts.repeat(counts), self.run_of.edges[runs])
        highs = np.minimum(stops.repeat(counts), self.stops[runs])
        shifts, widths = self.shifts[runs], self.widths[runs]
        return self.file_of_run[runs], shifts + lows * widths, shifts + highs * widths
