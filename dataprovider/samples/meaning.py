"""What a part's numbers stand for, so that files that disagree about it are noticed."""

import zlib
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

# So many names are kept for each part, and the rest are compared by a checksum. Codes get more,
# because a later file may add names to them, which a checksum would not allow.
_MAX_COLUMNS = 256
_MAX_CODES = 1 << 14


class Meaning(Struct, frozen=True, array_like=True):
    """The name of each code, or of each column.

    Two meanings agree unless they give a number different names, or a name different numbers.
    """

    kind: str  # for a message, such as "categories"
    names: tuple[tuple[int, str], ...]
    checksum: int  # of the names that are not kept
    cure: str = ""  # what to do about a disagreement, if not the usual

    @classmethod
    def of(cls, kind: str, names: Mapping[int, str], *, of_codes: bool = False) -> Self:
        pairs = []
        for number, name in sorted(names.items()):
            escaped = ascii(name)[1:-1]  # Without its quotes.
            pairs.append((int(number), escaped[:200]))
        most = _MAX_CODES if of_codes else _MAX_COLUMNS
        return cls(kind, tuple(pairs[:most]), zlib.crc32(repr(pairs[most:]).encode()))
