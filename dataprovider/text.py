"""Text on its way in from files, and out to people."""

import json
import os
import sys
import warnings

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def encoding_of(head: bytes, otherwise: str = "utf-8") -> str:
    """The encoding that a file's byte order mark names, if its first bytes are one."""
    return found if (found := json.detect_encoding(head)) in _MARKED else otherwise


def printable(text: str, keep: str = "") -> str:
    """Names come from users' files, so control characters in them are shown and not obeyed."""
    return "".join(
        each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text
    )


def warn(text: str) -> None:
    """A Python warning that points at the user's own line."""
    level, frame, package = 1, sys._getframe(), os.path.dirname(__file__) + os.sep
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(text), stacklevel=level)
