"""Facts about netCDF that both a format and the CF conventions need."""

SCALING_ATTRIBUTES = ("scale_factor", "add_offset")

RENAMED_PREFIX = "_nc4_non_coord_"
"""netCDF puts this before the name of a variable that is named like a dimension, and is not its
coordinate.
"""

DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
"""What netCDF writes for a missing value of a variable without a `_FillValue`. Bytes have none."""
