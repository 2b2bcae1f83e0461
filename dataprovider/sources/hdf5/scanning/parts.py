"""What the fields of one file or group will look like, and whether they can be read at all."""

import math
import os
import posixpath
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from msgspec import Struct

from dataprovider import machine
from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined, nearest
from dataprovider.files.maps import opened
from dataprovider.files.stamps import Stamp
from dataprovider.sizes import MIB, TIB, format_size
from dataprovider.sources import records, values
from dataprovider.sources.hdf5 import open_files
from dataprovider.sources.hdf5.field import UNSET, Field
from dataprovider.sources.hdf5.reading import fields as reading
from dataprovider.sources.hdf5.scanning import storage
from dataprovider.sources.hdf5.stored import FORMAT, FORMAT_ATTRIBUTE, SHAPE_ATTRIBUTE, Origin, StoredDataset
from dataprovider.sources.labels import Labels, read_labels
from dataprovider.sources.source import TEXT, FieldInfo, Part

# A file that holds next to nothing is believed up to here.
_MAX_SPARSE_ROWS, _MAX_SPARSE_BYTES, _MAX_SPARSE_LABELS = 1 << 32, 4 * TIB, 1 << 27
_SIZE_SAMPLE = 16  # rows that give the size of a field whose rows vary


class _Found(Struct):
    origin: Origin
    info: FieldInfo
    lengths: list[tuple[str, int]]  # the rows of each dataset; an attribute has none
    examined: list[storage.Examined]


def scan_part(
    path: str, group: str | None, fields: Mapping[str, Field], label: Field | None, parallel: Mapping[Field, str]
) -> Part:
    """`parallel` has the file of each field that is not in `path`."""
    name = path if group is None else f"{path}::{group}"
    stamps = {each: Stamp.of(each) for each in (path, *parallel.values())}
    if group is None and not any(len(open_files.pool.file(each)) for each in stamps):
        return Part(name, 0, {}, records.encode({}), stamps=tuple(stamps.values()))
    found: dict[Field, _Found] = {}
    errors: list[DataProviderError] = []
    for field in dict.fromkeys([*fields.values(), *([label] if label else [])]):
        try:
            found[field] = _find(field, stamps[parallel.get(field, path)], group)
        except DataProviderError as error:
            errors.append(error)
    if errors:
        raise combined(errors)

    n_rows = _common_length(name, [length for each in found.values() for length in each.lengths])
    examined = [one for each in found.values() for one in each.examined]
    for each in examined:
        nbytes = math.prod(each.stored.shape) * each.stored.dtype.itemsize
        most_rows = _MAX_SPARSE_LABELS if label and each in found[label].examined else _MAX_SPARSE_ROWS
        if each.sparse and (n_rows > most_rows or nbytes > _MAX_SPARSE_BYTES):
            raise DataError(f"{storage.declared(each.stored)}, but the file holds next to none of it. Is it damaged?")

    infos, first, stop, row_bytes = {}, 0, n_rows, 0
    for output, field in fields.items():
        infos[output] = info = found[field].info
        if info.nbytes > 256 * MIB and info.nbytes > machine.memory():
            raise DataError(
                f"{storage.declared(found[field].examined[0].stored)}. One row of {output!r} would take "
                f"{format_size(info.nbytes)}, more than there is memory. Check sample_axis, columns and window."
            )
        row_bytes += _usual_size(field, found[field].origin, n_rows) if info.varies else info.nbytes
        if field.pad:
            infos[f"{output}_mask"] = FieldInfo(np.dtype(bool), (field.window,) if field.window else ())
        else:
            first, stop = max(first, -field.offset), min(stop, n_rows - field.offset - (field.window or 1) + 1)
    for output, field in fields.items():
        # The lengths that a writer stored are those that padding adds anyway.
        lengths = fields.get(f"{output}_length")
        if found[field].origin.row_shape and field.ragged != "list" and lengths == Field(f"{field.dataset}_length"):
            del infos[f"{output}_length"]
    return Part(
        name,
        n_rows,
        infos,
        records.encode({output: found[field].origin for output, field in fields.items()}),
        _chunk_rows([found[field].origin for field in fields.values() if not found[field].info.varies]),
        row_bytes,
        (first, stop) if first < stop else (0, 0),
        zlib.crc32(
            repr([each.checksum for field in sorted(fields) for each in found[fields[field]].examined]).encode()
        ),
        tuple(dict.fromkeys([*stamps.values(), *(stamp for each in examined for stamp in each.stamps)])),
        _labels(name, label, found[label], n_rows) if label and n_rows else None,
    )


def _find(field: Field, stamp: Stamp, group: str | None) -> _Found:
    path = stamp.path
    names = [posixpath.normpath(posixpath.join(group or "", name)) for name in field.datasets]
    nodes = [open_files.find(path, name) for name in names]
    if field.attribute is not None:
        constant = _attribute(f"{path}: {names[0]!r}", nodes[0], field)
        return _Found(Origin(constant=constant), FieldInfo(constant.dtype, constant.shape, field.ragged), [], [])

    examined, rows, lengths = [], [], []
    axis = None
    for name, node in zip(names, nodes, strict=True):
        where = f"{path}: {name!r}"
        if not isinstance(node, h5py.Dataset):
            inside = (
                [f"{name}/{key}" for key, _ in zip(node, range(100), strict=False)] if hasattr(node, "keys") else []
            )
            raise ConfigError(f"{where} is not a dataset. {nearest(name, inside)}")
        examined.append(storage.examine(path, name, node, stamp))
        stored = examined[-1].stored
        axis = _sample_axis(where, field, stored, node)
        lengths.append((name, 1 if axis is None else stored.shape[axis]))
        shape = tuple(length for index, length in enumerate(stored.shape) if index != axis)
        rows.append(_row(where, field, stored.dtype, shape) if lengths[-1][1] else (TEXT, ()))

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
    arrays = tuple(each.stored for each in examined)
    blockwise = not info.varies and any(each.route != "map" or axis for each in arrays)
    return _Found(
        Origin(arrays, axis, None, row_shape), FieldInfo(dtype, info.shape, field.ragged, blockwise), lengths, examined
    )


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
    members = reading.members(field, dtype)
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
    reading.select(field, value[None], out)
    return out.reshape(shape)


def _common_length(name: str, lengths: list[tuple[str, int]]) -> int:
    for dataset, length in lengths[1:]:
        if length != lengths[0][1]:
            raise DataError(
                f"{name}: {dataset!r} has {length:,} rows but {lengths[0][0]!r} has {lengths[0][1]:,}. The fields of a "
                "source need the same number of rows; for rows along another axis, use Field(sample_axis=...)."
            )
    return lengths[0][1] if lengths else 1


def _usual_size(field: Field, origin: Origin, n_rows: int) -> int:
    if not n_rows:
        return 0
    rows = reading.read_varying(field, origin, np.unique(np.linspace(0, n_rows - 1, _SIZE_SAMPLE).astype(np.int64)))
    return sum(len(row) if isinstance(row, str) else row.nbytes for row in rows) // len(rows)


def _chunk_rows(origins: Sequence[Origin]) -> int:
    """The fewest rows that are worth decoding together.

    A dataset whose chunks span more rows than that is decoded again for each block. That is accepted while it adds
    at most half to the work, so that long chunks of labels do not make huge blocks of images.
    """
    row_bytes: dict[int, int] = {}  # of the datasets whose chunks span so many rows
    for origin in origins:
        for stored in origin.arrays:
            if origin.axis is not None and (length := stored.shape[origin.axis]):
                span = min(length, stored.chunks[origin.axis]) if stored.chunks else 1
                row_bytes[span] = row_bytes.get(span, 0) + math.prod(stored.shape) // length * stored.dtype.itemsize
    spans, total = sorted(row_bytes), max(1, sum(row_bytes.values()))
    for index, span in enumerate(spans[:-1]):
        wasted = sum(longer * row_bytes[longer] for longer in spans[index + 1 :])
        rows = max(1, -(-2 * wasted // (total * span))) * span
        if rows < spans[index + 1]:
            return rows
    return spans[-1] if spans else 1


def _labels(name: str, label: Field, found: _Found, n_rows: int) -> Labels:
    if found.origin.constant is not None:
        constant = found.origin.constant
        return _constant_label(read_labels(lambda _: constant[None], 1, f"{name}: attribute {label.attribute!r}"))

    def read(rows: range) -> Any:
        if found.info.varies:
            return reading.read_varying(label, found.origin, np.asarray(rows))
        out = np.empty((len(rows), *found.info.shape), found.info.dtype)
        reading.read_fixed(label, found.origin, n_rows, rows, out)
        return out

    if -1 in found.info.shape or found.info.nbytes > MIB:
        raise DataError(f"{name}: {label.dataset!r} has rows of shape {found.info.shape}, which cannot be labels.")
    return read_labels(read, n_rows, f"{name}: {label.dataset!r}", _chunk_rows([found.origin]))


def _constant_label(one: Labels) -> Labels:
    if one.codes is not None:  # a one-hot attribute
        one.names.insert(0, one.names.pop(int(one.codes[0])))
    return Labels(one.names, None)
