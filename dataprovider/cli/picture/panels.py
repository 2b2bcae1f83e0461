"""How one field is drawn, by the shape of its rows: as images, lines, histograms or text."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import clipped
from dataprovider.text import printable

_MIN_SIDE = 8  # of an image
_MIN_SERIES = 33  # values; fewer are columns
_MAX_PIXELS, _MAX_POINTS = 512, 4000  # along an axis; more are thinned out
_N_IMAGES, _N_SERIES, _N_LINES, _N_HISTOGRAMS, _N_BARS = 16, 4, 6, 16, 12


class Panel(NamedTuple):
    """One small plot, for a matplotlib `Axes`."""

    title: str
    draw: Callable[[Any], None]


class Section(NamedTuple):
    """Like panels, and how many of them go side by side."""

    heading: str
    panels: list[Panel]
    across: int


def sections_of(
    name: str, heading: str, rows: Sequence[Array], captions: Sequence[str]
) -> Iterator[Section]:
    """A single histogram has no heading, so that it can share a line with others."""
    first = max((np.asarray(row) for row in rows[:64]), key=np.size)
    captions = (
        captions if len(captions) == len(rows) else [f"row {number}" for number in range(len(rows))]
    )
    shape = [length for length in first.shape if length > 1]
    if first.dtype.names:
        members = [
            (member, np.concatenate([np.ravel(row[member]) for row in rows]))
            for member in first.dtype.names
        ]
        yield _histograms(heading, members)
    elif first.dtype.kind not in "biufc" or not shape:
        yield Section(
            "",
            [Panel(name, partial(_histogram, np.concatenate([np.ravel(row) for row in rows])))],
            4,
        )
    elif sum(length >= _MIN_SIDE for length in shape) > 1:
        pairs = zip(rows[:_N_IMAGES], captions, strict=False)
        yield Section(heading, [Panel(caption, partial(_image, row)) for row, caption in pairs], 8)
    elif len(shape) > 1 or shape[0] >= _MIN_SERIES or len({row.shape for row in rows}) > 1:
        pairs = zip(rows[:_N_SERIES], captions, strict=False)
        yield Section(heading, [Panel(caption, partial(_lines, row)) for row, caption in pairs], 4)
        yield Section(
            "", [Panel(f"{name}, all values", partial(_histogram, _some_values(rows)))], 4
        )
    else:
        columns = np.stack(rows).reshape(len(rows), -1).T
        yield _histograms(
            heading, [(f"column {number}", values) for number, values in enumerate(columns)]
        )


def _histograms(heading: str, columns: list[tuple[str, Array]]) -> Section:
    more = (
        f"; the first {_N_HISTOGRAMS} of {len(columns)} columns"
        if len(columns) > _N_HISTOGRAMS
        else ""
    )
    panels = [
        Panel(title, partial(_histogram, values)) for title, values in columns[:_N_HISTOGRAMS]
    ]
    return Section(heading + more, panels, 4)


def _some_values(rows: Sequence[Array]) -> Array:
    return np.concatenate(
        [np.ravel(row) for row in rows[: max(1, (1 << 22) // max(1, rows[0].size))]]
    )


def _real(values: Array) -> Array:
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def _histogram(values: Array, axes: Any) -> None:
    axes.set_yticks([])
    if values.dtype.kind not in "iufc" or (
        values.dtype.kind != "c" and len(np.unique(values)) <= _N_BARS
    ):
        texts = values.astype(str) if values.dtype.kind in "biufmMU" else map(repr, values.tolist())
        labels, counts = zip(*sorted(Counter(texts).most_common(_N_BARS)) or [("", 0)], strict=True)
        axes.barh(
            range(len(labels)),
            counts,
            tick_label=[printable(clipped(label, 24)) for label in labels],
        )
        axes.invert_yaxis()
        return
    numbers = _real(values)
    finite = numbers[np.isfinite(numbers)]
    low, high = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    if len(finite):
        edges = np.linspace(low, max(high, low + 1e-9 * max(1, abs(low))), 41)
        counts, _ = np.histogram(finite, edges)
        axes.stairs(counts, edges, fill=True)
        axes.set_yscale("log" if counts.max() > 0.9 * len(finite) else "linear")
    if len(finite) < len(numbers):
        note = f"{1 - len(finite) / len(numbers):.1%} NaN or infinite"
        axes.text(
            0.98, 0.9, note, transform=axes.transAxes, ha="right", va="top", color="firebrick"
        )


def _lines(row: Array, axes: Any) -> None:
    """Along the longest axis."""
    if row.size:
        series = np.moveaxis(np.atleast_1d(row), int(np.argmax(row.shape or (1,))), 0)
        step = -(-len(series) // _MAX_POINTS)
        values = _real(series[::step].reshape(len(series[::step]), -1)[:, :_N_LINES])
        axes.plot(np.arange(0, len(series), step), values, linewidth=0.8)


def _image(row: Array, axes: Any) -> None:
    """Its last two long axes, in colour if another has three entries.

    Of any other axis, the middle is shown.
    """
    axes.set(xticks=[], yticks=[])
    if not row.size or row.ndim < 2:
        return
    long_first = sorted(
        range(row.ndim), key=lambda axis: (row.shape[axis] >= _MIN_SIDE, axis), reverse=True
    )
    plane = sorted(long_first[:2])
    colours = [
        axis
        for axis in (plane[1] + 1, plane[0] - 1)
        if 0 <= axis < row.ndim and row.shape[axis] == 3
    ][:1]
    image = np.moveaxis(row, [*plane, *colours], range(2 + len(colours)))
    image = image[
        (
            *[slice(None)] * (2 + len(colours)),
            *(length // 2 for length in image.shape[2 + len(colours) :]),
        )
    ]
    image = image[:: -(-image.shape[0] // _MAX_PIXELS), :: -(-image.shape[1] // _MAX_PIXELS)]
    values = _real(image)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    scaled = image if colours and image.dtype == np.uint8 else (values - low) / ((high - low) or 1)
    is_oblong = max(image.shape[:2]) > 4 * min(image.shape[:2])
    axes.set_facecolor("mistyrose")  # shows through where values are NaN
    axes.imshow(
        scaled,
        cmap="gray",
        vmin=0,
        vmax=1,
        interpolation="nearest",
        aspect="auto" if is_oblong else "equal",
    )
