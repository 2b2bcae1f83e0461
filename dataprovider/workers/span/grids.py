"""Carry out a `Fetch` on a grid. Each sample is a strided view of a box of stored rows, in a map or in the cache."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.placement.fetches import Fetch
from dataprovider.memory.copying import STAGE_BYTES, memory_between
from dataprovider.sizes import KIB
from dataprovider.sources import boxes
from dataprovider.sources.stored import StoredArray, View
from dataprovider.workers.span.fetching import Destination

_LOOPED_FROM = 16 * KIB  # from this size on, a turn of a Python loop for each sample costs less than a second copy


class Boxes(NamedTuple):
    """For each sample, the box that holds it."""

    addresses: Rows
    corners: Rows  # as (samples, axes), like the next two
    lengths: Rows
    starts: Rows  # of the samples themselves


def fetch_boxes(
    fetch: Fetch, stored: StoredArray, found: Boxes, views: Mapping[str, View], out: Mapping[str, Destination]
) -> None:
    """Rows beyond an edge come as the row at that edge."""
    reaches = fetch.view.reaches
    firsts = found.starts - found.corners + [reach.offset for reach in reaches]
    lasts = found.starts - found.corners + [reach.last for reach in reaches]
    inside = ((firsts >= 0) & (lasts < found.lengths)).all(axis=1)
    shapes, shape_of = np.unique(found.lengths, axis=0, return_inverse=True)
    delivery = _Delivery(fetch, views, out)
    for number, lengths in enumerate(shapes.tolist()):
        own = shape_of.ravel() == number
        shape = stored.box_shape(lengths, fetch.shape)
        low, nbytes = int(found.addresses[own].min()), math.prod(shape) * fetch.dtype.itemsize
        memory = memory_between(low, int(found.addresses[own].max()) + nbytes)

        def box_at(offset: int, shape: tuple[int, ...] = shape, memory: Array = memory) -> Array:
            return np.moveaxis(np.ndarray(shape, fetch.dtype, memory, offset), stored.axes, range(len(reaches)))

        if len(chosen := np.flatnonzero(own & inside)):
            box = box_at(0)
            offsets = found.addresses[chosen] - low + firsts[chosen] @ box.strides[: len(reaches)]
            sample = boxes.cut(box, [reach.offset for reach in reaches], reaches, [0] * len(reaches))
            # A sample starts at every byte, so that NumPy's indexing reaches each wherever it lies.
            every = np.ndarray((int(offsets.max()) + 1, *sample.shape), fetch.dtype, memory, 0, (1, *sample.strides))
            delivery.many(every, offsets, chosen)
        for at in np.flatnonzero(own & ~inside).tolist():
            box = box_at(int(found.addresses[at]) - low)
            delivery.one(boxes.cut(box, found.corners[at].tolist(), reaches, found.starts[at].tolist()), at)


class _Delivery:
    """Converts samples, as (windows..., row), into the fields of one fetch."""

    def __init__(self, fetch: Fetch, views: Mapping[str, View], out: Mapping[str, Destination]) -> None:
        self._targets = [
            (target, views[target.field], boxes.windows_first(views[target.field], array), places)
            for target in fetch.targets
            for array, places in [out[target.field]]
        ]

    def one(self, sample: Array, at: int) -> None:
        for target, view, array, places in self._targets:
            place = at if places is None else int(places[at])
            boxes.put(view, sample[None], target.columns, target.slot, array[place : place + 1])

    def many(self, every: Array, offsets: Rows, chosen: Rows) -> None:
        nbytes = every[:1].nbytes
        if nbytes >= _LOOPED_FROM:
            for offset, at in zip(offsets.tolist(), chosen.tolist(), strict=True):
                self.one(every[offset], at)
            return
        for start in range(0, len(chosen), step := STAGE_BYTES // max(1, nbytes)):
            staged, own = every[offsets[start : start + step]], chosen[start : start + step]
            for target, view, array, places in self._targets:
                field = array if target.slot is None else array[..., target.slot]
                converted = staged
                if target.columns is not None or staged.dtype != array.dtype:
                    converted = np.empty((len(own), *field.shape[1:]), array.dtype)
                    boxes.put(view, staged, target.columns, None, converted)
                field[own if places is None else places[own]] = converted
