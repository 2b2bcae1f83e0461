"""Sort the provider's parts into sets of like parts."""

from collections.abc import Sequence

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.part_table import PartTable
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.like_parts import LikeParts
from dataprovider.samples.part import TEXT, Part
from dataprovider.samples.stored import (
    Access,
    StoredArray,
    StoredLayout,
    Term,
    View,
    decode_layout,
)
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.source import Source


def offers_arrays(source: Source) -> bool:
    """Return whether a source's stored arrays may be read. Otherwise only its fields may."""
    return isinstance(source, FormatSource) and source.reads_as_stored


def group_parts(sources: Sequence[Source], table: PartTable) -> list[LikeParts]:
    """Return the sets of like parts. A part without rows is in none."""
    has_arrays = [offers_arrays(source) for source in sources]
    numbers_by_kind: dict[object, list[int]] = {}
    for number, (part, source_number) in enumerate(zip(table.parts, table.source_of, strict=True)):
        if not part.n_rows:
            continue
        source = sources[source_number]
        kind: object
        if has_arrays[source_number]:
            assert part.storage
            joins = [(name, part.fields[name], join.default) for name, join in part.joins.items()]
            kind = (part.storage.layout, part.grid and len(part.grid.shape), *joins)
        else:
            measured = tuple(part.field_sizes)
            kind = (id(part.fields), source.seeded, source.cacheable, bool(part.grid), measured)
        numbers_by_kind.setdefault(kind, []).append(number)

    part_edges = edges_of(table.sizes)
    groups = []
    for numbers in numbers_by_kind.values():
        first = table.parts[numbers[0]]
        source_number = table.source_of[numbers[0]]
        on_grid = False
        if first.storage and has_arrays[source_number]:
            layout = decode_layout(first.storage.layout)
            on_grid = first.grid is not None
        else:
            layout = _layout_of_fields(sources[source_number], first)
        groups.append(
            LikeParts(layout, table.parts, np.array(numbers), part_edges, on_grid=on_grid)
        )
    return groups


def group_tables(tables: dict[int, Part], part_edges: Rows) -> list[LikeParts]:
    """Return the sets of like tables. Their `part_edges` follow those of the fixed parts."""
    numbers_by_layout: dict[bytes, list[int]] = {}
    for number, table in tables.items():
        assert table.storage
        numbers_by_layout.setdefault(table.storage.layout, []).append(number)
    return [
        LikeParts(decode_layout(layout), tables, np.array(numbers), part_edges, on_grid=False)
        for layout, numbers in numbers_by_layout.items()
    ]


def _layout_of_fields(source: Source, part: Part) -> StoredLayout:
    """For a source that only offers its fields. Each is then a stored array of its own."""
    layout = StoredLayout({}, {})
    for name, info in part.fields.items():
        access: Access
        if source.seeded or part.grid or (info.varies and name not in part.field_sizes):
            access = "direct"
        elif info.blockwise:
            access = "by block"
        elif source.cacheable:
            access = "by part"
        else:
            access = "direct"
        if not info.varies:
            layout.arrays[name] = StoredArray(info.dtype, info.shape, "fixed", access)
        elif info.dtype.kind in "US":
            layout.arrays[name] = StoredArray(TEXT, info.shape, "varying", access)
        else:
            layout.arrays[name] = StoredArray(info.dtype, info.shape, "varying", access)
        layout.views[name] = View((Term(name),), info.dtype, info.shape)
    return layout
