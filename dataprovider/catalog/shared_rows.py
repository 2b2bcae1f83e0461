"""Refuse rows that two sources deliver under different classes.

That happens when the glob `cat*` finds the caterpillars too.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.classes import Classes
from dataprovider.catalog.part_table import PartTable
from dataprovider.errors import ConfigError
from dataprovider.files.paths import identity_of_file
from dataprovider.fingerprint import fingerprint_of
from dataprovider.samples.part import Part
from dataprovider.sources.source import Source

_UNSEEN = -1
_SLAB = 1 << 20  # rows that are compared at a time


class _Reading(NamedTuple):
    """One file or group, as one source reads it."""

    name: str
    source: int
    first_row: int  # among all rows of the provider
    n_rows: int


def refuse_rows_in_two_classes(
    sources: Sequence[Source], table: PartTable, classes: Classes
) -> None:
    """Raise if a sample has two classes.

    Sources may share a file, as long as their fields, splits or filters keep their samples apart.
    """
    with_classes = [
        source for source in sources if source.class_name is not None or source.label is not None
    ]
    if len(with_classes) < 2:
        return
    readings_by_file: dict[object, list[_Reading]] = {}
    for key, reading in _readings(sources, table):
        readings_by_file.setdefault(key, []).append(reading)
    shared = [readings for readings in readings_by_file.values() if len(readings) > 1]
    if not shared:
        return

    class_rules = [(source.class_name, fingerprint_of(source.label)) for source in sources]
    for readings in shared:
        if len({class_rules[reading.source] for reading in readings}) > 1:
            for first in range(0, readings[0].n_rows, _SLAB):
                _compare(
                    readings, range(first, min(readings[0].n_rows, first + _SLAB)), table, classes
                )


def _readings(sources: Sequence[Source], table: PartTable) -> Iterator[tuple[object, _Reading]]:
    """Yield each reading with a key. Under one key, rows of one number are the same sample."""
    what_is_read = [source._what_is_read() for source in sources]
    identity_of = cache(identity_of_file)
    next_row = 0
    for number, part in zip(table.source_of, table.parts, strict=True):
        first_row = next_row
        next_row += part.n_rows
        if what_is_read[number] is None or not part.stamps or not part.n_rows:
            continue
        members = part.members or ((part.name, 0),)
        if part.grid:
            members = ((part.name, 0),)  # Its samples are not numbered file by file.
        stops = [start for _, start in members[1:]] + [part.n_rows]
        for (name, start), stop in zip(members, stops, strict=True):
            path, _, group = name.partition("::")
            scope = part.stamps[0].scope  # One URL may lead to another file for another user.
            reading = _Reading(name, number, first_row + start, stop - start)
            samples = (what_is_read[number], scope, part.grid, stop - start)
            for place in _places(part, path, group, identity_of):
                yield (samples, place), reading


def _places(
    part: Part, path: str, group: str, identity_of: Callable[[str], object]
) -> Iterator[object]:
    """Yield where a file or group of a part lies: by its name, and by where its links lead."""
    file = identity_of(path)
    if part.members:
        yield file, group, ()
        return
    files = [identity_of(stamp.path) for stamp in part.stamps]
    yield file, group, tuple(other for other in files if other != file)
    if part.group_address:
        holder_path, offset = part.group_address
        holder = identity_of(holder_path or path)
        yield holder, offset, tuple(other for other in files if other not in (file, holder))


def _compare(readings: Sequence[_Reading], rows: range, table: PartTable, classes: Classes) -> None:
    """Raise if one of these rows of the file is a sample of two classes."""
    place_of_row = np.full(len(rows), _UNSEEN, np.int64)
    for reading in readings:
        first_row = reading.first_row + rows.start
        samples = _samples_between(table, first_row, first_row + len(rows))
        places = table.class_places(samples)
        samples = samples[places >= 0] - first_row
        places = places[places >= 0]
        earlier = place_of_row[samples]
        differing = np.flatnonzero((earlier != _UNSEEN) & (earlier != places))
        if len(differing):
            at = differing[0]
            raise ConfigError(
                f"{reading.name}, row {rows[samples[at]]:,}, is in two classes: "
                f"{classes.names[earlier[at]]!r} and {classes.names[places[at]]!r}. Narrow the "
                "sources' paths so that only one matches this file, or give each class its own "
                "rows with filter_function={class: function}."
            )
        place_of_row[samples] = places


def _samples_between(table: PartTable, start: int, stop: int) -> Rows:
    pieces = []
    for samples in table.samples:
        low, high = samples.searchsorted(np.array([start, stop])).tolist()
        pieces.append(samples.take(np.arange(low, high)))
    return np.concatenate(pieces)
