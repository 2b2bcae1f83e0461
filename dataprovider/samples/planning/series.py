"""`concatenate=True`: files or groups as one part, whose stored arrays run on from each to the
next.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.errors import DataError, combined
from dataprovider.memory import records
from dataprovider.samples import disagreement, rounding, times
from dataprovider.samples.field import Field
from dataprovider.samples.labels import join_labels
from dataprovider.samples.origins.origin import Derived, Member, Origin, decode_origins
from dataprovider.samples.part import FieldInfo, Join, Part, sparse_difference
from dataprovider.samples.planning import sampling, tiles
from dataprovider.samples.planning.parts import Wanted
from dataprovider.samples.planning.stored_arrays import add_presence, derived_array
from dataprovider.samples.regions import Region
from dataprovider.samples.split_keys import join_keys
from dataprovider.samples.stored import (
    Access,
    Storage,
    StoredArray,
    StoredLayout,
    Term,
    decode_layout,
)

_TINY_CONSTANT = 64  # bytes; a file's constant of this size is cached for each of its rows


class _File(NamedTuple):
    """One file or group of a series that has rows."""

    part: Part
    start: int  # its first row in the series
    layout: StoredLayout
    origins: dict[str, Origin]


def concatenated(parts: Sequence[Part], wanted: Wanted) -> Part:
    """Return one part that has the stored rows of all `parts`, of which some may be empty."""
    edges = list(itertools.accumulate((part.n_rows for part in parts), initial=0))
    files = _files_with_rows(parts, edges)
    filled = [file.part for file in files]
    first = filled[0]
    problems = [
        DataError(problem) for file in files for problem in _misfits(file.part, file.layout, first)
    ]
    problems += times.conflicts((part.name, part.time_units) for part in filled)
    if errors := [*problems, *disagreement.conflicts(filled)]:
        raise combined(errors)

    labels = [(part.labels, _n_entries(part, wanted.label)) for part in filled if part.labels]
    keys = [
        (part.split_keys, _n_entries(part, wanted.split_by)) for part in filled if part.split_keys
    ]
    unwritten = []
    for file in files:
        unwritten += [
            replace(rows, first_row=file.start, n_rows=file.part.n_rows)
            for rows in file.part.unwritten
        ]
    series = Part(
        f"{first.name} and the {len(parts) - 1:,} after it",
        edges[-1],
        {name: _widest([part.fields[name] for part in filled]) for name in first.fields},
        chunk_rows=first.chunk_rows,
        row_bytes=max(part.row_bytes or 0 for part in filled),
        checksum=zlib.crc32(repr([(part.n_rows, part.checksum) for part in parts]).encode()),
        stamps=tuple(dict.fromkeys(stamp for part in parts for stamp in part.stamps)),
        labels=join_labels(labels),
        split_keys=join_keys(keys),
        meanings={
            subject: meaning
            for part in reversed(filled)
            for subject, meaning in part.meanings.items()
        },
        time_units=tuple(dict.fromkeys(units for part in filled for units in part.time_units)),
        gaps=_gaps_in_time(files),
        unwritten=tuple(unwritten),
        reach=first.reach,
        stride=first.stride,
        joins={
            name: _joined_in_turn([part.joins[name] for part in filled]) for name in first.joins
        },
        members=tuple((part.name, start) for part, start in zip(parts, edges, strict=False)),
    )
    layout, origins = _add_storage(series, files, wanted)
    starts = _starts(wanted, series.n_rows)
    series.samples = (starts.start, starts.stop)
    if grid := first.grid:
        shape = (series.n_rows, *grid.shape[1:])
        other_starts = grid.without_stride.starts_within(0, 0)[1:]
        series.grid, series.row_bytes = tiles.grid_of(
            layout, origins, shape, [starts, *other_starts], grid.strides
        )
    return series


def _files_with_rows(parts: Sequence[Part], edges: list[int]) -> list[_File]:
    decode_once = cache(decode_layout)  # Most files have the same layout.
    files = []
    for part, start in zip(parts, edges, strict=False):
        if part.n_rows:
            assert part.storage
            files.append(
                _File(part, start, decode_once(part.storage.layout), decode_origins(part.key))
            )
    return files


def _starts(wanted: Wanted, n_rows: int) -> range:
    """Return the rows of the series at which samples can start."""
    with_rows = [(field, n_rows) for field in wanted.own_fields if field.has_rows]
    if not with_rows:
        return range(n_rows)
    return sampling.starts_along(0, with_rows)


def _n_entries(part: Part, field: Field | None) -> int:
    """Return how many labels or split keys a field gives a part."""
    if not part.grid:
        return part.n_rows
    n_axes = len(field.with_indices[-1].reaches) if field else 1
    return math.prod(part.grid.shape[:n_axes])


def _misfits(part: Part, layout: StoredLayout, first: Part) -> Iterator[str]:
    """Yield each reason why a part cannot follow the first in a series."""
    start = f"{part.name} cannot be one series with {first.name}:"
    if part.grid and first.grid and part.grid.shape[1:] != first.grid.shape[1:]:
        yield f"{start} its grid's shape is {part.grid.shape}, and the other's {first.grid.shape}."
    if any(array.short[0] for array in layout.arrays.values()):
        yield f"{start} its datasets differ in length, so their rows would drift apart."
    for name in part.fields:
        here = part.fields[name]
        there = first.fields[name]
        is_like_type = here.dtype == there.dtype or here.dtype.kind + there.dtype.kind in (
            "UU",
            "SS",
        )
        if difference := sparse_difference(here, there, first.name):
            yield f"{start} {name!r} {difference}"
        elif here.shape != there.shape or not is_like_type or here.varies != there.varies:
            cure = (
                "Choose one type with Field(dtype=...)."
                if here.shape == there.shape
                else "Leave concatenate out."
            )
            yield (
                f"{start} {name!r} has rows of {here.dtype} {here.shape}, "
                f"and there of {there.dtype} {there.shape}. "
                f"{cure}"
            )


def _joined_in_turn(joins: Sequence[Join]) -> Join:
    """Each file's index goes on leading to that file's table."""
    first_rows: dict[int, int] = {}  # by the `id` of each table, since files may share one
    tables = []
    n_rows = 0
    pieces = []
    for join in joins:
        rows = join.rows.astype(np.int64)
        for table in join.tables:
            if id(table) not in first_rows:
                first_rows[id(table)] = n_rows
                tables.append(table)
                n_rows += table.n_rows
            rows[rows >= 0] += first_rows[id(table)]
        pieces.append(rows)
    return Join(np.concatenate(pieces), tuple(tables), joins[0].default)


def _widest(infos: Sequence[FieldInfo]) -> FieldInfo:
    return max(infos, key=lambda info: info.dtype.itemsize)


def _gaps_in_time(files: list[_File]) -> tuple[int, ...]:
    """Return the rows of the series that come right after a gap, within a file or between two."""
    gaps = [file.start + row for file in files for row in file.part.gaps]
    gaps += times.gaps_of_series([(file.part.name, file.start, file.part.times) for file in files])
    return tuple(sorted(set(gaps)))


def _add_storage(
    series: Part, files: list[_File], wanted: Wanted
) -> tuple[StoredLayout, dict[str, Origin]]:
    with_default = {
        name: field
        for name, field in wanted.without_joins().fields.items()
        if field.default is not None
    }
    presences = {f"{name}_present" for name in with_default}
    joiner = _Joiner(series, files)
    for name in files[0].layout.views:
        if name not in presences:
            joiner.add_field(name)
    for name, field in with_default.items():
        of_files = [file.origins[f"{name}_present"].presence for file in files]
        regions = [presence.stored_rows for presence in of_files if presence]
        stored_rows = Region.end_to_end(regions, [file.start for file in files])
        add_presence(joiner.layout, joiner.origins, name, field, stored_rows, joiner.on_grid)
    series.key = records.encode(joiner.origins)
    series.storage = Storage(
        records.encode(joiner.layout), joiner.extents, joiner.sizes, joiner.cuts
    )
    return joiner.layout, joiner.origins


class _Joiner:
    """Builds the stored arrays and the views of a series, field by field.

    Where all files store a field alike, each of its stored arrays runs on from file to file.
    Otherwise each file makes the field's rows in its own way, and those are what runs on.
    """

    def __init__(self, series: Part, files: list[_File]) -> None:
        self._series = series
        self._files = files
        self._joined_names: dict[tuple[str, ...], str] = {}  # by the array's name in each file
        self.on_grid = files[0].part.grid is not None
        self.layout = StoredLayout({}, {})
        self.origins: dict[str, Origin] = {}
        self.extents: dict[str, bytes] = {}
        self.sizes: dict[str, bytes] = {}
        self.cuts: dict[str, bytes] = {}

    def add_field(self, name: str) -> None:
        info = self._series.fields[name]
        view = replace(self._files[0].layout.views[name], dtype=info.element)
        if _is_stored_alike(name, [file.layout for file in self._files]):
            terms = []
            for slot, term in enumerate(view.terms):
                names = tuple(file.layout.views[name].terms[slot].array for file in self._files)
                terms.append(Term(self._join_arrays(names), term.columns))
            self.layout.views[name] = replace(view, terms=tuple(terms))
            return
        row = view.shape if info.varies or -1 not in view.shape else info.shape
        term = Term(self._join_fields(name, info, row))
        self.layout.views[name] = replace(
            view, terms=(term,), shape=row, stacked=False, dense=False
        )

    def _join_arrays(self, names: tuple[str, ...]) -> str:
        if names not in self._joined_names:
            arrays = [
                file.layout.arrays[name] for file, name in zip(self._files, names, strict=True)
            ]
            origins = [file.origins[name] for file, name in zip(self._files, names, strict=True)]
            joined = self._joined_names[names] = self._add_array(arrays, origins)
            array = self.layout.arrays[joined]
            if array.access == "in place":
                self.extents[joined] = _joined_extents(self._series, self._files, names)
            elif array.access == "by block" and array.rows == "varying":
                self.sizes[joined] = _joined_sizes(self._files, names)
                flat_names = [array.cut_from for array in arrays if array.cut_from]
                if len(flat_names) == len(arrays):
                    self.layout.arrays[joined] = replace(
                        array, cut_from=self._join_flat_arrays(flat_names)
                    )
        return self._joined_names[names]

    def _join_flat_arrays(self, names: list[str]) -> str:
        """Lay the files' flat arrays end to end, as far as rows are cut from them."""
        members = []
        joined_cuts = []
        start = 0
        for file, name in zip(self._files, names, strict=True):
            assert file.part.storage
            cuts = np.frombuffer(file.part.storage.cuts[name], np.int64)
            stop = start + int(cuts.max())
            dtype = file.layout.arrays[name].dtype
            members.append(Member(start, stop, file.origins[name], dtype, file.part.stamps))
            joined_cuts.append(start + cuts)
            start = stop
        joined = str(len(self.origins))
        self.layout.arrays[joined] = self._files[0].layout.arrays[names[0]]
        self.origins[joined] = Origin(series=tuple(members))
        self.cuts[joined] = np.concatenate(joined_cuts).tobytes()
        return joined

    def _join_fields(self, name: str, info: FieldInfo, row: tuple[int, ...]) -> str:
        arrays = []
        origins = []
        for file in self._files:
            view = file.layout.views[name]
            derived = Derived(
                f"{file.part.name}: {name!r}",
                view,
                {term.array: file.layout.arrays[term.array] for term in view.terms},
                {term.array: file.origins[term.array] for term in view.terms},
            )
            arrays.append(
                derived_array(info, row, derived.arrays[view.terms[0].array], on_grid=self.on_grid)
            )
            origins.append(Origin(axes=arrays[-1].axes, derived=derived))
        return self._add_array(arrays, origins)

    def _add_array(self, arrays: list[StoredArray], origins: list[Origin]) -> str:
        members = tuple(
            Member(
                file.start,
                file.start + file.part.n_rows,
                origin,
                array.kept_row[0],
                file.part.stamps,
            )
            for file, origin, array in zip(self._files, origins, arrays, strict=True)
        )
        dtypes = {array.dtype for array in arrays}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)
        name = str(len(self.origins))
        access = _access(arrays, self.on_grid)
        self.layout.arrays[name] = replace(
            arrays[0], dtype=dtype, access=access, constant=False, cut_from=None, can_locate=False
        )
        self.origins[name] = Origin(series=members)
        return name


def _is_stored_alike(name: str, layouts: list[StoredLayout]) -> bool:
    """Whether one view makes a field of every file's stored arrays, once those have their common
    type.
    """
    distinct = list({id(layout): layout for layout in layouts}.values())
    views = [layout.views[name] for layout in distinct]
    if (
        len({(view.stacked, view.dense, *(term.columns for term in view.terms)) for view in views})
        > 1
    ):
        return False
    for slot in range(len(views[0].terms)):
        arrays = [
            layout.arrays[view.terms[slot].array]
            for layout, view in zip(distinct, views, strict=True)
        ]
        if len({(array.kept, array.shape, array.rows, array.axes) for array in arrays}) > 1:
            return False
        dtypes = {array.dtype for array in arrays}
        if len(dtypes) > 1 and (arrays[0].rows == "varying" or not _have_exact_common_type(dtypes)):
            return False
    return True


def _have_exact_common_type(dtypes: set[np.dtype[Any]]) -> bool:
    kinds = {dtype.kind for dtype in dtypes}
    if kinds <= set("biufc"):
        common = np.result_type(*dtypes)
        return not any(rounding.may_round(dtype, common) for dtype in dtypes)
    return len(kinds) == 1 and kinds != {"V"}


def _access(arrays: Sequence[StoredArray], on_grid: bool) -> Access:
    """Return what it takes to get the rows of an array that runs on through several files."""
    accesses = {array.access for array in arrays}
    first = arrays[0]
    if any(array.constant for array in arrays):
        tiny = first.rows == "fixed" and first.nbytes <= _TINY_CONSTANT
        # on a grid, a sample's number is no stored row
        return "by block" if tiny and not on_grid else "direct"
    if "direct" in accesses and first.rows == "varying":
        return "direct"
    lie_alike = first.rows != "grid" and all(array.dtype == first.dtype for array in arrays)
    if accesses == {"in place"}:
        return "in place" if lie_alike else "by block"
    return accesses.pop() if len(accesses) == 1 else "by block"


def _joined_extents(series: Part, files: list[_File], names: tuple[str, ...]) -> bytes:
    numbers = {stamp: number for number, stamp in enumerate(series.stamps)}
    pieces = []
    for (part, start, _, _), name in zip(files, names, strict=True):
        assert part.storage
        first_rows, places, offsets = (
            np.frombuffer(part.storage.extents[name], np.int64).reshape(-1, 3).T
        )
        file_numbers = np.take([numbers[stamp] for stamp in part.stamps], places)
        pieces.append(np.stack([first_rows + start, file_numbers, offsets], axis=1))
    return np.concatenate(pieces).tobytes()


def _joined_sizes(files: list[_File], names: tuple[str, ...]) -> bytes:
    pieces = [np.zeros((1, 2), np.int64)]
    for file, name in zip(files, names, strict=True):
        assert file.part.storage
        pieces.append(
            np.frombuffer(file.part.storage.sizes[name], np.int64).reshape(-1, 2)[1:]
            + pieces[-1][-1]
        )
    return np.concatenate(pieces).tobytes()
