"""Look at every source once, in parallel, and report every problem together."""

import dataclasses
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import numpy as np

from dataprovider import machine, processes
from dataprovider.array_types import Mask
from dataprovider.catalog import schema
from dataprovider.catalog.catalog import Catalog, Found, classes_of
from dataprovider.catalog.options import CatalogOptions
from dataprovider.catalog.scan_cache import ScanCache
from dataprovider.catalog.selection import filter_mask
from dataprovider.errors import DataProviderError, WorkerError, blame, combined
from dataprovider.sources.labels import ClassName
from dataprovider.sources.source import LiveSource, Part, Source

T = TypeVar("T")
Filter = Callable[..., Any] | Mapping[ClassName, Callable[..., Any]]
Progress = Callable[[int, int], None]

_ALONE_SECONDS = 0.1  # work that is over this soon is not worth a pool
_MAX_SCANNERS = 32

_job: Callable[[int], Any]  # what the pool's processes run; they inherit it by forking


def scan(sources: Sequence[Source], options: CatalogOptions, filters: Filter | None, progress: Progress) -> Catalog:
    errors: list[DataProviderError] = []

    def run(work: Callable[..., Sequence[T]], jobs: Sequence[tuple[Any, ...]]) -> list[Sequence[T]]:
        results = _map(lambda index: _attempt(work, *jobs[index]), len(jobs), progress)
        errors.extend(result for result in results if isinstance(result, DataProviderError))
        return [[] if isinstance(result, DataProviderError) else result for result in results]

    numbers = sorted(range(len(sources)), key=lambda number: isinstance(sources[number], LiveSource))
    located = run(lambda source: source.locate(), [(sources[number],) for number in numbers])
    items = [(number, item) for number, own in zip(numbers, located, strict=True) for item in own]
    kept = ScanCache(sources)
    known = [kept.get(number, item) for number, item in items]
    todo = [place for place, parts in enumerate(known) if parts is None]
    started = time.monotonic()
    divided = run(lambda source, item: source.divide(item), [(sources[items[at][0]], items[at][1]) for at in todo])
    pieces = [(sources[items[at][0]], piece) for at, own in zip(todo, divided, strict=True) for piece in own]
    scanned = iter(run(scan_piece, pieces))
    for at, own in zip(todo, divided, strict=True):
        known[at] = new = [part for _ in own for part in next(scanned)]
        kept.put(*items[at], new)
    by_source: dict[int, list[Part]] = {number: [] for number in numbers}
    for (number, _), described in zip(items, known, strict=True):
        by_source[number] += described or ()
    joined = [_attempt(lambda source, own: source.join(own), sources[n], own) for n, own in by_source.items()]
    errors += [each for each in joined if isinstance(each, DataProviderError)]
    pairs = [(n, part) for n, own in zip(numbers, joined, strict=True) if isinstance(own, list) for part in own]
    source_of, parts = [number for number, _ in pairs], [part for _, part in pairs]
    if errors := errors + schema.conflicts(parts):
        raise combined(errors)
    kept.save(time.monotonic() - started)

    if barren := sorted(set(numbers) - set(source_of)):
        raise combined([sources[number].nothing_found() for number in barren])
    shared: dict[tuple[Any, ...], Any] = {}
    for part in parts:
        part.fields = shared.setdefault(tuple(part.fields.items()), part.fields)
        part.stamps = shared.setdefault(part.stamps, part.stamps) if part.stamps else ()
    found = Found(parts, source_of, classes_of(sources, parts, options))

    if filters is not None:
        if isinstance(filters, Mapping):
            matched = found.classes.match(filters, "filter_function")
            filters = {found.classes.names[place]: function for place, function in matched.items()}
        masks = run(_filter, [(sources[number], part, filters) for number, part in zip(source_of, parts, strict=True)])
        if errors:
            raise combined(errors)
        found.filters = {place: own[0] for place, own in enumerate(masks) if own}
    return Catalog(sources, found, options)


def scan_piece(source: Source, piece: Any) -> Sequence[Part]:
    parts = source.scan(piece)
    for part in parts:
        part.fields = {name: info.normalised() for name, info in part.fields.items()}
        if source.label is not None and part.n_rows and part.labels is None:
            part.labels = source.labels(part)
    return parts


def _filter(source: Source, part: Part, filters: Filter) -> list[Mask]:
    def apply(function: Callable[..., Any]) -> Mask:
        try:
            return filter_mask(source.filter(part, function), part)
        except Exception as error:
            raise blame(f"filter_function, on {part.name},", error) from None

    if not part.n_rows:
        return []
    if not isinstance(filters, Mapping):
        return [apply(filters)]
    masks = []
    for code, name in enumerate(part.labels.names if part.labels else [source.class_name]):
        if name is not None and name in filters:
            codes = part.labels.codes if part.labels else None
            masks.append(apply(filters[name]) | (False if codes is None else codes != code))
    return [np.logical_and.reduce(masks)] if masks else []


def _attempt(work: Callable[..., T], source: Source, *arguments: Any) -> T | DataProviderError:
    try:
        return work(source, *arguments)
    except Exception as error:
        return blame(f"Scanning a {type(source).__name__}", error)


def _map(job: Callable[[int], T], count: int, progress: Progress) -> list[T]:
    global _job
    results: list[T] = []
    workers, deadline = min(machine.cpus(), _MAX_SCANNERS), time.monotonic() + _ALONE_SECONDS
    while len(results) < count and (workers == 1 or len(results) == count - 1 or time.monotonic() < deadline):
        results.append(job(len(results)))
        progress(len(results), count)
    if left := count - len(results):
        _job = job
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(min(workers, left), context, processes.end_with, (os.getpid(),)) as pool:
            try:
                for result in pool.map(_run, range(len(results), count), chunksize=max(1, left // (64 * workers))):
                    results.append(result)
                    progress(len(results), count)
            except BrokenProcessPool:
                raise WorkerError("A process died while scanning the files. One of them may be corrupt.") from None
    return results


def _run(index: int) -> Any:
    return _job(index)


def again(sources: Sequence[Source], catalog: Catalog, options: CatalogOptions, snapshot: Sequence[int]) -> Catalog:
    """The catalog with its live sources as of `snapshot`."""
    assert catalog.found is not None
    parts = catalog.parts[: catalog.n_static]
    for number, version in zip(catalog.live, snapshot, strict=True):
        parts += scan_piece(sources[number], version)
    if errors := schema.conflicts(parts):
        raise combined(errors)
    return Catalog(sources, dataclasses.replace(catalog.found, parts=parts), options)
