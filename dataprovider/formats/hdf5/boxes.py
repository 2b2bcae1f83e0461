"""Read a box of a dataset by its route. Every route must equal h5py."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.formats.hdf5 import filters
from dataprovider.formats.hdf5.announce import announce
from dataprovider.formats.hdf5.bit_fields import has_bit_fields, read_slices
from dataprovider.formats.hdf5.heap_guard import guarded
from dataprovider.formats.hdf5.open_files import OpenFiles, open_file
from dataprovider.formats.hdf5.raw_chunks import fetcher
from dataprovider.formats.hdf5.stored import StoredDataset, pieces_of
from dataprovider.formats.info import Box
from dataprovider.memory.copying import assign
from dataprovider.sizes import MIB

_MAX_CHUNKS_A_CALL = 1024  # HDF5 takes 6 kB for each chunk of a selection, and keeps it
_FEW_CHUNKS = 4
_THIN_BYTES = 256  # along a chunk's last axis
_MAX_BAND_BYTES = 8 * MIB
_MIN_TRANSPOSED = 8  # one transposed copy of 32 columns is four times as fast as 32 copies; of 3, it is slower


def read_box(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    """Fill `out`, which has the stored type and the box's shape, and any strides."""
    if not out.size:
        return
    if stored.route == "chunks":
        if stored.holder.is_remote:
            announce(files, stored, box)
        Chunks(files, stored, out.nbytes).read(box, out)
    elif stored.route == "pieces":
        for source, rows, own in pieces_of(stored, box[0]):
            read_box(files, source, (rows, *box[1:]), out[own])
    elif stored.route == "h5py":
        _read_through_h5py(files, stored, box, out)
    else:
        stored.contiguous.read_box(files.access, box, out)


def load_filters(stored: StoredDataset | None) -> None:
    for number, _ in stored.pipeline if stored else ():
        filters.available(number)


def dataset_of(files: OpenFiles, stored: StoredDataset) -> Any:
    load_filters(stored)
    return files.dataset(stored.path, stored.name, stored.external_folder)


@contextmanager
def sources_held(files: OpenFiles, stored: StoredDataset, box: Box) -> Iterator[None]:
    """Open the files behind a box of a virtual dataset as HDF5 is about to, which then shares them.

    Some versions give fill values for a source that they cannot open or lock. Here that is an error.
    """
    paths = {
        path: None
        for low, high, own in stored.regions
        if all(a < axis.stop and axis.start <= b for a, b, axis in zip(low, high, box, strict=False))
        for path in own
        if not stored.holder.is_remote
    }
    locking = bool(paths) and bool(files.file(stored.path).id.get_access_plist().get_file_locking()[0])
    held = [open_file(path, locking) for path in paths if path != stored.path]
    yield
    if held:  # HDF5 opens a file anew before it finds that it can share it, so that took one free descriptor
        os.close(os.open(os.devnull, os.O_RDONLY))


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def _read_through_h5py(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    if stored.written_shape is not None:
        out[...] = np.frombuffer(stored.filling, out.dtype)[0]
        box = tuple(axis[: max(0, stop - axis.start)] for axis, stop in zip(box, stored.written_shape, strict=True))
        out = out[tuple(slice(len(axis)) for axis in box)]
        if not out.size:
            return
    if (most := stored.most_at_once) is None:
        with sources_held(files, stored, box):
            _read_few_chunks_a_call(files, stored, box, out)
        return
    steps = [range(0, len(axis), step) for axis, step in zip(box, most, strict=False)]
    for corner in itertools.product(*steps):
        within = tuple(slice(start, start + step) for start, step in zip(corner, most, strict=True))
        piece = tuple(axis[each] for axis, each in zip(box, within, strict=False))
        with sources_held(files, stored, piece):
            _read_few_chunks_a_call(files, stored, piece + box[len(piece) :], out[within])
        files.close(stored.path)


def _read_few_chunks_a_call(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    counts = [-(-len(axis) // length) for axis, length in zip(box, stored.chunks or (), strict=False)]
    if stored.chunks is None or math.prod(counts) <= _MAX_CHUNKS_A_CALL:
        dataset = guarded(dataset_of(files, stored))
        outer = box[: stored.rank]
        inner: Any = (..., *_slices(box[stored.rank :]))
        if has_bit_fields(dataset):
            stored_values = read_slices(dataset, _slices(outer))
            if out.dtype.names:
                stored_values = stored_values[list(out.dtype.names)]
            out[...] = stored_values[inner]
            return
        if out.dtype.names and out.dtype.names != dataset.dtype.base.names:  # HDF5 then leaves the other members alone
            dataset = dataset.fields(list(out.dtype.names))
        out[...] = np.asarray(dataset[_slices(outer)], out.dtype)[inner]
        return
    axis = counts.index(max(counts))
    middle = counts[axis] // 2 * stored.chunks[axis]
    for half in (slice(middle), slice(middle, None)):
        part = (*box[:axis], box[axis][half], *box[axis + 1 :])
        _read_few_chunks_a_call(files, stored, part, out[(*[slice(None)] * axis, half)])


class Chunks:
    """Decodes the chunks of one dataset, for one read of about `wanted` bytes."""

    def __init__(self, files: OpenFiles, stored: StoredDataset, wanted: int) -> None:
        assert stored.chunks is not None
        self._files, self._stored, self._shape = files, stored, stored.chunks
        self._nbytes = math.prod(self._shape) * stored.dtype.itemsize
        self._fetch = fetcher(files, stored, self._nbytes, wanted)
        self._chunk = np.empty(self._shape, stored.dtype)

    def read(self, box: Box, out: Array) -> None:
        shape = self._shape
        if out.flags.c_contiguous and shape[1:] == out.shape[1:] == self._stored.shape[1:]:
            self._read_rows(box[0], out)
            return
        *outer, last = (_overlaps(axis, length) for axis, length in zip(box, shape, strict=True))
        thin = bool(outer) and shape[-1] * out.itemsize < _THIN_BYTES
        step = max(1, _MAX_BAND_BYTES // self._nbytes) if thin else 1
        for overlaps in itertools.product(*outer):
            corner, source, target = zip(*overlaps, strict=True) if overlaps else ((), (), ())
            for first in range(0, len(last), step):
                starts, takes, puts = zip(*last[first : first + step], strict=True)
                part = out[(*target, slice(puts[0].start, puts[-1].stop))]
                band = self._band([(*corner, start) for start in starts], part)
                if band is not part:
                    assign(part, band[(*source, slice(takes[0].start, takes[0].start + part.shape[-1]))])

    def read_row(self, row: int, out: Array) -> None:
        """Where each row has chunks of its own. `out` is C-contiguous, and has that one row."""
        if self._shape[1:] == self._stored.shape[1:]:
            self._decode((row, *[0] * (len(self._shape) - 1)), out.reshape(-1).view(np.uint8))
        else:
            self.read((range(row, row + 1), *map(range, self._stored.shape[1:])), out)

    def read_ordinary(self, numbers: Rows, out: Bytes) -> list[int]:
        """Chunks of whole rows, by number, in one tight loop. Returns the places of those that need more care."""
        stored = self._stored
        if stored.chunk_list is None or stored.holder.is_remote or self._shape[1:] != stored.shape[1:]:
            return list(range(len(numbers)))
        memory, undo = self._files.maps.bytes_of(stored.holder).data, filters.decoder_for(stored.pipeline)
        target, width, left = out.reshape(-1).data, self._nbytes, []
        unclear = width if stored.pipeline else 0  # a size at which a chunk may have been left unfiltered
        for place, (offset, size, skipped) in enumerate(stored.chunk_table().reshape(-1, 3)[numbers].tolist()):
            try:
                if (
                    skipped
                    or size in (0, unclear)
                    or len(undo(memory[offset : offset + size], out=target[place * width : (place + 1) * width]))
                    != width
                ):
                    left.append(place)
            except (ValueError, RuntimeError):
                left.append(place)
        return left

    def _band(self, corners: list[tuple[int, ...]], out: Array) -> Array:
        """Chunks side by side on the last axis, in `out` if that has their shape.

        Thin chunks, such as a column of a table or one colour of a tile, would go to their place a few bytes at a time.
        """
        *outer, width = self._shape
        if len(corners) == 1:
            self._decode(corners[0], self._chunk.reshape(-1).view(np.uint8))
            return self._chunk
        shape, piece = (*outer, len(corners) * width), f"V{width * out.itemsize}"
        band = out if out.shape == shape and out.flags.c_contiguous else np.empty(shape, out.dtype)
        # The gap keeps chunks whose size is a power of two from competing for the same lines of the CPU's cache.
        stack = np.empty((len(corners), self._nbytes + 64), np.uint8)[:, : self._nbytes]
        for corner, chunk in zip(corners, stack, strict=True):
            self._decode(corner, chunk)
        pieces, places = stack.view(piece), band.view(piece).reshape(-1, len(corners))
        if len(corners) >= _MIN_TRANSPOSED:
            places[...] = pieces.T
        else:
            for index, chunk in enumerate(pieces):
                places[:, index] = chunk
        return band

    def _read_rows(self, rows: range, out: Array) -> None:
        """Chunks of whole rows are decoded straight into place."""
        length, zeros = self._shape[0], (0,) * (len(self._shape) - 1)
        flat, width = out.reshape(-1).view(np.uint8), self._nbytes // length
        starts: Sequence[int] = range(rows.start - rows.start % length, rows.stop, length)
        if len(whole := range(-(-rows.start // length), rows.stop // length)) > _FEW_CHUNKS:
            inner = flat[(whole.start * length - rows.start) * width :][: len(whole) * self._nbytes]
            left = self.read_ordinary(np.arange(whole.start, whole.stop), inner)
            starts = sorted(
                {starts[0], starts[-1]} - {whole[0] * length, whole[-1] * length}
                | {whole[place] * length for place in left}
            )
        for start in starts:
            at = start - rows.start
            if at >= 0 and start + length <= rows.stop:
                self._decode((start, *zeros), flat[at * width : (at + length) * width])
            else:
                self._decode((start, *zeros), self._chunk.reshape(-1).view(np.uint8))
                out[max(at, 0) : at + length] = self._chunk[max(-at, 0) : rows.stop - start]

    def _decode(self, corner: tuple[int, ...], out: Array) -> None:
        stored = self._stored
        skipped, raw = self._fetch(corner)
        # An edge chunk may be stored unfiltered with nothing in its mask to say so.
        unclear = raw and len(raw) == self._nbytes and stored.pipeline and self._at_edge(corner)
        if raw and not unclear:
            filters.decode(raw, stored.pipeline, skipped, out)
            return
        if stored.raw:
            self._settle_raw(corner, out)
            return
        box = tuple(range(a, min(a + n, end)) for a, n, end in zip(corner, self._shape, stored.shape, strict=True))
        chunk = out.view(stored.dtype).reshape(self._shape)
        _read_through_h5py(self._files, stored, box, chunk[tuple(slice(len(axis)) for axis in box)])

    def _settle_raw(self, corner: tuple[int, ...], out: Array) -> None:
        """HDF5 cannot read raw records for us. But it can say whether a chunk exists."""
        stored = self._stored
        dataset, place = self._files.dataset(stored.path, stored.name).id, corner[: stored.rank]
        if not dataset.get_chunk_info_by_coord(place).size:
            out[...] = 0
            return
        skipped, raw = dataset.read_direct_chunk(place)
        try:
            filters.decode(memoryview(raw), stored.pipeline, skipped, out)
        except (ValueError, RuntimeError):
            if len(raw) != self._nbytes or not self._at_edge(corner):
                raise
            out.data[:] = raw

    def _at_edge(self, corner: tuple[int, ...]) -> bool:
        return any(a + n > end for a, n, end in zip(corner, self._shape, self._stored.shape, strict=True))


def _overlaps(axis: range, length: int) -> list[tuple[int, slice, slice]]:
    """For each chunk that meets `axis`: its start, the part of it that is wanted, and where that part goes."""
    found = []
    for start in range(axis.start - axis.start % length, axis.stop, length):
        low, high = max(start, axis.start), min(start + length, axis.stop)
        found.append((start, slice(low - start, high - start), slice(low - axis.start, high - axis.start)))
    return found
