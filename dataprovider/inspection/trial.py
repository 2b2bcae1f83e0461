"""Try a choice on the first file, and settle what only the scan can tell."""

import math
from dataclasses import replace
from typing import NamedTuple

from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.samples.part import Part
from dataprovider.samples.stand_ins import Default
from dataprovider.sizes import MIB

# A suggested batch is no larger than either.
_BATCH_ROWS = 256
_BATCH_BYTES = 64 * MIB
_DEFAULTS = {"f": math.nan, "U": "", "S": ""}  # by the kind of a field's type; 0 for any other


class Trial(NamedTuple):
    """A choice that works on the first file.

    Attributes:
        choice: The choice, with the defaults and the names that its fields need.
        batch_size: A size that suits its rows.
        unwritten: The fields that were given a default, since some rows were never written.
    """

    choice: Choice
    batch_size: int
    unwritten: list[str]


def try_out(files: Files, choice: Choice) -> Trial:
    """Scan the start of the first file. Raise the error that a provider would, if there is one."""
    parts = _first_parts(files, choice)
    fields = dict(choice.fields)
    unwritten = []
    if any(part.unwritten for part in parts):
        for name, field in choice.fields.items():
            alone = _first_parts(files, replace(choice, fields={name: field}))
            if part := next((part for part in alone if part.unwritten), None):
                default = _DEFAULTS.get(part.fields[name].dtype.kind, 0)
                fields[name] = field._with(default=Default.of(default))
                unwritten.append(name)

    # A type of variable length is padded, which adds a field of lengths.
    padded = {name for part in parts for name, info in part.fields.items() if info.varies}
    for name in sorted(padded):
        if any(f"{name}_length" in part.fields for part in parts):
            fields[f"{name}_length_stored"] = fields.pop(f"{name}_length")
    return Trial(replace(choice, fields=fields), _batch_size(parts), unwritten)


def _first_parts(files: Files, choice: Choice) -> list[Part]:
    source = choice.source(files.only_first())
    pieces = source.divide(source.locate()[0])
    return [part for piece in pieces[:1] for part in source.scan(piece)]


def _batch_size(parts: list[Part]) -> int:
    row_bytes = 1
    for part in parts:
        field_bytes = sum(info.nbytes for info in part.fields.values())
        row_bytes = max(row_bytes, part.row_bytes or 0, field_bytes)
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
