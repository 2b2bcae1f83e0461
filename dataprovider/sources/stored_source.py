"""The base of sources that say how their rows are stored, so that the readers can take the quickest way to them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.memory.copying import as_bytes, take_rows
from dataprovider.sources import boxes, values
from dataprovider.sources.source import BYTES, TEXT, Part, Source
from dataprovider.sources.stand_ins import Default
from dataprovider.sources.stored import Box, StoredLayout, View, decode_layout

_LAYOUTS = 1024  # that are kept decoded


class FlatRows(NamedTuple):
    """Rows of a varying array, end to end."""

    values: Bytes
    sizes: Rows  # the bytes of each row; for text, of each string
    shapes: Rows | None = None  # of each row, if more than one axis varies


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
        infos = {name: part.fields[name] for name in fields}
        fixed = {
            name: np.empty((len(rows), *info.shape), info.dtype) for name, info in infos.items() if not info.varies
        }
        self.read_into(part, rows, fixed)
        return fixed | {name: self._varying_field(part, rows, name) for name in fields if name not in fixed}

    def _varying_field(self, part: Part, rows: Rows, name: str) -> list[Any]:
        view = self.layout_of(part).views[name]
        found = self.read_varying(part, _along_first_axis(part, rows), view.terms[0].array)
        for number, row in enumerate(found):
            if isinstance(row, Default):
                found[number] = row.as_varying_row(view.dtype, view.shape)
        if view.dtype == BYTES:
            return list(map(values.encoded, found))
        return found if view.dtype == TEXT else [row.astype(view.dtype, copy=False) for row in found]

    def read_into(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        views = self.layout_of(part).views
        unmoved = {}
        for name, target in out.items():
            if views[name].window_axes is not None:
                self._read_on_grid(part, name, np.asarray(rows), target)
            elif views[name].reach.moves:
                self._read_moved(part, name, rows, target)
            elif views[name].dense:
                self._read_dense(part, name, _along_first_axis(part, rows), target)
            else:
                unmoved[name] = target
        self.read_unmoved(part, _along_first_axis(part, rows), unmoved)

    def _read_dense(self, part: Part, name: str, rows: Rows | range, out: Array) -> None:
        layout = self.layout_of(part)
        array = layout.views[name].terms[0].array
        found, record = self.read_flat(part, rows, array), layout.arrays[array].dtype
        values.densify(found.values.view(record), found.sizes // record.itemsize, out)

    def _read_on_grid(self, part: Part, name: str, samples: Rows, out: Array) -> None:
        assert part.grid
        layout = self.layout_of(part)
        view, starts = layout.views[name], part.grid.starts(samples)
        lengths = np.subtract(part.grid.shape[: len(view.short)], view.short)
        for target, start in zip(boxes.windows_first(view, out)[:, None], starts.tolist(), strict=True):
            box = boxes.box_of(view.reaches, start, lengths.tolist())
            for slot, term in enumerate(view.terms):
                array = layout.arrays[term.array]
                dtype, row_shape = array.kept_row
                stored = np.empty(array.box_shape(list(map(len, box)), row_shape), dtype)
                self.read_box(part, box, term.array, stored)
                rows = np.moveaxis(stored, array.axes, range(len(box)))
                sample = boxes.cut(rows, [axis.start for axis in box], view.reaches, start)
                boxes.put(view, sample[None], array.among_kept(term.columns), slot if view.stacked else None, target)
        if view.pad:
            boxes.mark_edges(view, starts, lengths[None], out)

    def _read_moved(self, part: Part, name: str, samples: Rows | range, out: Array) -> None:
        view = self.layout_of(part).views[name]
        wanted = view.reach.stored_rows(np.asarray(samples)).ravel()
        # A block also has rows that are no samples. They are clipped like the padded ones, and never delivered.
        inside = wanted.clip(0, part.n_rows - view.short[0] - 1)
        flat = out.reshape(len(wanted), *view.shape)
        if not view.terms:
            flat[...] = wanted == inside
            return
        distinct: Rows | range
        if isinstance(samples, range):
            distinct, places = range(inside.min(), inside.max() + 1), inside - inside.min()
        else:
            distinct, places = np.unique(inside, return_inverse=True)
        rows = np.empty((len(distinct), *view.shape), out.dtype)
        self.read_unmoved(part, distinct, {name: rows})
        take_rows(as_bytes(rows), places, flat)
        if view.pad == "zero":
            as_bytes(flat)[wanted != inside] = 0

    def read_unmoved(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        """Like `read_into`, but without the fields' windows and offsets. The cache is filled through this."""
        layout = self.layout_of(part)
        targets = [(layout.views[name], target) for name, target in out.items() if target.size]
        fill_views(layout, targets, lambda arrays: self.read_stored(part, rows, arrays))


def _along_first_axis(part: Part, samples: Any) -> Any:
    return part.grid.starts(np.asarray(samples))[:, 0] if part.grid else samples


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
