"""The shape of each row of a field, from what is cheapest to read."""

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.formats.info import element_of
from dataprovider.formats.inline import reader_of
from dataprovider.plan.permutation import join
from dataprovider.samples.origins.origin import Origin
from dataprovider.samples.part import JOINED, Part
from dataprovider.seeding import keeping_globals, seed_globals
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.source import Source

_READ_AT_A_TIME = 256
_COMPARED_ROWS = 32
_MEASURED_AT_A_TIME = 1 << 18


def of_field(source: Source, part: Part, name: str) -> Rows:
    """Return the shapes as (rows, axes). If all rows have one shape, there is only one entry."""
    shape = part.fields[name].shape
    if -1 not in shape:
        return np.array([shape], np.int64)
    if -1 not in shape[1:] and isinstance(source, FormatSource) and source.reads_as_stored:
        lengths = _noted_lengths(source, part, name)
        if lengths is not None:
            shapes = np.tile(shape, (len(lengths), 1))
            shapes[:, 0] = lengths
            return shapes
    return _by_reading(source, part, name, part.n_rows)


def are_random(source: Source, part: Part, name: str) -> bool:
    """Return whether a field's first rows have other shapes when they are read again."""
    if not source.seeded or -1 not in part.fields[name].shape:
        return False
    n_rows = min(part.n_rows, _COMPARED_ROWS)
    first, second = (_by_reading(source, part, name, n_rows, seed) for seed in (0, 1))
    return not np.array_equal(first, second)


def _by_reading(source: Source, part: Part, name: str, n_rows: int, seed: int = 0) -> Rows:
    pieces = []
    with keeping_globals():
        seed_globals(seed)  # A dataset's items may be random, and all ranks must measure the same.
        for start in range(0, n_rows, _READ_AT_A_TIME):
            rows = np.arange(start, min(n_rows, start + _READ_AT_A_TIME))
            values = source._read_as_declared(part, rows, [name])[name]
            pieces.append(np.array([np.shape(row) for row in values], np.int64))
    return np.concatenate(pieces)


def _noted_lengths(source: FormatSource, part: Part, name: str) -> Rows | None:
    """Return the lengths, if boundaries or the format tell them without the values being read."""
    if part.grid:
        return None
    if name in part.joins:
        tables = [_noted_lengths(source, table, JOINED) for table in part.joins[name].tables]
        known = [lengths for lengths in tables if lengths is not None]
        rows = part.joins[name].rows
        if len(known) < len(tables) or (rows < 0).any():
            return None
        return join(known).take(rows)

    view = source.layout_of(part).views.get(name)
    if view is None or view.dense:
        return None
    lengths = _lengths_in(source, source._origin(part, view.terms[0].array))
    if lengths is None or len(lengths) != part.n_rows:
        return None
    return lengths


def _lengths_in(source: FormatSource, origin: Origin) -> Rows | None:
    if origin.series:
        members = [_lengths_in(source, member.origin) for member in origin.series]
        known = [lengths for lengths in members if lengths is not None]
        return join(known) if len(known) == len(members) else None
    if origin.flat:
        if origin.flat.n_columns is not None:
            return None  # A sparse row may have an index twice, or one that is not wanted.
        starts, stops = origin.flat.ranges(slice(None))
        return stops - starts

    dataset = origin.dataset
    element = element_of(dataset.dtype) if dataset else None
    if dataset is None or element is None or origin.axis != 0 or origin.mask:
        return None
    reader = reader_of(source._format, dataset)
    pieces = []
    for start in range(0, dataset.shape[0], _MEASURED_AT_A_TIME):
        rows = range(start, min(dataset.shape[0], start + _MEASURED_AT_A_TIME))
        n_bytes = reader.measure_varying(dataset, rows)
        if n_bytes is None:
            return None
        pieces.append(n_bytes // (element.itemsize * int(np.prod((origin.row_shape or ())[1:]))))
    return join(pieces)
