"""Sets of positions on the sample axes, such as the stored rows that were never written.

A region takes memory for each place at which it begins or ends, and none for each row.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Self

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.errors import DataError
from dataprovider.samples.stored import Box, Reach

_MAX_CELLS = 1 << 27


class Region(Struct, frozen=True, array_like=True, eq=False):
    """Cuts divide each axis into cells, and each cell is wholly inside or outside.

    The first and the last cell of an axis go on for ever. So a position beyond an edge of the data
    is like the row at that edge, as it is for a padded field.

    Rows 30 to 49 are `Region(cuts=([30, 50],), inside=[False, True, False])`.
    """

    cuts: tuple[np.ndarray, ...]  # for each axis, the ascending positions where a cell begins
    inside: np.ndarray  # for each cell

    @classmethod
    def uniform(cls, inside: bool, rank: int = 1) -> Self:
        """Return everything, or nothing."""
        return cls((np.empty(0, np.int64),) * rank, np.full((1,) * rank, inside))

    @classmethod
    def of_mask(cls, mask: Mask) -> Self:
        """Return the rows at which a mask with one axis, and at least one entry, is true."""
        cuts = np.flatnonzero(mask[1:] != mask[:-1]) + 1
        return cls((cuts,), mask[np.append(0, cuts)])

    @classmethod
    def outside_of(cls, starts: Rows, stops: Rows, lengths: Sequence[int]) -> "Region":
        """Return what some boxes leave uncovered of data with these lengths.

        `starts` and `stops` have the shape (boxes, axes).
        """
        rank = len(lengths)
        stops = np.minimum(stops, lengths)
        edges = []
        for axis, length in enumerate(lengths):
            edges.append(np.unique(np.concatenate([[0, length], starts[:, axis], stops[:, axis]])))
        # Each box adds 1 or -1 at its corners. Sums along all axes then count the boxes that cover
        # each cell.
        counts = np.zeros(_checked_shape([len(edges_of_axis) for edges_of_axis in edges]), np.int32)
        for sides in product((0, 1), repeat=rank):
            corners = []
            for axis, is_far_side in enumerate(sides):
                positions = stops if is_far_side else starts
                corners.append(edges[axis].searchsorted(positions[:, axis]))
            np.add.at(counts, tuple(corners), (-1) ** sum(sides))
        for axis in range(rank):
            np.cumsum(counts, axis=axis, out=counts)
        is_uncovered = counts[(slice(-1),) * rank] == 0
        return cls(
            tuple(edges_of_axis[1:-1] for edges_of_axis in edges), is_uncovered
        )._simplified()

    @classmethod
    def end_to_end(cls, regions: Sequence["Region"], starts: Sequence[int]) -> "Region":
        """Join the regions of a series' files, which begin at `starts` on the first axis."""
        rank = len(regions[0].cuts)
        other_cuts = []
        for axis in range(1, rank):
            other_cuts.append(np.unique(np.concatenate([region.cuts[axis] for region in regions])))
        cuts_of_files = []
        for region, start in zip(regions, starts, strict=True):
            cuts_of_files.append(start + np.append(0, region.cuts[0]))
        first_cuts = np.concatenate(cuts_of_files)
        _checked_shape([len(first_cuts), *(len(cuts) + 1 for cuts in other_cuts)])
        inside = np.concatenate(
            [region._on_cells([region.cuts[0], *other_cuts]) for region in regions]
        )
        return cls((first_cuts[1:], *other_cuts), inside)._simplified()

    @property
    def is_empty(self) -> bool:
        return not self.inside.any()

    @property
    def is_uniform(self) -> bool:
        return self.inside.size == 1

    def has(self, positions: Rows) -> Mask:
        """Tell which of (positions, axes) are inside. Axes beyond the region's do not count."""
        cells = tuple(
            cuts.searchsorted(positions[:, axis], "right") for axis, cuts in enumerate(self.cuts)
        )
        is_inside: Mask = self.inside[cells]
        return is_inside

    def mask_of(self, box: Box | tuple[Rows]) -> Mask:
        """Return an array of the box's shape, which is true at the positions that are inside."""
        cells = [
            cuts.searchsorted(np.asarray(axis), "right")
            for cuts, axis in zip(self.cuts, box, strict=True)
        ]
        mask: Mask = self.inside[np.ix_(*cells)]
        return mask

    def meets(self, starts: Rows, stops: Rows) -> Mask:
        """Tell which ranges of a region with one axis have a position inside."""
        cells_inside_before = np.append(0, self.inside.cumsum())
        firsts = self.cuts[0].searchsorted(starts, "right")
        lasts = self.cuts[0].searchsorted(stops - 1, "right")
        does_meet: Mask = (starts < stops) & (
            cells_inside_before[lasts + 1] > cells_inside_before[firsts]
        )
        return does_meet

    def stretches(self, length: int) -> Rows:
        """Return the stretches of the first axis with anything inside, as starts and stops."""
        edges = np.concatenate([[0], self.cuts[0].clip(0, length), [length]])
        has_any = self.inside.reshape(len(self.inside), -1).any(axis=1) & (edges[:-1] < edges[1:])
        return np.stack([edges[:-1][has_any], edges[1:][has_any]], axis=1)

    def reached_from(self, reaches: Sequence[Reach], segments: Rows | None = None) -> "Region":
        """Return the starts of the samples that have at least one stored row inside.

        Args:
            segments: As in `Part`. No sample reaches out of its own.
        """
        if segments is not None and reaches[0].moves and not self.is_uniform:
            is_inside = self.mask_of((np.arange(segments[-1]),))
            return Region.of_mask(_reached_within(is_inside, reaches[0], segments))
        region = self
        for axis, reach in enumerate(reaches):
            region = region._shifted(axis, -reach.offset)
            n_covered = 1  # rows of the window; each round doubles them
            while n_covered < reach.length:
                n_more = min(n_covered, reach.length - n_covered)
                region = region | region._shifted(axis, -n_more * reach.step)
                n_covered += n_more
        return region

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Region) or not np.array_equal(self.inside, other.inside):
            return False
        return all(map(np.array_equal, self.cuts, other.cuts))

    def __invert__(self) -> "Region":
        return Region(self.cuts, ~self.inside)

    def __or__(self, other: "Region") -> "Region":
        return self._combined(other, np.logical_or)

    def __and__(self, other: "Region") -> "Region":
        return self._combined(other, np.logical_and)

    def _shifted(self, axis: int, distance: int) -> "Region":
        cuts = list(self.cuts)
        cuts[axis] = cuts[axis] + distance
        return Region(tuple(cuts), self.inside)

    def _combined(self, other: "Region", operation: Callable[[Array, Array], Array]) -> "Region":
        cuts = [
            np.union1d(mine, theirs) for mine, theirs in zip(self.cuts, other.cuts, strict=True)
        ]
        _checked_shape([len(cuts_of_axis) + 1 for cuts_of_axis in cuts])
        return Region(
            tuple(cuts), operation(self._on_cells(cuts), other._on_cells(cuts))
        )._simplified()

    def _on_cells(self, finer_cuts: Sequence[Rows]) -> Mask:
        """Return `inside` for cuts that include the region's own."""
        cells = []
        for cuts, finer in zip(self.cuts, finer_cuts, strict=True):
            cells.append(np.append(0, cuts.searchsorted(finer, "right")))
        inside: Mask = self.inside[np.ix_(*cells)]
        return inside

    def _simplified(self) -> "Region":
        """Return the same region without the cuts at which nothing changes."""
        inside = self.inside
        needed_cuts = []
        for axis, cuts in enumerate(self.cuts):
            other_axes = tuple(other for other in range(inside.ndim) if other != axis)
            changes = np.flatnonzero(np.diff(inside, axis=axis).any(axis=other_axes))
            inside = inside.take(np.append(0, changes + 1), axis=axis)
            needed_cuts.append(cuts[changes])
        return Region(tuple(needed_cuts), inside)


def _reached_within(is_inside: Mask, reach: Reach, edges: Rows) -> Mask:
    """Tell for each start whether it reaches a row inside, when each segment pads by itself."""
    n_rows = len(is_inside)
    lengths = np.diff(edges)
    lowest = edges[:-1].repeat(lengths)
    highest = edges[1:].repeat(lengths) - 1
    firsts = np.arange(n_rows) + reach.offset
    lasts = np.arange(n_rows) + reach.last

    # A row beyond an edge is like the row at that edge.
    does_reach: Mask = (firsts < lowest) & is_inside[lowest]
    does_reach |= (lasts > highest) & is_inside[highest]

    # The window's other rows are counted with a running total over every `step`th row.
    step = reach.step
    firsts = np.maximum(firsts, lowest + (firsts - lowest) % step)
    lasts = np.minimum(lasts, highest - (highest - lasts) % step)
    padded = np.pad(is_inside, (step, -n_rows % step))
    totals_before = padded.reshape(-1, step).cumsum(axis=0).ravel()
    has_rows = firsts <= lasts
    n_before_window = totals_before[firsts[has_rows]]
    n_up_to_its_end = totals_before[lasts[has_rows] + step]
    does_reach[has_rows] |= n_up_to_its_end > n_before_window
    return does_reach


def _checked_shape(shape: list[int]) -> list[int]:
    if math.prod(shape) > _MAX_CELLS:
        raise DataError(
            f"The chunks that were never written are scattered over more than {_MAX_CELLS:,} "
            "places of a grid, which is too many to keep track of. Write the dataset with a fill "
            "value."
        )
    return shape
