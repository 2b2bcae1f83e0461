"""Put a field's default into a derived array: where its file lacks rows, columns or all of it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.samples import rounding
from dataprovider.samples.origins.origin import Derived
from dataprovider.samples.stored import Box


def fill(
    derived: Derived, box: Box | tuple[Rows], out: Array, read_view: Callable[[Array], None]
) -> None:
    """Fill `out`, which has the axes of `box` followed by those of a row.

    Args:
        read_view: Fills such an array with what the file has.
    """
    if derived.default is None:
        read_view(out)
        return
    default = derived.default.as_type(out.dtype)
    if derived.view is None:
        out[...] = default
        return
    row_shape = out.shape[len(box) :]
    if derived.places is None:
        read_view(out)
    else:
        present = np.empty((*out.shape[:-1], len(derived.places)), derived.view.dtype)
        read_view(present)
        if rounding.may_round(present.dtype, out.dtype):
            rounding.refuse_rounding(derived.where, present)
        out[...] = default
        out[..., derived.places] = present
    for hole in derived.holes:
        is_unwritten = hole.rows.mask_of(box)
        if hole.slot is None:
            out[is_unwritten] = default
        else:
            out[..., hole.slot][is_unwritten] = np.broadcast_to(default, row_shape)[..., hole.slot]


def varying_rows(derived: Derived, rows: Rows, read_view: Callable[[], list[Any]]) -> list[Any]:
    """Return rows that vary in length. `read_view` returns what the file has of them.

    A part that lacks the field does not know the shape of its rows, and gives the `Default` itself.
    """
    if derived.view is None:
        return [derived.default] * len(rows)
    listed = read_view()
    if derived.default is None:
        return listed
    row_shape = derived.view.shape
    if derived.places is not None:
        row_shape = (*row_shape[:-1], derived.width)
        for number, present in enumerate(listed):
            # The field's own type is applied later.
            dtype = np.result_type(present.dtype, derived.default.dtype)
            row = np.full((*present.shape[:-1], derived.width), derived.default.array, dtype)
            row[..., derived.places] = present
            listed[number] = row
    for hole in derived.holes:
        for number in np.flatnonzero(hole.rows.mask_of((rows,))).tolist():
            listed[number] = derived.default.as_varying_row(derived.view.dtype, row_shape)
    return listed
