"""`concatenate=True`: files or groups as one part, whose stored arrays run on from each to the next."""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from dataprovider.errors import DataError, combined
from dataprovider.sources import disagreement, records, times
from dataprovider.sources.hdf5.scanning import sampling, tiles
from dataprovider.sources.hdf5.scanning.parts import Wanted
from dataprovider.sources.hdf5.stored import Member, Origin, decode_origins
from dataprovider.sources.labels import join_labels
from dataprovider.sources.source import FieldInfo, Part
from dataprovider.sources.stored import Access, Storage, StoredArray, StoredLayout, decode_layout

_TINY_CONSTANT = 64  # bytes; a file's constant of this size is cached for each of its rows


def concatenated(parts: Sequence[Part], wanted: Wanted) -> Part:
    edges = list(itertools.accumulate((part.n_rows for part in parts), initial=0))
    filled = [(part, start) for part, start in zip(parts, edges, strict=False) if part.n_rows]
    first, own = filled[0][0], [part for part, _ in filled]
    decoded = {layout: decode_layout(layout) for layout in {part.storage.layout for part in own if part.storage}}
    layouts = [decoded[part.storage.layout] for part in own if part.storage]
    problems = [
        DataError(problem) for pair in zip(own, layouts, strict=True) for problem in _misfits(*pair, first, layouts[0])
    ]
    problems += times.conflicts((part.name, part.time_units) for part in own)
    if errors := [*problems, *disagreement.conflicts(own)]:
        raise combined(errors)

    series = Part(
        f"{first.name} and the {len(parts) - 1:,} after it",
        edges[-1],
        {name: _widest([part.fields[name] for part in own]) for name in first.fields},
        chunk_rows=first.chunk_rows,
        row_bytes=max(part.row_bytes or 0 for part in own),
        checksum=zlib.crc32(repr([(part.n_rows, part.checksum) for part in parts]).encode()),
        stamps=tuple({stamp: None for part in parts for stamp in part.stamps}),
        labels=join_labels([(part.labels, _n_entries(part, wanted.label)) for part in own if part.labels]),
        split_keys=join_labels(
            [(keys, _n_entries(part, wanted.split_by)) for part in own if (keys := part.split_keys)]
        ),
        meanings=first.meanings,
        time_units=tuple({units: None for part in own for units in part.time_units}),
        gaps=_gaps_in_time(filled),
        reach=first.reach,
        stride=first.stride,
        members=tuple((part.name, start) for part, start in zip(parts, edges, strict=False)),
    )
    layout, origins = _add_storage(series, filled, layouts)
    with_rows = [field for field in wanted.every_field if field.sample_axis is not None and field.attribute is None]
    starts = (
        sampling.starts_along(0, [(field, series.n_rows) for field in with_rows]) if with_rows else range(series.n_rows)
    )
    series.samples = starts.start, starts.stop
    if grid := first.grid:
        others, shape = grid.without_stride.starts_within(0, 0), (series.n_rows, *grid.shape[1:])
        series.grid, series.row_bytes = tiles.grid_of(layout, origins, shape, [starts, *others[1:]], grid.strides)
    return series


def _n_entries(part: Part, field: object) -> int:
    """Of the labels that a field gives a part."""
    rank = len(getattr(field, "reaches", [None]))
    return math.prod(part.grid.shape[:rank]) if part.grid else part.n_rows


def _misfits(part: Part, layout: StoredLayout, first: Part, usual: StoredLayout) -> Iterator[str]:
    start = f"{part.name} cannot be one series with {first.name}:"
    if part.grid and first.grid and part.grid.shape[1:] != first.grid.shape[1:]:
        yield f"{start} its grid has the shape {part.grid.shape}, and the other's {first.grid.shape}."
    if any(array.short[0] for array in layout.arrays.values()):
        yield f"{start} its datasets differ in length, so their rows would drift apart."
    for name, view in layout.views.items():
        own, other = part.fields[name], first.fields[name]
        alike = own.dtype == other.dtype or own.dtype.kind + other.dtype.kind in ("UU", "SS")
        if own.shape != other.shape or not alike or own.varies != other.varies:
            cure = "Choose one type with Field(dtype=...)." if own.shape == other.shape else "Leave concatenate out."
            yield (
                f"{start} {name!r} has rows of {own.dtype} {own.shape}, and there of {other.dtype} {other.shape}. "
                f"{cure}"
            )
        elif view.terms != usual.views[name].terms or not all(
            _can_join(layout.arrays[term.array], usual.arrays[term.array]) for term in view.terms
        ):
            yield f"{start} the columns of {name!r} are stored in another order or type. Write the files alike."


def _can_join(one: StoredArray, other: StoredArray) -> bool:
    promotable = one.rows != "varying" and not one.dtype.names and not other.dtype.names
    return (one.kept, one.shape, one.rows) == (other.kept, other.shape, other.rows) and (
        promotable or one.dtype == other.dtype
    )


def _widest(infos: Sequence[FieldInfo]) -> FieldInfo:
    return max(infos, key=lambda info: info.dtype.itemsize)


def _gaps_in_time(filled: list[tuple[Part, int]]) -> tuple[int, ...]:
    """Return the rows of the series that come right after a gap, within a file or between two."""
    gaps = [start + row for part, start in filled for row in part.gaps]
    for place in times.gaps_between([(part.name, part.times) for part, _ in filled]):
        gaps.append(filled[place][1])
    return tuple(sorted(gaps))


def _add_storage(
    series: Part, filled: list[tuple[Part, int]], layouts: list[StoredLayout]
) -> tuple[StoredLayout, dict[str, Origin]]:
    views = {name: replace(view, dtype=series.fields[name].dtype) for name, view in layouts[0].views.items()}
    layout, origins = StoredLayout({}, views), {}
    storage, each_origins = Storage(b"", {}, {}), [decode_origins(part.key) for part, _ in filled]
    for name in layouts[0].arrays:
        arrays = [own.arrays[name] for own in layouts]
        members = tuple(
            Member(start, start + part.n_rows, own[name], array.kept_row[0], part.stamps)
            for (part, start), own, array in zip(filled, each_origins, arrays, strict=True)
        )
        dtypes = {array.dtype for array in arrays}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)
        access = _access(arrays, on_grid=filled[0][0].grid is not None)
        layout.arrays[name] = replace(arrays[0], dtype=dtype, access=access, constant=False)
        origins[name] = Origin(series=members)
        if access == "in place":
            storage.extents[name] = _joined_extents(series, filled, name)
        elif access == "by block" and arrays[0].rows == "varying":
            storage.sizes[name] = _joined_sizes(filled, name)
    storage.layout = records.encode(layout)
    series.key, series.storage = records.encode(origins), storage
    return layout, origins


def _access(arrays: Sequence[StoredArray], on_grid: bool) -> Access:
    accesses, first = {array.access for array in arrays}, arrays[0]
    if any(array.constant for array in arrays):
        tiny = first.rows == "fixed" and first.nbytes <= _TINY_CONSTANT
        return "by block" if tiny and not on_grid else "direct"  # on a grid, a sample's number is no stored row
    if "direct" in accesses and first.rows == "varying":
        return "direct"
    lie_alike = first.rows != "grid" and all(array.dtype == first.dtype for array in arrays)
    if accesses == {"in place"}:
        return "in place" if lie_alike else "by block"
    return accesses.pop() if len(accesses) == 1 else "by block"


def _joined_extents(series: Part, filled: list[tuple[Part, int]], name: str) -> bytes:
    numbers, pieces = {stamp: number for number, stamp in enumerate(series.stamps)}, []
    for part, start in filled:
        assert part.storage
        first_rows, files, offsets = np.frombuffer(part.storage.extents[name], np.int64).reshape(-1, 3).T
        pieces.append(
            np.stack([first_rows + start, np.take([numbers[each] for each in part.stamps], files), offsets], 1)
        )
    return np.concatenate(pieces).tobytes()


def _joined_sizes(filled: list[tuple[Part, int]], name: str) -> bytes:
    pieces = [np.zeros((1, 2), np.int64)]
    for part, _ in filled:
        assert part.storage
        pieces.append(np.frombuffer(part.storage.sizes[name], np.int64).reshape(-1, 2)[1:] + pieces[-1][-1])
    return np.concatenate(pieces).tobytes()
