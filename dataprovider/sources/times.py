"""The times of a file: whether they count as those of other files do, and where they have gaps.

No sample may reach across a gap, since its rows would not follow each other.

Within a file, a gap is a step that is much longer than the usual one, or that does not go forward. That is judged only
where most steps are alike: the times of events have no usual step, and so no gaps. Between two files of a series, a gap
is a step that is much longer than any that is no gap within the files, or that does not go forward.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array, Mask
from dataprovider.errors import DataError
from dataprovider.sources.clocks import Clock, clock_of, seconds_in

_LONGEST_STEP = 1.5  # times the usual one
_ALIKE = 0.11  # the share by which steps may differ and still be alike, as those from month to month do


class TimeUnits(Struct, frozen=True, array_like=True):
    """What the numbers of a field of times, or of durations, count in one file."""

    subject: str  # the field, as a message calls it
    meaning: str  # equal for all spellings of the same units
    spelling: str


def units_of(subject: str, units: str | None, calendar: str | None) -> TimeUnits | None:
    """Return the units of a variable with these attributes, or None unless they are units of time."""
    meaning = clock_of(units, calendar) or seconds_in(units)
    if meaning is None:
        return None
    spelling = f"{units!r} ({calendar})" if calendar else repr(units)
    return TimeUnits(subject, str(meaning), spelling)


def conflicts(files: Iterable[tuple[str, Sequence[TimeUnits]]]) -> list[DataError]:
    """Return an error for each file whose times count differently from those of the first that has the field."""
    first_by_subject: dict[str, tuple[str, TimeUnits]] = {}
    errors = []
    for name, all_units in files:
        for units in all_units:
            first_name, first_units = first_by_subject.setdefault(units.subject, (name, units))
            if units.meaning != first_units.meaning:
                errors.append(
                    DataError(
                        f"{name}: the times of {units.subject} are in {units.spelling}, but in {first_units.spelling} "
                        f"in {first_name}, so equal numbers would mean different times. Write the files with the same "
                        "units, or take the stored numbers with Field(unpack=False), and each row's units with "
                        "Field(attribute='units')."
                    )
                )
    return errors


class Times(Struct, frozen=True, array_like=True):
    """What a series needs to know of the times in one of its files. Moments and steps are in seconds."""

    calendar: str  # as in `Clock`
    first: float
    last: float
    longest_step: float  # among those that are no gaps; negative if times fall, and 0 for a single time


def look_at(clock: Clock, numbers: Array) -> tuple[Times, tuple[int, ...]]:
    """Describe the times of one file, and list the rows that come right after a gap.

    Args:
        numbers: One for each stored row, with NaN where it is missing.
    """
    if numbers.dtype.kind == "u":
        numbers = numbers.astype(np.int64)  # so that a step can be negative
    steps = np.diff(numbers).astype(np.float64) * float(clock.unit)
    direction = -1 if np.count_nonzero(steps < 0) > len(steps) / 2 else 1
    steps *= direction
    is_gap = _gaps_among(steps)
    longest_step = direction * float(steps[~is_gap].max(initial=0))
    first = float(clock.start) + float(numbers[0]) * float(clock.unit)
    last = float(clock.start) + float(numbers[-1]) * float(clock.unit)
    rows_after_gaps = np.flatnonzero(is_gap) + 1
    return Times(clock.calendar, first, last, longest_step), tuple(rows_after_gaps.tolist())


def gaps_between(files: Sequence[tuple[str, Times | None]]) -> list[int]:
    """Return the places of those files of a series whose times do not go on from the file before.

    Args:
        files: The name and the times of each, in order.
    """
    steps_by_place = {}
    for place, ((name_before, before), (name, after)) in enumerate(pairwise(files), start=1):
        if before is None or after is None:
            continue
        if before.calendar != after.calendar:
            raise DataError(
                f"{name} cannot be one series with {name_before}: their times have calendars or units that cannot be "
                "compared, so a window might cross a gap. Give the files the same ones, or each a source of its own."
            )
        steps_by_place[place] = after.first - before.last
    steps = np.array(list(steps_by_place.values()))
    longest_step = max((times.longest_step for _, times in files if times), key=abs, default=0)
    if longest_step == 0:  # each file has a single time, so the steps between files are all that there are
        is_gap = _gaps_among(steps) | (steps <= 0)
    else:
        ratios = steps / longest_step
        is_gap = ~((ratios > 0) & (ratios <= _LONGEST_STEP))
    return [place for place, gap in zip(steps_by_place, is_gap.tolist(), strict=True) if gap]


def _gaps_among(steps: Array) -> Mask:
    """A step to or from a missing time is always a gap."""
    is_unknown = np.isnan(steps)
    known_steps = np.sort(steps[~is_unknown])
    if not len(known_steps):
        return is_unknown
    usual = known_steps[(len(known_steps) - 1) // 2]
    n_usual = np.count_nonzero(np.abs(known_steps - usual) <= _ALIKE * usual)
    if usual <= 0 or n_usual < len(known_steps) / 2:
        return is_unknown
    is_long = steps > _LONGEST_STEP * usual
    is_gap: Mask = is_unknown | (steps <= 0) | (is_long & ~_in_a_row_of_three(steps))
    return is_gap


def _in_a_row_of_three(steps: Array) -> Mask:
    """Three or more like steps in a row are a new pace, as when a forecast goes from every hour to every third."""
    is_like_next = np.abs(np.diff(steps)) <= _ALIKE * np.abs(steps[:-1])
    firsts = np.flatnonzero(is_like_next[:-1] & is_like_next[1:])
    in_a_row = np.zeros(len(steps), bool)
    for distance in range(3):
        in_a_row[firsts + distance] = True
    return in_a_row
