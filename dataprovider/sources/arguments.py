"""Check the arguments that all sources of arrays share, and bring each into one form."""

import os
from collections.abc import KeysView, Mapping, Sequence
from typing import Any

import numpy as np

from dataprovider.errors import ConfigError, shown
from dataprovider.samples.field import Field
from dataprovider.samples.label_arrays import label_array

Fields = str | Field | Sequence[str | Field] | Mapping[str, str | Sequence[str] | Field]


def checked_fields(fields: Any) -> dict[str, Field]:
    """Return each field under the name that it has in a batch."""
    if isinstance(fields, Mapping):
        pairs = list(fields.items())
    elif isinstance(fields, list | tuple | KeysView):
        pairs = list(map(_with_name, fields))
    else:
        pairs = [_with_name(fields)]

    for name, _ in pairs:
        if isinstance(name, tuple):
            raise ConfigError(
                f"A Field that stacks {shown(name)} needs a name: fields={{'x': Field(...)}}."
            )
    if not pairs or not all(isinstance(name, str) for name, _ in pairs):
        raise ConfigError(
            "fields must be a dataset name, a list of names, or {output: dataset name or Field}, "
            f"not {shown(fields)}."
        )

    named = {}
    for name, field in pairs:
        if name in named:
            raise ConfigError(
                f"fields has a name twice: {shown(fields)}. "
                "Use a dict to give each a name of its own."
            )
        named[name] = field if isinstance(field, Field) else Field(field)
    _refuse_clashes(named)
    return named


def _with_name(field: Any) -> tuple[Any, Any]:
    """Name a field after its dataset or its attribute."""
    if isinstance(field, Field) and field.values:
        raise ConfigError(f"{field.values} needs a name: fields={{'x': Field(values=...)}}.")
    if isinstance(field, Field):
        return field.attribute or field.dataset, field
    if isinstance(field, bytes):
        field = os.fsdecode(field)
    return field, field


def _refuse_clashes(fields: Mapping[str, Field]) -> None:
    for name, field in fields.items():
        if field.pad and f"{name}_mask" in fields:
            raise ConfigError(
                f"pad adds a field named {name + '_mask'!r}, so yours needs another name."
            )
        if field.default is not None and f"{name}_present" in fields:
            raise ConfigError(
                f"default adds a field named {name + '_present'!r}, so yours needs another name."
            )


def checked_label(label: Any) -> Any:
    """Return None, a `Field`, a function or an array."""
    if isinstance(label, str | bytes):
        return Field(os.fsdecode(label))
    if label is None or isinstance(label, Field) or callable(label):
        return label
    try:
        array = label_array(label)
    except ValueError as error:
        raise ConfigError(f"label makes no array: {error}.") from None
    if not array.ndim:
        raise ConfigError(
            f"label must be a dataset name, a Field, an array or a function, not {shown(label)}."
        )
    return array


def checked_stride(stride: Any) -> int | tuple[int, ...]:
    """Return one number for all sample axes, or one for each."""
    if isinstance(stride, int | np.integer | list | tuple | np.ndarray):
        numbers = np.asarray(stride)
        if numbers.dtype.kind in "iu" and numbers.ndim <= 1 and numbers.size and numbers.min() >= 1:
            return tuple(numbers.tolist()) if numbers.ndim else int(numbers)
    raise ConfigError(
        f"stride must be 1 or more, or one such number for each sample axis, not {shown(stride)}."
    )


def check_segments(segments: Any, fields: Sequence[Field], concatenate: bool) -> None:
    if segments is None:
        return
    if not (isinstance(segments, str) or callable(segments)):
        raise ConfigError(
            f"segments must be a dataset's name or a function, not {shown(segments)}. For ends "
            "that you have at hand, write segments=lambda file: ends."
        )
    if concatenate:
        raise ConfigError("segments keeps episodes apart, and concatenate joins them. Give one.")
    if any(field.on_grid for field in fields):
        raise ConfigError("segments cuts along one sample axis, and some field has several.")
