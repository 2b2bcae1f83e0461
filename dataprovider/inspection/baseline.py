"""The format's own library, such as h5py, on a user's data, as most loaders use it: one shuffled
sample at a time.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataprovider.formats.format import Format
from dataprovider.formats.info import DatasetInfo
from dataprovider.samples.origins.origin import Origin
from dataprovider.samples.part import Part
from dataprovider.samples.stored import Reach
from dataprovider.sources.format_source import FormatSource

_FILES = 8  # of each source; they are opened beforehand, which favours the library


def rate(sources: Sequence[FormatSource], seconds: float) -> tuple[int, int, float] | None:
    """Samples, stored bytes and seconds."""
    parts = [
        (
            part.grid.shape if part.grid else (part.n_rows,),
            source._resources.network,
            _reads_of(source, part),
        )
        for source in sources[:_FILES]
        for item in source.locate()[:_FILES]
        for piece in source.divide(item)[:1]
        for part in source.scan(piece)
        if part.n_rows
    ]
    rng, rows, nbytes, started = np.random.default_rng(0), 0, 0, time.perf_counter()
    while parts:
        for part, places in zip(
            rng.integers(len(parts), size=256).tolist(), rng.random((256, 8)).tolist(), strict=True
        ):
            lengths, network, reads = parts[part]
            for origin, reaches, datasets in reads:
                index = _index(origin, reaches, lengths, places)
                nbytes += sum(np.asarray(dataset[index]).nbytes for dataset in datasets)
            rows += 1
            network.end_task()
            if (elapsed := time.perf_counter() - started) > seconds:
                return rows, nbytes, elapsed
    return None


def _reads_of(
    source: FormatSource, part: Part
) -> list[tuple[Origin, tuple[Reach, ...], list[Any]]]:
    format = source._format
    origins = source._context.origins(part.key)
    views = source.layout_of(part).views.values()
    return [
        (
            origins[array],
            reaches,
            [_opened(format, dataset) for dataset in origins[array].datasets()],
        )
        for array, reaches in {(term.array, view.reaches) for view in views for term in view.terms}
    ]


def _opened(format: Format, dataset: DatasetInfo) -> Any:
    return format.open(dataset.path)[dataset.name].native


def _index(
    origin: Origin, reaches: Sequence[Reach], lengths: Sequence[int], places: Sequence[float]
) -> Any:
    """Of the sample that lies at these shares of the sample axes."""
    if origin.flat:
        starts, stops = origin.flat.ranges(slice(row := int(places[0] * (lengths[0] - 1)), row + 1))
        return slice(int(starts[0]), int(stops[0]))
    axes = origin.axes or (() if origin.axis is None else (origin.axis,))
    index: list[int | slice] = [slice(None)] * (max(axes, default=-1) + 1)
    for axis, each in zip(axes, _along_each_axis(reaches, lengths, places), strict=False):
        index[axis] = each
    return index[0] if len(index) == 1 else tuple(index)


def _along_each_axis(
    reaches: Sequence[Reach], lengths: Sequence[int], places: Sequence[float]
) -> Iterator[int | slice]:
    for reach, length, place in zip(reaches, lengths, places, strict=False):
        span = reach.last - reach.offset + 1
        start = int(place * max(0, length - span))  # short of the end, which some datasets lack
        yield slice(start, start + span, reach.step) if reach.window else start
