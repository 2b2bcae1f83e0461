"""Read rows of a dataset whose values vary in length: strings, or sequences of numbers."""

import json
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.formats.info import element_of
from dataprovider.formats.inline import reader_of
from dataprovider.samples import values
from dataprovider.samples.origins.origin import Origin
from dataprovider.samples.origins.rows import read_kept
from dataprovider.samples.stored import FlatRows


def read_varying(format: Format, origin: Origin, rows: Rows | range) -> list[Any]:
    """Return each row as a `str`, or as an array of its own in native byte order."""
    assert origin.dataset is not None
    element = element_of(origin.dataset.dtype)
    distinct, places = np.unique(rows, return_inverse=True)
    objects = _read_objects(format, origin, rows if isinstance(rows, range) else distinct)
    stored_rows = [objects[place] for place in places.tolist()]
    if element is not None:
        native_type = values.delivered(element.base)
        delivered = [row.astype(native_type) for row in stored_rows]
    elif origin.row_shape:  # `H5Writer` stores ragged lists of text as JSON.
        delivered = [np.array(json.loads(row), str) for row in stored_rows]
    else:
        return [values.text(row) for row in stored_rows]

    if origin.row_shape is None:
        return delivered
    shapes = _read_shapes(format, origin, rows)
    if shapes is None:
        return [row.reshape(origin.row_shape) for row in delivered]
    return [row.reshape(shape) for row, shape in zip(delivered, shapes.tolist(), strict=True)]


def read_flat(format: Format, origin: Origin, rows: range) -> FlatRows:
    """Return rows end to end: text as UTF-8, and numbers in native byte order."""
    dataset = origin.dataset
    assert dataset is not None
    element = element_of(dataset.dtype)
    shapes = _read_shapes(format, origin, rows)
    with reads.naming_rows(format, dataset, rows):
        end_to_end = reader_of(format, dataset).read_end_to_end(
            dataset, rows_of_dataset(origin, rows)
        )
    if end_to_end is not None:
        data, sizes = end_to_end
        if element is not None:
            data = data.view(element).astype(values.delivered(element), copy=False).view(np.uint8)
        return FlatRows(data, sizes, shapes)

    pieces = []
    for value in _read_objects(format, origin, rows).ravel().tolist():
        if element is not None:
            value = value.astype(values.delivered(element.base), copy=False).tobytes()
        elif isinstance(value, str):
            value = values.encoded(value)
        pieces.append(value)
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
    return FlatRows(np.frombuffer(b"".join(pieces), np.uint8), sizes, shapes)


def can_locate(format: Format, origin: Origin) -> bool:
    """Return whether each row is one value, which lies in a file just as `read_flat` gives it."""
    dataset = origin.dataset
    if dataset is None or len(dataset.shape) != 1 or origin.axis != 0 or origin.repeated:
        return False
    if origin.mask is not None or origin.shapes is not None:
        return False
    element = element_of(dataset.dtype)
    if element is not None and values.delivered(element) != element:
        return False
    return reader_of(format, dataset).locate_varying(dataset, range(0)) is not None


def locate(format: Format, origin: Origin, rows: range, out: Rows) -> None:
    """Fill `out`, which is (rows, 2), with the offset of each row in its file, and its size."""
    dataset = origin.dataset
    assert dataset is not None
    with reads.naming_rows(format, dataset, rows):
        located = reader_of(format, dataset).locate_varying(dataset, rows)
        if located is None:
            raise ValueError("the values do not lie in the file as they are")
    out[:, 0], out[:, 1] = located


def rows_of_dataset(origin: Origin, rows: range) -> range:
    """Return the rows to ask the format for. Without a sample axis, that is the whole dataset."""
    assert origin.dataset is not None
    if origin.axis is None and origin.dataset.shape:
        return range(origin.dataset.shape[0])
    return rows


def _read_objects(format: Format, origin: Origin, rows: Rows | range) -> Array:
    """Return ascending rows as the format gives them."""
    dataset = origin.dataset
    assert dataset is not None
    if not dataset.nbytes:
        return np.empty((len(rows), *dataset.row_shape(origin.axis)), object)
    with reads.naming_rows(format, dataset, rows):
        if origin.axis is None and dataset.shape:
            return reader_of(format, dataset).read_varying(dataset, range(dataset.shape[0]))[None]
        return reader_of(format, dataset).read_varying(dataset, rows)


def _read_shapes(format: Format, origin: Origin, rows: Rows | range) -> Rows | None:
    if origin.shapes is None:
        return None
    shapes = np.empty((len(rows), *origin.shapes.shape[1:]), origin.shapes.dtype)
    read_kept(format, Origin(origin.shapes), rows, shapes)
    return shapes.astype(np.int64)
