"""Names of classes as people type them: which are the same, and which are too alike to be sure."""

import re
import unicodedata

ClassName = str | int

# A byte order mark, a zero-width space and a C string's padding come along unseen with pasted text.
_OUTER_SPACE = re.compile(r"\A[\s\0\ufeff\u200b]+|[\s\0\ufeff\u200b]+\Z")
# pandas writes a column of integers as "3.0" if one of them is missing.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")


def tidied(text: str) -> str:
    """Return text without outer space, and in one Unicode normal form."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return _OUTER_SPACE.sub("", unicodedata.normalize("NFC", text))


def whole_number(name: ClassName) -> int | None:
    """Return the whole number that a name is or spells, or else None."""
    if isinstance(name, int):
        return name
    match = _WHOLE_NUMBER.fullmatch(name)
    if match is None:
        return None
    return int(match[1])


def look_of(name: ClassName) -> str:
    """Return a name without its case, its invisible characters and its repeated spaces.

    Full-width letters, ligatures and their like count as the plain ones.
    """
    text = " ".join(unicodedata.normalize("NFKC", str(name)).split())
    if not text.isascii():
        text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return text.casefold()
