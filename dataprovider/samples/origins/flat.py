"""Read rows that are cut from flat arrays, such as the rows of a sparse matrix."""

from collections.abc import Callable

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import DataError, of_rows
from dataprovider.formats.info import DatasetInfo
from dataprovider.plan.ranges import edges_of, expand
from dataprovider.samples.faults import is_fault_of_rows
from dataprovider.samples.origins.origin import Flat
from dataprovider.samples.stored import FlatRows
from dataprovider.sizes import KIB

ReadStretch = Callable[[str, range], Array]
"""Takes "values" or "indices" and a range, and returns that stretch of the flat array."""

_SMALL_GAP = 64 * KIB  # Reading so much between two rows is quicker than making a second call.


def read_rows(flat: Flat, rows: Rows | range, read: ReadStretch) -> FlatRows:
    """Return rows end to end. Those of a sparse matrix are records of an index and a value."""
    if isinstance(rows, range):
        starts, stops = flat.ranges(slice(rows.start, rows.stop))
    else:
        starts, stops = flat.ranges(rows)
    counts = stops - starts
    values = _read_ranges(flat, "values", starts, stops, read)
    if flat.n_columns is not None:
        indices = _read_ranges(flat, "indices", starts, stops, read)
        _check_indices(flat, indices, counts, rows)
        values, counts = _as_records(flat, indices, values, counts)
    bytes_per_value = values[:1].nbytes
    return FlatRows(values.reshape(-1).view(np.uint8), counts * bytes_per_value)


def _read_ranges(flat: Flat, name: str, starts: Rows, stops: Rows, read: ReadStretch) -> Array:
    """Return the values of some ranges end to end. They may overlap, and lie in any order."""
    if np.array_equal(starts[1:], stops[:-1]):
        return read(name, range(starts[0], stops[-1]))
    try:
        return _read_stretches(name, starts, stops, read, _largest_gap(_dataset_of(flat, name)))
    except DataError as raised:
        error = raised
    if not is_fault_of_rows(error):
        raise error
    # The damage may lie in a gap between the ranges, which nobody has asked for.
    return _read_stretches(name, starts, stops, read, largest_gap=0)


def _read_stretches(
    name: str, starts: Rows, stops: Rows, read: ReadStretch, largest_gap: int
) -> Array:
    """Return the values of some ranges. Those that lie close together are read in one call."""
    order = np.argsort(starts, kind="stable")
    sorted_starts = starts[order]
    furthest_stops = np.maximum.accumulate(stops[order])
    gaps = sorted_starts[1:] - furthest_stops[:-1]
    begins_a_stretch = np.append(True, gaps > largest_gap)
    ends_a_stretch = np.append(begins_a_stretch[1:], True)
    stretch_starts = sorted_starts[begins_a_stretch]
    stretch_stops = furthest_stops[ends_a_stretch]
    stretches = map(range, stretch_starts.tolist(), stretch_stops.tolist())
    joined = np.concatenate([read(name, stretch) for stretch in stretches])

    # A shift leads from a place in the flat array to the place of that value in `joined`.
    shift_of_stretch = edges_of(stretch_stops - stretch_starts)[:-1] - stretch_starts
    shifts = np.empty_like(starts)
    shifts[order] = shift_of_stretch[begins_a_stretch.cumsum() - 1]
    values: Array = joined.take(expand(starts + shifts, stops - starts), axis=0)
    return values


def _dataset_of(flat: Flat, name: str) -> DatasetInfo:
    array = flat.layout.views[name].terms[0].array
    return next(flat.origins[array].datasets())


def _largest_gap(dataset: DatasetInfo) -> int:
    """Return how many unwanted values may lie between two ranges that are read together."""
    gap = _SMALL_GAP * dataset.shape[0] // max(1, dataset.nbytes)
    if dataset.chunks:
        return max(gap, dataset.chunks[0])  # Otherwise a chunk could be decoded twice.
    return gap


def _check_indices(flat: Flat, indices: Array, counts: Rows, rows: Rows | range) -> None:
    """Raise if an entry of a sparse matrix lies outside its columns."""
    assert flat.n_columns is not None
    if not indices.size or 0 <= indices.min() <= indices.max() < flat.n_columns:
        return
    entry = int(((indices < 0) | (indices >= flat.n_columns)).argmax())
    row = rows[int(counts.cumsum().searchsorted(entry, "right"))]
    dataset = _dataset_of(flat, "indices")
    error = DataError(
        f"{dataset.path}: {dataset.name!r} has the index {indices[entry]:,} in row {row:,}, and "
        f"the matrix has {flat.n_columns:,} columns. Mend the file, or leave that row out with "
        "filter_function."
    )
    raise of_rows(error)


def _as_records(flat: Flat, indices: Array, values: Array, counts: Rows) -> tuple[Array, Rows]:
    """Return the wanted entries of sparse rows, with no index twice in a row, and their counts.

    `indices` and `values` have the shape (entries,), and `counts` has (rows,).
    """
    assert flat.n_columns is not None
    if not _are_sorted(indices, counts):
        indices, values, counts = _sum_duplicates(indices, values, counts, flat.n_columns)
    if flat.columns is not None:
        indices, values, counts = _pick_columns(
            indices, values, counts, flat.n_columns, flat.columns
        )
    if flat.stays_sparse and not _are_in_order(indices, counts, np.greater):
        row_of_entry = np.repeat(np.arange(len(counts)), counts)
        order = np.lexsort((indices, row_of_entry))
        indices = indices[order]
        values = values[order]
    records = np.empty(len(indices), flat.element)
    records["index"] = indices
    records["value"] = values
    return records, counts


def _are_sorted(indices: Array, counts: Rows) -> bool:
    """Return whether the indices rise within every row, or fall within every row."""
    return _are_in_order(indices, counts, np.greater) or _are_in_order(indices, counts, np.less)


def _are_in_order(indices: Array, counts: Rows, compare: np.ufunc) -> bool:
    """Return whether `compare` holds between each index and the one before it in its row."""
    row_starts = counts.cumsum()
    row_starts = row_starts[(row_starts > 0) & (row_starts < len(indices))]
    is_in_order = compare(indices[1:], indices[:-1])
    is_in_order[row_starts - 1] = True
    return bool(is_in_order.all())


def _sum_duplicates(
    indices: Array, values: Array, counts: Rows, n_columns: int
) -> tuple[Array, Array, Rows]:
    """Join the entries of a row that have the same index. They stand for their sum, as in SciPy."""
    row_of_entry = np.repeat(np.arange(len(counts)), counts)
    cell_of_entry = row_of_entry * n_columns + indices.astype(np.int64)
    cells, places = np.unique(cell_of_entry, return_inverse=True)
    sums = np.zeros(len(cells), values.dtype)
    np.add.at(sums, places, values)
    rows, columns = np.divmod(cells, n_columns)
    return columns, sums, np.bincount(rows, minlength=len(counts))


def _pick_columns(
    indices: Array,
    values: Array,
    counts: Rows,
    n_columns: int,
    wanted: tuple[int, ...],
) -> tuple[Array, Array, Rows]:
    """Keep the entries in the wanted columns, with their places in `wanted` as their indices.

    A column may be wanted several times, and its entries are then repeated.
    """
    uses_of_column = np.bincount(wanted, minlength=n_columns)
    kept = np.flatnonzero(uses_of_column[indices])
    kept_columns = indices[kept]
    repeats = uses_of_column[kept_columns]
    places_by_column = np.argsort(wanted, kind="stable")
    places = places_by_column[expand(edges_of(uses_of_column)[kept_columns], repeats)]
    row_of_entry = np.repeat(np.arange(len(counts)), counts)
    new_counts = np.bincount(row_of_entry[kept].repeat(repeats), minlength=len(counts))
    return places, values[kept].repeat(repeats), new_counts
