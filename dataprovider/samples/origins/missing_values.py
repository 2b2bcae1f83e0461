"""Put NaN or "" where a file marks a value as missing, by a mask or by a word in its place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.formats.format import Format
from dataprovider.samples.origins.origin import Origin, TextCoding
from dataprovider.samples.origins.rows import read_kept
from dataprovider.samples.stored import FlatRows


def as_pandas_text(strings: Array, coding: TextCoding) -> Array:
    """Empty a frame's missing strings in place, and decode them all unless they are UTF-8."""
    strings[strings == coding.missing] = b""
    if coding.is_usual:
        return strings
    return np.char.decode(strings, coding.encoding, coding.errors)


def read_masked(origin: Origin, out: Array, read: Callable[[Origin, Array], None]) -> None:
    """Fill `out` from an origin with a mask. `read` fills an array from an origin without one."""
    assert origin.dataset is not None and origin.mask is not None
    stored_values = np.empty(out.shape, origin.dataset.dtype)
    read(replace(origin, mask=None), stored_values)
    mask = np.empty(out.shape, origin.mask.dtype)
    read(replace(origin, dataset=origin.mask, mask=None), mask)

    out[...] = stored_values
    out[mask.astype(bool)] = b"" if out.dtype.kind == "S" else np.nan


def without_masked_text(
    format: Format, origin: Origin, rows: Rows | range, texts: list[Any]
) -> list[Any]:
    """Empty the masked ones among rows of variable-length strings."""
    if origin.mask is None:
        return texts
    emptied: list[Any] = []
    for text, is_missing in zip(texts, _read_mask(format, origin, rows), strict=True):
        if is_missing.ndim:
            emptied.append(np.where(is_missing, "", text))
        else:
            emptied.append("" if is_missing else text)
    return emptied


def without_masked_bytes(
    format: Format, origin: Origin, rows: range, strings: FlatRows
) -> FlatRows:
    """Empty the masked ones among strings that lie end to end."""
    if origin.mask is None:
        return strings
    is_kept = ~_read_mask(format, origin, rows).ravel()
    return FlatRows(strings.values[np.repeat(is_kept, strings.sizes)], strings.sizes * is_kept)


def _read_mask(format: Format, origin: Origin, rows: Rows | range) -> Mask:
    assert origin.mask is not None
    mask = np.empty((len(rows), *origin.mask.row_shape(origin.axis)), origin.mask.dtype)
    read_kept(format, Origin(origin.mask, origin.axis), rows, mask)
    return mask.astype(bool)
