"""Imports the modules that a config file names, and that may lie beside it."""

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
    """Import a module from `folder` if it lies there, and otherwise in the usual way."""
    importlib.invalidate_caches()
    top_name = name.partition(".")[0]
    spec = PathFinder.find_spec(top_name, [str(folder)])
    if spec is None:
        return importlib.import_module(name)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # It stays there, since the workers import the module too.
    if spec.origin is None or _usual_file_of(top_name) == Path(spec.origin).resolve():
        return importlib.import_module(name)

    # The name means another module already, such as that of another config.
    alias = f"{top_name}_{zlib.crc32(os.fsencode(spec.origin)):08x}"
    if alias not in sys.modules:
        _load_under_alias(spec.origin, alias)
    return importlib.import_module(alias + name.removeprefix(top_name))


def _usual_file_of(name: str) -> Path | None:
    """Return the file of the module that `import name` gives."""
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    else:
        spec = importlib.util.find_spec(name)
    if spec is None or not spec.origin:
        return None
    return Path(spec.origin).resolve()


def _load_under_alias(file: str, alias: str) -> None:
    spec = importlib.util.spec_from_file_location(alias, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[alias] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[alias]
        raise
    cloudpickle.register_pickle_by_value(module)  # A worker could not import it by this name.
