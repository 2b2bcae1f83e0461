"""Gather a joined field: the samples of its tables, and its default where the index is negative."""

from collections.abc import Callable, Mapping

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.samples import values
from dataprovider.samples.outputs import Outputs
from dataprovider.samples.part import BYTES, FieldInfo
from dataprovider.samples.stand_ins import Default

_ENDINGS = ("", "_mask", "_present")

GatherTables = Callable[[Rows, Rows | None], None]
"""Takes samples of the tables, and their places in the outputs."""


def renamed_fields(
    in_table: str, output: str, has_default: bool, has_pad: bool
) -> Mapping[str, str]:
    """Return the name in a batch for each field that a table may give to a join."""
    is_wanted = (True, has_pad, has_default)
    endings = [ending for ending, wanted in zip(_ENDINGS, is_wanted, strict=True) if wanted]
    return {f"{in_table}{ending}": f"{output}{ending}" for ending in endings}


def gather_joined(
    output: str,
    info: FieldInfo,
    default: Default | None,
    rows: Rows,
    places: Rows | None,
    out: Outputs,
    gather_tables: GatherTables,
) -> None:
    """Fill a joined field, and its `_mask` and `_present` as far as `out` has those.

    Args:
        rows: For each sample, the sample of the tables that it takes, or -1.
    """
    if default is None:
        gather_tables(rows, places)
        return

    is_joined = rows >= 0
    all_places = np.arange(len(rows)) if places is None else places
    if f"{output}_present" in out.arrays:
        # A table in which the default stands in for some rows overwrites this.
        out.arrays[f"{output}_present"][all_places] = is_joined
    if is_joined.all():
        gather_tables(rows, places)
        return
    if is_joined.any():
        gather_tables(rows[is_joined], all_places[is_joined])

    empty_places = all_places[~is_joined]
    if f"{output}_mask" in out.arrays:
        out.arrays[f"{output}_mask"][empty_places] = False
    if output in out.arrays:
        out.arrays[output][empty_places] = default.as_type(out.arrays[output].dtype)
        return
    row = default.as_varying_row(info.element, info.shape)
    if info.dtype == BYTES:
        row = values.encoded(row)
    # Each sample gets a row of its own, since a `process_function` may change it.
    copies = [row.copy() if isinstance(row, np.ndarray) else row for _ in empty_places]
    out.put(output, copies, empty_places)
