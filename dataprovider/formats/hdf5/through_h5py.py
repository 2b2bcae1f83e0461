"""Let HDF5 read a box of a dataset, in calls that keep its memory and its open files bounded."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.formats.hdf5 import filters
from dataprovider.formats.hdf5.bit_fields import has_bit_fields, read_slices
from dataprovider.formats.hdf5.heap_guard import guarded
from dataprovider.formats.hdf5.open_files import OpenFiles, open_file
from dataprovider.formats.hdf5.stored import Corner, StoredDataset, chunk_grid
from dataprovider.formats.info import Box

_MAX_CHUNKS_A_CALL = 1024  # HDF5 takes 6 kB for each chunk of a selection, and keeps them.


def dataset_of(files: OpenFiles, stored: StoredDataset) -> Any:
    """Return h5py's dataset, after loading the plugins for any filter that HDF5 lacks."""
    for number, _ in stored.pipeline:
        filters.available(number)
    return files.dataset(stored.path, stored.name, stored.external_folder)


@contextmanager
def sources_held(files: OpenFiles, stored: StoredDataset, box: Box) -> Iterator[None]:
    """Open the files behind a box of a virtual dataset just before HDF5, which then shares them.

    Some versions of HDF5 give fill values for a source that they cannot open or lock. Opening it
    here first makes that an error.
    """
    paths: dict[str, None] = {}
    if not stored.holder.is_remote:
        for first, last, source_paths in stored.regions:
            if _meets(box, first, last):
                paths.update(dict.fromkeys(source_paths))
    held = []
    if paths:
        # HDF5 shares only an opening that has the same setting for locks.
        locking, _ = files.file(stored.path).id.get_access_plist().get_file_locking()
        held = [open_file(path, bool(locking)) for path in paths if path != stored.path]
    yield
    if held:
        # HDF5 opens a file anew before it finds that it can share it. So raise unless a descriptor
        # was free for that.
        os.close(os.open(os.devnull, os.O_RDONLY))


def _meets(box: Box, first: Corner, last: Corner) -> bool:
    """Return whether a box overlaps the region between two corners, which both belong to it."""
    for wanted, low, high in zip(box, first, last, strict=False):
        if wanted.stop <= low or high < wanted.start:
            return False
    return True


def read_box(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    """Fill `out`, which has the stored type and the box's shape."""
    if stored.written_shape is not None:
        out[...] = np.frombuffer(stored.filling, out.dtype)[0]
        box = _cut_to_shape(box, stored.written_shape)
        out = out[tuple(slice(len(wanted)) for wanted in box)]
        if not out.size:
            return
    if stored.most_at_once is None:
        with sources_held(files, stored, box):
            _read_few_chunks_a_call(files, stored, box, out)
        return
    for piece, in_out in _cut_into_pieces(box, stored.most_at_once):
        with sources_held(files, stored, piece):
            _read_few_chunks_a_call(files, stored, piece, out[in_out])
        files.close(stored.path)  # Only this makes HDF5 close the sources of a virtual dataset.


def _cut_to_shape(box: Box, shape: tuple[int, ...]) -> Box:
    cut = []
    for wanted, length in zip(box, shape, strict=True):
        cut.append(wanted[: max(0, length - wanted.start)])
    return tuple(cut)


def _cut_into_pieces(box: Box, lengths: tuple[int, ...]) -> Iterator[tuple[Box, tuple[slice, ...]]]:
    """Yield boxes with at most `lengths` on the first axes, and where each lies within `box`."""
    cuts_of_axes = []
    for wanted, length in zip(box, lengths, strict=False):
        starts = range(0, len(wanted), length)
        cuts_of_axes.append([slice(start, start + length) for start in starts])
    for cuts in itertools.product(*cuts_of_axes):
        piece = list(box)
        for axis, cut in enumerate(cuts):
            piece[axis] = box[axis][cut]
        yield tuple(piece), cuts


def _read_few_chunks_a_call(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    """Halve the box, on the axis with the most chunks, until one call can read it."""
    counts = chunk_grid(tuple(map(len, box)), stored.chunks or ())
    if stored.chunks is None or math.prod(counts) <= _MAX_CHUNKS_A_CALL:
        _read_in_one_call(files, stored, box, out)
        return
    axis = counts.index(max(counts))
    middle = counts[axis] // 2 * stored.chunks[axis]
    for half in (slice(middle), slice(middle, None)):
        half_box = (*box[:axis], box[axis][half], *box[axis + 1 :])
        in_out = (slice(None),) * axis + (half,)
        _read_few_chunks_a_call(files, stored, half_box, out[in_out])


def _read_in_one_call(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    dataset = guarded(dataset_of(files, stored))
    slices = tuple(slice(wanted.start, wanted.stop) for wanted in box)
    in_dataset = slices[: stored.rank]
    in_element: Any = (..., *slices[stored.rank :])  # HDF5 reads an array type only as a whole.
    members = out.dtype.names
    if has_bit_fields(dataset):
        values = read_slices(dataset, in_dataset)
        if members:
            values = values[list(members)]
    else:
        if members and members != dataset.dtype.base.names:
            dataset = dataset.fields(list(members))  # HDF5 then leaves the other members alone.
        values = np.asarray(dataset[in_dataset], out.dtype)
    out[...] = values[in_element]
