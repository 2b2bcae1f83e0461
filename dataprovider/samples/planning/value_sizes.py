"""How many bytes the rows of a variable-length type hold, so that the cache can give a block its
room beforehand.

A format may know the length of each value without reading it, as HDF5 does from the references into
its heap. A wrong size costs speed and never a byte, since a block that does not fit is not cached.
"""

import math

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import DataError
from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.formats.inline import reader_of
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.origins import varying
from dataprovider.samples.origins.origin import Flat, Origin
from dataprovider.sizes import KIB, MIB

_SLAB_BYTES = 4 * MIB
_MAX_REFERENCES = 1 << 30  # beyond this, the start would wait too long for them
# of values that are read to measure them, where the references are out of reach
_MAX_READ_BYTES = 64 * MIB
# between the places at which the total is noted; a block gets up to twice this too much
_MAX_SPACING = 64 * KIB
_MIN_PLACES = 16
_ENTRY_BYTES = 16  # what a file is taken to spend on each value beside its content


def measure(
    format: Format, origin: Origin, n_rows: int, usual_bytes: int, n_places: int
) -> bytes | None:
    """Return an entry of `Storage.sizes` with `n_places` totals or more, or None if that takes
    long.
    """
    if origin.flat:
        return _from_bounds(origin.flat, n_places)
    stored = origin.dataset
    assert stored is not None
    n_references = math.prod(stored.shape)
    if not n_references or n_references > _MAX_REFERENCES:
        return None
    has_lengths = reader_of(format, stored).measure_varying(stored, range(0)) is not None
    if not has_lengths and n_rows * (usual_bytes + _ENTRY_BYTES) > _MAX_READ_BYTES:
        return None
    row_bytes = n_references * _ENTRY_BYTES // n_rows if has_lengths else usual_bytes

    spacing = _spacing(n_rows, usual_bytes, n_places)
    span = stored.chunks[0] if stored.chunks else 1
    step = max(1, _SLAB_BYTES // max(1, row_bytes) // span) * span
    totals = np.zeros(-(-n_rows // spacing) + 1, np.int64)
    for start in range(0, n_rows, step):
        rows = range(start, min(n_rows, start + step))
        try:
            sizes = _sizes(format, origin, rows).reshape(len(rows), -1).sum(axis=1)
        except DataError:  # The read that needs these rows reports the error in their place.
            return None
        # The slab is summed in pieces that each lie between two noted rows.
        firsts = np.unique(np.append(0, np.arange(-start % spacing, len(rows), spacing)))
        totals[(start + firsts) // spacing + 1] += np.add.reduceat(sizes, firsts)
    noted_rows = np.append(np.arange(0, n_rows, spacing), n_rows)
    return np.stack([noted_rows, totals.cumsum()], axis=1).tobytes()


def _spacing(n_rows: int, usual_bytes: int, n_places: int) -> int:
    """Return how many rows lie between two at which the total is noted."""
    for_enough_places = n_rows // max(_MIN_PLACES, n_places)
    for_small_errors = _MAX_SPACING // (usual_bytes + _ENTRY_BYTES)
    return max(1, min(for_enough_places, for_small_errors))


def _from_bounds(flat: Flat, n_places: int) -> bytes:
    starts, stops = flat.ranges(slice(None))
    counts = stops - starts
    if flat.columns:
        counts = np.minimum(counts * np.bincount(flat.columns).max(), len(flat.columns))
    totals = edges_of(counts) * (
        flat.element.itemsize * math.prod(flat.layout.views["values"].shape)
    )
    spacing = _spacing(len(counts), int(totals[-1]) // len(counts), n_places)
    marks = np.append(np.arange(0, len(counts), spacing), len(counts))
    return np.stack([marks, totals[marks]], axis=1).tobytes()


def _sizes(format: Format, origin: Origin, rows: range) -> Rows:
    """Return the bytes of each value of some rows."""
    assert origin.dataset is not None
    with reads.naming_rows(format, origin.dataset, rows):
        reader = reader_of(format, origin.dataset)
        sizes = reader.measure_varying(origin.dataset, varying.rows_of_dataset(origin, rows))
    if sizes is None:
        return varying.read_flat(format, origin, rows).sizes
    return sizes
