"""The whole picture: a band for each field, and one for the class shares."""

import warnings
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from dataprovider.cli.picture.panels import Panel, Section, sections_of
from dataprovider.cli.picture.sample import Sample, Shares
from dataprovider.errors import clipped
from dataprovider.text import printable

_MAX_SECTIONS = 8
_MAX_SINGLES = 24
_MAX_NAMED_CLASSES = 12

# In inches
_WIDTH = 12.0
_LINE_HEIGHT = 1.6
_HEADING_HEIGHT = 0.3

_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Users' names may hold $ and _, so nothing is parsed as TeX, and no tick may be written in it.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}


def draw(sample: Sample, title: str) -> Any:
    """Return a matplotlib `Figure`."""
    matplotlib.rcParams.update(_STYLE)
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    sections = _sections(sample)
    heights = [_HEADING_HEIGHT + _LINE_HEIGHT * _n_lines(section) for section in sections]
    figure = Figure((_WIDTH, sum(heights) + 0.4), dpi=100, layout="constrained")
    figure.suptitle(f"{clipped(title, 80)}: {sample.summary}", fontsize=11)
    bands = figure.subfigures(len(sections), height_ratios=heights, squeeze=False)[:, 0]
    for band, section in zip(bands, sections, strict=True):
        band.suptitle(printable(section.heading), x=0.005, ha="left", fontsize=9, fontweight="bold")
        grid = band.add_gridspec(_n_lines(section), section.across)
        for number, panel in enumerate(section.panels):
            axes = band.add_subplot(grid[divmod(number, section.across)])
            panel.draw(axes)
            axes.set_title(printable(clipped(panel.title, 160 // section.across)), fontsize=8)
    return figure


def _n_lines(section: Section) -> int:
    return -(-len(section.panels) // section.across)


def _sections(sample: Sample) -> list[Section]:
    """Return the fields' own sections, then one for all single histograms, then the classes."""
    with_headings = []
    singles: list[Panel] = []
    for name, rows in sample.rows.items():
        if not rows:
            continue
        array = sample.first[name]
        type_name = "compound" if array.dtype.names else array.dtype
        heading = f"{clipped(name, 80)}: {type_name} {array.shape}"
        columns = sample.columns.get(name, [])
        for section in sections_of(name, heading, rows, sample.captions, columns):
            if section.heading:
                with_headings.append(section)
            else:
                singles += section.panels

    sections = with_headings[:_MAX_SECTIONS]
    if singles or not sections:
        panels = singles[:_MAX_SINGLES] or [Panel("nothing", lambda _: None)]
        sections.append(Section("values", panels))
    n_left_out = len(with_headings[_MAX_SECTIONS:]) + len(singles[_MAX_SINGLES:])
    if n_left_out:
        heading = f"{sections[-1].heading} (and {n_left_out:,} more fields)"
        sections[-1] = sections[-1]._replace(heading=heading)
    if shares := sample.shares:
        title = f"of {shares.rows:,} rows at each place; a good shuffle is level"
        panel = Panel(title, partial(_draw_shares, shares))
        sections.append(Section("class shares along an epoch", [panel], across=1))
    return sections


def _draw_shares(shares: Shares, axes: Any) -> None:
    """Stack the classes' shares. Very many classes are joined into bands of neighbours."""
    n_classes = len(shares.names)
    bands = np.array_split(np.arange(n_classes), min(n_classes, _MAX_NAMED_CLASSES))
    colours = matplotlib.colormaps["tab10" if len(bands) <= 10 else "tab20"]
    below = np.zeros(shares.shares.shape[1])
    for number, band in enumerate(bands):
        ends = [printable(clipped(shares.names[index], 24)) for index in band[[0, -1]]]
        # matplotlib leaves a label out of the legend if it starts with an underscore.
        label = " " + " to ".join(dict.fromkeys(ends))
        above = below + shares.shares[band].sum(axis=0)
        axes.stairs(
            above, shares.batches, baseline=below, fill=True, color=colours(number), label=label
        )
        below = above
    axes.set(xlim=(0, shares.batches[-1]), ylim=(0, 1), xlabel="batch")
    n_columns = 1 if len(bands) <= 6 else 2
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, ncols=n_columns)
