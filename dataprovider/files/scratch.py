"""A nameless temporary file that the scan writes and the readers read. It ends with the provider.

Data is only ever appended. The first bytes of the file lead to the records of the `Shelf`.
"""

import fcntl
import hashlib
import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from dataprovider.errors import DataError
from dataprovider.memory import segment

_NEWEST = struct.Struct("<Q")  # the offset of the newest record, or 0
_RECORD = struct.Struct("<Q16sQ")  # the offset of the record before, the key's digest, the length
_writing = threading.Lock()  # a lock on the file keeps out only other processes


def create() -> int | None:
    """Its descriptor, or None if there is no temporary folder."""
    try:
        with tempfile.TemporaryFile() as file:
            file.truncate(_NEWEST.size)
            return os.dup(file.fileno())
    except OSError:
        return None


def append(fd: int | None, data: bytes, what: str) -> int:
    """Write at the end, and return the offset. Several processes may do so at once."""
    with _locked(fd, what) as fd:
        offset = os.fstat(fd).st_size
        segment.write(fd, offset, memoryview(data))
    return offset


@contextmanager
def _locked(fd: int | None, what: str) -> Iterator[int]:
    try:
        if fd is None:
            raise OSError(0, "there is no temporary folder")
        with _writing:
            fcntl.lockf(fd, fcntl.LOCK_EX, 1)
            try:
                yield fd
            finally:
                fcntl.lockf(fd, fcntl.LOCK_UN, 1)
    except OSError as error:
        raise DataError(
            f"Cannot unpack {what}: {error.strerror}. Set TMPDIR to a folder with room for it."
        ) from None


class Shelf:
    """Records in the scratch file, which any process of the provider can find by their key.

    Each record names the one before it. A claim on a key is a lock on one byte that stands for
    the key, so it ends with its process.

    Args:
        scratch_fd: The provider's scratch file. Without one, the shelf makes a file for itself.
        what: The file that is being unpacked, for an error.
    """

    def __init__(self, scratch_fd: int | None, what: str) -> None:
        # With a descriptor of its own, a late write can never reach a file that was opened since.
        fd = create() if scratch_fd is None else os.dup(scratch_fd)
        with _locked(fd, what) as self.fd:
            weakref.finalize(self, os.close, self.fd).atexit = False
        # the offset and length of each record's data
        self._places: dict[bytes, tuple[int, int]] = {}
        self._newest_known = 0

    def claim(self, key: str) -> bool:
        """Return whether this process is now the only one that may make the key's record."""
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(key))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, key: str) -> None:
        fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, _byte_of(key))

    def get(self, key: str) -> bytes | None:
        with _locked(self.fd, "an archive"):
            (newest,) = _NEWEST.unpack(os.pread(self.fd, _NEWEST.size, 0))
        offset = newest
        while offset != self._newest_known:
            earlier, digest, length = _RECORD.unpack(os.pread(self.fd, _RECORD.size, offset))
            self._places[digest] = (offset + _RECORD.size, length)
            offset = earlier
        self._newest_known = newest
        if _digest_of(key) not in self._places:
            return None
        offset, length = self._places[_digest_of(key)]
        return os.pread(self.fd, length, offset)

    def put(self, key: str, data: bytes, what: str) -> None:
        with _locked(self.fd, what):
            (newest,) = _NEWEST.unpack(os.pread(self.fd, _NEWEST.size, 0))
            offset = os.fstat(self.fd).st_size
            record = _RECORD.pack(newest, _digest_of(key), len(data)) + data
            segment.write(self.fd, offset, memoryview(record))
            os.pwrite(self.fd, _NEWEST.pack(offset), 0)


def _digest_of(key: str) -> bytes:
    return hashlib.blake2b(ascii(key).encode(), digest_size=16).digest()


def _byte_of(key: str) -> int:
    """Return the byte whose lock stands for a key. Byte 0 stands for the right to write."""
    return 1 + int.from_bytes(_digest_of(key)[:6])


def _reset_in_child() -> None:
    global _writing
    _writing = threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)
