"""Byte counts as people write them: `"8GiB"`."""

import re

from dataprovider.errors import ConfigError, shown

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))

_BEYOND_ALL_DATA = 1 << 62
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(value: object, option: str) -> int:
    """The bytes meant by an integer, or by text such as `"256MiB"` (powers of 1024) or `"2 GB"` (of
    1000).
    """
    size = 0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        size = int(
            float(number)
            * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
        )
    elif (
        hasattr(value, "__index__")
        and not isinstance(value, bool)
        and not getattr(value, "ndim", 0)
    ):
        size = value.__index__()
    if size < 1:
        raise ConfigError(
            f"{option} must be a positive number of bytes or a size such as '8GiB', "
            f"not {shown(value)}."
        )
    return min(size, _BEYOND_ALL_DATA)


def format_size(size: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} B"
