"""The small plots of a preview. Each function draws into a matplotlib `Axes`."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from dataprovider.array_types import Array
from dataprovider.errors import clipped
from dataprovider.text import printable

MIN_SIDE = 8
"""An axis of an image has at least so many pixels."""

# Along one axis. More are thinned out.
_MAX_PIXELS = 512
_MAX_POINTS = 4000

_MAX_LINES = 6
_MAX_BARS = 12
_N_BINS = 40


def histogram(values: Array, axes: Any) -> None:
    """Draw a bar for each value if there are few or they are no numbers, and else bins."""
    axes.set_yticks([])
    kind = values.dtype.kind
    if kind == "c" or (kind in "iuf" and len(np.unique(values)) > _MAX_BARS):
        _bins(_real(values), axes)
    else:
        _bars(values, axes)


def _bars(values: Array, axes: Any) -> None:
    if values.dtype.kind in "biufmMU":
        counts = Counter(values.astype(str).tolist())
    else:
        counts = Counter(map(repr, values.tolist()))
    commonest = sorted(counts.most_common(_MAX_BARS)) or [("", 0)]
    if values.size and values.dtype.kind in "iuf":
        commonest.sort(key=lambda pair: (pair[0] == "nan", float(pair[0])))
    labels = [printable(clipped(text, 24)) for text, _ in commonest]
    axes.barh(range(len(labels)), [count for _, count in commonest], tick_label=labels)
    axes.invert_yaxis()


def _bins(numbers: Array, axes: Any) -> None:
    finite = numbers[np.isfinite(numbers)]
    if len(finite):
        low = finite.min()
        high = max(finite.max(), low + 1e-9 * max(1, abs(low)))
        counts, edges = np.histogram(finite, np.linspace(low, high, _N_BINS + 1))
        axes.stairs(counts, edges, fill=True)
        if counts.max() > 0.9 * len(finite):  # One bin would hide all others.
            axes.set_yscale("log")
            # The usual labels of this scale are TeX, which is off because users' names may have $.
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_yscale("linear")
    if len(finite) < len(numbers):
        note = f"{1 - len(finite) / len(numbers):.1%} NaN or infinite"
        axes.text(
            0.98, 0.9, note, transform=axes.transAxes, ha="right", va="top", color="firebrick"
        )


def lines(row: Array, axes: Any) -> None:
    """Draw a row along its longest axis, with a line for each of its first channels."""
    if not row.size:
        return
    row = np.atleast_1d(row)
    series = np.moveaxis(row, int(np.argmax(row.shape)), 0)
    step = -(-len(series) // _MAX_POINTS)
    positions = np.arange(0, len(series), step)
    channels = series[::step].reshape(len(positions), -1)
    marker = "o" if len(positions) == 1 else None  # One value makes no line.
    axes.plot(positions, _real(channels[:, :_MAX_LINES]), linewidth=0.8, marker=marker)


def image(row: Array, axes: Any) -> None:
    """Draw one plane of a row, in colour if it has three channels."""
    axes.set(xticks=[], yticks=[])
    if not row.size or row.ndim < 2:
        return
    pixels = _plane_of(row)
    steps = [-(-length // _MAX_PIXELS) for length in pixels.shape[:2]]
    pixels = pixels[:: steps[0], :: steps[1]]
    is_photograph = pixels.ndim == 3 and pixels.dtype == np.uint8
    if not is_photograph:
        pixels = _from_zero_to_one(_real(pixels))
    is_oblong = max(pixels.shape[:2]) > 4 * min(pixels.shape[:2])
    aspect = "auto" if is_oblong else "equal"
    axes.set_facecolor("mistyrose")  # It shows through where values are NaN.
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest", aspect=aspect)


def _plane_of(row: Array) -> Array:
    """Return (height, width) or (height, width, 3), from the row's last two long axes.

    The colours are an axis of length 3 right beside those. Of any other axis, the middle is taken.
    """
    by_fitness = sorted(range(row.ndim), key=lambda axis: (row.shape[axis] >= MIN_SIDE, axis))
    kept_axes = sorted(by_fitness[-2:])
    for axis in (kept_axes[1] + 1, kept_axes[0] - 1):
        if 0 <= axis < row.ndim and row.shape[axis] == 3:
            kept_axes.append(axis)
            break
    moved = np.moveaxis(row, kept_axes, range(len(kept_axes)))
    middles = [length // 2 for length in moved.shape[len(kept_axes) :]]
    return moved[(..., *middles)]


def _from_zero_to_one(values: Array) -> Array:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return values
    scaled: Array = (values - finite.min()) / (np.ptp(finite) or 1)
    return scaled


def _real(values: Array) -> Array:
    """Return float64. Complex numbers give their magnitude."""
    if values.dtype.kind == "c":
        values = np.abs(values)
    return values.astype(np.float64)
