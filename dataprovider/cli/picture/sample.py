"""What a preview shows: some rows of each field, and the classes along an epoch."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.generator.batch import Batch
from dataprovider.generator.local_feed import LocalFeed
from dataprovider.inspection.columns import column_names
from dataprovider.provider import DataProvider
from dataprovider.sizes import MIB
from dataprovider.sources.format_source import FormatSource

_MIN_ROWS = 16
# Beyond the fewest rows, reading stops at the first of these.
_ENOUGH_ROWS = 4096
_ENOUGH_BYTES = 64 * MIB
_ENOUGH_SECONDS = 3.0

# The classes are counted at so many places along the epoch.
_PLACES = 100
_ROWS_AT_A_PLACE = 1024


class Shares(NamedTuple):
    """The share of each class among the rows at some places of an epoch."""

    batches: Array  # the edges of the places
    shares: Array  # as (classes, places)
    names: list[str]
    rows: int  # at each place


@dataclass(frozen=True, kw_only=True)
class Sample:
    """All that is drawn."""

    summary: str
    first: Batch
    rows: dict[str, list[Array]]  # of each field, without padding
    columns: dict[str, list[str]]  # the names of a field's columns, if those are known
    captions: list[str]  # the class of each row, if that is known
    shares: Shares | None


def take(provider: DataProvider) -> Sample:
    """Read the first batches of a provider, which must have `n_readers=0`."""
    batches = _first_batches(provider)
    rows: dict[str, list[Array]] = {name: [] for name in batches[0].keys()}  # noqa: SIM118
    for batch in batches:
        for name in rows.keys() & batch.keys():
            rows[name] += _rows(batch, name)
    classes = [str(name) for name in provider.classes]
    noun = "batch" if len(provider) == 1 else "batches"
    sizes = f"{provider.n_rows:,} rows, {len(provider):,} {noun} in an epoch"
    return Sample(
        summary=f"{sizes}; drawn from the first {len(batches):,}",
        first=batches[0],
        rows=rows,
        columns=_columns(provider, classes),
        captions=[classes[index] for index in _shown_classes(provider, batches)],
        shares=_shares(provider, classes) if len(classes) > 1 else None,
    )


def _first_batches(provider: DataProvider) -> list[Batch]:
    batches = []
    nbytes = 0
    deadline = None
    for batch in provider:
        batches.append(batch)
        nbytes += sum(array.nbytes for array in batch)
        deadline = deadline or time.monotonic() + _ENOUGH_SECONDS
        n_rows = provider._position.feed.rows
        is_enough = n_rows >= _ENOUGH_ROWS or nbytes >= _ENOUGH_BYTES or time.monotonic() > deadline
        if is_enough and n_rows >= _MIN_ROWS:
            break
    return batches


def _rows(batch: Batch, name: str) -> list[Array]:
    """Return the rows of one field, cut to their lengths if the batch has those."""
    array = np.atleast_1d(batch[name])
    lengths = dict(batch).get(f"{name}_length")
    if lengths is None or lengths.dtype.kind not in "iu" or not lengths.ndim:
        return list(array)
    shapes = lengths.reshape(len(lengths), -1)
    is_padded = len(lengths) == len(array) and shapes.shape[1] < array.ndim
    if is_padded:
        boxes = [tuple(map(slice, shape)) for shape in shapes.tolist()]
        return [row[box] for row, box in zip(array, boxes, strict=True)]
    is_joined = lengths.ndim == 1 and lengths.sum() == len(array)
    if is_joined:
        return np.split(array, lengths.cumsum()[:-1])
    return list(array)


def _columns(provider: DataProvider, classes: list[str]) -> dict[str, list[str]]:
    """Return the names of the fields' columns. A `process_function` may have moved any column."""
    if provider._position.info.processed:
        return {}
    columns = {"one_hot": classes}
    source = provider._recipe.sources[0]
    if isinstance(source, FormatSource):
        for name, field in source.fields.items():
            columns[name] = column_names(source, field)
    return columns


def _classes_of(provider: DataProvider, first: int, count: int) -> Array | None:
    """Return the class of each row in some batches of the first epoch, without reading them.

    The result is None if some rows have no class.
    """
    position = provider._position
    assert isinstance(position.feed, LocalFeed)
    contents = position.feed.contents_of(position.stream)
    if sum(contents.rules.class_counts) < contents.rules.n_rows:
        return None
    return contents.class_index(contents.order_of(position.stream).batches(0, first, count).rows)


def _shown_classes(provider: DataProvider, batches: list[Batch]) -> list[int]:
    """Return the class of each row in the first batches, or nothing if that is not known."""
    planned = _classes_of(provider, 0, len(batches))
    if planned is None:
        return []
    are_sorted = any(source.longest_first for source in provider._recipe.sources)
    if not (provider._position.info.processed or are_sorted):
        return list(planned.tolist())

    # The rows may have been moved. Then only a field that holds the planned classes can tell.
    for name in batches[0].keys():  # noqa: SIM118
        arrays = [dict(batch).get(name) for batch in batches]
        numbers = [a for a in arrays if a is not None and a.ndim == 1 and a.dtype.kind in "iuf"]
        if len(numbers) == len(batches):
            delivered = np.concatenate(numbers)
            if np.array_equal(np.sort(delivered), np.sort(planned)):
                return list(delivered.astype(int).tolist())
    return []


def _shares(provider: DataProvider, names: list[str]) -> Shares | None:
    batch_size = provider._position.stream.batch_size
    edges = np.unique(np.linspace(0, len(provider), _PLACES + 1).astype(int))
    n_batches = max(1, min(int(np.diff(edges).min()), _ROWS_AT_A_PLACE // batch_size))
    places = []
    for first in edges[:-1].tolist():
        classes = _classes_of(provider, first, n_batches)
        if classes is None:
            return None
        places.append(classes)

    present = np.unique(np.concatenate(places))
    shares = [
        np.bincount(present.searchsorted(classes), minlength=len(present)) / len(classes)
        for classes in places
    ]
    present_names = [names[index] for index in present.tolist()]
    return Shares(edges, np.stack(shares, axis=1), present_names, n_batches * batch_size)
