"""Records as msgpack, with NumPy types and small arrays in them."""

from typing import Any

import msgspec
import numpy as np

from dataprovider.memory import dtypes


def _flatten(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return dtypes.to_text(value)
    return dtypes.to_text(value.dtype), value.shape, value.tobytes()


def _build(kind: type, value: Any) -> Any:
    if kind is np.dtype:
        return dtypes.from_text(value)
    return np.ndarray(value[1], dtypes.from_text(value[0]), value[2])


encode = msgspec.msgpack.Encoder(enc_hook=_flatten).encode


def decoder(kind: Any) -> Any:
    return msgspec.msgpack.Decoder(kind, dec_hook=_build).decode
