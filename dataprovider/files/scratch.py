"""A nameless temporary file that the scan writes and the readers read. It ends with the coordinator."""

import fcntl
import os
import tempfile
from contextlib import suppress

from dataprovider.errors import DataError
from dataprovider.memory import segment

fds: list[int] = []
"""Its descriptor, for children to keep; empty if there is no temporary folder."""


def create() -> None:
    with suppress(OSError), tempfile.TemporaryFile() as file:
        fds.append(os.dup(file.fileno()))


def append(data: bytes, what: str) -> int:
    """Write at the end, and return the offset. Several processes may do so at once."""
    try:
        if not fds:
            raise OSError(0, "there is no temporary folder")
        fcntl.lockf(fds[0], fcntl.LOCK_EX)
        try:
            offset = os.fstat(fds[0]).st_size
            segment.write(fds[0], offset, memoryview(data))
        finally:
            fcntl.lockf(fds[0], fcntl.LOCK_UN)
    except OSError as error:
        raise DataError(f"Cannot unpack {what}: {error.strerror}. Set TMPDIR to a folder with room for it.") from None
    return offset
