"""`Choice`: one way to read some files."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from dataprovider.inspection.files import Files
from dataprovider.samples.field import Field
from dataprovider.sources.format_source import FormatSource


@dataclass
class Choice:
    """One way to read some files.

    Attributes:
        sample: Completes the words "A sample is".
        fields: The source's `fields`. `groups`, `stride` and `segments` are its arguments too.
        groups_are_classes: Each of the listed `groups` is a source of its own, and names a class.
        label_candidates: Fields that may hold the classes, by their names.
        notes: Whole sentences, for the comments of the config.
        doubt: Why the user must be asked even if this is the only choice, in whole sentences.
        is_usual: Most users with such files mean this choice. `bench` and `preview` then take it.
    """

    sample: str
    fields: dict[str, Field]
    groups: str | list[str] | None = None
    stride: int = 1
    segments: str | None = None
    groups_are_classes: bool = False
    label_candidates: dict[str, Field] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    doubt: str = ""
    is_usual: bool = False

    @property
    def own_datasets(self) -> list[str]:
        """The dataset of each field that does not lie in a parallel file."""
        return [str(field.dataset) for field in self.fields.values() if not field.file]

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of its source that differ from the defaults, but for the path."""
        arguments: dict[str, Any] = {}
        if self.groups:
            arguments["groups"] = self.groups
        if self.stride > 1:
            arguments["stride"] = self.stride
        if self.segments:
            arguments["segments"] = self.segments
        return arguments | {"fields": self.fields}

    def source(self, files: Files, label: Field | None = None) -> FormatSource:
        return files.source_type(files.given, label=label, **self.arguments())


def usual_first(choices: list[Choice]) -> list[Choice]:
    """Return the same choices, with the first one marked as the usual one."""
    return [replace(choice, is_usual=number == 0) for number, choice in enumerate(choices)]


def named(fields: Iterable[Field]) -> dict[str, Field]:
    """Name each field after its dataset."""
    by_name = {"x" if field.dataset == "." else str(field.dataset): field for field in fields}
    # Padding adds a field of lengths, and a stored one of that name would clash with it.
    taken = {f"{name}_length" for name, field in by_name.items() if field.ragged}
    return {f"{name}_stored" if name in taken else name: field for name, field in by_name.items()}
