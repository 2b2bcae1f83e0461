"""Gather the rows of a read from wherever the placement has put them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Bounds, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.placement.cache_blocks import BundleBlocks
from dataprovider.catalog.placement.choice import GroupPlan
from dataprovider.catalog.placement.joins import JoinedField
from dataprovider.files.maps import FileMaps
from dataprovider.files.resources import Resources
from dataprovider.memory.cache import BlockCache
from dataprovider.plan.ranges import split_by
from dataprovider.reading.cached import CacheReader
from dataprovider.reading.decoding import Decoder
from dataprovider.reading.direct import read_fields
from dataprovider.reading.file_checks import FileChecks
from dataprovider.reading.mapped import MappedArray
from dataprovider.samples.fetches import FetchPlan
from dataprovider.samples.gather import gather
from dataprovider.samples.in_memory import BoxesInMemory, RowsInMemory
from dataprovider.samples.joined import gather_joined, renamed_fields
from dataprovider.samples.like_parts import Cuts, Samples
from dataprovider.samples.outputs import Outputs
from dataprovider.samples.scratch import Scratch
from dataprovider.samples.varying import VaryingRows
from dataprovider.sources.source import Source


class _MapsAndCache:
    """Where the mapped and the cached arrays of some like parts lie in this process."""

    def __init__(
        self, plan: GroupPlan, bundles: Sequence[BundleBlocks], maps: FileMaps, cache: CacheReader
    ) -> None:
        self._mapped = {name: MappedArray(extents, maps) for name, extents in plan.extents.items()}
        self._located = {name: MappedArray(files, maps) for name, files in plan.located.items()}
        self._bundle_of = {name: blocks for blocks in bundles for name in blocks.names}
        self._cache = cache

    def rows(self, name: str) -> RowsInMemory:
        if name in self._mapped:
            return self._mapped[name].rows
        return self._cache.bundle(self._bundle_of[name]).rows(name)

    def boxes(self, name: str) -> BoxesInMemory:
        if name in self._mapped:
            return self._mapped[name].boxes
        return self._cache.bundle(self._bundle_of[name]).boxes(name)

    def files(self, name: str, members: Rows) -> tuple[Rows, Bounds]:
        files = self._located[name]
        addresses = files.addresses(members)
        return addresses, files.bounds()

    def cuts(self, name: str) -> Cuts:
        cuts = self._bundle_of[name].bundle.cuts
        assert cuts
        return cuts


class Gatherer:
    """Follows the catalog's placement, for one process.

    What it gathers may be delivered only after `confirm`, which tells whether the files were still
    the same.

    Args:
        check_first: Check the files before a read too, and not only after it. Touching the map of a
            truncated file would kill this process.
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
        self._sources = sources
        self._maps = resources.maps
        self._row_bytes = max(
            catalog.row_bytes, sum(field.nbytes for field in catalog.at_start.fields)
        )
        self._check_first = check_first
        parts = catalog.fixed.parts + catalog.placement.tables
        self.network = None
        if catalog.has_urls:
            self.network = resources.network
            for part, number in zip(parts, catalog.placement.source_of, strict=True):
                sources[number]._access.expect(part.stamps)
        self._plans = catalog.placement.plans
        self._blocks = catalog.placement.blocks
        self.cache = CacheReader(self._blocks, cache)
        self.decoder = Decoder(catalog, sources, cache, self.network)
        self._checks = FileChecks(parts, self.network)
        self.confirm = self._checks.confirm
        self._memories: dict[int, _MapsAndCache] = {}
        self._joined_fetches: dict[tuple[int, str, bool], FetchPlan] = {}
        self._maps_generation = self._maps.generation
        # Totals of the rows that were decoded during reads.
        self.rows_decoded = 0
        self.decoding_seconds = 0.0

    def gather(
        self, contents: Contents, rows: Rows, arrays: Mapping[str, Array]
    ) -> dict[str, list[Any] | VaryingRows]:
        """Fill the fixed fields in `arrays`. Return the others, valid until the next call."""
        self._maps.count(len(rows) * self._row_bytes)
        if self._maps_generation != self._maps.generation:
            self._maps_generation = self._maps.generation
            self._memories = {}

        out = Outputs(arrays, len(rows))
        for group, lacks_blocks, places in self._by_group(contents, rows):
            chosen = rows if places is None else rows.take(places)
            if group == len(self._plans) or (lacks_blocks and not self._plans[group].has_arrays):
                fields = [field.name for field in contents.fields]
                read_fields(contents, self._sources, chosen, places, fields, out)
                continue
            plan = self._plans[group]
            samples = Samples(plan.like_parts, chosen, places)
            if lacks_blocks:
                self._run(plan, plan.fetches_without_cache, samples, out, None)
            else:
                self._gather_group(group, plan.fetches, samples, out)
                if fields := plan.read_as_fields:
                    read_fields(contents, self._sources, chosen, places, fields, out)
            for field in plan.joined_fields:
                self._gather_joined(field, samples, out, lacks_blocks=lacks_blocks)
        return out.varying

    def _by_group(self, contents: Contents, rows: Rows) -> Iterator[tuple[int, bool, Rows | None]]:
        """Yield a group, whether the cache lacks a block for some of its samples, and their places.

        The samples of live sources get the number after the last group.
        """
        n_groups = len(self._plans)
        n_live = len(contents.overlay.live.parts)
        if n_groups == 1 and not n_live and self.cache.has_all:
            yield 0, False, None
            return
        of_fixed_parts = self._blocks.groups.group_of_part[: len(contents.parts) - n_live]
        group_of_part = np.append(of_fixed_parts, np.full(n_live, n_groups))
        kinds = 2 * group_of_part.take(contents.part_of(rows))
        if not self.cache.has_all:
            # A block that failed to decode, or found no room, is read from its source.
            blocks, owners = self._blocks.needed_by(rows, rows + 1)
            kinds[np.unique(owners[self.cache.lacks(blocks)])] += 1
        by_kind = split_by(kinds, 2 * n_groups + 2)
        for kind, places in by_kind:
            yield kind // 2, bool(kind % 2), places if len(by_kind) > 1 else None

    def _gather_group(self, group: int, fetches: FetchPlan, samples: Samples, out: Outputs) -> None:
        plan = self._plans[group]
        bundles = self._blocks.of_group[group]
        if plan.extents or plan.located:
            self._checks.mapped(samples)
        elif bundles:
            self._checks.cached()
        if self._check_first:
            self._checks.check_now(samples)

        for blocks in bundles:
            if any(fetch.name in blocks.bundle.on_demand for fetch in fetches.from_memory):
                started = time.perf_counter()
                if n_rows := self.decoder.decode_rows(blocks, self.cache.bundle(blocks), samples):
                    self._count_decoding(n_rows, started)

        if group not in self._memories:
            self._memories[group] = _MapsAndCache(plan, bundles, self._maps, self.cache)
        started = time.perf_counter()
        self._run(plan, fetches, samples, out, self._memories[group])
        if plan.decodes_rows:
            self._count_decoding(len(samples), started)

    def _gather_joined(
        self, field: JoinedField, samples: Samples, out: Outputs, *, lacks_blocks: bool
    ) -> None:
        names = renamed_fields(
            field.in_table, field.output, field.default is not None, field.has_pad
        )
        renamed = out.renamed(names)
        has_blocks = field.output in self._blocks.joins and not lacks_blocks

        def gather_tables(targets: Rows, places: Rows | None) -> None:
            by_group = list(self._blocks.groups.split(targets, targets))
            for group, chosen, _ in by_group:
                plan = self._plans[group]
                table_samples = Samples(plan.like_parts, targets, places)
                if len(by_group) > 1:
                    table_samples = table_samples.only(chosen)
                uses_memory = has_blocks or not plan.form.cached
                key = (group, field.output, uses_memory)
                if key not in self._joined_fetches:
                    self._joined_fetches[key] = plan.fetches_for(names, uses_memory=uses_memory)
                if uses_memory:
                    self._gather_group(group, self._joined_fetches[key], table_samples, renamed)
                else:
                    self._run(plan, self._joined_fetches[key], table_samples, renamed, None)

        targets = field.targets_of(samples)
        gather_joined(
            field.output, field.info, field.default, targets, samples.places, out, gather_tables
        )

    def _run(
        self,
        plan: GroupPlan,
        fetches: FetchPlan,
        samples: Samples,
        out: Outputs,
        memory: _MapsAndCache | None,
    ) -> None:
        # `Scratch` asks only for parts with stored arrays, whose reader is a `FormatSource`.
        reader_of: Any = partial(self.decoder.reader_of, plan)
        gather(fetches, samples, out, memory, Scratch(fetches, samples, reader_of))

    def _count_decoding(self, n_rows: int, started: float) -> None:
        self.rows_decoded += n_rows
        self.decoding_seconds += time.perf_counter() - started
