"""The type and shape that a field delivers a stored row in, and the columns that it picks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.errors import ConfigError, DataError, nearest
from dataprovider.formats.info import element_of, is_text, marks_of
from dataprovider.samples import rounding, values
from dataprovider.samples.field import Field
from dataprovider.samples.part import BYTES, TEXT
from dataprovider.samples.stand_ins import LackingError
from dataprovider.samples.stored import Columns

RowType = tuple[np.dtype[Any], tuple[int, ...]]
"""The type and the shape of one row."""

_NUMBERS = "biufc"
_CURES_FOR_A_CAST = {
    "S": " dtype=bytes leaves strings undecoded.",
    "V": " With ragged, opaque bytes come as rows of uint8.",
}


def as_tuple(columns: Columns) -> tuple[int | str, ...]:
    """Return the columns that are named, which are none for a whole row."""
    if columns is None:
        return ()
    if isinstance(columns, tuple):
        return columns
    return (columns,)


def columns_of(field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Columns:
    """Return what a field picks from rows of this type and shape, with no index negative."""
    members = _members(field, dtype)
    if members is not None or field.columns is None:
        return members
    indices = (np.asarray(field.columns) % shape[0]).tolist()
    if isinstance(field.columns, tuple):
        return tuple(indices)
    return int(indices)


def rounded_columns(
    field: Field, stored: np.dtype[Any], columns: Columns, delivered: np.dtype[Any]
) -> list[Columns]:
    """Return those of the picked columns whose values the field's common type may round."""
    if field.dtype is not None:
        return []
    if stored.names is None:
        return [columns] if rounding.may_round(stored, delivered) else []
    members = [name for name in as_tuple(columns) if isinstance(name, str)]
    return [name for name in members if rounding.may_round(stored[name].base, delivered)]


def _members(field: Field, dtype: np.dtype[Any]) -> str | tuple[str, ...] | None:
    """Return the members of a compound type that the field picks.

    A cast to a plain type picks all.
    """
    columns = field.columns
    if columns is None and field.dtype is not None and field.dtype.names is None:
        return dtype.names
    if isinstance(columns, str):
        return columns
    if isinstance(columns, tuple) and isinstance(columns[0], str):
        return tuple(map(str, columns))
    return None


def row_type(where: str, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> RowType:
    """Return the type and shape that a stored row of this type and shape is delivered in."""
    members = _members(field, dtype)
    if members is not None:
        return _type_of_members(where, field, dtype, shape, members)
    if field.columns is not None:
        shape = _shape_of_columns(where, field, dtype, shape)
    return _type_of_values(where, field, dtype, shape)


def _type_of_members(
    where: str,
    field: Field,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    members: str | tuple[str, ...],
) -> RowType:
    if dtype.names is None:
        raise ConfigError(
            f"{where} has the type {dtype}, which has no members. Give columns as indices."
        )
    wanted = [members] if isinstance(members, str) else list(members)
    if lacking := [name for name in wanted if name not in dtype.names]:
        message = f"{where} has no member {lacking[0]!r}. {nearest(lacking[0], dtype.names)}"
        raise LackingError.of_columns(message, lacking)

    rows = [
        _type_of_values(where, field, dtype[name].base, (*shape, *dtype[name].shape))
        for name in wanted
    ]
    if isinstance(members, str):
        return rows[0]
    if any(dtype[name].hasobject for name in wanted):
        raise ConfigError(
            f"{where}: members of variable length cannot be stacked. Give each a field of its own."
        )
    return stacked_type(f"{where}: the members {wanted}", rows)


def _shape_of_columns(
    where: str, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[int, ...]:
    indices = np.asarray(field.columns)
    if dtype.hasobject:
        raise ConfigError(
            f"{where} has a variable-length type, so columns can only name members of it."
        )
    if not shape or indices.min() < -shape[0] or indices.max() >= shape[0]:
        cure = f" Its members are {list(dtype.names)}." if dtype.names else ""
        raise ConfigError(
            f"{where} has rows of shape {shape}, which lack the columns {field.columns}.{cure}"
        )
    return (*indices.shape, *shape[1:])


def _type_of_values(
    where: str, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> RowType:
    """Apply the field's cast, to rows whose columns have been picked."""
    refuse_references(where, dtype)
    cast = field.dtype
    if cast == TEXT and dtype.kind in "SUO":
        cast = None  # Text is decoded anyway.
    if cast is not None and cast == BYTES:
        if dtype.kind == "S":
            return np.dtype(dtype.str), shape
        if dtype.hasobject and is_text(dtype):
            return BYTES, shape

    if dtype.hasobject:
        if is_text(dtype) and cast is None:
            return TEXT, shape
        element = element_of(dtype)
        if element is None or element.hasobject or shape:
            cure = " Pick its members with Field(columns=...)." if dtype.names else ""
            raise DataError(
                f"{where} has the type {dtype} and rows of shape {shape}, "
                f"which make no array.{cure}"
            )
        dtype = element.base
        shape = (-1, *element.shape)

    if cast is None:
        return values.delivered(dtype), shape
    if not _can_cast(dtype, cast):
        cure = _CURES_FOR_A_CAST.get(dtype.kind, "")
        raise ConfigError(f"{where} has the type {dtype}, which cannot be cast to {cast}.{cure}")
    return cast, shape


def _can_cast(stored: np.dtype[Any], cast: np.dtype[Any]) -> bool:
    if not cast.itemsize:
        return False
    if stored.kind in _NUMBERS and cast.kind in _NUMBERS:
        return stored.kind != "c" or cast.kind == "c"
    return stored.kind + cast.kind in ("SS", "SU") or np.can_cast(stored, cast, "same_kind")


def references_in(dtype: np.dtype[Any]) -> str | None:
    """Return "object references" or "region references" if that is what values of this type are."""
    element = element_of(dtype.base)
    kind = marks_of(dtype.base if element is None else element).get("ref")
    if kind is None:
        return None
    return "region references" if kind.__name__ == "RegionReference" else "object references"


def refuse_references(where: str, dtype: np.dtype[Any]) -> None:
    if references := references_in(dtype):
        raise references_error(where, references)


def references_error(where: str, references: str) -> DataError:
    return DataError(
        f"{where} holds {references}, "
        "which point to other data in the file, as MATLAB's cell arrays do. They "
        "make no array. Name the datasets that they point to, with groups= if each is a sample."
    )


def stacked_type(what: str, rows: Sequence[RowType]) -> RowType:
    """Return the type and shape of several rows that lie side by side on a new last axis."""
    dtypes = [dtype for dtype, _ in rows]
    shapes = [shape for _, shape in rows]
    if len(set(shapes)) > 1:
        raise DataError(f"{what} cannot be stacked, since their rows have the shapes {shapes}.")
    families = {"number" if dtype.kind in _NUMBERS else dtype.kind for dtype in dtypes}
    if len(set(dtypes)) > 1 and len(families - {"V"}) != 1:
        raise DataError(
            f"{what} cannot be stacked, since they have the types {list(map(str, dtypes))}."
        )
    common = TEXT if TEXT in dtypes else np.result_type(*dtypes)
    if common.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes):
        raise DataError(f"{what} have no common integer type. Choose one with Field(dtype=...).")
    return common, (*shapes[0], len(rows))
