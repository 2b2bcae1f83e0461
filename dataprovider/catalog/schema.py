"""The fields of a batch: one description that holds for every part of every source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from dataprovider.errors import ConfigError, DataError, DataProviderError
from dataprovider.samples.part import BYTES, TEXT, FieldInfo, Part, Ragged


@dataclass(frozen=True)
class BatchField:
    """One field as all parts agree on it. A `fixed` one is a plain array, however many batches are read together."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # -1 where rows differ
    ragged: Ragged | None

    @property
    def type_name(self) -> str:
        return "text" if self.dtype.kind == "U" else str(self.dtype)

    @property
    def has_lengths(self) -> bool:
        return self.ragged in ("pad", "concat") and bool(self.shape)

    @property
    def has_any_width(self) -> bool:
        """Strings, whose type is as wide as each batch needs."""
        return self.dtype in (TEXT, BYTES)

    @cached_property
    def fixed(self) -> bool:
        return self.ragged is None and not self.has_any_width

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.fixed else 0


def conflicts(parts: Sequence[Part]) -> list[DataProviderError]:
    """Every way in which a part with rows differs from the most usual kind."""
    kinds: dict[tuple[tuple[str, FieldInfo], ...], list[Part]] = {}
    for _, run in groupby((part for part in parts if part.n_rows), lambda part: id(part.fields)):
        alike = list(run)
        kinds.setdefault(tuple(alike[0].fields.items()), []).extend(alike)
    errors: list[DataProviderError] = []
    usuals = max(kinds.values(), key=len, default=[])
    for members in kinds.values():
        usual, fields = usuals[0], members[0].fields
        if fields.keys() != usual.fields.keys():
            problem = (
                f"has the fields {list(fields)}, but {usual.name} has {list(usual.fields)}. Fields are matched by "
                "name: rename them with fields={'name': 'dataset'}."
            )
            errors += [ConfigError(f"{part.name} {problem}") for part in members]
            continue
        for name, info in fields.items():
            if difference := _conflict(info, usual.fields[name], usual.name):
                errors += [DataError(f"{part.name}: {name!r} {difference}") for part in members]
    return errors


def unify(parts: Sequence[Part]) -> list[BatchField]:
    """The fields of parts that have rows and no conflicts. The first part gives their order."""
    return [_merge(name, list({part.fields[name] for part in parts})) for name in parts[0].fields]


def _conflict(info: FieldInfo, first: FieldInfo, other: str) -> str | None:
    if info.dtype != first.dtype and info.dtype.kind + first.dtype.kind not in ("UU", "SS"):
        return f"has the type {info.dtype}, but {first.dtype} in {other}. Choose one with Field(dtype=...)."
    if "concat" in (info.ragged, first.ragged) and (info.shape[1:] != first.shape[1:] or -1 in info.shape[1:]):
        return (
            f"has rows of shape {info.shape}, and {first.shape} in {other}. ragged='concat' lets only the first axis "
            "differ."
        )
    loose = info.ragged or first.ragged or -1 in info.shape or -1 in first.shape
    if len(info.shape) != len(first.shape) or (info.shape != first.shape and not loose):
        cure = "Use Field(ragged='pad') or Field(ragged='list') for rows that differ in size"
        cure += "." if len(info.shape) == len(first.shape) else "; they still need the same number of axes."
        return f"has rows of shape {info.shape}, but {first.shape} in {other}. {cure}"
    return None


def _merge(name: str, infos: list[FieldInfo]) -> BatchField:
    dtypes = [info.dtype for info in infos]
    dtype = max(dtypes, key=lambda each: each.itemsize or math.inf)
    shape = tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in zip(*(i.shape for i in infos), strict=True))
    ragged = min((info.ragged for info in infos if info.ragged), default="pad" if -1 in shape else None)
    return BatchField(name, dtype, shape, ragged)
