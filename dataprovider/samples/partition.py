"""A stored array, cut into boxes: the runs that lie together in a file, or the cache's blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.ranges import Locator, edges_of, expand
from dataprovider.samples.like_parts import Numbering


class Slices(NamedTuple):
    """How one sample axis is cut, over all members. No slice goes beyond its member."""

    slice_of: Locator
    starts: Rows
    stops: Rows
    first_of_member: Rows  # the number of each member's first slice


class Boxes(NamedTuple):
    """Some boxes. The corners are in joint numbers, and like the lengths they are (boxes, axes)."""

    members: Rows
    corners: Rows
    lengths: Rows


class Partition:
    """Each member is cut along each axis. Its boxes are numbered in C order, member after member.

    With one axis, a box therefore has the number of its slice.

    Args:
        cuts: For each axis, the joint numbers at which a slice begins. They may repeat, and those
            that lie in no member are ignored.
    """

    def __init__(self, numbering: Numbering, cuts: Sequence[Rows]) -> None:
        self.numbering = numbering
        self.axes = [
            _slices(firsts, lengths, axis_cuts)
            for firsts, lengths, axis_cuts in zip(
                numbering.firsts.T, numbering.lengths.T, cuts, strict=True
            )
        ]
        counts = [np.diff(axis.first_of_member, append=len(axis.starts)) for axis in self.axes]
        self._counts = np.stack(counts, axis=1)
        self._first_boxes = edges_of(self._counts.prod(axis=1))

    def __len__(self) -> int:
        return int(self._first_boxes[-1])

    def box_at(self, members: Rows, slices: Sequence[Rows]) -> Rows:
        """Return the boxes that have these slices. All arguments are broadcast together."""
        within_member: Rows | int = 0
        for number, (axis, axis_slices) in enumerate(zip(self.axes, slices, strict=True)):
            within_member = within_member * self._counts[members, number]
            within_member = within_member + (axis_slices - axis.first_of_member[members])
        boxes: Rows = self._first_boxes[members] + within_member
        return boxes

    def describe(self, boxes: Rows) -> Boxes:
        members = self._first_boxes.searchsorted(boxes, "right") - 1
        within_member = boxes - self._first_boxes[members]
        corners = np.empty((len(boxes), len(self.axes)), np.int64)
        lengths = np.empty_like(corners)
        for number, axis in reversed(list(enumerate(self.axes))):
            within_member, place = np.divmod(within_member, self._counts[members, number])
            slices = axis.first_of_member[members] + place
            corners[:, number] = axis.starts[slices]
            lengths[:, number] = axis.stops[slices] - axis.starts[slices]
        return Boxes(members, corners, lengths)

    def covering(self, members: Rows, spans: Sequence[tuple[Rows, Rows]]) -> tuple[Rows, Rows]:
        """Return the boxes that hold some regions of stored rows, and the region that each is for.

        A row beyond the edge of its member counts as the row at that edge.

        Args:
            members: The member of each region.
            spans: For each axis, first and last rows, as (regions, spans). A region is every
                combination of its spans on the different axes.
        """
        regions = np.arange(len(members))
        slices: list[Rows] = []
        for number, (axis, (firsts, lasts)) in enumerate(zip(self.axes, spans, strict=True)):
            lowest = self.numbering.firsts[members, number, None]
            highest = lowest + np.maximum(self.numbering.lengths[members, number, None] - 1, 0)
            first_slices = axis.slice_of(firsts.clip(lowest, highest).ravel())
            last_slices = axis.slice_of(lasts.clip(lowest, highest).ravel())
            counts = last_slices - first_slices + 1
            axis_slices = expand(first_slices, counts)

            # Pair what has been found so far with each slice that its region has on this axis.
            in_region = counts.reshape(firsts.shape).sum(axis=1)
            repeats = in_region[regions]
            slices = [earlier.repeat(repeats) for earlier in slices]
            slices.append(axis_slices[expand(edges_of(in_region)[regions], repeats)])
            regions = regions.repeat(repeats)
        return self.box_at(members[regions], slices), regions


def _slices(firsts: Rows, lengths: Rows, cuts: Rows) -> Slices:
    ends = firsts + lengths
    cuts = cuts[cuts >= firsts[0]]
    cuts = cuts[cuts < ends[firsts.searchsorted(cuts, "right") - 1]]
    starts = np.union1d(firsts, cuts)
    members = firsts.searchsorted(starts, "right") - 1
    stops = np.minimum(np.append(starts[1:], ends[-1]), ends[members])
    slice_of = Locator(np.concatenate([[0], starts[1:], [ends[-1] + 1]]))
    return Slices(slice_of, starts, stops, starts.searchsorted(firsts))
