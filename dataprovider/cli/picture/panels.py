"""How one field is drawn, by the shape of its rows: as images, lines or histograms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.cli.picture import plots

_MIN_SERIES = 33  # A row with fewer values is taken for columns.
_MAX_VALUES = 1 << 22  # in the histogram of all values
_N_IMAGES = 16
_N_SERIES = 4
_N_HISTOGRAMS = 16


class Panel(NamedTuple):
    """One small plot, for a matplotlib `Axes`."""

    title: str
    draw: Callable[[Any], None]


class Section(NamedTuple):
    """Like panels, and how many of them go side by side.

    A single histogram has no heading, so that it can share a line with those of other fields.
    """

    heading: str
    panels: list[Panel]
    across: int = 4


def sections_of(
    name: str, heading: str, rows: Sequence[Array], captions: Sequence[str], columns: Sequence[str]
) -> list[Section]:
    """Return what shows one field.

    Args:
        name: The field's name.
        heading: What stands above its panels.
        rows: Some of its rows, without padding.
        captions: The class of each row, or nothing.
        columns: The names of its columns, or nothing.
    """
    largest = max((np.asarray(row) for row in rows[:64]), key=np.size)
    if len(captions) != len(rows):
        captions = [f"row {number}" for number in range(len(rows))]
    shape = [length for length in largest.shape if length > 1]
    is_ragged = len({np.shape(row) for row in rows}) > 1

    if largest.dtype.names:
        members = {member: _joined([row[member] for row in rows]) for member in largest.dtype.names}
        return [_histograms(heading, list(members), list(members.values()))]
    if largest.shape == (len(columns),) and columns and not is_ragged:
        sections = [_histograms(heading, columns, _first_columns(rows))]
        return sections + [_all_values(name, rows)] * (len(columns) > _N_HISTOGRAMS)
    if largest.dtype.kind not in "biufc" or not shape:
        return [Section("", [Panel(name, partial(plots.histogram, _joined(rows)))])]
    if sum(length >= plots.MIN_SIDE for length in shape) > 1:
        return [Section(heading, _panels(plots.image, rows[:_N_IMAGES], captions), across=8)]
    if len(shape) > 1 or shape[0] >= _MIN_SERIES or is_ragged:
        series = Section(heading, _panels(plots.lines, rows[:_N_SERIES], captions))
        return [series, _all_values(name, rows)]
    titles = [f"column {number}" for number in range(shape[0])]
    return [_histograms(heading, titles, _first_columns(rows))]


def _panels(
    plot: Callable[[Array, Any], None], arrays: Sequence[Array], titles: Sequence[str]
) -> list[Panel]:
    return [
        Panel(title, partial(plot, array)) for array, title in zip(arrays, titles, strict=False)
    ]


def _histograms(heading: str, titles: Sequence[str], columns: Sequence[Array]) -> Section:
    if len(titles) > _N_HISTOGRAMS:
        heading += f"; the first {_N_HISTOGRAMS} of {len(titles):,} columns"
    return Section(heading, _panels(plots.histogram, columns[:_N_HISTOGRAMS], titles))


def _first_columns(rows: Sequence[Array]) -> list[Array]:
    return list(np.stack([np.ravel(row)[:_N_HISTOGRAMS] for row in rows]).T)


def _all_values(name: str, rows: Sequence[Array]) -> Section:
    n_rows = max(1, _MAX_VALUES // max(1, rows[0].size))
    panel = Panel(f"{name}, all values", partial(plots.histogram, _joined(rows[:n_rows])))
    return Section("", [panel])


def _joined(rows: Sequence[Array]) -> Array:
    return np.concatenate([np.ravel(row) for row in rows])
