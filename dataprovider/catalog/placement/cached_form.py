"""The form in which the cache holds stored arrays.

Each value is there once, and is converted as far as that costs no room.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.catalog.placement.routes import Route
from dataprovider.samples.fetches import without_unwanted_columns
from dataprovider.samples.stored import StoredLayout, Term, View

# Rows are cached converted unless that takes more than so many times the room.
_WORTH_CONVERTING = 1.05


class CachedForm(NamedTuple):
    """A layout as it lies in memory."""

    layout: StoredLayout
    cached: list[str]  # the arrays of `layout` that are in the cache
    # Those of them that no source has. Each is a view of the source's arrays, without its window.
    converted: dict[str, View]


def cached_form(stored: StoredLayout, routes: Mapping[str, Route]) -> CachedForm:
    """Return the layout in which the arrays lie when they take these routes."""
    mapped = {name for name, route in routes.items() if route == "map"}
    cached = {name for name, route in routes.items() if route in ("cache", "located")}
    layout = without_unwanted_columns(stored, stored.arrays.keys() - mapped)
    for located in (name for name, route in routes.items() if route == "located"):
        layout.arrays[located] = replace(layout.arrays[located], rows="located")
    in_cache = set(cached)
    converted: dict[str, View] = {}

    for field, view in layout.views.items():
        flat = view.terms and layout.arrays[view.terms[0].array].cut_from
        if flat and view.terms[0].array in cached:
            layout.views[field] = replace(view, terms=(Term(flat),))
            in_cache.add(flat)

    convertible = {name for name in cached if layout.arrays[name].rows == "fixed"}
    for views in _sharing_arrays(layout.views):
        if any(term.array not in convertible for view in views.values() for term in view.terms):
            continue
        for field, dtype in _types_to_convert_to(layout, views).items():
            view = views[field]
            first = layout.arrays[view.terms[0].array]
            if not view.stacked and view.terms[0].columns is None and first.dtype == dtype:
                continue
            unmoved = View(stored.views[field].terms, dtype, view.shape, view.stacked)
            name = next((name for name, same in converted.items() if same == unmoved), None)
            name = name or f"as in {field}"
            converted[name] = unmoved
            are_by_row = all(layout.arrays[term.array].access == "by row" for term in view.terms)
            access = "by row" if are_by_row else "by block"
            layout.arrays[name] = replace(first, dtype=dtype, shape=view.shape, access=access)
            layout.views[field] = replace(view, terms=(Term(name),), stacked=False)
            in_cache.add(name)

    used = {term.array: None for view in layout.views.values() for term in view.terms}
    return CachedForm(layout, [name for name in used if name in in_cache], converted)


def _sharing_arrays(views: Mapping[str, View]) -> list[dict[str, View]]:
    """Sort the fields into sets, such that no stored array is used by two sets."""
    leaders: dict[str, str] = {}

    def leader_of(array: str) -> str:
        while leaders.setdefault(array, array) != array:
            array = leaders[array]
        return array

    with_terms = {field: view for field, view in views.items() if view.terms}
    for view in with_terms.values():
        leader = leader_of(view.terms[0].array)
        for term in view.terms[1:]:
            leaders[leader_of(term.array)] = leader
    sets: dict[str, dict[str, View]] = {}
    for field, view in with_terms.items():
        sets.setdefault(leader_of(view.terms[0].array), {})[field] = view
    return list(sets.values())


def _types_to_convert_to(
    layout: StoredLayout, views: Mapping[str, View]
) -> dict[str, np.dtype[Any]]:
    """Return the type in which to cache each of some fields, or nothing to cache them as stored."""
    names = {term.array for view in views.values() for term in view.terms}
    most_bytes = _WORTH_CONVERTING * sum(layout.arrays[name].nbytes for name in names)
    candidates = [{field: view.dtype for field, view in views.items()}]

    # Stacked columns that a cast would widen still gain from lying side by side.
    stored_types = {layout.arrays[name].dtype for name in names}
    if len(stored_types) == 1 and all(view.stacked for view in views.values()):
        (stored_type,) = stored_types
        if stored_type.names is None:
            candidates.append(dict.fromkeys(views, stored_type))

    for types in candidates:
        distinct = {
            (view.terms, view.stacked, types[field]): math.prod(view.shape) * types[field].itemsize
            for field, view in views.items()
        }
        if sum(distinct.values()) <= most_bytes:
            return types
    return {}
