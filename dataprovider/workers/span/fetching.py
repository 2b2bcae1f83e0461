"""Carry out a `Fetch`: copy each sample's stored rows from where they lie, and convert them into its fields."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.placement.fetches import Fetch, Target
from dataprovider.memory.copying import STAGE_BYTES, as_bytes, copy_rows
from dataprovider.sources import values
from dataprovider.workers.span.finders import RowFinder
from dataprovider.workers.span.samples import Samples

# With many fields in one stored row, the stage grows, or the calls for each field would take longer than its rows.
_FIELDS_FOR_A_STAGE, _MAX_STAGES = 16, 32


class Destination(NamedTuple):
    """A field's array, and the place in it of each sample. None stands for all its rows in order."""

    array: Array
    places: Rows | None

    def only(self, chosen: Rows) -> "Destination":
        return Destination(self.array, chosen if self.places is None else self.places.take(chosen))


def fetch_into(fetch: Fetch, finder: RowFinder, samples: Samples, out: Mapping[str, Destination]) -> None:
    """Rows beyond a part's edge come as the row at that edge."""
    reach = fetch.view.reach
    firsts = samples.rows + reach.offset if reach.offset else samples.rows
    in_one_piece = np.array((fetch.offsets is None and reach.step == 1) or reach.length == 1)
    if fetch.view.pad:
        lowest, highest = samples.bounds(fetch.view)
        in_one_piece = in_one_piece & (firsts >= lowest) & (samples.rows + reach.last <= highest)
        firsts = firsts.clip(lowest, highest)
    if reach.length > 1:
        in_one_piece = in_one_piece & finder.unbroken(firsts, reach.length)
    if reach.length == 1 or in_one_piece.all():
        _deliver(fetch, _StoredRows(fetch, finder, samples, firsts[:, None], reach.length), out)
        return
    in_one_piece = np.broadcast_to(in_one_piece, len(samples))
    if len(chosen := np.flatnonzero(in_one_piece)):
        found = _StoredRows(fetch, finder, samples.only(chosen), firsts[chosen, None], reach.length)
        _deliver(fetch, found, {each.field: out[each.field].only(chosen) for each in fetch.targets})
    chosen = np.flatnonzero(~in_one_piece)
    broken = samples.only(chosen)
    rows = reach.stored_rows(broken.rows).clip(*(edge[:, None] for edge in broken.bounds(fetch.view)))
    found = _StoredRows(fetch, finder, broken, rows, 1)
    _deliver(fetch, found, {each.field: out[each.field].only(chosen) for each in fetch.targets})


class _StoredRows:
    """For each sample, one or more stretches of `length` stored rows, which begin at `firsts`."""

    def __init__(self, fetch: Fetch, finder: RowFinder, samples: Samples, firsts: Rows, length: int) -> None:
        self._finder, self._firsts, self._offsets = finder, firsts, fetch.offsets
        self._runs = finder.runs(samples, firsts)
        self._width = length * fetch.row_bytes // (1 if fetch.offsets is None else len(fetch.offsets))
        self._grid = finder.grid if fetch.offsets is None and fetch.view.reach.length == 1 else None

    def __len__(self) -> int:
        return len(self._firsts)

    @cached_property
    def _addresses(self) -> Rows:
        """As (samples, pieces)."""
        addresses = self._finder.addresses(self._runs, self._firsts)
        if self._offsets is None:
            return addresses
        return (addresses[:, :, None] + self._offsets).reshape(len(self), -1)

    def copy(self, own: slice, out: Array, places: Rows | None = None) -> None:
        """The samples `own` to the rows of `out`, which is C-contiguous."""
        if self._grid and places is None and self._grid.can_take_into(out):
            self._grid.take(None if self._runs is None else self._runs[own], self._firsts[own, 0], out)
            return
        addresses = self._addresses[own]
        if places is not None and (count := addresses.shape[1]) > 1:
            places = (places[:, None] * count + np.arange(count)).ravel()
        copy_rows(addresses.ravel(), self._width, as_bytes(out).reshape(-1, self._width), places)


def _deliver(fetch: Fetch, found: _StoredRows, out: Mapping[str, Destination]) -> None:
    converted = []
    for target in fetch.targets:
        array, places = out[target.field]
        if target == Target(target.field) and array.dtype == fetch.dtype:
            found.copy(slice(None), array, places)
        else:
            converted.append(target)
    if not converted:
        return
    window = () if fetch.view.reach.window is None else (fetch.view.reach.window,)
    stage_bytes = STAGE_BYTES * min(_MAX_STAGES, 1 + len(converted) // _FIELDS_FOR_A_STAGE)
    step = max(1, stage_bytes // (fetch.row_bytes * fetch.view.reach.length))
    stage = np.empty((min(step, len(found)), *window, *fetch.shape), fetch.dtype)
    for start in range(0, len(found), step):
        own, staged = slice(start, start + step), stage[: len(found) - start]
        found.copy(own, staged)
        for target in converted:
            _convert(target, staged, len(window), out[target.field], own)


def _convert(target: Target, staged: Array, n_window_axes: int, out: Destination, own: slice) -> None:
    array, places = out
    result = array[own] if places is None else np.empty((len(staged), *array.shape[1:]), array.dtype)
    # With its window's axis joined to the samples', each row is one stored row, as the columns expect.
    rows, flat = (each.reshape(-1, *each.shape[1 + n_window_axes :]) for each in (staged, result))
    rows = rows if target.member is None else rows[target.member]
    values.select(rows, target.columns, flat if target.slot is None else flat[..., target.slot])
    if places is not None and target.slot is None:
        array[places[own]] = result
    elif places is not None:
        array[places[own], ..., target.slot] = result[..., target.slot]
