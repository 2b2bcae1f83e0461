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


def columns_of(field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Columns:
    """What a field picks from rows of this type and shape, with no index negative."""
    if (members := _members(field, dtype)) is not None or field.columns is None:
        return members
    indices = (np.asarray(field.columns) % shape[0]).tolist()
    return tuple(indices) if isinstance(field.columns, tuple) else int(indices)


def rounded_columns(field: Field, stored: np.dtype[Any], columns: Columns, delivered: np.dtype[Any]) -> list[Columns]:
    """Return those of the picked columns whose values the field's common type may round."""
    if field.dtype is not None:
        return []
    if stored.names is None:
        return [columns] if rounding.may_round(stored, delivered) else []
    members = columns if isinstance(columns, tuple) else (columns,)
    return [name for name in members if isinstance(name, str) and rounding.may_round(stored[name].base, delivered)]


def _members(field: Field, dtype: np.dtype[Any]) -> str | tuple[str, ...] | None:
    """The members of a compound type that the field picks. A cast to a plain type picks them all."""
    columns = field.columns
    if columns is None:
        return dtype.names if field.dtype is not None and field.dtype.names is None else None
    if isinstance(columns, tuple):
        return tuple(map(str, columns)) if isinstance(columns[0], str) else None
    return columns if isinstance(columns, str) else None


def row_type(
    where: str, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The delivered type and shape of one stored row."""
    members = _members(field, dtype)
    if members is not None:
        if dtype.names is None:
            raise ConfigError(f"{where} has the type {dtype}, which has no members. Give columns as indices.")
        wanted = (members,) if isinstance(members, str) else members
        if lacking := [name for name in wanted if name not in dtype.names]:
            message = f"{where} has no member {lacking[0]!r}. {nearest(lacking[0], dtype.names)}"
            raise LackingError.of_columns(message, lacking)
        if isinstance(members, str):
            return _element(where, field, dtype[members].base, (*shape, *dtype[members].shape))
        rows = [_element(where, field, dtype[name].base, (*shape, *dtype[name].shape)) for name in members]
        if any(dtype[name].hasobject for name in members):
            raise ConfigError(f"{where}: members of variable length cannot be stacked. Give each a field of its own.")
        return stacked_type(f"{where}: the members {list(members)}", rows)
    if field.columns is not None:
        indices = np.asarray(field.columns)
        if dtype.hasobject:
            raise ConfigError(f"{where} has a variable-length type, so columns can only name members of it.")
        if not shape or indices.min() < -shape[0] or indices.max() >= shape[0]:
            cure = f" Its members are {list(dtype.names)}." if dtype.names else ""
            raise ConfigError(f"{where} has rows of shape {shape}, which lack the columns {field.columns}.{cure}")
        shape = (*indices.shape, *shape[1:])
    return _element(where, field, dtype, shape)


def _element(
    where: str, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    refuse_references(where, dtype)
    cast = None if field.dtype == TEXT and dtype.kind in "SUO" else field.dtype
    if cast is not None and cast == BYTES and is_text(dtype) and dtype.kind != "U":
        return np.dtype(dtype.str) if dtype.kind == "S" else BYTES, shape
    if dtype.hasobject:
        base = element_of(dtype)
        if is_text(dtype) and cast is None:
            return TEXT, shape
        if base is None or base.hasobject or shape:
            cure = " Pick its members with Field(columns=...)." if dtype.names else ""
            raise DataError(f"{where} has the type {dtype} and rows of shape {shape}, which make no array.{cure}")
        dtype, shape = base.base, (-1, *base.shape)
    if cast is None:
        return values.delivered(dtype), shape
    kinds = dtype.kind + cast.kind
    numeric = all(kind in "biufc" for kind in kinds) and (dtype.kind != "c" or cast.kind == "c")
    if not (cast.itemsize and (numeric or kinds in ("SS", "SU") or np.can_cast(dtype, cast, "same_kind"))):
        cures = {
            "S": " dtype=bytes leaves strings undecoded.",
            "V": " With ragged, opaque bytes come as rows of uint8.",
        }
        raise ConfigError(f"{where} has the type {dtype}, which cannot be cast to {cast}.{cures.get(dtype.kind, '')}")
    return cast, shape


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
        f"{where} holds {references}, which point to other data in the file, as MATLAB's cell arrays do. They "
        "make no array. Name the datasets that they point to, with groups= if each is a sample."
    )


def stacked_type(
    what: str, rows: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtypes, shapes = zip(*rows, strict=True)
    if len(set(shapes)) > 1:
        raise DataError(f"{what} cannot be stacked, since their rows have the shapes {list(shapes)}.")
    if len(set(dtypes)) > 1 and len({"number" if each.kind in "biufc" else each.kind for each in dtypes} - {"V"}) != 1:
        raise DataError(f"{what} cannot be stacked, since they have the types {[str(each) for each in dtypes]}.")
    common = TEXT if TEXT in dtypes else np.result_type(*dtypes)
    if common.kind == "f" and all(each.kind in "biu" for each in dtypes):
        raise DataError(f"{what} have no common integer type. Choose one with Field(dtype=...).")
    return common, (*shapes[0], len(rows))
