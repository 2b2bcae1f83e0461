"""Settle the types that a part cannot tell by itself, once all are scanned. See `OpenType`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.errors import ConfigError, DataProviderError, combined
from dataprovider.memory import records
from dataprovider.samples.part import TEXT, FieldInfo, Part
from dataprovider.samples.stand_ins import OpenType
from dataprovider.samples.stored import StoredLayout, decode_layout, mask_of


class _Model(NamedTuple):
    """What a field is like in the parts that have it."""

    info: FieldInfo
    window_axes: tuple[int, ...] | None  # as in `View`


def with_types_settled(by_source: dict[int, list[Part]]) -> dict[int, list[Part]]:
    """Return each source's parts. Those that change are copies, since the scan cache has them."""
    parts = []
    for of_source in by_source.values():
        parts += [part for part in of_source if part.n_rows]
    if not any(part.open_types or part.lacks for part in parts):
        return by_source

    models = {}
    for name in {name for part in parts for name in part.open_types}:
        model = _model_for(name, parts)
        if model:
            models[name] = model
    errors = []
    for of_source in by_source.values():
        errors += _never_found(of_source, models)
    if errors:
        raise combined(errors)
    return {number: _settled(of_source, models) for number, of_source in by_source.items()}


def _model_for(name: str, parts: Sequence[Part]) -> _Model | None:
    having = [part for part in parts if name in part.fields and not _is_absent(name, part)]
    if not having:
        return None
    info = having[0].fields[name]
    types = {part.fields[name].dtype for part in having}
    if all(dtype.kind in "biufc" for dtype in types):
        info = replace(info, dtype=np.result_type(*types))
    storage = having[0].storage
    if not storage or name in having[0].joins:
        return _Model(info, None)
    return _Model(info, decode_layout(storage.layout).views[name].window_axes)


def _is_absent(name: str, part: Part) -> bool:
    return name in part.open_types and part.open_types[name].cause == "absent"


def _never_found(parts: Sequence[Part], models: Mapping[str, _Model]) -> list[DataProviderError]:
    """Return an error for each name that no file has, since it is most likely misspelt."""
    with_rows = [part for part in parts if part.n_rows]
    if not with_rows:
        return []
    errors: list[DataProviderError] = []
    for name, lack in with_rows[0].lacks.items():
        if name not in models and all(name in part.lacks for part in with_rows):
            errors.append(
                ConfigError(
                    f"{lack} No other file or group has it either. If its default is meant to "
                    "stand in everywhere, give the Field a dtype too, and a default with the "
                    "shape of a row."
                )
            )
    return errors


def _settled(parts: list[Part], models: Mapping[str, _Model]) -> list[Part]:
    # The changes are worked out once for like parts.
    changes: dict[tuple[Any, ...], tuple[dict[str, FieldInfo], bytes]] = {}
    settled_parts = []
    for part in parts:
        if part.open_types and part.storage:
            kind = (part.storage.layout, *part.fields.items(), *part.open_types.items())
            if kind not in changes:
                changes[kind] = _settled_fields(part, decode_layout(part.storage.layout), models)
            fields, layout = changes[kind]
            part = replace(part, fields=fields, storage=replace(part.storage, layout=layout))
        settled_parts.append(part)
    return settled_parts


def _settled_fields(
    part: Part, layout: StoredLayout, models: Mapping[str, _Model]
) -> tuple[dict[str, FieldInfo], bytes]:
    """Return the part's new fields, and its new layout in encoded form."""
    fields = dict(part.fields)
    for name, open_type in part.open_types.items():
        if name not in models:
            continue
        where = f"{part.name}: {name!r}"
        if name in part.joins:
            fields[name] = _of_joined(where, open_type, fields[name], models[name].info)
        elif open_type.cause == "absent":
            _copy_model(where, open_type, name, models[name], fields, layout)
        elif models[name].info.dtype.kind in "biufc" and fields[name].dtype.kind in "biufc":
            _widen(name, models[name].info.dtype, fields, layout)
            if open_type.default is not None:
                open_type.default.check(where, fields[name].dtype, layout.views[name].shape)
    return fields, records.encode(layout)


def _of_joined(where: str, open_type: OpenType, info: FieldInfo, model: FieldInfo) -> FieldInfo:
    """Only the type in the batch changes. The table's rows are converted as they are gathered."""
    if open_type.cause != "absent":
        is_numeric = model.dtype.kind in "biufc" and info.dtype.kind in "biufc"
        return replace(info, dtype=model.dtype) if is_numeric else info
    assert open_type.default is not None
    open_type.default.check(where, model.dtype, model.shape)
    return replace(model, dtype=open_type.default.widened(model.dtype))


def _widen(
    name: str, dtype: np.dtype[Any], fields: dict[str, FieldInfo], layout: StoredLayout
) -> None:
    fields[name] = replace(fields[name], dtype=dtype)
    view = replace(layout.views[name], dtype=fields[name].element)
    layout.views[name] = view
    for term in view.terms:
        array = layout.arrays[term.array]
        if array.computed and np.can_cast(array.dtype, dtype):
            layout.arrays[term.array] = replace(array, dtype=dtype)


def _copy_model(
    where: str,
    open_type: OpenType,
    name: str,
    model: _Model,
    fields: dict[str, FieldInfo],
    layout: StoredLayout,
) -> None:
    """Give a field that is all stand-in the type and the shape that it has elsewhere."""
    default = open_type.default
    assert default is not None
    view = layout.views[name]
    array = layout.arrays[view.terms[0].array]
    n_windows = sum(reach.window is not None for reach in view.reaches)
    window_axes = view.window_axes
    if window_axes and len(model.window_axes or ()) == n_windows:
        window_axes = model.window_axes
    not_of_the_row = window_axes or range(n_windows)
    row = tuple(
        length for axis, length in enumerate(model.info.shape) if axis not in not_of_the_row
    )
    if fields[name].ragged and row and not n_windows and not model.info.varies:
        # The rows differ in size from file to file, so the model's size says nothing.
        row = default.shape if len(default.shape) == len(row) else (0, *row[1:])
    dtype = model.info.dtype
    if open_type.dtype is not None and open_type.dtype.itemsize:
        dtype = open_type.dtype
    default.check(where, dtype, row)
    dtype = default.widened(dtype)

    info = replace(fields[name], dtype=dtype, n_columns=model.info.n_columns)
    view = replace(view, dtype=info.element, shape=row, window_axes=window_axes)
    array = replace(array, dtype=dtype, shape=row)
    if model.info.varies:
        view = replace(view, window_axes=None)
        stored_type = TEXT if dtype.kind in "US" else info.element
        array = replace(array, dtype=stored_type, rows="varying", access="direct", axes=())
    layout.views[name] = view
    layout.arrays[view.terms[0].array] = array
    fields[name] = replace(info, shape=view.sample_shape)
    if view.pad:
        mask = mask_of(view)
        layout.views[f"{name}_mask"] = mask
        fields[f"{name}_mask"] = FieldInfo(mask.dtype, mask.sample_shape)
