"""NeXus. Each `NXentry` is a measurement, and each `NXdata` group in it names its `signal`.

The last axes of a signal are one frame, such as a spectrum or an image. The axes before those are
the points of a scan, and so the samples. The attribute `default` leads from the root to the data
that the file's author would show first.
"""

import glob
import posixpath
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.patterns import pictures, samples
from dataprovider.inspection.surveys import Survey, places_of, surveys_of
from dataprovider.samples.conventions import names

# The number of axes in a frame, by the signal's attribute `interpretation`.
_FRAME_RANKS = {"scalar": 0, "scaler": 0, "spectrum": 1, "vertex": 1, "image": 2}
_COLOUR_IMAGES = ("rgb-image", "rgba-image", "hsl-image", "hsla-image", "cmyk-image")


class Plot(NamedTuple):
    """An `NXdata` group."""

    entry: str  # the group of the root that it lies in, or "" if it lies in the root itself
    folder: str  # its name within the entry
    signal: str  # the last name of its signal

    @property
    def name(self) -> str:
        return posixpath.join(self.entry, self.folder)


def is_nexus(root: Group, tree: Tree) -> bool:
    nodes = map(root.child, list(tree)[: outline.MANY])
    return any(_class_of(node) in ("NXentry", "NXdata") for node in nodes)


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return the choices for each signal. Entries with the same signal are read together."""
    root = files.first
    plots = _plots(root, tree)

    def likeness(plot: Plot) -> tuple[str, str, int]:
        signal = root.child(f"{plot.name}/{plot.signal}")
        return plot.folder, plot.signal, getattr(signal, "ndim", -1)

    choices: list[Choice] = []
    default = _default_of(root, "")
    for alike in outline.grouped(plots, likeness).values():
        of_signal = _of_signal(files, tree, alike)
        if any(plot.name == default for plot in alike) and len(of_signal) == 1:
            choices.insert(0, replace(of_signal[0], is_usual=True))
        else:
            choices += of_signal
    if sum(choice.is_usual for choice in choices) > 1:
        return [replace(c, is_usual=c is choices[0] and bool(default)) for c in choices]
    return choices


def _plots(root: Group, tree: Tree) -> list[Plot]:
    """Return each `NXdata` group, but for those that an entry's `default` passes over."""
    plots = []
    for name, _ in outline.branches(tree):
        group = root.child(name)
        if isinstance(group, Group) and _class_of(group) == "NXdata":
            entry, _, folder = name.partition("/") if "/" in name else ("", "", name)
            if signal := _signal_of(group):
                plots.append(Plot(entry, folder, signal))

    kept = []
    for entry, of_entry in outline.grouped(plots, lambda plot: plot.entry).items():
        default_name = _default_of(root, entry)
        default = next((plot for plot in of_entry if plot.name == default_name), None)
        for plot in of_entry:
            if default is None or _is_as_large(root, plot, default):
                kept.append(plot)
    return kept


def _is_as_large(root: Group, plot: Plot, default: Plot) -> bool:
    """A second detector is like data, and the default may be only a sum of the true frames."""
    sizes = [getattr(root.child(f"{p.name}/{p.signal}"), "size", 0) for p in (plot, default)]
    return 2 * sizes[0] > sizes[1] or plot == default


def _class_of(node: Node | None) -> str | None:
    if node is None:
        return None
    return next(iter(_texts(node, "NX_class")), None)


def _texts(node: Node, attribute: str) -> list[str]:
    """Return the entries of an attribute. Some writers store one text as an array."""
    if attribute not in node.attrs:
        return []
    return names.as_names(np.asarray(node.attrs[attribute]))


def _default_of(root: Group, name: str) -> str:
    """Follow the attribute `default` from a group, as far as it leads."""
    for _ in range(outline.MANY):  # Links may form a cycle.
        group = root.child(name or "/")
        steps = [] if group is None else _texts(group, "default")
        if not steps or _class_of(group) == "NXdata":
            break
        name = posixpath.join(name, steps[0]).strip("/")
    return name


def _signal_of(group: Group) -> str | None:
    """Before 2014, the dataset itself was marked, with `signal=1`."""
    if named_signals := _texts(group, "signal"):
        return named_signals[0]
    for name in group.names():
        member = group.child(name)
        if member is not None and _texts(member, "signal") == ["1"]:
            return name
    return "data" if "data" in group else None


def _of_signal(files: Files, tree: Tree, plots: list[Plot]) -> list[Choice]:
    """Return the choices for the same `NXdata` group of one entry or of several."""
    plot = plots[0]
    group = files.first[plot.name]
    if len(plots) == 1 and (blocks := _of_blocks(files, plot)):
        return [blocks]
    groups = _groups_for(files, tree, [each.entry for each in plots])
    folder = plot.name if groups is None else plot.folder
    member_names = [f"{folder}/{name}" for name in sorted(group.names())]
    surveys = surveys_of(files, places_of(files, groups), member_names)
    signal = next((s for s in surveys if s.name == f"{folder}/{plot.signal}"), None)
    if signal is None:
        return []

    # Further signals, and the errors of each, have the shape of the signal.
    axis_names = _axes_of(group, group[plot.signal])
    surveys.sort(key=lambda survey: survey is not signal)
    values = [
        survey
        for survey in surveys
        if survey.shapes == signal.shapes and posixpath.basename(survey.name) not in axis_names
    ]
    along_the_scan = [
        survey
        for survey in surveys
        if survey in values or _follows_first_axis(group, survey, signal, axis_names)
    ]
    rows = Choice(
        f"a point along the first axis of the signal {signal.name}",
        named(survey.as_field() for survey in along_the_scan),
        groups,
    )
    whole = samples.whole([survey for survey in surveys if survey.rank] or surveys, groups)
    whole.sample = f"the whole signal {signal.name}"
    return _by_rank(group[plot.signal], signal, values, rows, whole)


def _of_blocks(files: Files, plot: Plot) -> Choice | None:
    """Return the choice of all frames, if the signal is only the first of numbered blocks.

    Detectors write `data_000001`, `data_000002` and so on, and `signal` can name only one.
    """
    if not (numbered := re.fullmatch(r"(.*\D)0{3,}[01]", plot.signal)):
        return None
    groups = glob.escape(f"{plot.name}/{numbered[1]}") + "[0-9]*"
    surveys = surveys_of(files, places_of(files, groups), ["."])
    if not surveys or surveys[0].rank < 3:
        return None
    sample = f"a frame of all {plot.name}/{numbered[1]}*"
    return Choice(sample, named([surveys[0].as_field()]), groups)


def _by_rank(
    dataset: Dataset, signal: Survey, values: list[Survey], rows: Choice, whole: Choice
) -> list[Choice]:
    """Decide by how many axes of the signal belong to the scan, and how many to one frame."""
    interpretation = next(iter(_texts(dataset, "interpretation")), "")
    frame_rank = 3 if interpretation in _COLOUR_IMAGES else _FRAME_RANKS.get(interpretation)
    is_one_of_many = len(signal.shapes) > 1
    patches = replace(pictures.patches(signal, values), groups=rows.groups) if signal.rank else rows

    if frame_rank is None and signal.rank == 1:
        return usual_first([whole, rows]) if is_one_of_many else [rows]
    if frame_rank is None and signal.rank == 2:  # It may be an image, or a list of spectra.
        return usual_first([whole, rows]) if is_one_of_many else [rows, patches]

    scan_rank = signal.rank - (2 if frame_rank is None else frame_rank)
    if scan_rank == 1:
        return [rows]
    if scan_rank > 1:
        axes = tuple(range(scan_rank))
        fields = named(survey.as_field()._with(sample_axis=axes) for survey in values)
        grid = Choice(f"a point of the scan in the signal {signal.name}", fields, rows.groups)
        return usual_first([grid, rows]) if frame_rank is None else [grid]
    if is_one_of_many or signal.rank < 2:
        return [whole]
    return usual_first([patches, whole])


def _groups_for(files: Files, tree: Tree, entries: list[str]) -> str | list[str] | None:
    """Return the argument `groups` for some entries, or None if each file has just that one."""
    in_other_files = set()
    for path in outline.spread(files.paths, outline.MANY)[1:]:
        root = files.format.open(path)
        in_other_files |= {n for n in root.names() if _class_of(root.child(n)) == "NXentry"}
    all_entries = sorted({*entries, *(in_other_files - tree.keys())})
    if len(all_entries) == 1 or "" in entries:
        return None
    pattern = outline.glob_of(all_entries)
    matches = {place.group for place in places_of(files.only_first(), pattern)}
    return pattern if matches == set(entries) else entries


def _axes_of(group: Group, signal: Dataset) -> list[str]:
    """Return the name of the dataset for each axis of the signal, or "." where it has none."""
    texts = _texts(group, "axes") or _texts(signal, "axes")
    if len(texts) != 1:
        return texts
    # Older files have them in one text, such as "x:y" or "[x, y]".
    without_brackets = texts[0].strip("[]")
    pieces = re.split("[:,]", without_brackets)
    return [piece.strip() for piece in pieces]


def _follows_first_axis(
    group: Group, survey: Survey, signal: Survey, axis_names: list[str]
) -> bool:
    """Return whether a dataset has a value for each point on the signal's first axis.

    The edges of a histogram's bins do not, since there is one more of them.
    """
    if survey.rank != 1 or survey.rows() != signal.rows():
        return False
    name = posixpath.basename(survey.name)
    if indices := _texts(group, f"{name}_indices"):
        return indices == ["0"]
    if name in axis_names:
        return axis_names.index(name) == 0
    # Nothing says which axis it follows, so its length must fit no other.
    return signal.shapes[0].count(signal.rows()[0]) == 1
