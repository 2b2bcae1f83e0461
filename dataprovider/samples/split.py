"""The argument `split`: one share of a source, or several."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Mask
from dataprovider.errors import ConfigError, shown

Share = tuple[float, float]
Split = Share | tuple[Share, ...]


def checked_split(split: Any) -> Split:
    """Shares come in order, and those that touch are joined."""
    try:
        given = list(split) if hasattr(split[0], "__len__") and not isinstance(split[0], str) else [split]
        shares = sorted((float(start), float(stop)) for start, stop in given)
    except (TypeError, ValueError, IndexError, KeyError):
        shares = [(0, 0)]
    # An empty share beside others is what k-fold gives for its first and its last fold.
    if not all(0 <= start <= stop <= 1 for start, stop in shares) or all(start == stop for start, stop in shares):
        raise ConfigError(
            "split must be a share such as (0, 0.9), with 0 <= start < stop <= 1, or a list of them, not "
            f"{shown(split)}."
        )
    joined: list[Share] = []
    for start, stop in shares:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined[0] if len(joined) == 1 else tuple(joined)


def shares_of(split: Any) -> tuple[Share, ...]:
    """None, if the split takes everything."""
    if split is None or split == (0, 1):
        return ()
    return split if isinstance(split[0], tuple) else (split,)


def counted_shares(shares: Sequence[Share], count: int) -> list[tuple[int, int]]:
    """Return the shares of `count` things, as starts and stops."""
    return [(round(start * count), round(stop * count)) for start, stop in shares]


def among(numbers: Array, ranges: Sequence[tuple[float, float]]) -> Mask:
    """Return, for each number, whether it lies in one of the ranges."""
    is_inside = np.zeros(len(numbers), bool)
    for start, stop in ranges:
        is_inside |= (start <= numbers) & (numbers < stop)
    return is_inside
