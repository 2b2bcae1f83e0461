"""What one field of one file or group will look like, and whether it can be read at all."""

import os
import posixpath
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, nearest
from dataprovider.files.maps import opened
from dataprovider.sources import values
from dataprovider.sources.hdf5.field import UNSET, Field
from dataprovider.sources.hdf5.open_files import find
from dataprovider.sources.hdf5.scanning.storage import Examined, Examiner
from dataprovider.sources.hdf5.stored import FORMAT, FORMAT_ATTRIBUTE, SHAPE_ATTRIBUTE, StoredDataset
from dataprovider.sources.source import TEXT, FieldInfo
from dataprovider.sources.stored import Columns


class FoundField(Struct):
    """A field, and the datasets or the attribute behind it."""

    field: Field
    info: FieldInfo
    examined: list[Examined] = []
    datasets: list[Any] = []  # h5py's
    lengths: list[tuple[str, int]] = []  # the name and the rows of each dataset
    axis: int | None = 0
    row_shape: tuple[int, ...] | None = None  # of rows that `H5Writer` stored flat
    constant: Array | None = None  # an attribute, as it is delivered


def find_field(examiner: Examiner, field: Field, path: str, group: str | None) -> FoundField:
    names = [posixpath.normpath(posixpath.join(group or "", name)) for name in field.datasets]
    nodes = [find(examiner.files, path, name) for name in names]
    if field.attribute is not None:
        constant = _attribute(f"{path}: {names[0]!r}", nodes[0], field)
        return FoundField(field, FieldInfo(constant.dtype, constant.shape, field.ragged), constant=constant)

    examined, rows, lengths = [], [], []
    axis = None
    for name, node in zip(names, nodes, strict=True):
        where = f"{path}: {name!r}"
        if not isinstance(node, h5py.Dataset):
            inside = (
                [f"{name}/{key}" for key, _ in zip(node, range(100), strict=False)] if hasattr(node, "keys") else []
            )
            raise ConfigError(f"{where} is not a dataset. {nearest(name, inside)}")
        examined.append(examiner.examine(path, name, node))
        stored = examined[-1].stored
        axis = _sample_axis(where, field, stored, node)
        lengths.append((name, 1 if axis is None else stored.shape[axis]))
        rows.append(_row(where, field, stored.dtype, stored.row_shape(axis)) if lengths[-1][1] else (TEXT, ()))

    dtype, shape = rows[0]
    if not isinstance(field.dataset, str) and all(length for _, length in lengths):
        dtype, shape = _stacked(f"{path}: {list(field.dataset)}", rows)
    row_shape = _written_shape(path, nodes[0]) if examined[0].stored.dtype.hasobject and axis == 0 else None
    shape = row_shape or shape
    info = FieldInfo(dtype, (field.window, *shape) if field.window else shape, field.ragged)
    if info.varies and lengths[0][1] and (field.window or field.offset or axis or not isinstance(field.dataset, str)):
        raise ConfigError(
            f"{path}: {names[0]!r} has a variable-length type, which cannot be stacked, windowed, offset or read "
            "along another axis."
        )
    blockwise = not info.varies and any(each.stored.route != "map" or axis for each in examined)
    info = FieldInfo(dtype, info.shape, field.ragged, blockwise)
    return FoundField(field, info, examined=examined, datasets=nodes, lengths=lengths, axis=axis, row_shape=row_shape)


def columns_of(field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Columns:
    """What a field picks from rows of this type and shape, with no index negative."""
    if (members := _members(field, dtype)) is not None or field.columns is None:
        return members
    indices = (np.asarray(field.columns) % shape[0]).tolist()
    return tuple(indices) if isinstance(field.columns, tuple) else int(indices)


def _members(field: Field, dtype: np.dtype[Any]) -> str | tuple[str, ...] | None:
    """The members of a compound type that the field picks. A cast to a plain type picks them all."""
    columns = field.columns
    if columns is None:
        return dtype.names if field.dtype is not None and field.dtype.names is None else None
    if isinstance(columns, tuple):
        return tuple(map(str, columns)) if isinstance(columns[0], str) else None
    return columns if isinstance(columns, str) else None


def _written_shape(path: str, dataset: Any) -> tuple[int, ...] | None:
    if SHAPE_ATTRIBUTE not in dataset.attrs:
        return None
    if (version := dataset.file.attrs.get(FORMAT_ATTRIBUTE, FORMAT)) > FORMAT:
        raise DataError(f"{path} has format version {version}, and this release reads {FORMAT}. Upgrade it.")
    return tuple(dataset.attrs[SHAPE_ATTRIBUTE].tolist())


def _sample_axis(where: str, field: Field, stored: StoredDataset, dataset: Any) -> int | None:
    axis = field.sample_axis
    if axis == UNSET and stored.rank > 1 and is_matlab(stored.holder.path):
        raise ConfigError(
            f"{where} is in a MATLAB file, which stores axes reversed: its shape here is {stored.shape}. Say which "
            "axis the rows run along with Field(sample_axis=...); -1 is MATLAB's first."
        )
    if axis is None:
        if dataset.shape is None:
            raise DataError(f"{where} is empty: it has no shape.")
        return None
    axis = 0 if axis == UNSET else axis
    if not -len(stored.shape) <= axis < len(stored.shape):
        raise ConfigError(
            f"{where} has the shape {stored.shape}, and so no axis {axis} for rows to run along. "
            "Field(sample_axis=None) makes the whole dataset one row."
        )
    return axis % len(stored.shape)


def is_matlab(path: str) -> bool:
    with opened(path) as fd:
        return os.pread(fd, 6, 0) == b"MATLAB"


def _row(
    where: str, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The delivered type and shape of one stored row."""
    members = _members(field, dtype)
    if members is not None:
        if dtype.names is None:
            raise ConfigError(f"{where} has the type {dtype}, which has no members. Give columns as indices.")
        for name in (members,) if isinstance(members, str) else members:
            if name not in dtype.names:
                raise ConfigError(f"{where} has no member {name!r}. {nearest(name, dtype.names)}")
        if isinstance(members, str):
            return _element(where, field, dtype[members].base, (*shape, *dtype[members].shape))
        rows = [_element(where, field, dtype[name].base, (*shape, *dtype[name].shape)) for name in members]
        if any(dtype[name].hasobject for name in members):
            raise ConfigError(f"{where}: members of variable length cannot be stacked. Give each a field of its own.")
        return _stacked(f"{where}: the members {list(members)}", rows)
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
    cast = None if field.dtype == TEXT and dtype.kind in "SO" else field.dtype
    if dtype.hasobject:
        base = h5py.check_vlen_dtype(dtype)
        if h5py.check_string_dtype(dtype) and cast is None:
            return TEXT, shape
        if not isinstance(base, np.dtype) or base.hasobject or shape:
            cure = " Pick its members with Field(columns=...)." if dtype.names else ""
            raise DataError(f"{where} has the type {dtype} and rows of shape {shape}, which make no array.{cure}")
        dtype, shape = base.base, (-1, *base.shape)
    if cast is None:
        return values.delivered(dtype), shape
    kinds = dtype.kind + cast.kind
    numeric = all(kind in "biufc" for kind in kinds) and (dtype.kind != "c" or cast.kind == "c")
    if not (cast.itemsize and (numeric or kinds in ("SS", "SU") or np.can_cast(dtype, cast, "same_kind"))):
        raise ConfigError(f"{where} has the type {dtype}, which cannot be cast to {cast}.")
    return cast, shape


def _stacked(what: str, rows: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtypes, shapes = zip(*rows, strict=True)
    if len(set(shapes)) > 1:
        raise DataError(f"{what} cannot be stacked, since their rows have the shapes {list(shapes)}.")
    if len(set(dtypes)) > 1 and len({"number" if each.kind in "biufc" else each.kind for each in dtypes} - {"V"}) != 1:
        raise DataError(f"{what} cannot be stacked, since they have the types {[str(each) for each in dtypes]}.")
    common = TEXT if TEXT in dtypes else np.result_type(*dtypes)
    if common.kind == "f" and all(each.kind in "biu" for each in dtypes):
        raise DataError(f"{what} have no common integer type. Choose one with Field(dtype=...).")
    return common, (*shapes[0], len(rows))


def _attribute(where: str, node: Any, field: Field) -> Array:
    if field.attribute not in node.attrs:
        raise ConfigError(f"{where} has no attribute {field.attribute!r}. {nearest(field.attribute, node.attrs)}")
    where = f"{where}, attribute {field.attribute!r},"
    value = np.asarray(node.attrs[field.attribute])
    if value.dtype == object and all(isinstance(each, str | bytes) for each in value.ravel().tolist()):
        value = values.text(value)
    dtype, shape = _row(where, field, value.dtype, value.shape)
    if -1 in shape or dtype == TEXT:
        raise DataError(f"{where} has a variable-length type, which makes no array.")
    out = np.empty((1, *shape), dtype)
    with np.errstate(invalid="ignore"):
        values.select(value[None], columns_of(field, value.dtype, value.shape), out)
    return out.reshape(shape)
