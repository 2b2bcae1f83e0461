"""Rows that are cut from flat arrays, and the rows of a sparse matrix."""

from collections.abc import Callable

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.samples.origins.origin import Flat
from dataprovider.samples.stored import FlatRows
from dataprovider.sizes import KIB

Read = Callable[[str, range], Array]
"""Takes the name of a view of the flat arrays, and a stretch of them."""

_SMALL_GAP = 64 * KIB  # between two rows; it is read sooner than a second call is made


def read_rows(flat: Flat, rows: Rows | range, read: Read) -> FlatRows:
    starts, stops = flat.ranges(slice(rows.start, rows.stop) if isinstance(rows, range) else rows)
    values, counts = _read_ranges(flat, "values", starts, stops, read), stops - starts
    if flat.n_columns is not None:
        indices = _read_ranges(flat, "indices", starts, stops, read)
        _check_indices(flat, indices, counts, rows)
        values, counts = _as_records(flat, indices, values, counts)
    return FlatRows(values.reshape(-1).view(np.uint8), counts * (values[:1].nbytes if len(values) else 0))


def _read_ranges(flat: Flat, name: str, starts: Rows, stops: Rows, read: Read) -> Array:
    """The values of these ranges end to end, however they lie."""
    if np.array_equal(starts[1:], stops[:-1]):
        return read(name, range(starts[0], stops[-1]))
    order = np.argsort(starts, kind="stable")
    reached = np.maximum.accumulate(stops[order])
    is_head = np.append(True, starts[order[1:]] - reached[:-1] > _gap(flat, name))
    heads = np.flatnonzero(is_head)
    lows, highs = starts[order[heads]], reached[np.append(heads[1:], len(order)) - 1]
    found = np.concatenate(
        [read(name, range(low, high)) for low, high in zip(lows.tolist(), highs.tolist(), strict=True)]
    )
    shifts = np.empty_like(starts)
    shifts[order] = (edges_of(highs - lows)[:-1] - lows)[is_head.cumsum() - 1]
    taken: Array = found.take(expand(starts + shifts, stops - starts), axis=0)
    return taken


def _gap(flat: Flat, name: str) -> int:
    """In values. Two rows in one chunk are always read together."""
    (stored, *_) = flat.origins[flat.layout.views[name].terms[0].array].datasets()
    return max(_SMALL_GAP * stored.shape[0] // max(1, stored.nbytes), stored.chunks[0] if stored.chunks else 0)


def _check_indices(flat: Flat, indices: Array, counts: Rows, rows: Rows | range) -> None:
    assert flat.n_columns is not None
    if indices.size and not 0 <= indices.min() <= indices.max() < flat.n_columns:
        at = int(((indices < 0) | (indices >= flat.n_columns)).argmax())
        (stored, *_) = flat.origins[flat.layout.views["indices"].terms[0].array].datasets()
        raise DataError(
            f"{stored.path}: {stored.name!r} has the index {indices[at]:,} in row "
            f"{rows[int(counts.cumsum().searchsorted(at, 'right'))]:,}, and the matrix has {flat.n_columns:,} columns. "
            "Mend the file, or leave that row out with filter_function."
        )


def _as_records(flat: Flat, indices: Array, values: Array, counts: Rows) -> tuple[Array, Rows]:
    """The wanted entries, with no index twice in a row, and how many each row has."""
    assert flat.n_columns is not None
    owners = None  # each entry's row
    if not _are_sorted(indices, counts):
        # An index that comes twice stands for the sum, as in SciPy.
        keys, places = np.unique(
            np.repeat(np.arange(len(counts)), counts) * flat.n_columns + indices.astype(np.int64), return_inverse=True
        )
        sums = np.zeros(len(keys), values.dtype)
        np.add.at(sums, places, values)
        (owners, indices), values = np.divmod(keys, flat.n_columns), sums
    if flat.columns is not None:
        owners = np.repeat(np.arange(len(counts)), counts) if owners is None else owners
        uses = np.bincount(flat.columns, minlength=flat.n_columns)
        kept = np.flatnonzero(uses[indices])
        times = uses[indices[kept]]
        indices = np.argsort(flat.columns, kind="stable")[expand(edges_of(uses)[indices[kept]], times)]
        values, owners = values[kept].repeat(times), owners[kept].repeat(times)
    records = np.empty(len(indices), flat.element)
    records["index"], records["value"] = indices, values
    return records, counts if owners is None else np.bincount(owners, minlength=len(counts))


def _are_sorted(indices: Array, counts: Rows) -> bool:
    """Whether they rise within every row, or fall within every row."""
    firsts = counts.cumsum()
    firsts = firsts[(firsts > 0) & (firsts < len(indices))]
    for compare in (np.greater, np.less):
        steps = compare(indices[1:], indices[:-1])
        steps[firsts - 1] = True
        if steps.all():
            return True
    return False
