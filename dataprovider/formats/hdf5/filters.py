"""HDF5's filters, undone without HDF5. libdeflate is two to three times as fast as the zlib that HDF5 uses."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import h5py
import imagecodecs
import numpy as np

from dataprovider.array_types import Bytes
from dataprovider.formats.hdf5.stored import Filter

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
_CODECS = {DEFLATE: "deflate", 32000: "lzf", 32001: "blosc", 32004: "lz4h5", 32015: "zstd"}
_NAMES = {
    DEFLATE: "gzip",
    SHUFFLE: "shuffle",
    FLETCHER32: "fletcher32",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    305: "lzo",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32026: "blosc2",
}
_CHECKSUM_BYTES = 4


def name_of(number: int) -> str:
    return _NAMES.get(number, f"number {number}")


def decodable(filters: Sequence[Filter]) -> bool:
    """Whether `decode` can undo these. With two compressors, the size between them would be unknown."""
    codecs = [number for number, _ in filters if number not in (SHUFFLE, FLETCHER32)]
    return len(codecs) <= 1 and all(
        number in _CODECS and getattr(imagecodecs, _CODECS[number].upper()).available for number in codecs
    )


def available(number: int) -> bool:
    """Whether HDF5 itself has this filter."""
    if not h5py.h5z.filter_avail(number):
        load_plugins()
    return bool(h5py.h5z.filter_avail(number))


def load_plugins() -> bool:
    """Whether that gave HDF5 more filters. hdf5plugin is large, so it is loaded only when it is needed."""
    with suppress(ImportError):
        return "hdf5plugin" not in sys.modules and bool(importlib.import_module("hdf5plugin"))
    return False


def decode(raw: memoryview, filters: Sequence[Filter], skipped: int, out: Bytes) -> None:
    """Fill the flat array `out` from a stored chunk. Bit `i` of `skipped` says that it did not pass filter `i`."""
    if skipped:
        filters = [each for index, each in enumerate(filters) if not skipped >> index & 1]
    data = raw
    for index in range(len(filters) - 1, -1, -1):
        number, element = filters[index]
        if number == FLETCHER32:
            data = _verified(data)
            continue
        size = len(data)
        if number != SHUFFLE:
            size = len(out) + (index and _CHECKSUM_BYTES * sum(earlier == FLETCHER32 for earlier, _ in filters[:index]))
        target = out if index == 0 and size == len(out) else np.empty(size, np.uint8)
        if number == SHUFFLE:
            _unshuffle(np.frombuffer(data, np.uint8), element, target)
        elif (got := len(_decoder(number)(data, out=target.data))) != size:
            raise ValueError(f"a chunk decodes to {got:,} bytes, and should have {size:,}")
        if target is out:
            return
        data = target.data
    if len(data) != len(out):
        raise ValueError(f"a chunk has {len(data):,} bytes, and should have {len(out):,}")
    out.data[:] = data


def decoder_for(filters: Sequence[Filter]) -> Any:
    """`f(raw, out=buffer)`, which returns what it has filled. For a lone compressor, that is the codec itself."""
    if len(filters) == 1 and filters[0][0] in _CODECS:
        return _decoder(filters[0][0])

    def undo(raw: memoryview, out: memoryview) -> memoryview:
        decode(raw, filters, 0, np.frombuffer(out, np.uint8))
        return out

    return undo


@cache
def _decoder(number: int) -> Any:
    return getattr(imagecodecs, _CODECS[number] + "_decode")


def _verified(data: memoryview) -> memoryview:
    body, stored = data[:-_CHECKSUM_BYTES], bytes(data[-_CHECKSUM_BYTES:])
    computed = imagecodecs.h5checksum_fletcher32(body).to_bytes(_CHECKSUM_BYTES, "little")
    # Before 1.6.3, HDF5 wrote each half with its bytes swapped, and it still accepts that.
    if stored not in (computed, bytes(computed[index] for index in (1, 0, 3, 2))):
        raise ValueError("a chunk fails its Fletcher32 checksum")
    return body


def _unshuffle(data: Bytes, element: int, out: Bytes) -> None:
    element = max(1, element)
    count = len(data) // element
    whole = count * element
    planes, elements = data[:whole].reshape(element, count), out[:whole].reshape(count, element)
    if element < count:
        for index in range(element):  # four times as fast as one transposed copy
            elements[:, index] = planes[index]
    else:
        elements[...] = planes.T
    out[whole:] = data[whole:]
