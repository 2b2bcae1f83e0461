"""The tables of all joins, and the sample of those that each of the provider's samples takes.

A table is a part that no order draws from. Tables are numbered after the provider's fixed parts,
and their samples after the fixed samples. So they are placed, cached and gathered like any part.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.catalog.part_table import PartTable
from dataprovider.memory import records
from dataprovider.plan.layout import cut_blocks, rows_in_block
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.like_parts import LikeParts, Samples
from dataprovider.samples.origins.origin import decode_origins
from dataprovider.samples.part import JOINED, FieldInfo, Part
from dataprovider.samples.stand_ins import Default
from dataprovider.samples.stored import StoredLayout, decode_layout


class JoinedField(NamedTuple):
    """One joined field of some like parts."""

    output: str
    info: FieldInfo
    default: Default | None
    has_pad: bool
    in_table: str  # the name of the field that its tables deliver
    targets: Rows  # for the stored rows of all members: the table's sample, or -1 for the default
    first_places: Rows  # for each member, what leads from a joint row number to its place in those

    def targets_of(self, samples: Samples) -> Rows:
        """Return the table's sample for each of some samples of those parts, or -1."""
        return self.targets.take(samples.starts[:, 0] + self.first_places.take(samples.members))


class Tables:
    """Numbers the distinct tables that some sets of like parts join.

    Attributes:
        parts: The tables, by their numbers among all parts.
        source_of: The source of each.
        joined_fields: For each of the sets.
    """

    def __init__(
        self, fixed: PartTable, groups: Sequence[LikeParts], with_arrays: Sequence[bool]
    ) -> None:
        self._fixed = fixed
        self._n_samples = fixed.n_rows
        self._first_samples: dict[object, int] = {}
        self.parts: dict[int, Part] = {}
        self.source_of: list[int] = []
        self.joined_fields: list[list[JoinedField]] = []
        for group, has_arrays in zip(groups, with_arrays, strict=True):
            # A source that is asked for its fields carries its joins out by itself.
            outputs = group.parts[0].joins if has_arrays else ()
            self.joined_fields.append([self._joined_field(group, output) for output in outputs])

    @property
    def sizes(self) -> Rows:
        """The samples of each table."""
        return np.array([part.n_rows for part in self.parts.values()], np.int64)

    def block_edges(self, block_bytes: int) -> Rows:
        """Cut the tables at whole chunks, as the order would, and count their samples from 0."""
        block_rows = []
        for table in self.parts.values():
            target_rows = block_bytes // max(1, table.row_bytes or 0)
            block_rows.append(rows_in_block(np.array(table.chunk_rows), target_rows))
        return cut_blocks(self.sizes, np.array(block_rows, np.int64), 0).edges

    def _joined_field(self, group: LikeParts, output: str) -> JoinedField:
        own_field = _own_field_like_table(group, output)
        targets = []
        for member, part in enumerate(group.parts):
            join = part.joins[output]
            rows = join.rows.astype(np.int64)
            if own_field:
                shifts = group.first_samples[member]
            else:
                source = self._fixed.source_of[group.part_numbers[member]]
                firsts = np.array([self._first_sample(table, source) for table in join.tables])
                starts = edges_of([table.n_rows for table in join.tables])[:-1]
                shift_of_table = np.append(0, firsts - starts).astype(np.int64)
                shifts = shift_of_table[starts.searchsorted(rows, "right")]
            targets.append(np.where(rows < 0, -1, rows + shifts))

        first = group.parts[0]
        return JoinedField(
            output=output,
            info=first.fields[output],
            default=first.joins[output].default,
            has_pad=f"{output}_mask" in first.fields and f"{output}_mask" not in group.layout.views,
            in_table=own_field or JOINED,
            targets=np.concatenate(targets),
            first_places=edges_of(list(map(len, targets)))[:-1] - group.first_positions[:, 0],
        )

    def _first_sample(self, table: Part, source: int) -> int:
        """Add a table, unless an equal one is there, and return the number of its first sample."""
        assert table.storage
        key = (table.key, table.storage.layout)
        if key not in self._first_samples:
            self._first_samples[key] = self._n_samples
            self._n_samples += table.n_rows
            self.parts[len(self._fixed.parts) + len(self.parts)] = table
            self.source_of.append(source)
        return self._first_samples[key]


def _own_field_like_table(group: LikeParts, output: str) -> str | None:
    """Return a field that each part has by itself, and that is all that the part's table has.

    That is so when a cell points to its control in the same matrix. The part then serves as its own
    table, and the cache holds the matrix once.
    """
    if group.on_grid:
        return None
    candidates = list(group.layout.views)
    for part in group.parts:
        tables = part.joins[output].tables
        if len(tables) != 1 or part.stride > 1 or part.segments is not None:
            return None
        table = tables[0]
        assert table.storage
        table_layout = decode_layout(table.storage.layout)
        if table.n_rows != part.n_rows or table_layout.views[JOINED].reach.moves:
            return None
        wanted = _making_of(JOINED, table_layout, table)
        candidates = [name for name in candidates if _making_of(name, group.layout, part) == wanted]
        if not candidates:
            return None
    return candidates[0]


def _making_of(field: str, layout: StoredLayout, part: Part) -> bytes:
    """Return bytes that are equal for two fields that deliver the same rows from the same place."""
    view = layout.views[field]
    origins = decode_origins(part.key)
    terms = [(term.columns, origins[term.array]) for term in view.terms]
    return records.encode([replace(view, terms=()), terms])
