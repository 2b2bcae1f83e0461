"""Where an HDF5 file keeps what the CF conventions need: a variable's attributes, and its time coordinate."""

from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from dataprovider.samples import clocks, packing, times
from dataprovider.samples.field import Field
from dataprovider.sources.hdf5.heap_guard import dimension_scales
from dataprovider.sources.hdf5.open_files import child
from dataprovider.sources.hdf5.scanning import names

_NO_SCALING = (1, 0)


def packing_attributes(dataset: Any) -> dict[str, Any]:
    """Return those of a dataset's attributes that tell how to unpack it."""
    if not h5py.h5a.get_num_attrs(dataset.id):
        return {}
    attributes = {name: names.attribute(dataset, name) for name in packing.ATTRIBUTES}
    return {name: value for name, value in attributes.items() if value is not None}


def packing_of(where: str, field: Field, dataset: Any, attributes: dict[str, Any]) -> packing.Packing | None:
    """Return how `field` unpacks a dataset that has these `packing_attributes`."""
    dtype = dataset.dtype.base
    fill_value = None
    # Older netCDF files can be told only by their fill value. Each of their variables has its dimensions.
    if dataset.dtype.kind == "f" and h5py.h5a.exists(dataset.id, b"DIMENSION_LIST"):
        fill_value = dataset.fillvalue
    return packing.packing_of(where, field, dtype, attributes, fill_value)


def time_units_of(subject: str, dataset: Any) -> times.TimeUnits | None:
    """Return what the numbers of a dataset count, if they are times or durations."""
    if not h5py.h5a.get_num_attrs(dataset.id):
        return None
    variable = _bounded_by(dataset) or dataset
    return times.units_of(subject, _text(variable, "units"), _text(variable, "calendar"))


def misread_source(virtual: Any, sources: Iterable[tuple[str, Any]]) -> str | None:
    """Describe the first source whose numbers would take on another meaning in a virtual dataset, if there is one.

    HDF5 passes on the stored numbers of a source, but none of its attributes.

    Args:
        sources: Each dataset, with what a message calls it.
    """
    own_scaling = _scaling_of(virtual)
    first_units = time_units_of("", virtual)
    for where, source in sources:
        if _scaling_of(source) not in (_NO_SCALING, own_scaling):
            return f"{where} is packed with a scale_factor or add_offset of its own"
        units = time_units_of("", source)
        if units and first_units and units.meaning != first_units.meaning:
            return f"{where} has times in {units.spelling}, beside others in {first_units.spelling}"
        first_units = first_units or units
    return None


def _scaling_of(dataset: Any) -> tuple[Any, ...]:
    """Return the scale and the offset."""
    attributes = packing_attributes(dataset)
    scale = np.ravel(attributes.get("scale_factor", 1)).tolist()
    offset = np.ravel(attributes.get("add_offset", 0)).tolist()
    return (*scale, *offset)


def times_along(dataset: Any, axis: int, n_rows: int) -> tuple[times.Times, tuple[int, ...]] | None:
    """Look at the time coordinate of one axis of a dataset, if it has one. The result is that of `times.look_at`."""
    timed = _time_coordinate(dataset, axis)
    if timed is None:
        return None
    coordinate, clock = timed
    numbers = coordinate[:n_rows]
    stored_type = coordinate.dtype
    where = f"{coordinate.file.filename}: {coordinate.name!r}"
    if how := packing_of(where, Field(coordinate.name), coordinate, packing_attributes(coordinate)):
        unpacked = np.empty(len(numbers))
        how.unpack(numbers, unpacked)
        numbers = unpacked
        if how.is_scaled:
            stored_type = unpacked.dtype
    if len(numbers) < n_rows:  # the last times were never written
        numbers = np.append(numbers, np.full(n_rows - len(numbers), np.nan))
    return times.look_at(clock, numbers, stored_type)


def _time_coordinate(dataset: Any, axis: int) -> tuple[Any, clocks.Clock] | None:
    """Return a coordinate of dates with its clock, or else the dimension's own coordinate if that has durations."""
    elapsed = None
    for coordinate in _coordinates(dataset, axis):
        units = _text(coordinate, "units")
        if coordinate.dtype.kind not in "iuf" or coordinate.ndim != 1 or not coordinate.size:
            continue
        if clock := clocks.clock_of(units, _text(coordinate, "calendar")):
            return coordinate, clock
        # Other durations along a dimension, such as each image's exposure, do not tell when a row was.
        if coordinate.is_scale and (stopwatch := clocks.stopwatch_of(units)):
            elapsed = coordinate, stopwatch
    return elapsed


def _text(dataset: Any, name: str) -> str | None:
    """netCDF stores a text attribute as one string, or as an array of one."""
    value = names.attribute(dataset, name)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "SO":
        return names.as_names(value)[0]
    return value if isinstance(value, str) else None


def _coordinates(dataset: Any, axis: int) -> Iterator[Any]:
    if axis >= dataset.ndim or not h5py.h5a.get_num_attrs(dataset.id):
        return
    if dataset.is_scale and axis == 0:
        yield dataset
    elif h5py.h5a.exists(dataset.id, b"DIMENSION_LIST"):
        try:
            scales = dimension_scales(dataset)[axis].values()
        except (RuntimeError, OSError, KeyError, ValueError):
            return  # a dataset that was copied without its coordinates still refers to them
        yield from scales
        yield from _auxiliary_coordinates(dataset, scales)


def _auxiliary_coordinates(dataset: Any, scales: list[Any]) -> Iterator[Any]:
    """Yield those of the variables in the attribute `coordinates` that run along this one dimension."""
    for name in (_text(dataset, "coordinates") or "").split():
        variable = child(dataset.parent, name)
        if not isinstance(variable, h5py.Dataset) or variable.ndim != 1 or variable.is_scale:
            continue
        if any(h5py.h5ds.is_attached(variable.id, scale.id, 0) for scale in scales):
            yield variable


def _bounded_by(dataset: Any) -> Any:
    """A variable of bounds, such as `time_bnds`, counts in the units of the coordinate that names it."""
    if dataset.ndim != 2 or dataset.shape[1] != 2 or h5py.h5a.exists(dataset.id, b"units"):
        return None
    own_name = dataset.name.rpartition("/")[2]
    for coordinate in _coordinates(dataset, 0):
        if _text(coordinate, "bounds") == own_name:
            return coordinate
    return None
