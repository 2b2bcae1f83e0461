"""The sampler of a provider, checked against its data."""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dataprovider.array_types import Array
from dataprovider.catalog.schema import BatchField
from dataprovider.errors import ConfigError, DataError
from dataprovider.own_sampler import OwnSampler
from dataprovider.plan.sampled.windows import MAX_ROWS
from dataprovider.plan.stream import Sampling
from dataprovider.samplers import GroupSampler, LengthSampler, WeightedSampler
from dataprovider.samples.split_keys import distinct

if TYPE_CHECKING:
    from dataprovider.catalog.contents import Contents

_AT_A_TIME = 1 << 20


def sampling_of(sampler: object, fields: Sequence[BatchField]) -> Sampling | None:
    """Describe a sampler without any of the user's code or values."""
    if sampler is None:
        return None
    if isinstance(sampler, WeightedSampler):
        return Sampling("weighted", "WeightedSampler")
    if isinstance(sampler, GroupSampler):
        by = sampler.by if isinstance(sampler.by, str) else "field"
        return Sampling("group", f"GroupSampler({by}, {sampler.size})", by=by, size=sampler.size)
    if isinstance(sampler, LengthSampler):
        is_sum = any(field.name == sampler.field and field.ragged != "pad" for field in fields)
        title = f"LengthSampler({sampler.field!r}, {sampler.budget}, {'sum' if is_sum else 'pad'})"
        return Sampling("length", title, budget=sampler.budget, is_sum=is_sum)
    return Sampling("own", OwnSampler(sampler).signature())


def keys_of(contents: "Contents") -> Array:
    """Return each sample's weight or length, or its group as a number from 0 on."""
    sampling = contents.rules.sampling
    assert sampling
    if sampling.by in ("class", "file"):
        return _numbered(_looked_up(contents, sampling.by))
    if sampling.kind == "group":
        return _numbered(contents.sampler_keys)
    return contents.sampler_keys


def _looked_up(contents: "Contents", by: str) -> Array:
    rows = contents.layout.pools[0].rows
    keys = np.empty(len(rows), np.int32)
    for start in range(0, len(rows), _AT_A_TIME):
        some = rows.take(np.arange(start, min(len(rows), start + _AT_A_TIME)))
        if by == "class":
            keys[start : start + len(some)] = contents.class_index(some)
        else:
            file_index = np.empty((len(some), 1 + contents.n_sample_axes), np.int64)
            contents.file_index(some, file_index)
            keys[start : start + len(some)] = file_index[:, 0]
    return keys


def _numbered(keys: Array) -> Array:
    values = distinct(keys)
    numbers = np.empty(len(keys), np.int32)
    for start in range(0, len(keys), _AT_A_TIME):
        some = keys[start : start + _AT_A_TIME]
        order = np.argsort(some)  # Searching is many times as fast then.
        numbers[start + order] = values.searchsorted(some[order])
    return numbers


def check(contents: "Contents") -> None:
    """Refuse data from which the sampler can make no epoch."""
    rules = contents.rules
    sampling = rules.sampling
    if sampling is None:
        return
    if max(rules.n_rows, rules.epoch_size or 0) > MAX_ROWS:
        raise ConfigError(
            f"A sampler lists every row, and so takes {MAX_ROWS:,} at most. Use a stride or a "
            "split, or leave the sampler out."
        )
    if sampling.kind == "weighted":
        _check_weights(contents, contents.sampler_keys)
    if sampling.budget and (is_long := contents.sampler_keys > sampling.budget).any():
        raise ConfigError(
            f"{int(is_long.sum()):,} rows are longer than the budget of {sampling.budget:,}, and "
            f"the longest has {int(contents.sampler_keys.max()):,}: {_named(contents, is_long)}. "
            "Raise the budget, or leave them out with filter_function."
        )


def _check_weights(contents: "Contents", weights: Array) -> None:
    is_bad = ~(np.isfinite(weights) & (weights >= 0))
    if is_bad.any():
        raise DataError(
            f"{int(is_bad.sum()):,} of the sampler's weights are negative, infinite or NaN, such "
            f"as {weights[is_bad][0]}: {_named(contents, is_bad)}. Leave those rows out with "
            "filter_function, or work the weights out with Field(values=...)."
        )
    if not weights.any():
        raise DataError("The sampler's weights are all 0, so no row can be drawn.")


def _named(contents: "Contents", is_chosen: Array) -> str:
    places = np.flatnonzero(is_chosen)[:4]
    return contents.name_rows(contents.layout.pools[0].rows.take(places))


def identity_of(contents: "Contents", *, has_live_sources: bool) -> str | None:
    """Return what a saved state must agree with."""
    sampling = contents.rules.sampling
    if sampling is None:
        return None
    if sampling.kind == "own" or has_live_sources:
        return sampling.title
    keys = keys_of(contents) if sampling.by in ("class", "file") else contents.sampler_keys
    stored = np.ascontiguousarray(keys, keys.dtype.newbyteorder("<"))
    return f"{sampling.title} of {zlib.crc32(stored.data):08x}"
