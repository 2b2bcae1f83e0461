"""Choose the quickest way to the stored arrays that fits the memory."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.placement.bundles import bundles_of
from dataprovider.catalog.placement.cache_blocks import CacheBlocks, Groups
from dataprovider.catalog.placement.cached_form import CachedForm, cached_form
from dataprovider.catalog.placement.demand import Demand
from dataprovider.catalog.placement.extents import Extents
from dataprovider.catalog.placement.grouping import group_parts, group_tables, offers_arrays
from dataprovider.catalog.placement.joins import JoinedField, Tables
from dataprovider.catalog.placement.routes import Caching, Route, Router
from dataprovider.plan.layout import Layout
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.fetches import FetchPlan
from dataprovider.samples.like_parts import LikeParts
from dataprovider.samples.part import Part
from dataprovider.sources.source import Source

# The cache has room for at least this many stretches, however small the shuffle window is. A window
# touches two at a time, and the room of a third lets blocks of uneven sizes always find a place.
_MIN_STRETCHES = 3


@dataclass(frozen=True, kw_only=True)
class GroupPlan:
    """How the fields of some like parts are gathered."""

    like_parts: LikeParts
    has_arrays: bool  # Otherwise their sources only offer fields.
    routes: dict[str, Route]  # of the stored arrays
    form: CachedForm
    extents: dict[str, Extents]  # of those that are mapped
    located: dict[str, Extents]  # the files of those that are located
    joined_fields: list[JoinedField]

    @cached_property
    def read_as_fields(self) -> list[str]:
        """The fields that come from `Source.read`, and pass the gatherer by."""
        if self.has_arrays:
            return []
        return self._in_scratch

    @cached_property
    def _in_scratch(self) -> list[str]:
        return [name for name, route in self.routes.items() if route == "scratch"]

    @cached_property
    def fetches(self) -> FetchPlan:
        fields = [name for name in self.form.layout.views if name not in self.read_as_fields]
        return FetchPlan(self.form.layout, fields, self._in_scratch)

    @cached_property
    def fetches_without_cache(self) -> FetchPlan:
        """For the samples whose blocks failed to decode, or found no room."""
        layout = self.like_parts.layout
        return FetchPlan.through_scratch(layout, layout.views)

    def fetches_for(self, fields: Collection[str], *, uses_memory: bool) -> FetchPlan:
        """Return the plan for those of some fields that these parts have, as a join needs it."""
        layout = self.like_parts.layout
        fields = [name for name in fields if name in layout.views]
        if uses_memory:
            return FetchPlan(self.form.layout, fields, self._in_scratch)
        return FetchPlan.through_scratch(layout, fields)

    @property
    def calls_sources(self) -> bool:
        return bool(self._in_scratch)

    @cached_property
    def decodes_rows(self) -> bool:
        """Whether some array is decoded row by row, past the cache."""
        arrays = self.like_parts.layout.arrays
        return any(arrays[name].access == "by row" for name in self._in_scratch)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The way that each set of like parts is read, and what that asks of the cache."""

    plans: list[GroupPlan]  # of the fixed parts, and then of the tables that they join
    tables: list[Part]
    source_of: list[int]  # for each fixed part, and then for each table
    blocks: CacheBlocks
    wanted: Rows  # the blocks that hold anything for a sample
    reachable: Rows  # those, and any that other weights would add
    total_bytes: int  # of the reachable ones
    working_bytes: int  # that must be at hand for no block to be decoded twice in a shuffle window
    automatic_bytes: int  # that one consumer's cache gets by default
    needed_rows: int  # like `working_bytes`, but counting classes that are in step and lie apart
    needed_bytes: int


class _Way(NamedTuple):
    caching: Caching
    all_stay: bool  # whether every block stays in the cache


_WAYS = (
    _Way(Caching.LASTING, all_stay=True),
    _Way(Caching.QUICKER, all_stay=True),
    _Way(Caching.QUICKER, all_stay=False),
    _Way(Caching.NEEDED, all_stay=True),
    _Way(Caching.NEEDED, all_stay=False),
)
"""The quickest first."""


class _Trial(NamedTuple):
    way: _Way
    routes: list[dict[str, Route]]
    forms: list[CachedForm]
    blocks: CacheBlocks
    demand: Demand


def place(
    sources: Sequence[Source],
    table: PartTable,
    contents: Contents,
    row_bytes: int,
    cache_size: int | None,
    memory: int,
) -> Placement:
    """Return the quickest placement that fits the memory.

    If none fits, return the smallest. `coordinator/sizing.py` then decides whether to refuse it.
    """
    order = contents.layout
    planner = _Planner(sources, table, contents, row_bytes)
    cached_joins = {field.output for fields in planner.joined_fields for field in fields}
    while True:
        trial, fits = planner.first_that_fits(cached_joins, cache_size, memory)
        if fits or not trial.blocks.joins:
            break
        # The rows of the most demanding join are then read as samples need them.
        bytes_of_joins = trial.demand.bytes_of_joins
        cached_joins.remove(max(bytes_of_joins, key=bytes_of_joins.__getitem__))

    demand = trial.demand
    automatic_bytes = _automatic_bytes(demand, order, row_bytes, memory)
    reachable = demand
    widest = contents.widest_layout
    if widest is not order:  # The cache takes no memory until it is used.
        reachable = Demand(trial.blocks, widest, all_stay=not widest.windowed)
        widest_bytes = min(memory // 2, _automatic_bytes(reachable, widest, row_bytes, memory))
        automatic_bytes = max(automatic_bytes, widest_bytes)

    plans = []
    for number, group in enumerate(planner.groups.all):
        routes = trial.routes[number]
        is_table = number >= len(planner.joined_fields)
        plans.append(
            GroupPlan(
                like_parts=group,
                has_arrays=is_table or planner.with_arrays[number],
                routes=routes,
                form=trial.forms[number],
                extents=_extents_of(group, routes, "map"),
                located=_extents_of(group, routes, "located"),
                joined_fields=[] if is_table else planner.joined_fields[number],
            )
        )
    needed_rows = order.rows_needed_at_once()
    return Placement(
        plans=plans,
        tables=list(planner.tables.parts.values()),
        source_of=table.source_of + planner.tables.source_of,
        blocks=trial.blocks,
        wanted=demand.wanted,
        reachable=reachable.wanted,
        total_bytes=reachable.total_bytes,
        working_bytes=demand.working_bytes,
        automatic_bytes=automatic_bytes,
        needed_rows=needed_rows,
        needed_bytes=demand.bytes_for(needed_rows),
    )


def _extents_of(group: LikeParts, routes: dict[str, Route], wanted: Route) -> dict[str, Extents]:
    return {name: Extents(group, name) for name, route in routes.items() if route == wanted}


class _Planner:
    """Tries the ways out."""

    def __init__(
        self, sources: Sequence[Source], table: PartTable, contents: Contents, row_bytes: int
    ) -> None:
        self._order = contents.layout
        self._row_bytes = row_bytes
        fixed = group_parts(sources, table)
        self.with_arrays = [
            offers_arrays(sources[table.source_of[group.part_numbers[0]]]) for group in fixed
        ]
        self.tables = Tables(table, fixed, self.with_arrays)
        self.joined_fields = self.tables.joined_fields
        part_rows = np.append(table.sizes, self.tables.sizes)
        all_groups = fixed + group_tables(self.tables.parts, edges_of(part_rows))
        self.groups = Groups(all_groups, part_rows, table.n_rows)
        self._router = Router(all_groups)

        edges = self._order.block_of.edges[self._order.block_of.edges <= table.n_rows]
        table_edges = self.tables.block_edges(contents.target_block_rows * row_bytes)
        edges = np.append(edges[:-1], table.n_rows + table_edges)
        self._stretches = [part for _, _, part in self.groups.split(edges[:-1], edges[1:] - 1)]

        self._groups_of_join: dict[str, set[int]] = {}
        for fields in self.joined_fields:
            for field in fields:
                parts = np.unique(self.groups.part_of(field.targets[field.targets >= 0]))
                numbers = self.groups.group_of_part[parts].tolist()
                self._groups_of_join.setdefault(field.output, set()).update(numbers)

    def first_that_fits(
        self, cached_joins: Collection[str], cache_size: int | None, memory: int
    ) -> tuple[_Trial, bool]:
        """Return the first way that fits and True, or else the smallest and False."""
        trials = []
        for way in _WAYS:
            trial = self._try(way, cached_joins)
            trials.append(trial)
            # Rows that are cut or joined from all over an array can need all of it at any time.
            may_grow = not way.all_stay and not trial.blocks.is_scattered
            usual_room = math.inf if may_grow else _two_windows(self._order, self._row_bytes)
            if trial.demand.working_bytes <= min(cache_size or usual_room, memory // 2):
                return trial, True
        return min(trials, key=lambda trial: trial.demand.working_bytes), False

    def _try(self, way: _Way, cached_joins: Collection[str]) -> _Trial:
        may_be_cached = set(range(len(self.joined_fields)))
        for output in cached_joins:
            may_be_cached |= self._groups_of_join[output]

        all_routes = []
        forms = []
        bundles = []
        for number, group in enumerate(self.groups.all):
            caching = way.caching if number in may_be_cached else Caching.NOTHING
            routes = self._router.routes(group, caching)
            form = cached_form(group.layout, routes)
            all_routes.append(routes)
            forms.append(form)
            bundles.append(bundles_of(group, form, self._stretches[number], all_stay=way.all_stay))

        with_blocks = {
            output
            for output in cached_joins
            if any(bundles[number] for number in self._groups_of_join[output])
        }
        joined_fields = [
            [field for field in fields if field.output in with_blocks]
            for fields in self.joined_fields
        ]
        blocks = CacheBlocks(self.groups, bundles, joined_fields)
        demand = Demand(blocks, self._order, all_stay=way.all_stay)
        return _Trial(way, all_routes, forms, blocks, demand)


def _two_windows(order: Layout, row_bytes: int) -> float:
    if not order.windowed:
        return math.inf
    return 2 * order.shuffle_window_rows * row_bytes


def _automatic_bytes(demand: Demand, order: Layout, row_bytes: int, memory: int) -> int:
    """Leave room for the next shuffle window, so that it is decoded while this one is in use."""
    most = _two_windows(order, row_bytes)
    if most < demand.working_bytes:
        one_window = min(demand.working_bytes, demand.bytes_for(order.shuffle_window_rows))
        fewest = demand.bytes_for(_MIN_STRETCHES * order.largest_block)
        most = max(most, one_window, fewest)
    with_next = max(demand.working_bytes, min(memory // 2, 2 * demand.working_bytes))
    return int(min(demand.total_bytes, most, with_next))
