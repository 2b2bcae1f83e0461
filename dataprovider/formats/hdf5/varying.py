"""Read values of variable length: straight from the heap where possible, or else through h5py."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import h5py
import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.files.remote.fetched import Range
from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.formats.hdf5 import heap, through_h5py
from dataprovider.formats.hdf5.heap_guard import guarded
from dataprovider.formats.hdf5.open_files import OpenFiles
from dataprovider.formats.hdf5.stored import StoredDataset
from dataprovider.formats.info import Box, element_of
from dataprovider.plan.ranges import edges_of


class VaryingValues:
    """Reads rows of one dataset that has a type of variable length. The rows always ascend."""

    def __init__(self, format: Format, files: OpenFiles, stored: StoredDataset) -> None:
        self._format = format
        self._files = files
        self._stored = stored
        self._element = element_of(stored.dtype)  # None for strings

    def read_objects(self, rows: Rows | range) -> Array:
        """Carry out `Format.read_varying`."""
        # h5py would fetch a remote file's values one after another, and needs a guard for any file.
        in_heap = self.read_from_heap(rows)
        if in_heap is None:
            return self._read_through_h5py(rows)
        data, sizes = in_heap
        objects = np.empty(len(sizes), object)
        edges = pairwise(edges_of(sizes).tolist())
        if self._element is None:
            text = data.tobytes()
            objects[:] = [text[start:stop] for start, stop in edges]
        else:
            for place, (start, stop) in enumerate(edges):
                objects[place] = data[start:stop].view(self._element)
        return objects.reshape(len(rows), *self._stored.shape[1:])

    def read_from_heap(self, rows: Rows | range) -> tuple[Bytes, Rows] | None:
        """Return the values end to end and the bytes of each. None means that HDF5 must read."""
        stored = self._stored
        if stored.references is None:
            return None
        references, sizes = self.read_references(rows)
        total = int(sizes.sum())
        if total > stored.holder.size:
            return None
        collection_at: Callable[[int], memoryview]
        if stored.holder.is_remote:
            collection_at = self._fetch_collections(references, sizes).__getitem__
        else:
            file = self._files.maps.bytes_of(stored.holder, total)[stored.heap_base :]
            collection_at = partial(heap.collection_in, file.data)
        file_heap = heap.Heap(stored.holder, collection_at, self._files.heap_objects)
        data = file_heap.read(references, sizes)
        if data is None:
            return None
        if self._element is None and not data.min(initial=1):
            return None  # h5py ends a string at its first zero.
        return data, sizes

    def read_references(self, rows: Rows | range) -> tuple[Array, Rows]:
        """Return the references into the heap as a flat array, and the bytes of each value."""
        raw = self._stored.references
        assert raw is not None
        records = np.empty((len(rows), *raw.shape[1:]), raw.dtype)
        if records.size:
            reads.read_rows(self._format, raw, 0 if raw.shape else None, rows, records)
        references = records.ravel()
        if self._stored.member is not None:
            references = references[self._stored.member]
        sizes = references["length"].astype(np.int64)
        if self._element is not None:
            sizes *= self._element.itemsize
        return references, sizes

    def announce(self, box: Box, keep: bool) -> None:
        """Have the references of a box fetched, and of a remote file also the values."""
        stored = self._stored
        assert stored.references is not None
        reads.will_read(self._format, stored.references, box, keep)
        if stored.holder.is_remote:
            references, sizes = self.read_references(box[0] if box else range(1))
            self._announce_collections(references, sizes, keep)

    def _announce_collections(self, references: Array, sizes: Rows, keep: bool) -> list[Range]:
        """Have the collections that hold these values fetched, and return their bytes' ranges."""
        access = self._files.access
        file = self._stored.holder
        has_object = sizes > 0
        addresses, collection_of_value = np.unique(
            references["address"][has_object], return_inverse=True
        )
        starts = (addresses + self._stored.heap_base).tolist()

        # A collection's size is in its header. A guess lets most of it arrive in the same request.
        wanted_bytes = np.bincount(collection_of_value, sizes[has_object] + heap.HEADER_BYTES)
        guesses = np.maximum(
            wanted_bytes.astype(np.int64) + heap.HEADER_BYTES, heap.SMALLEST_COLLECTION
        )
        stops = (addresses + self._stored.heap_base + guesses).tolist()
        access.will_read(file, zip(starts, stops, strict=True), keep=keep)

        def read_header(start: int) -> memoryview:
            return access.read(file, max(0, start), heap.HEADER_BYTES)

        access.network.fetched.prepare([partial(read_header, start) for start in starts])
        ranges = [(start, start + heap.size_of_collection(read_header(start))) for start in starts]
        access.will_read(file, ranges, keep=keep)
        return ranges

    def _fetch_collections(self, references: Array, sizes: Rows) -> dict[int, memoryview]:
        """Return the collections of a remote file that hold these values, by their addresses."""
        collections = {}
        for start, stop in self._announce_collections(references, sizes, keep=False):
            address = start - self._stored.heap_base
            collections[address] = self._files.access.read(self._stored.holder, start, stop - start)
        return collections

    def _read_through_h5py(self, rows: Rows | range) -> Array:
        stored = self._stored
        reached = (range(rows[0], rows[-1] + 1),) if stored.rank else ()
        with through_h5py.sources_held(self._files, stored, reached):
            objects = self._select(guarded(through_h5py.dataset_of(self._files, stored)), rows)
        if self._element is not None and not self._element.isnative:
            for place, value in np.ndenumerate(objects):
                objects[place] = _in_stored_order(value, self._element)
        return objects

    def _select(self, dataset: Any, rows: Rows | range) -> Array:
        stored = self._stored
        member = stored.member
        reader = dataset if member is None else dataset.fields(member)
        objects: Array
        if not stored.shape:
            objects = np.empty(1, object)
            objects[0] = reader[()]
        elif not stored.rank:  # The only axes are those of an array type.
            objects = np.asarray(reader[()], object)[np.asarray(rows)]
        elif isinstance(rows, range):
            objects = reader[rows.start : rows.stop]
        elif len(stored.shape) == 1 and not dataset.is_virtual:
            objects = _read_points(dataset, member, rows)
        else:
            objects = np.concatenate([reader[row : row + 1] for row in rows.tolist()])
        return objects


def _read_points(dataset: Any, member: str | None, rows: Rows) -> Array:
    """Read scattered rows. h5py's own way takes time that grows with the square of their number."""
    dtype = dataset.dtype if member is None else np.dtype([(member, dataset.dtype[member])])
    objects = np.empty(len(rows), dtype)
    selection = dataset.id.get_space()
    selection.select_elements(rows[:, None])
    dataset.id.read(h5py.h5s.create_simple(rows.shape), selection, objects)
    if member is None:
        return objects
    return objects[member]


def _in_stored_order(value: Array, element: np.dtype[Any]) -> Array:
    """Give a value its true byte order. h5py labels it as native without swapping its bytes."""
    if value.dtype.isnative and value.dtype == element.newbyteorder("="):
        return value.view(element)
    return value
