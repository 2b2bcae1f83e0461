"""A sample as bytes: for each field in turn, its shape as little-endian uint32 and then its values.

Text is UTF-8, with its length in bytes for a shape.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataprovider.memory import dtypes
from dataprovider.samples.part import TEXT, FieldInfo

SampleFields = dict[str, FieldInfo]
_SIZE = np.dtype("<u4")


def dump_layout(layout: SampleFields) -> str:
    return json.dumps(
        [[name, dtypes.to_text(info.dtype), info.shape] for name, info in layout.items()]
    )


def load_layout(text: str) -> SampleFields:
    return {
        name: FieldInfo(dtypes.from_text(dtype), tuple(shape))
        for name, dtype, shape in json.loads(text)
    }


def _record(fields: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]) -> np.dtype[Any]:
    """The encoding of samples that all have these types and shapes."""
    members: list[tuple[str, Any, tuple[int, ...]]] = []
    for index, (dtype, shape) in enumerate(fields):
        members += [
            (f"shape{index}", _SIZE, (len(shape),)),
            (f"values{index}", dtype.newbyteorder("<"), shape),
        ]
    return np.dtype(members)


def encode(columns: Sequence[Any], places: Any) -> list[bytes]:
    """The samples at `places`. Each column is an array, or a list of arrays."""
    if all(isinstance(column, np.ndarray) and column.dtype.kind != "U" for column in columns):
        records = np.zeros(
            len(places), _record([(column.dtype, column.shape[1:]) for column in columns])
        )
        for index, column in enumerate(columns):
            records[f"shape{index}"], records[f"values{index}"] = column.shape[1:], column[places]
        blobs: list[bytes] = records.view(f"V{records.itemsize}").tolist()
        return blobs
    return [
        b"".join(_encode_value(np.asarray(column[place])) for column in columns)
        for place in places.tolist()
    ]


def _encode_value(value: Any) -> bytes:
    if value.dtype.kind == "U":
        value = np.frombuffer(value.item().encode(errors="surrogatepass"), np.uint8)
    data: bytes = (
        np.array(value.shape, _SIZE).tobytes()
        + value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
    )
    return data


def decode(blobs: Sequence[bytes], layout: Mapping[str, FieldInfo]) -> dict[str, Any]:
    if not any(info.varies for info in layout.values()):
        records = np.frombuffer(
            b"".join(blobs), _record([(info.dtype, info.shape) for info in layout.values()])
        )
        return {name: records[f"values{index}"] for index, name in enumerate(layout)}
    columns: dict[str, list[Any]] = {name: [] for name in layout}
    for blob in blobs:
        offset = 0
        for name, info in layout.items():
            text = info.dtype == TEXT
            shape = np.frombuffer(blob, _SIZE, 1 if text else len(info.shape), offset).tolist()
            dtype = np.dtype(np.uint8) if text else info.dtype.newbyteorder("<")
            value = np.frombuffer(
                blob, dtype, math.prod(shape), offset := offset + len(shape) * _SIZE.itemsize
            )
            columns[name].append(
                value.tobytes().decode(errors="surrogatepass")
                if text
                else value.reshape(shape).copy()
            )
            offset += value.nbytes
    return columns
