"""Unpack a variable's stored numbers into its values, by the CF conventions of netCDF files.

A variable may store `(value - add_offset) / scale_factor`, and may mark a value as missing with a
special number or with one outside a valid range. The rules here are those of the netCDF4 library.
They need only a variable's type and its attributes, and so hold for any format.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError
from dataprovider.formats.netcdf import DEFAULT_FILL_VALUES, SCALING_ATTRIBUTES
from dataprovider.samples.field import Field

_MISSING_ATTRIBUTES = ("_FillValue", "missing_value")
_RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
_NETCDF_ATTRIBUTES = ("_Netcdf4Coordinates", "_Netcdf4Dimid")
ATTRIBUTES = (
    *SCALING_ATTRIBUTES,
    *_MISSING_ATTRIBUTES,
    *_RANGE_ATTRIBUTES,
    *_NETCDF_ATTRIBUTES,
    "_Unsigned",
)
"""All the attributes that this module looks at."""

_VALUES_AT_A_TIME = 1 << 15  # as doubles, so many stay in the CPU's cache
_STORED_NUMBERS = "Field(unpack=False) gives the stored numbers."


class Packing(Struct, frozen=True, array_like=True):
    """How to turn the stored numbers of one variable into its values."""

    # of the values: the field's own, or else the smaller float that keeps them apart
    dtype: np.dtype
    scale: float
    offset: float
    # the file's signed integers are meant as unsigned ones, and so are the next three
    is_unsigned: bool
    missing: tuple[int | float, ...]
    lowest: int | float | None
    highest: int | float | None
    # The bytes that the order counts for a value. Saved states depend on that, so it does not
    # follow `dtype`.
    order_itemsize: int

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def unpack(self, stored: Array, out: Array) -> None:
        """Fill `out` with the values of `stored`. Both are flat, and `out` may have any float type.

        They may be the same array, unless the values are scaled.
        """
        if self.is_unsigned:
            stored = stored.view(as_unsigned(stored.dtype))
        with np.errstate(over="ignore"):  # a fill value may be beyond the range of `out`
            for start in range(0, len(out), _VALUES_AT_A_TIME):
                numbers = stored[start : start + _VALUES_AT_A_TIME]
                target = out[start : start + _VALUES_AT_A_TIME]
                if self.is_scaled:
                    exact = numbers.astype(np.float64)
                    exact *= self.scale
                    exact += self.offset
                    target[...] = exact
                else:
                    target[...] = numbers
                for missing in self.missing:
                    target[numbers == missing] = np.nan
                if self.lowest is not None:
                    target[numbers < self.lowest] = np.nan
                if self.highest is not None:
                    target[numbers > self.highest] = np.nan


def packing_of(
    where: str,
    field: Field,
    dtype: np.dtype[Any],
    attributes: Mapping[str, Any],
    fill_value: Any = None,
    has_netcdf_defaults: bool = True,
) -> Packing | None:
    """Return how `field` unpacks a variable, or None if it delivers the stored numbers.

    Args:
        where: The variable, for a message.
        dtype: The type that the variable is stored in.
        attributes: Those of `ATTRIBUTES` that the variable has, with text as `str`.
        fill_value: What its format gives for unwritten values, if the variable sets that.
        has_netcdf_defaults: Whether netCDF's default fill values and valid ranges count.
    """
    if field.unpack is False:
        return None
    if field.unpack is None and not _asks_for_unpacking(field, dtype, attributes, fill_value):
        return None
    if dtype.kind not in "iuf":
        raise ConfigError(
            f"{where} has the type {dtype}, and only numbers can be unpacked. {_STORED_NUMBERS}"
        )

    scale = float(_single_number(where, attributes, "scale_factor", 1))
    offset = float(_single_number(where, attributes, "add_offset", 0))
    unsigned = is_unsigned(dtype, attributes)
    missing = _missing_numbers(dtype, attributes, unsigned, has_netcdf_defaults)
    lowest = highest = None
    if has_netcdf_defaults:
        lowest, highest = _valid_range(dtype, attributes, unsigned)
    changes_nothing = (scale, offset, missing, lowest, highest) == (1, 0, (), None, None)
    if changes_nothing and dtype.kind == "f" and field.unpack is None:
        return None  # such as xarray's floats, whose `_FillValue` is NaN: they can be read in place
    if field.dtype is not None and field.dtype.kind not in "fc":
        if (scale, offset) == (1, 0) and dtype.kind != "f":
            return None  # integers that are asked for as integers, and whose scale leaves them so
        raise ConfigError(
            f"{where} is unpacked to floats, with NaN where a value is missing, and "
            f"dtype={field.dtype} cannot hold those. Choose a float type. {_STORED_NUMBERS}"
        )

    unpacked_type = field.dtype
    if unpacked_type is None:
        unpacked_type = _smallest_float(dtype, unsigned, scale, offset, attributes)
    order_itemsize = dtype.itemsize
    if field.unpack:
        order_itemsize = np.dtype(np.float32 if field.dtype is None else field.dtype).itemsize
    return Packing(unpacked_type, scale, offset, unsigned, missing, lowest, highest, order_itemsize)


def is_unsigned(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> bool:
    """Whether signed integers stand for unsigned ones, for which classic netCDF has no type."""
    return dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"


def as_unsigned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the unsigned type with the size and the byte order of a signed one."""
    return np.dtype(dtype.str.replace("i", "u"))


def _asks_for_unpacking(
    field: Field, dtype: np.dtype[Any], attributes: Mapping[str, Any], fill_value: Any
) -> bool:
    """Return whether a variable is unpacked by default.

    Integers that are not scaled stay integers, although some may stand for missing values.
    """
    if any(name in attributes for name in SCALING_ATTRIBUTES):
        return dtype.kind in "iufO"
    if dtype.kind != "f":
        return False
    if any(name in attributes for name in _MISSING_ATTRIBUTES):
        return True
    if field.dtype is not None and field.dtype.kind not in "fc":
        return False
    # netCDF marks missing floats with its default number, and no attribute tells of that.
    is_netcdf = any(name in attributes for name in _NETCDF_ATTRIBUTES)
    return is_netcdf or (fill_value is not None and float(fill_value) == DEFAULT_FILL_VALUES["f8"])


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """Return an attribute as a flat array, which is empty unless the attribute holds numbers."""
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _single_number(where: str, attributes: Mapping[str, Any], name: str, neutral: int) -> Any:
    if name not in attributes:
        return neutral
    values = _numbers(attributes, name)
    if len(values) != 1 or not np.isfinite(values[0]):
        raise DataError(
            f"{where} has {name}={np.ravel(attributes[name]).tolist()[:8]}, which is not a number, "
            f"so it cannot be unpacked. {_STORED_NUMBERS}"
        )
    return values[0]


def _as_stored(number: int | float, dtype: np.dtype[Any], unsigned: bool) -> int | float | None:
    """Return an attribute's number as the variable would hold it, or None if it cannot."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return None if np.isnan(number) else float(dtype.type(number))
    if isinstance(number, float) and not number.is_integer():
        return None
    limits = np.iinfo(dtype)
    if unsigned:
        n_values = limits.max - limits.min + 1
        return int(number) % n_values if limits.min <= number < n_values else None
    return int(number) if limits.min <= number <= limits.max else None


def _missing_numbers(
    dtype: np.dtype[Any], attributes: Mapping[str, Any], unsigned: bool, has_netcdf_defaults: bool
) -> tuple[int | float, ...]:
    fill_values = _numbers(attributes, "_FillValue").tolist()
    if has_netcdf_defaults and not fill_values and dtype.str[1:] in DEFAULT_FILL_VALUES:
        fill_values = [DEFAULT_FILL_VALUES[dtype.str[1:]]]
    given = fill_values + _numbers(attributes, "missing_value").tolist()
    stored = {_as_stored(number, dtype, unsigned) for number in given}
    return tuple(sorted(number for number in stored if number is not None))


def _valid_range(
    dtype: np.dtype[Any], attributes: Mapping[str, Any], unsigned: bool
) -> tuple[int | float | None, int | float | None]:
    """Return the lowest and the highest valid number, as stored.

    A bound that the stored type cannot hold is ignored, since it is most likely in the units of the
    values.
    """

    def bounds_in(name: str) -> list[int | float]:
        bounds = []
        for number in _numbers(attributes, name).tolist():
            stored = _as_stored(number, dtype, unsigned)
            if stored is None or (dtype.kind == "f" and stored != number):
                return []
            bounds.append(stored)
        return bounds

    both = bounds_in("valid_range")
    if len(both) == 2:
        return both[0], both[1]
    return min(bounds_in("valid_min"), default=None), max(bounds_in("valid_max"), default=None)


def _smallest_float(
    dtype: np.dtype[Any], unsigned: bool, scale: float, offset: float, attributes: Mapping[str, Any]
) -> np.dtype[Any]:
    """Return float32 if that keeps any two stored numbers apart, and else a wider type."""
    smallest = np.promote_types(dtype, np.float32).newbyteorder("=")
    if smallest != np.float32:
        return smallest
    if dtype.kind == "f":
        # An offset takes digits away from small floats, unless the file's author has chosen float32
        # for the sum.
        is_enough = offset == 0 or _numbers(attributes, "add_offset").itemsize <= smallest.itemsize
    else:
        limits = np.iinfo(as_unsigned(dtype) if unsigned else dtype)
        largest = max(abs(limits.min * scale + offset), abs(limits.max * scale + offset))
        with np.errstate(over="ignore", invalid="ignore"):
            is_enough = float(np.spacing(np.float32(largest))) < abs(scale)
    return smallest if is_enough else np.dtype(np.float64)
