"""Which boxes of which datasets some stored rows lie in, so that they can be announced."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dataprovider.samples.stored import Box
from dataprovider.sizes import KIB
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import boxes, origins, varying
from dataprovider.sources.hdf5.reading.announce import announce
from dataprovider.sources.hdf5.reading.rows import WIDE_COLUMN
from dataprovider.sources.hdf5.stored import Flat, Origin, StoredDataset

# Such as labels beside images. A request for each block's few bytes of them would double the requests.
_MINOR_SHARE, _MINOR_BYTES = 1 / 16, 16 * KIB


class _Wanted(NamedTuple):
    origin: Origin
    rows: range  # on the first sample axis
    stored: StoredDataset
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.box)) * self.stored.dtype.itemsize


def read_ahead(files: OpenFiles, arrays: Sequence[tuple[Origin, Box]], *, remote: bool) -> None:
    """Each box has the stored rows on each sample axis. Either the `remote` files are asked, or the local ones."""
    every = [each for origin, box in arrays for each in _wanted(origin, box)]
    wanted, total = [each for each in every if each.stored.holder.is_remote == remote], sum(e.nbytes for e in every)

    def one(own: _Wanted) -> None:
        is_minor = own.nbytes <= min(_MINOR_BYTES, total * _MINOR_SHARE)
        announce(files, own.stored, own.box, keep=remote and (is_minor or own.origin.repeated))
        if remote and own.origin.references:
            varying.announce_values(files.scout, own.origin, own.rows, keep=is_minor)

    if remote:
        files.access.network.fetched.prepare([partial(one, own) for own in wanted])
    for own in () if remote else wanted:
        one(own)


def _wanted(origin: Origin, box: Box) -> Iterator[_Wanted]:
    if not all(box):
        return
    for member, own in origins.members_of(origin, box[0]) if origin.series else ():
        yield from _wanted(member, (own, *box[1:]))
    for inner in origin.derived.origins.values() if origin.derived else ():
        yield from _wanted(inner, box)
    for values in _stretches(origin.flat, box[0]) if origin.flat else ():
        assert origin.flat
        yield from (each for inner in origin.flat.origins.values() for each in _wanted(inner, (values,)))
    if (stored := origin.references or origin.dataset) and stored.nbytes:
        for own_box in _boxes(origin, stored, box):
            yield from (_Wanted(origin, box[0], *each) for each in _in_sources(stored, own_box))


def _stretches(flat: Flat, rows: range) -> list[range]:
    starts, stops = flat.ranges(slice(rows.start, rows.stop))
    heads = np.flatnonzero(np.append(True, starts[1:] != stops[:-1]))
    return list(map(range, starts[heads].tolist(), stops[np.append(heads[1:], len(stops)) - 1].tolist()))


def _boxes(origin: Origin, stored: StoredDataset, box: Box) -> Iterator[Box]:
    """One for each run of columns that is read by itself."""
    axes, whole = origin.axes or (() if origin.axis is None else (origin.axis,)), list(map(range, stored.shape))
    for axis, rows in zip(axes, box, strict=False):
        whole[axis] = rows
    others = [axis for axis in range(len(whole)) if axis not in axes]
    if not origin.kept or isinstance(origin.kept[0], str):
        yield tuple(whole)
        return
    column_bytes = math.prod(stored.shape[axis] for axis in others[1:]) * stored.dtype.itemsize
    if not (origin.axes or stored.route == "chunks" or column_bytes >= WIDE_COLUMN):
        yield tuple(whole)
        return
    columns, span = np.array(origin.kept), stored.chunks[others[0]] if stored.chunks else 1
    for own in np.split(columns, np.flatnonzero(np.diff(columns // span) > 1) + 1):
        whole[others[0]] = range(own[0], own[-1] + 1)
        yield tuple(whole)


def _in_sources(stored: StoredDataset, box: Box) -> Iterator[tuple[StoredDataset, Box]]:
    if stored.route != "pieces":
        yield stored, box
    for source, there, _ in boxes.pieces_of(stored, box[0]) if stored.route == "pieces" else ():
        yield from _in_sources(source, (there, *box[1:]))
