"""The base of sources that say how their rows are stored, so that the readers can take the quickest way to them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.samples.fetches import FetchPlan
from dataprovider.samples.gather import gather
from dataprovider.samples.like_parts import LikeParts, Samples
from dataprovider.samples.outputs import Outputs
from dataprovider.samples.part import Part
from dataprovider.samples.scratch import Scratch
from dataprovider.samples.stored import Box, FlatRows, StoredLayout, decode_layout
from dataprovider.sources.source import Source

_LAYOUTS = 1024  # that are kept decoded


class StoredSource(Source):
    """A subclass gives each part a `storage`, and reads stored arrays. Fields follow from those, by their views.

    `read` and `read_into` are the plain way to any field. The readers mostly go round them, to maps and the cache.
    """

    @abstractmethod
    def read_stored(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        """Fill C-contiguous arrays with the kept columns of stored arrays that do not vary."""

    def read_varying(self, part: Part, rows: Rows, array: str) -> list[Any]:
        """Rows of a varying array: each a `str`, an array of its own, or the `Default` that stands in."""
        raise NotImplementedError

    def read_box(self, part: Part, box: Box, array: str, out: Array) -> None:
        """The kept columns of a stored array on a grid, with its axes in their stored order."""
        raise NotImplementedError

    def read_flat(self, part: Part, rows: Rows | range, array: str) -> FlatRows:
        """Rows of a varying array, as the cache keeps them."""
        raise NotImplementedError

    def will_read(self, part: Part, wanted: Sequence[tuple[str, Box]]) -> None:
        """Announce what is about to be read of these stored arrays, as far as it lies in remote files."""

    @property
    def reads_as_stored(self) -> bool:
        """False for a user's subclass that overrides a way of reading, which must then not be gone round."""
        if "read" in vars(self) or "read_into" in vars(self):
            return False
        kind = type(self)
        return kind.read is StoredSource.read and kind.read_into is StoredSource.read_into

    @cached_property
    def _decoded(self) -> Callable[[bytes], StoredLayout]:
        return lru_cache(_LAYOUTS)(decode_layout)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_decoded"}

    def layout_of(self, part: Part) -> StoredLayout:
        assert part.storage
        return self._decoded(part.storage.layout)

    def read(self, part: Part, rows: Rows, fields: Sequence[str]) -> dict[str, Any]:
        arrays = {}
        for name in fields:
            info = part.fields[name]
            if not info.varies:
                arrays[name] = np.empty((len(rows), *info.shape), info.dtype)
        self.read_into(part, rows, arrays)
        varying = self._gather(part, rows, [name for name in fields if name not in arrays], {})
        return arrays | varying

    def read_into(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        self._gather(part, np.asarray(rows), list(out), out)

    def _gather(self, part: Part, rows: Rows, fields: Sequence[str], arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Fill `arrays`, and return the other fields."""
        if not (len(rows) and fields):
            return {name: [] for name in fields if name not in arrays}
        if part.samples:
            # A block also has rows that are no samples. Whatever stands for them is never delivered.
            rows = rows.clip(part.samples[0], max(part.samples[0], part.samples[1] - 1))
        layout = self.layout_of(part)
        edges = np.array([0, part.n_rows])
        like_parts = LikeParts(layout, [part], edges[:1], edges, on_grid=part.grid is not None)
        samples = Samples(like_parts, rows)
        plan = FetchPlan.through_scratch(layout, fields)
        out = Outputs(arrays, len(rows))
        gather(plan, samples, out, None, Scratch(plan, samples, lambda _: self))
        return out.varying
