"""Copy rows that lie anywhere in this process's memory: in the map of a file, or in the block cache.

Nothing here checks an address. The caller keeps the memory alive, and gives only addresses that lie in it.
"""

from types import SimpleNamespace

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.sizes import KIB

STAGE_BYTES = 256 * KIB
"""Rows that cannot go straight to their place pass through a buffer of this size, which stays in the CPU's cache."""

_LOOPED_FROM = 4 * KIB  # from this width on, a turn of a Python loop costs less than a second copy
_JOINED_FROM = 256  # bytes in an average row, from which a slice for each is quicker than an index for each value
_MIN_ROWS_OF_A_LENGTH = 12  # on average, for a call for each length to beat a turn of the loop for each row


def as_bytes(rows: Array) -> Bytes:
    """A C-contiguous array as (rows, bytes)."""
    return np.ndarray((len(rows), rows.nbytes // max(1, len(rows))), np.uint8, rows.reshape(-1).view(np.uint8))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def take_rows(source: Bytes, rows: Rows, out: Array) -> None:
    """Copy rows as bytes. With a typed array that is unaligned, NumPy would first copy all of it."""
    # The rows have been checked, and the default mode would buffer the output.
    source.take(rows, 0, as_bytes(out), "clip")


def scatter(values: Array, places: Rows, out: Array) -> None:
    """`out[places] = values`, with each row moved as one element."""
    if width := values.nbytes // len(values):
        _elements(as_bytes(out), width).put(places, _elements(as_bytes(values), width), mode="clip")


def assign(out: Array, values: Array) -> None:
    """`out[...] = values`, with short stretches that are contiguous in both moved as one element each."""
    width, n_axes = out.itemsize, out.ndim
    while n_axes and out.strides[n_axes - 1] == values.strides[n_axes - 1] == width:
        width, n_axes = width * out.shape[n_axes - 1], n_axes - 1
    if out.dtype != values.dtype or not out.itemsize < width < _JOINED_FROM or out.nbytes < _LOOPED_FROM:
        out[...] = values
        return
    shape = (*out.shape[:n_axes], -1)
    out.reshape(shape).view(f"V{width}")[...] = values.reshape(shape).view(f"V{width}")


def copy_rows(addresses: Rows, width: int, out: Bytes, places: Rows | None = None) -> None:
    """Copy `width` bytes from each address to the start of a row of `out`: the next one, or that in `places`."""
    if not (width and len(addresses)):
        return
    if width >= _LOOPED_FROM:
        _copy_one_by_one(addresses, np.full(len(addresses), width), out, places)
        return
    low = int(addresses.min())
    memory = memory_between(low, int(addresses.max()) + width)
    # One element starts at every byte, so NumPy's indexing reaches a row wherever it lies.
    rows = np.ndarray((len(memory) - width + 1,), f"V{width}", memory, 0, (1,))
    targets, step = _elements(out, width), STAGE_BYTES // width
    for start in range(0, len(addresses), step):
        own = slice(start, start + step)
        targets[own if places is None else places[own]] = rows[addresses[own] - low]


def copy_uneven_rows(addresses: Rows, widths: Rows, out: Bytes) -> None:
    """Copy rows that differ in width to the starts of the rows of `out`."""
    if widths.min() == widths.max():
        copy_rows(addresses, int(widths[0]), out)
        return
    order = np.argsort(widths)
    cuts = np.flatnonzero(np.diff(widths.take(order))) + 1
    if len(cuts) * _MIN_ROWS_OF_A_LENGTH > len(widths):
        _copy_one_by_one(addresses, widths, out, None)
        return
    for places in np.split(order, cuts):
        copy_rows(addresses.take(places), int(widths[places[0]]), out, places)


def join_rows(addresses: Rows, widths: Rows) -> Bytes:
    """Rows that differ in width, end to end."""
    total = int(widths.sum())
    if total >= _JOINED_FROM * len(widths) or not total:
        return np.frombuffer(b"".join(views_of(addresses, widths)), np.uint8)
    low, unit = int(addresses.min()), int(np.gcd.reduce(widths))
    memory = memory_between(low, int((addresses + widths).max()))
    elements = np.ndarray((len(memory) - unit + 1,), f"V{unit}", memory, 0, (1,))
    places = np.repeat(addresses - low - (widths.cumsum() - widths), widths // unit)
    places += np.arange(0, total, unit)
    joined: Bytes = elements[places].view(np.uint8)
    return joined


def views_of(addresses: Rows, widths: Rows) -> list[memoryview]:
    """The bytes at each address, where they lie."""
    low = int(addresses.min())
    starts = addresses - low
    stops = starts + widths
    memory = memory_between(low, low + int(stops.max())).data
    return [memory[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class RowRuns:
    """Runs of equally wide rows. Row `r` of run `k` starts at `origins[k] + r * width`, within `low` to `high`.

    NumPy's `take` is up to twice as fast as `copy_rows`, but needs all rows to lie on one grid.
    """

    def __init__(self, origins: Rows, width: int, low: int, high: int) -> None:
        low += (int(origins[0]) - low) % width
        shifts, off_grid = np.divmod(origins - low, width)
        self._element = np.dtype(f"V{width}")
        self._rows = None if off_grid.any() else memory_between(low, high - (high - low) % width).view(self._element)
        self._shifts, self._first_shift = shifts, int(shifts[0])
        self._from_first = None if self._rows is None else self._rows[max(0, self._first_shift) :]

    def can_take_into(self, out: Array) -> bool:
        """NumPy would copy `out` twice if it lay between the runs."""
        return self._rows is not None and (out.nbytes <= STAGE_BYTES or not np.may_share_memory(out, self._rows))

    def take(self, runs: Rows | None, rows: Rows, out: Array) -> None:
        """`runs` has the run of each row, or is None if all origins are equal. `out` is C-contiguous."""
        source = self._rows
        if runs is not None:
            places = self._shifts.take(runs, mode="clip")
            rows = np.add(places, rows, out=places)
        elif self._first_shift >= 0:
            source = self._from_first
        else:
            rows = rows + self._first_shift
        assert source is not None
        source.take(rows, 0, np.ndarray(len(rows), self._element, out), "clip")


def _copy_one_by_one(addresses: Rows, widths: Rows, out: Bytes, places: Rows | None) -> None:
    if places is None:
        places = np.arange(len(addresses))
    copy_pieces(addresses, widths, out.reshape(-1), places * out.shape[1])


def copy_pieces(addresses: Rows, widths: Rows, out: Bytes, begins: Rows) -> None:
    """Copy each piece to where it `begins` in `out`, which is flat."""
    low = int(addresses.min())
    starts = addresses - low
    stops = starts + widths
    source = memory_between(low, low + int(stops.max())).data
    target = out.data
    ends = begins + widths
    for begin, end, start, stop in zip(begins.data, ends.data, starts.data, stops.data, strict=True):
        target[begin:end] = source[start:stop]


def _elements(rows: Bytes, width: int) -> Array:
    """The first `width` bytes of each row, as one element."""
    return np.ndarray((len(rows),), f"V{width}", rows, 0, (rows.shape[1],))


def memory_between(low: int, high: int) -> Bytes:
    interface = {"version": 3, "shape": (high - low,), "typestr": "|u1", "data": (low, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
