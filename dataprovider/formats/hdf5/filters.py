"""Undo HDF5's filters without HDF5. libdeflate is two to three times as fast as HDF5's zlib."""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import h5py
import imagecodecs
import numpy as np

from dataprovider.array_types import Bytes
from dataprovider.formats.hdf5.stored import Filter

DEFLATE = 1
SHUFFLE = 2
FLETCHER32 = 3

# imagecodecs' name for each compressor that it can undo.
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
    """Return whether `decode` can undo these filters."""
    compressors = [number for number, _ in filters if number not in (SHUFFLE, FLETCHER32)]
    if not compressors:
        return True
    if len(compressors) > 1:
        return False  # The size between two of them would be unknown.
    codec = _CODECS.get(compressors[0])
    return codec is not None and bool(getattr(imagecodecs, codec.upper()).available)


def available(number: int) -> bool:
    """Return whether HDF5 itself has a filter, after loading the plugins if it lacks it."""
    if not h5py.h5z.filter_avail(number):
        load_plugins()
    return bool(h5py.h5z.filter_avail(number))


def load_plugins() -> bool:
    """Import hdf5plugin, and return whether that gave HDF5 more filters.

    It is large, so it is loaded only when it is needed.
    """
    if "hdf5plugin" in sys.modules:
        return False
    try:
        importlib.import_module("hdf5plugin")
    except ImportError:
        return False
    return True


def decode(raw: memoryview, filters: Sequence[Filter], skipped: int, out: Bytes) -> None:
    """Undo the filters of a stored chunk, last to first, into the flat array `out`.

    Bit `i` of `skipped` says that the chunk did not pass through filter `i`.
    """
    if skipped:
        filters = [filter for index, filter in enumerate(filters) if not skipped >> index & 1]
    data = raw
    for index in reversed(range(len(filters))):
        number, element_bytes = filters[index]
        if number == FLETCHER32:
            data = _without_checksum(data)
            continue
        if number == SHUFFLE:
            size = len(data)
        else:
            size = len(out)
            for earlier_number, _ in filters[:index]:
                if earlier_number == FLETCHER32:  # Its checksum was compressed too.
                    size += _CHECKSUM_BYTES

        is_last_step = index == 0 and size == len(out)
        target = out if is_last_step else np.empty(size, np.uint8)
        if number == SHUFFLE:
            _unshuffle(np.frombuffer(data, np.uint8), element_bytes, target)
        else:
            decoded = _decompressor(number)(data, out=target.data)
            if len(decoded) != size:
                raise ValueError(
                    f"a chunk decodes to {len(decoded):,} bytes, and should have {size:,}"
                )
        if is_last_step:
            return
        data = target.data
    if len(data) != len(out):
        raise ValueError(f"a chunk has {len(data):,} bytes, and should have {len(out):,}")
    out.data[:] = data


def decoder_for(filters: Sequence[Filter]) -> Any:
    """Return a function `f(raw, out=buffer)` that decodes a chunk, and returns what it filled.

    For a lone compressor that is the codec itself, so that no Python runs for a chunk.
    """
    if len(filters) == 1:
        number, _ = filters[0]
        if number in _CODECS:
            return _decompressor(number)

    def decode_chunk(raw: memoryview, out: memoryview) -> memoryview:
        decode(raw, filters, 0, np.frombuffer(out, np.uint8))
        return out

    return decode_chunk


@cache
def _decompressor(number: int) -> Any:
    return getattr(imagecodecs, _CODECS[number] + "_decode")


def _without_checksum(data: memoryview) -> memoryview:
    """Return a chunk's bytes up to its Fletcher32 checksum, and raise if that does not match."""
    body = data[:-_CHECKSUM_BYTES]
    stored = bytes(data[-_CHECKSUM_BYTES:])
    computed = imagecodecs.h5checksum_fletcher32(body).to_bytes(_CHECKSUM_BYTES, "little")
    # Before 1.6.3, HDF5 wrote each half with its bytes swapped, and it still accepts that.
    swapped = bytes([computed[1], computed[0], computed[3], computed[2]])
    if stored not in (computed, swapped):
        raise ValueError("a chunk fails its Fletcher32 checksum")
    return body


def _unshuffle(data: Bytes, element_bytes: int, out: Bytes) -> None:
    """Undo the shuffle filter, which stores one plane for each byte of an element."""
    element_bytes = max(1, element_bytes)
    n_elements = len(data) // element_bytes
    shuffled_bytes = n_elements * element_bytes
    planes = data[:shuffled_bytes].reshape(element_bytes, n_elements)
    elements = out[:shuffled_bytes].reshape(n_elements, element_bytes)
    if element_bytes < n_elements:
        for byte in range(element_bytes):  # This is four times as fast as one transposed copy.
            elements[:, byte] = planes[byte]
    else:
        elements[...] = planes.T
    out[shuffled_bytes:] = data[shuffled_bytes:]
