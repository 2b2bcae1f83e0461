"""How a change to a file is noticed."""

import os
from collections.abc import Iterable

from msgspec import Struct

from dataprovider.errors import DataError


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    path: str
    size: int
    modified: int
    inode: int
    changed: int  # also moved by chmod and ln, so it drops an index but does not stop a run

    @classmethod
    def of(cls, path: str) -> "Stamp":
        try:
            found = os.stat(path)
        except OSError as error:
            raise DataError(f"{path}: {error.strerror}.") from None
        return cls(path, found.st_size, found.st_mtime_ns, found.st_ino, found.st_ctime_ns)


def check(stamps: Iterable[Stamp]) -> None:
    """Call this after reading, so that rows from a file that has changed are never delivered."""
    for stamp in stamps:
        try:
            now = os.stat(stamp.path)
        except OSError as error:
            what = f"can no longer be read ({error.strerror})"
        else:
            if now.st_ino != stamp.inode:
                what = "was replaced"
            elif (now.st_size, now.st_mtime_ns) != (stamp.size, stamp.modified):
                what = "was changed or truncated"
            else:
                continue
        raise DataError(f"{stamp.path} {what} while it was in use. Start the provider again to read it as it is now.")
