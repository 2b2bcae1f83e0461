"""netCDF's dimensions, where they make a variable differ from the HDF5 dataset of its name.

Each dimension is a dataset. If no variable holds its coordinates, that dataset is a stub without
values, and a variable that happens to have the dimension's name is stored under another one.

An unlimited dimension is as long as its longest variable. The dataset of any other variable ends
with its last written value, and netCDF reads fill values from there on.
"""

import posixpath
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import ConfigError, DataError
from dataprovider.formats.hdf5.heap_guard import dimension_scales, read_attribute
from dataprovider.formats.hdf5.open_files import NOT_FOUND, child
from dataprovider.formats.hdf5.stored import StoredDataset
from dataprovider.formats.netcdf import DEFAULT_FILL_VALUES, RENAMED_PREFIX, SCALING_ATTRIBUTES

_STUB_NAME = "This is a netCDF dimension but not a netCDF variable"


def is_stub(node: Any) -> bool:
    """Return whether a dataset stands for a dimension alone."""
    if not isinstance(node, h5py.Dataset) or "NAME" not in node.attrs:
        return False
    name = read_attribute(node, "NAME")
    if isinstance(name, bytes):
        name = name.decode(errors="replace")
    return str(name).startswith(_STUB_NAME)


def name_of_variable(group: Any, name: str, where: str) -> str:
    """Return the stored name of the variable that is called like a stub."""
    folder, last_name = posixpath.split(name)
    stored_name = posixpath.join(folder, RENAMED_PREFIX + last_name)
    if child(group, stored_name) is None:
        raise ConfigError(
            f"{where} is a netCDF dimension without a variable, so it has no values. Leave it "
            "out. make_file_index=True gives the position of each sample."
        )
    return stored_name


class UnlimitedDimensions:
    """Finds the length of each unlimited dimension once, since that opens all of its variables."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[str, str], int] = {}

    def shape_of(self, path: str, dataset: Any) -> tuple[int, ...]:
        """Return the shape that netCDF gives a chunked dataset in the file at `path`."""
        shape = list(dataset.shape)
        if not h5py.h5a.get_num_attrs(dataset.id):
            return tuple(shape)
        for axis, most in enumerate(dataset.maxshape):
            if most is not None:
                continue
            dimension = _dimension_of(dataset, axis)
            if dimension is None:
                continue
            key = (path, dimension.name)
            if key not in self._lengths:
                self._lengths[key] = _length_of(dimension)
            shape[axis] = max(shape[axis], self._lengths[key])
        return tuple(shape)


def _dimension_of(dataset: Any, axis: int) -> Any:
    """Return an axis's dimension if netCDF wrote it. Other programs' scales bind no lengths."""
    if axis == 0 and dataset.is_scale and not is_stub(dataset):
        dimension = dataset
    elif "DIMENSION_LIST" in dataset.attrs:
        try:
            dimension = dimension_scales(dataset)[axis][0]
        except (IndexError, *NOT_FOUND):
            return None  # A dataset that was copied without its dimensions still refers to them.
    else:
        return None
    file_attributes = dataset.file.attrs
    is_netcdf = "_NCProperties" in file_attributes or "_nc3_strict" in file_attributes
    if is_netcdf or "_Netcdf4Dimid" in dimension.attrs or is_stub(dimension):
        return dimension
    return None


def _length_of(dimension: Any) -> int:
    lengths = [0 if is_stub(dimension) else dimension.shape[0]]
    for reference, axis in dimension.attrs.get("REFERENCE_LIST", ()):
        with suppress(IndexError, *NOT_FOUND):  # The variable may have been deleted.
            lengths.append(dimension.file[reference].shape[axis])
    return int(max(lengths))


def fill_up(stored: StoredDataset, dataset: Any, shape: tuple[int, ...]) -> None:
    """Give a variable the shape of its dimensions, if it is shorter than those."""
    if shape == dataset.shape:
        return
    if dataset.dtype.hasobject or dataset.dtype.shape:
        raise DataError(
            f"{stored.where} was written only up to the shape {dataset.shape}, and its netCDF "
            f"dimensions have {shape}. Values of its type cannot be filled in. Write the rest, or "
            "copy the file with `nccopy`."
        )
    stored.written_shape = stored.shape
    stored.shape = shape
    stored.filling = np.array(_fill_value_of(dataset), dataset.dtype).tobytes()
    stored.read_path = "h5py"
    stored.chunk_list = None


def _fill_value_of(dataset: Any) -> Any:
    """Return what netCDF reads past the end, even of a variable that has filling turned off."""
    if "_FillValue" in dataset.attrs:
        return np.ravel(dataset.attrs["_FillValue"])[0]
    return DEFAULT_FILL_VALUES.get(dataset.dtype.str[1:], dataset.fillvalue)


def fills_with_default_integer(stored: StoredDataset, dataset: Any) -> bool:
    """Return whether netCDF chose the value for the unwritten parts of a plain integer variable.

    That number, such as -32767, would be taken for data. Floats and packed integers come as NaN.
    """
    if stored.dtype.kind not in "iu" or "DIMENSION_LIST" not in dataset.attrs:
        return False
    if any(name in dataset.attrs for name in ("_FillValue", *SCALING_ATTRIBUTES)):
        return False
    if stored.written_shape is not None:
        return True
    return bool(dataset.fillvalue == DEFAULT_FILL_VALUES.get(stored.dtype.str[1:]))


def cut_to_extent(stored: StoredDataset, boxes: Rows | None) -> Rows:
    """Return the written boxes of a short variable, without what lies past its end."""
    extent = np.array(stored.written_shape)
    if boxes is None:
        boxes = np.array([[np.zeros_like(extent), extent]])
    boxes = np.minimum(boxes, extent)
    is_not_empty = (boxes[:, 0] < boxes[:, 1]).all(axis=1)
    return np.compress(is_not_empty, boxes, axis=0)
