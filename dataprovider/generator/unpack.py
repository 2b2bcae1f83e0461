"""Cuts a bucket's memory into batches.

A bucket has sections, each with some batches of the same fields. In a section, a field is either
one array with the rows of all its batches, or one array for each batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Bytes
from dataprovider.generator.batch import Batch, batch_maker
from dataprovider.memory import buckets
from dataprovider.sizes import KIB

# Arrays up to this size are copied even from a lent bucket. That costs a microsecond, and a list of
# labels that the user keeps then holds on to no bucket.
_ALWAYS_COPIED_BYTES = 16 * KIB
_SLAB_BYTES = 64 * KIB  # A small array that the user keeps holds on to no more than this.


class _Field(NamedTuple):
    start: int  # Its arrays are those from `start` to `stop` among the section's.
    stop: int
    has_array_per_batch: bool
    is_small: bool


class _Section(NamedTuple):
    make_batch: Callable[[Iterable[Array]], Batch]
    layout: buckets.ArrayLayout
    batch_rows: list[slice]  # of each batch, in an array that has the rows of all
    n_rows: list[int]  # of each batch
    fields: list[_Field]


def unpack(memory: Bytes, skip: int, lent: bool) -> Iterator[tuple[Batch, int]]:
    """Yield a bucket's batches after the first `skip`. They are copies, unless it is `lent`.

    Each comes with its number of rows, or with 0 if that cannot be told. A `process_function` may
    return any shapes, so the number is good only for statistics.
    """
    for make_batch, layout, batch_rows, n_rows, fields in _sections(buckets.description_of(memory)):
        if skip >= len(batch_rows):
            skip -= len(batch_rows)
            continue
        # Built-in iterators do the work for each batch. After a training step, every line of
        # Python would be a miss in the CPU's cache.
        arrays = layout.views(memory)
        columns: list[Iterable[Array]] = []
        for start, stop, has_array_per_batch, is_small in fields:
            column: Iterable[Array]
            if has_array_per_batch:
                column = arrays[start + skip : stop]
                if is_small or not lent:
                    column = map(np.ndarray.copy, column)
            elif is_small:
                column = _copied_in_slabs(arrays[start], batch_rows, n_rows, skip)
            else:
                column = map(arrays[start].__getitem__, batch_rows[skip:])
                if not lent:
                    column = map(np.ndarray.copy, column)
            columns.append(column)
        if columns:
            batches = map(make_batch, zip(*columns, strict=True))
            yield from zip(batches, n_rows[skip:], strict=True)
        else:
            yield make_batch(()), 0
        skip = 0


def _copied_in_slabs(
    array: Array, batch_rows: list[slice], n_rows: list[int], skip: int
) -> Iterator[Array]:
    """Return the batches of a small field. Equally long ones are copied several at a time."""
    n_equal = sum(1 for _ in takewhile(n_rows[0].__eq__, n_rows))
    equal = array[: n_equal * n_rows[0]].reshape(n_equal, n_rows[0], *array.shape[1:])
    step = max(1, _SLAB_BYTES // max(1, equal[0].nbytes))
    slabs = (equal[first : first + step].copy() for first in range(skip, n_equal, step))
    others = (array[rows].copy() for rows in batch_rows[max(skip, n_equal) :])
    return chain(chain.from_iterable(slabs), others)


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
        n_rows = section.sizes or [_length_of_last(layout.shapes)]
        sections.append(_Section(batch_maker(section.fields), layout, batch_rows, n_rows, fields))
    return sections


def _length_of_last(shapes: list[tuple[int, ...]]) -> int:
    if shapes and shapes[-1]:
        return shapes[-1][0]
    return 0
