"""NumPy types as text, with the layout of compound types kept exactly."""

import json
from functools import lru_cache
from typing import Any

import numpy as np


@lru_cache(1024)
def to_text(dtype: np.dtype[Any]) -> str:
    return json.dumps(_flatten(dtype))


@lru_cache(1024)
def from_text(description: str) -> np.dtype[Any]:
    return _build(json.loads(description))


def _flatten(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_flatten(dtype.base), dtype.shape]
    if dtype.names is not None and dtype.fields is not None:
        members = [
            [name, _flatten(dtype.fields[name][0]), dtype.fields[name][1]] for name in dtype.names
        ]
        return {"members": members, "size": dtype.itemsize}
    # bfloat16 and its like have no type string of their own
    if dtype.type.__module__ == "ml_dtypes":
        return {"ml_dtypes": dtype.name}
    return dtype.str


def _build(flat: Any) -> np.dtype[Any]:
    built: np.dtype[Any]
    if isinstance(flat, str):
        built = np.dtype(flat)
    elif isinstance(flat, list):
        built = np.dtype((_build(flat[0]), tuple(flat[1])))
    elif "ml_dtypes" in flat:
        built = np.dtype(getattr(__import__("ml_dtypes"), flat["ml_dtypes"]))
    else:
        names, formats, offsets = zip(*flat["members"], strict=True)
        formats = tuple(map(_build, formats))
        built = np.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": flat["size"]}
        )
    return built
