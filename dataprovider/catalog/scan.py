"""Look at every source once, in parallel, and report every problem together."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from dataprovider import machine
from dataprovider.array_types import Mask
from dataprovider.catalog import schema
from dataprovider.catalog.catalog import Catalog, Found
from dataprovider.catalog.class_indices import settle_spellings
from dataprovider.catalog.classes import match_names
from dataprovider.catalog.contents import Overlay
from dataprovider.catalog.open_types import with_types_settled
from dataprovider.catalog.parallel import Progress, run_all
from dataprovider.catalog.placement.grouping import offers_arrays
from dataprovider.catalog.scan_cache import ScanCache
from dataprovider.comm.messages import Seat, Traffic
from dataprovider.errors import DataProviderError, WorkerError, blame, combined
from dataprovider.files.resources import Resources
from dataprovider.options import Options
from dataprovider.samples import disagreement, times
from dataprovider.samples.field import Field
from dataprovider.samples.labels import ClassName
from dataprovider.samples.part import Part
from dataprovider.sources.fields_as_arrays import measure_fields
from dataprovider.sources.source import LiveSource, Source

_MAX_GAPS = 1 << 20  # integers below the largest label are classes too, although no row has them

T = TypeVar("T")
Filter = Callable[..., Any] | Mapping[ClassName, Callable[..., Any]]


class Scan:
    """One look at all the sources. Each stage runs in parallel, and its errors are reported together.

    Args:
        cpus: How many processes it may keep busy. With 1, it starts none.
    """

    def __init__(
        self, sources: Sequence[Source], resources: Resources, *, cpus: int = 1, progress: Progress = lambda *_: None
    ) -> None:
        self._sources, self._resources = sources, resources
        self._run_all = partial(run_all, cpus=cpus, progress=progress, before_fork=resources.close_files)
        self._errors: list[DataProviderError] = []
        self._traffic = Traffic()
        for source in sources:
            source.use(resources)

    def catalog(
        self,
        options: Options,
        filters: Filter | None = None,
        *,
        memory: int | None = None,
        worker_init: Callable[[], Callable[[int], object] | None] = lambda: None,
    ) -> Catalog:
        """`memory` is this provider's share of the machine's. `worker_init` loads the function of that name."""
        try:
            return self._catalog(options, filters, memory)
        except WorkerError:
            # A dataset's items may depend on worker_init_function, which otherwise runs only in readers.
            if not any(source.seeded for source in self._sources) or not (function := worker_init()):
                raise
        function(0)
        self._errors.clear()
        return self._catalog(options, filters, memory)

    def _catalog(self, options: Options, filters: Filter | None, memory: int | None) -> Catalog:
        try:
            source_of, parts = self._parts(check_labels=filters is None)
            settle_spellings(parts, options)
            found = Found(parts, source_of)
            if filters is not None:
                found.filters = self._filter_masks(found, filters, options)
        finally:
            self._resources.close_files()
        self._traffic.add(self._resources.network.end_task())
        found.traffic = self._traffic
        return Catalog(self._sources, found, options, memory or machine.memory())

    def _run(self, work: Callable[..., Sequence[T]], jobs: Sequence[tuple[Any, ...]]) -> list[Sequence[T]]:
        """Each job starts with its source. One that fails gives nothing, and its error is kept for later."""
        end_task, results = self._resources.network.end_task, []
        for result, traffic in self._run_all(lambda index: (_attempt(work, *jobs[index]), end_task()), len(jobs)):
            results.append(result)
            self._traffic.add(traffic)
        self._errors += [result for result in results if isinstance(result, DataProviderError)]
        return [[] if isinstance(result, DataProviderError) else result for result in results]

    def _parts(self, check_labels: bool) -> tuple[list[int], list[Part]]:
        """Every part, and the number of its source. Those of live sources come last."""
        sources, cache = self._sources, ScanCache(self._sources)
        numbers = sorted(range(len(sources)), key=lambda number: isinstance(sources[number], LiveSource))
        located = self._run(lambda source: source.locate(), [(sources[number],) for number in numbers])
        items = [(number, item) for number, own in zip(numbers, located, strict=True) for item in own]
        self._resources.n_files = len(items)
        started = time.monotonic()
        by_source: dict[int, list[Part]] = {number: [] for number in numbers}
        for (number, _), own in zip(items, self._scan_items(items, cache), strict=True):
            by_source[number] += own
        if not self._errors:
            by_source = with_types_settled(by_source)

        source_of, parts = list[int](), list[Part]()
        for number, own in by_source.items():
            joined = _attempt(_joined, sources[number], own) if not self._errors else own
            if isinstance(joined, DataProviderError):
                self._errors.append(joined)
            else:
                source_of += [number] * len(joined)
                parts += joined
        _share_what_is_equal(parts)
        faults = _label_faults(parts, {}) if check_labels else []
        faults += times.conflicts((part.name, part.time_units) for part in parts)
        if errors := self._errors + faults + schema.conflicts(parts) + disagreement.conflicts(parts):
            raise combined(errors)
        cache.save(time.monotonic() - started)
        if barren := sorted(set(numbers) - set(source_of)):
            raise combined([sources[number].nothing_found() for number in barren])
        return source_of, parts

    def _scan_items(self, items: list[tuple[int, Any]], cache: ScanCache) -> list[list[Part]]:
        known = cache.get_all(items)
        todo = {at: (self._sources[number], item) for at, (number, item) in enumerate(items) if known[at] is None}
        divided = self._run(lambda source, item: source.divide(item), list(todo.values()))
        pieces = [(todo[at][0], piece) for at, own in zip(todo, divided, strict=True) for piece in own]
        scanned = iter(self._run(scan_piece, pieces))
        for at, own in zip(todo, divided, strict=True):
            known[at] = parts = [part for _ in own for part in next(scanned)]
            cache.put(*items[at], parts)
        return [parts or [] for parts in known]

    def _filter_masks(self, found: Found, filters: Filter, options: Options) -> dict[int, Mask]:
        if isinstance(filters, Mapping):
            labels = [name for part in found.parts if part.labels for name in part.labels.names]
            mentioned = dict.fromkeys([*labels, *(source.class_name for source in self._sources)])
            names = [name for name in mentioned if isinstance(name, str | int)]
            gaps = range(min(_MAX_GAPS, max((name for name in labels if isinstance(name, int)), default=0)))
            categories = [name for part in found.parts if part.labels for name in part.labels.categories]
            without_rows = options.class_index_map or [*gaps, *categories]
            matched = match_names(filters, names, "filter_function", without_rows)
            filters = {names[place]: function for place, function in matched.items()}
        owners = [self._sources[number] for number in found.source_of]
        masks = self._run(_filter, [(owner, part, filters) for owner, part in zip(owners, found.parts, strict=True)])
        kept = {place: own[0] for place, own in enumerate(masks) if own}
        if errors := self._errors or _label_faults(found.parts, kept):
            raise combined(errors)
        return kept


def _label_faults(parts: Sequence[Part], kept: Mapping[int, Mask]) -> list[DataProviderError]:
    return [fault for at, part in enumerate(parts) if part.labels for fault in part.labels.faults(kept.get(at))]


def _share_what_is_equal(parts: Sequence[Part]) -> None:
    """Like parts then take little memory, and are told from others by identity."""
    shared: dict[Any, Any] = {}
    for part in parts:
        part.fields = shared.setdefault(tuple(part.fields.items()), part.fields)
        part.stamps = shared.setdefault(part.stamps, part.stamps) if part.stamps else ()
        part.meanings = shared.setdefault(("meanings", *part.meanings.items()), part.meanings)
        if part.storage:
            part.storage.layout = shared.setdefault(part.storage.layout, part.storage.layout)


def scan_piece(source: Source, piece: Any) -> Sequence[Part]:
    parts = source.scan(piece)
    for part in parts:
        part.fields = {name: info.normalised() for name, info in part.fields.items()}
        if part.n_rows and not offers_arrays(source):
            part.field_sizes = measure_fields(source, part)
        if source.label is not None and part.n_rows and part.labels is None:
            part.labels = source.labels(part)
    return parts


def _joined(source: Source, parts: list[Part]) -> list[Part]:
    parts = source.join(parts)
    if isinstance(source.split_by, Field) and source.split:
        return [
            replace(part, split_keys=part.split_keys or source.split_keys(part)) if part.n_rows else part
            for part in parts
        ]
    return parts


def _filter(source: Source, part: Part, filters: Filter) -> list[Mask]:
    def apply(function: Callable[..., Any]) -> Mask:
        try:
            return source.filter_mask(part, function)
        except Exception as error:
            raise blame(f"filter_function, on {part.name},", error) from None

    if not part.n_rows:
        return []
    if not isinstance(filters, Mapping):
        return [apply(filters)]
    masks = []
    for code, name in enumerate(part.labels.names if part.labels else [source.class_name]):
        if isinstance(name, str | int) and name in filters:
            codes = part.labels.codes if part.labels else None
            masks.append(apply(filters[name]) | (False if codes is None else codes != code))
    return [np.logical_and.reduce(masks)] if masks else []


def _attempt(work: Callable[..., T], source: Source, *arguments: Any) -> T | DataProviderError:
    try:
        return work(source, *arguments)
    except Exception as error:
        if isinstance(error, DataProviderError):
            error.__traceback__ = error.__context__ = None  # their frames would keep the user's files open
        return blame(f"Scanning a {type(source).__name__}", error)


def scan_snapshot(sources: Sequence[Source], catalog: Catalog, snapshot: tuple[int, ...]) -> Overlay:
    versions = zip(catalog.live, snapshot, strict=True)
    parts = [
        part
        for number, version in versions
        for part in _joined(sources[number], list(scan_piece(sources[number], version)))
    ]
    settle_spellings(parts, catalog.options)
    return catalog.overlay(sources, snapshot, parts)


def _seat_at(index: int, seat: Seat | None) -> Seat | None:
    """Two sources of a provider may read one set, and then must not be taken for a rank that comes twice."""
    return seat and replace(seat, job=f"{seat.job}, source {index}")


def take_snapshot(
    sources: Sequence[Source], wanted: tuple[int, ...] | None, keep: Sequence[tuple[int, ...]], seat: Seat | None
) -> tuple[int, ...] | None:
    """Hold the live sources' rows as they are now, or as of `wanted`, and those of `keep`. None if they are gone."""
    live = [source for source in sources if isinstance(source, LiveSource)]
    versions = [
        source.snapshot(wanted[index] if wanted else None, [each[index] for each in keep], _seat_at(index, seat))
        for index, source in enumerate(live)
    ]
    held = tuple(version for version in versions if version is not None)
    return held if len(held) == len(live) else None
