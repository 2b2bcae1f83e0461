"""Where gathered rows go."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dataprovider.array_types import Array, Rows
from dataprovider.samples.varying import VaryingRows


class Destination(NamedTuple):
    """A field's array, and each sample's place in it. None stands for all its rows in order."""

    array: Array
    places: Rows | None

    def only(self, chosen: Rows) -> "Destination":
        if self.places is None:
            return Destination(self.array, chosen)
        return Destination(self.array, self.places.take(chosen))


class Outputs:
    """The fields of one read.

    Args:
        arrays: An empty, C-contiguous array for each field whose rows have one shape and type.
    """

    def __init__(self, arrays: Mapping[str, Array], n_rows: int) -> None:
        self.arrays = arrays
        self.varying: dict[str, list[Any] | VaryingRows] = {}
        """The other fields: a list of rows, unless all rows still lie where they are stored."""
        self._n_rows = n_rows
        self._names: Mapping[str, str] = {}

    def renamed(self, names: Mapping[str, str]) -> "Outputs":
        """Return outputs that fill these. `names` leads from each of their fields to one here."""
        arrays = {new: self.arrays[old] for new, old in names.items() if old in self.arrays}
        renamed = Outputs(arrays, self._n_rows)
        renamed.varying = self.varying
        renamed._names = names
        return renamed

    def put(
        self, name: str, rows: Sequence[Any] | Array | VaryingRows, places: Rows | None
    ) -> None:
        """Add rows of a field that has no array."""
        name = self._names.get(name, name)
        if places is None and isinstance(rows, VaryingRows):
            self.varying[name] = rows
            return
        if isinstance(rows, VaryingRows):
            rows = rows.as_list()
        if places is None:
            self.varying[name] = list(rows)
            return
        if name not in self.varying:
            self.varying[name] = [None] * self._n_rows
        listed = self.varying[name]
        assert isinstance(listed, list)
        for place, row in zip(places.tolist(), rows, strict=True):
            listed[place] = row
