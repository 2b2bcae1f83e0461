"""How far each weighted class has come, worked out from counts alone so that a handle can do it.

When the weights, the batch size or the world size change, every class goes on from its `Track`.
What that takes depends on how the class is shuffled:

- "whole": the class is shuffled as a whole, or not at all. The count of its rows says everything.
- "tape": the class has a tape of its own, with a lane for each rank. At another world size, what
  is left of the pass is dealt into new lanes, and a `Leg` records how far the old lanes came.
- "paced": the classes share one tape, and must stay at the same place on it however many rows
  each gives. So a track also has a `clock`, which moves at a pace that depends on the weights.

`courses.py` turns the tracks into rows.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from msgspec.structs import replace

from dataprovider.plan.stream import Leg, Progress, Rules, Track

_CLOCK_SLACK = 8  # rows by which a class may lead or lag, since batches round its share


def progress_of(rules: Rules, tracks: Sequence[Track]) -> Progress:
    return Progress(tuple(tracks), _checksum_of_counts(rules))


def tracks_of(rules: Rules, progress: Progress) -> list[Track]:
    """Return a track for each class, by its place among the names.

    A sample store's classes can change size between epochs. Their passes are then other ones, so
    only the counts of rows are kept.
    """
    n_classes = len(rules.class_counts)
    if len(progress.tracks) != n_classes:
        taken = [0] * n_classes
    elif progress.counts_checksum != _checksum_of_counts(rules):
        taken = [track.taken for track in progress.tracks]
    else:
        return list(progress.tracks)

    unused_number = sum(taken)  # no pass so far has had a higher one
    tracks = []
    for place, n_taken in enumerate(taken):
        if rules.mode_of(place) == "paced":
            tracks.append(Track(n_taken, clock=0.0, origin=n_taken, number=unused_number))
        else:
            tracks.append(Track(n_taken))
    return tracks


def _checksum_of_counts(rules: Rules) -> int:
    return zlib.crc32(np.array(rules.class_counts, "<i8").tobytes())


def longest_lane(n_rows: int, lanes: int) -> int:
    return -(-n_rows // lanes)


def rows_dealt(track: Track, size: int) -> int:
    """Return the rows that the pass under way had left when its latest leg ended."""
    return size - sum(leg.passed for leg in track.legs)


def rows_at_hand(track: Track, size: int, lanes: int) -> int:
    """Return how many more rows a class of `size` rows can give before its pass ends."""
    if track.clock is None:
        return max(0, rows_dealt(track, size) - track.position)
    in_each_lane = rows_dealt(track, size) // lanes - math.ceil(track.clock)
    return max(0, in_each_lane * lanes - track.position % lanes)


def clock_at(track: Track, pace: Fraction, lanes: int, step: int) -> Fraction:
    """Return a paced class's place on the tape when each lane has given `step` rows in this leg."""
    assert track.clock is not None
    return Fraction(track.clock) + (step - track.position // lanes) * pace


def advance(track: Track, n_rows: int, pace: Fraction, lanes: int) -> Track:
    """Return the track after `n_rows` more rows, counted over all ranks."""
    moved = replace(track, taken=track.taken + n_rows)
    if track.clock is None:
        return moved
    clock = clock_at(track, pace, lanes, moved.position // lanes)
    return replace(moved, clock=_rounded_up(clock))


def first_paced_track(n_taken: int, size: int, lanes: int, per_sweep: Fraction) -> Track:
    """Return the track of a class that has been `InStep` until now, and gave `n_taken` rows."""
    if not n_taken:
        return Track(clock=0.0)
    sweeps = longest_lane(n_taken, lanes) / per_sweep
    number = math.ceil(sweeps) - 1
    passed_in_lane = math.ceil((sweeps - number) * longest_lane(size, lanes))
    leg = Leg(lanes, min(size, passed_in_lane * lanes), left_at=n_taken)
    return Track(n_taken, clock=0.0, origin=n_taken, number=number, legs=(leg,))


def end_leg(track: Track, size: int, lanes: int, pace: Fraction) -> Track:
    """Return the track with which a class goes on when the job stops having `lanes` ranks."""
    dealt = rows_dealt(track, size)
    if track.clock is None:
        passed = track.position
        lag = 0
        first_pass = dealt
        later_pass = size
        clock = None
    else:
        step = longest_lane(track.position, lanes)
        index = math.floor(clock_at(track, pace, lanes, step))
        passed = index * lanes
        lag = index - step
        first_pass = longest_lane(dealt, lanes) * lanes
        later_pass = longest_lane(size, lanes) * lanes
        clock = 0.0

    number = track.number
    legs = track.legs
    if passed > first_pass:
        whole_passes = (passed - first_pass - 1) // later_pass
        passed -= first_pass + whole_passes * later_pass
        number += 1 + whole_passes
        legs = ()
        dealt = size
    if passed and dealt:
        legs += (Leg(lanes, min(passed, dealt), lag),)
    return Track(track.taken, clock, origin=track.taken, number=number, legs=legs)


def bring_in_step(
    tracks: Sequence[Track], rules: Rules, lanes: int, per_sweep: Mapping[int, Fraction]
) -> list[Track]:
    """Move the clocks of all paced classes to one place on the tape, such as those of weight 0.

    `per_sweep` has the rows that each drawn class has been giving in a sweep, by place. The class
    that is both large and often drawn has the finest clock, and leads. Without `wrap_examples` no
    clock is put back, since that would repeat rows.
    """
    sizes = rules.class_counts
    drawn = [place for place in per_sweep if tracks[place].clock is not None]
    if not drawn:
        return list(tracks)
    leader = max(drawn, key=lambda place: min(per_sweep[place] * lanes, sizes[place]))
    first_pass, later_pass = _lane_lengths(tracks[leader], sizes[leader], lanes)
    sweeps = tracks[leader].number + 1 + ((tracks[leader].clock or 0) - first_pass) / later_pass

    in_step = []
    for track, size in zip(tracks, sizes, strict=True):
        if track.clock is None:
            in_step.append(track)
            continue
        first_pass, later_pass = _lane_lengths(track, size, lanes)
        target = first_pass + (sweeps - track.number - 1) * later_pass
        slack = min(_CLOCK_SLACK, later_pass)
        clock = max(track.clock, target - slack)
        if rules.wrap_examples:
            clock = max(0.0, min(clock, target + slack))
        in_step.append(replace(track, clock=clock))
    return in_step


def _lane_lengths(track: Track, size: int, lanes: int) -> tuple[int, int]:
    """Return the longest lane of the rest of the pass under way, and that of each later pass."""
    return longest_lane(rows_dealt(track, size), lanes), longest_lane(size, lanes)


def _rounded_up(value: Fraction) -> float:
    nearest = float(value)
    if nearest < value:
        return math.nextafter(nearest, math.inf)
    return nearest
