"""The passes of a weighted class that goes on from a `Track`, after a change of weights or sizes.

A *course* is one pass as it is dealt to the ranks: its positions laid end to end, lane by lane.
When the world size changes, what the lanes have left is laid end to end and cut into new lanes. So
no row comes twice in the pass, and each rank still reads one shuffle window at a time.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.plan import progress
from dataprovider.plan.chain import Chain, Series
from dataprovider.plan.passes import Passes, Strand, Windowed
from dataprovider.plan.permutation import derive, join
from dataprovider.plan.stream import Leg, Track
from dataprovider.plan.tape import lane_bounds


class Segment(NamedTuple):
    """Consecutive positions of one lane that lie in one shuffle window."""

    strand: Strand
    first: int  # the index in the lane of its first position

    @property
    def stop(self) -> int:
        return self.first + self.strand.length


class Course(NamedTuple):
    """`size` positions of `passes`, cut into `lanes`."""

    passes: Windowed
    chain: Chain
    size: int
    lanes: int
    turn: int = 0  # a paced class takes each segment's rows from this offset on

    @classmethod
    def of_pass(cls, passes: Windowed, number: int, lanes: int, turn: int = 0) -> "Course":
        size = len(passes.pool)
        series = []
        for lane in range(min(lanes, size)):
            length = lane_bounds(size, lanes, lane)[1]
            series.append(Series(Strand(number * size + lane, length, lanes)))
        return cls(passes, Chain(series), size, lanes, turn)

    def lane_length(self, lane: int) -> int:
        return lane_bounds(self.size, self.lanes, lane)[1]

    def cut(self, lane: int, index: int, count: int) -> list[Series]:
        """Return `count` positions of a lane, from its `index` on."""
        if count <= 0:
            return []
        return self.chain.cut(lane_bounds(self.size, self.lanes, lane)[0] + index, count)

    def segment_at(self, lane: int, index: int) -> Segment:
        """Return the segment that has this position. `index` must lie within the lane."""
        start, length = lane_bounds(self.size, self.lanes, lane)
        strand, skipped = self.chain.strand_with(start + index)
        visit = self.passes.visit(strand.start + skipped * strand.step)
        before = min(index, skipped, visit.used)
        after = min(length - index, strand.length - skipped, visit.left)
        return Segment(strand.part(skipped - before, before + after), index - before)

    def dealt_again(self, left: list[Series], leg: Leg, lanes: int) -> "Course":
        return Course(self.passes, Chain(left), self.size - leg.passed, lanes)


def _lanes_of_legs(track: Track, lanes: int) -> list[int]:
    """Return the lanes of each leg of the pass under way, and last those of now."""
    return [*(leg.lanes for leg in track.legs), lanes]


class Continued(Passes):
    """A class with a tape of its own: the rest of the pass under way, and then whole passes.

    Args:
        passes_for: Gives the class's ordinary passes for a number of lanes.
    """

    def __init__(self, passes_for: Callable[[int], Windowed], track: Track, lanes: int) -> None:
        self._later = passes_for(lanes)
        super().__init__(self._later.pool)
        first_lanes, *later_lanes = _lanes_of_legs(track, lanes)
        course = Course.of_pass(passes_for(first_lanes), track.number, first_lanes)
        for leg, new_lanes in zip(track.legs, later_lanes, strict=True):
            left = []
            for lane in range(leg.lanes):
                index = progress.longest_lane(leg.passed - lane, leg.lanes)
                left += course.cut(lane, index, course.lane_length(lane) - index)
            course = course.dealt_again(left, leg, new_lanes)
        self._course = course
        self._later_shift = (track.number + 1) * len(self.pool) - course.size

    def _pieces(self, strand: Strand) -> Iterator[tuple[Passes, Strand]]:
        course = self._course
        index, lane = divmod(strand.start, course.lanes)
        count = max(0, min(strand.length, course.lane_length(lane) - index))
        for series in course.cut(lane, index, count):
            yield course.passes, series.strand
        if count < strand.length:
            later = strand.part(count, strand.length - count)
            yield self._later, later._replace(start=later.start + self._later_shift)

    def indices(self, strand: Strand) -> Rows:
        return join([passes.indices(piece) for passes, piece in self._pieces(strand)])

    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        pieces = list(self._pieces(strand))
        passes, piece = pieces[-1]
        return passes.ahead(piece, fresh or len(pieces) > 1, next_pass)


class _Stay(NamedTuple):
    """The rows that a paced class takes from one segment, from some step on."""

    passes: Windowed
    strand: Strand  # of the whole segment
    offset: int  # in it, of the row for that step
    steps: int  # until the clock leaves the segment


class Paced(Passes):
    """One of several classes that share a tape, and keep in step on it while the weights change.

    The clock says which segment a row comes from. Within the segment, the rows come one after
    another in a circle, whatever the pace. So none comes again before all of them have come.

    Args:
        passes_for: Gives the class's passes along the shared tape for a number of lanes.
        pace: The rows of the tape that the clock passes for each row that is taken.
        in_step_for: Gives the passes that the class had before the first change, if they may have
            taken more rows from a shuffle window than the clock has passed.
        turn_key: Starts each pass at another row of its segments. With `shuffle="once"`, a class
            that gives only some rows of a segment would otherwise never give the others.
    """

    def __init__(
        self,
        passes_for: Callable[[int], Windowed],
        track: Track,
        lanes: int,
        pace: Fraction,
        in_step_for: Callable[[int], Windowed] | None,
        turn_key: int | None,
    ) -> None:
        self._later = passes_for(lanes)
        super().__init__(self._later.pool)
        self._track = track
        self._lanes = lanes
        self._pace = pace
        self._in_step_for = in_step_for
        self._turn_key = turn_key
        self._later_course = lru_cache(2)(self._whole_pass)

        first_lanes, *later_lanes = _lanes_of_legs(track, lanes)
        turn = self._turn_of(track.number)
        course = Course.of_pass(passes_for(first_lanes), track.number, first_lanes, turn)
        for leg, new_lanes in zip(track.legs, later_lanes, strict=True):
            left = []
            for lane in range(leg.lanes):
                left += self._left_in_lane(course, leg, lane)
            course = course.dealt_again(left, leg, new_lanes)
        self._course = course

    def _turn_of(self, number: int) -> int:
        if self._turn_key is None:
            return 0
        return derive(self._turn_key, "turn", number)

    def _whole_pass(self, number: int) -> Course:
        return Course.of_pass(self._later, number, self._lanes, self._turn_of(number))

    def _left_in_lane(self, course: Course, leg: Leg, lane: int) -> list[Series]:
        """Return the next rows of the segment in which the leg ended, and all later segments."""
        index = progress.longest_lane(leg.passed, leg.lanes)
        length = course.lane_length(lane)
        if index >= length:
            return []
        segment = course.segment_at(lane, index)
        if leg.left_at is None:
            offset = index - leg.lag - segment.first + course.turn
        else:
            offset = self._offset_in_step(leg, lane, segment, index)
        circle = _circle(segment.strand, offset, segment.stop - index)
        return [*map(Series, circle), *course.cut(lane, segment.stop, length - segment.stop)]

    def _offset_in_step(self, leg: Leg, lane: int, segment: Segment, index: int) -> int:
        """Return where in the segment the class would have gone on without any change."""
        assert leg.left_at is not None
        if self._in_step_for is not None:
            passes = self._in_step_for(leg.lanes)
            visit = passes.visit(leg.left_at + (lane - leg.left_at) % leg.lanes)
            lane_start = lane_bounds(len(self.pool), leg.lanes, lane)[0]
            if (visit.sweep, visit.start) == (self._track.number, lane_start + segment.first):
                return visit.used
        return index - segment.first

    def _stay_at(self, position: int) -> _Stay:
        step, lane = divmod(position, self._lanes)
        clock = progress.clock_at(self._track, self._pace, self._lanes, step)
        course = self._course
        course_start = 0
        span = progress.longest_lane(course.size, self._lanes)
        if clock >= span:
            course_start = span
            span = progress.longest_lane(len(self.pool), self._lanes)
            whole_passes = (clock - course_start) // span
            course_start += whole_passes * span
            course = self._later_course(self._track.number + 1 + whole_passes)

        # A short lane stays in its last segment for the odd row, and an empty one borrows a lane.
        lane %= course.size
        length = course.lane_length(lane)
        segment = course.segment_at(lane, min(math.floor(clock) - course_start, length - 1))
        stop = span if segment.stop == length else segment.stop
        count = math.ceil((course_start + stop - clock) / self._pace)
        offset = step - course_start - segment.first + course.turn
        return _Stay(course.passes, segment.strand, offset, count)

    def indices(self, strand: Strand) -> Rows:
        pieces = []
        while strand.length:
            stay = self._stay_at(strand.start)
            count = min(stay.steps, strand.length)
            circle = _circle(stay.strand, stay.offset, min(count, stay.strand.length))
            once_round = join([stay.passes.indices(piece) for piece in circle])
            pieces.append(np.resize(once_round, count))
            strand = strand.part(count, strand.length - count)
        return join(pieces)

    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        before = strand.start - strand.step
        has_moved = (
            fresh or before < self._track.position or self._stay_at(before).steps <= strand.length
        )
        if not has_moved:
            return []
        now = self._stay_at(strand.last)
        following = self._stay_at(strand.last + now.steps * self._lanes)
        return [stay.passes.blocks_at(stay.strand.start) for stay in (now, following)]


def _circle(strand: Strand, offset: int, count: int) -> list[Strand]:
    """Return `count` positions from `offset` on, going round to the strand's start once at most."""
    offset %= strand.length
    to_the_end = min(count, strand.length - offset)
    pieces = [strand.part(offset, to_the_end)]
    if count > to_the_end:
        pieces.append(strand.part(0, count - to_the_end))
    return pieces


class Shifted(Passes):
    """Other passes, entered `shift` positions further on."""

    def __init__(self, passes: Passes, shift: int) -> None:
        super().__init__(passes.pool)
        self._passes = passes
        self._shift = shift

    def indices(self, strand: Strand) -> Rows:
        return self._passes.indices(strand._replace(start=strand.start + self._shift))

    def ahead(self, strand: Strand, fresh: bool, next_pass: bool) -> list[Rows]:
        shifted = strand._replace(start=strand.start + self._shift)
        return self._passes.ahead(shifted, fresh, next_pass)
