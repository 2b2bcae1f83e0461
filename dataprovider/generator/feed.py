"""Where a position gets its batches: from a coordinator's buckets, or from a read in this process."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes
from dataprovider.comm.control import ServiceInfo
from dataprovider.comm.messages import Seat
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
    def refresh(
        self, epoch: int, versions: tuple[int, ...] | None, binding: bool = True, seat: Seat | None = None
    ) -> Snapshot | None:
        """The live sources as they are now, or as of `versions`; None if those are gone.

        With `binding` the epoch is starting. Otherwise only the sizes are wanted. With a `seat`, "now" is when
        the job's first rank started the epoch.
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
    return len(last) if batch and (last := tuple.__getitem__(batch, -1)).ndim else stream.batch_size


class _ParsedSection(NamedTuple):
    make_batch: Callable[[Iterable[Array]], Batch]
    layout: buckets.ArrayLayout
    batches: list[slice]  # in an array that has the rows of all
    # For each field: its arrays among the section's, whether each is one batch, and whether those are small.
    fields: list[tuple[int, int, bool, bool]]


@lru_cache(buckets.REMEMBERED_LAYOUTS)
def _parsed(description: bytes) -> list[_ParsedSection]:
    found = []
    for section in buckets.decode_sections(description):
        layout, edges = buckets.ArrayLayout.of(section.arrays), list(accumulate(section.sizes or [0], initial=0))
        batches, fields = list(map(slice, edges, edges[1:])), []
        nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(layout.shapes, layout.types, strict=True)]
        for start, stop in pairwise(accumulate(section.counts, initial=0)):
            is_small = sum(nbytes[start:stop]) // len(batches) <= _COPIED_UP_TO
            fields.append((start, stop, stop - start == len(batches), is_small))
        found.append(_ParsedSection(batch_maker(section.fields), layout, batches, fields))
    return found


def unpack(memory: Bytes, skip: int, lent: bool) -> Iterator[Batch]:
    """The batches of a bucket after the first `skip`. They are copies, unless the bucket is `lent`."""
    for make_batch, layout, batches, fields in _parsed(buckets.description_of(memory)):
        if skip >= len(batches):
            skip -= len(batches)
            continue
        # Built-in iterators do the work of each batch. After a training step, every line of Python is a cache miss.
        arrays, wanted, columns = layout.views(memory), batches[skip:], []
        for start, stop, by_batch, is_small in fields:
            pieces = arrays[start + skip : stop] if by_batch else map(arrays[start].__getitem__, wanted)
            columns.append(pieces if lent and not is_small else map(np.ndarray.copy, pieces))
        yield from map(make_batch, zip(*columns, strict=True) if columns else [()])
        skip = 0
