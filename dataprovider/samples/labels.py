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
    """Stands for rows whose label names no class. That is an error unless a filter drops them."""

    where: str
    problem: str


MISSING = NoClass("", "is missing")
"""The label is empty, None, masked or a fill value. Such rows are left out without an error."""


class Labels(Struct, array_like=True, gc=False):
    """The classes of some rows, as names and a code for each row."""

    names: list[ClassName | NoClass]  # that occur, or for one-hot rows that could
    codes: np.ndarray | None  # each row's place in `names`; None if all rows have the first
    categories: list[ClassName] = []  # of a categorical: all that it stores, with or without rows

    def among(self, kept: Mask | None) -> list[ClassName | NoClass]:
        """Return the names that occur among the rows that are kept. None stands for all rows."""
        if kept is not None and not kept.any():
            return []
        if self.codes is None:
            return self.names[:1]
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
        """Return an error for each way in which a row that is kept has no class."""
        errors = []
        for code, name in enumerate(self.names):
            if not isinstance(name, NoClass) or name == MISSING:
                continue
            is_bad = np.array([code == 0]) if self.codes is None else self.codes == code
            if kept is not None:
                is_bad = is_bad & kept
            if is_bad.any():
                message = (
                    f"{name.where}, row {int(is_bad.argmax()):,}: the label {name.problem}. A "
                    "label is an integer, a whole float, a one-hot row or a string. Leave such "
                    "rows out with filter_function, or deliver the values as a field."
                )
                errors.append(DataError(message))
        return errors


def read_labels(
    read: Callable[[range], Any], n_rows: int, where: str, chunk_rows: int = 1
) -> Labels:
    """Read labels a slab at a time, so that wide one-hot rows are never in memory together.

    `read` returns the labels of some rows, and masks those that are missing.
    """
    code_of: dict[ClassName | NoClass, int] = {}
    slabs = []
    for _, values in slabs_of(read, n_rows, chunk_rows):
        names, codes_in_slab = _classify(values, where)
        codes = [code_of.setdefault(name, len(code_of)) for name in names]
        slabs.append(np.array(codes, np.min_scalar_type(len(code_of))).take(codes_in_slab))
    if len(code_of) <= 1:
        return Labels(list(code_of), None)
    return Labels(list(code_of), np.concatenate(slabs))


def slabs_of(
    read: Callable[[range], Any], n_rows: int, chunk_rows: int
) -> Iterator[tuple[range, Array]]:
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
    """Return the names that some stored labels stand for, and each row's place among those."""
    values = _as_one_label_a_row(given, where)
    problems = _rows_without_a_class(given, values, where)
    sound_rows: Any = slice(None)
    if problems:
        sound_rows = ~np.logical_or.reduce(list(problems.values()))
    sound = values[sound_rows]

    names: list[ClassName | NoClass]
    codes = np.empty(len(values), np.int64)
    if values.ndim > 1:  # The rows are one-hot.
        names = list(range(values.shape[1]))
        codes[sound_rows] = (sound == 1).argmax(axis=1)
    else:
        if sound.dtype.kind in "bf":
            sound = sound.astype(np.int64)
        distinct = np.unique(sound)
        names = list(map(as_label, distinct.tolist()))
        codes[sound_rows] = distinct.searchsorted(sound)
    for problem, is_affected in problems.items():
        codes[is_affected] = len(names)
        names.append(problem)
    return names, codes


def _as_one_label_a_row(given: Array, where: str) -> Array:
    """Return numbers or `str` as (rows,), or numbers as (rows, classes). Raise for all else."""
    row_shape = tuple(length for length in given.shape[1:] if length != 1)
    values = np.asarray(given).reshape(len(given), *row_shape)
    if values.dtype.kind in "SO":
        values = text(values)
    most_axes = 0 if values.dtype.kind == "U" else 1
    if values.dtype.kind not in "biufU" or len(row_shape) > most_axes:
        raise DataError(
            f"{where}: rows of type {values.dtype} and shape {row_shape} cannot be labels. Pick "
            "one member or column with Field(columns=...)."
        )
    return values


def _rows_without_a_class(given: Array, values: Array, where: str) -> dict[NoClass, Array]:
    """Return a mask for each problem that some row has. A masked row is only missing."""
    problems = {NoClass(where, problem): mask for problem, mask in _problems(values).items()}
    if has_masked_values(given):
        is_missing: Any = np.ma.getmaskarray(given).reshape(len(given), -1).any(axis=1)
        for problem in problems:
            problems[problem] = problems[problem] & ~is_missing
        problems[MISSING] = is_missing
    return {problem: mask for problem, mask in problems.items() if mask.any()}


def _problems(values: Array) -> dict[str, Array]:
    """Return the rows that have each problem. Where a row has several, the last is told."""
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
    """Join the labels of consecutive runs of rows, each given with its number of rows."""
    code_of: dict[ClassName | NoClass, int] = {}
    categories: dict[ClassName, None] = {}
    for labels, _ in pieces:
        for name in labels.names:
            code_of.setdefault(name, len(code_of))
        categories.update(dict.fromkeys(labels.categories))
    if not code_of:
        return None
    if len(code_of) == 1:
        return Labels(list(code_of), None, list(categories))

    dtype = np.min_scalar_type(len(code_of))
    codes = []
    for labels, n_rows in pieces:
        new_codes = np.array([code_of[name] for name in labels.names], dtype)
        old_codes = np.zeros(n_rows, int) if labels.codes is None else labels.codes
        codes.append(new_codes[old_codes])
    return Labels(list(code_of), np.concatenate(codes), list(categories))
