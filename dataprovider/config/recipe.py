"""Everything that a coordinator is started with."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from dataprovider.catalog.options import CatalogOptions
from dataprovider.config.launcher import ShardOption
from dataprovider.config.options import Functions, Options
from dataprovider.fingerprint import fingerprint_of
from dataprovider.sources.source import Source


def import_path() -> list[str]:
    """`sys.path` as it is meant now, since the working folder may change."""
    return [str(Path(each).absolute()) for each in sys.path if isinstance(each, str | Path)]


@dataclass(frozen=True)
class Recipe:
    sources: Sequence[Source]
    options: Options
    functions: Functions
    shard: ShardOption
    config: str | None = None  # the file that it came from
    import_path: list[str] = field(default_factory=import_path)

    @property
    def has_users_code(self) -> bool:
        """Whether the workers may run any. A source whose scan can be kept has none."""
        in_workers = replace(self.functions, delivery_function=None)
        return in_workers != Functions() or not all(source.scan_cached for source in self.sources)

    def summary(self) -> dict[str, str]:
        """What decides the rows, as text that two jobs can compare. Each consumer has its own shard."""
        names = [each.name for each in fields(CatalogOptions) if each.name != "cache_size"] + [
            "batch_size",
            "seed",
            "max_batches",
        ]
        summary = {name: repr(_sorted(getattr(self.options, name))) for name in names}
        summary["number of sources"] = str(len(self.sources))
        for number, source in enumerate(self.sources, 1):
            summary[f"source {number}"] = source.full_recipe()
            for name in ("class_name", "split", "split_by"):
                summary[f"{name} of source {number}"] = repr(getattr(source, name))
        for name in ("filter_function", "process_function", "worker_init_function"):
            summary[name] = fingerprint_of(_sorted(getattr(self.functions, name)))
        writers = [f"{writer.path} ({fingerprint_of(writer)})" for writer in self.functions.writers]
        return summary | {"writers": repr(writers)}


def _sorted(value: Any) -> Any:
    return {str(key): value[key] for key in sorted(value, key=str)} if isinstance(value, dict) else value
