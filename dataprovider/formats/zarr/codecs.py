"""Turns a stored chunk into values.

The common compressors come from imagecodecs, which decodes straight into place, and gzip twice as
fast as numcodecs. numcodecs does the others, and zarr-python what is left after that.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np

from dataprovider.array_types import Array, Bytes
from dataprovider.formats.info import element_of
from dataprovider.formats.zarr.layout import CodecConfig, Encoding

_CHECKSUM_BYTES = 4
_BLOSC_HEADER = struct.Struct("<12xI")  # It ends in the size of the compressed chunk.
_IMAGE_CODECS = "imagecodecs_"

Step = Callable[[Any], Any]


class Decoder:
    """Decodes the chunks of one array, which have this type and shape."""

    def __init__(self, encoding: Encoding, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._encoding = encoding
        self._dtype = dtype
        self._shape = shape
        self._nbytes = math.prod(shape) * dtype.itemsize
        self._steps = [step_for(config) for config in encoding.steps]
        self._into_place = None
        if encoding.steps and encoding.rest is None and not dtype.hasobject:
            self._into_place = _quick_decoder(encoding.steps[-1]["id"])
        self._outer_steps = self._steps[:-1]

    def decode(self, stored: Any) -> Array:
        """Return the values of a chunk. They may be read-only, and have any strides."""
        axis_order = self._encoding.axis_order
        if self._into_place is not None:
            values = np.empty(math.prod(self._shape), self._dtype)
            self._decode_bytes(stored, values.view(np.uint8).data)
        else:
            values = self._decode_slowly(stored)
        if axis_order is None:
            return values.reshape(self._shape)
        stored_shape = [self._shape[axis] for axis in axis_order]
        return values.reshape(stored_shape).transpose(np.argsort(axis_order))

    def decode_into(self, stored: Any, out: memoryview) -> None:
        """Fill the bytes of a C-contiguous array of the chunk's type and shape."""
        if self._into_place is not None and self._encoding.axis_order is None:
            self._decode_bytes(stored, out)
        else:
            np.ndarray(self._shape, self._dtype, out)[...] = self.decode(stored)

    def _decode_bytes(self, stored: Any, out: memoryview) -> None:
        assert self._into_place is not None
        try:
            data = stored
            for step in self._outer_steps:
                data = step(data)
            if len(self._into_place(data, out=out)) == self._nbytes:
                return
        except Exception:
            pass
        # numcodecs knows some rare forms, such as gzip in several members. Otherwise, it says what
        # is wrong.
        out[:] = self._decode_slowly(stored).view(np.uint8).data

    def _decode_slowly(self, data: Any) -> Array:
        """Return the values as a flat array, in their stored order."""
        try:
            for step in self._steps:
                data = step(data)
            if self._encoding.rest is not None:
                from dataprovider.formats.zarr import library

                data = library.decode_chunk(self._encoding.rest, bytes(data))
        except MemoryError:
            raise ValueError("it claims a size that memory cannot hold") from None
        except Exception as error:  # Each codec has errors of its own.
            raise ValueError(str(error) or type(error).__name__) from None

        if self._dtype.hasobject or getattr(data, "dtype", None) == np.dtype(object):
            return self._as_values(data.reshape(-1))
        raw = _as_bytes(data)
        if len(raw) != self._nbytes:
            raise ValueError(f"it decodes to {len(raw):,} bytes, and should have {self._nbytes:,}")
        return raw.view(self._dtype)

    def _as_values(self, objects: Array) -> Array:
        count = math.prod(self._shape)
        if len(objects) != count:
            raise ValueError(f"it decodes to {len(objects):,} values, and should have {count:,}")
        values = objects.astype(self._dtype)
        if element_of(self._dtype) is not None:
            for index, value in enumerate(values):
                values[index] = np.frombuffer(value, np.uint8)
        return values


def _as_bytes(data: Any) -> Bytes:
    if isinstance(data, np.ndarray):
        return data.ravel(order="A").view(np.uint8)
    return np.frombuffer(data, np.uint8)


def step_for(config: CodecConfig) -> Step:
    """Return the function that undoes one codec, whatever the size of its result."""
    if config["id"] == "crc32c" and config.get("location", "end") == "end":
        return without_checksum
    return _LateCodec(config)


class _LateCodec:
    """One of numcodecs' codecs. Most readers never need it, so it is imported at the first call."""

    def __init__(self, config: CodecConfig) -> None:
        self._config = config
        self._codec: Any = None

    def __call__(self, data: Any) -> Any:
        if self._codec is None:
            self._codec = codec_of(self._config)
        if self._config["id"] == "blosc":
            _check_blosc(data)
        return self._codec.decode(data)


def codec_of(config: CodecConfig) -> Any:
    """Return numcodecs' codec. Raise `ValueError` if it has none of this name."""
    import numcodecs

    if config["id"].startswith(_IMAGE_CODECS):
        from imagecodecs.numcodecs import register_codecs

        register_codecs(verbose=False)
    return numcodecs.get_codec(dict(config))


def without_checksum(data: Any) -> memoryview:
    """Return bytes without the CRC-32C at their end. Raise `ValueError` if that does not match."""
    raw = _as_bytes(data)
    body = raw[:-_CHECKSUM_BYTES]
    computed = google_crc32c.value(bytes(body)).to_bytes(_CHECKSUM_BYTES, "little")
    if computed != raw[-_CHECKSUM_BYTES:].tobytes():
        raise ValueError("it fails its CRC-32C checksum")
    return body.data


def _quick_decoder(name: str) -> Callable[..., Any] | None:
    """Return `f(data, out=buffer)`, which returns as much of the buffer as it has filled."""
    decoders: dict[str, Callable[..., Any]] = {
        "gzip": lambda data, out: imagecodecs.gzip_decode(data, out=out),
        "zlib": lambda data, out: imagecodecs.deflate_decode(data, out=out),
        "zstd": lambda data, out: imagecodecs.zstd_decode(data, out=out),
        "lz4": lambda data, out: imagecodecs.lz4_decode(data, header=True, out=out),
        "blosc": _decode_blosc,
    }
    return decoders.get(name)


def _decode_blosc(data: Any, out: memoryview) -> Any:
    _check_blosc(data)
    return imagecodecs.blosc_decode(data, out=out)


def _check_blosc(data: Any) -> None:
    """Blosc trusts its header, and would read past the end of a chunk that is cut short."""
    if len(data) < _BLOSC_HEADER.size or len(data) < _BLOSC_HEADER.unpack_from(data)[0]:
        raise ValueError("it is shorter than its blosc header says")
