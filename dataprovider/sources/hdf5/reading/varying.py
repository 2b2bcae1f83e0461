"""Read rows of a variable-length type. They come straight from the heap where possible, and else through h5py."""

import json
from itertools import pairwise
from typing import Any

import h5py
import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.plan.ranges import edges_of
from dataprovider.samples import values
from dataprovider.samples.stored import FlatRows
from dataprovider.sources.hdf5.heap_guard import guarded
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import boxes, heap, remote_heap
from dataprovider.sources.hdf5.reading.rows import read_kept, reading
from dataprovider.sources.hdf5.stored import Origin


def read_varying(files: OpenFiles, origin: Origin, rows: Rows | range) -> list[Any]:
    """Each row as a `str`, or as an array of its own in native byte order."""
    distinct, places = np.unique(rows, return_inverse=True)
    found, base = _read_objects(files, origin, rows if isinstance(rows, range) else distinct)
    if base is not None:
        delivered = [_as_stored(found[place], base).astype(values.delivered(base.base)) for place in places.tolist()]
    elif origin.row_shape:
        delivered = [np.array(json.loads(found[place]), str) for place in places.tolist()]
    else:
        return [values.text(found[place]) for place in places.tolist()]
    if origin.row_shape is None:
        return delivered
    shapes = _shapes(files, origin, distinct)
    each_shape = [origin.row_shape] * len(rows) if shapes is None else shapes[places].tolist()
    return [row.reshape(shape) for row, shape in zip(delivered, each_shape, strict=True)]


def read_flat(files: OpenFiles, origin: Origin, rows: range) -> FlatRows:
    """Text as UTF-8, and numbers in native byte order."""
    shapes = _shapes(files, origin, slice(rows.start, rows.stop))
    if in_heap := _read_heap(files, origin, rows):
        data, element = in_heap[0], origin.element
        if element is not None:
            data = data.view(element).astype(values.delivered(element), copy=False).view(np.uint8)
        return FlatRows(data, in_heap[1], shapes)
    found, base = _read_objects(files, origin, rows)
    pieces = found.ravel().tolist()
    if base is not None:
        native = values.delivered(base.base)
        pieces = [_as_stored(row, base).astype(native, copy=False).tobytes() for row in pieces]
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
    return FlatRows(np.frombuffer(b"".join(pieces), np.uint8), sizes, shapes)


def read_references(files: OpenFiles, origin: Origin, rows: Rows | range) -> tuple[Array, Rows]:
    """The references of some rows, flat, and the bytes of each one's value."""
    raw = origin.references
    assert raw is not None
    records = np.empty((len(rows), *raw.row_shape(origin.axis)), raw.dtype)
    read_kept(files, Origin(raw, origin.axis), rows, records)
    references = records.ravel() if origin.member is None else records.ravel()[origin.member]
    sizes = references["length"].astype(np.int64)
    if (base := origin.element) is not None:
        sizes *= base.itemsize
    return references, sizes


def announce_values(files: OpenFiles, origin: Origin, rows: range, keep: bool) -> None:
    assert origin.references is not None
    remote_heap.announce(files.access, origin.references, *read_references(files, origin, rows), keep)


def _read_heap(files: OpenFiles, origin: Origin, rows: Rows | range) -> tuple[Bytes, Rows] | None:
    """The values as they are stored, and the bytes of each."""
    if (raw := origin.references) is None:
        return None
    references, sizes = read_references(files, origin, rows)
    if (total := int(sizes.sum())) > raw.holder.size:
        return None
    if raw.holder.is_remote:
        file, references = remote_heap.excerpt(files.access, raw, references, sizes)
    else:
        file = files.maps.bytes_of(raw.holder, total)[raw.heap_base :]
    found = heap.values_of(file, references, sizes)
    if found is None or (origin.element is None and not found.min(initial=1)):  # h5py ends a string at its first zero
        return None
    return found, sizes


def _objects_from_heap(files: OpenFiles, origin: Origin, rows: Rows | range) -> Array | None:
    """As h5py gives them. It would fetch a remote file's one after another, and need `guarded` for any."""
    raw = origin.references
    if raw is None or (in_heap := _read_heap(files, origin, rows)) is None:
        return None
    found = np.empty(len(in_heap[1]), object)
    data, edges = in_heap[0], pairwise(edges_of(in_heap[1]).tolist())
    if origin.element is None:
        text = data.tobytes()
        found[:] = [text[start:stop] for start, stop in edges]
    else:
        for place, (start, stop) in enumerate(edges):
            found[place] = data[start:stop].view(origin.element)
    return found.reshape(len(rows), *raw.row_shape(origin.axis))


def _read_objects(files: OpenFiles, origin: Origin, rows: Rows | range) -> tuple[Array, np.dtype[Any] | None]:
    """Ascending rows as h5py gives them, and the type of their elements: None for strings."""
    stored, member, base = origin.dataset, origin.member, origin.element
    assert stored is not None
    if (found := _objects_from_heap(files, origin, rows)) is not None:
        return found, base
    reached = () if origin.axis is None else (range(rows[0], rows[-1] + 1),)
    with reading(stored, rows), boxes.sources_held(files, stored, reached):
        dataset = guarded(boxes.dataset_of(files, stored))
        element = dataset.dtype.base if member is None else dataset.dtype.base[member]
        own = dataset if member is None else dataset.fields(member)
        if origin.axis is None and base is None:
            found = np.asarray(own[()], object)[None]
        elif origin.axis is None:
            found = np.empty(1, object)
            found[0] = own[()]
        elif isinstance(rows, range):
            found = own[rows.start : rows.stop]
        elif len(stored.shape) == 1 and not dataset.is_virtual:
            # h5py's own lists of rows take time that grows with the square of their length.
            found = np.empty(len(rows), element if member is None else [(member, element)])
            selection = dataset.id.get_space()
            selection.select_elements(rows[:, None])
            dataset.id.read(h5py.h5s.create_simple(rows.shape), selection, found)
            found = found if member is None else found[member]
        else:
            found = np.concatenate([own[row : row + 1] for row in rows.tolist()])
    return found, base


def _shapes(files: OpenFiles, origin: Origin, rows: Rows | slice) -> Rows | None:
    """`H5Writer` keeps each row's shape beside rows in which several axes vary."""
    if origin.row_shape is None or origin.row_shape.count(-1) < 2:
        return None
    assert origin.dataset is not None
    dataset = boxes.dataset_of(files, origin.dataset)
    return np.asarray(dataset.file[f"{dataset.name}_length"][rows], np.int64)


def _as_stored(row: Array, base: np.dtype[Any]) -> Array:
    """h5py labels the elements of a variable-length row as native without swapping their bytes."""
    return row.view(base) if not base.isnative and row.dtype.isnative and row.dtype == base.newbyteorder("=") else row
