"""How fast the format's own library, such as h5py, reads a user's data.

It is used as most loaders use it: one shuffled sample at a time.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataprovider.samples.origins.origin import Origin
from dataprovider.samples.part import Part
from dataprovider.samples.stored import Reach
from dataprovider.sources.format_source import FormatSource

_FILES = 8  # of each source; they are opened beforehand, which favours the library


class _Read(NamedTuple):
    """What one sample needs of one stored array."""

    origin: Origin
    reaches: tuple[Reach, ...]
    datasets: list[Any]  # the library's own objects


def rate(sources: Sequence[FormatSource], seconds: float) -> tuple[int, int, float] | None:
    """Read random samples, and return how many, their stored bytes, and the seconds that it took.

    The result is None if there are no rows, or if joins or outside values are a part of a sample.
    The library has no plain way to read those.
    """
    if any(field.values or field.index for source in sources for field in source.fields.values()):
        return None
    parts = [
        (source, part, _reads_of(source, part))
        for source in sources[:_FILES]
        for part in _first_parts(source)
    ]
    if not parts:
        return None

    rng = np.random.default_rng(0)
    n_rows = 0
    nbytes = 0
    started = time.perf_counter()
    while True:
        # Drawing many numbers at once keeps the generator's time out of the result.
        part_numbers = rng.integers(len(parts), size=256).tolist()
        for number, shares in zip(part_numbers, rng.random((256, 8)).tolist(), strict=True):
            source, part, reads = parts[number]
            lengths = part.grid.shape if part.grid else (part.n_rows,)
            for origin, reaches, datasets in reads:
                index = _index(origin, reaches, lengths, shares)
                nbytes += sum(np.asarray(dataset[index]).nbytes for dataset in datasets)
            n_rows += 1
            source._resources.network.end_task()
            elapsed = time.perf_counter() - started
            if elapsed > seconds:
                return n_rows, nbytes, elapsed


def _first_parts(source: FormatSource) -> Iterator[Part]:
    for item in source.locate()[:_FILES]:
        for piece in source.divide(item)[:1]:
            yield from (part for part in source.scan(piece) if part.n_rows)


def _reads_of(source: FormatSource, part: Part) -> list[_Read]:
    origins = source._context.origins(part.key)
    views = source.layout_of(part).views.values()
    reads = []
    for array, reaches in {(term.array, view.reaches) for view in views for term in view.terms}:
        infos = origins[array].datasets()
        datasets = [source._format.open(info.path)[info.name].native for info in infos]
        reads.append(_Read(origins[array], reaches, datasets))
    return reads


def _index(
    origin: Origin, reaches: Sequence[Reach], lengths: Sequence[int], places: Sequence[float]
) -> Any:
    """Return the index of the sample that lies at these shares of the sample axes."""
    if origin.flat:
        row = int(places[0] * (lengths[0] - 1))
        starts, stops = origin.flat.ranges(slice(row, row + 1))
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
