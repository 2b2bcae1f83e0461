"""The one place that says which fields pay for their room in the cache."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal

import numpy as np

from dataprovider.catalog.placement.groups import PartGroup
from dataprovider.files import maps
from dataprovider.sizes import KIB
from dataprovider.sources.stored import Term, View

Route = Literal["map", "cache", "source"]

_WIDE_BYTES = 2 * KIB  # copying so much takes far longer than finding it, wherever it lies
# Narrow rows in more places than this come quicker from the cache, where they lie side by side.
_MAX_RUNS, _MAX_STACKED = 32, 2
_MIN_ROWS_OF_A_BLOCK = 128  # fewer take longer to put into the cache than they would gain there in many epochs
_EXTENT_BYTES = 3 * 8


class Caching(IntEnum):
    """What is cached. Each level includes those below it."""

    NEEDED = 0  # rows that cannot be decoded without their neighbours
    QUICKER = 1  # rows that vary in length, and narrow ones that take a call for each part or each column
    LASTING = 2  # narrow rows that are scattered over files, and rows that are decoded one by one: these gain only if
    # they all stay for the next epoch


class Router:
    """Gives each field of each group its route, by how its rows lie in all the groups together."""

    def __init__(self, groups: Sequence[PartGroup]) -> None:
        self._runs = Counter[str]()  # for each field, the separate places that its rows lie in
        for group in groups:
            storages = [part.storage for part in group.parts if part.storage]
            for name, view in group.layout.views.items():
                array = view.terms[0].array if view.terms else None
                if array and group.layout.arrays[array].access == "in place":
                    self._runs[name] += sum(len(storage.extents[array]) for storage in storages) // _EXTENT_BYTES
                else:
                    self._runs[name] += len(group.parts)
        stamps = {id(part.stamps): part.stamps for group in groups for part in group.parts}
        sizes = {stamp.path: stamp.size for each in stamps.values() for stamp in each}
        self._all_stay_mapped = len(sizes) <= maps.MAX_MAPS and sum(sizes.values()) <= maps.budget()
        parts = [part for group in groups for part in group.parts]
        self._has_tiny_parts = (
            self._all_stay_mapped
            and len(sizes) <= _MAX_RUNS < len(parts)
            and sum(part.n_rows for part in parts) < _MIN_ROWS_OF_A_BLOCK * len(parts)
        )

    def routes(self, group: PartGroup, caching: Caching) -> dict[str, Route]:
        """For each field but the masks."""
        arrays = group.layout.arrays
        views = {name: view for name, view in group.layout.views.items() if view.terms}
        uses = Counter(term.array for view in views.values() for term in view.terms)
        accesses = {name: {arrays[term.array].access for term in view.terms} for name, view in views.items()}
        wide = {name for name in views if accesses[name] <= {"in place", "by part"} and _is_wide(group, views[name])}
        # The files of wide rows are mapped and checked anyway, so a few narrow fields in them cost next to nothing.
        beside_wide = any(accesses[name] == {"in place"} for name in wide) and self._all_stay_mapped

        def least_caching(name: str, view: View) -> Caching | None:
            access = accesses[name]
            if not math.prod(view.shape):
                return None
            if "by block" in access:
                return Caching.QUICKER if arrays[view.terms[0].array].rows == "varying" else Caching.NEEDED
            if "by row" in access:
                decoded_once = view.reach.length == 1 and all(uses[term.array] == 1 for term in view.terms)
                return Caching.LASTING if decoded_once else Caching.NEEDED
            if "direct" in access or name in wide or view.window_axes is not None:
                return None
            if len(view.terms) > _MAX_STACKED and access == {"in place"} and not self._has_tiny_parts:
                return Caching.QUICKER
            stays_mapped = access == {"in place"} and (beside_wide or self._has_tiny_parts)
            scattered = self._runs[name] > _MAX_RUNS and not stays_mapped
            if not scattered:
                return None
            return Caching.LASTING if access == {"in place"} and self._all_stay_mapped else Caching.QUICKER

        routes: dict[str, Route] = {}
        for name, view in views.items():
            if (least := least_caching(name, view)) is not None and caching >= least:
                routes[name] = "cache"
            else:
                routes[name] = "map" if accesses[name] == {"in place"} and self._all_stay_mapped else "source"
        return routes


def _is_wide(group: PartGroup, view: View) -> bool:
    in_one_piece = view.reach.length if view.reach.step == 1 else 1
    return sum(_picked_bytes(group, term) for term in view.terms) * in_one_piece >= _WIDE_BYTES * len(view.terms)


def _picked_bytes(group: PartGroup, term: Term) -> float:
    """Of one stored row, on average."""
    array = group.layout.arrays[term.array]
    if array.rows == "by part":
        return float(np.mean(group.row_bytes(term.array)))
    if term.columns is None:
        return array.nbytes
    columns = term.columns if isinstance(term.columns, tuple) else (term.columns,)
    if isinstance(columns[0], str):
        return math.prod(array.shape) * sum(array.dtype[str(name)].itemsize for name in columns)
    return array.nbytes // array.shape[0] * len(columns)
