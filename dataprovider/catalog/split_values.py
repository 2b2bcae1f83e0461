"""The side that each value is on, in a split by a field. A value is known by its hash."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.catalog.strata import Strata
from dataprovider.errors import ConfigError
from dataprovider.samples.field import Field
from dataprovider.samples.part import Part
from dataprovider.samples.split import Share, among, counted_shares, shares_of
from dataprovider.samples.split_keys import distinct
from dataprovider.sources.source import LiveSource, Source


class Sides(NamedTuple):
    hashes: Array  # ascending
    is_inside: Mask

    def of(self, hashes: Array) -> Mask:
        """Return whether each of some of the values is inside the split."""
        is_inside: Mask = self.is_inside[self.hashes.searchsorted(hashes)]
        return is_inside


class _Values(NamedTuple):
    """The values of some sources."""

    sources: list[int]
    hashes: Array  # ascending
    tidy_hashes: Array  # for each of those, that of its tidy form


def sides_of_values(
    sources: Sequence[Source], parts: Sequence[Part], source_of: Sequence[int]
) -> dict[int, Sides]:
    """Return the sides, by the number of each source that is split by a field."""
    parts_by_source: dict[int, list[Part]] = {}
    for number, part in zip(source_of, parts, strict=True):
        if part.split_keys:
            parts_by_source.setdefault(number, []).append(part)

    # Sources that share a value count their values together, so that it is on one side in all.
    groups: list[_Values] = []
    for number in parts_by_source:
        values = _values_of([number], parts_by_source)
        met = [other for other in groups if np.isin(other.tidy_hashes, values.tidy_hashes).any()]
        if met:
            numbers = [number, *(met_number for other in met for met_number in other.sources)]
            groups = [other for other in groups if other.sources[0] not in numbers]
            values = _values_of(numbers, parts_by_source)
        groups.append(values)

    # Where values may still come, a share cannot count them. The other sources must agree with
    # that.
    may_gain_values = any(
        isinstance(source, LiveSource) and isinstance(source.split_by, Field) for source in sources
    )
    sides = {}
    for values in groups:
        is_stratified = _are_stratified([sources[number] for number in values.sources])
        if is_stratified and may_gain_values:
            raise ConfigError(
                "stratify counts the values of split_by, and a sample store may gain more. Leave "
                "stratify out, or split the store by row."
            )
        for number in values.sources:
            shares = shares_of(sources[number].split) or [(0, 1)]
            if may_gain_values:
                is_inside = among(values.hashes / 2.0**64, shares)
            elif is_stratified:
                sharing = [part for other in values.sources for part in parts_by_source[other]]
                is_inside = _by_class(values, sharing, shares)
            else:
                ranks = _ranks(values)
                is_inside = among(ranks, counted_shares(shares, int(ranks.max()) + 1))
            sides[number] = Sides(values.hashes, is_inside)
    return sides


def _values_of(numbers: list[int], parts_by_source: dict[int, list[Part]]) -> _Values:
    parts = [part for number in numbers for part in parts_by_source[number]]
    every_keys = [part.split_keys for part in parts if part.split_keys]
    hashes = every_keys[0].hashes
    if len(every_keys) > 1:
        hashes = distinct(np.concatenate([keys.hashes for keys in every_keys]))
    untidy = np.concatenate([keys.untidy for keys in every_keys])
    untidy = untidy[np.isin(untidy[:, 0], hashes)]
    tidy_hashes = hashes
    if len(untidy):
        tidy_hashes = hashes.copy()
        tidy_hashes[hashes.searchsorted(untidy[:, 0])] = untidy[:, 1]
    return _Values(numbers, hashes, tidy_hashes)


def _ranks(values: _Values) -> Rows:
    """Rank the values by their hashes, so that one more of them moves few others."""
    if values.tidy_hashes is values.hashes:
        return np.arange(len(values.hashes))

    # "P7" and "P7 " are one patient. A value that is always spelt alike is ranked as it is spelt.
    _, places, n_spellings = np.unique(values.tidy_hashes, return_inverse=True, return_counts=True)
    ranked_by = np.where(n_spellings[places] > 1, values.tidy_hashes, values.hashes)
    ranks: Rows = np.unique(ranked_by, return_inverse=True)[1]
    return ranks


def _are_stratified(sharing: Sequence[Source]) -> bool:
    """Sources that share a value must agree, or it would be on both sides."""
    answers = {source.stratify for source in sharing if shares_of(source.split)}
    if len(answers) > 1:
        raise ConfigError(
            "Some sources have values of split_by in common, and only some of them have "
            "stratify=True. Give it to all of them, or to none."
        )
    return answers == {True}


def _by_class(values: _Values, parts: Sequence[Part], shares: Sequence[Share]) -> Mask:
    """Give each class its share of the values. A value counts for its most frequent class."""
    ranks = _ranks(values)
    strata = Strata(parts)
    owners = []
    classes = []
    for part in parts:
        keys = part.split_keys
        if keys is None or part.labels is None:
            continue
        of_rows = ranks[values.hashes.searchsorted(keys.hashes)]
        if keys.codes is not None:
            of_rows = of_rows[keys.codes]
        if part.grid and keys.codes is not None:
            of_rows = part.grid.as_positions(of_rows)
        # Transposed, arrays that differ in their number of sample axes line up.
        of_rows, part_classes = np.broadcast_arrays(of_rows.T, strata.of_positions(part).T)
        owners.append(of_rows.ravel())
        classes.append(part_classes.ravel())
    n_values = int(ranks.max()) + 1
    of_values = strata.most_frequent(np.concatenate(owners), np.concatenate(classes), n_values)
    is_inside: Mask = strata.split(of_values, np.arange(n_values), shares)[ranks]
    return is_inside
