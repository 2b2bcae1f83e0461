"""Make the fields of some stored rows, where no window is involved."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dataprovider.array_types import Array
from dataprovider.samples import values
from dataprovider.samples.stored import StoredLayout, View


def fill_views(
    layout: StoredLayout, targets: Sequence[tuple[View, Array]], read: Callable[[Mapping[str, Array]], None]
) -> None:
    """Give each target its view of some stored rows, without any window. Each stored array is read once, by `read`."""
    uses = Counter(term.array for view, _ in targets for term in view.terms)
    stored: dict[str, Array] = {}
    conversions = []
    for view, target in targets:
        for index, term in enumerate(view.terms):
            array = layout.arrays[term.array]
            dtype, shape = array.kept_row
            columns = array.among_kept(term.columns)
            if columns is None and not view.stacked and dtype == target.dtype and uses[term.array] == 1:
                stored[term.array] = target
                continue
            if term.array not in stored:
                stored[term.array] = np.empty(target.shape if array.rows == "by part" else (len(target), *shape), dtype)
            conversions.append((stored[term.array], columns, target[..., index] if view.stacked else target))
    read(stored)
    for rows, columns, target in conversions:
        values.select(rows, columns, target)
