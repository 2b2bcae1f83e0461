"""Choose the quickest way to the stored arrays that fits the memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dataprovider.array_types import Rows
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.placement.bundles import Stretches, bundles_of
from dataprovider.catalog.placement.cache_blocks import CacheBlocks, Groups
from dataprovider.catalog.placement.cached_form import CachedForm, cached_form
from dataprovider.catalog.placement.demand import Demand
from dataprovider.catalog.placement.extents import Extents
from dataprovider.catalog.placement.grouping import group_parts, offers_arrays
from dataprovider.catalog.placement.routes import Caching, Route, Router
from dataprovider.plan.layout import Layout
from dataprovider.samples.fetches import FetchPlan
from dataprovider.samples.like_parts import LikeParts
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

    plans: list[GroupPlan]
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
    groups = Groups(group_parts(sources, table), table.sizes)
    router = Router(groups.all)
    edges = order.block_of.edges[order.block_of.edges <= table.n_rows]
    stretches = [of_group for _, _, of_group in groups.split(edges[:-1], edges[1:] - 1)]

    trials = []
    for way in _WAYS:
        trial = _try(way, groups, router, stretches, order)
        trials.append(trial)
        # Rows that are cut from all over a flat array can need all of it for any shuffle window.
        may_grow = not way.all_stay and not trial.blocks.has_cuts
        room = cache_size or (math.inf if may_grow else _two_windows(order, row_bytes))
        if trial.demand.working_bytes <= min(room, memory // 2):
            break
    else:
        trial = min(trials, key=lambda trial: trial.demand.working_bytes)

    demand = trial.demand
    automatic_bytes = _automatic_bytes(demand, order, row_bytes, memory)
    reachable = demand
    widest = contents.widest_layout
    if widest is not order:  # The cache takes no memory until it is used.
        reachable = Demand(trial.blocks, widest, all_stay=not widest.windowed)
        widest_bytes = min(memory // 2, _automatic_bytes(reachable, widest, row_bytes, memory))
        automatic_bytes = max(automatic_bytes, widest_bytes)

    plans = []
    for group, routes, form in zip(groups.all, trial.routes, trial.forms, strict=True):
        source = sources[table.source_of[group.part_numbers[0]]]
        extents = {name: Extents(group, name) for name, route in routes.items() if route == "map"}
        plans.append(
            GroupPlan(
                like_parts=group,
                has_arrays=offers_arrays(source),
                routes=routes,
                form=form,
                extents=extents,
            )
        )
    needed_rows = order.rows_needed_at_once()
    return Placement(
        plans=plans,
        blocks=trial.blocks,
        wanted=demand.wanted,
        reachable=reachable.wanted,
        total_bytes=reachable.total_bytes,
        working_bytes=demand.working_bytes,
        automatic_bytes=automatic_bytes,
        needed_rows=needed_rows,
        needed_bytes=demand.bytes_for(needed_rows),
    )


def _try(
    way: _Way, groups: Groups, router: Router, stretches: Sequence[Stretches], order: Layout
) -> _Trial:
    all_routes = []
    forms = []
    bundles = []
    for group, group_stretches in zip(groups.all, stretches, strict=True):
        routes = router.routes(group, way.caching)
        cached = {name for name, route in routes.items() if route == "cache"}
        mapped = {name for name, route in routes.items() if route == "map"}
        form = cached_form(group.layout, cached, mapped)
        all_routes.append(routes)
        forms.append(form)
        bundles.append(bundles_of(group, form, group_stretches, all_stay=way.all_stay))
    blocks = CacheBlocks(groups, bundles)
    return _Trial(way, all_routes, forms, blocks, Demand(blocks, order, all_stay=way.all_stay))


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
