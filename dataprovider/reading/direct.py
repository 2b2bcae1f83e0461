"""Fields from a source's own `read` and `read_into`, one part at a time."""

from collections.abc import Sequence
from functools import partial

from dataprovider.array_types import Rows
from dataprovider.catalog.contents import Contents
from dataprovider.errors import DataError
from dataprovider.samples.outputs import Outputs
from dataprovider.samples.part import Part
from dataprovider.samples.scratch import checked_read, read_to_places
from dataprovider.sources.source import Source, as_rows, refuse_masked


def read_fields(
    contents: Contents,
    sources: Sequence[Source],
    samples: Rows,
    places: Rows | None,
    fields: list[str],
    out: Outputs,
) -> None:
    """Read some fields of some samples, which go to `places` of the outputs, or else to all."""
    are_all_fixed = all(name in out.arrays for name in fields)
    for number, rows, among_samples in contents.by_part(samples):
        part = contents.parts[number]
        source = sources[contents.source_of[number]]
        part_places = places
        if among_samples is not None:
            part_places = among_samples if places is None else places.take(among_samples)
        with checked_read(part, rows):
            if are_all_fixed:
                arrays = {name: out.arrays[name] for name in fields}
                read_to_places(partial(source._fill, part), rows, arrays, part_places)
            else:
                _read(source, part, rows, fields, out, part_places)


def _read(
    source: Source, part: Part, rows: Rows, fields: list[str], out: Outputs, places: Rows | None
) -> None:
    read = source._read_as_declared(part, rows, fields)
    for name in fields:
        values = read[name]
        if name in out.arrays:
            array = out.arrays[name]
            values = as_rows(values, (len(rows), *array.shape[1:]), part, name)
            array[slice(None) if places is None else places] = values
            continue
        if len(values) != len(rows):
            raise DataError(
                f"{part.name}: {name!r} gave {len(values):,} values for {len(rows):,} rows."
            )
        refuse_masked(values, part, name)
        out.put(name, values, places)
