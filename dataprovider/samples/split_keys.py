"""The values that a source is split by.

A value's side depends only on its hash, so no value is kept. A split by an event number would
otherwise need a Python string for each row.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.plan.permutation import derive
from dataprovider.samples.class_names import tidied
from dataprovider.samples.field import Field
from dataprovider.samples.labels import slabs_of, storable
from dataprovider.samples.values import text

_AT_A_TIME = 4096  # values that are Python objects together


class SplitKeys(Struct, array_like=True, gc=False):
    """The values of some rows."""

    hashes: np.ndarray  # of the distinct values, ascending
    codes: np.ndarray | None  # each row's place in `hashes`; None if all rows have the first
    # (values, 2): the hash of each value that has outer space or the like, and that of its tidy
    # form.
    untidy: np.ndarray


class NumberField(Field):
    """A field whose keys are its numbers themselves: each "hash" is the bits of a float64.

    A sampler's weights are read in this way.
    """

    @classmethod
    def of(cls, field: Field) -> "NumberField":
        twin = object.__new__(cls)
        vars(twin).update(vars(field))
        return twin

    def __repr__(self) -> str:
        return f"numbers of {super().__repr__()}"


def keys_of_field(field: Field) -> Callable[..., SplitKeys]:
    """Return `read_keys`, or for a `NumberField` a function like it."""
    return _read_numbers if isinstance(field, NumberField) else read_keys


def _read_numbers(
    read: Callable[[range], Any], n_rows: int, where: str, chunk_rows: int = 1
) -> SplitKeys:
    numbers = np.empty(n_rows, np.float64)
    for rows, values in slabs_of(read, n_rows, chunk_rows):
        if values.size != len(values) or values.dtype.kind not in "biuf":
            given = f"{values.dtype} {values.shape[1:]}"
            raise DataError(
                f"{where}: weights need one number for each row, not {given}. On a grid, give a "
                "Field with the grid's sample_axis. For one of several numbers, give its columns."
            )
        numbers[rows.start : rows.stop] = values.ravel()
    # No number is looked for, so they need not be distinct or in order.
    codes = np.arange(n_rows, dtype=np.min_scalar_type(n_rows)) if n_rows > 1 else None
    return SplitKeys(numbers.view(np.uint64), codes, _as_pairs({}))


def read_keys(
    read: Callable[[range], Any], n_rows: int, where: str, chunk_rows: int = 1
) -> SplitKeys:
    """Read any single values. Equal ones have one hash, whatever their type."""
    hash_of_row = np.empty(n_rows, np.uint64)
    untidy: dict[int, int] = {}
    for rows, values in slabs_of(read, n_rows, chunk_rows):
        if values.size != len(values) or values.dtype.kind not in "biufSUMO":
            given = f"{values.dtype} {values.shape[1:]}"
            raise DataError(
                f"{where}: split_by needs one number or string for each row, not {given}. So does "
                "a GroupSampler."
            )
        distinct, places = np.unique(values.ravel(), return_inverse=True)
        hash_of_row[rows.start : rows.stop] = _hashes(_spellings(distinct), untidy)[places]
    return _from_hashes(hash_of_row, _as_pairs(untidy))


def keys_from_names(names: Sequence[str], codes: Array | None) -> SplitKeys:
    """Return the keys of rows that each have a code for one of some names."""
    untidy: dict[int, int] = {}
    keys = _from_hashes(_hashes(names, untidy), _as_pairs(untidy))
    if codes is None:
        return SplitKeys(_hashes(names[:1], {}), None, keys.untidy)
    if keys.codes is not None:
        keys.codes = keys.codes[codes]
    return keys


def join_keys(pieces: Sequence[tuple[SplitKeys, int]]) -> SplitKeys | None:
    """Return the keys of consecutive runs of rows, given with their lengths."""
    if not pieces:
        return None
    hashes = []
    for keys, n_rows in pieces:
        hashes.append(keys.hashes.repeat(n_rows) if keys.codes is None else keys.hashes[keys.codes])
    return _from_hashes(np.concatenate(hashes), np.concatenate([keys.untidy for keys, _ in pieces]))


def _spellings(distinct: Array) -> Iterator[str]:
    for start in range(0, len(distinct), _AT_A_TIME):
        for value in distinct[start : start + _AT_A_TIME].tolist():
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            yield storable(str(text(value)))


def _hashes(spellings: Iterable[str], untidy: dict[int, int]) -> Array:
    """Return the hash of each, and add those that are not tidy to `untidy`."""

    def hash_of(spelling: str) -> int:
        hashed = derive("split", spelling)
        tidy = tidied(spelling)
        if tidy != spelling:
            untidy[hashed] = derive("split", tidy)
        return hashed

    return np.fromiter(map(hash_of, spellings), np.uint64)


def _as_pairs(untidy: dict[int, int]) -> Array:
    return np.array(list(untidy.items()), np.uint64).reshape(-1, 2)


def _from_hashes(hash_of_row: Array, untidy: Array) -> SplitKeys:
    hashes = distinct(hash_of_row)
    if len(hashes) == 1:
        return SplitKeys(hashes, None, untidy)
    codes = np.empty(len(hash_of_row), np.min_scalar_type(len(hashes)))
    for start in range(0, len(codes), _AT_A_TIME):
        rows = slice(start, start + _AT_A_TIME)
        codes[rows] = hashes.searchsorted(hash_of_row[rows])
    return SplitKeys(hashes, codes, untidy)


def distinct(hashes: Array) -> Array:
    """Return each hash once, ascending. `np.unique` takes several times the memory for it."""
    ordered = np.sort(hashes)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    if is_first.all():
        return ordered
    firsts: Array = ordered[is_first]
    return firsts


def keys_at(keys: SplitKeys, rows: Array) -> SplitKeys:
    """Return the keys of some of the rows, without the values that none of those has."""
    if keys.codes is None:
        return keys
    return _from_hashes(keys.hashes[keys.codes[rows]], keys.untidy)
