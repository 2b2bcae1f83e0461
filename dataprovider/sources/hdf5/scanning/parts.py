"""One file or group as a part: its fields, its stored arrays, its samples and its labels."""

import itertools
import posixpath
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from dataprovider import machine
from dataprovider.array_types import Rows
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined
from dataprovider.sizes import MIB, TIB, format_size
from dataprovider.sources import overlaps, records
from dataprovider.sources.field import Field
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.scanning import (
    categories,
    cf,
    labels,
    meanings,
    order_sizes,
    sampling,
    storage,
    tiles,
    value_sizes,
)
from dataprovider.sources.hdf5.scanning.fields import FoundField, find_field
from dataprovider.sources.hdf5.scanning.stored_arrays import SMALL_CONSTANT, Extent, StoredArrays, mask_of
from dataprovider.sources.packing import SCALING_ATTRIBUTES
from dataprovider.sources.source import FieldInfo, Part
from dataprovider.sources.stored import Storage, View
from dataprovider.sources.times import TimeUnits

# A file that holds next to nothing is believed up to here.
_MAX_SPARSE_ROWS, _MAX_SPARSE_BYTES, _MAX_SPARSE_LABELS = 1 << 32, 4 * TIB, 1 << 27
# All parts share these, which bounds the time and the memory of a scan. A listed chunk takes 4 µs and 24 bytes.
_MAX_LISTED_CHUNKS, _MAX_NOTED_SIZES = 1 << 21, 1 << 18
_MIN_LISTED_CHUNKS = 64  # that a part may have, however many parts there are


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a source wants of each of its parts."""

    fields: Mapping[str, Field]
    label: Field | None = None
    split_by: Field | None = None
    stride: int | tuple[int, ...] = 1

    @property
    def every_field(self) -> list[Field]:
        return [field for field in dict.fromkeys([*self.fields.values(), self.label, self.split_by]) if field]


def scan_part(
    files: OpenFiles,
    path: str,
    group: str | None,
    wanted: Wanted,
    *,
    parallel: Mapping[Field, str] | None = None,
    for_group: Callable[[Field], Field] | None = None,
    n_parts: int = _MAX_LISTED_CHUNKS,
    examiner: storage.Examiner | None = None,
) -> Part:
    """On a grid, `n_rows` is still the length of the first sample axis.

    Args:
        parallel: The file of each field that is not in `path`.
        for_group: Puts this group's key into a field's names.
        n_parts: About how many parts the provider has.
        examiner: One that has looked at some of this part's datasets already.
    """
    name, parallel = path if group is None else f"{path}::{group}", parallel or {}
    examiner = examiner or storage.Examiner(files, chunks_to_list(n_parts))
    stamps = tuple(dict.fromkeys(map(examiner.stamp_of, (path, *parallel.values()))))
    if group is None and not any(len(files.file(stamp.path)) for stamp in stamps):
        return Part(name, 0, {}, records.encode({}), stamps=stamps)

    found: dict[Field, FoundField] = {}
    errors: list[DataProviderError] = []
    for field in wanted.every_field:
        try:
            found[field] = find_field(
                examiner, for_group(field) if for_group else field, parallel.get(field, path), group
            )
        except DataProviderError as error:
            errors.append(error)
    if errors:
        raise combined(errors)
    _refuse_unpacking_twice(found.values())

    extent, starts = sampling.extent_of(name, list(found.values()))
    n_rows = extent.lengths[0] if all(extent.lengths) else 0
    for field, each in found.items():
        _refuse_if_hollow(each, n_rows, _MAX_SPARSE_LABELS if field == wanted.label else _MAX_SPARSE_ROWS)
    outputs = {output: found[field] for output, field in wanted.fields.items()}
    examined = [one for each in found.values() for one in each.examined]
    part = Part(
        name,
        n_rows if all(all(each.lengths) for each in found.values()) else 0,
        _field_infos(outputs),
        key=records.encode({}),
        samples=(starts[0].start, starts[0].stop),
        checksum=checksum_of([one for output in sorted(outputs) for one in outputs[output].examined]),
        stamps=tuple(dict.fromkeys([*stamps, *(stamp for one in examined for stamp in one.stamps)])),
        absent=tuple(path for one in examined for path in one.absent),
        reach=sampling.reach_of(wanted.fields.values()),
    )
    if not part.n_rows:
        return part
    _add_storage(files, part, outputs, extent, starts, wanted.stride, n_parts)
    subjects = {repr(output): each for output, each in outputs.items()}
    if label := wanted.label:
        subjects["the label"] = found[label]
        part.labels = labels.labels_of(examiner, part, found[label], parallel.get(label, path), group)
    if wanted.split_by:
        part.split_keys = labels.keys_of(files, part, found[wanted.split_by])
    part.overlapping_cuts = _overlapping_cuts(outputs.values())
    part.meanings = meanings.meanings_of(subjects)
    if wanted.split_by:
        part.meanings |= meanings.of_split_keys(found[wanted.split_by])
    part.open_types = {output: each.openness for output, each in outputs.items() if each.openness}
    part.time_units = _time_units(subjects)
    if part.reach != (0, 0):
        _add_times(part, list(outputs.values()))
    return part


def _time_units(subjects: Mapping[str, FoundField]) -> tuple[TimeUnits, ...]:
    """Whoever asks for the stored numbers of times takes care of their units."""
    all_units = []
    for subject, found in subjects.items():
        if found.field.unpack is False:
            continue
        terms = found.inner["values"].terms if found.inner else found.terms
        for dataset_name, term in zip(found.field.datasets, terms, strict=False):
            name = subject if len(terms) == 1 else f"{subject} ({posixpath.basename(dataset_name)})"
            if units := cf.time_units_of(name, term.dataset):
                all_units.append(units)
    return tuple(all_units)


def _add_times(part: Part, fields: list[FoundField]) -> None:
    """Note the times along the first sample axis, from the first dataset that has a time coordinate there."""
    for found in fields:
        for term in found.terms if found.axes else ():
            if times := cf.times_along(term.dataset, found.axes[0]):
                part.times, part.gaps = times
                return


def _refuse_unpacking_twice(fields: Iterable[FoundField]) -> None:
    """A program that asks for a dataset's scale is likely to apply it, which the default has done already."""
    fields = list(fields)
    scales = [found.field for found in fields if found.field.attribute in SCALING_ATTRIBUTES]
    for scale, found in itertools.product(scales, fields):
        is_same_dataset = scale.dataset in found.field.datasets and scale.file == found.field.file
        if is_same_dataset and found.field.unpack is None and found.packed_terms:
            raise ConfigError(
                f"{found.packed_terms[0].where} comes unpacked, and another field has its {scale.attribute}. To apply "
                "that yourself, give the dataset Field(unpack=False). Otherwise give it Field(unpack=True)."
            )


def _overlapping_cuts(fields: Iterable[FoundField]) -> Rows | None:
    bounds_by_array: dict[object, list[Rows]] = {}
    for found in fields:
        if found.bounds and found.field.is_flat:
            array = (found.field.file, found.field.datasets)
            bounds_by_array.setdefault(array, []).append(found.bounds.numbers)
    return overlaps.overlapping_cuts(bounds_by_array)


def chunks_to_list(n_parts: int) -> int:
    return max(_MIN_LISTED_CHUNKS, _MAX_LISTED_CHUNKS // n_parts)


def checksum_of(datasets: list[storage.Examined]) -> int:
    return zlib.crc32(repr([each.checksum for each in datasets]).encode())


def _refuse_if_hollow(found: FoundField, n_rows: int, most_rows: int) -> None:
    for each in found.examined:
        if each.sparse and (n_rows > most_rows or each.stored.nbytes > _MAX_SPARSE_BYTES):
            raise DataError(f"{storage.declared(each.stored)}, but the file holds next to none of it. Is it damaged?")


def _field_infos(outputs: Mapping[str, FoundField]) -> dict[str, FieldInfo]:
    infos = {}
    for output, found in outputs.items():
        infos[output], field = found.info, found.field
        for term in found.inner["values"].terms if found.inner else found.terms:
            if term.has_missing_numbers:
                categories.refuse_cast_of_missing(term.where, field.dtype)
        if found.info.nbytes > 256 * MIB and found.info.nbytes > machine.memory():
            raise DataError(
                f"{storage.declared(found.examined[0].stored)}. One row of {output!r} would take "
                f"{format_size(found.info.nbytes)}, more than there is memory. Check sample_axis, columns and window."
            )
        if field.pad and all(found.lengths):
            mask = mask_of(View((), found.info.dtype, (), reaches=field.reaches, window_axes=found.window_axes))
            infos[f"{output}_mask"] = FieldInfo(mask.dtype, mask.sample_shape)
    for output, found in outputs.items():
        # The lengths that a writer stored are those that padding adds anyway.
        lengths = outputs.get(f"{output}_length")
        padded = found.row_shape and found.field.ragged != "list"
        if padded and lengths and lengths.field == Field(f"{found.field.dataset}_length"):
            del infos[f"{output}_length"]
    return infos


def _add_storage(
    files: OpenFiles,
    part: Part,
    outputs: Mapping[str, FoundField],
    extent: Extent,
    starts: list[range],
    stride: int | tuple[int, ...],
    n_parts: int,
) -> None:
    """The stored arrays, and the sizes by which the order cuts the part."""
    delivered = {output: found for output, found in outputs.items() if output in part.fields}
    arrays, strides = StoredArrays(delivered, part.stamps, extent), sampling.strides_of(stride, len(starts))
    layout, sizes = arrays.layout, {}
    row_bytes = {output: order_sizes.row_bytes(files, each, (*each.lengths, 1)[0]) for output, each in outputs.items()}
    for output, found in delivered.items():
        array = layout.arrays[name := layout.views[output].terms[0].array]
        if array.rows == "varying" and array.access == "by block" and name not in sizes:
            n_rows, n_places = (*found.lengths, 1)[0], _MAX_NOTED_SIZES // n_parts
            too_large = array.constant and row_bytes[output] > SMALL_CONSTANT
            if not too_large and (
                measured := value_sizes.measure(files, arrays.origins[name], n_rows, row_bytes[output], n_places)
            ):
                sizes[name] = measured
            else:
                layout.arrays[name] = replace(array, access="direct")
    part.key, part.storage = records.encode(arrays.origins), Storage(records.encode(layout), arrays.extents, sizes)

    if extent.on_grid:
        part.grid, part.row_bytes = tiles.grid_of(layout, arrays.origins, extent.lengths, starts, strides)
        return
    part.stride = strides[0]
    # A dataset that is repeated is stored once. With a stride, the stored rows between two starts count as one sample.
    counted = {output: found for output, found in outputs.items() if not (found.terms and extent.repeats(found))}
    part.row_bytes = sum(
        max(row_bytes[output] // found.field.reaches[0].length, -(-row_bytes[output] // part.stride))
        for output, found in counted.items()
    )
    part.chunk_rows = order_sizes.chunk_rows([each for each in outputs.values() if not each.info.varies])
    part.chunk_rows *= -(-order_sizes.least_block_rows(list(outputs.values()), part.stride) // part.chunk_rows)
