"""Write the TOML of a config."""

import dataclasses
import textwrap
from collections.abc import Iterable
from typing import Any

import tomli_w

from dataprovider.samples.field import Field
from dataprovider.text import printable

_COMMENT_WIDTH = 110


def config_text(
    notes: Iterable[str], options: dict[str, Any], sources: list[dict[str, Any]]
) -> str:
    """Return a whole config, with some notes as the comments at its top."""
    lines = [line for note in notes for line in textwrap.wrap(printable(note), _COMMENT_WIDTH)]
    comments = "".join(f"# {line}\n" for line in lines)
    return comments + tomli_w.dumps(_plain({"version": 1, **options, "sources": sources}))


def _plain(value: Any) -> Any:
    """Replace each `Field` within some tables and lists by a name or a table."""
    if isinstance(value, Field):
        return _as_table(value)
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value


def _as_table(field: Field) -> str | dict[str, Any]:
    """Return the options that differ from the defaults, or with none only the dataset's name."""
    defaults = Field(field.dataset)
    options = {}
    for option in dataclasses.fields(field):
        value = getattr(field, option.name)
        if repr(value) != repr(getattr(defaults, option.name)):
            options[option.name] = "none" if value is None else value
    if field.dtype is not None:
        options["dtype"] = field.dtype.name
    if field.default is not None:
        options["default"] = field.default.array.tolist()
    if field.file is not None:
        options["file"] = list(map(str, field.file))
    if not options:
        return str(field.dataset)
    return {"dataset": field.dataset, **options}
