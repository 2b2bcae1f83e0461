"""What a built-in sampler needs of each row: its weight, its group or its length."""

import copy
from collections.abc import Sequence

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, nearest
from dataprovider.plan.ranges import Runs
from dataprovider.samplers import BuiltInSampler, GroupSampler, LengthSampler, WeightedSampler
from dataprovider.samples.field import Field
from dataprovider.samples.part import Part
from dataprovider.samples.split_keys import NumberField
from dataprovider.sources import row_shapes
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.source import Source

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def field_of(sampler: object) -> Field | None:
    """Return the `Field` that a sampler goes by, if it has one."""
    if isinstance(sampler, WeightedSampler):
        return NumberField.of(sampler.weights)
    if isinstance(sampler, GroupSampler) and isinstance(sampler.by, Field):
        return sampler.by
    return None


def split_by_field(source: Source, field: Field) -> Source:
    """Return a copy of a source whose split keys are a sampler's field.

    So that field is read as `split_by` is, with all that a `Field` can do.
    """
    twin = copy.copy(source)
    twin.use(source._resources)
    if isinstance(source, FormatSource) and field.values is None:
        # The name of a field in the batch will do as well as that of its dataset.
        named = source.fields.get(field.dataset) if isinstance(field.dataset, str) else None
        is_only_a_name = field == type(field)(field.dataset)
        if named and is_only_a_name and not (named.moves or named.is_flat or named.ragged):
            field = NumberField.of(named) if isinstance(field, NumberField) else named
    vars(twin).update(split_by=field, split=(0.0, 1.0), _split_by_was_given=True, stratify=False)
    return twin


def keys_from_twin(part: Part, twin: Part, field: Field) -> Array:
    """Return a key for each row of a part, or one for all, from the same part of such a copy."""
    keys = twin.split_keys
    if keys is None or twin.n_rows != part.n_rows:
        raise ConfigError(
            f"{part.name}: the sampler's {field.dataset!r} has {twin.n_rows:,} values, and needs "
            f"one for each row, of which there are {part.n_rows:,}."
        )
    values = keys.hashes
    if isinstance(field, NumberField):
        values = values.view(np.float64)
    if keys.codes is None:
        return values[:1]
    codes = keys.codes
    if part.grid:
        codes = part.grid.for_samples(part.grid.as_positions(codes), by_start=False)
    of_rows: Array = values[codes]
    return of_rows


def needs_shapes(sampler: object) -> bool:
    is_by_shape = isinstance(sampler, GroupSampler) and sampler.by == "shape"
    return is_by_shape or isinstance(sampler, LengthSampler)


def keys_from_shapes(sampler: BuiltInSampler, source: Source, part: Part) -> Array:
    """Return each row's shape as (rows, axes), or a hash of all its shapes as (rows,).

    There may be one entry for all rows.
    """
    if isinstance(sampler, LengthSampler):
        _check_has_lengths(sampler.field, part)
        if sampler.budget:
            _refuse_random_shapes(source, part, sampler.field, "A batch would exceed the budget")
        shapes = row_shapes.of_field(source, part, sampler.field)
        return shapes.astype(np.min_scalar_type(shapes.max()))

    mixed = np.zeros(1, np.uint64)
    for name, info in sorted(part.fields.items()):
        if info.shape:
            _refuse_random_shapes(source, part, name, "A batch would have several shapes")
            for axis_lengths in row_shapes.of_field(source, part, name).T:
                mixed = (mixed ^ (mixed >> np.uint64(29))) * _MIXER + axis_lengths.astype(np.uint64)
    return mixed


def lengths_in(shapes: Array) -> Array:
    """Return the lengths along the first axis on which (rows, axes) differ, or else the first."""
    for lengths in shapes.T:
        if (lengths != lengths[0]).any():
            return np.ascontiguousarray(lengths)
    return np.ascontiguousarray(shapes[:, 0])


def _refuse_random_shapes(source: Source, part: Part, name: str, consequence: str) -> None:
    if row_shapes.are_random(source, part, name):
        raise ConfigError(
            f"The rows of {name!r} in {part.name} have another shape each time that they are read, "
            f"and the sampler measures them once. {consequence}. Move the step that changes the "
            "shape, such as a random crop, into process_function."
        )


def _check_has_lengths(name: str, part: Part) -> None:
    ragged = [
        other for other, info in part.fields.items() if info.shape and (info.ragged or info.varies)
    ]
    if name not in ragged:
        raise ConfigError(
            f"LengthSampler needs a field whose rows differ in length, and {part.name} has no such "
            f"field {name!r}. {nearest(name, ragged)}"
        )


def of_samples(parts: Sequence[Part], first_rows: Array, samples: Runs | Array) -> Array | None:
    """Return the key of each of some ascending samples, if the parts have keys."""
    pieces = []
    places = samples.searchsorted(first_rows)
    for number, part in enumerate(parts):
        keys = part.sampler_keys
        start, stop = places[number : number + 2].tolist()
        if keys is None or start == stop:
            continue
        if len(keys) == 1:
            pieces.append(keys.repeat(stop - start, axis=0))
        elif stop - start == len(keys):
            pieces.append(keys)
        else:
            pieces.append(keys[samples.take(np.arange(start, stop)) - first_rows[number]])
    return np.concatenate(pieces) if pieces else None
