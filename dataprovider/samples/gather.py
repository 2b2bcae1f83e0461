"""The one way from stored rows to fields: copy, convert and pad."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from dataprovider.array_types import Bounds, Rows
from dataprovider.samples.fetches import Fetch, FetchPlan
from dataprovider.samples.in_memory import BoxesInMemory, RowsInMemory
from dataprovider.samples.like_parts import Cuts, Samples
from dataprovider.samples.outputs import Destination, Outputs
from dataprovider.samples.patches import fetch_patches, put_patches, with_sample_axes_first
from dataprovider.samples.scratch import Scratch
from dataprovider.samples.stored import View
from dataprovider.samples.varying import VaryingRows
from dataprovider.samples.windows import fetch_windows


class Memory(Protocol):
    """Says where the stored arrays lie that some samples need. Each is asked for by its name."""

    def rows(self, name: str) -> RowsInMemory: ...

    def boxes(self, name: str) -> BoxesInMemory: ...

    def files(self, name: str, members: Rows) -> tuple[Rows, Bounds]:
        """Return where the files of a located array are mapped, and the bounds of those maps."""

    def cuts(self, name: str) -> Cuts:
        """Return the cuts of an array that lies in memory as a flat one."""


def gather(
    plan: FetchPlan, samples: Samples, out: Outputs, memory: Memory | None, scratch: Scratch
) -> None:
    """Fill the fields of a plan. It needs no `memory` if all its arrays are in scratch memory."""
    destinations = _Destinations(plan.views, samples, out)
    for fetch in plan.from_memory:
        assert memory
        if fetch.array.rows == "fixed":
            rows = memory.rows(fetch.name)
            if not _take(fetch, rows, samples, out):
                fetch_windows(fetch, rows, samples, destinations)
        elif fetch.array.rows == "grid":
            fetch_patches(fetch, memory.boxes(fetch.name), samples, plan.views, destinations)
        else:
            for target in fetch.targets:
                view = plan.views[target.field]
                varying_rows = _varying_rows(fetch, memory, samples, view.dtype)
                if view.dense:
                    varying_rows.densify_into(*destinations[target.field])
                else:
                    out.put(target.field, varying_rows, samples.places)

    done = scratch.read_past_memory(out)
    for fetch in plan.from_scratch:
        if fetch.array.rows == "grid":
            put_patches(fetch, scratch.patches(fetch), plan.views, destinations)
        elif fetch not in done:
            fetch_windows(fetch, scratch.rows(fetch.name), samples, destinations)

    for field in plan.padded:
        _mark_edges(plan.views[field], samples, destinations[field])
    for field in plan.empty:
        if field not in out.arrays:
            destinations.add_interim(field)
    for field, array in destinations.interim.items():
        out.put(field, array, samples.places)


class _Destinations(dict[str, Destination]):
    """Where each field goes.

    A field's rows may have one shape in these parts and another elsewhere. It has no array in the
    outputs then, and goes through an interim one.
    """

    def __init__(self, views: Mapping[str, View], samples: Samples, out: Outputs) -> None:
        self._views = views
        self._samples = samples
        self._arrays = out.arrays
        self.interim: dict[str, Any] = {}

    def __missing__(self, field: str) -> Destination:
        if field in self._arrays:
            self[field] = Destination(self._arrays[field], self._samples.places)
        else:
            self.add_interim(field)
        return self[field]

    def add_interim(self, field: str) -> None:
        view = self._views[field]
        self.interim[field] = np.empty((len(self._samples), *view.sample_shape), view.dtype)
        self[field] = Destination(self.interim[field], None)


def _take(fetch: Fetch, rows: RowsInMemory, samples: Samples, out: Outputs) -> bool:
    """Fill a field with a single `take`, if that can be done.

    With hundreds of narrow fields, any more calls for each would take longer than their rows.
    """
    if not fetch.is_plain or samples.places is not None:
        return False
    array = out.arrays.get(fetch.targets[0].field)
    if array is None or array.dtype != fetch.dtype:
        return False
    rows.take(samples.rows_in(fetch.array), array)
    return True


def _varying_rows(
    fetch: Fetch, memory: Memory, samples: Samples, delivered: np.dtype[Any]
) -> VaryingRows:
    in_memory = memory.rows(fetch.name)
    if fetch.array.rows == "flat":
        starts, stops = memory.cuts(fetch.name).of(samples.members, samples.numbers)
        return VaryingRows.cut(fetch.array, in_memory, starts, stops, delivered)
    rows = samples.rows_in(fetch.array)
    if fetch.array.rows == "varying":
        return VaryingRows.in_blocks(fetch.array, in_memory, rows, delivered)
    if fetch.array.rows == "located":
        files = memory.files(fetch.name, samples.members)
        return VaryingRows.located(fetch.array, in_memory, rows, files, delivered)
    shapes = samples.like_parts.row_shapes[fetch.name].take(samples.members, axis=0)
    addresses = in_memory.addresses(rows)
    return VaryingRows(
        bounds=in_memory.bounds,
        addresses=addresses,
        sizes=shapes.prod(axis=1) * fetch.dtype.itemsize,
        shapes=shapes,
        stored=fetch.dtype,
        delivered=delivered,
    )


def _mark_edges(view: View, samples: Samples, out: Destination) -> None:
    """Fill a mask, or zero the rows that lie beyond the edge of their part."""
    is_mask = not view.terms
    if not is_mask and view.pad != "zero":
        return
    array, places = out
    if is_mask:
        array[slice(None) if places is None else places] = True

    array = with_sample_axes_first(view, array)
    lowest, highest = samples.bounds(view.short)
    for axis, reach in enumerate(view.reaches):
        rows = reach.stored_rows(samples.starts[:, axis])
        is_beyond = (rows < lowest[:, axis, None]) | (rows > highest[:, axis, None])
        which, steps = np.nonzero(is_beyond)
        if places is not None:
            which = places[which]
        index: Any = (which, *[slice(None)] * axis, steps)
        array[index] = np.zeros((), array.dtype)
