"""The side that each value is on, in a split by a field."""

from collections.abc import Collection, Sequence

import numpy as np

from dataprovider.plan.permutation import derive
from dataprovider.sources.class_names import tidied
from dataprovider.sources.field import Field
from dataprovider.sources.source import LiveSource, Part, Source
from dataprovider.sources.split import Share, among, counted_shares, shares_of


def sides_of_values(
    sources: Sequence[Source], parts: Sequence[Part], source_of: Sequence[int]
) -> dict[int, dict[str, bool]]:
    """Return, by the number of each source that is split by a field, whether each value is inside."""
    values_by_source: dict[int, set[str]] = {}
    for number, part in zip(source_of, parts, strict=True):
        if part.split_keys:
            values_by_source.setdefault(number, set()).update(map(str, part.split_keys.names))

    # Where values may still come, a share cannot count them. The other sources must agree with that.
    may_gain_values = any(isinstance(source, LiveSource) and isinstance(source.split_by, Field) for source in sources)
    sides = {}
    for numbers in _sources_that_share_values(values_by_source):
        values = set().union(*(values_by_source[number] for number in numbers))
        for number in numbers:
            shares = shares_of(sources[number].split) or [(0, 1)]
            if may_gain_values:
                sides[number] = _by_hash_alone(values, shares)
            else:
                sides[number] = _by_rank(values, shares)
    return sides


def _sources_that_share_values(values_by_source: dict[int, set[str]]) -> list[list[int]]:
    """Such sources count their values together, so that a value is on one side in all of them."""
    groups: list[tuple[list[int], set[str]]] = []
    for number, values in values_by_source.items():
        joined_numbers = [number]
        joined_values = set(map(tidied, values))
        apart = []
        for other_numbers, other_values in groups:
            if other_values.isdisjoint(joined_values):
                apart.append((other_numbers, other_values))
            else:
                joined_numbers += other_numbers
                joined_values |= other_values
        groups = [*apart, (joined_numbers, joined_values)]
    return [numbers for numbers, _ in groups]


def _by_hash_alone(values: Collection[str], shares: Sequence[Share]) -> dict[str, bool]:
    fractions = np.array([derive("split", value) / 2.0**64 for value in values])
    return dict(zip(values, among(fractions, shares).tolist(), strict=True))


def _by_rank(values: Collection[str], shares: Sequence[Share]) -> dict[str, bool]:
    """Rank the values by a hash, so that one more of them moves few others."""
    # "P7" and "P7 " are one patient. A value that is always spelt alike is hashed as it is spelt.
    hashed_as: dict[str, str] = {}
    for value in values:
        tidy = tidied(value)
        if tidy in hashed_as:
            hashed_as[tidy] = tidy
        else:
            hashed_as[tidy] = value

    ranked = sorted(hashed_as, key=lambda tidy: derive("split", hashed_as[tidy]))
    is_rank_inside = among(np.arange(len(ranked)), counted_shares(shares, len(ranked)))
    is_inside = dict(zip(ranked, is_rank_inside.tolist(), strict=True))
    return {value: is_inside[tidied(value)] for value in values}
