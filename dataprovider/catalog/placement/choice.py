"""Choose the quickest placement that fits the memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.placement.cache_blocks import CacheBlocks
from dataprovider.catalog.placement.cached_arrays import cached_arrays
from dataprovider.catalog.placement.extents import Extents
from dataprovider.catalog.placement.fetches import Fetch, fetches_of
from dataprovider.catalog.placement.groups import PartGroup, group_parts
from dataprovider.catalog.placement.routes import Caching, Route, Router
from dataprovider.plan.layout import Layout, rows_in_block
from dataprovider.sources.source import Source
from dataprovider.sources.stored import View


@dataclass(frozen=True, kw_only=True)
class GroupPlan:
    """How the fields of one group of parts are gathered."""

    group: PartGroup
    routes: dict[str, Route]
    extents: dict[str, Extents]  # of the stored arrays that are mapped
    fetches: list[Fetch]
    on_demand: list[str]  # the cached fields whose rows are decoded as they are first read

    def fields_by(self, *routes: Route) -> list[str]:
        return [name for name, route in self.routes.items() if route in routes]

    @cached_property
    def from_source(self) -> list[str]:
        return self.fields_by("source")

    @cached_property
    def gathered(self) -> dict[str, View]:
        """The fields and masks of one shape that fetches make."""
        return {
            name: view
            for name, view in self.group.layout.views.items()
            if self.routes.get(name) != "source" and -1 not in view.shape and view.dtype.itemsize
        }

    @cached_property
    def decodes_rows(self) -> bool:
        """Whether some field is decoded row by row, past the cache."""
        layout = self.group.layout
        terms = (term for name in self.fields_by("source") for term in layout.views[name].terms)
        return any(layout.arrays[term.array].access == "by row" for term in terms)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The way that each group is read, and what that asks of the cache."""

    plans: list[GroupPlan]
    blocks: CacheBlocks
    wanted: Rows  # the cache blocks that hold anything for a sample
    reachable: Rows  # those, and any that other weights would add
    total_bytes: int  # of the reachable ones
    working_bytes: int  # that must be at hand for no block to be decoded twice in one shuffle window
    automatic_bytes: int  # that one consumer's cache gets by default
    needed_rows: int  # like `working_bytes`, but counting classes that are in step and lie apart
    needed_bytes: int


class _Way(NamedTuple):
    caching: Caching
    whole: bool  # all blocks stay in the cache, and so can be long
    aligned: bool = True


_WAYS = (
    _Way(Caching.LASTING, whole=True),
    _Way(Caching.QUICKER, whole=True),
    _Way(Caching.QUICKER, whole=False),
    _Way(Caching.NEEDED, whole=True),
    _Way(Caching.NEEDED, whole=False),
    _Way(Caching.NEEDED, whole=True, aligned=False),
    _Way(Caching.NEEDED, whole=False, aligned=False),
)


_MIN_BLOCKS = 3  # in a cache, however small the shuffle window is: one that is cut at exact rows can touch so many


class _Trial(NamedTuple):
    routes: list[dict[str, Route]]
    blocks: CacheBlocks
    wanted: Rows
    working_bytes: int


def place(
    sources: Sequence[Source], table: PartTable, contents: Contents, row_bytes: int, cache_size: int | None, memory: int
) -> Placement:
    """If no way fits, this gives the smallest, for the sizing to refuse."""
    groups, layout = group_parts(sources, table), contents.layout
    router, block_rows = Router(groups), rows_in_block(table.chunk_rows, contents.target_block_rows)
    shuffle_window_bytes = layout.shuffle_window_rows * row_bytes if layout.windowed else math.inf
    trials = []
    for way in _WAYS:
        routes = [router.routes(group, way.caching) for group in groups]
        trials.append(trial := _try(way, table, groups, routes, block_rows, layout))
        room = cache_size or (2 * shuffle_window_bytes if way.whole else math.inf)
        if trial.working_bytes <= min(room, memory // 2):
            break
    else:
        trial = min(trials, key=lambda each: each.working_bytes)

    plans = []
    for group, own, arrays in zip(groups, trial.routes, trial.blocks.arrays, strict=True):
        mapped = [name for name, route in own.items() if route == "map"]
        names = {term.array for name in mapped for term in group.layout.views[name].terms}
        extents = {name: Extents(group, name, contents.part_of.edges) for name in names}
        fetches = fetches_of(group.layout, mapped, arrays)
        on_demand = [name for array in arrays if array.on_demand for name in array.fields]
        plans.append(GroupPlan(group=group, routes=own, extents=extents, fetches=fetches, on_demand=on_demand))
    sizes, rows = trial.blocks.sizes[trial.wanted], np.diff(trial.blocks.block_of.edges)[trial.wanted]
    needed_rows, reachable = layout.rows_needed_at_once(), trial.wanted
    automatic = _automatic_bytes(trial, layout, row_bytes, memory)
    if (widest := contents.widest_layout) is not layout:  # the cache takes no memory until it is used
        wide = _with_blocks(trial.routes, trial.blocks, widest, whole=not widest.windowed)
        automatic = max(automatic, min(memory // 2, _automatic_bytes(wide, widest, row_bytes, memory)))
        reachable = wide.wanted
    return Placement(
        plans=plans,
        blocks=trial.blocks,
        wanted=trial.wanted,
        reachable=reachable,
        total_bytes=int(trial.blocks.sizes[reachable].sum()),
        working_bytes=trial.working_bytes,
        automatic_bytes=automatic,
        needed_rows=needed_rows,
        needed_bytes=_heaviest(sizes, rows, needed_rows),
    )


def _automatic_bytes(trial: _Trial, layout: Layout, row_bytes: int, memory: int) -> int:
    """With room for the next shuffle window, so that it is decoded while this one is in use."""
    sizes, rows = trial.blocks.sizes[trial.wanted], np.diff(trial.blocks.block_of.edges)[trial.wanted]
    one_window = min(trial.working_bytes, _heaviest(sizes, rows, layout.shuffle_window_rows))
    two_windows = 2 * layout.shuffle_window_rows * row_bytes if layout.windowed else math.inf
    most = max(two_windows, one_window, _MIN_BLOCKS * int(sizes.max(initial=0)))
    return int(min(int(sizes.sum()), most, max(trial.working_bytes, min(memory // 2, 2 * trial.working_bytes))))


def _try(
    way: _Way,
    table: PartTable,
    groups: list[PartGroup],
    routes: list[dict[str, Route]],
    block_rows: Rows,
    layout: Layout,
) -> _Trial:
    arrays = []
    for group, own in zip(groups, routes, strict=True):
        views = {name: group.layout.views[name] for name, route in own.items() if route == "cache"}
        arrays.append(cached_arrays(group.layout, views, math.inf if way.whole else block_rows[group.numbers].min()))
    blocks = CacheBlocks(table, groups, arrays, block_rows, long=way.whole, aligned=way.aligned)
    return _with_blocks(routes, blocks, layout, whole=way.whole)


def _with_blocks(routes: list[dict[str, Route]], blocks: CacheBlocks, layout: Layout, *, whole: bool) -> _Trial:
    edges = layout.block_of.edges
    wanted = np.unique(blocks.holding(edges[layout.blocks], edges[layout.blocks + 1]))
    sizes, rows = blocks.sizes[wanted], np.diff(blocks.block_of.edges)[wanted]
    working_bytes = int(sizes.sum()) if whole else _heaviest(sizes, rows, layout.working_rows)
    return _Trial(routes, blocks, wanted, working_bytes)


def _heaviest(sizes: Rows, rows: Rows, n_rows: int) -> int:
    """The most bytes that blocks with `n_rows` rows in all can have."""
    order = np.argsort(-sizes / rows)
    sizes, rows = sizes[order], rows[order]
    taken = (n_rows - (rows.cumsum() - rows)).clip(0, rows)
    return round(float((sizes * (taken / rows)).sum()))
