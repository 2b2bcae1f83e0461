"""The size of a grid's tiles. Saved states depend on it, so it must never change.

A tile is cached with the rows beyond it that its windows reach, and is decoded in whole chunks. Small tiles shuffle
best, so they are only as large as it takes to keep that waste down.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dataprovider.samples.grid import Grid
from dataprovider.samples.origins.origin import Origin
from dataprovider.samples.stored import StoredLayout
from dataprovider.sizes import KIB, MIB

_WASTE_ON_AN_AXIS = 1.39  # times the data may be decoded, for each axis along which samples overlap; 2.7 for three
_MIN_TILE_BYTES, _USUAL_TILE_BYTES = 64 * KIB, MIB
_USUAL_TILES, _MAX_TILES = 1024, 1 << 18  # in a part


class _Array(NamedTuple):
    row_bytes: int
    axes: tuple[tuple[int, int, int], ...]  # on each: the first and last row that a sample reaches, and a chunk's span


def grid_of(
    layout: StoredLayout,
    origins: Mapping[str, Origin],
    shape: tuple[int, ...],
    starts: Sequence[range],
    strides: tuple[int, ...],
) -> tuple[Grid, int]:
    """The grid, and the bytes that a tile holds for each of its samples."""
    on_stride = tuple(
        range(own.start + -own.start % stride, own.stop, stride) for own, stride in zip(starts, strides, strict=True)
    )
    arrays = []
    for name, array in layout.arrays.items():
        if array.rows == "grid":
            views = [view for view in layout.views.values() if any(term.array == name for term in view.terms)]
            spans = _chunk_spans(origins[name], len(array.axes))
            axes = tuple(
                (min(own.offset for own in reaches), max(own.last for own in reaches), span)
                for span, *reaches in zip(spans, *(view.reaches for view in views), strict=True)
            )
            dtype, row = array.kept_row
            arrays.append(_Array(_counted_itemsize(origins[name], dtype) * math.prod(row), axes))
    tile, row_bytes = _choose(tuple(arrays), shape, on_stride) if all(on_stride) else ((1,) * len(shape), 1)
    unstrided = None
    if max(strides) > 1:
        unstrided, _ = grid_of(layout, origins, shape, starts, (1,) * len(shape))
    firsts = tuple(axis_starts.start for axis_starts in on_stride)
    counts = tuple(map(len, on_stride))
    reaches = _reaches(layout, len(shape))
    chunks = tuple(_chunk_span(arrays, axis) for axis in range(len(shape)))
    return Grid(shape, firsts, strides, counts, tile, reaches, chunks, unstrided), row_bytes


def _reaches(layout: StoredLayout, n_axes: int) -> tuple[tuple[int, int], ...]:
    """Return `Grid.reaches`."""
    reached = [[0] for _ in range(n_axes)]
    for view in layout.views.values():
        for axis, reach in enumerate(view.reaches):
            reached[axis] += [reach.offset, reach.last]
    return tuple((min(rows), max(rows)) for rows in reached)


def _chunk_spans(origin: Origin, rank: int) -> list[int]:
    """Return the length of a chunk along each sample axis, in the first dataset of a stored array."""
    leaf = next(origin.leaves(), None)
    if leaf is None or leaf.dataset is None or leaf.dataset.chunks is None:
        return [1] * rank
    return [leaf.dataset.chunks[axis] for axis in leaf.axes]


def _counted_itemsize(origin: Origin, dtype: np.dtype[Any]) -> int:
    """Return the bytes of one value of a stored array. An unpacked value counts as its `Packing` says."""
    if origin.packing:
        return origin.packing.order_itemsize
    if any(member.origin.packing for member in origin.series):
        return max(_counted_itemsize(member.origin, member.dtype) for member in origin.series)
    return dtype.itemsize


@lru_cache(1024)
def _choose(
    arrays: tuple[_Array, ...], shape: tuple[int, ...], starts: tuple[range, ...]
) -> tuple[tuple[int, ...], int]:
    rank, counts = len(shape), tuple(map(len, starts))

    def decoded(tile: Sequence[int]) -> int:
        """The bytes that a pass over all tiles decodes."""
        return sum(
            array.row_bytes
            * math.prod(_decoded_along(array, axis, shape[axis], starts[axis], tile[axis]) for axis in range(rank))
            for array in arrays
        )

    def held(tile: Sequence[int]) -> int:
        return sum(
            array.row_bytes
            * math.prod(
                min(shape[a], (tile[a] - 1) * starts[a].step + last - first + 1)
                for a, (first, last, _) in enumerate(array.axes)
            )
            for array in arrays
        )

    def grown(tile: Sequence[int], axis: int) -> list[int]:
        length = min(counts[axis], tile[axis] + max(1, tile[axis] // units[axis] // 4) * units[axis])
        return [*tile[:axis], length, *tile[axis + 1 :]]

    units = [_unit(arrays, axis, starts[axis].step) for axis in range(rank)]
    tile = list(map(min, units, counts))
    overlapping = {
        a for array in arrays for a, (first, last, _) in enumerate(array.axes) if last - first >= starts[a].step
    }
    most = decoded(counts) * _WASTE_ON_AN_AXIS ** min(3, max(1, len(overlapping)))
    total = held(counts)
    least_bytes = max(_MIN_TILE_BYTES, min(_USUAL_TILE_BYTES, total // _USUAL_TILES), total // _MAX_TILES)
    while open_axes := [axis for axis in reversed(range(rank)) if tile[axis] < counts[axis]]:
        now = decoded(tile)
        if now <= most and held(tile) >= least_bytes:
            break
        # The axis that saves most for the samples that it adds. Among equals, the last, whose rows lie together.
        gains = [
            (now - decoded(grown(tile, axis))) * tile[axis] // (grown(tile, axis)[axis] - tile[axis])
            for axis in open_axes
        ]
        shortest = min(open_axes, key=lambda axis: (axis not in overlapping, tile[axis] * starts[axis].step))
        tile = grown(
            tile, open_axes[gains.index(max(gains))] if max(gains) > 0 else shortest if now > most else open_axes[0]
        )
    return tuple(tile), max(1, -(-held(tile) // math.prod(tile)))


def _chunk_span(arrays: Sequence[_Array], axis: int) -> int:
    """Return the stored rows in a chunk of the largest array that has this axis."""
    with_axis = [array for array in arrays if len(array.axes) > axis]
    if not with_axis:
        return 1
    return max(with_axis, key=lambda array: (len(array.axes), array.row_bytes)).axes[axis][2]


def _unit(arrays: Sequence[_Array], axis: int, stride: int) -> int:
    """The starts that fill whole chunks of the largest array on this axis."""
    span = _chunk_span(arrays, axis)
    exact = math.lcm(span, stride)
    return exact // stride if exact <= 4 * max(span, stride) else -(-span // stride)


def _decoded_along(array: _Array, axis: int, length: int, starts: range, tile: int) -> int:
    """The stored rows that all tiles decode along one axis."""
    n_tiles = -(-len(starts) // tile)
    if axis >= len(array.axes):
        return n_tiles
    first, last, span = array.axes[axis]
    step = -(-n_tiles // _USUAL_TILES)  # of very many, some stand for all
    lows = starts.start + np.arange(0, n_tiles, step) * (tile * starts.step)
    highs = np.minimum(lows + (tile - 1) * starts.step, starts[-1])
    lows, highs = (lows + first).clip(0, length - 1), (highs + last).clip(0, length - 1)
    return int((np.minimum((highs // span + 1) * span, length) - lows // span * span).sum()) * n_tiles // len(lows)
