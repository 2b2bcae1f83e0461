"""netCDF's dimensions, where they make a variable differ from the HDF5 dataset of its name.

Each dimension is a dataset. If no variable holds its coordinates, that dataset is a stub without
values, and a variable that happens to have the dimension's name is stored under another one.
"""

import posixpath
from typing import Any

import h5py

from dataprovider.errors import ConfigError
from dataprovider.sources.hdf5.open_files import OpenFiles, child, find
from dataprovider.sources.hdf5.scanning import names

RENAMED_PREFIX = "_nc4_non_coord_"
_STUB_NAME = "This is a netCDF dimension but not a netCDF variable"


def is_stub(node: Any) -> bool:
    """Return whether a dataset stands for a dimension alone."""
    return isinstance(node, h5py.Dataset) and str(names.attribute(node, "NAME")).startswith(_STUB_NAME)


def find_variable(files: OpenFiles, path: str, name: str) -> tuple[str, Any]:
    """Return the stored name and the dataset or group of what a user calls `name`."""
    node = find(files, path, name)
    if not is_stub(node):
        return name, node
    folder, last_name = posixpath.split(name)
    stored_name = posixpath.join(folder, RENAMED_PREFIX + last_name)
    variable = child(files.file(path), stored_name)
    if variable is None:
        raise ConfigError(
            f"{path}: {name!r} is a netCDF dimension without a variable, so it has no values. Leave it "
            "out. make_file_index=True gives the position of each sample."
        )
    return stored_name, variable
