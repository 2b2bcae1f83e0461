"""The fields of a batch: one description that holds for every part of every source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from dataprovider.errors import ConfigError, DataError, DataProviderError
from dataprovider.samples.part import BYTES, TEXT, FieldInfo, Part, Ragged, sparse_difference


@dataclass(frozen=True)
class BatchField:
    """One field, as all parts agree on it."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # -1 where rows differ
    ragged: Ragged | None
    is_sparse: bool = False  # Then a batch has `<name>_indices` too.

    @property
    def type_name(self) -> str:
        return "text" if self.dtype.kind == "U" else str(self.dtype)

    @property
    def has_lengths(self) -> bool:
        return self.ragged in ("pad", "concat") and bool(self.shape)

    @property
    def has_any_width(self) -> bool:
        """Whether it holds strings, whose type is as wide as each batch needs."""
        return self.dtype in (TEXT, BYTES)

    @cached_property
    def fixed(self) -> bool:
        """Whether it is one plain array, however many batches are read together."""
        return self.ragged is None and not self.has_any_width

    @property
    def nbytes(self) -> int:
        """The bytes of one row, or 0 if rows differ."""
        if not self.fixed:
            return 0
        return math.prod(self.shape) * self.dtype.itemsize


def conflicts(parts: Sequence[Part]) -> list[DataProviderError]:
    """Return an error for every way in which a part's fields differ from the most usual ones."""
    kinds = _by_fields(parts)
    if not kinds:
        return []
    usual = max(kinds, key=len)[0]
    errors: list[DataProviderError] = []
    for alike in kinds:
        fields = alike[0].fields
        if fields.keys() != usual.fields.keys():
            problem = (
                f"has the fields {list(fields)}, but {usual.name} has {list(usual.fields)}. Fields "
                "are matched by name: rename them with fields={'name': 'dataset'}."
            )
            errors += [ConfigError(f"{part.name} {problem}") for part in alike]
            continue
        for name, info in fields.items():
            difference = _difference(info, usual.fields[name], usual.name)
            if difference:
                errors += [DataError(f"{part.name}: {name!r} {difference}") for part in alike]
    return errors


def _by_fields(parts: Sequence[Part]) -> list[list[Part]]:
    """Group the parts that have rows by their fields."""
    groups: dict[tuple[tuple[str, FieldInfo], ...], list[Part]] = {}
    with_rows = [part for part in parts if part.n_rows]
    # Like parts share one dict, so a run of them is hashed only once.
    for _, run in groupby(with_rows, lambda part: id(part.fields)):
        alike = list(run)
        groups.setdefault(tuple(alike[0].fields.items()), []).extend(alike)
    return list(groups.values())


def _difference(info: FieldInfo, usual: FieldInfo, usual_part: str) -> str | None:
    """Return the rest of a sentence about a field, if it cannot share a batch with the usual."""
    if difference := sparse_difference(info, usual, usual_part):
        return difference
    differ_in_width_only = info.dtype.kind == usual.dtype.kind and info.dtype.kind in "US"
    if info.dtype != usual.dtype and not differ_in_width_only:
        cure = "Choose one with Field(dtype=...)."
        return f"has the type {info.dtype}, but {usual.dtype} in {usual_part}. {cure}"

    later_axes_differ = info.shape[1:] != usual.shape[1:] or -1 in info.shape[1:]
    if "concat" in (info.ragged, usual.ragged) and later_axes_differ:
        rule = "ragged='concat' lets only the first axis differ."
        return f"has rows of shape {info.shape}, and {usual.shape} in {usual_part}. {rule}"

    problem = f"has rows of shape {info.shape}, but {usual.shape} in {usual_part}."
    cure = "Use Field(ragged='pad') or Field(ragged='list') for rows that differ in size"
    if len(info.shape) != len(usual.shape):
        return f"{problem} {cure}; they still need the same number of axes."
    may_differ = info.ragged or usual.ragged or -1 in info.shape or -1 in usual.shape
    if info.shape != usual.shape and not may_differ:
        return f"{problem} {cure}."
    return None


def unify(parts: Sequence[Part]) -> list[BatchField]:
    """Return the fields of parts that have rows and no conflicts, in the first part's order."""
    fields = []
    for name in parts[0].fields:
        infos = {part.fields[name] for part in parts}
        fields.append(_merge(name, list(infos)))
    return fields


def _merge(name: str, infos: list[FieldInfo]) -> BatchField:
    # Only strings can differ in type. The widest wins, and one of any width has the size 0.
    dtypes = [info.dtype for info in infos]
    dtype = max(dtypes, key=lambda candidate: candidate.itemsize or math.inf)
    shape = []
    for lengths in zip(*(info.shape for info in infos), strict=True):
        shape.append(lengths[0] if len(set(lengths)) == 1 else -1)
    asked_for = [info.ragged for info in infos if info.ragged]
    ragged: Ragged | None = None
    if asked_for:
        ragged = min(asked_for)  # "concat" goes before "list", and that before "pad".
    elif -1 in shape:
        ragged = "pad"
    return BatchField(name, dtype, tuple(shape), ragged, is_sparse=infos[0].n_columns is not None)
