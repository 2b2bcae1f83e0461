"""Some rows of a batch that has been read, as a batch of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.schema import BatchField
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.sources import items


def select_rows(
    batch: dict[str, Any], fields: Sequence[BatchField], places: Rows
) -> dict[str, Any]:
    """Return a copy of the rows at `places`, which are padded only as far as they need."""
    of_varying_fields = {}
    for field in fields:
        if field.is_sparse or (field.has_lengths and field.ragged == "concat"):
            values = _places_of_values(batch[f"{field.name}_length"], places)
            names = [field.name, f"{field.name}_indices"] if field.is_sparse else [field.name]
            for name in names:
                of_varying_fields[name] = batch[name][values]
        elif field.has_lengths:
            lengths = batch[f"{field.name}_length"][places]
            of_varying_fields[field.name] = _without_spare_padding(
                batch[field.name][places], lengths
            )

    selected: dict[str, Any] = {}
    for name, rows in batch.items():
        if name in of_varying_fields:
            selected[name] = of_varying_fields[name]
        elif isinstance(rows, list):
            selected[name] = [items.copied(rows[place]) for place in places]
        else:
            selected[name] = rows[places]
    return selected


def _places_of_values(lengths: Rows, places: Rows) -> Rows:
    """Return where the values of some rows lie, among those of all rows end to end."""
    counts = lengths.reshape(len(lengths), -1)[:, 0]
    return expand(edges_of(counts)[places], counts[places])


def _without_spare_padding(padded: Array, lengths: Rows) -> Array:
    """`lengths` is (rows,), or (rows, axes of a row) if rows can differ on a later axis."""
    longest = lengths.reshape(len(lengths), -1).max(axis=0).tolist()
    box = (slice(None), *map(slice, longest))
    return np.ascontiguousarray(padded[box])
