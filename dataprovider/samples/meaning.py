"""What a part's numbers stand for, so that files that disagree about it are noticed."""

import zlib
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

# So many names are kept for each part, and the rest are compared by a checksum. Codes may gain names, columns not.
_MAX_COLUMNS, _MAX_CODES = 256, 1 << 14


class Meaning(Struct, frozen=True, array_like=True):
    """The name of each code, or of each column. Two agree unless they give one number or name different partners."""

    kind: str  # for a message, such as "categories"
    names: tuple[tuple[int, str], ...]
    checksum: int  # of the names that are not kept
    cure: str = ""  # what to do about a disagreement, if not the usual

    @classmethod
    def of(cls, kind: str, names: Mapping[int, str], *, of_codes: bool = False) -> Self:
        pairs = [(int(number), ascii(name)[1:-1][:200]) for number, name in sorted(names.items())]
        most = _MAX_CODES if of_codes else _MAX_COLUMNS
        return cls(kind, tuple(pairs[:most]), zlib.crc32(repr(pairs[most:]).encode()))
