"""Copy rows out of the maps, the block cache and the sources, in the order of delivery."""

import time
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.placement.fetches import Fetch
from dataprovider.files.resources import Resources
from dataprovider.memory.cache import BlockCache
from dataprovider.plan.ranges import split_by
from dataprovider.sources import boxes
from dataprovider.sources.source import Source
from dataprovider.sources.stored import View
from dataprovider.workers.span.cached import CacheReader
from dataprovider.workers.span.decoding import Decoder
from dataprovider.workers.span.direct import read_directly
from dataprovider.workers.span.fetching import Destination, fetch_into
from dataprovider.workers.span.file_checks import FileChecks
from dataprovider.workers.span.finders import MappedRows, RowFinder
from dataprovider.workers.span.grids import Boxes, fetch_boxes
from dataprovider.workers.span.outputs import Outputs
from dataprovider.workers.span.samples import Samples
from dataprovider.workers.span.varying import VaryingRows


class Gatherer:
    """Follows the catalog's placement, for one process. It knows no format, and no option of a field.

    What it gathers may be delivered only after `confirm`, which tells whether the files were still the same.

    Args:
        check_first: Look at files before touching their maps too. A truncated one would kill this process.
    """

    def __init__(
        self,
        catalog: Catalog,
        sources: Sequence[Source],
        resources: Resources,
        cache: BlockCache,
        *,
        check_first: bool = False,
    ) -> None:
        self._sources, self._maps, self._check_first = sources, resources.maps, check_first
        self.network = resources.network if catalog.has_urls else None
        for part, source in zip(catalog.fixed.parts, catalog.fixed.source_of, strict=True) if self.network else ():
            sources[source]._access.expect(part.stamps)
        self._plans, self._blocks = catalog.placement.plans, catalog.placement.blocks
        self.cache, self.decoder = CacheReader(catalog, cache), Decoder(catalog, sources, cache, self.network)
        self._checks = FileChecks(catalog.fixed.parts, self.network)
        self.confirm = self._checks.confirm
        self._mapped: dict[tuple[int, str], MappedRows] = {}
        self._plain: dict[int, list[tuple[str, np.dtype[Any], RowFinder]]] = {}
        self._generation, self._cache_generation = self._maps.generation, self.cache.generation
        self.rows_decoded, self.decoding_seconds = 0, 0.0
        """Totals of the rows that were decoded during reads."""

    def gather(self, contents: Contents, rows: Rows, arrays: Mapping[str, Array]) -> dict[str, list[Any] | VaryingRows]:
        """Fill `arrays`, which has the fixed fields, and return the others. Those are good until the next call."""
        self._maps.count(sum(map(attrgetter("nbytes"), arrays.values())))
        if self._generation != self._maps.generation:
            self._mapped, self._plain, self._generation = {}, {}, self._maps.generation
        if self._cache_generation != self.cache.generation:
            self._plain, self._cache_generation = {}, self.cache.generation
        out = Outputs(arrays, len(rows))
        for group, samples in self._by_group(contents, Samples(rows, None, contents.part_of)):
            if group < len(self._plans):
                self._gather_group(contents, group, samples, out)
            else:
                read_directly(contents, self._sources, samples, [field.name for field in contents.fields], out)
        return out.varying

    def _by_group(self, contents: Contents, samples: Samples) -> Iterator[tuple[int, Samples]]:
        """Live samples, and those whose block failed or found no room in the cache, get the number after the last."""
        n_groups, n_live = len(self._plans), len(contents.overlay.live.parts)
        if n_groups == 1 and not n_live and self.cache.has_all:
            yield 0, samples
            return
        groups = np.append(self._blocks.group_of_part, np.full(n_live, n_groups)).take(samples.parts)
        if not self.cache.has_all:
            caches = np.array([*map(bool, self._blocks.arrays), False])
            cached = np.flatnonzero(caches.take(groups))
            groups[cached[self.cache.run_of(samples.only(cached))[:, 0] < 0]] = n_groups
        found = split_by(groups, n_groups + 1)
        for group, chosen in found:
            yield group, samples.only(chosen) if len(found) > 1 else samples

    def _gather_group(self, contents: Contents, group: int, samples: Samples, out: Outputs) -> None:
        plan = self._plans[group]
        views = plan.group.layout.views
        if plan.extents:
            self._checks.mapped(samples)
        elif plan.fetches:
            self._checks.cached()
        if self._check_first and plan.routes:
            self._checks.check_now(samples)

        if plan.on_demand:
            started = time.perf_counter()
            if count := self.decoder.decode_rows(group, samples, self.cache):
                self.rows_decoded += count
                self.decoding_seconds += time.perf_counter() - started

        taken = self._take_plain(group, samples, out.arrays) if samples.places is None else set()
        targets: dict[str, Destination] = {}
        for name in plan.gathered.keys() - taken:
            view = views[name]
            if name in out.arrays:
                targets[name] = Destination(out.arrays[name], samples.places)
            else:  # rows of one shape here, in a field whose rows differ elsewhere
                targets[name] = Destination(np.empty((len(samples), *view.sample_shape), view.dtype), None)
        for fetch in [each for each in plan.fetches if each.targets[0].field not in taken]:
            if fetch.rows == "fixed":
                fetch_into(fetch, self._finder(group, fetch), samples, targets)
            elif fetch.rows == "grid":
                stored = plan.group.layout.arrays[self._stored_name(group, fetch)]
                fetch_boxes(fetch, stored, self._locate_boxes(group, fetch, samples), views, targets)
            else:
                for name, *_ in fetch.targets:
                    rows = self._locate_varying(group, fetch, samples, views[name].dtype)
                    if views[name].dense:
                        rows.densify_into(*targets[name])
                    else:
                        out.put(name, rows, samples.places)
        for name, target in targets.items():
            if views[name].pad:
                self._mark_edges(group, views[name], samples, target)
            if name not in out.arrays:
                out.put(name, target.array, samples.places)
        if fields := plan.from_source:
            started = time.perf_counter()
            read_directly(contents, self._sources, samples, fields, out)
            if plan.decodes_rows:
                self.rows_decoded += len(samples)
                self.decoding_seconds += time.perf_counter() - started

    def _take_plain(self, group: int, samples: Samples, arrays: Mapping[str, Array]) -> set[str]:
        """Fill the fields that one `take` can, and name them. With hundreds, any more calls would outweigh the rows."""
        if group not in self._plain:
            fetches = [fetch for fetch in self._plans[group].fetches if fetch.is_plain]
            self._plain[group] = [(each.targets[0].field, each.dtype, self._finder(group, each)) for each in fetches]
        taken, rows, column = set(), samples.rows, samples.column
        for name, dtype, finder in self._plain[group]:
            array, grid = arrays.get(name), finder.grid
            if grid and array is not None and array.dtype == dtype and grid.can_take_into(array):
                grid.take(finder.runs(samples, column), rows, array)
                taken.add(name)
        return taken

    def _finder(self, group: int, fetch: Fetch) -> RowFinder:
        if isinstance(fetch.array, int):
            return self.cache.finder(group, fetch.array)
        if (group, fetch.array) not in self._mapped:
            self._mapped[group, fetch.array] = MappedRows(self._plans[group].extents[fetch.array], self._maps)
        return self._mapped[group, fetch.array]

    def _stored_name(self, group: int, fetch: Fetch) -> str:
        return fetch.array if isinstance(fetch.array, str) else self._blocks.arrays[group][fetch.array].arrays[0]

    def _locate_varying(self, group: int, fetch: Fetch, samples: Samples, delivered: np.dtype[Any]) -> VaryingRows:
        addresses = self._finder(group, fetch).locate(samples)
        if fetch.rows == "varying":
            assert isinstance(fetch.array, int)
            values_start = self.cache.values_start(group, fetch.array, samples)
            return VaryingRows.in_cache(self._blocks.arrays[group][fetch.array], addresses, values_start, delivered)
        members = self._blocks.member_of_part.take(samples.parts)
        shapes = self._plans[group].group.shapes[self._stored_name(group, fetch)].take(members, axis=0)
        sizes = shapes.prod(axis=1) * fetch.dtype.itemsize
        return VaryingRows(addresses=addresses, sizes=sizes, shapes=shapes, stored=fetch.dtype, delivered=delivered)

    def _on_grid(self, group: int, view: View, samples: Samples) -> tuple[Rows, Rows]:
        """Along the view's sample axes: each sample's start, and the lengths of its stored arrays."""
        own, members = self._plans[group].group, self._blocks.member_of_part.take(samples.parts)
        if samples.starts is None:
            samples.starts = own.starts(members, samples.rows - samples.origins)
        return samples.starts[:, : len(view.short)], own.lengths(members, view.short)

    def _locate_boxes(self, group: int, fetch: Fetch, samples: Samples) -> Boxes:
        starts, lengths = self._on_grid(group, fetch.view, samples)
        corners = np.zeros_like(lengths)
        if isinstance(fetch.array, int):
            corners, lengths = self.cache.boxes(group, fetch.array, samples)
        return Boxes(self._finder(group, fetch).locate(samples), corners, lengths, starts)

    def _mark_edges(self, group: int, view: View, samples: Samples, target: Destination) -> None:
        if view.window_axes is not None:
            starts, lengths = self._on_grid(group, view, samples)
        else:
            lowest, highest = samples.bounds(view)
            starts, lengths = (samples.rows - lowest)[:, None], (highest + 1 - lowest)[:, None]
        boxes.mark_edges(view, starts, lengths, *target)
