"""Copy rows that lie anywhere in this process's memory: in the map of a file, or in the cache.

Nothing here checks an address. The caller keeps the memory alive, and gives only addresses in it.
NumPy copies fastest when a whole row is one element, of the type `V<width>`.
"""

from types import SimpleNamespace

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.sizes import KIB

STAGE_BYTES = 256 * KIB
"""Rows that cannot go straight to their place pass through a buffer that fits the CPU's cache."""

# From this width on, a turn of a Python loop costs less than a second copy.
_LOOPED_FROM = 4 * KIB
# From this average width on, a slice for each row is quicker than an index for each value.
_JOINED_FROM = 256
# With so many rows of each width on average, a call for each width beats a loop over the rows.
_MIN_ROWS_OF_A_LENGTH = 12


def as_bytes(rows: Array) -> Bytes:
    """View a C-contiguous array as (rows, bytes)."""
    width = rows.nbytes // max(1, len(rows))
    return np.ndarray((len(rows), width), np.uint8, rows.reshape(-1).view(np.uint8))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def take_rows(source: Bytes, rows: Rows, out: Array) -> None:
    """Copy rows as bytes. Of a typed array that is unaligned, NumPy would first copy all."""
    # The rows have been checked, and the default mode would buffer the output.
    source.take(rows, 0, as_bytes(out), "clip")


def scatter(values: Array, places: Rows, out: Array) -> None:
    """Do `out[places] = values`, with each row moved as one element."""
    width = values.nbytes // len(values)
    if width:
        _elements(as_bytes(out), width).put(places, _elements(as_bytes(values), width), mode="clip")


def assign(out: Array, values: Array) -> None:
    """Do `out[...] = values`. A short stretch that is contiguous in both moves as one element."""
    # Take the last axes into the element, for as long as they are contiguous.
    width = out.itemsize
    n_axes = out.ndim
    while n_axes and out.strides[n_axes - 1] == values.strides[n_axes - 1] == width:
        n_axes -= 1
        width *= out.shape[n_axes]
    is_worth_it = out.itemsize < width < _JOINED_FROM and out.nbytes >= _LOOPED_FROM
    if out.dtype != values.dtype or not is_worth_it:
        out[...] = values
        return
    shape = (*out.shape[:n_axes], -1)
    out.reshape(shape).view(f"V{width}")[...] = values.reshape(shape).view(f"V{width}")


def copy_rows(addresses: Rows, width: int, out: Bytes, places: Rows | None = None) -> None:
    """Copy `width` bytes from each address to the start of a row of `out`, which is (rows, bytes).

    The rows are those in `places`, or else the first ones.
    """
    if not (width and len(addresses)):
        return
    if width >= _LOOPED_FROM:
        _copy_one_by_one(addresses, np.full(len(addresses), width), out, places)
        return
    low = int(addresses.min())
    memory = memory_between(low, int(addresses.max()) + width)
    # One element starts at every byte, so NumPy's indexing reaches a row wherever it lies.
    rows = np.ndarray((len(memory) - width + 1,), f"V{width}", memory, 0, (1,))
    targets = _elements(out, width)
    step = STAGE_BYTES // width
    for start in range(0, len(addresses), step):
        stage = slice(start, start + step)
        in_out = stage if places is None else places[stage]
        targets[in_out] = rows[addresses[stage] - low]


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
    """Return rows that differ in width, end to end."""
    total = int(widths.sum())
    if total >= _JOINED_FROM * len(widths) or not total:
        return np.frombuffer(b"".join(views_of(addresses, widths)), np.uint8)
    # Short rows are gathered in elements of the largest size that divides all widths.
    unit = int(np.gcd.reduce(widths))
    low = int(addresses.min())
    memory = memory_between(low, int((addresses + widths).max()))
    elements = np.ndarray((len(memory) - unit + 1,), f"V{unit}", memory, 0, (1,))
    starts_in_result = widths.cumsum() - widths
    places = np.repeat(addresses - low - starts_in_result, widths // unit)
    places += np.arange(0, total, unit)
    joined: Bytes = elements[places].view(np.uint8)
    return joined


def views_of(addresses: Rows, widths: Rows) -> list[memoryview]:
    """Return the bytes at each address, without copying them."""
    low = int(addresses.min())
    starts = addresses - low
    stops = starts + widths
    memory = memory_between(low, low + int(stops.max())).data
    return [memory[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class RowRuns:
    """Runs of equally wide rows, all between the addresses `low` and `high`.

    Row `r` of run `k` starts at `origins[k] + r * width`. If all origins are a whole number of rows
    apart, the runs are one array for NumPy's `take`, which is up to twice as fast as `copy_rows`.
    """

    def __init__(self, origins: Rows, width: int, low: int, high: int) -> None:
        low += (int(origins[0]) - low) % width
        high -= (high - low) % width
        # A run's shift is the place of its row 0 in the one array.
        self._shifts, off_grid = np.divmod(origins - low, width)
        self._first_shift = int(self._shifts[0])
        self._element = np.dtype(f"V{width}")
        self._rows: Array | None = None
        self._from_first: Array | None = None
        if not off_grid.any():
            self._rows = memory_between(low, high).view(self._element)
            self._from_first = self._rows[max(0, self._first_shift) :]

    def can_take_into(self, out: Array) -> bool:
        """Return whether `take` applies. NumPy would copy `out` twice if it lay between runs."""
        if self._rows is None:
            return False
        return out.nbytes <= STAGE_BYTES or not np.may_share_memory(out, self._rows)

    def take(self, runs: Rows | None, rows: Rows, out: Array) -> None:
        """Fill a C-contiguous array. `runs` has each row's run, or is None for equal origins."""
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
    for begin, end, start, stop in zip(
        begins.data, ends.data, starts.data, stops.data, strict=True
    ):
        target[begin:end] = source[start:stop]


def _elements(rows: Bytes, width: int) -> Array:
    """View the first `width` bytes of each row as one element."""
    return np.ndarray((len(rows),), f"V{width}", rows, 0, (rows.shape[1],))


def memory_between(low: int, high: int) -> Bytes:
    """Return a read-only array over this process's memory between two addresses."""
    interface = {"version": 3, "shape": (high - low,), "typestr": "|u1", "data": (low, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
