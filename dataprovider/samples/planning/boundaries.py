"""The boundaries of rows that are cut from flat arrays, which are read and checked whole."""

import posixpath
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError, DataError, blame
from dataprovider.formats.info import Description
from dataprovider.formats.nodes import Dataset
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.conventions import names
from dataprovider.samples.field import Field
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.stand_ins import LackingError


class Bounds(NamedTuple):
    """Where the rows of a field begin and end in its flat arrays."""

    numbers: Rows  # N + 1 boundaries, or (N, 2) starts and stops
    name: str  # of their dataset
    descriptions: list[Description]

    @property
    def lengths(self) -> Rows:
        return np.diff(self.numbers).reshape(-1)


def bounds_of(
    examiner: Examiner, field: Field, path: str, group: str | None, n_values: int
) -> Bounds:
    """Read a field's `row_splits` or `row_lengths`, and check them against so many flat values."""
    given = field.row_splits or field.row_lengths
    if callable(given):
        bounds = Bounds(_call(given, examiner, path, group), "row_splits", [])
    else:
        name = posixpath.normpath(posixpath.join(group or "", str(given)))
        bounds = _read(examiner, path, name, are_splits=field.row_splits is not None)

    where = f"{path}: {bounds.name!r}"
    numbers = _whole_numbers(where, bounds.numbers, may_be_pairs=field.row_splits is not None)
    if field.row_lengths is not None:
        numbers = _from_lengths(where, numbers, field, n_values)
    elif numbers.ndim == 1 and len(numbers) and not callable(given):
        _refuse_if_not_boundaries(where, numbers, n_values)
    bounds = bounds._replace(numbers=numbers)
    _check(where, bounds, n_values)
    return bounds


def _call(
    function: Callable[[Any], Any], examiner: Examiner, path: str, group: str | None
) -> Array:
    try:
        return np.asarray(function(examiner.find(path, group or "/").native))
    except Exception as error:
        name = f"{path}::{group}" if group else path
        raise blame(f"row_splits, on {name},", error) from None


def _read(examiner: Examiner, path: str, name: str, are_splits: bool) -> Bounds:
    try:
        dataset = examiner.find(path, name)
    except LackingError as error:  # No default can stand in for boundaries.
        raise ConfigError(str(error)) from None
    if not isinstance(dataset, Dataset):
        raise ConfigError(f"{dataset.where} is not a dataset.")
    description = examiner.describe(dataset)
    numbers = dataset.read() if description.info.nbytes else np.zeros(0, np.int64)
    if are_splits and numbers.ndim == 1 and names.holds_stops(dataset):
        numbers = np.insert(numbers, 0, 0)
    return Bounds(numbers, dataset.name, [description])


def _from_lengths(where: str, lengths: Rows, field: Field, n_values: int) -> Rows:
    if (lengths < 0).any():
        raise DataError(
            f"{where} has the negative length {lengths.min()} in row {lengths.argmin():,}."
        )
    edges = edges_of(lengths)
    if edges[-1] < n_values:
        raise DataError(
            f"{where} adds up to {edges[-1]:,}, "
            f"but {field.datasets[0]!r} has {n_values:,} entries. Are these "
            "its lengths? To use only a part of it, give row_splits."
        )
    return edges


def _whole_numbers(where: str, numbers: Any, may_be_pairs: bool) -> Rows:
    if numbers.ndim == 2 and numbers.shape[1] == 1:
        numbers = numbers[:, 0]
    is_whole = numbers.dtype.kind in "iu" or (
        numbers.dtype.kind == "f" and (numbers == np.floor(numbers)).all()
    )
    if not is_whole or not (numbers.ndim == 1 or (may_be_pairs and numbers.shape[1:] == (2,))):
        wanted = "N + 1 boundaries, or (N, 2) starts and stops" if may_be_pairs else "N lengths"
        raise DataError(
            f"{where} has {numbers.dtype} values of shape {numbers.shape}, "
            f"and should have {wanted}."
        )
    return np.ascontiguousarray(numbers, np.int64)


def _refuse_if_not_boundaries(where: str, numbers: Rows, n_values: int) -> None:
    """N stops that nothing marks as such would shift every row by one."""
    if numbers[0] > 0 and numbers[-1] == n_values and (np.diff(numbers) >= 0).all():
        raise DataError(
            f"{where} begins with {numbers[0]:,}, "
            "so it seems to have each row's stop and not N + 1 boundaries. Give "
            "row_splits a function that puts a 0 before it, "
            "or that returns it as it is if that is meant."
        )


def _check(where: str, bounds: Bounds, n_values: int) -> None:
    numbers = bounds.numbers
    if (backwards := bounds.lengths < 0).any():
        row = int(backwards.argmax())
        start, stop = numbers[row] if numbers.ndim == 2 else numbers[row : row + 2]
        raise DataError(
            f"{where} goes backwards in row {row:,}, from {start:,} to {stop:,}. "
            "For lengths, use row_lengths."
        )
    if numbers.size and not 0 <= numbers.min() <= numbers.max() <= n_values:
        outside = numbers.min() if numbers.min() < 0 else numbers.max()
        raise DataError(
            f"{where} reaches {outside:,}, which is past the end: "
            f"the flat array has {n_values:,} entries."
        )
