"""Modules that a config file names, and that may lie beside it."""

import importlib
import importlib.util
import os
import sys
import zlib
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle


def import_beside(folder: Path, name: str) -> ModuleType:
    """Import a module that may lie in `folder`. That then stays on the path, since workers import the module too."""
    importlib.invalidate_caches()
    top = name.partition(".")[0]
    if (beside := PathFinder.find_spec(top, [str(folder)])) is None:
        return importlib.import_module(name)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    usual = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    if beside.origin is None or (
        usual and usual.origin and Path(usual.origin).resolve() == Path(beside.origin).resolve()
    ):
        return importlib.import_module(name)
    # The name means another module, such as another config's. This one gets a name of its own, and travels by value.
    alias = f"{top}_{zlib.crc32(os.fsencode(beside.origin)):08x}"
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, beside.origin)
        assert spec and spec.loader
        module = sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
        cloudpickle.register_pickle_by_value(module)
    return importlib.import_module(alias + name.removeprefix(top))
