"""Settle the types that a part cannot tell by itself, once all parts have been scanned. See `Openness`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.sources import records
from dataprovider.sources.source import FieldInfo, Part
from dataprovider.sources.stored import decode_layout


class _Model(NamedTuple):
    """What the parts with an open type are to be like."""

    info: FieldInfo
    part: Part


def with_types_settled(scanned: list[list[Part]]) -> list[list[Part]]:
    """Return the parts of each scanned item. Those that must change are copies, since the scan cache keeps them."""
    parts = [part for parts_of_item in scanned for part in parts_of_item if part.n_rows]
    open_names = {name for part in parts for name in part.open_types}
    if not open_names:
        return scanned
    models = {name: _model_for(name, parts) for name in sorted(open_names)}
    layouts: dict[object, bytes] = {}  # like parts get the same new layout, which is worked out once
    return [[_settled(part, models, layouts) for part in parts_of_item] for parts_of_item in scanned]


def _model_for(name: str, parts: Sequence[Part]) -> _Model:
    with_field = [part for part in parts if name in part.fields]
    model = with_field[0]
    types = {part.fields[name].dtype for part in with_field}
    info = model.fields[name]
    if all(dtype.kind == "f" for dtype in types):
        info = replace(info, dtype=np.result_type(*types))
    return _Model(info, model)


def _settled(part: Part, models: Mapping[str, _Model], layouts: dict[object, bytes]) -> Part:
    changes = {}
    for name in part.open_types:
        info = part.fields[name]
        if info.dtype != models[name].info.dtype and np.can_cast(info.dtype, models[name].info.dtype):
            changes[name] = replace(info, dtype=models[name].info.dtype)
    if not changes:
        return part
    assert part.storage
    key = (part.storage.layout, *changes.items())
    if key not in layouts:
        layouts[key] = _changed_layout(part.storage.layout, changes)
    return replace(part, fields=part.fields | changes, storage=replace(part.storage, layout=layouts[key]))


def _changed_layout(encoded: bytes, changes: Mapping[str, FieldInfo]) -> bytes:
    layout = decode_layout(encoded)
    for name, info in changes.items():
        view = layout.views[name]
        layout.views[name] = replace(view, dtype=info.dtype)
        for term in view.terms:
            if layout.arrays[term.array].computed:
                layout.arrays[term.array] = replace(layout.arrays[term.array], dtype=info.dtype)
    return records.encode(layout)
