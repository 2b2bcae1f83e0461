"""Read a box of a dataset by its read path, or have its bytes fetched ahead of that."""

import itertools

from dataprovider.array_types import Array
from dataprovider.files.maps import SMALL_GAP
from dataprovider.files.remote.fetched import Range, joined
from dataprovider.formats import reads
from dataprovider.formats.hdf5 import through_h5py
from dataprovider.formats.hdf5.chunks import ChunkReader
from dataprovider.formats.hdf5.open_files import OpenFiles
from dataprovider.formats.hdf5.remote_nodes import announce_chunks
from dataprovider.formats.hdf5.stored import StoredDataset, pieces_of
from dataprovider.formats.info import Box


def read_box(files: OpenFiles, stored: StoredDataset, box: Box, out: Array) -> None:
    """Fill `out`, which has the stored type and the box's shape, and any strides."""
    if not out.size:
        return
    if stored.read_path == "chunks":
        if stored.holder.is_remote:
            announce(files, stored, box)
        ChunkReader(files, stored, out.nbytes).read(box, out)
    elif stored.read_path == "pieces":
        for source, source_rows, out_rows in pieces_of(stored, box[0]):
            read_box(files, source, (source_rows, *box[1:]), out[out_rows])
    elif stored.read_path == "h5py":
        through_h5py.read_box(files, stored, box, out)
    else:
        stored.contiguous.read_box(files.access, box, out)


def announce(files: OpenFiles, stored: StoredDataset, box: Box, keep: bool = False) -> None:
    """Have the bytes of a box fetched from the disk or the network, without waiting for them.

    `keep` says that the box is so small that its neighbours should come along, and stay for later.
    """
    if not all(box):
        return
    if stored.read_path == "pieces":
        for source, source_rows, _ in pieces_of(stored, box[0]):
            announce(files, source, (source_rows, *box[1:]), keep)
    elif stored.chunks is not None and not stored.regions:
        _announce_chunks(files, stored, box, keep)
    elif stored.offset and not stored.dtype.hasobject:
        reads.will_read_contiguous(files.access, stored.contiguous, box, keep)
    elif stored.holder.is_remote:
        # Only HDF5 knows where the values are, but the dataset's header can be fetched.
        files.access.network.fetched.prepare(
            [lambda: files.scout.dataset(stored.path, stored.name)]
        )


def _announce_chunks(files: OpenFiles, stored: StoredDataset, box: Box, keep: bool) -> None:
    assert stored.chunks is not None
    if 2 * len(box[0]) <= min(stored.chunks[0], stored.shape[0]):
        keep = True  # Most of each chunk is left for later reads.
    on_grid = []  # For each axis, the numbers of the chunks that the box meets.
    starts = []  # Likewise, where these chunks start.
    for wanted, length in zip(box[: stored.rank], stored.chunks, strict=False):
        first = wanted.start // length
        stop = (wanted.stop - 1) // length + 1
        on_grid.append(slice(first, stop))
        starts.append(range(first * length, stop * length, length))
    if stored.chunk_list is not None:
        files.access.will_read(stored.holder, _ranges_of_chunks(stored, on_grid), keep=keep)
    elif stored.holder.is_remote:
        announce_chunks(files, stored.path, stored.name, itertools.product(*starts), keep=keep)


def _ranges_of_chunks(stored: StoredDataset, on_grid: list[slice]) -> list[Range]:
    """Return the ranges of bytes that hold a box of listed chunks, with close ones joined."""
    entries = stored.chunk_table()[tuple(on_grid)].reshape(-1, 3).tolist()
    ranges = sorted((offset, offset + size) for offset, size, _ in entries if size)
    gap = 0 if stored.holder.is_remote else SMALL_GAP
    return joined(ranges, lambda _: gap)
