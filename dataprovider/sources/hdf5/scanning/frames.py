"""Data frames as pandas stores them, in its fixed format and in its table format."""

import re
from typing import Any, NamedTuple

import h5py
import numpy as np

from dataprovider.errors import DataError
from dataprovider.sources.hdf5.open_files import child
from dataprovider.sources.hdf5.scanning import names


class Column(NamedTuple):
    name: str
    dataset: str  # within the frame's group
    place: int | str | None  # an index in a block, or a member of the type that `type_of` gives a table
    is_pickled: bool = False
    categories: Any = None


def is_frame(group: Any) -> bool:
    return names.attribute(group, "pandas_type") in ("frame", "frame_table")


def columns_of(where: str, frame: Any) -> tuple[list[str], dict[str, Column]]:
    """The names of the columns in order, and where each lies. The index is there too, unless a column has its name."""
    try:
        order, found = _of_table(frame) if "table" in frame else _of_blocks(frame)
    except (KeyError, ValueError) as error:
        raise DataError(
            f"{where} is a pandas frame whose column names cannot be read ({error}). Give it plain strings or integers "
            "for names, on one level, and save it again."
        ) from None
    return order, {column.name: column for column in found}


def _of_blocks(frame: Any) -> tuple[list[str], list[Column]]:
    found = []
    if isinstance(index := child(frame, "axis1"), h5py.Dataset):
        found.append(Column("index", "axis1", None, index.dtype.hasobject))
    for number in range(int(frame.attrs["nblocks"])):
        name = f"block{number}_values"
        is_pickled, is_matrix = frame[name].dtype.hasobject, frame[name].ndim > 1
        for place, column in enumerate(_plain_names(frame[f"block{number}_items"])):
            found.append(Column(column, name, place if is_matrix else None, is_pickled))
    return _plain_names(frame["axis0"]), found


def _plain_names(dataset: Any) -> list[str]:
    if dataset.dtype.hasobject:
        raise ValueError("they are pickled objects")
    return names.as_names(dataset)


def _of_table(frame: Any) -> tuple[list[str], list[Column]]:
    table, found = frame["table"], []
    for member in table.dtype.names:
        categories = child(frame, f"meta/{member}/meta/table")
        for name in _names_in(table, member):
            found.append(Column(name, "table", name, categories=categories and categories.fields("values")))
    axis, *order = names.pickled_names(bytes(frame.attrs["non_index_axes"]))
    if axis != "1":
        raise ValueError("it is stored transposed")
    return order, found


def _names_in(table: Any, member: str) -> list[str]:
    return (names.columns_of(table, member) or ("", [member]))[1]


def type_of(dataset: Any) -> np.dtype[Any]:
    """A type for the same bytes, which has a member for each column of a table, and pandas' booleans and times."""
    dtype = dataset.dtype
    if dtype.names is None:
        is_bits = dataset.id.get_type().get_class() == h5py.h5t.BITFIELD
        return _meant(
            dtype, "bool" if is_bits else names.attribute(dataset, "value_type") or names.attribute(dataset, "kind")
        )
    members = {}
    for member in dtype.names:
        base, offset = dtype[member].base, dtype.fields[member][1]
        meant = names.attribute(dataset, f"{member}_dtype") or names.attribute(dataset, f"{member}_kind")
        for place, name in enumerate(_names_in(dataset, member)):
            members[name] = _meant(base, meant), offset + place * base.itemsize
    formats, offsets = map(list, zip(*members.values(), strict=True))
    return np.dtype({"names": list(members), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


def _meant(stored: np.dtype[Any], name: object) -> np.dtype[Any]:
    """Times with a zone are stored in UTC."""
    if name == "bool" and stored.itemsize == 1:
        return np.dtype(bool)
    time = re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", name) if isinstance(name, str) else None
    return np.dtype(f"{time[1]}[{time[2] or 'ns'}]") if time and stored == np.int64 else stored
