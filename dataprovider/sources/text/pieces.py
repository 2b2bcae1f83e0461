"""A text file as pieces of whole lines that can be read at any offset.

A plain file is used where it lies. One that is remote or compressed, or whose lines do not end in the byte LF, is first
unpacked into the scratch file.
"""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from msgspec import Struct

from dataprovider.errors import DataError
from dataprovider.files import scratch
from dataprovider.files.access import FileAccess
from dataprovider.files.maps import opened
from dataprovider.files.stamps import Stamp
from dataprovider.sizes import KIB, MIB, format_size
from dataprovider.text import encoding_of

LINE_LIMIT = 4 * MIB
_PIECE_BYTES = MIB
_GZIP = b"\x1f\x8b"


class Text(Struct, frozen=True):
    """A text file, and whether it is read in place or from the scratch file."""

    stamp: Stamp
    encoding: str
    unpacked: bool

    @contextmanager
    def open(self, scratch_fd: int | None) -> Iterator[int]:
        if self.unpacked:
            assert scratch_fd is not None
            yield scratch_fd
        else:
            with opened(self.stamp.path) as fd:
                yield fd


class Piece(Struct, frozen=True):
    text: Text
    offset: int
    size: int
    first_line: int

    def read(self, scratch_fd: int | None) -> bytes:
        with self.text.open(scratch_fd) as fd:
            return os.pread(fd, self.size, self.offset)


def cut(access: FileAccess, path: str, encoding: str, scratch_fd: int | None) -> list[Piece]:
    """There is always a first piece, so that an empty file still counts as a file."""
    stamp, line = access.stamp_of(path), 1
    pieces: list[Piece] = []
    try:
        with access.open(stamp) as raw:
            packed = raw.read(2) == _GZIP
            raw.seek(0)
            file: Any = gzip.GzipFile(fileobj=raw) if packed else raw
            head = file.read(64 * KIB)
            encoding, offset = encoding_of(head, encoding), 0
            if encoding == "utf-8-sig":
                encoding, offset = "utf-8", len(codecs.BOM_UTF8)
            file.seek(offset)
            recoded = "\n".encode(encoding) != b"\n" or (b"\r" in head[:-1] and b"\n" not in head)
            text = Text(stamp, "utf-8" if recoded else encoding, packed or recoded or stamp.is_remote)
            for data in _recoded(file, encoding) if recoded else _whole_lines(file):
                start = scratch.append(scratch_fd, data, path) if text.unpacked else offset
                pieces.append(Piece(text, start, len(data), line))
                offset, line = offset + len(data), line + data.count(b"\n")
                if len(data) - data.rfind(b"\n") - 1 > LINE_LIMIT:
                    raise too_long(path, line)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise DataError(f"{path} cannot be read beyond line {line:,}: {error}") from None
    return pieces or [Piece(Text(stamp, encoding, stamp.is_remote), 0, 0, 1)]


def too_long(path: str, line: int) -> DataError:
    return DataError(f"{path}, line {line:,}, is longer than the limit of {format_size(LINE_LIMIT)}. Split it up.")


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    while data := file.read(_PIECE_BYTES):
        yield data + file.readline(LINE_LIMIT + 2)


def _recoded(file: IO[bytes], encoding: str) -> Iterator[bytes]:
    """A stray surrogate or byte becomes bytes that are not UTF-8 either, and so is reported with its line."""
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if "\n".encode(encoding) == b"\n" else "surrogatepass")
    while data := text.read(_PIECE_BYTES):
        yield (data + text.readline(LINE_LIMIT + 2)).encode(errors="surrogatepass")
