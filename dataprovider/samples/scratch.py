"""Stored rows that are neither mapped nor cached, and are read when samples need them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError, DataProviderError, blame, of_rows, some
from dataprovider.files import stamps
from dataprovider.memory.copying import STAGE_BYTES, address_of, bounds_of, scatter
from dataprovider.plan.ranges import split_by
from dataprovider.samples import values
from dataprovider.samples.faults import is_fault_of_rows, is_raised_by_user
from dataprovider.samples.fetches import Fetch, FetchPlan
from dataprovider.samples.in_memory import RowsInMemory, Runs
from dataprovider.samples.like_parts import Samples
from dataprovider.samples.outputs import Outputs
from dataprovider.samples.part import BYTES, TEXT, Part
from dataprovider.samples.stand_ins import Default
from dataprovider.samples.stored import Box, FlatRows, View
from dataprovider.samples.varying import VaryingRows
from dataprovider.samples.windows import stored_rows_of


class ArrayReader(Protocol):
    """Reads the stored arrays of parts. `FormatSource` describes each method."""

    def read_stored(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None: ...

    def read_box(self, part: Part, box: Box, array: str, out: Array) -> None: ...

    def read_varying(self, part: Part, rows: Rows, array: str) -> list[Any]: ...

    def read_flat(self, part: Part, rows: Rows | range, array: str) -> FlatRows: ...


@contextmanager
def checked_read(part: Part, rows: Rows | range) -> Iterator[None]:
    """A changed file explains a failed read best, and spoils one that succeeded."""
    try:
        yield
    except Exception as error:
        stamps.check(part.stamps)
        if isinstance(error, DataError) and is_raised_by_user(error):
            of_rows(error)  # A source may raise this package's error for a bad row.
        if isinstance(error, DataProviderError):
            raise
        named = some(rows if isinstance(rows, range) else rows.tolist())
        raise of_rows(blame(f"Reading {part.name}, rows {named},", error)) from error
    if not part.members:  # A series checks those of its files that it reads.
        stamps.check(part.stamps)


def read_to_places(
    read: Callable[[Rows, Mapping[str, Array]], None],
    rows: Rows,
    out: Mapping[str, Array],
    places: Rows | None,
) -> None:
    """Have `read`, which fills whole arrays, put rows at some places of the arrays in `out`."""
    if places is None:
        read(rows, out)
        return
    step = max(1, STAGE_BYTES // max(1, sum(array[:1].nbytes for array in out.values())))
    for start in range(0, len(rows), step):
        some_rows = rows[start : start + step]
        if len(some_rows) == 1:
            place = int(places[start])
            read(some_rows, {name: array[place : place + 1] for name, array in out.items()})
            continue
        staged = {
            name: np.empty((len(some_rows), *array.shape[1:]), array.dtype)
            for name, array in out.items()
        }
        read(some_rows, staged)
        for name, array in staged.items():
            scatter(array, places[start : start + step], out[name])


class Scratch:
    """Reads what some samples need of a plan's arrays in scratch memory, for one read.

    Args:
        reader_of: Returns the source of a member.
    """

    def __init__(
        self, plan: FetchPlan, samples: Samples, reader_of: Callable[[int], ArrayReader]
    ) -> None:
        self._views = plan.views
        self._fetches = plan.from_scratch
        self._samples = samples
        self._reader_of = reader_of
        self._in_memory: dict[str, RowsInMemory] = {}
        self._buffers: list[Array] = []

    def read_past_memory(self, out: Outputs) -> set[Fetch]:
        """Carry out the fetches that gain nothing from a second copy, and return them."""
        uses = Counter(fetch.name for fetch in self._fetches)
        plain: list[Fetch] = []
        listed: list[Fetch] = []
        for fetch in self._fetches:
            array = out.arrays.get(fetch.targets[0].field)
            fits = fetch.is_plain and array is not None and array.dtype == fetch.dtype
            if fits and uses[fetch.name] == 1:
                plain.append(fetch)
            elif fetch.array.rows in ("varying", "by part"):
                listed.append(fetch)
        if not (plain or listed):
            return set()

        for member, samples in self._by_member():
            part = samples.like_parts.parts[member]
            reader = self._reader_of(member)
            rows = samples.starts[:, 0] - samples.like_parts.first_positions[member, 0]
            with checked_read(part, rows):
                if plain:
                    arrays = {fetch.name: out.arrays[fetch.targets[0].field] for fetch in plain}
                    read_to_places(partial(reader.read_stored, part), rows, arrays, samples.places)
                for fetch in listed:
                    self._read_listed(fetch, reader, part, rows, samples.places, out)
        return {*plain, *listed}

    def _by_member(self) -> Iterator[tuple[int, Samples]]:
        samples = self._samples
        by_member = split_by(samples.members, len(samples.like_parts))
        for member, chosen in by_member:
            yield member, samples.only(chosen) if len(by_member) > 1 else samples

    def _read_listed(
        self,
        fetch: Fetch,
        reader: ArrayReader,
        part: Part,
        rows: Rows,
        places: Rows | None,
        out: Outputs,
    ) -> None:
        """Read rows that differ in size."""
        for target in fetch.targets:
            view = self._views[target.field]
            if fetch.array.rows == "by part":
                shape = (len(rows), *part.fields[target.field].shape)
                stored = np.empty(shape, fetch.dtype)
                if stored.size:
                    reader.read_stored(part, rows, {fetch.name: stored})
                delivered = np.empty(shape, view.dtype)
                values.convert(stored, delivered)
                out.put(target.field, delivered, places)
            elif view.dense:
                records = reader.read_flat(part, rows, fetch.name)
                sparse = VaryingRows.end_to_end(fetch.array, records, view.dtype)
                if target.field in out.arrays:
                    sparse.densify_into(out.arrays[target.field], places)
                    continue
                delivered = np.empty((len(rows), *view.shape), view.dtype)
                sparse.densify_into(delivered, None)
                out.put(target.field, delivered, places)
            else:
                listed = reader.read_varying(part, rows, fetch.name)
                out.put(target.field, _as_delivered(view, listed), places)

    def rows(self, name: str) -> RowsInMemory:
        """Read each stored row that any fetch needs of an array, once, and say where they lie."""
        if name in self._in_memory:
            return self._in_memory[name]
        fetches = [fetch for fetch in self._fetches if fetch.name == name]
        array = fetches[0].array
        needed = [stored_rows_of(fetch, self._samples).ravel() for fetch in fetches]
        rows = np.unique(np.concatenate(needed))
        buffer = np.empty((len(rows), *array.shape), array.dtype)
        self._buffers.append(buffer)

        like_parts = self._samples.like_parts
        first_rows = like_parts.numbering(array).firsts[:, 0]
        members = first_rows.searchsorted(rows, "right") - 1
        for member, places in split_by(members, len(like_parts)):
            part = like_parts.parts[member]
            rows_in_part = rows[places] - first_rows[member]
            target = buffer[places[0] : places[-1] + 1]
            with checked_read(part, rows_in_part):
                self._reader_of(member).read_stored(part, rows_in_part, {name: target})

        heads = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts = rows[heads]
        address = address_of(buffer)
        runs = Runs(
            origins=address + (heads - starts) * array.nbytes,
            widths=np.full(len(heads), array.nbytes),
            stops=starts + np.diff(heads, append=len(rows)),
        )
        bounds = bounds_of(buffer)
        memory = RowsInMemory(lambda rows: starts.searchsorted(rows, "right") - 1, runs, bounds)
        self._in_memory[name] = memory
        return memory

    def patches(self, fetch: Fetch) -> Iterator[Array]:
        """Yield each sample's patch, with its sample axes first.

        Patches may overlap in any way, so each is read by itself.
        """
        samples = self._samples
        reaches = fetch.view.reaches
        lowest, highest = samples.bounds(fetch.view.short)
        starts = samples.starts[:, : len(reaches)] - lowest
        for member, start, last_rows in zip(
            samples.members.tolist(), starts, (highest - lowest).tolist(), strict=True
        ):
            rows = [
                reach.stored_rows(start[axis : axis + 1])[0].clip(0, last_rows[axis])
                for axis, reach in enumerate(reaches)
            ]
            yield self._patch(fetch, member, rows)

    def _patch(self, fetch: Fetch, member: int, rows: list[Rows]) -> Array:
        """Return the values at some ascending rows of each sample axis."""
        try:
            return self._patch_from_one_box(fetch, member, rows)
        except DataError as raised:
            error = raised
        if not is_fault_of_rows(error):
            raise error
        # The damage may lie between the steps of a window, where nobody has asked for values.
        for axis, axis_rows in enumerate(rows):
            after_gaps = np.flatnonzero(np.diff(axis_rows) > 1) + 1
            if len(after_gaps):
                middle = after_gaps[len(after_gaps) // 2]
                halves = []
                for half in (axis_rows[:middle], axis_rows[middle:]):
                    rows_of_half = [*rows[:axis], half, *rows[axis + 1 :]]
                    halves.append(self._patch(fetch, member, rows_of_half))
                return np.concatenate(halves, axis, dtype=fetch.dtype)
        raise error

    def _patch_from_one_box(self, fetch: Fetch, member: int, rows: list[Rows]) -> Array:
        box = tuple(range(axis_rows[0], axis_rows[-1] + 1) for axis_rows in rows)
        shape = fetch.array.box_shape(list(map(len, box)), fetch.shape)
        stored = np.empty(shape, fetch.dtype)
        part = self._samples.like_parts.parts[member]
        with checked_read(part, box[0]):
            self._reader_of(member).read_box(part, box, fetch.name, stored)
        patch = np.moveaxis(stored, fetch.array.axes, range(len(box)))
        for axis, axis_rows in enumerate(rows):
            if len(axis_rows) != len(box[axis]) or fetch.view.reaches[axis].step > 1:
                patch = patch.take(axis_rows - axis_rows[0], axis)
        return patch


def _as_delivered(view: View, rows: list[Any]) -> list[Any]:
    """Convert what `read_varying` gives."""
    for number, row in enumerate(rows):
        if isinstance(row, Default):
            rows[number] = row.as_varying_row(view.dtype, view.shape)
    if view.dtype == BYTES:
        return list(map(values.encoded, rows))
    if view.dtype == TEXT:
        return rows
    return [row.astype(view.dtype, copy=False) for row in rows]
