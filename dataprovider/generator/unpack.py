"""Cuts a bucket's memory into batches.

A bucket has sections, each with some batches of the same fields. In a section, a field is either
one array with the rows of all its batches, or one array for each batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes
from dataprovider.generator.batch import Batch, batch_maker
from dataprovider.memory import buckets
from dataprovider.sizes import KIB

# Arrays up to this size are copied even from a lent bucket. That costs a microsecond, and a list of
# labels that the user keeps then holds on to no bucket.
_ALWAYS_COPIED_BYTES = 16 * KIB


class _Field(NamedTuple):
    start: int  # Its arrays are those from `start` to `stop` among the section's.
    stop: int
    has_array_per_batch: bool
    is_small: bool


class _Section(NamedTuple):
    make_batch: Callable[[Iterable[Array]], Batch]
    layout: buckets.ArrayLayout
    batch_rows: list[slice]  # of each batch, in an array that has the rows of all
    fields: list[_Field]


def unpack(memory: Bytes, skip: int, lent: bool) -> Iterator[Batch]:
    """Yield a bucket's batches after the first `skip`. They are copies, unless it is `lent`."""
    for make_batch, layout, batch_rows, fields in _sections(buckets.description_of(memory)):
        if skip >= len(batch_rows):
            skip -= len(batch_rows)
            continue
        # Built-in iterators do the work for each batch. After a training step, every line of
        # Python would be a miss in the CPU's cache.
        arrays = layout.views(memory)
        wanted_rows = batch_rows[skip:]
        columns: list[Iterable[Array]] = []
        for start, stop, has_array_per_batch, is_small in fields:
            column: Iterable[Array]
            if has_array_per_batch:
                column = arrays[start + skip : stop]
            else:
                column = map(arrays[start].__getitem__, wanted_rows)
            if is_small or not lent:
                column = map(np.ndarray.copy, column)
            columns.append(column)
        if columns:
            yield from map(make_batch, zip(*columns, strict=True))
        else:
            yield make_batch(())
        skip = 0


@lru_cache(buckets.REMEMBERED_LAYOUTS)
def _sections(description: bytes) -> list[_Section]:
    """Parse a bucket's description. Most buckets of a stream have the same one."""
    sections = []
    for section in buckets.decode_sections(description):
        layout = buckets.ArrayLayout.of(section.arrays)
        row_edges = accumulate(section.sizes or [0], initial=0)
        batch_rows = [slice(start, stop) for start, stop in pairwise(row_edges)]
        array_bytes = []
        for shape, dtype in zip(layout.shapes, layout.types, strict=True):
            array_bytes.append(math.prod(shape) * dtype.itemsize)

        fields = []
        for start, stop in pairwise(accumulate(section.counts, initial=0)):
            has_array_per_batch = stop - start == len(batch_rows)
            is_small = sum(array_bytes[start:stop]) // len(batch_rows) <= _ALWAYS_COPIED_BYTES
            fields.append(_Field(start, stop, has_array_per_batch, is_small))
        sections.append(_Section(batch_maker(section.fields), layout, batch_rows, fields))
    return sections
