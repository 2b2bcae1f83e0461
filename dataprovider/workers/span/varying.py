"""Rows that differ in size, and that are copied only once the width of their batch is known."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.placement.cached_arrays import BOUNDARY, CachedArray
from dataprovider.memory.copying import STAGE_BYTES, as_bytes, copy_rows, copy_uneven_rows, join_rows, views_of
from dataprovider.sources import values
from dataprovider.sources.source import BYTES, TEXT

_MAX_STEPS = 16


@dataclass(frozen=True, kw_only=True)
class VaryingRows:
    """Arrays, or strings in UTF-8, that still lie in a map or in the cache."""

    addresses: Rows  # of each row; for text, of each string of each row
    sizes: Rows  # in bytes
    shapes: Rows | None  # of each row; None for text
    stored: np.dtype[Any]
    delivered: np.dtype[Any]

    @classmethod
    def in_cache(cls, array: CachedArray, entries: Rows, values_start: Rows, delivered: np.dtype[Any]) -> "VaryingRows":
        """`entries` has the address of each row's entry in its block's table."""
        table = np.empty((len(entries), array.row_bytes // BOUNDARY.itemsize + 1), BOUNDARY)
        copy_rows(entries, table[0].nbytes, as_bytes(table))
        numbers, count = table.astype(np.int64), array.n_values
        starts = numbers[:, :count]
        addresses, sizes = values_start + starts, np.diff(starts, append=numbers[:, -1:])
        shapes: Rows | None = None
        if array.dtype == TEXT:
            addresses, sizes = (each.reshape(len(entries), *array.shape) for each in (addresses, sizes))
        else:
            addresses, sizes = addresses[:, 0], sizes[:, 0]
            if array.shape.count(-1) > 1:
                shapes = numbers[:, count:-1]
            else:
                step = max(1, -math.prod(array.shape) * array.dtype.itemsize)
                shapes = np.where(np.array(array.shape) < 0, sizes[:, None] // step, array.shape)
        return cls(addresses=addresses, sizes=sizes, shapes=shapes, stored=array.dtype, delivered=delivered)

    def as_list(self, own: slice = slice(None)) -> list[Any]:
        """Each row as a `str` or an array of its own."""
        pieces = views_of(self.addresses[own].ravel(), self.sizes[own].ravel())
        if self.shapes is None:
            undecoded = self.delivered == BYTES
            strings = [bytes(piece) if undecoded else str(piece, "utf-8", "surrogateescape") for piece in pieces]
            if self.sizes.ndim == 1:
                return strings
            count, shape = self.sizes[0].size, self.sizes.shape[1:]
            return [
                np.array(strings[at : at + count], self.delivered).reshape(shape)
                for at in range(0, len(strings), count)
            ]
        rows = []
        for piece, shape in zip(pieces, self.shapes[own].tolist(), strict=True):
            rows.append(row := np.empty(shape, self.delivered))
            values.convert(np.frombuffer(piece, self.stored).reshape(shape), row)
        return rows

    def as_text(self, own: slice) -> Array:
        """As wide as the longest string."""
        sizes = self.sizes[own]
        codes = np.zeros((sizes.size, max(1, sizes.max())), np.uint8)
        copy_uneven_rows(self.addresses[own].ravel(), sizes.ravel(), codes)
        strings = codes.view(f"S{codes.shape[1]}").reshape(sizes.shape)
        return strings if self.delivered == BYTES else values.decoded(strings)

    def join_into(self, own: slice, out: Array) -> None:
        if out.size:
            values.convert(join_rows(self.addresses[own], self.sizes[own]).view(self.stored).reshape(out.shape), out)

    def densify_into(self, out: Array, places: Rows | None) -> None:
        """A few rows at a time, so that they are still in the CPU's cache when their values follow the zeros."""
        step = max(1, STAGE_BYTES // out[:1].nbytes)
        together = step * min(
            _MAX_STEPS, max(1, STAGE_BYTES // max(1, int(self.sizes.mean()) * step))
        )  # rows whose records are joined
        for start in range(0, len(self.sizes), together):
            own = slice(start, start + together)
            sizes = self.sizes[own]
            dense = out[own] if places is None else np.empty((len(sizes), *out.shape[1:]), out.dtype)
            records = join_rows(self.addresses[own], sizes).view(self.stored)
            values.densify(records, sizes // self.stored.itemsize, dense, step)
            if places is not None:
                out[places[own]] = dense

    def pad_into(self, own: slice, out: Array) -> None:
        assert self.shapes is not None
        if (self.shapes[own, 1:] != out.shape[2:]).any():
            pad_into(self.as_list(own), out)
        elif out.size:
            padded = out if out.dtype == self.stored else np.empty(out.shape, self.stored)
            as_bytes(padded)[:, self.sizes[own].min() :] = 0
            copy_uneven_rows(self.addresses[own], self.sizes[own], as_bytes(padded))
            if padded is not out:
                values.convert(padded, out)


def pad_into(rows: list[Array], out: Array) -> None:
    as_bytes(out)[...] = 0
    for target, row in zip(out, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
