"""What a part's numbers stand for, so that files that disagree about it are noticed."""

import zlib
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

_MAX_NAMES = 256  # that are kept for each part; more are compared by a checksum


class Meaning(Struct, frozen=True, array_like=True):
    """The name of each code, or of each column. Two agree unless they give one number or name different partners."""

    kind: str  # for a message, such as "categories"
    names: tuple[tuple[int, str], ...]
    checksum: int  # of the names that are not kept
    renaming_is_safe: bool = False  # another name for a number is only doubtful

    @classmethod
    def of(cls, kind: str, names: Mapping[int, str], *, renaming_is_safe: bool = False) -> Self:
        pairs = [(int(number), ascii(name)[1:-1][:200]) for number, name in sorted(names.items())]
        return cls(kind, tuple(pairs[:_MAX_NAMES]), zlib.crc32(repr(pairs[_MAX_NAMES:]).encode()), renaming_is_safe)
