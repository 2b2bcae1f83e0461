"""Where gathered rows go."""

from collections.abc import Mapping, Sequence
from typing import Any

from dataprovider.array_types import Array, Rows
from dataprovider.workers.span.varying import VaryingRows


class Outputs:
    """An array for each fixed field. Any other field gets a list of rows, unless all of them are still in place."""

    def __init__(self, arrays: Mapping[str, Array], n_rows: int) -> None:
        self.arrays, self._n_rows = arrays, n_rows
        self.varying: dict[str, list[Any] | VaryingRows] = {}

    def put(self, name: str, rows: Sequence[Any] | Array | VaryingRows, places: Rows | None) -> None:
        """Rows of a field that is not fixed."""
        if places is None:
            self.varying[name] = rows if isinstance(rows, VaryingRows) else list(rows)
            return
        if name not in self.varying:
            self.varying[name] = [None] * self._n_rows
        found = self.varying[name]
        assert isinstance(found, list)
        for place, row in zip(places.tolist(), rows.as_list() if isinstance(rows, VaryingRows) else rows, strict=True):
            found[place] = row
