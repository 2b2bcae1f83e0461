"""Which stored rows are samples: what is left after windows, splits and filters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Mask
from dataprovider.errors import ConfigError
from dataprovider.plan.permutation import Cycle, derive, hashes
from dataprovider.sources.source import LiveSource, Part, Source
from dataprovider.sources.values import has_masked_values

_SPLIT_KEY = derive("split")  # fixed, so that no seed ever moves a row from validation to training
_SLAB = 1 << 16


def split_masks(source: Source, parts: Sequence[Part]) -> list[Mask | bool]:
    """For each part of one source: the rows in its split, or whether the whole part is."""
    if source.split is None or source.split == (0, 1):
        return [True] * len(parts)
    if source.split_by == "file":
        chosen = iter(_share(sum(part.n_rows > 0 for part in parts), source.split).tolist())
        return [bool(part.n_rows and next(chosen)) for part in parts]
    sizes = [part.n_rows for part in parts]
    if isinstance(source, LiveSource):
        # Each row decides for itself, since a share of a growing total would move rows from side to side.
        draws = (hashes(_SPLIT_KEY, 0, sum(sizes)) >> np.uint64(11)) / 2.0**53
        mask = (source.split[0] <= draws) & (draws < source.split[1])
    else:
        mask = _share(sum(sizes), source.split)
    return list(np.split(mask, np.cumsum(sizes)[:-1])) if parts else []


def _share(size: int, split: tuple[float, float]) -> Mask:
    low, high = (round(edge * size) for edge in split)
    mask, order = np.empty(size, bool), Cycle(size, _SPLIT_KEY)
    for start in range(0, size, _SLAB):
        places = order.take(start, min(_SLAB, size - start))
        mask[start : start + _SLAB] = (low <= places) & (places < high)
    return mask


def filter_mask(result: Any, part: Part) -> Mask:
    """What a `filter_function` returned, as a mask."""
    if hasattr(result, "__next__") or isinstance(result, set | frozenset):
        result = list(result)
    elif isinstance(result, tuple) and len(result) == 1 and np.ndim(result[0]) == 1:
        result = result[0]  # from np.where or np.nonzero
    if has_masked_values(result):
        raise ConfigError(f"filter_function gave masked values for {part.name}. Decide on them with its filled().")
    values = np.asarray(result)
    if values.ndim > 1 and values.size == len(values):
        values = values.ravel()
    if values.dtype == bool and values.shape == (part.n_rows,):
        return values
    if values.ndim == 1 and (values.dtype.kind in "iu" or not values.size):
        if _looks_like_a_mask(values, part.n_rows):
            raise ConfigError(
                f"filter_function gave a 0 or 1 for each row of {part.name}. As row numbers, that would keep two rows "
                "at most. For a mask, give booleans, such as `values > 0`."
            )
        if values.size and not 0 <= values.min() <= values.max() < part.n_rows:
            outside = values.min() if values.min() < 0 else values.max()
            raise ConfigError(f"filter_function gave row {outside:,} for {part.name}, which has {part.n_rows:,} rows.")
        mask = np.zeros(part.n_rows, bool)
        mask[values.astype(np.int64)] = True
        return mask
    what = "None" if result is None else f"{values.dtype} values of shape {values.shape}"
    raise ConfigError(
        f"filter_function gave {what} for {part.name}. It must give row numbers, or a mask of {part.n_rows:,} booleans."
    )


def _looks_like_a_mask(values: Array, n_rows: int) -> bool:
    """In a part of one or two rows, 0 and 1 may well be the numbers of all its rows."""
    if len(values) != n_rows or values.min() < 0 or values.max() > 1:
        return False
    return n_rows > 2 or values.itemsize == 1 or sorted(values.tolist()) != list(range(n_rows))
