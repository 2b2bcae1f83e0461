"""Say so if a split leaves a class without a row on one of its sides."""

from collections.abc import Iterator, Sequence

import numpy as np

from dataprovider.array_types import Mask
from dataprovider.catalog.selection import InSplit, Stretches, as_mask
from dataprovider.errors import some
from dataprovider.samples.labels import ClassName, Labels
from dataprovider.samples.part import Part
from dataprovider.samples.split import shares_of
from dataprovider.sources.source import LiveSource, Source


def warnings_of_split(
    sources: Sequence[Source],
    parts: Sequence[Part],
    source_of: Sequence[int],
    splits: Sequence[InSplit],
    classes: Sequence[ClassName],
) -> Iterator[str]:
    """Yield one warning at most. It is about those of `classes` that the sources have rows of."""
    judged = {number for number, source in enumerate(sources) if _is_judged(source)}
    if not judged:
        return
    inside: set[object] = set()
    outside: set[object] = set()
    for part, number, split in zip(parts, source_of, splits, strict=True):
        class_name = sources[number].class_name
        labels = part.labels or Labels([] if class_name is None else [class_name], None)
        if not part.n_rows:
            continue
        if number in judged:
            is_inside = _as_mask(part, labels, split)
            inside.update(labels.among(is_inside))
            outside.update(labels.among(~is_inside))
        else:  # Nothing is known of the other side, so these classes are not complained of.
            inside.update(labels.among(None))
            outside.update(labels.among(None))

    lacks = []
    for side, lacking in (("inside", outside - inside), ("outside", inside - outside)):
        names = [repr(name) for name in classes if name in lacking]
        if names:
            lacks.append(f"no row {side} it of {some(names, 5)}")
    if not lacks:
        return
    cure = "With stratify=True, each class gives its share."
    if any(sources[number].split_by == "range" for number in judged):
        cure = "With stratify=True and a split by row, file or value, each class gives its share."
    elif all(sources[number].stratify for number in judged):
        cure = "Even with stratify=True, these classes have too few rows, files or values for that."
    yield f"The split leaves some classes on one side: there is {', and '.join(lacks)}. {cure}"


def _is_judged(source: Source) -> bool:
    """A split by the label itself is meant to keep the classes apart, and a store still grows."""
    if source.label is None or isinstance(source, LiveSource):
        return False
    is_by_label = (
        isinstance(source.label, type(source.split_by)) and source.label == source.split_by
    )
    return bool(shares_of(source.split)) and not is_by_label


def _as_mask(part: Part, labels: Labels, split: InSplit) -> Mask:
    """A part of one class may be too long for a mask. Its entries only tell its sides."""
    if labels.codes is not None or not isinstance(split, bool | Stretches):
        return as_mask(split, part.n_rows)
    if isinstance(split, bool):
        return np.array([split])
    n_inside = int(np.diff(split.runs).clip(0).sum())
    return np.array([n_inside > 0, n_inside >= part.n_rows])
