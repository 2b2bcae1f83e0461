"""Records as msgpack, with NumPy types and small arrays in them.

A type whose values vary in length keeps the note of what those values are made of.
"""

from typing import Any

import msgspec
import numpy as np

from dataprovider.memory import dtypes


def _flatten(value: Any) -> Any:
    if not isinstance(value, np.dtype):
        return dtypes.to_text(value.dtype), value.shape, value.tobytes()
    element = dict(value.metadata or {}).get("vlen")
    if isinstance(element, np.dtype):
        return [dtypes.to_text(element)]
    if element is not None:
        return []  # text of any length
    return dtypes.to_text(value)


def _build(kind: type, value: Any) -> Any:
    if kind is not np.dtype:
        return np.ndarray(value[1], dtypes.from_text(value[0]), value[2])
    if isinstance(value, str):
        return dtypes.from_text(value)
    if value:
        return np.dtype(object, metadata={"vlen": dtypes.from_text(value[0])})
    return np.dtype(object, metadata={"vlen": str})


encode = msgspec.msgpack.Encoder(enc_hook=_flatten).encode


def decoder(kind: Any) -> Any:
    return msgspec.msgpack.Decoder(kind, dec_hook=_build).decode
