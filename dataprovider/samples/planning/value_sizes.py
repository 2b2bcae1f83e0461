"""How many bytes the rows of a variable-length type hold, so that the cache can give a block its room beforehand.

A format may know the length of each value without reading it, as HDF5 does from the references into
its heap. A wrong size costs speed and never a byte, since a block that does not fit is not cached.
"""

import math

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import DataError
from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.origins import varying
from dataprovider.samples.origins.origin import Flat, Origin
from dataprovider.sizes import KIB, MIB

_SLAB_BYTES = 4 * MIB
_MAX_REFERENCES = 1 << 30  # beyond this, the start would wait too long for them
_MAX_READ_BYTES = 64 * MIB  # of values that are read to measure them, where the references are out of reach
_MAX_SPACING = 64 * KIB  # between the places at which the total is noted; a block gets up to twice this too much
_MIN_PLACES = 16
_ENTRY_BYTES = 16  # what a file is taken to spend on each value beside its content


def measure(format: Format, origin: Origin, n_rows: int, usual_bytes: int, n_places: int) -> bytes | None:
    """An entry of `Storage.sizes`, with `n_places` totals or more. None if the rows cannot be measured quickly."""
    if origin.flat:
        return _from_bounds(origin.flat, n_places)
    stored = origin.dataset
    assert stored is not None
    n_references = math.prod(stored.shape)
    if not n_references or n_references > _MAX_REFERENCES:
        return None
    has_lengths = format.measure_varying(stored, range(0)) is not None
    if not has_lengths and n_rows * (usual_bytes + _ENTRY_BYTES) > _MAX_READ_BYTES:
        return None
    row_bytes = n_references * _ENTRY_BYTES // n_rows if has_lengths else usual_bytes

    spacing = _spacing(n_rows, usual_bytes, n_places)
    span = stored.chunks[0] if stored.chunks else 1
    step = max(1, _SLAB_BYTES // max(1, row_bytes) // span) * span
    totals = np.zeros(-(-n_rows // spacing) + 1, np.int64)
    for start in range(0, n_rows, step):
        own = range(start, min(n_rows, start + step))
        try:
            sizes = _sizes(format, origin, own).reshape(len(own), -1).sum(axis=1)
        except DataError:  # the read that needs these rows reports it in their place
            return None
        heads = np.unique(np.append(0, np.arange(-start % spacing, len(own), spacing)))
        totals[(start + heads) // spacing + 1] += np.add.reduceat(sizes, heads)
    return np.stack([np.append(np.arange(0, n_rows, spacing), n_rows), totals.cumsum()], axis=1).tobytes()


def _spacing(n_rows: int, usual_bytes: int, n_places: int) -> int:
    return max(1, min(n_rows // max(_MIN_PLACES, n_places), _MAX_SPACING // (usual_bytes + _ENTRY_BYTES)))


def _from_bounds(flat: Flat, n_places: int) -> bytes:
    starts, stops = flat.ranges(slice(None))
    counts = stops - starts
    if flat.columns:
        counts = np.minimum(counts * np.bincount(flat.columns).max(), len(flat.columns))
    totals = edges_of(counts) * (flat.element.itemsize * math.prod(flat.layout.views["values"].shape))
    spacing = _spacing(len(counts), int(totals[-1]) // len(counts), n_places)
    marks = np.append(np.arange(0, len(counts), spacing), len(counts))
    return np.stack([marks, totals[marks]], axis=1).tobytes()


def _sizes(format: Format, origin: Origin, rows: range) -> Rows:
    """The bytes of each value of some rows."""
    assert origin.dataset is not None
    with reads.naming_rows(format, origin.dataset, rows):
        sizes = format.measure_varying(origin.dataset, varying.rows_of_dataset(origin, rows))
    if sizes is None:
        return varying.read_flat(format, origin, rows).sizes
    return sizes
