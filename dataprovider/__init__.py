"""Shuffled, class-mixed training batches from HDF5 files, near the speed of the hardware."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

# `interpreter.py` starts a coordinator with these arguments.
_IS_COORDINATOR = sys.argv[:2] == ["-c", "dataprovider"]

if TYPE_CHECKING or not _IS_COORDINATOR:
    from dataprovider.public import *  # noqa: F403
    from dataprovider.public import __all__ as __all__
else:
    # The first batch waits for a coordinator's imports, so these come only if users' code asks.

    def __getattr__(name: str) -> Any:
        if (
            name.islower()
            and not name.startswith("_")
            and importlib.util.find_spec(f"dataprovider.{name}")
        ):
            return importlib.import_module(f"dataprovider.{name}")
        public = importlib.import_module("dataprovider.public")
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
        raise AttributeError(f"module 'dataprovider' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
