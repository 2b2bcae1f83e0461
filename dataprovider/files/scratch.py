"""A nameless temporary file that the scan writes and the readers read. It ends with the provider."""

import fcntl
import os
import tempfile

from dataprovider.errors import DataError
from dataprovider.memory import segment


def create() -> int | None:
    """Its descriptor, or None if there is no temporary folder."""
    try:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    except OSError:
        return None


def append(fd: int | None, data: bytes, what: str) -> int:
    """Write at the end, and return the offset. Several processes may do so at once."""
    try:
        if fd is None:
            raise OSError(0, "there is no temporary folder")
        fcntl.lockf(fd, fcntl.LOCK_EX)
        try:
            offset = os.fstat(fd).st_size
            segment.write(fd, offset, memoryview(data))
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN)
    except OSError as error:
        raise DataError(f"Cannot unpack {what}: {error.strerror}. Set TMPDIR to a folder with room for it.") from None
    return offset
