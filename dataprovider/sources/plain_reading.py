"""The fields of one part, read through scratch memory alone: what `FormatSource.read` does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.plan.ranges import edges_of, split_by
from dataprovider.samples.fetches import FetchPlan
from dataprovider.samples.field import Field
from dataprovider.samples.gather import gather
from dataprovider.samples.joined import gather_joined, renamed_fields
from dataprovider.samples.like_parts import LikeParts, Samples
from dataprovider.samples.outputs import Outputs
from dataprovider.samples.part import JOINED, Part
from dataprovider.samples.scratch import ArrayReader, Scratch
from dataprovider.samples.stored import StoredLayout


class _Source(ArrayReader, Protocol):
    fields: dict[str, Field]

    def layout_of(self, part: Part) -> StoredLayout: ...


def read_fields(
    source: _Source, part: Part, rows: Rows, fields: Sequence[str], arrays: Mapping[str, Array]
) -> dict[str, Any]:
    """Fill `arrays`, and return the other fields."""
    if not (len(rows) and fields):
        return {name: [] for name in fields if name not in arrays}
    if part.samples:
        # A block also has rows that are no samples. Whatever stands for them is never
        # delivered.
        rows = rows.clip(part.samples[0], max(part.samples[0], part.samples[1] - 1))
    out = Outputs(arrays, len(rows))
    samples = _gather_stored(source, part, rows, None, fields, out)
    for output, join in part.joins.items():
        if output in fields or f"{output}_mask" in fields or f"{output}_present" in fields:
            _gather_joined(source, part, output, join.rows[samples.starts[:, 0]], out)
    return {name: rows for name, rows in out.varying.items() if name in fields}


def _gather_stored(
    source: _Source,
    part: Part,
    rows: Rows,
    places: Rows | None,
    fields: Iterable[str],
    out: Outputs,
) -> Samples:
    """Gather those of `fields` that are made of the part's own stored arrays."""
    layout = source.layout_of(part)
    edges = np.array([0, part.n_rows])
    like_parts = LikeParts(layout, [part], edges[:1], edges, on_grid=part.grid is not None)
    samples = Samples(like_parts, rows, places)
    plan = FetchPlan.through_scratch(layout, [name for name in fields if name in layout.views])
    gather(plan, samples, out, None, Scratch(plan, samples, lambda _: source))
    return samples


def _gather_joined(
    source: _Source, part: Part, output: str, table_rows: Rows, out: Outputs
) -> None:
    join = part.joins[output]
    field = source.fields[output]
    names = renamed_fields(JOINED, output, field.default is not None, field.pad is not None)
    starts = edges_of([table.n_rows for table in join.tables])

    def gather_tables(rows: Rows, places: Rows | None) -> None:
        numbers = starts.searchsorted(rows, "right") - 1
        for number, chosen in split_by(numbers, len(join.tables)):
            chosen_places = chosen if places is None else places[chosen]
            in_table = rows[chosen] - starts[number]
            _gather_stored(
                source, join.tables[number], in_table, chosen_places, names, out.renamed(names)
            )

    info = part.fields[output]
    rows = table_rows.astype(np.int64)
    gather_joined(output, info, join.default, rows, None, out, gather_tables)
