"""Which rows are in a source's split."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Mask, Rows
from dataprovider.plan.permutation import Cycle, derive, hashes
from dataprovider.sources.field import Field
from dataprovider.sources.source import LiveSource, Part, Source
from dataprovider.sources.split import Share, shares_of

_SPLIT_KEY = derive("split")  # fixed, so that no seed ever moves a row from validation to training
_SLAB = 1 << 16


class Stretches(NamedTuple):
    """Samples of one part, as pairs of start and stop. Unlike a mask, these need no memory for each row."""

    runs: Rows


InSplit = Mask | Stretches | bool
"""Of one part: some of its rows, or all or none."""


def splits_of(sources: Sequence[Source], parts: Sequence[Part], source_of: Sequence[int]) -> list[InSplit]:
    by_source: dict[int, list[int]] = {}
    for index, number in enumerate(source_of):
        by_source.setdefault(number, []).append(index)
    values = [
        {str(name) for at in own if (keys := parts[at].split_keys) for name in keys.names} for own in by_source.values()
    ]
    # Where values may still come, a share cannot count them. The other sources must then agree with that one.
    counts_values = not any(isinstance(each, LiveSource) and isinstance(each.split_by, Field) for each in sources)
    found: list[InSplit] = [True] * len(parts)
    for (number, members), counted in zip(by_source.items(), _joined_if_they_meet(values), strict=True):
        own = [parts[index] for index in members]
        for index, split in zip(members, split_masks(sources[number], own, counted, counts_values), strict=True):
            found[index] = split
    return found


def split_masks(
    source: Source, parts: Sequence[Part], values: frozenset[str] = frozenset(), counts_values: bool = True
) -> Sequence[InSplit]:
    """For each part of one source. `values` are those that the share of a split by a field counts."""
    if not (shares := shares_of(source.split)):
        return [True] * len(parts)
    if isinstance(source.split_by, Field):
        return list(_by_value(parts, shares, values, counts_values))
    if source.split_by == "file":
        return list(_by_file(parts, shares))
    if source.split_by == "range":
        return [
            _within(part, [(round(a * _length(part)), round(b * _length(part))) for a, b in shares]) for part in parts
        ]
    sizes = [-(-part.n_rows // part.stride) for part in parts]
    if isinstance(source, LiveSource):
        # Each row decides for itself, since a share of a growing total would move rows from side to side.
        mask = _among((hashes(_SPLIT_KEY, 0, sum(sizes)) >> np.uint64(11)) / 2.0**53, shares)
    else:
        mask = _share(sum(sizes), shares)
    masks = np.split(mask, np.cumsum(sizes)[:-1]) if parts else []
    return [
        own if part.stride == 1 else own.repeat(part.stride)[: part.n_rows]
        for part, own in zip(parts, masks, strict=True)
    ]


def _among(places: np.ndarray, shares: Sequence[tuple[float, float]]) -> Mask:
    inside: Mask = np.logical_or.reduce([(low <= places) & (places < high) for low, high in shares])
    return inside


def _share(size: int, shares: Sequence[Share]) -> Mask:
    bounds = [(round(low * size), round(high * size)) for low, high in shares]
    mask, order = np.empty(size, bool), Cycle(size, _SPLIT_KEY)
    for start in range(0, size, _SLAB):
        mask[start : start + _SLAB] = _among(order.take(start, min(_SLAB, size - start)), bounds)
    return mask


def _length(part: Part) -> int:
    """Stored rows, along the first sample axis."""
    return part.grid.shape[0] if part.grid else part.n_rows


def _by_file(parts: Sequence[Part], shares: Sequence[Share]) -> Iterator[InSplit]:
    files = []  # of each part, the stored rows of those that have any
    for part in parts:
        edges = [*([first for _, first in part.members] or [0]), _length(part)]
        files.append([(start, stop) for start, stop in itertools.pairwise(edges) if start < stop])
    chosen = iter(_share(sum(map(len, files)), shares).tolist())
    for part, own in zip(parts, files, strict=True):
        kept = [rows for rows in own if next(chosen)]
        yield _within(part, kept) if part.members else bool(kept)


def _within(part: Part, ranges: Sequence[Sequence[int]]) -> Stretches:
    """The samples that have no stored row outside these. Padding at the part's own ends counts as inside."""
    joined: list[list[int]] = []
    for start, stop in ranges:
        if joined and joined[-1][1] == start:
            joined[-1][1] = stop
        else:
            joined.append([start, stop])
    runs = [np.empty((0, 2), np.int64)]
    for start, stop in joined:
        low = start and start - min(0, part.reach[0])
        high = stop if stop == _length(part) else stop - max(0, part.reach[1])
        runs.append(part.grid.runs(low, high) if part.grid else np.array([[low, high]]))
    every = np.concatenate(runs)
    return Stretches(every[np.argsort(every[:, 0], kind="stable")])


def _by_value(
    parts: Sequence[Part], shares: Sequence[Share], values: frozenset[str], counted: bool
) -> Iterator[InSplit]:
    """Values are ranked by a hash, so one more of them moves few others. Unless `counted`, each decides for itself."""
    names = sorted(values, key=lambda name: derive("split", name))
    if not counted:
        inside = _among(np.array([derive("split", name) / 2.0**64 for name in names]), shares)
    else:
        inside = _among(np.arange(len(names)), [(round(a * len(names)), round(b * len(names))) for a, b in shares])
    chosen = dict(zip(names, inside.tolist(), strict=True))
    for part in parts:
        keys = part.split_keys
        own = np.array([chosen[str(name)] for name in keys.names] if keys else [False])
        if keys is None or keys.codes is None:
            yield bool(own[0])
        elif part.grid or part.reach == (0, 0):
            yield own[keys.codes]
        else:
            edges = np.flatnonzero(np.diff(own[keys.codes], prepend=False, append=False))
            yield _within(part, edges.reshape(-1, 2).tolist())


def _joined_if_they_meet(sets: list[set[str]]) -> list[frozenset[str]]:
    """Sources that share a value count their values together, so that it is on one side in all of them."""
    unions: list[frozenset[str]] = []
    for own in filter(None, sets):
        met = [each for each in unions if not each.isdisjoint(own)]
        unions = [*(each for each in unions if each.isdisjoint(own)), frozenset(own).union(*met)]
    return [next((each for each in unions if not each.isdisjoint(own)), frozenset()) for own in sets]
