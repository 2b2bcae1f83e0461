"""A first config for some files.

It says what it took for a sample, and does not guess where that is open.
"""

import fnmatch
import math
import posixpath
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import tomli_w

from dataprovider.errors import ConfigError, DataProviderError, some
from dataprovider.files.paths import as_given
from dataprovider.files.remote import collector
from dataprovider.files.urls import Url
from dataprovider.formats.netcdf import RENAMED_PREFIX
from dataprovider.inspection import conventions, outline, patterns
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.inspection import Files
from dataprovider.samples.field import Field
from dataprovider.samples.part import Part
from dataprovider.samples.stand_ins import Default
from dataprovider.sizes import MIB
from dataprovider.sources.format_source import FormatSource
from dataprovider.text import printable

_BATCH_ROWS, _BATCH_BYTES = 256, 64 * MIB  # a suggested batch is no larger than either
_MOST_CHOICES = 4
_DEFAULTS = {"f": math.nan, "U": "", "S": ""}  # by the kind of a field's type; 0 for any other


@dataclass
class Suggestion:
    """A choice that has been tried on the first file."""

    choice: Choice
    files: Files
    batch_size: int
    left_out: list[str]
    # the fields that were given a default, since some of their rows were never written
    unwritten: list[str]

    @property
    def source(self) -> FormatSource:
        return _source(self.choice, self.files, self.files.given)

    def as_toml(self) -> str:
        choice = self.choice
        source: dict[str, Any] = {"path": as_given(self.files.paths)}
        source |= {"groups": choice.groups} if choice.groups else {}
        source |= {"stride": choice.stride} if choice.stride > 1 else {}
        source["fields"] = {name: _as_table(field) for name, field in choice.fields.items()}
        notes = [f"A sample is {choice.sample}.", *choice.notes]
        if any(isinstance(path, Url) and path != path.secret for path in self.files.given):
            notes.append("URLs are shown without their query or password. Put those back.")
        if self.unwritten:
            notes.append(
                f"Some rows of {some(self.unwritten)} were never written. "
                "A default stands in for them, and the "
                "field NAME_present is false there. To leave them out instead, set filter_function."
            )
        if self.left_out:
            notes.append(
                f"Left out: {some(self.left_out, 12)}. "
                'sample_axis = "none" repeats a dataset in every row.'
            )
        comments = "".join(
            f"# {line}\n" for note in notes for line in textwrap.wrap(printable(note), 110)
        )
        return comments + tomli_w.dumps(
            {"version": 1, "batch_size": self.batch_size, "sources": [source]}
        )


@collector.paused()
def suggest(files: Files) -> Suggestion:
    format = files.format
    paths = files.paths
    with format.checked():
        tree = outline.tree_of(format, paths[0])
        # These hold the contents of cells and objects.
        if conventions.format_of(format, paths[0], tree) == "MATLAB":
            tree = {name: branch for name, branch in tree.items() if not name.startswith("#")}
        choices = conventions.choices_of(format, paths, tree) or patterns.choices_of(
            format, paths, tree
        )
        bare_dimensions = conventions.bare_dimensions(format, paths[0], tree)
    found, errors = [], []
    for choice in choices[:16]:
        left_out = [name for name in _left_out(choice, tree) if name not in bare_dimensions]
        try:
            parts = _first_parts(choice, files)
            unwritten = (
                _add_defaults(choice, files) if any(part.unwritten for part in parts) else []
            )
            found.append(Suggestion(choice, files, _batch_size(choice, parts), left_out, unwritten))
        except DataProviderError as error:
            errors.append(error)
    if len(found) > 1:
        configs = "\n".join(each.as_toml() for each in found[:_MOST_CHOICES])
        shown = (
            f"the first {_MOST_CHOICES} of {len(found)}" if len(found) > _MOST_CHOICES else "the"
        )
        raise ConfigError(
            f"{some(paths, 1)} does not say what a sample is. "
            f"Here are {shown} choices; save the one that you mean as "
            f"a .toml file, and use that.\n\n{configs}"
        )
    if found and found[0].unwritten:
        raise ConfigError(
            f"{some(paths, 1)} has rows that were never written. "
            "If they should come all the same, save this as a "
            f".toml file, and use that.\n\n{found[0].as_toml()}"
        )
    if found:
        return found[0]
    unread = ConfigError(
        f"No dataset has rows that can be read from all of {some(paths)}. "
        "See `dataprovider inspect`."
    )
    raise errors[0] if errors else unread


def _source(choice: Choice, files: Files, paths: Sequence[str]) -> FormatSource:
    return files.source_type(paths, choice.fields, groups=choice.groups, stride=choice.stride)


def _first_parts(choice: Choice, files: Files) -> list[Part]:
    source = _source(choice, files, files.given[:1])
    return [part for piece in source.divide((files.paths[0],))[:1] for part in source.scan(piece)]


def _add_defaults(choice: Choice, files: Files) -> list[str]:
    """Give a default to each field with rows that were never written, and return their names."""
    changed = []
    for name, field in choice.fields.items():
        for part in _first_parts(replace(choice, fields={name: field}), files):
            if part.unwritten:
                default = _DEFAULTS.get(part.fields[name].dtype.kind, 0)
                choice.fields[name] = field._with(default=Default.of(default))
                changed.append(name)
                break
    return changed


def _batch_size(choice: Choice, parts: list[Part]) -> int:
    padded = {
        f"{name}_length": name
        for part in parts
        for name, info in part.fields.items()
        if info.varies
    }
    for name in padded.keys() & {name for part in parts for name in part.fields}:
        choice.fields[f"{name}_stored"] = choice.fields.pop(name)
    sizes = [
        max(part.row_bytes or 0, sum(info.nbytes for info in part.fields.values()))
        for part in parts
    ]
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(1, *sizes, 1)))


def _left_out(choice: Choice, tree: outline.Tree) -> Iterator[str]:
    given = [
        name
        for each in choice.fields.values()
        for name in (*each.datasets, each.row_splits, each.row_lengths)
    ]
    used = {
        posixpath.normpath(posixpath.join("/", choice.groups or "", name)).replace("{}", "*")
        for name in given
        if isinstance(name, str)
    }
    globs = [each for each in used if "*" in each]
    for form, (name, *_) in outline.summary(tree).items():
        name = name.replace(RENAMED_PREFIX, "")
        above = {"/" + name.rsplit("/", depth)[0] for depth in range(name.count("/") + 1)}
        if not above & used and not any(fnmatch.fnmatchcase(f"/{name}", each) for each in globs):
            yield form.replace(RENAMED_PREFIX, "")


def _as_table(field: Field) -> str | dict[str, Any]:
    plain = Field(field.dataset)
    given = {each.name: getattr(field, each.name) for each in fields(field)}
    options = {
        name: value for name, value in given.items() if repr(value) != repr(getattr(plain, name))
    }
    options |= {"dtype": field.dtype.name} if field.dtype is not None else {}
    options |= {"default": field.default.array.tolist()} if field.default is not None else {}
    options = {name: "none" if value is None else value for name, value in options.items()}
    return {"dataset": field.dataset} | options if options else str(field.dataset)
