"""Where the records of a CSV or TSV file end.

A record is one line, unless a quoted value in it has line breaks (RFC 4180). Such a value opens
with a quote at the start of a column, has its own quotes doubled, and closes with a quote at the
end of the column. Any other quote is ordinary text, as in `5" disk`. Splitting a record into its
columns is left to the user's `parse`.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

from dataprovider.files.urls import plain_path
from dataprovider.sizes import MIB, format_size

RECORD_LIMIT = 4 * MIB
DELIMITERS = (b"\t", b",", b";", b"|")

_TAB = b"\t"
_VALUE = rb'(?:[^"]++|"")*+'
_VALUE_IN_ONE_LINE = rb'(?:[^"\n]++|"")*+'
_UP_TO_A_LONE_QUOTE = re.compile(_VALUE)
_NEXT_LINE = re.compile(rb"\n\s*?([^\n]*\S[^\n]*)")


class Quoting:
    """The patterns that find quoted values between some delimiters."""

    def __init__(self, delimiters: bytes, spaces_allowed: bool) -> None:
        # Each pattern starts with the quote itself, and then looks behind it. That is the quickest
        # to search for.
        at_column_start = rb'(?<![^%s\r\n]")' % delimiters
        closing = rb'"(?=[%s\r\n]|\Z)' % delimiters
        if spaces_allowed:
            at_column_start = rb'(?:%s|(?<=[%s] "))' % (at_column_start, delimiters)
            closing = rb'"(?= *(?:[%s\r\n]|\Z))' % delimiters
        opening = b'"' + at_column_start
        self.value = re.compile(opening + _VALUE + closing)
        self.unremarkable = re.compile(
            rb'(?:[^"]+|%s|"(?!%s))*' % (opening + _VALUE_IN_ONE_LINE + closing, at_column_start)
        )
        """Matches up to the first quote that opens a column and is not closed in its line."""


_BETWEEN_TABS = Quoting(_TAB, spaces_allowed=False)
_BETWEEN_OTHERS = Quoting(b",;|", spaces_allowed=True)
_BETWEEN_ANY = Quoting(b"".join(DELIMITERS), spaces_allowed=True)


class UnclosedQuoteError(ValueError):
    """A quote, at `offset` in the data, leaves it open where its record ends."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


class Table(Struct, frozen=True):
    """The form of one file's records."""

    delimiter: bytes
    n_delimiters: int  # in a complete record

    def records(self, data: bytes) -> list[bytes]:
        """Split whole records apart, as `data.split(b"\\n")` splits lines."""
        records: list[bytes] = []
        record_start = searched = 0
        for value_start, value_stop in [
            *self._values_with_line_breaks(data, len(data)),
            (len(data), 0),
        ]:
            first_break = data.find(b"\n", searched, value_start)
            if first_break >= 0:
                records.append(data[record_start:first_break])
                *whole_lines, unfinished = data[first_break + 1 : value_start].split(b"\n")
                records += whole_lines
                record_start = value_start - len(unfinished)
            searched = value_stop
        records.append(data[record_start:])
        return records

    def end_of_record(self, data: bytes, line_end: int) -> int:
        """Return the first offset from `line_end` on at which a record ends.

        `data` starts with a record. It must go on for twice `RECORD_LIMIT` beyond `line_end`, or to
        the file's end.
        """
        record_end = line_end
        for _, value_stop in self._values_with_line_breaks(data, line_end):
            if value_stop > record_end:
                record_end = _end_of_line(data, value_stop)
        return record_end

    def _values_with_line_breaks(self, data: bytes, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each such value, in the records that start before the line
        end `stop`.
        """
        quoting = _BETWEEN_TABS if self.delimiter == _TAB else _BETWEEN_OTHERS
        position = checked_until = 0
        while (quote := _end_of_match(quoting.unremarkable, data, position, stop)) < stop:
            value = quoting.value.match(data, quote, quote + RECORD_LIMIT)
            if value and not self._are_complete_lines(data, quote, value.end()):
                yield value.span()
                position = value.end()
                if position > stop:
                    stop = _end_of_line(data, position)
                continue
            if not value and quote >= checked_until:
                self._check_stray_quote(data, quote)
                checked_until = _end_of_line(data, quote)
            position = quote + 1

    def _are_complete_lines(self, data: bytes, opening: int, closing: int) -> bool:
        """Many TSV files quote nothing.

        Two quotes in them are just text if both lines have all their columns.
        """
        if self.delimiter != _TAB:
            return False
        n_tabs = _line_at(data, opening).count(_TAB)
        return n_tabs >= self.n_delimiters and n_tabs == _line_at(data, closing).count(_TAB)

    def _check_stray_quote(self, data: bytes, quote: int) -> None:
        """Raise if a quote that is never properly closed seems to have been meant as the start of a
        value.
        """
        if _line_at(data, quote).count(b'"') % 2 == 0:
            return
        limit = quote + RECORD_LIMIT
        if (
            self.delimiter != _TAB
            and _end_of_match(_UP_TO_A_LONE_QUOTE, data, quote + 1, limit) >= limit - 1
        ):
            raise UnclosedQuoteError(
                quote, f"is not closed within the limit of {format_size(RECORD_LIMIT)}"
            )
        next_line = _NEXT_LINE.match(data, _end_of_line(data, quote) - 1)
        if (
            next_line
            and next_line[1].count(self.delimiter) < self.n_delimiters
            and not next_line[1].startswith(b"#")
        ):
            raise UnclosedQuoteError(
                quote, "seems to go on in the next line, but is never properly closed"
            )


def table_of(path: str, head: bytes, has_header: bool) -> Table | None:
    """Return the form of the table that starts with `head`, or None for a file of plain lines.

    A file is a table if its name says so, or if it has a header with several columns.
    """
    lines = [line for line in without_quoted_values(head).splitlines() if line.strip()]
    if lines and lines[0].startswith(b"sep="):  # It tells Excel the delimiter, and has no columns.
        del lines[0]
    if not is_named_as_table(path) and not (has_header and lines and delimiter_of(lines[0])):
        return None
    is_tsv = _plain_name(path).endswith(".tsv")
    for line in lines:
        delimiter = delimiter_of(line)
        # A comment or a title may stand above the table.
        if delimiter == _TAB or (delimiter and not is_tsv and not line.startswith(b"#")):
            return Table(delimiter, line.count(delimiter))
    return Table(_TAB if is_tsv else b",", 0)


def is_named_as_table(path: str) -> bool:
    return _plain_name(path).endswith((".csv", ".tsv"))


def delimiter_of(record: bytes) -> bytes | None:
    """Return a tab if the record has one, and otherwise its most frequent delimiter, if any."""
    unquoted = without_quoted_values(record)
    if _TAB in unquoted:
        return _TAB
    delimiter = max(DELIMITERS, key=unquoted.count)
    return delimiter if delimiter in unquoted else None


def without_quoted_values(data: bytes) -> bytes:
    return _BETWEEN_ANY.value.sub(b'""', data)


def _plain_name(path: str) -> str:
    return plain_path(path).lower().removesuffix(".gz")


def _end_of_match(pattern: re.Pattern[bytes], data: bytes, start: int, stop: int) -> int:
    """The pattern must also match nothing."""
    match = pattern.match(data, start, stop)
    assert match is not None
    return match.end()


def _end_of_line(data: bytes, offset: int) -> int:
    """Return the offset after the next line break, or else the end of the data."""
    return data.find(b"\n", offset) + 1 or len(data)


def _line_at(data: bytes, offset: int) -> bytes:
    return data[data.rfind(b"\n", 0, offset) + 1 : _end_of_line(data, offset)]
