"""One file or group as a part: its fields, its stored arrays, its samples and its labels."""

import zlib
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from dataprovider import machine
from dataprovider.errors import DataError, DataProviderError, combined
from dataprovider.sizes import MIB, TIB, format_size
from dataprovider.sources import records
from dataprovider.sources.hdf5.field import Field
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.scanning import heap_sizes, meanings, order_sizes, storage
from dataprovider.sources.hdf5.scanning.fields import FoundField, find_field
from dataprovider.sources.hdf5.scanning.labels import labels_of
from dataprovider.sources.hdf5.scanning.stored_arrays import stored_arrays
from dataprovider.sources.source import FieldInfo, Part
from dataprovider.sources.stored import Storage

# A file that holds next to nothing is believed up to here.
_MAX_SPARSE_ROWS, _MAX_SPARSE_BYTES, _MAX_SPARSE_LABELS = 1 << 32, 4 * TIB, 1 << 27
# All parts share these, which bounds the time and the memory of a scan. A listed chunk takes 4 µs and 24 bytes.
_MAX_LISTED_CHUNKS, _MAX_NOTED_SIZES = 1 << 21, 1 << 18
_MIN_LISTED_CHUNKS = 64  # that a part may have, however many parts there are


def scan_part(
    files: OpenFiles,
    path: str,
    group: str | None,
    fields: Mapping[str, Field],
    *,
    label: Field | None = None,
    parallel: Mapping[Field, str] | None = None,
    n_parts: int = _MAX_LISTED_CHUNKS,
) -> Part:
    """`parallel` has the file of each field that is not in `path`. The provider has about `n_parts` parts."""
    name, parallel = path if group is None else f"{path}::{group}", parallel or {}
    examiner = storage.Examiner(files, max(_MIN_LISTED_CHUNKS, _MAX_LISTED_CHUNKS // n_parts))
    stamps = tuple(dict.fromkeys(map(examiner.stamp_of, (path, *parallel.values()))))
    if group is None and not any(len(files.file(stamp.path)) for stamp in stamps):
        return Part(name, 0, {}, records.encode({}), stamps=stamps)
    found: dict[Field, FoundField] = {}
    errors: list[DataProviderError] = []
    for field in dict.fromkeys([*fields.values(), *([label] if label else [])]):
        try:
            found[field] = find_field(examiner, field, parallel.get(field, path), group)
        except DataProviderError as error:
            errors.append(error)
    if errors:
        raise combined(errors)

    n_rows = _common_length(name, [length for each in found.values() for length in each.lengths])
    for field, each in found.items():
        _refuse_if_hollow(each, n_rows, _MAX_SPARSE_LABELS if field == label else _MAX_SPARSE_ROWS)
    outputs = {output: found[field] for output, field in fields.items()}
    infos = _field_infos(outputs)
    row_bytes = {output: order_sizes.row_bytes(files, each, n_rows) for output, each in outputs.items()}
    checksums = [one.checksum for output in sorted(outputs) for one in outputs[output].examined]
    depended_on = [stamp for each in found.values() for one in each.examined for stamp in one.stamps]
    part = Part(
        name,
        n_rows,
        infos,
        key=records.encode({}),
        chunk_rows=order_sizes.chunk_rows([each for each in outputs.values() if not each.info.varies]),
        row_bytes=sum(row_bytes.values()),
        samples=_samples(fields, n_rows),
        checksum=zlib.crc32(repr(checksums).encode()),
        stamps=tuple(dict.fromkeys([*stamps, *depended_on])),
        absent=tuple(path for each in found.values() for one in each.examined for path in one.absent),
    )
    if n_rows:
        _add_storage(files, part, {name: each for name, each in outputs.items() if name in infos}, row_bytes, n_parts)
        subjects = {repr(name): each for name, each in outputs.items()} | ({"the label": found[label]} if label else {})
        part.meanings, part.doubts = meanings.meanings_of(subjects), tuple(meanings.doubts_of(subjects))
        part.labels = labels_of(examiner, part, found[label], parallel.get(label, path), group) if label else None
    return part


def _common_length(name: str, lengths: list[tuple[str, int]]) -> int:
    for dataset, length in lengths[1:]:
        if length != lengths[0][1]:
            raise DataError(
                f"{name}: {dataset!r} has {length:,} rows but {lengths[0][0]!r} has {lengths[0][1]:,}. The fields of a "
                "source need the same number of rows; for rows along another axis, use Field(sample_axis=...)."
            )
    return lengths[0][1] if lengths else 1


def _refuse_if_hollow(found: FoundField, n_rows: int, most_rows: int) -> None:
    for each in found.examined:
        if each.sparse and (n_rows > most_rows or each.stored.nbytes > _MAX_SPARSE_BYTES):
            raise DataError(f"{storage.declared(each.stored)}, but the file holds next to none of it. Is it damaged?")


def _field_infos(outputs: Mapping[str, FoundField]) -> dict[str, FieldInfo]:
    infos = {}
    for output, found in outputs.items():
        infos[output], field = found.info, found.field
        if found.info.nbytes > 256 * MIB and found.info.nbytes > machine.memory():
            raise DataError(
                f"{storage.declared(found.examined[0].stored)}. One row of {output!r} would take "
                f"{format_size(found.info.nbytes)}, more than there is memory. Check sample_axis, columns and window."
            )
        if field.pad:
            infos[f"{output}_mask"] = FieldInfo(np.dtype(bool), (field.window,) if field.window else ())
    for output, found in outputs.items():
        # The lengths that a writer stored are those that padding adds anyway.
        lengths = outputs.get(f"{output}_length")
        padded = found.row_shape and found.field.ragged != "list"
        if padded and lengths and lengths.field == Field(f"{found.field.dataset}_length"):
            del infos[f"{output}_length"]
    return infos


def _samples(fields: Mapping[str, Field], n_rows: int) -> tuple[int, int]:
    """The rows at which no field that is not padded crosses an edge."""
    first, stop = 0, n_rows
    for field in fields.values():
        if not field.pad:
            first = max(first, -field.offset)
            stop = min(stop, n_rows - field.offset - (field.window or 1) + 1)
    return (first, stop) if first < stop else (0, 0)


def _add_storage(
    files: OpenFiles, part: Part, outputs: Mapping[str, FoundField], row_bytes: Mapping[str, int], n_parts: int
) -> None:
    layout, origins, extents = stored_arrays(outputs, part.stamps)
    usual_bytes = {layout.views[output].terms[0].array: row_bytes[output] for output in outputs}
    sizes = {}
    for name, array in layout.arrays.items():
        if array.rows == "varying" and array.access == "by block":
            n_places = _MAX_NOTED_SIZES // n_parts
            if measured := heap_sizes.measure(files, origins[name], part.n_rows, usual_bytes[name], n_places):
                sizes[name] = measured
            else:
                layout.arrays[name] = replace(array, access="direct")
    part.key, part.storage = records.encode(origins), Storage(records.encode(layout), extents, sizes)
