"""Everything that a provider is started with."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from dataprovider.fingerprint import fingerprint_of
from dataprovider.options import OPTIONS, Options
from dataprovider.samplers import BuiltInSampler
from dataprovider.sources.source import Source


def import_path() -> list[str]:
    """Return `sys.path` with absolute entries, since the working folder may change."""
    return [str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str | Path)]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A provider's sources and options, and where the code that they name can be imported from."""

    sources: Sequence[Source]
    options: Options
    config_file: str | None = None
    import_path: list[str] = dataclasses.field(default_factory=import_path)

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with other options. The new values are not checked."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    @property
    def has_users_code(self) -> bool:
        """Whether the workers may run any of the user's code."""
        options = self.options.without("delivery_function")  # That runs in the training job.
        for name, info in OPTIONS.items():
            if info.is_code and getattr(options, name) is not None and getattr(options, name) != ():
                return True
        # Only a source that runs no such code lets its scan be cached.
        return not all(source.scan_cached for source in self.sources)

    def summary(self) -> dict[str, str]:
        """Return what two jobs must agree on to share a service, as text that an error can show."""
        summary = {}
        for name, info in OPTIONS.items():
            if info.decides_batches:
                value = _in_key_order(getattr(self.options, name))
                is_code = info.is_code and not isinstance(value, BuiltInSampler)
                summary[name] = fingerprint_of(value) if is_code else repr(value)

        summary["number of sources"] = str(len(self.sources))
        for number, source in enumerate(self.sources, 1):
            summary[f"source {number}"] = source.full_recipe()
            for name in ("class_name", "split", "split_by", "stratify"):
                summary[f"{name} of source {number}"] = repr(getattr(source, name))

        # Writers change no batch, but a job that asks for a file must get it.
        writers = [f"{writer.path} ({fingerprint_of(writer)})" for writer in self.options.writers]
        summary["writers"] = repr(writers)
        return summary


def _in_key_order(value: Any) -> Any:
    """Sort a dict by its keys, since the order in which a user lists classes means nothing."""
    if not isinstance(value, dict):
        return value
    return {str(key): value[key] for key in sorted(value, key=str)}
