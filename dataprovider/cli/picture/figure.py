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

_MAX_SECTIONS, _MAX_SINGLES, _MAX_NAMED_CLASSES = 8, 24, 12
_WIDTH, _LINE_HEIGHT, _HEADING_HEIGHT = 12.0, 1.6, 0.3  # inches
_STYLE = {"font.size": 8, "text.parse_math": False, "text.usetex": False, "axes.spines.top": False}


def draw(sample: Sample, title: str) -> Any:
    matplotlib.rcParams.update(_STYLE | {"axes.spines.right": False})
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    sections = _sections(sample)
    heights = [
        _HEADING_HEIGHT + _LINE_HEIGHT * -(-len(each.panels) // each.across) for each in sections
    ]
    figure = Figure((_WIDTH, sum(heights) + 0.4), dpi=100, layout="constrained")
    figure.suptitle(f"{clipped(title, 80)}: {sample.summary}", fontsize=11)
    bands = figure.subfigures(len(sections), height_ratios=heights, squeeze=False)[:, 0]
    for band, (heading, panels, across) in zip(bands, sections, strict=True):
        band.suptitle(printable(heading), x=0.005, ha="left", fontsize=9, fontweight="bold")
        grid = band.add_gridspec(-(-len(panels) // across), across)
        for number, panel in enumerate(panels):
            panel.draw(axes := band.add_subplot(grid[divmod(number, across)]))
            axes.set_title(printable(clipped(panel.title, 160 // across)), fontsize=8)
    return figure


def _sections(sample: Sample) -> list[Section]:
    found: list[Section] = []
    for name, rows in sample.rows.items():
        array = sample.first[name]
        heading = (
            f"{clipped(name, 80)}: {'compound' if array.dtype.names else array.dtype} {array.shape}"
        )
        found += sections_of(name, heading, rows, sample.captions) if rows else ()
    own = [each for each in found if each.heading]
    singles = [panel for each in found if not each.heading for panel in each.panels]
    sections = own[:_MAX_SECTIONS]
    if singles or not own:
        sections.append(
            Section("values", singles[:_MAX_SINGLES] or [Panel("nothing", lambda _: None)], 4)
        )
    if left_out := len(own[_MAX_SECTIONS:]) + len(singles[_MAX_SINGLES:]):
        sections[-1] = sections[-1]._replace(
            heading=f"{sections[-1].heading} (and {left_out:,} more fields)"
        )
    if shares := sample.shares:
        panel = Panel(
            f"of {shares.rows:,} rows at each place; a good shuffle is level",
            partial(_shares, shares),
        )
        sections.append(Section("class shares along an epoch", [panel], 1))
    return sections


def _shares(shares: Shares, axes: Any) -> None:
    """Very many classes are joined into bands of neighbours."""
    bands = np.array_split(np.arange(len(shares.names)), min(len(shares.names), _MAX_NAMED_CLASSES))
    below = np.zeros(shares.shares.shape[1])
    for number, band in enumerate(bands):
        label = " to ".join(
            dict.fromkeys(printable(clipped(shares.names[at], 24)) for at in band[[0, -1]])
        )
        above = below + shares.shares[band].sum(axis=0)
        colour = matplotlib.colormaps["tab10" if len(bands) <= 10 else "tab20"](number)
        axes.stairs(
            above, shares.batches, baseline=below, fill=True, color=colour, label=f" {label}"
        )
        below = above
    axes.set(xlim=(0, shares.batches[-1]), ylim=(0, 1), xlabel="batch")
    axes.legend(
        loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, ncols=1 + (len(bands) > 6)
    )
