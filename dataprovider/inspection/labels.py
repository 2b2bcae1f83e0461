"""Find the label of a choice, where both its name and its values make it plain."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from dataprovider.errors import DataProviderError, some
from dataprovider.formats.nodes import Dataset
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.inspection import words
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.surveys import Place, node_at, places_of
from dataprovider.samples.class_names import ClassName, look_of, whole_number
from dataprovider.samples.field import Field
from dataprovider.samples.labels import Labels, NoClass
from dataprovider.samples.planning.pieces import Piece
from dataprovider.sources.format_source import FormatSource

_MOST_CANDIDATES = 8
_MOST_CLASSES = 1 << 15
_MOST_TEXT_CLASSES = 1000
_MOST_CLASSES_OF_A_TARGET = 100  # A `y` with more values is likely to be a count or a position.
_MOST_GROUPS = 4096  # whose labels are read
_ATTRIBUTES_OF_FORMATS = ("CLASS", "MATLAB_class", "NX_class", "canSAS_class")
_SHOWN = 12


@dataclass
class Labelling:
    """What a config says about classes.

    Attributes:
        label: The source's `label`, if one is plain.
        classes: The provider's `class_index_map`, unless the labels are their own indices.
        notes: Whole sentences, for the comments of the config.
    """

    label: Field | None = None
    classes: list[ClassName] | None = None
    notes: list[str] = field(default_factory=list)


def labelling_of(files: Files, choice: Choice) -> Labelling:
    """Return the label if there is exactly one, and else a note on what could be one."""
    if choice.groups_are_classes:
        return Labelling()
    candidates = _candidates(files, choice)
    promising = [name for name in candidates if words.says_true_target(name)]
    classes_of = {}
    if len(promising) <= _MOST_CANDIDATES:
        for name in promising:
            if classes := _classes_of(files, choice, name, candidates[name]):
                classes_of[name] = classes
    # `label` is plainer than `y`, and the first of `obs/label` and `mod/rna/obs/label` will do.
    plain = list(filter(words.says_label, classes_of)) or list(classes_of)
    if len({tuple(words.last_words_of(name)) for name in plain}) == 1 and _is_one(plain, choice):
        name = plain[0]
        _, were_all_read = _pieces_to_scan(choice.source(files))
        return _labelling(name, candidates[name], classes_of[name], were_all_read)
    return Labelling(
        notes=_hints({name: candidates[name] for name in plain} or choice.label_candidates)
    )


def _is_one(names: list[str], choice: Choice) -> bool:
    """`label` and `label2` are two labels. A column that several `obs` frames have is one."""
    return len(names) == 1 or all("obs/" in name and name not in choice.fields for name in names)


def _candidates(files: Files, choice: Choice) -> dict[str, Field]:
    """Return all that has one value for each sample, and so could be the label."""
    candidates = dict(choice.label_candidates)
    first_file = files.only_first()
    places = places_of(first_file, choice.groups)[:1]
    for name, own in choice.fields.items():
        if not (own.moves or own.is_flat or own.ragged or own.on_grid):
            candidates[name] = own
            if not own.file:
                for place in places:
                    candidates.update(_members(files, place, own))
    if choice.groups or len(files.given) > 1:
        for place in places:
            candidates.update(_attributes(files, place))
    if "z" in choice.fields or _is_paired_with_x(files, places, choice):
        candidates.pop("y", None)  # It is a coordinate.
    return candidates


def _is_paired_with_x(files: Files, places: list[Place], choice: Choice) -> bool:
    if not places or not {"x", "y"} <= choice.fields.keys():
        return False
    x, y = (node_at(files, places[0], name) for name in "xy")
    if not (isinstance(x, Dataset) and isinstance(y, Dataset)):
        return False
    return x.shape == y.shape and x.dtype == y.dtype


def _members(files: Files, place: Place, records: Field) -> Iterator[tuple[str, Field]]:
    dataset = node_at(files, place, str(records.dataset))
    if isinstance(dataset, Dataset) and records.columns is None:
        for member in dataset.dtype.names or ():
            if member != "y" or "x" not in (dataset.dtype.names or ()):
                yield f"{records.dataset}/{member}", records._with(columns=member)


def _attributes(files: Files, place: Place) -> Iterator[tuple[str, Field]]:
    node = node_at(files, place, "." if place.group else "/")
    for name in node.attrs if node else ():
        if name not in _ATTRIBUTES_OF_FORMATS:
            yield f"the attribute/{name}", Field("." if place.group else "/", attribute=name)


def _classes_of(files: Files, choice: Choice, name: str, label: Field) -> list[ClassName] | None:
    """Return the sorted classes, or None unless the values are plainly classes."""
    most = _MOST_CLASSES if words.says_label(name) else _MOST_CLASSES_OF_A_TARGET
    counts = Counter[ClassName]()
    source = choice.source(files, label)
    try:
        for piece in _without_repeats(files, _pieces_to_scan(source)[0], label):
            for part in source.scan(piece):
                if part.labels and not _count(part.labels, part.n_rows, counts, most):
                    return None
    except (DataProviderError, *READ_ERRORS):
        return None
    # Values that never repeat are the names of the samples.
    if sum(count > 0 for count in counts.values()) < 2 or max(counts.values()) == 1:
        return None

    numbers = sorted(name for name in counts if isinstance(name, int))
    texts = sorted(name for name in counts if isinstance(name, str))
    if texts:
        are_distinct = len(set(map(look_of, texts))) == len(texts)
        is_usable = are_distinct and not numbers and len(texts) <= _MOST_TEXT_CLASSES
        return list(texts) if is_usable else None
    if numbers == [-1, 1]:
        return list(numbers)
    # Other negative numbers often mean "no label", and a sparse `y` is likely to be a measure.
    largest = _MOST_CLASSES if words.says_label(name) else 2 * len(numbers)
    return list(numbers) if numbers[0] >= 0 and numbers[-1] <= largest else None


def _pieces_to_scan(source: FormatSource) -> tuple[list[Piece], bool]:
    """Return all files and groups, or evenly spread groups of very many, and whether it is all."""
    pieces = [piece for item in source.locate() for piece in source.divide(item)]
    step = -(-sum(len(piece.groups) for piece in pieces) // _MOST_GROUPS)
    if step <= 1 or source.groups is None:
        return pieces, True
    # Each piece gives a run of neighbours, since a fixed step could meet only one class.
    shortened = []
    for piece in pieces:
        n_kept = math.ceil(len(piece.groups) / step)
        shortened.append(piece._replace(groups=piece.groups[:n_kept]))
    return shortened, False


def _without_repeats(files: Files, pieces: list[Piece], label: Field) -> Iterator[Piece]:
    """Keep only two groups for each stored label. Those show its class, and that it repeats.

    To scan a group takes several times as long as to read its one label.
    """
    n_seen = Counter[str]()
    for piece in pieces:
        kept = []
        for group, address in piece.groups:
            stored = _stored_label(files, Place(piece.paths[0], group), label) if group else None
            if stored is not None:
                n_seen[stored] += 1
            if stored is None or n_seen[stored] <= 2:
                kept.append((group, address))
        if kept:
            yield piece._replace(groups=kept)


def _stored_label(files: Files, place: Place, label: Field) -> str | None:
    """Return the text of a group's only label. None means that only a scan can tell."""
    if label.attribute is None and label.sample_axis is not None:
        return None
    with files.format.checked():
        node = node_at(files, place, str(label.dataset))
        if node is not None and label.attribute is not None:
            value = node.attrs.get(label.attribute)
        elif isinstance(node, Dataset) and node.size == 1:
            value = node.read()
        else:
            return None
    return None if value is None else repr(np.asarray(value).tolist())


def _count(labels: Labels, n_rows: int, counts: Counter[ClassName], most: int) -> bool:
    """Add the rows of each class in one part. Return False if they cannot all be classes."""
    if len(labels.names) > most:
        return False
    rows_by_code = [n_rows]
    if labels.codes is not None:
        rows_by_code = np.bincount(labels.codes, minlength=len(labels.names)).tolist()
    for name, rows in zip(labels.names, rows_by_code, strict=False):
        if not isinstance(name, NoClass):
            counts[name] += rows
        elif rows:  # A label would then leave these rows out.
            return False
    counts.update(dict.fromkeys(labels.categories, 0))
    return len(counts) <= most


def _labelling(name: str, label: Field, classes: list[ClassName], were_all_read: bool) -> Labelling:
    shown = name.replace("the attribute/", "the attribute ")
    count = f"{len(classes):,}" if were_all_read else f"at least {len(classes):,}"
    note = f"The label is {shown}, with {count} classes."
    numbers = list(map(whole_number, classes))
    if all(number is not None and number >= 0 for number in numbers):
        return Labelling(label, None, [note])
    if not were_all_read and None in numbers:  # A list that lacked a class would be refused.
        advice = f"Those seen are {some(classes, _SHOWN)}. List all in class_index_map."
        return Labelling(label, None, [note, advice])
    advice = "Give validation data the same class_index_map, so that the indices agree."
    return Labelling(label, classes, [note, advice])


def _hints(candidates: dict[str, Field]) -> list[str]:
    """Return notes that say how to make one of some fields the label."""
    datasets = []
    members: dict[str, list[str]] = {}
    for candidate in candidates.values():
        if isinstance(candidate.columns, str):
            members.setdefault(str(candidate.dataset), []).append(candidate.columns)
        elif candidate.attribute is None:
            datasets.append(candidate.dataset)
    notes = [f"For classes, set label to one of {some(datasets, _SHOWN)}."] if datasets else []
    for dataset, columns in members.items():
        notes.append(
            f'For classes, set label = {{ dataset = "{dataset}", columns = "NAME" }} with one of '
            f"{some(columns, _SHOWN)}."
        )
    return notes
