"""Where each stored array comes from. The planner writes these records for the readers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Rows
from dataprovider.files.stamps import Stamp
from dataprovider.formats.info import DatasetInfo
from dataprovider.memory import records
from dataprovider.samples.packing import Packing
from dataprovider.samples.regions import Region
from dataprovider.samples.stand_ins import Default
from dataprovider.samples.stored import Columns, StoredArray, StoredLayout, View


class TextCoding(Struct, frozen=True, array_like=True):
    """pandas' way to store text in strings of a fixed width."""

    encoding: str  # as `codecs.lookup` names it
    errors: str  # as for `bytes.decode`
    missing: bytes  # the string that stands for missing text

    @property
    def is_usual(self) -> bool:
        """Whether the strings are decoded like any others in a file."""
        return (self.encoding, self.errors) == ("utf-8", "surrogateescape")


class Flat(Struct, array_like=True, gc=False):
    """Rows that are cut from the view "values", and for a sparse matrix also from "indices"."""

    bounds: memoryview  # int64: N + 1 boundaries, or with `paired` N starts and stops
    paired: bool
    layout: StoredLayout
    origins: "dict[str, Origin]"
    n_columns: int | None = None  # of a sparse matrix
    columns: tuple[int, ...] | None = None  # that are wanted of those
    stays_sparse: bool = False  # Then the entries are delivered, and so their order matters.

    def ranges(self, rows: Rows | slice) -> tuple[Rows, Rows]:
        """Return the starts and the stops of some rows in the flat arrays."""
        bounds = np.frombuffer(self.bounds, np.int64)
        if self.paired:
            return bounds[::2][rows], bounds[1::2][rows]
        return bounds[:-1][rows], bounds[1:][rows]

    @property
    def element(self) -> np.dtype[Any]:
        """The type of a row's values. For a sparse matrix, a record of an index and a value."""
        value_type = self.layout.views["values"].dtype
        if self.n_columns is None:
            return value_type
        index_type = np.min_scalar_type(max(self.n_columns, len(self.columns or ())))
        return np.dtype([("index", index_type), ("value", value_type)])


class Hole(Struct, array_like=True, gc=False):
    """Stored rows of one dataset that were never written."""

    rows: Region
    slot: int | None  # the dataset's place on the last axis of a field that stacks several


class Derived(Struct, array_like=True, gc=False):
    """A stored array that is worked out from others, and holds a field's rows as delivered.

    A field needs one where its default stands in, and in a series whose files store it in
    different ways.
    """

    where: str  # the field, for a message
    view: View | None  # of what the file has, without its windows; None if the file has nothing
    arrays: dict[str, StoredArray]  # that the view draws on
    origins: "dict[str, Origin]"
    default: Default | None = None
    holes: tuple[Hole, ...] = ()
    places: tuple[int, ...] | None = None  # on the last axis, if the view fills only these
    width: int = 0  # of that axis


class Presence(Struct, array_like=True, gc=False):
    """What `<name>_present` is made of."""

    stored_rows: Region  # that are not all stand-in
    samples: Region  # the starts of those that have such a row


class Origin(Struct, array_like=True, gc=False, omit_defaults=True):
    """Where one stored array of one part comes from: a dataset, an attribute or other origins."""

    dataset: DatasetInfo | None = None
    axis: int | None = 0  # the first sample axis
    kept: tuple[int | str, ...] | None = None  # as in `StoredArray`
    axes: tuple[int, ...] = ()  # all sample axes, on a grid
    repeated: bool = False  # the whole dataset stands for every row
    packing: Packing | None = None
    categories: np.ndarray | None = None  # the value of each code; the last is for a missing one
    text: TextCoding | None = None
    mask: DatasetInfo | None = None  # of the dataset's shape, and true where its value is missing
    member: str | None = None  # of a compound type, if the array is that member alone, converted
    constant: np.ndarray | None = None
    row_shape: tuple[int, ...] | None = None  # of rows that `H5Writer` stored flat
    shapes: DatasetInfo | None = None  # with the shape of each such row, if several axes vary
    flat: Flat | None = None
    series: "tuple[Member, ...]" = ()
    derived: Derived | None = None
    presence: Presence | None = None
    # The kept columns of 64-bit integers that float64 must be able to hold.
    unrounded: tuple[Columns, ...] = ()

    def leaves(self) -> "Iterator[Origin]":
        """Yield the origins with a dataset that this one is made of."""
        if self.dataset:
            yield self
        inner = [member.origin for member in self.series]
        for holder in (self.flat, self.derived):
            if holder:
                inner += holder.origins.values()
        for origin in inner:
            yield from origin.leaves()

    def datasets(self) -> Iterator[DatasetInfo]:
        return (leaf.dataset for leaf in self.leaves() if leaf.dataset)


class Member(Struct, array_like=True, gc=False):
    """One file of a series."""

    start: int  # its stored rows in the series
    stop: int
    origin: Origin
    dtype: np.dtype  # that it is read in
    stamps: tuple[Stamp, ...]


decode_origins = records.decoder(dict[str, Origin])
"""Decodes a part's key into the origin of each stored array, once a reader needs that."""
