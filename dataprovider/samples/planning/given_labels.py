"""Labels that a user gives as an array or a function, and the labels of a grid's samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, blame
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.label_arrays import categories_of, label_array
from dataprovider.samples.labels import ClassName, Labels, read_labels
from dataprovider.samples.part import Part
from dataprovider.samples.stored import decode_layout


def from_function(function: Callable[[Any], Any], node: Any, part: Part) -> Labels:
    """Call a user's function on a file or group.

    It gives one class, or one for each row or sample.
    """
    try:
        result = function(node)
    except Exception as error:
        raise blame(f"label, on {part.name},", error) from None
    try:
        given = label_array(result)
    except ValueError as error:
        raise DataError(f"{part.name}: label gave what makes no array: {error}.") from None
    return _of_result(given, part).with_categories(categories_of(result))


def _of_result(given: Array, part: Part) -> Labels:
    if not given.ndim or (len(given) == 1 and given.size == 1):
        return Labels(_read(given.reshape(1), part).names, None)
    grid = part.grid
    if grid and given.shape == grid.counts and given.shape != grid.shape[: given.ndim]:
        # There is a label for each sample. Each stored position takes that of the start before it.
        starts = grid.starts_within(0, part.n_rows)
        given = given[np.ix_(*map(_nearest_start, starts, grid.shape))]
    if _covers_grid(given, part):
        return _read(given.ravel(), part)
    if not _n_needed(part) <= len(given) <= part.n_rows:
        raise DataError(
            f"{part.name} has {part.n_rows:,} rows, but label gave the shape {given.shape}. "
            "Give one class, or one for "
            "each row."
        )
    return _read(_padded(given, part), part)


def from_array(given: Array, categories: list[ClassName], parts: list[Part]) -> list[Part]:
    """One entry for each stored row.

    Where a part's datasets differ in length, those of the shortest will do.
    """
    stored = [part.n_rows for part in parts]
    sizes = stored if len(given) == sum(stored) else [_n_needed(part) for part in parts]
    if len(given) != sum(sizes):
        raise ConfigError(
            f"label has {len(given):,} entries, "
            f"but the source of {parts[0].name} has {sum(stored):,} stored rows. It "
            "needs one for each, in the order of the files."
        )
    labelled = []
    for part, piece in zip(parts, np.split(given, edges_of(sizes)[1:-1]), strict=True):
        if len(piece):
            entries = piece.ravel() if _covers_grid(piece, part) else _padded(piece, part)
            part = replace(part, labels=_read(entries, part).with_categories(categories))
            categories = []  # Once is enough, and there may be very many parts.
        labelled.append(part)
    return labelled


def with_categories(categories: list[ClassName], parts: list[Part]) -> list[Part]:
    """Give the categories to the first part with labels. There may be very many parts."""
    for number, part in enumerate(parts):
        if part.labels:
            changed = replace(part, labels=part.labels.with_categories(categories))
            return [*parts[:number], changed, *parts[number + 1 :]]
    return parts


def for_samples(part: Part, *, is_stratified: bool) -> Part:
    """Return a part on a grid with its samples for rows. A sample has the label at its start."""
    grid = part.grid
    assert grid
    labels = part.labels
    if is_stratified:
        part = replace(part, stored_labels=labels)
    if labels is not None and labels.codes is not None:
        labels = replace(
            labels, codes=grid.for_samples(grid.as_positions(labels.codes), by_start=False)
        )
    return replace(part, n_rows=grid.n_samples, samples=None, labels=labels)


def _covers_grid(given: Array, part: Part) -> bool:
    return part.grid is not None and given.ndim > 1 and given.shape == part.grid.shape[: given.ndim]


def _n_needed(part: Part) -> int:
    """Return the length of the part's shortest dataset."""
    if not part.storage:
        return part.n_rows
    arrays = decode_layout(part.storage.layout).arrays.values()
    return part.n_rows - int(max((array.short[0] for array in arrays), default=0))


def _nearest_start(starts: range, length: int) -> Array:
    return ((np.arange(length) - starts.start) // starts.step).clip(0, len(starts) - 1)


def _padded(given: Array, part: Part) -> Array:
    """Repeat the last label for rows at which no sample starts."""
    if len(given) == part.n_rows:
        return given
    return given[np.minimum(np.arange(part.n_rows), len(given) - 1)]


def _read(given: Array, part: Part) -> Labels:
    return read_labels(
        lambda rows: given[rows.start : rows.stop], len(given), f"{part.name}: label"
    )
