"""Rows from a source's own `read` and `read_into`, one part at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.contents import Contents
from dataprovider.errors import DataError, DataProviderError, blame, some
from dataprovider.files import stamps
from dataprovider.memory.copying import STAGE_BYTES, scatter
from dataprovider.sources.source import Part, Source, as_rows, refuse_masked
from dataprovider.workers.span.outputs import Outputs
from dataprovider.workers.span.samples import Samples


@contextmanager
def checked_read(part: Part, rows: Rows | range) -> Iterator[None]:
    """A changed file explains a failed read best, and spoils one that succeeded."""
    try:
        yield
    except Exception as error:
        stamps.check(part.stamps)
        if isinstance(error, DataProviderError):
            raise
        named = some(rows if isinstance(rows, range) else rows.tolist())
        raise blame(f"Reading {part.name}, rows {named},", error) from error
    if not part.members:  # a series checks those of its files that it reads
        stamps.check(part.stamps)


def read_directly(
    contents: Contents, sources: Sequence[Source], samples: Samples, fields: list[str], out: Outputs
) -> None:
    all_fixed = all(name in out.arrays for name in fields)
    for number, rows, among in contents.by_part(samples.rows):
        part, source = contents.parts[number], sources[contents.source_of[number]]
        places = samples.places if among is None else among if samples.places is None else samples.places.take(among)
        with checked_read(part, rows):
            if all_fixed:
                _read_into(source, part, rows, {name: out.arrays[name] for name in fields}, places)
            else:
                _read(source, part, rows, fields, out, places)


def _read_into(source: Source, part: Part, rows: Rows, targets: dict[str, Array], places: Rows | None) -> None:
    if places is None:
        source.read_into(part, rows, targets)
        return
    step = max(1, STAGE_BYTES // max(1, sum(array[:1].nbytes for array in targets.values())))
    for start in range(0, len(rows), step):
        own, where = rows[start : start + step], places[start : start + step]
        if len(own) == 1:
            source.read_into(part, own, {name: array[where[0] :][:1] for name, array in targets.items()})
            continue
        staged = {name: np.empty((len(own), *array.shape[1:]), array.dtype) for name, array in targets.items()}
        source.read_into(part, own, staged)
        for name, array in staged.items():
            scatter(array, where, targets[name])


def _read(source: Source, part: Part, rows: Rows, fields: list[str], out: Outputs, places: Rows | None) -> None:
    found = source._read_as_declared(part, rows, fields)
    for name in fields:
        if (array := out.arrays.get(name)) is not None:
            values = as_rows(found[name], (len(rows), *array.shape[1:]), part, name)
            array[slice(None) if places is None else places] = values
        elif len(found[name]) != len(rows):
            raise DataError(f"{part.name}: {name!r} gave {len(found[name]):,} values for {len(rows):,} rows.")
        else:
            refuse_masked(found[name], part, name)
            out.put(name, found[name], places)
