"""Where a position gets its batches: from a coordinator's buckets, or from a read in this process."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes
from dataprovider.comm.control import ServiceInfo
from dataprovider.comm.statistics import Statistics
from dataprovider.generator.batch import Batch, batch_maker
from dataprovider.memory import buckets
from dataprovider.plan.stream import Rules, Stream
from dataprovider.sizes import KIB

# Arrays up to this size are copied. It costs a microsecond, and a list of kept labels then pins no bucket.
_COPIED_UP_TO = 16 * KIB


class Snapshot(NamedTuple):
    versions: tuple[int, ...]  # of each live source
    rules: Rules


class Feed(ABC):
    """Batches one after another, as arrays that belong to their receiver."""

    info: ServiceInfo
    place: tuple[Stream, int, int] | None = None
    """The stream, epoch and number of the next batch. None if a seek must come first."""
    limit: int | None = None
    """Batches that are still wanted since the seek."""
    rows = 0
    """Delivered so far."""

    @abstractmethod
    def seek(self, stream: Stream, epoch: int, batch: int, length: int, later_length: int, limit: int | None) -> None:
        """This epoch has `length` batches, and each later one `later_length`."""

    @abstractmethod
    def next(self, block: bool = True) -> Batch | None:
        """The batch at `place`. After an exception, even Ctrl-C, a seek must come first."""

    @abstractmethod
    def refresh(self, epoch: int, versions: tuple[int, ...] | None, binding: bool = True) -> Snapshot | None:
        """The live sources as they are now, or as of `versions`; None if those are gone.

        With `binding` the epoch is starting. Otherwise only the sizes are wanted.
        """

    @abstractmethod
    def statistics(self) -> Statistics: ...

    @property
    @abstractmethod
    def closed(self) -> bool:
        """Also true in a forked child."""

    @abstractmethod
    def close(self) -> None: ...


def rows_in(batch: Batch, stream: Stream) -> int:
    """A `process_function` may return any shapes, so this is only for statistics."""
    return len(last) if batch and (last := batch[-1]).ndim else stream.batch_size


def unpack(memory: Bytes, skip: int, lent: bool) -> Iterator[Batch]:
    """The batches of a bucket after the first `skip`. They are copies, unless the bucket is `lent`."""
    for section in buckets.sections(memory):
        sizes = section.sizes
        if skip >= (count := len(sizes) if sizes else 1):
            skip -= count
            continue
        # Built-in iterators do the work of each batch. After a training step, every line of Python is a cache miss.
        edges, columns = list(accumulate(sizes or (), initial=0))[skip:], []
        for stored in section.fields.values():
            pieces: Iterable[Array]
            if len(stored) == count:
                pieces = arrays = [buckets.view(memory, each) for each in stored[skip:]]
                nbytes = sum(array.nbytes for array in arrays) // len(arrays)
            else:
                array = buckets.view(memory, stored[0])
                pieces, nbytes = map(array.__getitem__, map(slice, edges, edges[1:])), array.nbytes // count
            columns.append(pieces if lent and nbytes > _COPIED_UP_TO else map(np.ndarray.copy, pieces))
        yield from map(batch_maker(tuple(section.fields)), zip(*columns, strict=True) if columns else [()])
        skip = 0
