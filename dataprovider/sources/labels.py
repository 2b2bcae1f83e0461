"""Each row's class, from labels as people store them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array
from dataprovider.errors import DataError

ClassName = str | int
_SLAB_BYTES = 1 << 24


class Labels(Struct, array_like=True, gc=False):
    names: list[ClassName]  # that occur, or for one-hot rows that could
    codes: np.ndarray | None  # each row's place in `names`; None if all rows have the first


def read_labels(read: Callable[[range], Any], n_rows: int, where: str, chunk_rows: int = 1) -> Labels:
    """Read labels a slab at a time, so that wide one-hot rows are never in memory together."""
    places: dict[ClassName, int] = {}
    slabs, start, step = [], 0, 1024
    while start < n_rows:
        rows = range(start, min(n_rows, start + step + -step % chunk_rows))
        values = np.asarray(read(rows))
        names, codes = _classify(values, start, where)
        known = [places.setdefault(name, len(places)) for name in names]
        slabs.append(np.array(known, np.min_scalar_type(len(places))).take(codes))
        start, step = rows.stop, max(1, _SLAB_BYTES * len(rows) // max(values.nbytes, 8 * len(rows)))
    return Labels(list(places), np.concatenate(slabs) if len(places) > 1 else None)


def _classify(values: Array, start: int, where: str) -> tuple[list[ClassName], Array]:
    def refuse(bad: Array, problem: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            raise DataError(
                f"{where}, row {start + row:,}: the label {values[row]} {problem}. A label is an integer, a whole "
                "float, a one-hot row or a string; deliver anything else as a field."
            )

    shape = tuple(length for length in values.shape[1:] if length != 1)
    values = values.reshape(len(values), *shape)
    if values.dtype.kind in "SO":
        text = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in values.ravel().tolist()]
        values = np.array(text).reshape(values.shape)
    if values.dtype.kind not in "biufU" or len(shape) > (values.dtype.kind != "U"):
        raise DataError(
            f"{where}: rows of type {values.dtype} and shape {shape} cannot be labels. Pick one member or column with "
            "Field(columns=...)."
        )
    if shape:
        ones = values == 1
        refuse((ones.sum(axis=1) != 1) | ((values != 0) & ~ones).any(axis=1), "is not one-hot")
        return list(range(shape[0])), ones.argmax(axis=1)
    if values.dtype.kind == "f":
        refuse(np.isnan(values), "is NaN")
        refuse(values != np.floor(values), "is fractional")
        refuse(np.abs(values.astype(np.float64)) >= 2.0**63, "is too large")
    if values.dtype.kind in "bf":
        values = values.astype(np.int64)
    distinct = np.unique(values)
    names = [
        name.encode(errors="backslashreplace").decode() if isinstance(name, str) else name for name in distinct.tolist()
    ]
    return names, distinct.searchsorted(values)


def join_labels(pieces: list[tuple[Labels, int]]) -> Labels | None:
    """The labels of consecutive runs of rows, given with their lengths."""
    places = {name: None for labels, _ in pieces for name in labels.names}
    if len(places) < 2:
        return Labels(list(places), None) if places else None
    index, dtype = {name: place for place, name in enumerate(places)}, np.min_scalar_type(len(places))
    codes = [
        np.array([index[name] for name in labels.names], dtype)[
            np.zeros(n, int) if labels.codes is None else labels.codes
        ]
        for labels, n in pieces
    ]
    return Labels(list(places), np.concatenate(codes))
