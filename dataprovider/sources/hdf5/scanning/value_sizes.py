"""How many bytes the rows of a variable-length type hold, so that the cache can give a block its room beforehand.

Such a dataset stores a reference into HDF5's heap for each value, which starts with the value's length. Reading those
touches none of the values. A wrong size costs speed and never a byte, since a block that does not fit is not cached.
"""

import math

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import DataError
from dataprovider.plan.ranges import edges_of
from dataprovider.sizes import KIB, MIB
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import varying
from dataprovider.sources.hdf5.reading.heap import REFERENCE
from dataprovider.sources.hdf5.stored import Flat, Origin

_SLAB_BYTES = 4 * MIB
_MAX_REFERENCES = 1 << 30  # beyond this, the start would wait too long for them
_MAX_READ_BYTES = 64 * MIB  # of values that are read to measure them, where the references are out of reach
_MAX_SPACING = 64 * KIB  # between the places at which the total is noted; a block gets up to twice this too much
_MIN_PLACES = 16


def measure(files: OpenFiles, origin: Origin, n_rows: int, usual_bytes: int, n_places: int) -> bytes | None:
    """An entry of `Storage.sizes`, with `n_places` totals or more. None if the rows cannot be measured quickly."""
    if origin.flat:
        return _from_bounds(origin.flat, n_places)
    stored = origin.dataset
    assert stored is not None
    n_references = math.prod(stored.shape)
    if not n_references or n_references > _MAX_REFERENCES:
        return None
    if origin.references is None and n_rows * (usual_bytes + REFERENCE.itemsize) > _MAX_READ_BYTES:
        return None
    row_bytes = origin.references.nbytes // n_rows if origin.references else usual_bytes

    spacing = _spacing(n_rows, usual_bytes, n_places)
    span = stored.chunks[0] if stored.chunks else 1
    step = max(1, _SLAB_BYTES // max(1, row_bytes) // span) * span
    totals = np.zeros(-(-n_rows // spacing) + 1, np.int64)
    for start in range(0, n_rows, step):
        own = range(start, min(n_rows, start + step))
        try:
            sizes = _sizes(files, origin, own).reshape(len(own), -1).sum(axis=1)
        except DataError:  # the read that needs these rows reports it in their place
            return None
        heads = np.unique(np.append(0, np.arange(-start % spacing, len(own), spacing)))
        totals[(start + heads) // spacing + 1] += np.add.reduceat(sizes, heads)
    return np.stack([np.append(np.arange(0, n_rows, spacing), n_rows), totals.cumsum()], axis=1).tobytes()


def _spacing(n_rows: int, usual_bytes: int, n_places: int) -> int:
    return max(1, min(n_rows // max(_MIN_PLACES, n_places), _MAX_SPACING // (usual_bytes + REFERENCE.itemsize)))


def _from_bounds(flat: Flat, n_places: int) -> bytes:
    starts, stops = flat.ranges(slice(None))
    counts = stops - starts
    if flat.columns:
        counts = np.minimum(counts * np.bincount(flat.columns).max(), len(flat.columns))
    totals = edges_of(counts) * (flat.element.itemsize * math.prod(flat.layout.views["values"].shape))
    spacing = _spacing(len(counts), int(totals[-1]) // len(counts), n_places)
    marks = np.append(np.arange(0, len(counts), spacing), len(counts))
    return np.stack([marks, totals[marks]], axis=1).tobytes()


def _sizes(files: OpenFiles, origin: Origin, rows: range) -> Rows:
    """The bytes of each value of some rows."""
    if origin.references:
        return varying.read_references(files, origin, rows)[1]
    return varying.read_flat(files, origin, rows).sizes
