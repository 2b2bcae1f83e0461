"""The copies that make the fields of like parts. Fields with the same stored rows share one."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.samples.stored import Columns, StoredArray, StoredLayout, Term, View
from dataprovider.sizes import KIB

_CACHE_LINE = 64  # Fetching fewer bytes than this costs as much.
_WIDE_COLUMN = KIB


class Target(NamedTuple):
    """What one field takes of the fetched rows."""

    field: str
    columns: Columns = None
    slot: int | None = None  # on the last axis of a field that stacks several terms

    @property
    def takes_all(self) -> bool:
        return self.columns is None and self.slot is None


@dataclass(frozen=True, kw_only=True, eq=False)
class Fetch:
    """For each sample, the rows of one stored array that `view` reaches."""

    name: str
    array: StoredArray
    view: View  # Only its reaches and its pad count, which all targets share.
    dtype: np.dtype[Any]  # of a row as it is fetched
    shape: tuple[int, ...]
    targets: list[Target]
    # If only some columns are fetched: where each of those equally wide pieces begins in a row.
    offsets: Rows | None = None

    @cached_property
    def is_plain(self) -> bool:
        """Whether it takes each sample's own stored row, whole, for one field."""
        is_whole = self.offsets is None and len(self.targets) == 1 and self.targets[0].takes_all
        return self.array.rows == "fixed" and is_whole and not self.view.reach.moves

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FetchPlan:
    """The fetches for some fields.

    Args:
        layout: With the stored arrays as they lie in memory.
        in_scratch: The arrays that are neither mapped nor cached.
    """

    def __init__(
        self, layout: StoredLayout, fields: Iterable[str], in_scratch: Collection[str]
    ) -> None:
        self.views = {name: layout.views[name] for name in fields}
        self.padded = [name for name, view in self.views.items() if view.pad]
        self.empty = []
        """The fields that have no values, and so no fetch."""
        fetches: dict[object, Fetch] = {}
        for field, view in self.views.items():
            if 0 in view.shape and -1 not in view.shape:
                self.empty.append(field)
                continue
            for slot, term in enumerate(view.terms):
                array = layout.arrays[term.array]
                new = Fetch(
                    name=term.array,
                    array=array,
                    view=view,
                    dtype=array.dtype,
                    shape=array.shape,
                    targets=[],
                )
                key = (term.array, view.reaches, view.pad, view.window_axes)
                target = Target(field, term.columns, slot if view.stacked else None)
                fetches.setdefault(key, new).targets.append(target)
        narrowed = [narrow for fetch in fetches.values() for narrow in _narrowed(fetch)]
        self.from_memory = [fetch for fetch in narrowed if fetch.name not in in_scratch]
        self.from_scratch = [fetch for fetch in narrowed if fetch.name in in_scratch]

    @classmethod
    def through_scratch(cls, layout: StoredLayout, fields: Iterable[str]) -> "FetchPlan":
        """Return the plan in which the source reads everything."""
        return cls(without_unwanted_columns(layout, layout.arrays), fields, layout.arrays)


def without_unwanted_columns(layout: StoredLayout, names: Collection[str]) -> StoredLayout:
    """Return the layout as a source reads it: these arrays have only their kept columns."""
    arrays = dict(layout.arrays)
    for name in names:
        dtype, shape = arrays[name].kept_row
        arrays[name] = replace(arrays[name], dtype=dtype, shape=shape, kept=None)

    views = {}
    for field, view in layout.views.items():
        terms = []
        for term in view.terms:
            if term.array in names:
                term = Term(term.array, layout.arrays[term.array].among_kept(term.columns))
            terms.append(term)
        views[field] = replace(view, terms=tuple(terms))
    return StoredLayout(arrays, views)


def _narrowed(fetch: Fetch) -> list[Fetch]:
    """Fetch each target's columns apart, if that moves far fewer bytes or spares a copy."""
    if fetch.array.rows != "fixed":
        return [fetch]
    narrow_fetches = []
    moved_bytes = 0
    all_are_wide = True
    for target in fetch.targets:
        narrow = _columns_alone(fetch, target)
        if narrow is None or narrow.offsets is None:
            return [fetch]
        narrow_fetches.append(narrow)
        moved_bytes += narrow.row_bytes + _CACHE_LINE * len(narrow.offsets)
        all_are_wide &= narrow.row_bytes >= _WIDE_COLUMN * len(narrow.offsets)
    if all_are_wide or 2 * moved_bytes <= fetch.row_bytes:
        return narrow_fetches
    return [fetch]


def _columns_alone(fetch: Fetch, target: Target) -> Fetch | None:
    """Return a fetch of a target's columns, unless they are not equally wide pieces of a row."""
    if target.columns is None:
        return None
    if isinstance(target.columns, str) and not fetch.shape and fetch.dtype.fields:
        member, offset = fetch.dtype.fields[target.columns][:2]
        dtype = member.base
        shape = member.shape
        offsets = np.array([offset])
    else:
        indices = np.asarray(target.columns)
        if indices.dtype.kind != "i":
            return None
        dtype = fetch.dtype
        shape = (*indices.shape, *fetch.shape[1:])
        offsets = indices.ravel() * (fetch.row_bytes // fetch.shape[0])
    targets = [target._replace(columns=None)]
    return dataclasses.replace(fetch, dtype=dtype, shape=shape, offsets=offsets, targets=targets)
