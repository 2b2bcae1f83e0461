"""The datasets behind one name of a field. Most names are a dataset; some are a group, by a format's convention."""

import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, combined, nearest
from dataprovider.sources import values
from dataprovider.sources.field import UNSET, Field
from dataprovider.sources.hdf5.open_files import child
from dataprovider.sources.hdf5.scanning import frames, names
from dataprovider.sources.hdf5.scanning.storage import Examined, Examiner
from dataprovider.sources.hdf5.stored import Packing, StoredDataset


class FoundTerm(Struct):
    """One dataset that a field draws on."""

    field: Field  # with the columns that it has in this dataset
    examined: Examined
    dataset: Any  # h5py's
    stored: StoredDataset  # as the field sees it
    packing: Packing | None = None
    categories: Array | None = None
    by_name: bool = False  # its columns or codes were looked up in this file
    column: str | None = None  # its name, if it is a column of a frame
    missing_text: str | None = None  # what a frame has in the place of missing text

    @property
    def where(self) -> str:
        return f"{self.stored.path}: {self.stored.name!r}"

    @property
    def plain_field(self) -> Field:
        """The field, as it applies to the stored array. That has picked a table's column of codes already."""
        return self.field._with(columns=None) if self.member else self.field

    @property
    def member(self) -> str | None:
        return self.field.columns if self.categories is not None and isinstance(self.field.columns, str) else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the stored array, which has its values unpacked and its codes named."""
        if self.packing:
            return np.dtype(np.float32) if self.field.dtype is None else self.field.dtype
        return self.stored.dtype if self.categories is None else self.categories.dtype


def terms_of(examiner: Examiner, field: Field, path: str, name: str, node: Any) -> tuple[list[FoundTerm], bool]:
    """The terms, and whether they are to be stacked."""
    where = f"{path}: {name!r}"
    if isinstance(node, h5py.Dataset):
        return [_of_dataset(examiner, field, path, name, node)], False
    if not isinstance(node, h5py.Group):
        raise ConfigError(f"{where} is not a dataset.")
    if frames.is_frame(node):
        return _of_frame(examiner, field, path, name, node), not isinstance(field.columns, str | int)
    if isinstance(child(node, "codes"), h5py.Dataset) and (categories := names.values_of(child(node, "categories"))):
        term = _of_dataset(examiner, field, path, f"{name}/codes", node["codes"])
        return [replace(term, categories=_category_names(categories), by_name=True)], False
    if str(names.attribute(node, "encoding-type")).startswith("nullable-"):
        if not h5py.check_string_dtype(node["values"].dtype) and node["mask"][()].any():
            raise DataError(f"{where} has missing values. Read '{name}/values' and '{name}/mask' as two fields.")
        return [_of_dataset(examiner, field, path, f"{name}/values", node["values"])], False
    inside = [f"{name}/{key}" for key, _ in zip(node, range(100), strict=False)]
    raise ConfigError(f"{where} is not a dataset. {nearest(name, inside)}")


def _of_dataset(examiner: Examiner, field: Field, path: str, name: str, dataset: Any) -> FoundTerm:
    examined = examiner.examine(path, name, dataset)
    term = FoundTerm(field, examined, dataset, stored := examined.stored)
    if stored.dtype.kind == "V" and not stored.dtype.names and field.ragged:
        width = stored.dtype.itemsize
        chunks = stored.chunks and (*stored.chunks, width)
        term.stored = _seen_as(replace(stored, shape=(*stored.shape, width), chunks=chunks), np.dtype(np.uint8))
    if has_names(field) and not stored.dtype.names and (named := names.columns_of(dataset)):
        _need_rows_first(term.where, field)
        term.field, term.by_name = field._with(columns=places_of(term.where, field, named[1])), True
    if field.unpack:
        if stored.dtype.kind not in "iuf":
            raise ConfigError(f"{term.where} has the type {stored.dtype}, and only numbers can be unpacked.")
        term.packing = _packing(term.where, dataset, stored.dtype)
    return term


def _need_rows_first(where: str, field: Field) -> None:
    if field.sample_axis not in (UNSET, 0, (0,)):
        raise ConfigError(
            f"{where} has its columns on its second axis, so it can be read by their names only with rows along its "
            "first. Leave sample_axis out, or save a frame with format='table'."
        )


def _seen_as(stored: StoredDataset, dtype: np.dtype[Any]) -> StoredDataset:
    return replace(stored, dtype=dtype, alias=True, route="h5py" if stored.route == "pieces" else stored.route)


def has_names(field: Field) -> bool:
    return isinstance(field.columns[0] if isinstance(field.columns, tuple) else field.columns, str)


def places_of(where: str, field: Field, every: Sequence[str]) -> int | tuple[int, ...]:
    """A field's columns, by their names in one file."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(every):
        places.setdefault(name, []).append(place)
    wanted = list(map(str, field.columns if isinstance(field.columns, tuple) else [field.columns]))
    if missing := [name for name in wanted if name not in places]:
        more = f", nor {len(missing) - 1:,} more of those asked for" if len(missing) > 1 else ""
        raise ConfigError(f"{where} has no column {missing[0]!r}{more}. {nearest(missing[0], every)}")
    if twice := [name for name in wanted if len(places[name]) > 1]:
        raise combined([DataError(f"{where} has several columns named {name!r}. Give its index.") for name in twice])
    found = tuple(places[name][0] for name in wanted)
    return found if isinstance(field.columns, tuple) else found[0]


def _of_frame(examiner: Examiner, field: Field, path: str, name: str, frame: Any) -> list[FoundTerm]:
    where = f"{path}: {name!r}"
    order, columns = frames.columns_of(where, frame)
    given: list[Any] = order if field.columns is None else np.atleast_1d(field.columns).tolist()
    if not has_names(field) and not all(str(each) in columns for each in given):
        if not all(-len(order) <= each < len(order) for each in given):
            raise ConfigError(f"{where} has {len(order):,} columns, which lack {field.columns}. {nearest('', order)}")
        given = [order[each] for each in given]
    places_of(where, field._with(columns=tuple(given)), list(columns))

    terms, views = [], dict[str, StoredDataset]()
    for column in map(columns.__getitem__, map(str, given)):
        if column.is_pickled:
            raise DataError(
                f"{where} has the column {column.name!r} as a pickle, which is never run. pandas stores all text of "
                "its fixed format so. Save the frame with format='table', or leave that column out."
            )
        if isinstance(column.place, int):
            _need_rows_first(where, field)
        dataset = frame[column.dataset]
        examined = examiner.examine(path, f"{name}/{column.dataset}", dataset)
        if column.dataset not in views:
            dtype = frames.type_of(dataset)
            views[column.dataset] = (
                examined.stored if dtype == examined.stored.dtype else _seen_as(examined.stored, dtype)
            )
        own = field._with(columns=column.place)
        terms.append(FoundTerm(own, examined, dataset, views[column.dataset], column=column.name))
        terms[-1].missing_text = names.attribute(frame, "nan_rep")
        if column.categories is not None:
            terms[-1].categories = _category_names(column.categories)
    return terms


def _category_names(categories: Any) -> Array:
    """The code -1 stands for a missing value, and so finds the last."""
    return np.array([*map(values.encoded, names.as_names(categories)), b""], bytes)


def _packing(where: str, dataset: Any, dtype: np.dtype[Any]) -> Packing:
    def numbers(name: str) -> Array:
        found = np.ravel(() if (value := names.attribute(dataset, name)) is None else value)
        if found.dtype.kind not in "iuf" or (found.size > 1 and name != "missing_value"):
            raise DataError(f"{where} has {name}={found.tolist()}, which is not a number, so it cannot be unpacked.")
        return found

    scale, offset = (
        float(next(iter(numbers(name)), usual)) for name, usual in (("scale_factor", 1), ("add_offset", 0))
    )
    missing = [each for name in ("_FillValue", "missing_value") for each in numbers(name).tolist()]
    unsigned = dtype.kind == "i" and str(names.attribute(dataset, "_Unsigned")).lower() == "true"
    with np.errstate(over="ignore"):
        if dtype.kind == "f":
            missing = np.array(missing, dtype).tolist()
        elif unsigned:
            missing = [each - (each > np.iinfo(dtype).max) * 256**dtype.itemsize for each in missing]
    return Packing(scale, offset, tuple(float(each) for each in set(missing) if not math.isnan(each)), unsigned)
