"""A user's list, array, tensor or pandas column, in the one form that the planner takes."""

from collections.abc import ValuesView
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.errors import shown
from dataprovider.samples import values
from dataprovider.samples.class_names import ClassName
from dataprovider.samples.label_arrays import missing_among
from dataprovider.samples.rounding import fit_floats


class Column(NamedTuple):
    """Entries along a first axis, some of which may be missing, as the empty cells of a table are.

    Attributes:
        entries: Text, and flat arrays that differ in length, are objects. A missing entry is "",
            empty, NaN or, among integers, 0.
        is_missing: For each entry.
        is_whole: Whether it has one entry, which stands for a whole file or group.
        categories: If a function has returned a pandas categorical.
    """

    entries: Array
    is_missing: Mask
    is_whole: bool = False
    categories: tuple[ClassName, ...] = ()

    def at(self, places: Rows | slice) -> "Column":
        return Column(self.entries[places], self.is_missing[places])

    def with_nan(self) -> "Column":
        """Return it with NaN for missing numbers. Integers become floats for that."""
        if self.entries.dtype.kind not in "biu" or not self.is_missing.any():
            return self
        if not fit_floats(self.entries):
            raise ValueError(
                "some are missing, and a float cannot hold the others beside NaN. Give a default"
            )
        floats = self.entries.astype(np.float64)
        floats[self.is_missing] = np.nan
        return self._replace(entries=floats)

    def with_gaps_filled(self, default: Array) -> "Column":
        """Put a default into the empty cells of entries that have several, if it fits them."""
        entries = self.entries
        if entries.ndim == 1 or entries.dtype.kind != "f" or default.dtype.kind not in "biuf":
            return self
        if default.shape not in ((), entries.shape[1:]):
            return self
        is_empty = np.isnan(entries)
        if not is_empty.any():
            return self
        return self._replace(entries=np.where(is_empty, default.astype(entries.dtype), entries))


def is_single(given: Any) -> bool:
    """Return whether a value is one number or string, or None."""
    if isinstance(given, str | bytes) or not hasattr(given, "__len__"):
        return True
    return getattr(given, "ndim", None) == 0


def column_of(given: Any) -> Column:
    """Copy the entries of a sequence. Raise `ValueError` if they make no array."""
    column = _as_given(given)
    if column.entries.dtype.kind not in "fmM" or not column.entries.size:
        return column
    # NaN is all that is left of an empty cell after `to_numpy()` or `to_dict()`.
    is_blank = np.isnan(column.entries).all(axis=tuple(range(1, column.entries.ndim)))
    return column._replace(is_missing=column.is_missing | is_blank)


def _as_given(given: Any) -> Column:
    if hasattr(given, "isna"):  # pandas knows its own missing values.
        return _of_pandas(given)
    if hasattr(given, "null_count") and not hasattr(given, "columns"):
        return _of_arrow(given)
    if isinstance(given, np.ndarray) and values.has_masked_values(given):
        return _of_array(np.ma.getdata(given), np.ma.getmaskarray(given))
    if isinstance(given, list | tuple | ValuesView):
        return _of_objects(list(given))
    array = given if isinstance(given, np.ndarray) else values.as_array(given)
    return _of_array(np.asarray(array), np.zeros(array.shape, bool))


def _of_pandas(given: Any) -> Column:
    is_missing = np.asarray(given.isna())
    if given.ndim == 2:
        _check_frame(given)
    # NumPy would turn pandas' own integers into rounded floats, if some are missing.
    has_pandas_type = not isinstance(getattr(given, "dtype", np.dtype(float)), np.dtype)
    if has_pandas_type and is_missing.any():
        return _of_array(np.asarray(given.astype(object)), is_missing)
    return _of_array(np.asarray(given), is_missing)


def _check_frame(frame: Any) -> None:
    """Refuse columns that have no common type."""
    if len(set(frame.dtypes)) == 1:
        return
    of_text = []
    for name, series in frame.items():
        entries = column_of(series).entries
        if entries.dtype.hasobject:
            of_text.append(name)
        elif entries.dtype.kind in "iu" and not fit_floats(entries):
            raise ValueError(
                f"the column {name!r} has integers that the table's common type would round. Give "
                "it a Field of its own"
            )
    if 0 < len(of_text) < frame.shape[1]:
        raise ValueError(
            f"the table has text in the column {of_text[0]!r}, and numbers in others. Choose "
            "columns of one kind, as in Field(values=table[['age', 'weight']])"
        )


def _of_arrow(given: Any) -> Column:
    """Take a column of pyarrow or polars. NumPy would round its integers if some are null."""
    n_nulls = given.null_count() if callable(given.null_count) else given.null_count
    if not n_nulls:
        array = np.asarray(given)
        return _of_array(array, np.zeros(array.shape, bool))
    return _of_objects(given.to_pylist() if hasattr(given, "to_pylist") else given.to_list())


def _of_array(array: Array, is_missing: Mask) -> Column:
    """`is_missing` has the shape of `array`."""
    if array.dtype.names and not array.dtype.hasobject and not is_missing.dtype.names:
        return Column(array.copy(), np.zeros(len(array), bool))
    if array.dtype.kind in "OTSU" and array.ndim == 1:
        objects = array.astype(object)
        objects[is_missing] = None
        return _of_objects(objects.tolist())

    is_row_missing = is_missing.all(axis=tuple(range(1, array.ndim)))
    if array.ndim > 1 and (array.dtype.hasobject or is_missing[~is_row_missing].any()):
        # Only NaN can show the gaps within a row.
        array = values.as_array(np.where(is_missing, np.nan, array.astype(object)).tolist())
    entries = values.as_array(array).copy()
    entries[is_missing] = _blank(entries.dtype)
    return Column(entries, np.asarray(is_row_missing))


def _blank(dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "fc":
        return np.array(np.nan, dtype)
    if dtype.kind in "mM":
        return np.array("NaT", dtype)
    return np.zeros((), dtype)


def _of_objects(objects: list[Any]) -> Column:
    is_missing = missing_among(objects)
    present = [entry for entry, lacks in zip(objects, is_missing, strict=True) if not lacks]
    is_text = [isinstance(entry, str | bytes) for entry in present]
    if any(isinstance(entry, str) for entry in objects) or any(is_text):
        if not all(is_text):
            number = present[is_text.index(False)]
            text = next(entry for entry in objects if isinstance(entry, str | bytes))
            raise ValueError(f"they mix text, such as {text!r}, with others, such as {number!r}")
        entries = np.full(len(objects), "", object)
        entries[~is_missing] = [str(values.text(entry)) for entry in present]
        return Column(entries, is_missing)

    if present and is_single(present[0]) and not _is_number(present[0]):
        raise ValueError(
            f"they have a {type(present[0]).__name__}, {shown(present[0])}, which is no number, "
            "text or datetime64. Convert them first, as with astype(float) or astype(str)"
        )
    if len({len(entry) for entry in present if not is_single(entry)}) > 1:
        return Column(_uneven_entries(present, is_missing), is_missing)
    stacked = values.as_array(present)
    entries = np.full((len(objects), *stacked.shape[1:]), _blank(stacked.dtype))
    entries[~is_missing] = stacked
    return Column(entries, is_missing)


def _is_number(entry: Any) -> bool:
    """NumPy's and torch's scalars have a `dtype`."""
    return isinstance(entry, int | float | complex) or hasattr(entry, "dtype")


def _uneven_entries(present: list[Any], is_missing: Mask) -> Array:
    """Return flat arrays of one type, as objects."""
    rows = [values.as_array(entry) for entry in present]
    if any(row.ndim != 1 or row.dtype.kind not in "biufc" for row in rows):
        raise ValueError(
            "entries that differ in size must be flat lists of numbers. For an array of any shape "
            "for each file or group, give a function, with sample_axis=None and ragged"
        )
    dtype = np.result_type(*{row.dtype for row in rows if row.size})
    remaining = iter(rows)
    entries = np.empty(len(is_missing), object)
    for place, lacks in enumerate(is_missing.tolist()):
        entries[place] = np.empty(0, dtype) if lacks else next(remaining).astype(dtype)
    return entries
