"""Cut a sample of a grid out of a box of stored rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.sources import values
from dataprovider.sources.stored import Box, Columns, Reach, View


def box_of(reaches: Sequence[Reach], start: Sequence[int], lengths: Sequence[int]) -> Box:
    """The stored rows that one sample needs. One beyond an edge needs the row at that edge."""
    return tuple(
        range(min(max(0, at + reach.offset), length - 1), min(max(0, at + reach.last), length - 1) + 1)
        for reach, at, length in zip(reaches, start, lengths, strict=False)
    )


def cut(rows: Array, corner: Sequence[int], reaches: Sequence[Reach], start: Sequence[int]) -> Array:
    """One sample, as (windows..., row). `rows` has its sample axes first, and begins at `corner`."""
    for axis, (reach, at, low) in reversed(list(enumerate(zip(reaches, start, corner, strict=False)))):
        first, last = at + reach.offset - low, at + reach.last - low
        before: Any = (slice(None),) * axis
        if reach.window is None:
            rows = rows[(*before, min(max(0, first), rows.shape[axis] - 1), ...)]
        elif first >= 0 and last < rows.shape[axis]:
            rows = rows[(*before, slice(first, last + 1, reach.step))]
        else:
            rows = rows[(*before, np.arange(first, last + 1, reach.step).clip(0, rows.shape[axis] - 1))]
    return rows


def windows_first(view: View, samples: Array) -> Array:
    """Delivered samples, seen as (samples, windows..., row)."""
    axes = [1 + axis for axis in view.window_axes or ()]
    return np.moveaxis(samples, axes, range(1, 1 + len(axes)))


def put(view: View, rows: Array, columns: Columns, slot: int | None, out: Array) -> None:
    """Convert one term. Both arrays are (samples, windows..., row)."""
    values.select(rows, columns, out if slot is None else out[..., slot], 1 + len(view.window_axes or ()))


def mark_edges(view: View, starts: Rows, lengths: Rows, out: Array, places: Rows | None = None) -> None:
    """Fill a mask, or zero the rows that lie beyond an edge. `lengths` has those of each sample's stored array."""
    if view.terms and view.pad != "zero":
        return
    if not view.terms:
        out[slice(None) if places is None else places] = True
    out, zero, windows_before = windows_first(view, out), np.zeros((), out.dtype), 0
    for axis, reach in enumerate(view.reaches):
        rows = reach.stored_rows(starts[:, axis])
        samples, steps = np.nonzero((rows < 0) | (rows >= lengths[:, axis, None]))
        samples = samples if places is None else places[samples]
        index: Any = (samples, *[slice(None)] * windows_before, steps) if reach.window else samples
        out[index] = zero
        windows_before += reach.window is not None
