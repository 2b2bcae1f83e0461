"""Make the fields of some stored rows, where no window is involved."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples import values
from dataprovider.samples.stored import StoredLayout, View


def fill_views(
    layout: StoredLayout,
    targets: Sequence[tuple[View, Array]],
    read: Callable[[Mapping[str, Array]], None],
) -> None:
    """Fill each target with its view of some stored rows.

    Args:
        read: Fills an array for each stored array, by name. It is called once.
    """
    uses = Counter(term.array for view, _ in targets for term in view.terms)
    stored: dict[str, Array] = {}
    conversions = []
    for view, target in targets:
        for slot, term in enumerate(view.terms):
            array = layout.arrays[term.array]
            dtype, row_shape = array.kept_row
            columns = array.among_kept(term.columns)
            is_unchanged = columns is None and not view.stacked and dtype == target.dtype
            if is_unchanged and uses[term.array] == 1:
                stored[term.array] = target  # It is read straight into its place.
                continue
            if term.array not in stored:
                shape = target.shape if array.rows == "by part" else (len(target), *row_shape)
                stored[term.array] = np.empty(shape, dtype)
            out = target[..., slot] if view.stacked else target
            conversions.append((stored[term.array], columns, out))
    read(stored)
    for rows, columns, out in conversions:
        values.select(rows, columns, out)
