"""`Field(default=...)`: a value that stands in for what a file does not have.

That is a dataset, an attribute or a named column that the file lacks, or a row that was never
written. Without a default, the former are errors at once, and the latter as soon as a sample needs
one.
"""

from typing import Any, Literal, Self

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, shown
from dataprovider.samples import values
from dataprovider.samples.regions import Region
from dataprovider.samples.stored import Reach


class LackingError(ConfigError):
    """A file lacks something that a field names.

    It never leaves the scan: either a default cures it, or it is raised anew as a plain error.
    """

    columns: tuple[str, ...] = ()  # that are lacking; none if it is the whole dataset or attribute

    @classmethod
    def of_columns(cls, message: str, columns: list[str]) -> Self:
        error = cls(message)
        error.columns = tuple(columns)
        return error


class Unwritten(Struct, frozen=True, array_like=True):
    """Rows of one dataset that were never written, and for which a field has no default."""

    where: str  # the dataset, for a message
    rows: Region
    reaches: tuple[Reach, ...]  # of the field
    first_row: int = 0  # of the dataset, in a series
    n_rows: int | None = None  # likewise


class Default(Struct, frozen=True, array_like=True):
    """The value of `default`. Unlike an array or NaN, it equals its copy, as a `Field` must."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, value: Any) -> Self:
        """Raise `ValueError` unless `value` is a number, string or record, or an array of such."""
        if isinstance(value, cls):
            return value
        array = np.asarray(value) if isinstance(value, bytes) else values.as_array(value)
        return cls(array.dtype, array.shape, array.tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return repr(self.array.tolist())

    def check(self, where: str, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> None:
        """Refuse a default that is no row of this type and shape. -1 stands for any length."""
        try:
            if -1 in row_shape:
                self.as_varying_row(dtype, row_shape)
            else:
                np.broadcast_to(self.as_type(dtype), row_shape)
        except (TypeError, ValueError, OverflowError):
            type_name = "text" if dtype.kind in "US" else dtype
            raise ConfigError(
                f"{where} has rows of {type_name} and the shape {row_shape}, and "
                f"default={shown(self)} does not fit those. Give another default, or a type that "
                "holds it with Field(dtype=...)."
            ) from None

    def as_type(self, dtype: np.dtype[Any]) -> Array:
        """Return the value in a field's type, or raise `ValueError` if that would change it.

        Floats may be rounded.
        """
        given = self.array
        if not given.size:
            return np.empty(given.shape, dtype)
        if dtype.kind in "US":
            if given.dtype.kind not in "US":
                raise ValueError("it is not text")
            text: Array = values.text(given)
            return text if dtype.kind == "U" else values.encoded(text)
        if (
            dtype.names is not None
            and given.shape == (len(dtype.names),)
            and given.dtype.names is None
        ):
            return np.array(tuple(given.tolist()), dtype)
        if dtype.kind not in "biufc":
            return given.astype(dtype)
        if given.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
            raise ValueError("it is not a number of that kind")
        with np.errstate(invalid="ignore", over="ignore"):
            converted = given.astype(dtype)
        if dtype.kind in "biu":
            is_kept = converted.tolist() == given.tolist()
        else:
            is_kept = np.array_equal(np.isfinite(converted), np.isfinite(given))
        if not is_kept:
            raise ValueError("it is out of range")
        return converted

    def as_varying_row(self, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> Any:
        """Return a row of a field whose rows vary.

        A single value gives a row of length 0, and text is a `str`.
        """
        if dtype.names and row_shape == (-1,) and not self.shape:
            return np.empty(0, dtype)  # The value need not fit the index of a sparse row's records.
        value = self.as_type(np.dtype(str) if dtype.kind in "US" else dtype)
        if not row_shape:
            return value.item()
        if -1 in row_shape and value.ndim == len(row_shape):
            shape = [
                given if length < 0 else length
                for length, given in zip(row_shape, value.shape, strict=True)
            ]
        else:
            shape = [max(0, length) for length in row_shape]
        if not value.size and 0 in shape:
            return np.empty(shape, value.dtype)
        return np.broadcast_to(value, shape).copy()

    def widened(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Widen a type of strings so that it holds the default too. Other types stay the same."""
        if dtype.kind in "US" and dtype.itemsize:
            return np.promote_types(dtype, self.as_type(dtype).dtype)
        return dtype


class OpenType(Struct, frozen=True, array_like=True):
    """Why one part cannot tell the type of a field by itself, and what the field says about it.

    - unpacked: other parts may be packed so that they need wider floats.
    - may be missing: other parts may need floats, for a missing category or a masked number.
    - partly absent: it lacks some of the datasets or columns whose common type the field has.
    - absent: it lacks them all, and so does not know the field's shape either.
    """

    cause: Literal["unpacked", "may be missing", "partly absent", "absent"]
    default: Default | None = None
    dtype: np.dtype | None = None  # if the field gives one
