"""Parts that are stored alike, and the samples that a read takes from them.

Like parts are gathered together, whatever their number and their source. For that, the stored rows
of each array are numbered jointly: those of the first part come first, then those of the second.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan.ranges import Locator, edges_of
from dataprovider.samples.grid import starts_of
from dataprovider.samples.part import Part
from dataprovider.samples.stored import StoredArray, StoredLayout


class Numbering(NamedTuple):
    """The joint numbers of one stored array. Both arrays are (members, sample axes)."""

    firsts: Rows  # the number of each member's first stored row
    lengths: Rows


class LikeParts:
    """Parts with one layout. Each is a *member*, and is known by its place among them.

    Args:
        all_parts: The parts of the provider, or the tables of its joins by their numbers.
        part_numbers: The places of the members among those, ascending.
        part_edges: The number of each part's first sample, and after them the number of samples.
        on_grid: Whether the samples lie on a grid. Otherwise each starts at the row of its number.
    """

    def __init__(
        self,
        layout: StoredLayout,
        all_parts: list[Part] | dict[int, Part],
        part_numbers: Rows,
        part_edges: Rows,
        *,
        on_grid: bool,
    ) -> None:
        self.layout = layout
        self.part_numbers = part_numbers
        self.on_grid = on_grid
        self.first_samples = part_edges[part_numbers]
        self.n_samples = part_edges[part_numbers + 1] - self.first_samples
        later_members = self.first_samples[1:]
        self.member_of = Locator(np.concatenate([[0], later_members, part_edges[-1:]]))
        """Finds the member that each sample is in."""
        self._all_parts = all_parts
        self._numberings: dict[object, Numbering] = {}

    def __len__(self) -> int:
        return len(self.part_numbers)

    def __getstate__(self) -> dict[str, Any]:
        """Leave `parts` out. The list of all parts is pickled in a much quicker way of its own."""
        return {name: value for name, value in vars(self).items() if name != "parts"}

    @cached_property
    def parts(self) -> list[Part]:
        return [self._all_parts[number] for number in self.part_numbers.tolist()]

    def numbering(self, array: StoredArray) -> Numbering:
        """Return the joint numbers of an array that has a row for each start, or a constant."""
        key = (array.constant, array.short)
        if key not in self._numberings:
            self._numberings[key] = self._number(array)
        return self._numberings[key]

    def _number(self, array: StoredArray) -> Numbering:
        if array.constant:
            return Numbering(np.arange(len(self))[:, None], np.ones((len(self), 1), np.int64))
        n_axes = len(array.short)
        lengths = self.shapes[:, :n_axes] - np.array(array.short)
        return Numbering(self.first_positions[:, :n_axes], lengths)

    @cached_property
    def shapes(self) -> Rows:
        """Each member's stored rows along each sample axis, as (members, axes)."""
        if self.on_grid:
            return np.array([part.grid.shape for part in self.parts if part.grid], np.int64)
        return self.n_samples[:, None]

    @cached_property
    def first_positions(self) -> Rows:
        """The joint number of each member's first stored row on each axis, as (members, axes)."""
        if self.on_grid:
            firsts: Rows = self.shapes.cumsum(axis=0) - self.shapes
            return firsts
        # A sample then has the number of its own stored row, and no read need find its member.
        return self.first_samples[:, None]

    @cached_property
    def strides(self) -> Rows | None:
        """The stride of each member, unless none has one or it is in their grids."""
        # With segments, a stride counts from the start of each, so any row may be a sample.
        strides = np.array([part.stride if part.segments is None else 1 for part in self.parts])
        if strides.max() == 1:
            return None
        return strides

    @cached_property
    def segments(self) -> tuple[Rows, Rows] | None:
        """The first and the last stored row of each segment, in joint numbers, if there are any.

        A member that is not cut counts as one segment.
        """
        if all(part.segments is None for part in self.parts):
            return None
        firsts = []
        lasts = []
        for part, first_sample in zip(self.parts, self.first_samples.tolist(), strict=True):
            edges = np.array([0, part.n_rows]) if part.segments is None else part.segments
            firsts.append(first_sample + edges[:-1])
            lasts.append(first_sample + edges[1:] - 1)
        return np.concatenate(firsts), np.concatenate(lasts)

    @cached_property
    def _grid_numbers(self) -> Rows:
        return np.array([part.grid.numbers for part in self.parts if part.grid])

    def starts(self, members: Rows, samples: Rows) -> Rows:
        """Return where samples start, in joint numbers, as (samples, axes)."""
        if not self.on_grid:
            return samples[:, None]
        grids = self._grid_numbers
        if len(grids) > 1:
            grids = grids[members]
        within_member = starts_of(grids, samples - self.first_samples[members])
        starts: Rows = within_member + self.first_positions[members]
        return starts

    @cached_property
    def row_shapes(self) -> dict[str, Rows]:
        """For each stored array whose rows differ in shape by part, each member's shape."""
        shapes = {}
        for field, view in self.layout.views.items():
            if view.terms and self.layout.arrays[view.terms[0].array].rows == "by part":
                of_members = [part.fields[field].shape for part in self.parts]
                shapes[view.terms[0].array] = np.array(of_members, np.int64)
        return shapes

    def row_bytes(self, name: str) -> Rows:
        """Return, for each member, the bytes of a whole row of an array that does not vary."""
        array = self.layout.arrays[name]
        if array.rows == "by part":
            widths: Rows = self.row_shapes[name].prod(axis=1) * array.dtype.itemsize
            return widths
        return np.full(len(self), array.nbytes)

    def cuts(self, name: str) -> "Cuts":
        """Return the cuts of a flat array."""
        pairs = []
        for part in self.parts:
            assert part.storage
            pairs.append(np.frombuffer(part.storage.cuts[name], np.int64).reshape(-1, 2))
        lengths = np.array([member_pairs.max() for member_pairs in pairs])
        firsts = edges_of(lengths + 1)[:-1]  # The gap keeps a member without values apart.
        n_rows = np.array([len(member_pairs) for member_pairs in pairs])
        joint_pairs = np.concatenate(pairs) + firsts.repeat(n_rows)[:, None]
        numbering = Numbering(firsts[:, None], lengths[:, None])
        return Cuts(numbering, joint_pairs, edges_of(n_rows)[:-1] - self.first_samples, n_rows)


class Cuts(NamedTuple):
    """Where the samples of like parts are cut from a flat array."""

    numbering: Numbering  # of the flat array's values
    pairs: Rows  # (rows, 2): the start and the stop of each row of each member, in those numbers
    shifts: Rows  # for each member, what leads from a sample's number to its place in `pairs`
    n_rows: Rows  # of each member

    def of(self, members: Rows, samples: Rows) -> tuple[Rows, Rows]:
        """Return the start and the stop of each sample."""
        starts, stops = self.pairs[samples + self.shifts[members]].T
        return starts, stops


class Samples:
    """The samples that some like parts give to a read. It remembers what all their fields need.

    Args:
        numbers: Of the samples, among all of the provider's.
        places: Where each goes in the result. None if these are all of the read's, in order.
    """

    def __init__(self, like_parts: LikeParts, numbers: Rows, places: Rows | None = None) -> None:
        self.like_parts = like_parts
        self.numbers = numbers
        self.places = places

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def members(self) -> Rows:
        if len(self.like_parts) == 1:
            return np.zeros(len(self), np.int64)
        return self.like_parts.member_of(self.numbers)

    @cached_property
    def starts(self) -> Rows:
        """In joint numbers, as (samples, axes)."""
        return self.like_parts.starts(self.members, self.numbers)

    @cached_property
    def _first_starts(self) -> Rows:
        return np.ascontiguousarray(self.starts[:, 0])

    def rows_in(self, array: StoredArray) -> Rows:
        """Return the stored row at which each sample starts, along the first sample axis."""
        if array.constant:
            return self.members
        if self.like_parts.on_grid:
            return self._first_starts
        return self.numbers

    def bounds(self, short: tuple[int, ...]) -> tuple[Rows, Rows]:
        """Return the first and the last stored row of each sample's member, as (samples, axes).

        In a member with segments, they are those of the sample's segment.

        Args:
            short: On each axis, how much shorter the array is than its part.
        """
        if self.like_parts.segments:
            first_rows, last_rows = self.like_parts.segments
            segments = first_rows.searchsorted(self.numbers, "right") - 1
            return first_rows[segments, None], last_rows[segments, None] - short[0]
        n_axes = len(short)
        firsts = self.like_parts.first_positions[:, :n_axes]
        lasts = firsts + self.like_parts.shapes[:, :n_axes] - np.array(short) - 1
        return firsts.take(self.members, axis=0), lasts.take(self.members, axis=0)

    def only(self, chosen: Rows) -> "Samples":
        """Return those at some places among these."""
        places = chosen
        if self.places is not None:
            places = self.places.take(chosen)
        return Samples(self.like_parts, self.numbers.take(chosen), places)
