"""Carry out a fetch along one sample axis: copy each sample's stored rows, and convert them."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.memory.copying import STAGE_BYTES, as_bytes, copy_rows
from dataprovider.samples import values
from dataprovider.samples.fetches import Fetch, Target
from dataprovider.samples.in_memory import RowsInMemory
from dataprovider.samples.like_parts import Samples
from dataprovider.samples.outputs import Destination

# With many fields in one stored row, the stage grows. Otherwise the calls for each field would take
# longer than its rows.
_FIELDS_FOR_A_STAGE = 16
_MAX_STAGES = 32
_LONG_WINDOW = 16  # rows, from which a call for each piece is quicker than an address for each row


def stored_rows_of(fetch: Fetch, samples: Samples) -> Rows:
    """Return every stored row that a fetch copies, as (samples, window)."""
    rows = fetch.view.reach.stored_rows(samples.rows_in(fetch.array))
    if fetch.view.pad:
        rows = rows.clip(*samples.bounds(fetch.view.short))
    return rows


def fetch_windows(
    fetch: Fetch, memory: RowsInMemory, samples: Samples, out: Mapping[str, Destination]
) -> None:
    """Fill the fetch's targets. A row beyond the edge of its part comes as the row at that edge."""
    reach = fetch.view.reach
    if not reach.moves:
        _deliver(fetch, _Stretches(fetch, memory, samples.rows_in(fetch.array), 1), out)
        return
    if reach.length == 1 or reach.step > 1 or fetch.offsets is not None:
        _deliver(fetch, _Stretches(fetch, memory, stored_rows_of(fetch, samples), 1), out)
        return

    firsts = samples.rows_in(fetch.array) + reach.offset
    is_inside = np.ones(len(samples), bool)
    if fetch.view.pad:
        lowest, highest = samples.bounds(fetch.view.short)
        is_inside = (firsts >= lowest[:, 0]) & (firsts + reach.length - 1 <= highest[:, 0])
        firsts = firsts.clip(lowest[:, 0], highest[:, 0])
    is_in_one_piece = is_inside & memory.are_unbroken(firsts, reach.length)
    if is_in_one_piece.all():
        _deliver(fetch, _Stretches(fetch, memory, firsts, reach.length), out)
        return

    is_in_long_pieces = is_inside & ~is_in_one_piece & (reach.length >= _LONG_WINDOW)
    if len(chosen := np.flatnonzero(is_in_one_piece)):
        windows = _Stretches(fetch, memory, firsts[chosen], reach.length)
        _deliver(fetch, windows, _only(out, fetch, chosen))
    if len(chosen := np.flatnonzero(is_in_long_pieces)):
        windows = _BrokenStretches(fetch, memory, firsts[chosen], reach.length)
        _deliver(fetch, windows, _only(out, fetch, chosen))
    if len(chosen := np.flatnonzero(~is_in_one_piece & ~is_in_long_pieces)):
        windows = _Stretches(fetch, memory, stored_rows_of(fetch, samples.only(chosen)), 1)
        _deliver(fetch, windows, _only(out, fetch, chosen))


def _only(out: Mapping[str, Destination], fetch: Fetch, chosen: Rows) -> dict[str, Destination]:
    return {target.field: out[target.field].only(chosen) for target in fetch.targets}


class _Stretches:
    """Stretches of `length` stored rows, each of which lies in one piece.

    Args:
        firsts: Their first rows: one for each sample, or as (samples, stretches).
    """

    def __init__(self, fetch: Fetch, memory: RowsInMemory, firsts: Rows, length: int) -> None:
        self._memory = memory
        self._firsts = firsts
        self._length = length
        self._offsets = fetch.offsets
        self._piece_bytes = length * fetch.row_bytes
        if fetch.offsets is not None:
            self._piece_bytes //= len(fetch.offsets)

    def __len__(self) -> int:
        return len(self._firsts)

    @cached_property
    def _addresses(self) -> Rows:
        """As (samples, pieces)."""
        addresses = self._memory.addresses(self._firsts).reshape(len(self), -1)
        if self._offsets is None:
            return addresses
        return (addresses[:, :, None] + self._offsets).reshape(len(self), -1)

    def copy(self, chosen: slice, out: Array, places: Rows | None = None) -> None:
        """Copy some of the samples to the rows of `out`, or to those at `places`."""
        if self._offsets is None and places is None:
            self._memory.take(self._firsts[chosen].ravel(), out)
            return
        addresses = self._addresses[chosen]
        n_pieces = addresses.shape[1]
        if places is not None and n_pieces > 1:
            places = (places[:, None] * n_pieces + np.arange(n_pieces)).ravel()
        copy_rows(self._memory.bounds, addresses, self._piece_bytes, out, places)


class _BrokenStretches(_Stretches):
    """One stretch for each sample, which goes on from one run of rows to another."""

    def copy(self, chosen: slice, out: Array, places: Rows | None = None) -> None:
        firsts = self._firsts[chosen]
        if places is None:
            places = np.arange(len(firsts))
        lengths = np.full(len(firsts), self._length)
        self._memory.copy_ranges(firsts, lengths, as_bytes(out).ravel(), places * self._piece_bytes)


def _deliver(fetch: Fetch, stretches: _Stretches, out: Mapping[str, Destination]) -> None:
    to_convert = []
    for target in fetch.targets:
        array, places = out[target.field]
        if target.takes_all and array.dtype == fetch.dtype:
            stretches.copy(slice(None), array, places)
        else:
            to_convert.append(target)
    if not to_convert:
        return

    # Rows that must be converted pass through a stage, which stays in the CPU's cache.
    reach = fetch.view.reach
    window_shape = () if reach.window is None else (reach.window,)
    stage_bytes = STAGE_BYTES * min(_MAX_STAGES, 1 + len(to_convert) // _FIELDS_FOR_A_STAGE)
    step = max(1, stage_bytes // (fetch.row_bytes * reach.length))
    stage = np.empty((min(step, len(stretches)), *window_shape, *fetch.shape), fetch.dtype)
    for start in range(0, len(stretches), step):
        chosen = slice(start, start + step)
        staged = stage[: len(stretches) - start]
        stretches.copy(chosen, staged)
        for target in to_convert:
            _convert(target, staged, len(window_shape), out[target.field], chosen)


def _convert(
    target: Target, staged: Array, n_window_axes: int, out: Destination, chosen: slice
) -> None:
    array, places = out
    if places is None:
        result = array[chosen]
    else:
        result = np.empty((len(staged), *array.shape[1:]), array.dtype)

    # With the window's axis joined to the samples', each row is one stored row, as columns expect.
    stored_rows = staged.reshape(-1, *staged.shape[1 + n_window_axes :])
    delivered_rows = result.reshape(-1, *result.shape[1 + n_window_axes :])
    if target.slot is not None:
        delivered_rows = delivered_rows[..., target.slot]
    values.select(stored_rows, target.columns, delivered_rows)

    if places is not None and target.slot is None:
        array[places[chosen]] = result
    elif places is not None:
        array[places[chosen], ..., target.slot] = result[..., target.slot]
