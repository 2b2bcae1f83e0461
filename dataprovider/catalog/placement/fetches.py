"""The copies that make a group's fields. Fields that want the same stored rows share one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.placement.cached_arrays import CachedArray
from dataprovider.sizes import KIB
from dataprovider.sources.stored import Columns, RowKind, StoredArray, StoredLayout, Term, View

_CACHE_LINE = 64  # fetching fewer bytes than this costs as much
_WIDE_COLUMN = KIB


class Target(NamedTuple):
    """What one field takes of the fetched rows."""

    field: str
    columns: Columns = None
    member: str | None = None  # of a cached record of several stored arrays
    slot: int | None = None  # on the last axis of a field that stacks stored arrays


@dataclass(frozen=True, kw_only=True)
class Fetch:
    """For each sample, the stored rows that `view` names, from a mapped array (by name) or a cached one (by number)."""

    array: str | int
    rows: RowKind
    view: View  # only its reaches and its pad count
    dtype: np.dtype[Any]  # of a row as it is fetched
    shape: tuple[int, ...]
    targets: list[Target]
    offsets: Rows | None = None  # of the equally wide pieces of a stored row that are fetched, if not all of it is

    @cached_property
    def is_plain(self) -> bool:
        """Whether it takes each sample's own stored row, whole, for one field."""
        is_whole = self.offsets is None and self.targets == [Target(self.targets[0].field)]
        return self.rows == "fixed" and is_whole and not self.view.reach.moves

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def fetches_of(layout: StoredLayout, mapped: Sequence[str], cached: Sequence[CachedArray]) -> list[Fetch]:
    """For the `mapped` fields, and for all that draw on `cached`."""
    fetches: dict[Any, Fetch] = {}

    def add(array: str | int, row: StoredArray | CachedArray, target: Target) -> None:
        view = layout.views[target.field]
        new = Fetch(array=array, rows=row.rows, view=view, dtype=row.dtype, shape=row.shape, targets=[])
        fetches.setdefault((array, view.reaches, view.pad, view.window_axes), new).targets.append(target)

    for name in mapped:
        for slot, term in _slots(layout.views, name):
            add(term.array, layout.arrays[term.array], Target(name, term.columns, slot=slot))
    for number, array in enumerate(cached):
        for name in array.fields:
            if not array.arrays:
                add(number, array, Target(name))
                continue
            for slot, term in _slots(layout.views, name):
                if term.array not in array.arrays:
                    continue
                columns = layout.arrays[term.array].among_kept(term.columns)
                add(number, array, Target(name, columns, term.array if len(array.arrays) > 1 else None, slot))
    return [narrow for fetch in fetches.values() for narrow in _narrowed(fetch)]


def _slots(views: Mapping[str, View], name: str) -> list[tuple[int | None, Term]]:
    view = views[name]
    return [(slot if view.stacked else None, term) for slot, term in enumerate(view.terms)]


def _narrowed(fetch: Fetch) -> list[Fetch]:
    """A fetch of its own for each target's columns, where that moves far fewer bytes or spares a second copy."""
    if fetch.rows == "grid":
        return [fetch]
    narrow = [_columns_alone(fetch, target) for target in fetch.targets]
    found = [each for each in narrow if each is not None]
    if len(found) < len(narrow):
        return [fetch]
    counts = [len(each.offsets) for each in found if each.offsets is not None]
    wide = all(each.row_bytes >= _WIDE_COLUMN * count for each, count in zip(found, counts, strict=True))
    moved = sum(each.row_bytes for each in found) + _CACHE_LINE * sum(counts)
    return found if wide or 2 * moved <= fetch.row_bytes else [fetch]


def _columns_alone(fetch: Fetch, target: Target) -> Fetch | None:
    columns, dtype = target.columns, fetch.dtype
    if columns is None or target.member is not None:
        return None
    if isinstance(columns, str) and not fetch.shape and dtype.fields:
        member, offset = dtype.fields[columns][:2]
        dtype, shape, offsets = member.base, member.shape, np.array([offset])
    elif (indices := np.asarray(columns)).dtype.kind == "i":
        shape, offsets = (*indices.shape, *fetch.shape[1:]), indices.ravel() * (fetch.row_bytes // fetch.shape[0])
    else:
        return None
    return dataclasses.replace(
        fetch, dtype=dtype, shape=shape, offsets=offsets, targets=[target._replace(columns=None)]
    )
