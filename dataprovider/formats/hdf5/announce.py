"""Have the bytes of a box of a dataset fetched, from the disk or the network, before they are read."""

import itertools

from dataprovider.files.maps import SMALL_GAP
from dataprovider.files.remote.fetched import Range, joined
from dataprovider.formats import reads
from dataprovider.formats.hdf5.open_files import OpenFiles
from dataprovider.formats.hdf5.remote_nodes import announce_chunks
from dataprovider.formats.hdf5.stored import StoredDataset, pieces_of
from dataprovider.formats.info import Box


def announce(files: OpenFiles, stored: StoredDataset, box: Box, keep: bool = False) -> None:
    """`keep` says that the box is so small that its neighbours should come along, and stay for later."""
    file = stored.holder
    if not all(box):
        return
    if stored.route == "pieces":
        for source, rows, _ in pieces_of(stored, box[0]):
            announce(files, source, (rows, *box[1:]), keep)
        return
    if stored.chunks is None or stored.regions:
        if stored.offset and not stored.dtype.hasobject:
            reads.will_read_contiguous(files.access, stored.contiguous, box, keep)
        elif file.is_remote:
            files.access.network.fetched.prepare([lambda: files.scout.dataset(stored.path, stored.name)])
        return
    places = [
        range(a.start // n, (a.stop - 1) // n + 1) for a, n in zip(box[: stored.rank], stored.chunks, strict=False)
    ]
    keep |= 2 * len(box[0]) <= min(stored.chunks[0], stored.shape[0])
    if stored.chunk_list is not None:
        files.access.will_read(file, _ranges_of_chunks(stored, places), keep=keep)
    elif file.is_remote:
        starts = [range(own.start * n, own.stop * n, n) for own, n in zip(places, stored.chunks, strict=False)]
        announce_chunks(files, stored.path, stored.name, itertools.product(*starts), keep=keep)


def _ranges_of_chunks(stored: StoredDataset, places: list[range]) -> list[Range]:
    chunks = stored.chunk_table()[tuple(slice(own.start, own.stop) for own in places)].reshape(-1, 3)
    gap = 0 if stored.holder.is_remote else SMALL_GAP
    return joined(sorted((offset, offset + size) for offset, size, _ in chunks.tolist() if size), lambda _: gap)
