"""Give a part its stored arrays and views, and the sizes by which the order cuts it."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from dataprovider.errors import DataError
from dataprovider.formats.format import Format
from dataprovider.memory import records
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.origins.read import read_rows
from dataprovider.samples.part import Part
from dataprovider.samples.planning import order_sizes, sampling, tiles, value_sizes
from dataprovider.samples.planning.fields import ScannedField
from dataprovider.samples.planning.stored_arrays import (
    SMALL_CONSTANT,
    StoredArrays,
    add_flat_arrays,
    add_presence,
)
from dataprovider.samples.regions import Region
from dataprovider.samples.rounding import RoundingError
from dataprovider.samples.stored import Storage
from dataprovider.sizes import MIB

# All parts share these, which bounds the time and the memory of a scan.
_MAX_NOTED_SIZES = 1 << 18
_MAX_CHECKED_BYTES = 16 * MIB  # of each array that the scan checks for rounding


def add_storage(
    context: ReadContext,
    part: Part,
    outputs: Mapping[str, ScannedField],
    shape: sampling.PartShape,
    starts: list[range],
    stride: int | tuple[int, ...],
) -> None:
    """Fill in the part's `key`, its `storage`, and the numbers that the order needs."""
    format = context.format
    strides = sampling.strides_of(stride, len(starts))
    delivered = {output: scanned for output, scanned in outputs.items() if output in part.fields}
    arrays = StoredArrays(format, delivered, part.stamps, shape)
    sample_bytes = {
        output: order_sizes.sample_bytes(context, scanned) for output, scanned in outputs.items()
    }

    sizes = _measure_varying_arrays(format, arrays, delivered, sample_bytes)
    for output, scanned in delivered.items():
        if scanned.field.default is not None:
            add_presence(
                arrays.layout,
                arrays.origins,
                output,
                scanned.field,
                _real_rows(scanned),
                shape.on_grid,
                part.segments,
            )
    cuts = add_flat_arrays(arrays.layout, arrays.origins, part.name)
    _look_for_rounding(context, arrays)
    part.key = records.encode(arrays.origins)
    part.storage = Storage(records.encode(arrays.layout), arrays.extents, sizes, cuts)

    if shape.on_grid:
        part.grid, part.row_bytes = tiles.grid_of(
            arrays.layout, arrays.origins, shape.lengths, starts, strides
        )
    else:
        part.stride = strides[0]
        part.row_bytes = order_sizes.row_bytes(outputs, sample_bytes, shape, part.stride)
        part.chunk_rows = order_sizes.block_unit(list(outputs.values()), part.stride)


def _real_rows(scanned: ScannedField) -> Region:
    """Return the stored rows of a field with a default that are not all stand-in."""
    if scanned.stand_in:
        return ~scanned.stand_in.rows
    return Region.uniform(True, len(scanned.field.reaches))


def _measure_varying_arrays(
    format: Format,
    arrays: StoredArrays,
    fields: Mapping[str, ScannedField],
    sample_bytes: Mapping[str, int],
) -> dict[str, bytes]:
    """Return `Storage.sizes`. An array that cannot be measured is taken out of the cache."""
    sizes: dict[str, bytes] = {}
    n_totals = _MAX_NOTED_SIZES // format.n_parts
    for output, scanned in fields.items():
        name = arrays.layout.views[output].terms[0].array
        array = arrays.layout.arrays[name]
        if array.rows != "varying" or array.access != "by block" or name in sizes:
            continue
        measured = None
        if not (array.constant and sample_bytes[output] > SMALL_CONSTANT):
            measured = value_sizes.measure(
                format, arrays.origins[name], scanned.n_rows, sample_bytes[output], n_totals
            )
        if measured:
            sizes[name] = measured
        else:
            arrays.layout.arrays[name] = replace(array, access="direct")
    return sizes


def _look_for_rounding(context: ReadContext, arrays: StoredArrays) -> None:
    """Read the first rows of each array whose values might be rounded.

    Readers check all the others.
    """
    most_bytes = _MAX_CHECKED_BYTES // context.format.n_parts
    for name, origin in arrays.origins.items():
        array = arrays.layout.arrays[name]
        if (
            not origin.unrounded
            or array.rows != "fixed"
            or origin.dataset is None
            or origin.axis is None
        ):
            continue
        most_rows = max(1, most_bytes // max(1, array.nbytes))
        n_rows = min(origin.dataset.shape[origin.axis], most_rows)
        dtype, row_shape = array.kept_row
        try:
            read_rows(context, origin, range(n_rows), np.empty((n_rows, *row_shape), dtype))
        except RoundingError as error:
            raise DataError(str(error)) from None
        except DataError:
            continue  # Damaged rows are reported when a batch needs them.
