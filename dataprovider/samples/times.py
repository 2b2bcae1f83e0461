"""The times of a file: whether they count as those of other files do, and where they have gaps.

No sample may reach across a gap, since its rows would not follow each other.

A gap is a step that is much longer than the usual one, or that does not go forward. That is judged
in each file, and again over a whole series, but only where most steps are alike: the times of
events have no usual step. Between two files of a series, a step is also a gap if it is much longer
than any that is no gap within the files.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array, Mask
from dataprovider.errors import DataError
from dataprovider.samples.clocks import ELAPSED, Clock, clock_of, seconds_in

_LONGEST_STEP = 1.5  # times the usual one
# the share by which steps may differ and still be alike, as those from month to month do
_ALIKE = 0.11
# the share by which nearly all steps may differ, if times are noted by an unsteady clock
_UNSTEADY = 0.5
_FEW_STEPS = 8


class TimeUnits(Struct, frozen=True, array_like=True):
    """What the numbers of a field of times, or of durations, count in one file."""

    subject: str  # the field, as a message calls it
    meaning: str  # equal for all spellings of the same units
    spelling: str


def units_of(subject: str, units: str | None, calendar: str | None) -> TimeUnits | None:
    """Return a variable's units from its attributes, or None unless they are units of time."""
    meaning = clock_of(units, calendar) or seconds_in(units)
    if meaning is None:
        return None
    spelling = f"{units!r} ({calendar})" if calendar else repr(units)
    return TimeUnits(subject, str(meaning), spelling)


def conflicts(files: Iterable[tuple[str, Sequence[TimeUnits]]]) -> list[DataError]:
    """Return an error for each file whose times count unlike the first file's with that field."""
    first_by_subject: dict[str, tuple[str, TimeUnits]] = {}
    errors = []
    for name, all_units in files:
        for units in all_units:
            first_name, first_units = first_by_subject.setdefault(units.subject, (name, units))
            if units.meaning != first_units.meaning:
                errors.append(
                    DataError(
                        f"{name}: the times of {units.subject} are in {units.spelling}, but in "
                        f"{first_units.spelling} in {first_name}, so equal numbers would mean "
                        "different times. Write the files with the same units, or take the stored "
                        "numbers with Field(unpack=False), and each row's units with "
                        "Field(attribute='units')."
                    )
                )
    return errors


class Times(Struct, frozen=True, array_like=True):
    """What a series needs to know of one file's times. Moments and steps are in seconds."""

    calendar: str  # as in `Clock`
    first: float
    last: float
    # among those that are no gaps; negative if times fall, and 0 for a single time
    longest_step: float
    # all its steps, if they are too few for the file to be judged alone
    few_steps: tuple[float, ...] | None
    resolution: float  # the distance between two times that the file's type can tell apart


def look_at(
    clock: Clock, numbers: Array, stored_type: np.dtype[Any]
) -> tuple[Times, tuple[int, ...]]:
    """Describe the times of one file, and list the rows that come right after a gap.

    Args:
        numbers: One for each stored row, with NaN where it is missing.
        stored_type: The type that the file keeps them in.
    """
    unit = float(clock.unit)
    resolution = 0.0
    if stored_type.kind == "f":
        largest = np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
        resolution = float(np.spacing(stored_type.type(largest))) * unit
    if numbers.dtype.kind in "iu":
        # so that a step can be negative, or longer than the type's numbers
        numbers = numbers.astype(np.int64)
    steps = np.diff(numbers).astype(np.float64) * unit
    few_steps = tuple(steps.tolist()) if len(steps) <= _FEW_STEPS else None
    direction = -1 if np.count_nonzero(steps < 0) > len(steps) / 2 else 1
    steps *= direction
    is_gap = _gaps_among(steps, resolution)
    longest_step = direction * float(steps[~is_gap].max(initial=0))
    first = float(clock.start) + float(numbers[0]) * unit
    last = float(clock.start) + float(numbers[-1]) * unit
    rows_after_gaps = np.flatnonzero(is_gap) + 1
    return Times(clock.calendar, first, last, longest_step, few_steps, resolution), tuple(
        rows_after_gaps.tolist()
    )


class _Step(NamedTuple):
    """From one time of a series to the next."""

    seconds: float
    row: int | None  # the one that it leads to; None if it only stands for the pace of a long file
    is_between_files: bool = False


def gaps_of_series(files: Sequence[tuple[str, int, Times | None]]) -> list[int]:
    """Return the rows of a series that come right after a gap which no file shows by itself.

    Such a gap lies between two files, or in a file with so few times that only the others tell the
    usual step.

    Args:
        files: The name, the first row and the times of each, in order.
    """
    steps = list(_steps_of_series(files))
    if not steps:
        return []
    all_times = [times for _, _, times in files if times]
    longest_step = max((times.longest_step for times in all_times), key=abs)
    seconds = np.array([step.seconds for step in steps])
    if longest_step < 0:
        seconds = -seconds
    is_gap = _gaps_among(seconds, max(times.resolution for times in all_times))

    is_between_files = np.array([step.is_between_files for step in steps])
    is_gap |= is_between_files & (seconds <= 0)
    longest_within_files = seconds[~is_gap & ~is_between_files].max(initial=0)
    if longest_within_files > 0:
        is_gap |= is_between_files & (seconds > _LONGEST_STEP * longest_within_files)
    return [step.row for step in compress(steps, is_gap.tolist()) if step.row is not None]


def _steps_of_series(files: Sequence[tuple[str, int, Times | None]]) -> Iterator[_Step]:
    name_before = ""
    before = None
    for name, first_row, times in files:
        if before and times and _share_a_clock(name_before, before, name, times):
            yield _Step(times.first - before.last, first_row, is_between_files=True)
        if times and times.few_steps is not None:
            for row, seconds in enumerate(times.few_steps, start=first_row + 1):
                yield _Step(seconds, row)
        elif times:
            yield from [_Step(times.longest_step, None)] * _FEW_STEPS
        name_before = name
        before = times


def _share_a_clock(name_before: str, before: Times, name: str, after: Times) -> bool:
    """Return whether a file's times can be compared with those of the file before.

    Dates that cannot be compared are an error.
    """
    if ELAPSED in (before.calendar, after.calendar):
        # Durations that begin again are counted from each file's own start, and tell nothing of
        # what lies between.
        return before.calendar == after.calendar and after.first > before.first
    if before.calendar != after.calendar:
        raise DataError(
            f"{name} cannot be one series with {name_before}: their times have calendars or units "
            "that cannot be compared, so a window might cross a gap. Give the files the same "
            "ones, or each a source of its own."
        )
    return True


def _gaps_among(steps: Array, resolution: float) -> Mask:
    """A step to or from a missing time is always a gap."""
    is_unknown = np.isnan(steps)
    known_steps = np.sort(steps[~is_unknown])
    if not len(known_steps):
        return is_unknown
    usual = known_steps[(len(known_steps) - 1) // 2]
    deviations = np.abs(known_steps - usual)
    is_exact = np.mean(deviations <= _ALIKE * usual) >= 0.5
    is_unsteady = np.mean(deviations <= _UNSTEADY * usual) >= 0.8
    if usual <= 0 or not (is_exact or is_unsteady):
        return is_unknown

    # Coarse floats round equal steps to neighbouring multiples of their resolution, which may be 0
    # and 1.
    is_only_rounded = (steps >= 0) & (np.abs(steps - usual) < 1.5 * resolution)
    is_long = (steps > _LONGEST_STEP * usual) & ~_in_a_row_of_three(steps)
    is_gap: Mask = is_unknown | ((is_long | (steps <= 0)) & ~is_only_rounded)
    return is_gap


def _in_a_row_of_three(steps: Array) -> Mask:
    """Tell which steps are among three or more like ones in a row.

    That is a new pace, as when a forecast goes from every hour to every third.
    """
    is_like_next = np.abs(np.diff(steps)) <= _ALIKE * np.abs(steps[:-1])
    firsts = np.flatnonzero(is_like_next[:-1] & is_like_next[1:])
    in_a_row = np.zeros(len(steps), bool)
    for distance in range(3):
        in_a_row[firsts + distance] = True
    return in_a_row
