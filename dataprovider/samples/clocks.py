"""What a time variable counts by the CF conventions: a unit, since a date, in a calendar.

Two files may spell one clock differently, as in "hours since 2020-1-1" and "hour since
2020-01-01T00:00:00Z". So the text is parsed, and clocks are compared by what they mean.
"""

import re
from fractions import Fraction
from typing import NamedTuple

ELAPSED = "elapsed"
"""The calendar of times that count from no date, such as those of a simulation."""

_DAY = 86400
_SECONDS_OF_UNITS = {
    ("nanosecond", "nanosec", "nsec", "ns"): Fraction(1, 10**9),
    ("microsecond", "microsec", "usec", "us"): Fraction(1, 10**6),
    ("millisecond", "millisec", "msec", "ms"): Fraction(1, 10**3),
    ("second", "sec", "s"): Fraction(1),
    ("minute", "min"): Fraction(60),
    ("hour", "hr", "h"): Fraction(3600),
    ("day", "d"): Fraction(_DAY),
    ("week",): Fraction(7 * _DAY),
    # These two have no exact length. They are the means that UDUNITS takes, which are near enough
    # to find a gap.
    ("month",): Fraction(31556926, 12),
    ("year", "yr"): Fraction(31556926),
}
_SECONDS_OF_UNIT = {name: seconds for names, seconds in _SECONDS_OF_UNITS.items() for name in names}

# these name the same days in different ways
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")
_CALENDAR_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_FIRST_GREGORIAN_DATE = (1582, 10, 15)
_DAYS_BEFORE_MONTH = (0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334)

_DATE = re.compile(
    r"""(?P<year>-?\d+) (-(?P<month>0?[1-9]|1[0-2]) (-(?P<day>\d\d?))?)?
    ([T\s]+ (?P<hour>\d\d?) (:(?P<minute>\d\d?) (:(?P<second>\d\d?(\.\d*)?))?)?)?
    \s* (Z|UTC|GMT)? ((?P<sign>[+-]|(?<=\s)) (?P<zone_hours>\d\d?) (:?(?P<zone_minutes>\d\d))?)?""",
    re.VERBOSE | re.IGNORECASE,
)


class Clock(NamedTuple):
    """The number `n` stands for the moment `start + n * unit`, in seconds.

    Moments can be compared only between clocks with the same `calendar`. Text that is not
    understood becomes the calendar, and so agrees only with itself.
    """

    calendar: str
    start: Fraction
    unit: Fraction


def clock_of(units: object, calendar: object = None) -> Clock | None:
    """Return a variable's clock from its attributes, or None unless it counts from a date."""
    if not isinstance(units, str):
        return None
    words = re.split(r"\s+since\s+", units.strip(), maxsplit=1, flags=re.IGNORECASE)
    if len(words) < 2:
        return None
    calendar_name = calendar.strip().lower() if isinstance(calendar, str) else "standard"
    calendar_name = _CALENDAR_ALIASES.get(calendar_name, calendar_name)
    unit = seconds_in(words[0])
    start = _moment(words[1], calendar_name)
    if unit is None:
        return Clock(f"{words[0]} since {words[1]}, {calendar_name}", Fraction(0), Fraction(1))
    if start is None:
        return Clock(f"since {words[1]}, {calendar_name}", Fraction(0), unit)
    return Clock("real" if calendar_name in _REAL_CALENDARS else calendar_name, start, unit)


def stopwatch_of(units: object) -> Clock | None:
    """Return the clock of times without a date, or None unless `units` is a unit of time."""
    unit = seconds_in(units)
    if unit is None:
        return None
    return Clock(ELAPSED, Fraction(0), unit)


def seconds_in(unit: object) -> Fraction | None:
    """Return the length of a unit of time such as "hours", or None for any other unit."""
    if not isinstance(unit, str):
        return None
    name = unit.strip()
    if len(name) > 2:  # case tells short symbols apart: "S" and "mS" are no units of time
        name = name.lower().removesuffix("s")
    return _SECONDS_OF_UNIT.get(name)


def _moment(text: str, calendar: str) -> Fraction | None:
    """Return the seconds from a calendar's start to a date, or None if either is unknown."""
    date = _DATE.fullmatch(text)
    if date is None:
        return None
    days = _day_number(int(date["year"]), int(date["month"] or 1), int(date["day"] or 1), calendar)
    if days is None:
        return None
    seconds = (
        3600 * int(date["hour"] or 0)
        + 60 * int(date["minute"] or 0)
        + Fraction(date["second"] or 0)
    )
    zone_seconds = 3600 * int(date["zone_hours"] or 0) + 60 * int(date["zone_minutes"] or 0)
    if date["sign"] == "-":
        zone_seconds = -zone_seconds
    return days * _DAY + seconds - zone_seconds


def _day_number(year: int, month: int, day: int, calendar: str) -> int | None:
    """Number the days of a calendar. The real calendars give one day the same number."""
    if calendar == "360_day":
        return 360 * year + 30 * (month - 1) + day
    without_leap_days = 365 * year + _DAYS_BEFORE_MONTH[month - 1] + day
    last_february = year if month > 2 else year - 1  # the year of the last February that has ended
    if calendar == "standard":
        calendar = (
            "proleptic_gregorian" if (year, month, day) >= _FIRST_GREGORIAN_DATE else "julian"
        )
    leap_days = {
        "noleap": 0,
        "all_leap": last_february,
        "proleptic_gregorian": last_february // 4 - last_february // 100 + last_february // 400,
        "julian": last_february // 4 - 2,  # the two calendars agree in the third century
    }
    return without_leap_days + leap_days[calendar] if calendar in leap_days else None
