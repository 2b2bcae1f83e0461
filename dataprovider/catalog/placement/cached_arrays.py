"""What a cache block holds for the fields that go through the cache: each stored value once, in its smaller form."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.sources.source import TEXT
from dataprovider.sources.stored import RowKind, StoredLayout, View

BOUNDARY = np.dtype(np.uint32)
"""Of the table before a varying array's values."""

_WORTH_CONVERTING = 1.05  # rows are cached as they are delivered unless that takes more than so many times the room


@dataclass(frozen=True, kw_only=True)
class CachedArray:
    """The stored rows that the samples of one block reach: from its first plus `before` to its last plus `after`.

    So a window never leaves its block. The rows are either `fields` as they are delivered, or the kept columns of
    stored `arrays`, which are the members of a record if there are several.

    A varying array starts with a table. For each row, that has the start of each of its values, and then its shape
    if several axes vary. The end of the last value closes the table, and the values follow.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    rows: RowKind
    constant: bool
    before: tuple[int, ...]  # on each sample axis
    after: tuple[int, ...]
    short: tuple[int, ...]
    fields: tuple[str, ...]  # that draw on it
    arrays: tuple[str, ...] = ()
    on_demand: bool = False  # each row is decoded by the first read that wants it; see `MARKS`

    @property
    def has_row_for_each_sample(self) -> bool:
        return not self.constant and self.rows != "grid"

    @property
    def n_values(self) -> int:
        """In a varying row."""
        return math.prod(self.shape) if self.dtype == TEXT else 1

    @property
    def row_bytes(self) -> int:
        """Of a varying array, those in its table. Rows that differ by part count as none."""
        if self.rows == "varying":
            return BOUNDARY.itemsize * (self.n_values + (len(self.shape) if self.shape.count(-1) > 1 else 0))
        return 0 if self.rows == "by part" else math.prod(self.shape) * self.dtype.itemsize


MARKS = CachedArray(
    dtype=np.dtype(np.uint8), shape=(), rows="fixed", constant=False, before=(0,), after=(0,), short=(0,), fields=()
)
"""The last array of a block that has any on demand: for each sample, 1 once its rows of those are there."""


def cached_arrays(layout: StoredLayout, views: Mapping[str, View], most_gap: float) -> list[CachedArray]:
    """Fields share an array unless more than `most_gap` stored rows lie between those that they reach."""
    on_grid: dict[str, dict[str, View]] = {}
    for name, view in views.items():
        for term in view.terms if view.window_axes is not None else ():
            on_grid.setdefault(term.array, {})[name] = view
    found = [_reaching(layout, own, *layout.arrays[array].kept_row, (array,)) for array, own in on_grid.items()]
    for related in _sharing_arrays({name: view for name, view in views.items() if view.window_axes is None}):
        for near in _near_each_other(related, most_gap):
            as_stored, as_delivered = _as_stored(layout, near), _as_delivered(layout, near)
            fixed = as_stored.rows == "fixed"
            small = sum(each.row_bytes for each in as_delivered) <= _WORTH_CONVERTING * as_stored.row_bytes
            found += as_delivered if fixed and small else [as_stored]
    return [*found, MARKS] if any(each.on_demand for each in found) else found


def _sharing_arrays(views: Mapping[str, View]) -> list[dict[str, View]]:
    """Sets of fields, such that no stored array is used by two of them."""
    leaders: dict[str, str] = {}

    def leader_of(array: str) -> str:
        while leaders.setdefault(array, array) != array:
            array = leaders[array]
        return array

    for view in views.values():
        leader = leader_of(view.terms[0].array)
        for term in view.terms[1:]:
            leaders[leader_of(term.array)] = leader
    sets: dict[str, dict[str, View]] = {}
    for name, view in views.items():
        sets.setdefault(leader_of(view.terms[0].array), {})[name] = view
    return list(sets.values())


def _near_each_other(views: Mapping[str, View], most_gap: float) -> Iterator[dict[str, View]]:
    near: dict[str, View] = {}
    reached = -math.inf
    for name, view in sorted(views.items(), key=lambda pair: pair[1].reach.offset):
        if near and view.reach.offset - reached > most_gap:
            yield near
            near = {}
        near[name], reached = view, max(reached, view.reach.last + 1)
    yield near


def _as_stored(layout: StoredLayout, views: Mapping[str, View]) -> CachedArray:
    names = tuple({term.array: None for view in views.values() for term in view.terms})
    dtype, shape = layout.arrays[names[0]].kept_row
    if len(names) > 1:
        dtype, shape = np.dtype([(name, *layout.arrays[name].kept_row) for name in names]), ()
    return _reaching(layout, views, dtype, shape, names)


def _as_delivered(layout: StoredLayout, views: Mapping[str, View]) -> list[CachedArray]:
    alike: dict[Any, dict[str, View]] = {}
    for name, view in views.items():
        alike.setdefault((view.terms, view.stacked, view.dtype, view.shape), {})[name] = view
    return [_reaching(layout, each, dtype, shape, ()) for (_, _, dtype, shape), each in alike.items()]


def _reaching(
    layout: StoredLayout,
    views: Mapping[str, View],
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    arrays: tuple[str, ...],
) -> CachedArray:
    stored = layout.arrays[arrays[0] if arrays else next(iter(views.values())).terms[0].array]
    by_axis = list(zip(*(view.reaches for view in views.values()), strict=True))
    return CachedArray(
        dtype=dtype,
        shape=shape,
        rows=stored.rows,
        constant=stored.constant,
        before=tuple(min(reach.offset for reach in own) for own in by_axis),
        after=tuple(max(reach.last for reach in own) for own in by_axis),
        short=stored.short,
        fields=tuple(views),
        arrays=arrays,
        on_demand=stored.rows == "fixed" and all(_is_row_by_row(layout, view) for view in views.values()),
    )


def _is_row_by_row(layout: StoredLayout, view: View) -> bool:
    return not view.reach.moves and all(layout.arrays[term.array].access == "by row" for term in view.terms)
