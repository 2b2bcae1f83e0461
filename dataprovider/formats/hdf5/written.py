"""Find the parts of a dataset that were ever written. HDF5 gives a fill value for the rest.

HDF5 knows that only by the chunk, and for a contiguous dataset only as a whole. So a chunk, or a
contiguous dataset, counts as written if any of its values is.
"""

import array
import itertools
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from dataprovider.array_types import Rows
from dataprovider.formats.hdf5 import addresses, remote_nodes
from dataprovider.formats.hdf5.stored import Corner, StoredDataset, stops_of
from dataprovider.formats.hdf5.virtual import VirtualLayout

Boxes = Rows
"""The start and the stop of each box on each axis that HDF5 knows, as (boxes, 2, axes)."""

# A larger remote index is not fetched just to count its chunks, if the first and the last exist.
_FEW_REMOTE_CHUNKS = 4096
_MAX_ASKED_CHUNKS = 1 << 20


def sets_fill_value(properties: Any) -> bool:
    """Return whether a dataset's author has said what the values are that were never written."""
    is_defined = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return bool(is_defined and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def nothing(stored: StoredDataset) -> Boxes:
    """Return the boxes of a dataset that was never written."""
    return np.empty((0, 2, stored.rank), np.int64)


def written_chunks(stored: StoredDataset, dataset: Any, listed: StoredDataset) -> Boxes | None:
    """Return the chunks that were written, or None if all were.

    `listed` is a form of the same dataset whose list of chunks, if it has one, saves asking HDF5.
    """
    assert stored.chunks is not None
    chunk_shape = np.array(stored.chunks[: stored.rank])
    if listed.chunk_list is not None:
        is_written = listed.chunk_table()[..., 1] > 0
        if is_written.all():
            return None
        corners = np.argwhere(is_written) * chunk_shape
    elif _has_all_chunks(stored, dataset):
        return None
    else:
        corners = _corners_of_written_chunks(stored, dataset)
    return np.stack([corners, corners + chunk_shape], axis=1)


def written_of_virtual(
    stored: StoredDataset,
    layout: VirtualLayout,
    of_sources: Sequence[Boxes | None],
    has_fill_value: bool,
) -> Boxes | None:
    """Return what a virtual dataset maps, less what is known to be unwritten in its sources.

    None stands for everything, both in the result and in `of_sources`.
    """
    if not stored.rank:
        return None
    if layout.pieces:
        return _written_of_pieces(stored, layout, of_sources)
    if has_fill_value:
        return None
    corners = []
    for first, last, source in layout.bounds:
        source_boxes = of_sources[source]
        if source_boxes is None or len(source_boxes):
            corners.append((first, last))
    boxes = np.array(corners, np.int64).reshape(-1, 2, stored.rank)
    boxes[:, 1] += 1  # A box stops after its last corner.
    return boxes


def _written_of_pieces(
    stored: StoredDataset,
    layout: VirtualLayout,
    of_sources: Sequence[Boxes | None],
) -> Boxes | None:
    if all(boxes is None for boxes in of_sources):
        return None
    boxes_of_pieces = []
    stops = stops_of(layout.pieces, stored.shape[0])
    for (start, source, source_start), stop in zip(layout.pieces, stops, strict=True):
        source_boxes = of_sources[source]
        if source_boxes is None:
            boxes = np.array([[[0] * stored.rank, stored.shape[: stored.rank]]])
            boxes[0, :, 0] = start, stop
        else:
            boxes = source_boxes.copy()
            boxes[:, :, 0] = (boxes[:, :, 0] + start - source_start).clip(start, stop)
        boxes_of_pieces.append(boxes)
    return np.concatenate(boxes_of_pieces)


def _chunk_starts(stored: StoredDataset) -> list[range]:
    """Return where the chunks start, for each axis that HDF5 knows."""
    assert stored.chunks is not None
    return [range(0, stored.shape[axis], stored.chunks[axis]) for axis in range(stored.rank)]


def _has_all_chunks(stored: StoredDataset, dataset: Any) -> bool:
    n_chunks = math.prod(stored.chunk_counts)
    if not n_chunks:
        return True
    if stored.holder.is_remote:
        if addresses.first_chunk(dataset) is None:
            return False
        if n_chunks > _FEW_REMOTE_CHUNKS:
            last_corner = tuple(starts[-1] for starts in _chunk_starts(stored))
            if dataset.locate((0,) * stored.rank) and dataset.locate(last_corner):
                return True
        if n_chunks <= _MAX_ASKED_CHUNKS:
            remote_nodes.fetch_index(dataset)
    return bool(dataset.id.get_num_chunks() >= n_chunks)


def _corners_of_written_chunks(stored: StoredDataset, dataset: Any) -> Rows:
    """Return where each written chunk starts, as (chunks, axes)."""
    numbers = array.array("q")
    dataset.id.chunk_iter(lambda chunk: numbers.extend(chunk.chunk_offset))
    can_ask_for_each = math.prod(stored.chunk_counts) <= _MAX_ASKED_CHUNKS
    if numbers and addresses.may_list_wrongly(dataset) and can_ask_for_each:
        numbers = array.array("q")
        for corner in itertools.product(*_chunk_starts(stored)):
            if _has_chunk(stored, dataset, corner):
                numbers.extend(corner)
    return np.array(numbers, np.int64).reshape(-1, stored.rank)


def _has_chunk(stored: StoredDataset, dataset: Any, corner: Corner) -> bool:
    if stored.holder.is_remote:
        return dataset.locate(corner) is not None
    try:
        dataset.id.read_direct_chunk(corner)
    except (RuntimeError, OSError, ValueError):
        return False
    return True
