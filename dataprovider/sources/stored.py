"""How a part's fields are made of its stored arrays. The scan describes this, and one mechanism carries it out.

A *stored array* is rows as a file holds them. A *view* says which of them make a field's sample, and how their values
are picked and converted.
"""

import math
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Rows
from dataprovider.sources import records

Columns = int | str | tuple[int | str, ...] | None
"""Indices on a row's first axis, or members of a compound type. A single one, not in a tuple, adds no axis."""

RowKind = Literal["fixed", "by part", "varying", "constant"]
"""All rows have one shape; or those of each part do; or each has its own; or one value stands for a part's rows."""

Access = Literal["in place", "by row", "by block", "by part", "direct"]
"""What it takes to get some rows.

- in place: they lie in a file as they are, at the part's `extents`.
- by row: each is decoded by itself.
- by block: their neighbours must be decoded or fetched with them.
- by part: one cheap call for each part.
- direct: whatever it takes, a cache would not help or cannot be used.
"""


class StoredArray(Struct, frozen=True, array_like=True):
    """What the rows of one stored array are like, and what it takes to get them. Like parts share one."""

    dtype: np.dtype  # in any byte order; `str` for UTF-8 text of any length
    shape: tuple[int, ...]  # of a whole row; -1 for an axis that differs by part or by row
    rows: RowKind
    access: Access
    kept: tuple[int | str, ...] | None = None  # the only columns or members that any field wants

    @property
    def nbytes(self) -> int:
        """Of a whole row, if that has one shape."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def kept_row(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The type and shape of a row without the columns that nobody wants."""
        if self.kept is None:
            return self.dtype, self.shape
        if isinstance(self.kept[0], str):
            return np.dtype([(str(name), self.dtype[str(name)]) for name in self.kept]), self.shape
        return self.dtype, (len(self.kept), *self.shape[1:])

    def among_kept(self, columns: Columns) -> Columns:
        """Columns of a whole row, as columns of a kept row."""
        if self.kept is None or columns is None or isinstance(self.kept[0], str):
            return columns
        if columns == self.kept:
            return None
        places = np.searchsorted(np.array(self.kept), np.array(columns)).tolist()
        return tuple(places) if isinstance(columns, tuple) else int(places)


class Term(Struct, frozen=True, array_like=True):
    """Some columns of one stored array."""

    array: str
    columns: Columns = None


class View(Struct, frozen=True, array_like=True):
    """One field: sample `n` is made of the stored rows from `n + offset` on. With no terms, it is the mask of those."""

    terms: tuple[Term, ...]
    dtype: np.dtype  # as delivered
    shape: tuple[int, ...]  # that one stored row is delivered in; -1 as in its stored array
    stacked: bool = False  # the terms lie side by side on the last axis
    window: int | None = None
    offset: int = 0
    pad: Literal["edge", "zero"] | None = None

    @property
    def length(self) -> int:
        """Stored rows in a sample."""
        return self.window or 1

    @property
    def moves(self) -> bool:
        return self.window is not None or self.offset != 0

    def stored_rows(self, samples: Rows) -> Rows:
        """The stored rows of each sample, as (samples, length). With `pad`, some may lie beyond the part's edges."""
        return samples[:, None] + np.arange(self.offset, self.offset + self.length)


class StoredLayout(Struct, array_like=True):
    arrays: dict[str, StoredArray]
    views: dict[str, View]  # by field


class Storage(Struct, array_like=True, gc=False):
    """A part's stored arrays. They stay encoded: as objects, those of 100,000 parts take seconds to hand over."""

    layout: bytes  # a `StoredLayout`, which is equal for like parts
    # For each array that is in place, int64 triples: a run's first row, its file among `Part.stamps`, its offset.
    extents: dict[str, bytes] = {}
    # For each varying array that can be cached, int64: a number of rows, then the bytes before each multiple of it.
    sizes: dict[str, bytes] = {}


decode_layout = records.decoder(StoredLayout)
