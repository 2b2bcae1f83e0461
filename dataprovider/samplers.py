"""The built-in samplers. Each only describes an order, which `plan/sampled` works out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.errors import ConfigError, shown
from dataprovider.samples.field import Field

GROUP_WORDS = ("class", "file", "shape")


@dataclass(frozen=True, init=False)
class WeightedSampler:
    """Draws rows with replacement, in proportion to their weights.

    An epoch has as many rows as the data, or `epoch_size`. A weight of 0 is never drawn, and a
    negative one or NaN is refused.

    Args:
        weights: A dataset's name or a `Field`. An array stands for `Field(values=...)`, and so has
            an entry for each stored row.

    Example:
        >>> source = dp.ArraySource({"x": [10, 20, 30], "weight": [0, 1, 0]})
        >>> dp.DataProvider(source, batch_size=3, sampler=dp.WeightedSampler("weight"))[0].x
        array([20, 20, 20])
    """

    weights: Field

    def __init__(self, weights: Any) -> None:
        vars(self)["weights"] = _as_field("WeightedSampler", weights)


@dataclass(frozen=True, init=False)
class GroupSampler:
    """Makes each batch of one group, or of equally many rows from several groups.

    Args:
        by: `"class"`, `"file"`, `"shape"`, or a `Field` whose equal values make a group.
        size: Without it, a batch has rows of one group, and every row comes once. With it, a batch
            has so many rows from each of `batch_size / size` different groups. Every row then
            comes at least once, and a group that runs short repeats rows of its own.

    Example:
        >>> source = dp.ArraySource({"x": range(12)}, label=[0, 1, 2] * 4)
        >>> sampler = dp.GroupSampler("class", size=2)
        >>> batch = dp.DataProvider(source, batch_size=6, sampler=sampler)[0]
        >>> sorted(batch.class_index.tolist())
        [0, 0, 1, 1, 2, 2]
    """

    by: str | Field
    size: int | None

    def __init__(self, by: Any, size: int | None = None) -> None:
        if isinstance(by, str) and by not in GROUP_WORDS:
            raise ConfigError(
                f"GroupSampler goes by 'class', 'file', 'shape' or a Field, not {shown(by)}. For a "
                f"dataset, write Field({shown(by)})."
            )
        vars(self)["by"] = by if isinstance(by, str) else _as_field("GroupSampler", by)
        vars(self)["size"] = _positive_or_none("GroupSampler: size", size)


@dataclass(frozen=True, init=False)
class LengthSampler:
    """Makes each batch of rows of like length, and gives the batches in random order.

    Every row comes once.

    Args:
        field: The name that a ragged field has in a batch. The first axis that varies counts.
        budget: A batch has as many rows as fit it, up to `batch_size`. It counts the padded size,
            or for a field that is not padded the sum. A longer row is refused.

    Example:
        >>> tokens = dp.Field("flat", row_lengths="lengths")
        >>> source = dp.ArraySource({"flat": range(14), "lengths": [1, 6, 1, 6]}, {"x": tokens})
        >>> provider = dp.DataProvider(source, batch_size=2, sampler=dp.LengthSampler("x"))
        >>> sorted(batch.x.shape for batch in provider)
        [(2, 1), (2, 6)]
    """

    field: str
    budget: int | None

    def __init__(self, field: str, budget: int | None = None) -> None:
        if not isinstance(field, str):
            raise ConfigError(
                f"LengthSampler takes the name that a ragged field has in a batch, not "
                f"{shown(field)}."
            )
        vars(self)["field"] = field
        vars(self)["budget"] = _positive_or_none("LengthSampler: budget", budget)


BuiltInSampler = WeightedSampler | GroupSampler | LengthSampler


def _as_field(sampler: str, given: Any) -> Field:
    if isinstance(given, str | bytes):
        return Field(given)  # type: ignore[arg-type]
    field = given if isinstance(given, Field) else Field(values=given)
    if field.moves or field.is_flat or field.ragged:
        raise ConfigError(f"{sampler} needs one value for each row, with no window or offset.")
    return field


def _positive_or_none(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ConfigError(f"{name} must be a whole number from 1 on, not {shown(value)}.")
    return int(value)
