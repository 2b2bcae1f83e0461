"""Which parts of a dataset were ever written. HDF5 gives zeros for the rest, unless the dataset sets a fill value.

HDF5 knows that only by the chunk, and for a contiguous dataset only as a whole. So a chunk, or a contiguous dataset,
counts as written if any of its values is.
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
from dataprovider.formats.hdf5.stored import StoredDataset, chunk_grid
from dataprovider.formats.hdf5.virtual import Mappings

Boxes = Rows
"""As (boxes, 2, axes): the start and the stop of each box, on each axis that HDF5 knows."""

_FEW_REMOTE_CHUNKS = 4096  # the index of more is not fetched just to count them, if the first and the last are there
_MAX_ASKED_CHUNKS = 1 << 20


def sets_fill_value(plist: Any) -> bool:
    """Whether the author of a dataset has said what the values are that were never written."""
    is_defined = plist.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return bool(is_defined and plist.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def written_chunks(stored: StoredDataset, dataset: Any, listed: StoredDataset) -> Boxes | None:
    """Return the chunks that were written, or None if all were. `listed` may have a list of the dataset's chunks."""
    assert stored.chunks is not None
    spans = np.array(stored.chunks[: stored.rank])
    if listed.chunk_list is not None:
        is_written = listed.chunk_table()[..., 1] > 0
        if is_written.all():
            return None
        corners = np.argwhere(is_written) * spans
    elif _has_all_chunks(stored, dataset):
        return None
    else:
        corners = _corners_of_chunks(stored, dataset)
    return np.stack([corners, corners + spans], axis=1)


def nothing(stored: StoredDataset) -> Boxes:
    return np.empty((0, 2, stored.rank), np.int64)


def written_of_virtual(
    stored: StoredDataset, mappings: Mappings, of_sources: Sequence[Boxes | None], has_fill_value: bool
) -> Boxes | None:
    """Return what a virtual dataset maps, less what is known to be unwritten in its sources. None is everything."""
    if not stored.rank or (has_fill_value and not mappings.pieces):
        return None
    if not mappings.pieces:
        is_blank = [boxes is not None and not len(boxes) for boxes in of_sources]
        corners = [(first, last) for first, last, source in mappings.bounds if not is_blank[source]]
        mapped = np.array(corners, np.int64).reshape(-1, 2, stored.rank)
        mapped[:, 1] += 1
        return mapped
    if all(boxes is None for boxes in of_sources):
        return None
    written = []
    stops = [start for start, _, _ in mappings.pieces[1:]] + [stored.shape[0]]
    for (start, source, start_there), stop in zip(mappings.pieces, stops, strict=True):
        boxes = of_sources[source]
        if boxes is None:
            boxes = np.array([[[0] * stored.rank, [start_there + stop - start, *stored.shape[1 : stored.rank]]]])
        boxes = boxes.copy()
        boxes[:, :, 0] = (boxes[:, :, 0] + start - start_there).clip(start, stop)
        written.append(boxes)
    return np.concatenate(written)


def _has_all_chunks(stored: StoredDataset, dataset: Any) -> bool:
    assert stored.chunks is not None
    counts = chunk_grid(stored.shape[: stored.rank], stored.chunks)
    if not all(counts):
        return True
    if stored.holder.is_remote:
        if addresses.first_chunk(dataset) is None:
            return False
        last_corner = tuple((count - 1) * span for count, span in zip(counts, stored.chunks, strict=False))
        if (
            math.prod(counts) > _FEW_REMOTE_CHUNKS
            and dataset.locate((0,) * stored.rank)
            and dataset.locate(last_corner)
        ):
            return True
        if math.prod(counts) <= _MAX_ASKED_CHUNKS:
            remote_nodes.fetch_index(dataset)
    return bool(dataset.id.get_num_chunks() >= math.prod(counts))


def _corners_of_chunks(stored: StoredDataset, dataset: Any) -> Rows:
    """Return where each written chunk starts, as (chunks, axes)."""
    assert stored.chunks is not None
    numbers = array.array("q")
    dataset.id.chunk_iter(lambda chunk: numbers.extend(chunk.chunk_offset))
    starts = [range(0, length, span) for length, span in zip(stored.shape[: stored.rank], stored.chunks, strict=False)]
    if numbers and addresses.may_list_wrongly(dataset) and math.prod(map(len, starts)) <= _MAX_ASKED_CHUNKS:
        numbers = array.array("q")
        for corner in itertools.product(*starts):
            if _has_chunk(stored, dataset, corner):
                numbers.extend(corner)
    return np.array(numbers, np.int64).reshape(-1, stored.rank)


def _has_chunk(stored: StoredDataset, dataset: Any, corner: tuple[int, ...]) -> bool:
    if stored.holder.is_remote:
        return dataset.locate(corner) is not None
    try:
        dataset.id.read_direct_chunk(corner)
    except (RuntimeError, OSError, ValueError):
        return False
    return True
