"""One file or group as a part: its fields, its stored arrays, its samples and its labels."""

import itertools
import posixpath
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from dataprovider import machine
from dataprovider.array_types import Rows
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined
from dataprovider.formats.netcdf import SCALING_ATTRIBUTES
from dataprovider.memory import records
from dataprovider.samples import overlaps
from dataprovider.samples.conventions import categories, cf
from dataprovider.samples.field import Field
from dataprovider.samples.origins import read as origins
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.part import FieldInfo, Part
from dataprovider.samples.planning import defaults, labels, meanings, order_sizes, sampling, tiles, value_sizes
from dataprovider.samples.planning.examiner import Examiner, declared
from dataprovider.samples.planning.fields import FoundField
from dataprovider.samples.planning.stored_arrays import (
    SMALL_CONSTANT,
    Extent,
    StoredArrays,
    add_flat_arrays,
    add_presence,
)
from dataprovider.samples.regions import Region
from dataprovider.samples.rounding import RoundingError
from dataprovider.samples.stored import Storage, View, mask_of
from dataprovider.samples.times import Times, TimeUnits
from dataprovider.sizes import MIB, TIB, format_size

# A file that holds next to nothing is believed up to here.
_MAX_SPARSE_ROWS, _MAX_SPARSE_BYTES, _MAX_SPARSE_LABELS = 1 << 32, 4 * TIB, 1 << 27
_MAX_NOTED_SIZES = 1 << 18  # All parts share these, which bounds the memory of a scan.
_MAX_CHECKED_BYTES = 16 * MIB  # of each array, over all parts, that the scan checks for rounding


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
    examiner: Examiner,
    path: str,
    group: str | None,
    wanted: Wanted,
    *,
    parallel: Mapping[Field, str] | None = None,
    for_group: Callable[[Field], Field] | None = None,
) -> Part:
    """On a grid, `n_rows` is still the length of the first sample axis.

    Args:
        parallel: The file of each field that is not in `path`.
        for_group: Puts this group's key into a field's names.
    """
    name, parallel = path if group is None else f"{path}::{group}", parallel or {}
    context = examiner.context
    stamps = tuple(dict.fromkeys(map(examiner.stamp_of, (path, *parallel.values()))))
    if group is None and all(examiner.root(file).is_empty() for file in (path, *parallel.values())):
        return Part(name, 0, {}, records.encode({}), stamps=stamps)

    found: dict[Field, FoundField] = {}
    errors: list[DataProviderError] = []
    for field in wanted.every_field:
        try:
            found[field] = defaults.find_field(
                examiner, for_group(field) if for_group else field, parallel.get(field, path), group
            )
        except DataProviderError as error:
            errors.append(error)
    if errors:
        raise combined(errors)
    _refuse_unpacking_twice(found.values())
    found = defaults.with_lengths_of_others(name, found)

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
        checksum=checksum_of([one.checksum for output in sorted(outputs) for one in outputs[output].examined]),
        stamps=tuple(dict.fromkeys([*stamps, *(stamp for one in examined for stamp in one.stamps)])),
        absent=tuple(path for one in examined for path in one.absent),
        reach=sampling.reach_of(wanted.fields.values()),
    )
    if not part.n_rows:
        return part
    _add_storage(context, part, outputs, extent, starts, wanted.stride)
    subjects = {repr(output): each for output, each in outputs.items()}
    if label := wanted.label:
        subjects["the label"] = found[label]
        part.labels = labels.labels_of(examiner, part, found[label], parallel.get(label, path), group)
    if wanted.split_by:
        part.split_keys = labels.keys_of(context, part, found[wanted.split_by])
    part.overlapping_cuts = _overlapping_cuts(each.real for each in outputs.values())
    part.unwritten = tuple(rows for each in found.values() for rows in defaults.unwritten_rows(each))
    part.lacks = _lacks(wanted, found)
    # Where some columns are lacking, the others were found by their names, and so need not be compared.
    whole = {subject: each.real for subject, each in subjects.items() if each.row == each.real.row}
    part.meanings = meanings.meanings_of(whole)
    if wanted.split_by:
        part.meanings |= meanings.of_split_keys(found[wanted.split_by].real)
    part.open_types = {output: each.open_type for output, each in outputs.items() if each.open_type}
    part.time_units = _time_units(subjects)
    _add_times(part, list(outputs.values()))
    return part


def _lacks(wanted: Wanted, fields: Mapping[Field, FoundField]) -> dict[str, str]:
    """As in `Part`. A field with a dtype may be lacking everywhere."""
    lacks = {}
    for name, field in [*wanted.fields.items(), ("label=", wanted.label), ("split_by=", wanted.split_by)]:
        stand_in = fields[field].stand_in if field and field.dtype is None else None
        if stand_in and stand_in.real is None:
            lacks[name] = stand_in.lack
    return lacks


def _time_units(subjects: Mapping[str, FoundField]) -> tuple[TimeUnits, ...]:
    """Whoever asks for the stored numbers of times takes care of their units."""
    all_units = []
    for subject, found in subjects.items():
        if found.field.unpack is False:
            continue
        for dataset_name, term in zip(found.real.field.datasets, found.value_terms, strict=False):
            name = (
                subject if isinstance(found.field.dataset, str) else f"{subject} ({posixpath.basename(dataset_name)})"
            )
            if units := cf.time_units_of(name, term.dataset):
                all_units.append(units)
    return tuple(all_units)


def _add_times(part: Part, fields: list[FoundField]) -> None:
    """Note the times of the stored rows, if samples reach along them, and so might cross a gap."""
    if part.reach != (0, 0) and (times := _times_along(0, fields)):
        part.times, part.gaps = times
    moving_axes = {axis for found in fields for axis, reach in enumerate(found.field.reaches) if reach.moves}
    for axis in sorted(moving_axes - {0}):
        if (times := _times_along(axis, fields)) and (gaps := times[1]):
            raise DataError(
                f"{part.name} has a gap in its times before row {gaps[0]:,}, and samples would cross it. List the axis "
                "of time first in sample_axis, so that those samples are left out."
            )


def _times_along(sample_axis: int, fields: list[FoundField]) -> tuple[Times, tuple[int, ...]] | None:
    """Look at the first dataset that has a time coordinate on this sample axis."""
    for found in fields:
        if sample_axis >= len(found.axes):
            continue
        for term in found.real.terms:
            if times := cf.times_along(term.dataset, found.axes_in(term)[sample_axis], found.lengths[sample_axis]):
                return times
    return None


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


def checksum_of(checksums: list[int]) -> int:
    """Combine the checksums of a part's datasets."""
    return zlib.crc32(repr(checksums).encode())


def _refuse_if_hollow(found: FoundField, n_rows: int, most_rows: int) -> None:
    for each in found.examined:
        if each.is_hollow and (n_rows > most_rows or each.info.nbytes > _MAX_SPARSE_BYTES):
            raise DataError(f"{declared(each.info)}, but the file holds next to none of it. Is it damaged?")


def _field_infos(outputs: Mapping[str, FoundField]) -> dict[str, FieldInfo]:
    infos = {}
    for output, found in outputs.items():
        infos[output], field = found.info, found.field
        for term in found.value_terms:
            if term.has_missing_numbers:
                categories.refuse_cast_of_missing(term.where, field.dtype)
        if found.info.nbytes > 256 * MIB and found.info.nbytes > machine.memory():
            raise DataError(
                f"{declared(found.examined[0].info)}. One row of {output!r} would take "
                f"{format_size(found.info.nbytes)}, more than there is memory. Check sample_axis, columns and window."
            )
        if field.pad and all(found.lengths):
            mask = mask_of(View((), found.info.dtype, (), reaches=field.reaches, window_axes=found.window_axes))
            infos[f"{output}_mask"] = FieldInfo(mask.dtype, mask.sample_shape)
        if field.default is not None:
            infos[f"{output}_present"] = FieldInfo(np.dtype(bool))
    for output, found in outputs.items():
        # The lengths that a writer stored are those that padding adds anyway.
        lengths = outputs.get(f"{output}_length")
        padded = found.row_shape and found.field.ragged != "list"
        if padded and lengths and lengths.field == Field(f"{found.field.dataset}_length"):
            del infos[f"{output}_length"]
    return infos


def _add_storage(
    context: ReadContext,
    part: Part,
    outputs: Mapping[str, FoundField],
    extent: Extent,
    starts: list[range],
    stride: int | tuple[int, ...],
) -> None:
    """The stored arrays, and the sizes by which the order cuts the part."""
    n_parts = context.format.n_parts
    delivered = {output: found for output, found in outputs.items() if output in part.fields}
    arrays, strides = (
        StoredArrays(context.format, delivered, part.stamps, extent),
        sampling.strides_of(stride, len(starts)),
    )
    layout, sizes = arrays.layout, {}
    row_bytes = {
        output: order_sizes.row_bytes(context, each, (*each.lengths, 1)[0]) for output, each in outputs.items()
    }
    for output, found in delivered.items():
        array = layout.arrays[name := layout.views[output].terms[0].array]
        if array.rows == "varying" and array.access == "by block" and name not in sizes:
            n_rows, n_places = (*found.lengths, 1)[0], _MAX_NOTED_SIZES // n_parts
            too_large = array.constant and row_bytes[output] > SMALL_CONSTANT
            if not too_large and (
                measured := value_sizes.measure(
                    context.format, arrays.origins[name], n_rows, row_bytes[output], n_places
                )
            ):
                sizes[name] = measured
            else:
                layout.arrays[name] = replace(array, access="direct")
    for output, found in delivered.items():
        if found.field.default is not None:
            stand_in_rows = found.stand_in.rows if found.stand_in else Region.uniform(False, len(found.field.reaches))
            add_presence(layout, arrays.origins, output, found.field, ~stand_in_rows, extent.on_grid)
    cuts = add_flat_arrays(layout, arrays.origins, part.name)
    _look_for_rounding(context, arrays, _MAX_CHECKED_BYTES // n_parts)
    part.key = records.encode(arrays.origins)
    part.storage = Storage(records.encode(layout), arrays.extents, sizes, cuts)

    if extent.on_grid:
        part.grid, part.row_bytes = tiles.grid_of(layout, arrays.origins, extent.lengths, starts, strides)
        return
    part.stride = strides[0]
    # A dataset that is repeated is stored once. With a stride, the stored rows between two starts count as one sample.
    counted = {output: found for output, found in outputs.items() if not (found.real.terms and extent.repeats(found))}
    part.row_bytes = sum(
        max(row_bytes[output] // found.field.reaches[0].length, -(-row_bytes[output] // part.stride))
        for output, found in counted.items()
    )
    part.chunk_rows = order_sizes.chunk_rows([each for each in outputs.values() if not each.info.varies])
    part.chunk_rows *= -(
        -order_sizes.least_block_rows([each.real for each in outputs.values()], part.stride) // part.chunk_rows
    )


def _look_for_rounding(context: ReadContext, arrays: StoredArrays, most_bytes: int) -> None:
    """Read the first rows of each array that may have values which would be rounded. Readers check all the others."""
    for name, origin in arrays.origins.items():
        array = arrays.layout.arrays[name]
        if not origin.unrounded or array.rows != "fixed" or origin.dataset is None or origin.axis is None:
            continue
        n_rows = min(origin.dataset.shape[origin.axis], max(1, most_bytes // max(1, array.nbytes)))
        dtype, row_shape = array.kept_row
        try:
            origins.read_rows(context, origin, range(n_rows), np.empty((n_rows, *row_shape), dtype))
        except RoundingError as error:
            raise DataError(str(error)) from None
        except DataError:
            continue  # damaged rows are reported when a batch needs them
