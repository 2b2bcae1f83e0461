"""Have the disk fetch the bytes of rows that will soon be read one by one."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from dataprovider.files import maps
from dataprovider.sizes import KIB
from dataprovider.sources.hdf5.reading import boxes, origins
from dataprovider.sources.hdf5.stored import Origin, StoredDataset
from dataprovider.sources.stored import Box

_WIDE_COLUMN = 64 * KIB  # columns of this size are fetched without the rest of their row
_SMALL_GAP = 64 * KIB  # between chunks; the disk passes over it sooner than it takes a new request


def read_ahead(origin: Origin, box: Box) -> None:
    """`box` has the stored rows on each sample axis."""
    stored, rows = origin.dataset, box[0]
    for member, own in origins.members_of(origin, rows) if origin.series and rows else ():
        read_ahead(member, (own, *box[1:]))
    if stored and origin.axes and stored.route == "map" and all(box):
        for offset, size in _ranges_of_box(stored, dict(zip(origin.axes, box, strict=True))):
            maps.read_ahead(stored.holder.path, offset, size)
        return
    if stored is None or origin.axis or not (rows and stored.nbytes):
        return
    if origin.axis is None:
        rows = range(stored.shape[0] if stored.shape else 1)
    columns = origin.kept if origin.kept and origin.axis == 0 and isinstance(origin.kept[0], int) else None
    for path, offset, size in _byte_ranges(stored, rows, columns):
        maps.read_ahead(path, offset, size)


def _ranges_of_box(stored: StoredDataset, box: dict[int, range]) -> Iterator[tuple[int, int]]:
    axes = [box.get(axis, range(length)) for axis, length in enumerate(stored.shape)]
    strides = [math.prod(stored.shape[axis + 1 :]) * stored.dtype.itemsize for axis in range(len(axes))]
    n_outer = sum(stride >= _SMALL_GAP for stride in strides[:-1])
    inner = list(zip(axes[n_outer:], strides[n_outer:], strict=True))
    start = stored.offset + sum(axis.start * stride for axis, stride in inner)
    size = sum((len(axis) - 1) * stride for axis, stride in inner) + stored.dtype.itemsize
    for corner in itertools.product(*axes[:n_outer]):
        yield start + sum(map(int.__mul__, corner, strides)), size


def _byte_ranges(
    stored: StoredDataset, rows: range, columns: tuple[int | str, ...] | None
) -> Iterator[tuple[str, int, int]]:
    path = stored.holder.path
    if stored.route == "pieces":
        for source, there, _ in boxes.pieces_of(stored, rows):
            yield from _byte_ranges(source, there, columns)
    elif stored.route == "map":
        width = stored.nbytes // (stored.shape[0] if stored.shape else 1)
        if columns and (size := width // stored.shape[1]) >= _WIDE_COLUMN:
            for row in rows:
                yield from ((path, stored.offset + row * width + int(column) * size, size) for column in columns)
        else:
            yield path, stored.offset + rows.start * width, len(rows) * width
    elif stored.chunks and stored.chunk_list is not None:
        span = stored.chunks[0]
        chunks = stored.chunk_table()[rows.start // span : (rows.stop - 1) // span + 1].reshape(-1, 3)
        chunks = chunks[np.argsort(chunks[:, 0])]
        starts, stops = chunks[:, 0], chunks[:, 0] + chunks[:, 1]
        heads = np.flatnonzero(np.append(True, starts[1:] - stops[:-1] > _SMALL_GAP))
        for start, stop in zip(starts[heads].tolist(), np.maximum.reduceat(stops, heads).tolist(), strict=True):
            yield path, start, stop - start
