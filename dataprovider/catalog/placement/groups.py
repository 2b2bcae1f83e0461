"""Parts that are stored alike, whatever their source. All their rows are gathered together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.part_table import PartTable
from dataprovider.sources.grid import starts_of
from dataprovider.sources.source import Part, Source
from dataprovider.sources.stored import Access, Storage, StoredArray, StoredLayout, Term, View, decode_layout
from dataprovider.sources.stored_source import StoredSource

_MEMBER_SHIFT = 42  # leaves room for the rows of a part


@dataclass(frozen=True)
class ValueTotals:
    """For the parts of a group, the bytes of one varying array before some of its rows."""

    marks: Rows  # a member and a row in one number, ascending
    totals: Rows

    def at_most(self, members: Rows, starts: Rows, stops: Rows) -> Rows:
        """The bytes of some rows of these members, rounded up to the nearest marks."""
        origins = members << _MEMBER_SHIFT
        before, after = self.marks.searchsorted(origins + starts, "right") - 1, self.marks.searchsorted(origins + stops)
        return self.totals[after] - self.totals[before]


@dataclass(eq=False)
class PartGroup:
    """A part's *member* number is its place in `numbers`."""

    layout: StoredLayout
    numbers: Rows  # of the parts, among all
    all_parts: list[Part]

    @cached_property
    def parts(self) -> list[Part]:
        is_all = len(self.numbers) == len(self.all_parts)
        return self.all_parts if is_all else list(map(self.all_parts.__getitem__, self.numbers.tolist()))

    @cached_property
    def shapes(self) -> dict[str, Rows]:
        """For each stored array whose rows differ in shape by part, each member's shape."""
        views, arrays = self.layout.views, self.layout.arrays
        fields = {view.terms[0].array: name for name, view in views.items() if view.terms}
        return {
            array: np.array([part.fields[field].shape for part in self.parts], np.int64)
            for array, field in fields.items()
            if arrays[array].rows == "by part"
        }

    @cached_property
    def value_totals(self) -> dict[str, ValueTotals]:
        found = {}
        for array in self.parts[0].storage.sizes if self.parts[0].storage else ():
            encoded = [part.storage.sizes[array] for part in self.parts if part.storage]
            rows, totals = np.frombuffer(b"".join(encoded), np.int64).reshape(-1, 2).T
            members = np.cumsum(rows == 0) - 1
            found[array] = ValueTotals((members << _MEMBER_SHIFT) + rows, totals)
        return found

    @cached_property
    def _grids(self) -> tuple[Rows, Rows]:
        grids = [part.grid for part in self.parts if part.grid]
        return np.array([grid.numbers for grid in grids]), np.array([grid.shape for grid in grids], np.int64)

    def starts(self, members: Rows, samples: Rows) -> Rows:
        """On a grid: where these samples of these members start, as (samples, axes)."""
        numbers = self._grids[0]
        return starts_of(numbers if len(numbers) == 1 else numbers[members], samples)

    def lengths(self, members: Rows, short: tuple[int, ...]) -> Rows:
        """On a grid: those of a stored array along its sample axes, for each of these members."""
        lengths: Rows = self._grids[1][members, : len(short)] - np.array(short)
        return lengths

    def row_bytes(self, array: str) -> Rows:
        """For each member, the bytes of a whole row of a stored array that does not vary."""
        stored = self.layout.arrays[array]
        if stored.rows == "by part":
            widths: Rows = self.shapes[array].prod(axis=1) * stored.dtype.itemsize
            return widths
        return np.full(len(self.parts), stored.nbytes)


def group_parts(sources: Sequence[Source], table: PartTable) -> list[PartGroup]:
    """The parts that have rows."""
    as_stored = [isinstance(source, StoredSource) and source.reads_as_stored for source in sources]
    members: dict[Any, list[int]] = {}
    for number, (part, source) in enumerate(zip(table.parts, table.source_of, strict=True)):
        if not part.n_rows:
            continue
        if part.storage and as_stored[source]:
            members.setdefault(part.storage.layout, []).append(number)
        else:
            part.storage = part.storage and Storage(part.storage.layout)
            members.setdefault((id(part.fields), sources[source].seeded, sources[source].cacheable), []).append(number)
    groups = []
    for key, numbers in members.items():
        owner = sources[table.source_of[numbers[0]]]
        layout = decode_layout(key) if isinstance(key, bytes) else _plain_layout(owner, table.parts[numbers[0]])
        groups.append(PartGroup(layout, np.array(numbers), table.parts))
    return groups


def _plain_layout(source: Source, part: Part) -> StoredLayout:
    """Of a source that only offers its fields. Each is then a stored array of its own."""
    layout = StoredLayout({}, {})
    for name, info in part.fields.items():
        access: Access = "by block" if info.blockwise else "by part" if source.cacheable else "direct"
        if info.varies or source.seeded or part.grid:
            access = "direct"
        layout.arrays[name] = StoredArray(info.dtype, info.shape, "varying" if info.varies else "fixed", access)
        layout.views[name] = View((Term(name),), info.dtype, info.shape)
    return layout
