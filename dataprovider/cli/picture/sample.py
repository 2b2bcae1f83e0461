"""What a preview shows: some rows of each field, and the classes along an epoch."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.generator.batch import Batch
from dataprovider.generator.local_feed import LocalFeed
from dataprovider.provider import DataProvider
from dataprovider.sizes import MIB

_MIN_ROWS, _ENOUGH_ROWS, _ENOUGH_BYTES, _ENOUGH_SECONDS = 16, 4096, 64 * MIB, 3.0
_PLACES, _ROWS_AT_A_PLACE = 100, 1024  # along the epoch


class Shares(NamedTuple):
    """Of the rows at some places of an epoch."""

    batches: Array  # the edges of the places
    shares: Array  # as (classes, places)
    names: list[str]
    rows: int  # at each place


@dataclass(frozen=True, kw_only=True)
class Sample:
    summary: str
    first: Batch
    rows: dict[str, list[Array]]  # of each field, without padding
    captions: list[str]  # the class of each row, if that is known
    shares: Shares | None


def take(provider: DataProvider) -> Sample:
    """The provider must have `n_readers=0`."""
    batches, n_rows, nbytes, deadline = [], 0, 0, None
    for batch in provider:
        batches.append(batch)
        n_rows, nbytes = provider._position.feed.rows, nbytes + sum(array.nbytes for array in batch)
        deadline = deadline or time.monotonic() + _ENOUGH_SECONDS
        if n_rows >= _MIN_ROWS and (
            n_rows >= _ENOUGH_ROWS or nbytes >= _ENOUGH_BYTES or time.monotonic() > deadline
        ):
            break
    names = [str(name) for name in provider.classes]
    fields = list(batches[0].keys())
    sizes = f"{provider.n_rows:,} rows, {len(provider):,} batches in an epoch"
    return Sample(
        summary=f"{sizes}; drawn from the first {len(batches):,}",
        first=batches[0],
        rows={
            name: [row for batch in batches if name in batch for row in _rows(batch, name)]
            for name in fields
        },
        captions=[names[index] for index in _shown_classes(provider, batches)],
        shares=_shares(provider, names) if len(names) > 1 else None,
    )


def _rows(batch: Batch, name: str) -> list[Array]:
    array = np.atleast_1d(batch[name])
    lengths = dict(batch).get(f"{name}_length")
    if lengths is not None and lengths.dtype.kind in "iu" and lengths.ndim:
        shapes = lengths.reshape(len(lengths), -1)
        if len(lengths) == len(array) and shapes.shape[1] < array.ndim:
            return [
                row[tuple(map(slice, shape))]
                for row, shape in zip(array, shapes.tolist(), strict=True)
            ]
        if lengths.ndim == 1 and lengths.sum() == len(array):
            return np.split(array, lengths.cumsum()[:-1])
    return list(array)


def _classes_of(provider: DataProvider, first: int, count: int) -> Array | None:
    """Of the rows of some batches of the first epoch, from the order alone.

    None if some rows have no class.
    """
    position = provider._position
    assert isinstance(position.feed, LocalFeed)
    contents = position.feed.contents_of(position.stream)
    if sum(contents.rules.class_counts) < contents.rules.n_rows:
        return None
    return contents.class_index(contents.order_of(position.stream).batches(0, first, count).rows)


def _shown_classes(provider: DataProvider, batches: list[Batch]) -> list[int]:
    """A `process_function` may have moved the rows.

    Then only one of its own fields can tell their classes.
    """
    if (planned := _classes_of(provider, 0, len(batches))) is None:
        return []
    if not (
        provider._position.info.processed
        or any(source.longest_first for source in provider._recipe.sources)
    ):
        return list(planned.tolist())
    for name in batches[0].keys():  # noqa: SIM118
        if all(
            name in batch and batch[name].ndim == 1 and batch[name].dtype.kind in "iuf"
            for batch in batches
        ):
            given = np.concatenate([batch[name] for batch in batches])
            if np.array_equal(np.sort(given), np.sort(planned)):
                return list(given.astype(int).tolist())
    return []


def _shares(provider: DataProvider, names: list[str]) -> Shares | None:
    length, batch_size = len(provider), provider._position.stream.batch_size
    edges = np.unique(np.linspace(0, length, _PLACES + 1).astype(int))
    count = max(1, min(int(np.diff(edges).min()), _ROWS_AT_A_PLACE // batch_size))
    places = [
        own
        for first in edges[:-1].tolist()
        if (own := _classes_of(provider, first, count)) is not None
    ]
    if not places:
        return None
    present, codes = np.unique(np.concatenate(places), return_inverse=True)
    pieces = np.split(codes, np.cumsum(list(map(len, places)))[:-1])
    shares = np.stack(
        [np.bincount(own, minlength=len(present)) / len(own) for own in pieces], axis=1
    )
    return Shares(edges, shares, [names[index] for index in present.tolist()], count * batch_size)
