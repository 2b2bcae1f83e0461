"""A provider's options, checked once. Everything behind this module trusts them."""

import math
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dataprovider.catalog.options import CatalogOptions
from dataprovider.comm import drivers
from dataprovider.comm.driver import CommDriver
from dataprovider.errors import ConfigError, nearest, shown
from dataprovider.files import paths
from dataprovider.files.remote.disk_cache import DiskCache
from dataprovider.samples.class_names import ClassName, tidied
from dataprovider.sizes import parse_size
from dataprovider.sources.hdf5.writing.writer import H5Writer

Function = Callable[..., Any]

_MAX_WORKERS = 1024
_MAX_BUCKETS = 1024


@dataclass(frozen=True, kw_only=True)
class Options(CatalogOptions):
    """None stands for `"auto"`."""

    batch_size: int
    seed: int = 0
    max_batches: int | None = None
    n_readers: int | None = None
    n_fillers: int | None = None
    read_multiplier: int | None = None
    n_buckets: int | None = None
    comm_driver: str | CommDriver = "queue"
    n_generators: int = 1
    worker_timeout: float | None = 600
    disk_cache: str | None = None
    disk_cache_size: int | None = None

    def open_disk_cache(self) -> DiskCache | None:
        return DiskCache(self.disk_cache, self.disk_cache_size) if self.disk_cache else None


@dataclass(frozen=True, kw_only=True)
class Functions:
    """The user's code. The coordinator itself never loads it."""

    filter_function: Function | Mapping[ClassName, Function] | None = None
    process_function: Function | None = None
    delivery_function: Function | None = None
    worker_init_function: Function | None = None
    writers: tuple[H5Writer, ...] = ()
    initialise_late: bool = False  # only once a reader is to run `process_function`, which it may never be


def check(given: Mapping[str, Any]) -> tuple[Options, Functions]:
    for name in given:
        if name not in _CHECKS:
            offer = "It is an argument of each source." if name == "storage_options" else nearest(name, NAMES)
            raise ConfigError(f"There is no option {name!r}. {offer}")
    if given.get("batch_size") is None:
        raise ConfigError("batch_size is required: the rows in a batch, for each rank.")
    values = {name: _CHECKS[name](name, value) for name, value in given.items()}
    functions = Functions(**{each.name: values.pop(each.name, each.default) for each in fields(Functions)})
    options = Options(**values)
    if options.n_readers == 0 and (functions.writers or options.n_generators > 1):
        others = "writers" if functions.writers else "n_generators above 1"
        raise ConfigError(f"n_readers=0 starts no process, so it cannot serve {others}. Leave one of the two out.")
    if options.disk_cache_size and not options.disk_cache:
        raise ConfigError("disk_cache_size is the bound of disk_cache, so give that folder too.")
    return options, functions


def whole(name: str, value: Any, least: int = 1, most: int = 1 << 62, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        too_large = isinstance(value, numbers.Integral) and int(value) > most
        bounds = f"from {least} to {most:,}" if too_large or most < 1 << 62 else f"of {least} or more"
        raise ConfigError(f"{name} must be an integer {bounds}{otherwise}, not {shown(value)}.")
    return int(value)


def seed(name: str, value: Any) -> int:
    return whole(name, value, 0, (1 << 64) - 1)


def function(name: str, value: Any) -> Function | None:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be a function, not {shown(value)}.")
    found: Function | None = value
    return found


def _auto(most: int, least: int = 1) -> Callable[[str, Any], int | None]:
    return lambda name, value: None if _is(value, "auto") else whole(name, value, least, most, ", or 'auto'")


def _is(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value in words


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {shown(value)}.")
    return bool(value)


def _shuffle(name: str, value: Any) -> Any:
    if not (isinstance(value, bool | np.bool_) or _is(value, "once")):
        raise ConfigError(f"shuffle must be True, False or 'once', not {shown(value)}.")
    return value if isinstance(value, str) else bool(value)


def _size(*words: str) -> Callable[[str, Any], Any]:
    def parse(name: str, value: Any) -> Any:
        try:
            return value if _is(value, *words) else parse_size(value, name)
        except ConfigError as error:
            raise ConfigError(f"{error} It may also be {' or '.join(map(repr, words))}.") from None

    return parse


def by_class(name: str, value: Any, each: Callable[[str, Any], Any]) -> dict[ClassName, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str | numbers.Integral) for key in value):
        raise ConfigError(
            f"{name} must be a dict whose keys are classes, which are strings or integers: {shown(value)}."
        )
    checked: dict[ClassName, Any] = {}
    for key, item in value.items():
        class_name = tidied(str(key)) if isinstance(key, str) else int(key)
        item = each(f"{name}[{key!r}]", item)
        if checked.setdefault(class_name, item) != item:
            raise ConfigError(
                f"{name} has different entries for {key!a} and another spelling of it. Names that differ only by outer "
                "space or Unicode normal form are one class, so give one entry."
            )
    return checked


def _class_index_map(name: str, value: Any) -> dict[ClassName, int | None]:
    """A list has the classes in the order of their indices, as `provider.classes` does."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, range):
        value = list(value)
    if isinstance(value, list | tuple) and all(isinstance(entry, str | numbers.Integral | None) for entry in value):
        listed = [(entry, index) for index, entry in enumerate(value) if entry is not None]
        value = dict(listed)
        if len(value) < len(listed):
            twice = next(entry for entry, index in listed if value[entry] != index)
            raise ConfigError(f"{name} lists the class {twice!r} twice. A class has one index.")
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a list of classes, or a dict of each class's index, not {shown(value)}.")
    return by_class(name, value, _optional(_index))


def weight(name: str, value: Any) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # such as a loss, as a tensor
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < 0 or not value <= sys.float_info.max:
        raise ConfigError(f"{name} must be a weight, which is a finite number of 0 or more, not {shown(value)}.")
    return float(value)


def _index(name: str, value: Any) -> int:
    return whole(name, value, 0, otherwise=", or None")


def class_weights(name: str, value: Any) -> Any:
    if value is None or _is(value, "balanced"):
        return value
    if isinstance(value, str):
        raise ConfigError(f"class_weights must be {{class: weight}} or 'balanced', not {shown(value)}.")
    weights = by_class(name, value, weight)
    if not any(weights.values()):
        raise ConfigError("class_weights must give some class a weight above 0.")
    return weights


def _driver(name: str, value: Any) -> Any:
    if not (isinstance(value, CommDriver) or _is(value, *drivers.NAMES)):
        raise ConfigError(f"comm_driver must be 'queue', 'zmq' or a CommDriver object, not {shown(value)}.")
    return value


def _writers(name: str, value: Any) -> tuple[H5Writer, ...]:
    writers = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
    if not all(isinstance(each, H5Writer) for each in writers):
        raise ConfigError(f"writers must be a list of H5Writer objects, not {shown(value)}.")
    if len({each.path for each in writers}) < len(writers):
        raise ConfigError("Two writers have the same path. Give each a file of its own.")
    return writers


def _seconds(name: str, value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigError(f"{name} must be a positive number of seconds, or None for no limit, not {shown(value)}.")
    return None if value == math.inf else float(value)


def _folder(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a folder, not {shown(value)}.")
    return paths.to_write(value, name)


def _optional(inner: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else inner(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "batch_size": whole,
    "shuffle": _shuffle,
    "seed": seed,
    "shuffle_window": _size("auto", "all"),
    "drop_last": _flag,
    "class_weights": class_weights,
    "class_index_map": _optional(_class_index_map),
    "epoch_size": _optional(whole),
    "wrap_examples": _flag,
    "max_batches": _optional(lambda name, value: whole(name, value, 0)),
    "even_batches": _flag,
    "make_class_index": _optional(_flag),
    "make_one_hot": _flag,
    "make_file_index": _flag,
    "filter_function": lambda name, f: by_class(name, f, function) if isinstance(f, Mapping) else function(name, f),
    "process_function": function,
    "delivery_function": function,
    "n_readers": _auto(_MAX_WORKERS, least=0),
    "n_fillers": _auto(_MAX_WORKERS),
    "read_multiplier": _auto(1 << 20),
    "n_buckets": _auto(_MAX_BUCKETS),
    "cache_size": lambda name, value: None if _is(value, "auto") else _size("auto")(name, value),
    "disk_cache": _optional(_folder),
    "disk_cache_size": _optional(lambda name, value: None if _is(value, "auto") else _size("auto")(name, value)),
    "comm_driver": _driver,
    "n_generators": lambda name, value: whole(name, value, 1, _MAX_WORKERS),
    "worker_init_function": function,
    "writers": _writers,
    "worker_timeout": _optional(_seconds),
}
NAMES = (*_CHECKS, "rank", "world_size")
