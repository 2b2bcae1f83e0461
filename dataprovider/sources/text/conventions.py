"""What tables in text files say of themselves, which `parse` cannot see from one line."""

import re
import unicodedata

from dataprovider.files.urls import plain_path
from dataprovider.fingerprint import fingerprint_of
from dataprovider.sources.meaning import Meaning

_OPENS = re.compile(rb'(?:^|[,;\t])"(?:[^"]|"")*+$')
_CLOSES = re.compile(rb'(?:[^"]|"")*+"(?:[,;\t]|\r?$)')
_SPANS_LINES = (
    "a quoted value goes on in the next line, and each line is taken for a record of its own. Save the table as JSON "
    "lines, or replace the line breaks in its values."
)


def header_meaning(line: str, parse: object) -> dict[str, Meaning]:
    """The columns that a header names, for comparison among all files that the same function parses."""
    line = unicodedata.normalize("NFC", line).casefold()
    delimiter = next((each for each in "\t,;|" if each in line), None)
    if line.startswith("#") and delimiter != "\t":  # a comment, such as the date of an export
        return {}
    names = [name.strip("#\"' ") for name in line.split(delimiter)]
    if all(name.isdecimal() for name in names):  # counts, as in files of word vectors
        return {}
    subject = f"the header for {fingerprint_of(parse)}" if parse else "the header"
    return {subject: Meaning.of("columns", dict(enumerate(names)), renaming_is_safe=True)} if len(names) > 1 else {}


def records_that_span_lines(path: str, data: bytes, first_line: int, has_header: bool) -> tuple[tuple[str, str], ...]:
    """A doubt about the first one. A lone quote is ordinary, so the value must also be seen to end."""
    name = plain_path(path).lower().removesuffix(".gz")
    if b'"' not in data or not (has_header or name.endswith((".csv", ".tsv"))):
        return ()
    # Between tabs, quotes are often just text. Then every line has all its columns.
    n_tabs = data.partition(b"\n")[0].count(b"\t")
    if (n_tabs or name.endswith(".tsv")) and data.count(b"\t") == n_tabs * (data.strip().count(b"\n") + 1):
        return ()
    opened_at = None
    for number, line in enumerate(data.split(b"\n"), first_line):
        if b'"' not in line.replace(b'""', b""):
            continue
        if opened_at is not None and _CLOSES.match(line):
            return ((f"{path}, line {opened_at:,}", _SPANS_LINES),)
        opened_at = number if line.count(b'"') % 2 and _OPENS.search(line) else None
    return ()
