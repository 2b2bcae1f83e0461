"""The attributes by which `H5Writer` marks its files, and the shape of rows that it stored flat."""

import numpy as np

from dataprovider.errors import DataError
from dataprovider.formats.nodes import Dataset

FORMAT = 1
FORMAT_ATTRIBUTE = "dataprovider_format"  # of the file
# of each ragged dataset, with -1 for an axis that varies
SHAPE_ATTRIBUTE = "dataprovider_row_shape"


def row_shape_of(dataset: Dataset) -> tuple[int, ...] | None:
    """Return the shape that a dataset's flat rows stand for, or None unless `H5Writer` wrote it."""
    if SHAPE_ATTRIBUTE not in dataset.attrs:
        return None
    root = dataset.parent
    while root.stored_name != "/":
        root = root.parent
    version = root.attrs.get(FORMAT_ATTRIBUTE, FORMAT)
    if version > FORMAT:
        raise DataError(
            f"{dataset.path} has format version {version}, and this release reads {FORMAT}. "
            "Upgrade it."
        )
    return tuple(np.ravel(dataset.attrs[SHAPE_ATTRIBUTE]).tolist())


def shapes_of(dataset: Dataset) -> Dataset:
    """Return the dataset of shapes that lies beside rows which vary on several axes."""
    name = f"{dataset.stored_name}_length"
    shapes = dataset.parent.child(name.rpartition("/")[2])
    if not isinstance(shapes, Dataset):
        raise DataError(
            f"{dataset.where} needs the shapes of its rows in {name!r}. "
            "Copy that dataset along with it."
        )
    return shapes
