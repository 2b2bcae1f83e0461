"""Boxes to try, and what a wrong answer to one says about its cause."""

from collections.abc import Iterator

import numpy as np

from dataprovider.array_types import Array
from dataprovider.formats import Box

_N_RANDOM_BOXES = 12


def boxes_in(shape: tuple[int, ...]) -> Iterator[Box]:
    """Yield the whole, its first and last value, a slab across each axis, and some random boxes."""
    whole = tuple(map(range, shape))
    yield whole
    yield tuple(axis[:1] for axis in whole)
    yield tuple(axis[-1:] for axis in whole)
    for number, axis in enumerate(whole):
        yield (*whole[:number], axis[len(axis) // 2 :], *whole[number + 1 :])
    random = np.random.default_rng(0)
    for _ in range(_N_RANDOM_BOXES):
        ends = [sorted(random.integers(length, size=2).tolist()) for length in shape]
        yield tuple(range(first, last + 1) for first, last in ends)


def strided_arrays(
    shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> Iterator[tuple[str, Array, Array]]:
    """Yield a description, an array of zeros, and a view of that which has the given shape."""
    transposed = np.zeros(shape[::-1], dtype)
    yield "a transposed array", transposed, transposed.T
    larger = np.zeros([length + 2 for length in shape], dtype)
    yield "the middle of a larger array", larger, larger[(slice(1, -1),) * len(shape)]
    interleaved = np.zeros((*shape, 2), dtype)
    yield "every second value of an array", interleaved, interleaved[..., 1]


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def spelt(box: Box) -> str:
    return "[" + ", ".join(f"{axis.start}:{axis.stop}" for axis in box) + "]"


def likely_cause(got: Array, dataset: Array, box: Box) -> str | None:
    """Return the cause of wrong values in a box, if they look like one of the usual slips."""
    expected = dataset[slices(box)]
    if np.array_equal(got, expected):
        return None
    if got.tobytes() == bytes(got.nbytes):
        return "`out` is as it was. Assign with `out[...] = values`, since a result is not used."
    if np.array_equal(got.byteswap(), expected):
        return "Each value has its bytes reversed. Give DatasetInfo.dtype the stored byte order."
    for other in _mistaken_boxes(box):
        if np.array_equal(got, dataset[slices(other)]):
            return (
                f"Those are the values of {spelt(other)}. On every axis, "
                "a box begins at its range's `start`, and ends before its `stop`."
            )
    return None


def _mistaken_boxes(box: Box) -> Iterator[Box]:
    """Yield the box as it is when one axis is off by one, or when its start is ignored."""
    for number, axis in enumerate(box):
        for start in (axis.start - 1, axis.start + 1, 0):
            if start >= 0:
                yield (*box[:number], range(start, start + len(axis)), *box[number + 1 :])
