"""The argument `split`: one share of a source, or several."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Mask
from dataprovider.errors import ConfigError, shown

Share = tuple[float, float]
Split = Share | tuple[Share, ...]


def checked_split(split: Any) -> Split:
    """Return a user's `split` with its shares in order, and with those that touch joined."""
    shares = _as_shares(split)
    are_in_range = all(0 <= start <= stop <= 1 for start, stop in shares)
    # An empty share beside others is what k-fold gives for its first and its last fold.
    if not are_in_range or all(start == stop for start, stop in shares):
        raise ConfigError(
            "split must be a share such as (0, 0.9), with 0 <= start < stop <= 1, or a list of "
            f"them, not {shown(split)}."
        )
    joined: list[Share] = []
    for start, stop in shares:
        if joined and start <= joined[-1][1]:
            last_start, last_stop = joined[-1]
            joined[-1] = (last_start, max(stop, last_stop))
        elif start < stop:
            joined.append((start, stop))
    if len(joined) == 1:
        return joined[0]
    return tuple(joined)


def _as_shares(split: Any) -> list[Share]:
    """Return sorted pairs of numbers, or none if `split` is neither a pair nor a list of them."""
    try:
        has_several = hasattr(split[0], "__len__") and not isinstance(split[0], str)
        pairs = split if has_several else [split]
        return sorted((float(start), float(stop)) for start, stop in pairs)
    except (TypeError, ValueError, IndexError, KeyError):
        return []


def shares_of(split: Any) -> tuple[Share, ...]:
    """Return the shares of a checked split. There are none if it takes everything."""
    if split is None or split == (0, 1):
        return ()
    if isinstance(split[0], tuple):
        return tuple(split)
    return (split,)


def counted_shares(shares: Sequence[Share], count: int) -> list[tuple[int, int]]:
    """Return the shares of `count` things, as starts and stops."""
    return [(round(start * count), round(stop * count)) for start, stop in shares]


def among(numbers: Array, ranges: Sequence[tuple[float, float]]) -> Mask:
    """Return, for each number, whether it lies in one of the ranges."""
    is_inside = np.zeros(len(numbers), bool)
    for start, stop in ranges:
        is_inside |= (start <= numbers) & (numbers < stop)
    return is_inside
