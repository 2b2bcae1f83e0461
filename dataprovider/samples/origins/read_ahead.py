"""Which boxes of which datasets some stored rows lie in, so that they can be announced."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dataprovider.formats import reads
from dataprovider.formats.format import Format
from dataprovider.formats.info import Box, DatasetInfo
from dataprovider.samples.origins.origin import Flat, Origin
from dataprovider.samples.origins.read import members_of
from dataprovider.samples.origins.rows import is_read_by_column
from dataprovider.sizes import KIB

# A box is minor beside the others up to this share and size, as labels are beside images. A request
# for each block's few bytes of them would double the requests, so their neighbours come along.
_MINOR_SHARE = 1 / 16
_MINOR_BYTES = 16 * KIB


class _Hint(NamedTuple):
    dataset: DatasetInfo
    box: Box
    is_constant: bool

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.box)) * self.dataset.dtype.itemsize


def read_ahead(format: Format, arrays: Sequence[tuple[Origin, Box]], *, remote: bool) -> None:
    """Give the format its hints, either for the remote files or for the local ones.

    Args:
        arrays: Origins, each with the stored rows that are wanted on each of its sample axes.
    """
    hints = [hint for origin, box in arrays for hint in _hints_for(origin, box)]
    minor_bytes = min(_MINOR_BYTES, _MINOR_SHARE * sum(hint.nbytes for hint in hints))
    jobs = []
    for hint in hints:
        if remote and hint.dataset.file.is_remote:
            keep = hint.is_constant or hint.nbytes <= minor_bytes
            jobs.append(partial(reads.will_read, format, hint.dataset, hint.box, keep))
        elif not remote and not hint.dataset.file.is_remote:
            reads.will_read(format, hint.dataset, hint.box)
    if jobs:
        format.access.network.fetched.prepare(jobs)


def _hints_for(origin: Origin, box: Box) -> Iterator[_Hint]:
    if not all(box):
        return
    if origin.series:
        for member, rows in members_of(origin, box[0]):
            yield from _hints_for(member, (rows, *box[1:]))
    elif origin.derived:
        for inner in origin.derived.origins.values():
            yield from _hints_for(inner, box)
    elif origin.flat:
        for stretch in _stretches(origin.flat, box[0]):
            for inner in origin.flat.origins.values():
                yield from _hints_for(inner, (stretch,))
    elif origin.dataset and origin.dataset.nbytes:
        for dataset_box in _boxes(origin, origin.dataset, box):
            yield _Hint(origin.dataset, dataset_box, origin.repeated)


def _stretches(flat: Flat, rows: range) -> list[range]:
    """Return the stretches of the flat arrays that some rows are cut from."""
    starts, stops = flat.ranges(slice(rows.start, rows.stop))
    firsts = np.flatnonzero(np.append(True, starts[1:] != stops[:-1]))
    lasts = np.append(firsts[1:], len(stops)) - 1
    return list(map(range, starts[firsts].tolist(), stops[lasts].tolist()))


def _boxes(origin: Origin, dataset: DatasetInfo, box: Box) -> Iterator[Box]:
    """Yield a box of the dataset for each run of columns that is read by itself."""
    sample_axes = origin.axes
    if not sample_axes and origin.axis is not None:
        sample_axes = (origin.axis,)
    whole_box = [range(length) for length in dataset.shape]
    for axis, rows in zip(sample_axes, box, strict=False):
        whole_box[axis] = rows
    if not origin.kept or isinstance(origin.kept[0], str):
        yield tuple(whole_box)
        return

    column_axis, *inner_axes = (axis for axis in range(len(whole_box)) if axis not in sample_axes)
    column_bytes = math.prod(dataset.shape[axis] for axis in inner_axes) * dataset.dtype.itemsize
    if not (origin.axes or is_read_by_column(dataset, column_bytes)):
        yield tuple(whole_box)
        return
    columns = np.array(origin.kept)
    chunk_numbers = columns // dataset.chunk_length(column_axis)
    for run in np.split(columns, np.flatnonzero(np.diff(chunk_numbers) > 1) + 1):
        whole_box[column_axis] = range(run[0], run[-1] + 1)
        yield tuple(whole_box)
