"""Where a file keeps what the CF conventions need: a variable's attributes, and its times."""

import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.formats.nodes import Dataset
from dataprovider.samples import clocks, packing, times
from dataprovider.samples.conventions import names
from dataprovider.samples.field import Field

_NO_SCALING = (1, 0)
_UNITS_OF_NUMPY = {"M": "seconds since 1970-01-01", "m": "seconds"}


def packing_attributes(dataset: Dataset) -> dict[str, Any]:
    """Return those of a dataset's attributes that tell how to unpack it."""
    if not dataset.attrs:
        return {}
    attributes = {name: names.attribute(dataset, name) for name in packing.ATTRIBUTES}
    return {name: value for name, value in attributes.items() if value is not None}


def packing_of(
    field: Field, dataset: Dataset, attributes: dict[str, Any]
) -> packing.Packing | None:
    """Return how `field` unpacks a dataset that has these `packing_attributes`."""
    return packing.packing_of(
        dataset.where,
        field,
        dataset.dtype,
        attributes,
        dataset.netcdf_fill_value,
        dataset.has_netcdf_defaults,
    )


def time_units_of(subject: str, dataset: Dataset) -> times.TimeUnits | None:
    """Return what the numbers of a dataset count, if they are times or durations."""
    if not dataset.attrs:
        return None
    variable = _bounded_by(dataset) or dataset
    return times.units_of(subject, _text(variable, "units"), _text(variable, "calendar"))


def misread_source(virtual: Dataset) -> str | None:
    """Describe the first source whose numbers would take on another meaning in a virtual dataset.

    A virtual dataset passes on the stored numbers of a source, but none of its attributes.
    """
    first_units = None
    for number, source in enumerate(virtual.sources()):
        if number == 0:
            first_units = time_units_of("", virtual)
        if problem_below := misread_source(source):
            return problem_below
        where = f"{source.name!r} in {source.path}"
        scaling = _scaling_of(source)
        if scaling != _NO_SCALING and scaling != _scaling_of(virtual):
            return f"{where} is packed with a scale_factor or add_offset of its own"
        units = time_units_of("", source)
        if units and first_units and units.meaning != first_units.meaning:
            return f"{where} has times in {units.spelling}, beside others in {first_units.spelling}"
        first_units = first_units or units
    return None


def _scaling_of(dataset: Dataset) -> tuple[Any, ...]:
    """Return the scale and the offset."""
    attributes = packing_attributes(dataset)
    scale = np.ravel(attributes.get("scale_factor", 1)).tolist()
    offset = np.ravel(attributes.get("add_offset", 0)).tolist()
    return (*scale, *offset)


def times_along(
    dataset: Dataset, axis: int, n_rows: int
) -> tuple[times.Times, tuple[int, ...]] | None:
    """Return `times.look_at` for the time coordinate of one axis of a dataset, if it has one."""
    timed = _time_coordinate(dataset, axis)
    if timed is None:
        return None
    coordinate, clock = timed
    numbers = coordinate.read(range(n_rows))
    if numbers.dtype.kind in "mM":
        numbers = _as_seconds(numbers)
    stored_type = numbers.dtype
    if how := packing_of(Field(coordinate.name), coordinate, packing_attributes(coordinate)):
        unpacked = np.empty(len(numbers))
        how.unpack(numbers, unpacked)
        numbers = unpacked
        if how.is_scaled:
            stored_type = unpacked.dtype
    if len(numbers) < n_rows:  # The last times were never written.
        numbers = np.append(numbers, np.full(n_rows - len(numbers), np.nan))
    return times.look_at(clock, numbers, stored_type)


def _as_seconds(values: Array) -> Array:
    """Return NumPy's dates or durations in the `_UNITS_OF_NUMPY`, with NaN for NaT."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    elif np.datetime_data(values.dtype)[0] in ("Y", "M"):
        values = values.astype("m8[s]")
    seconds: Array = values / np.timedelta64(1, "s")
    return seconds


def _time_coordinate(dataset: Dataset, axis: int) -> tuple[Dataset, clocks.Clock] | None:
    """Return a coordinate of dates with its clock, or the dimension's own if it has durations."""
    of_dimension = dataset.coordinates(axis)
    elapsed = None
    for coordinate in [*of_dimension, *_auxiliary_coordinates(dataset, axis)]:
        if coordinate.dtype.kind not in "iufmM" or coordinate.ndim != 1 or not coordinate.size:
            continue
        units = _UNITS_OF_NUMPY.get(coordinate.dtype.kind) or _text(coordinate, "units")
        if clock := clocks.clock_of(units, _text(coordinate, "calendar")):
            return coordinate, clock
        # Other durations along a dimension, such as each image's exposure, do not tell when a row
        # was.
        if coordinate in of_dimension and (stopwatch := clocks.stopwatch_of(units)):
            elapsed = coordinate, stopwatch
    return elapsed


def _text(dataset: Dataset, name: str) -> str | None:
    """netCDF stores a text attribute as one string, or as an array of one."""
    value = names.attribute(dataset, name)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "SO":
        return names.as_names(value)[0]
    return value if isinstance(value, str) else None


def _auxiliary_coordinates(dataset: Dataset, axis: int) -> Iterator[Dataset]:
    """Yield those of the variables in the attribute `coordinates` that run along this one axis."""
    listed = (_text(dataset, "coordinates") or "").split()
    dimension = dataset.dimension_names[axis : axis + 1] if listed else ()
    if not any(dimension):
        return
    for name in listed:
        variable = dataset.parent.child(name)
        if isinstance(variable, Dataset) and variable.dimension_names == dimension:
            yield variable


def _bounded_by(dataset: Dataset) -> Dataset | None:
    """A variable of bounds, such as `time_bnds`, counts in the units of the coordinate that names
    it.
    """
    if dataset.shape[1:] != (2,) or "units" in dataset.attrs:
        return None
    last_name = posixpath.basename(dataset.stored_name)
    for coordinate in [*dataset.coordinates(0), *_auxiliary_coordinates(dataset, 0)]:
        if _text(coordinate, "bounds") == last_name:
            return coordinate
    return None
