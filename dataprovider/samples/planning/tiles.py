"""The size of a grid's tiles. Saved states depend on it, so it must never change.

The order shuffles a grid tile by tile. A tile needs the rows beyond it that its windows reach, and
is decoded in whole chunks. Small tiles shuffle best, so they are only as large as it takes to keep
that waste down.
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

# times the data may be decoded, for each axis along which samples overlap; 2.7 for three
_WASTE_ON_AN_AXIS = 1.39
_MIN_TILE_BYTES = 64 * KIB
_USUAL_TILE_BYTES = MIB
_USUAL_TILES = 1024  # in a part
_MAX_TILES = 1 << 18


class _Axis(NamedTuple):
    """One sample axis of a stored array."""

    first: int  # the first and the last stored row that a sample reaches, counted from its start
    last: int
    span: int  # of a chunk


class _Array(NamedTuple):
    row_bytes: int
    axes: tuple[_Axis, ...]


def grid_of(
    layout: StoredLayout,
    origins: Mapping[str, Origin],
    shape: tuple[int, ...],
    starts: Sequence[range],
    strides: tuple[int, ...],
) -> tuple[Grid, int]:
    """Return the grid, and the bytes that a tile holds for each of its samples."""
    on_stride = tuple(map(_multiples_among, starts, strides))
    on_grid = [name for name, array in layout.arrays.items() if array.rows == "grid"]
    arrays = tuple(_describe(layout, name, origins[name]) for name in on_grid)
    tile = (1,) * len(shape)
    row_bytes = 1
    if all(on_stride):
        tile, row_bytes = _choose(arrays, shape, on_stride)
    unstrided = None
    if max(strides) > 1:
        unstrided, _ = grid_of(layout, origins, shape, starts, (1,) * len(shape))
    firsts = tuple(axis_starts.start for axis_starts in on_stride)
    counts = tuple(map(len, on_stride))
    reaches = _reaches(layout, len(shape))
    chunks = tuple(_chunk_span(arrays, axis) for axis in range(len(shape)))
    return Grid(shape, firsts, strides, counts, tile, reaches, chunks, unstrided), row_bytes


def _multiples_among(starts: range, stride: int) -> range:
    return range(starts.start + -starts.start % stride, starts.stop, stride)


def _describe(layout: StoredLayout, name: str, origin: Origin) -> _Array:
    array = layout.arrays[name]
    views = [
        view for view in layout.views.values() if any(term.array == name for term in view.terms)
    ]
    axes = []
    for axis, span in enumerate(_chunk_spans(origin, len(array.axes))):
        first = min(view.reaches[axis].offset for view in views)
        last = max(view.reaches[axis].last for view in views)
        axes.append(_Axis(first, last, span))
    dtype, row_shape = array.kept_row
    return _Array(_counted_itemsize(origin, dtype) * math.prod(row_shape), tuple(axes))


def _reaches(layout: StoredLayout, n_axes: int) -> tuple[tuple[int, int], ...]:
    """Return `Grid.reaches`."""
    reached = [[0] for _ in range(n_axes)]
    for view in layout.views.values():
        for axis, reach in enumerate(view.reaches):
            reached[axis] += [reach.offset, reach.last]
    return tuple((min(rows), max(rows)) for rows in reached)


def _chunk_spans(origin: Origin, rank: int) -> list[int]:
    """Return a chunk's length along each sample axis, in the first dataset of a stored array."""
    leaf = next(origin.leaves(), None)
    if leaf is None or leaf.dataset is None or leaf.dataset.chunks is None:
        return [1] * rank
    return [leaf.dataset.chunks[axis] for axis in leaf.axes]


def _counted_itemsize(origin: Origin, dtype: np.dtype[Any]) -> int:
    """Return the bytes of one value of a stored array.

    An unpacked value counts as its `Packing` says.
    """
    if origin.packing:
        return origin.packing.order_itemsize
    if any(member.origin.packing for member in origin.series):
        return max(_counted_itemsize(member.origin, member.dtype) for member in origin.series)
    return dtype.itemsize


@lru_cache(1024)
def _choose(
    arrays: tuple[_Array, ...], shape: tuple[int, ...], starts: tuple[range, ...]
) -> tuple[tuple[int, ...], int]:
    """Return the samples of a tile on each axis, and the bytes that it holds for each sample."""
    n_axes = len(shape)
    counts = tuple(map(len, starts))
    units = [_unit(arrays, axis, starts[axis].step) for axis in range(n_axes)]
    overlapping_axes = set()
    for array in arrays:
        for axis, (first, last, _) in enumerate(array.axes):
            if last - first >= starts[axis].step:
                overlapping_axes.add(axis)

    def decoded(tile: Sequence[int]) -> int:
        """Return the bytes that a pass over all tiles decodes."""
        total = 0
        for array in arrays:
            rows = [
                _decoded_along(array, axis, shape[axis], starts[axis], tile[axis])
                for axis in range(n_axes)
            ]
            total += array.row_bytes * math.prod(rows)
        return total

    def held(tile: Sequence[int]) -> int:
        """Return the bytes that the samples of one tile reach."""
        total = 0
        for array in arrays:
            nbytes = array.row_bytes
            for axis, (first, last, _) in enumerate(array.axes):
                nbytes *= min(shape[axis], (tile[axis] - 1) * starts[axis].step + last - first + 1)
            total += nbytes
        return total

    def grown(tile: Sequence[int], axis: int) -> list[int]:
        """Return the tile with a quarter more on one axis, in whole units."""
        added = max(1, tile[axis] // units[axis] // 4) * units[axis]
        return [*tile[:axis], min(counts[axis], tile[axis] + added), *tile[axis + 1 :]]

    most_decoded = decoded(counts) * _WASTE_ON_AN_AXIS ** min(3, max(1, len(overlapping_axes)))
    all_bytes = held(counts)
    least_bytes = max(
        _MIN_TILE_BYTES, min(_USUAL_TILE_BYTES, all_bytes // _USUAL_TILES), all_bytes // _MAX_TILES
    )
    tile = list(map(min, units, counts))
    while open_axes := [axis for axis in reversed(range(n_axes)) if tile[axis] < counts[axis]]:
        decoded_now = decoded(tile)
        if decoded_now <= most_decoded and held(tile) >= least_bytes:
            break
        # Grow along the axis that saves most for the samples that it adds. Among equals that is the
        # last axis, whose rows lie together.
        gains = []
        for axis in open_axes:
            larger = grown(tile, axis)
            gains.append(
                (decoded_now - decoded(larger)) * tile[axis] // (larger[axis] - tile[axis])
            )
        if max(gains) > 0:
            chosen = open_axes[gains.index(max(gains))]
        elif decoded_now > most_decoded:
            chosen = min(
                open_axes,
                key=lambda axis: (axis not in overlapping_axes, tile[axis] * starts[axis].step),
            )
        else:
            chosen = open_axes[0]
        tile = grown(tile, chosen)
    return tuple(tile), max(1, -(-held(tile) // math.prod(tile)))


def _chunk_span(arrays: Sequence[_Array], axis: int) -> int:
    """Return the stored rows in a chunk of the largest array that has this axis."""
    with_axis = [array for array in arrays if len(array.axes) > axis]
    if not with_axis:
        return 1
    return max(with_axis, key=lambda array: (len(array.axes), array.row_bytes)).axes[axis].span


def _unit(arrays: Sequence[_Array], axis: int, stride: int) -> int:
    """Return how many starts fill whole chunks of the largest array on this axis."""
    span = _chunk_span(arrays, axis)
    exact = math.lcm(span, stride)
    return exact // stride if exact <= 4 * max(span, stride) else -(-span // stride)


def _decoded_along(array: _Array, axis: int, length: int, starts: range, tile: int) -> int:
    """Return how many stored rows all tiles decode along one axis."""
    n_tiles = -(-len(starts) // tile)
    if axis >= len(array.axes):
        return n_tiles
    first, last, span = array.axes[axis]
    step = -(-n_tiles // _USUAL_TILES)  # of very many, some stand for all
    lows = starts.start + np.arange(0, n_tiles, step) * (tile * starts.step)
    highs = np.minimum(lows + (tile - 1) * starts.step, starts[-1])
    lows = (lows + first).clip(0, length - 1)
    highs = (highs + last).clip(0, length - 1)
    chunk_starts = lows // span * span
    chunk_stops = np.minimum((highs // span + 1) * span, length)
    return int((chunk_stops - chunk_starts).sum()) * n_tiles // len(lows)
