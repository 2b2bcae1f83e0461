"""Each row's class, from labels as people store them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.array_types import Array, Mask
from dataprovider.errors import DataError
from dataprovider.samples.class_names import ClassName as ClassName
from dataprovider.samples.class_names import tidied
from dataprovider.samples.values import has_masked_values, text

_SLAB_BYTES = 1 << 24


class NoClass(Struct, frozen=True, array_like=True):
    """Stands for the rows whose label names no class. That is an error only for those that no filter removes."""

    where: str
    problem: str


MISSING = NoClass("", "is missing")
"""The label is empty, None, masked or a fill value. Such rows are left out, and are never an error."""


class Labels(Struct, array_like=True, gc=False):
    """The classes of some rows, as names and a code for each row."""

    names: list[ClassName | NoClass]  # that occur, or for one-hot rows that could
    codes: np.ndarray | None  # each row's place in `names`; None if all rows have the first
    categories: list[ClassName] = []  # of a categorical: all that it stores, with or without rows

    def among(self, kept: Mask | None) -> list[ClassName | NoClass]:
        """The names of the rows that are kept."""
        if self.codes is None:
            return self.names[:1] if kept is None or kept.any() else []
        counts = np.bincount(self.codes if kept is None else self.codes[kept])
        return [self.names[code] for code in np.flatnonzero(counts).tolist()]

    def count_missing(self, n_rows: int) -> int:
        if MISSING not in self.names:
            return 0
        is_missing = np.array([name == MISSING for name in self.names])
        if self.codes is None:
            return n_rows * int(is_missing[0])
        return int(np.count_nonzero(is_missing[self.codes]))

    def with_categories(self, categories: Sequence[ClassName]) -> "Labels":
        names = map(as_label, categories)
        return replace(self, categories=[name for name in names if not isinstance(name, NoClass)])

    def faults(self, kept: Mask | None = None) -> list[DataError]:
        """An error for each way in which a row that is kept has no class."""
        errors = []
        for code, name in enumerate(self.names):
            if not isinstance(name, NoClass) or name == MISSING:
                continue
            bad = np.array([code == 0]) if self.codes is None else self.codes == code
            if (bad := bad if kept is None else bad & kept).any():
                errors.append(
                    DataError(
                        f"{name.where}, row {int(bad.argmax()):,}: the label {name.problem}. A label is an integer, a "
                        "whole float, a one-hot row or a string. Leave such rows out with filter_function, or deliver "
                        "the values as a field."
                    )
                )
        return errors


def read_labels(read: Callable[[range], Any], n_rows: int, where: str, chunk_rows: int = 1) -> Labels:
    """Read labels a slab at a time, so that wide one-hot rows are never in memory together.

    `read` masks the labels that are missing.
    """
    places: dict[ClassName | NoClass, int] = {}
    slabs = []
    for _, values in slabs_of(read, n_rows, chunk_rows):
        names, codes = _classify(values, where)
        known = [places.setdefault(name, len(places)) for name in names]
        slabs.append(np.array(known, np.min_scalar_type(len(places))).take(codes))
    return Labels(list(places), np.concatenate(slabs) if len(places) > 1 else None)


def slabs_of(read: Callable[[range], Any], n_rows: int, chunk_rows: int) -> Iterator[tuple[range, Array]]:
    """Yield whole chunks of rows with their values. The first few tell how many fit into a slab."""
    start = 0
    step = 1024
    while start < n_rows:
        rows = range(start, min(n_rows, start + step + -step % chunk_rows))
        values = np.asanyarray(read(rows))
        yield rows, values
        start = rows.stop
        step = max(1, _SLAB_BYTES * len(rows) // max(values.nbytes, 8 * len(rows)))


def _classify(given: Array, where: str) -> tuple[list[ClassName | NoClass], Array]:
    shape = tuple(length for length in given.shape[1:] if length != 1)
    values = np.asarray(given).reshape(len(given), *shape)
    if values.dtype.kind in "SO":
        values = text(values)
    if values.dtype.kind not in "biufU" or len(shape) > (values.dtype.kind != "U"):
        raise DataError(
            f"{where}: rows of type {values.dtype} and shape {shape} cannot be labels. Pick one member or column with "
            "Field(columns=...)."
        )
    problems = {NoClass(where, problem): bad for problem, bad in _problems(values).items()}
    if has_masked_values(given):
        is_missing: Any = np.ma.getmaskarray(given).reshape(len(given), -1).any(axis=1)
        problems = {problem: bad & ~is_missing for problem, bad in problems.items()}
        problems[MISSING] = is_missing
    problems = {problem: bad for problem, bad in problems.items() if bad.any()}
    good: Any = ~np.logical_or.reduce(list(problems.values())) if problems else slice(None)
    names: list[ClassName | NoClass]
    codes = np.empty(len(values), np.int64)
    if shape:
        names, codes[good] = list(range(shape[0])), (values[good] == 1).argmax(axis=1)
    else:
        sound = values[good].astype(np.int64) if values.dtype.kind in "bf" else values[good]
        distinct = np.unique(sound)
        names, codes[good] = list(map(as_label, distinct.tolist())), distinct.searchsorted(sound)
    for problem, bad in problems.items():
        codes[bad] = len(names)
        names.append(problem)
    return names, codes


def _problems(values: Array) -> dict[str, Array]:
    """The rows that have each problem. Where a row has several, the last is told."""
    if values.ndim > 1:
        ones = values == 1
        return {"is not one-hot": (ones.sum(axis=1) != 1) | ((values != 0) & ~ones).any(axis=1)}
    if values.dtype.kind != "f":
        return {}
    return {
        "is too large": np.abs(values.astype(np.float64)) >= 2.0**63,
        "is fractional": values != np.floor(values),
        "is NaN": np.isnan(values),
    }


def as_label(value: ClassName) -> ClassName | NoClass:
    """Return the class that a stored number or string names."""
    if isinstance(value, int):
        return value
    return tidied(storable(value)) or MISSING


def storable(text: str) -> str:
    """Spell out bytes that are not UTF-8, so that the text can be sent and stored."""
    return text.encode(errors="backslashreplace").decode()


def join_labels(pieces: list[tuple[Labels, int]]) -> Labels | None:
    """The labels of consecutive runs of rows, given with their lengths."""
    places = {name: None for labels, _ in pieces for name in labels.names}
    categories = list({name: None for labels, _ in pieces for name in labels.categories})
    if len(places) < 2:
        return Labels(list(places), None, categories) if places else None
    index, dtype = {name: place for place, name in enumerate(places)}, np.min_scalar_type(len(places))
    codes = [
        np.array([index[name] for name in labels.names], dtype)[
            np.zeros(n, int) if labels.codes is None else labels.codes
        ]
        for labels, n in pieces
    ]
    return Labels(list(places), np.concatenate(codes), categories)
