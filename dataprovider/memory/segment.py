"""Shared memory without a name. It ignores /dev/shm's size, and ends with its last holder."""

import ctypes
import os
import tempfile

from dataprovider import machine
from dataprovider.errors import ConfigError
from dataprovider.memory.mapping import HUGE_PAGE, MemoryMap, libc
from dataprovider.sizes import format_size

_CLOSE_ON_EXEC = 1
_PUNCH_HOLE = 3  # with KEEP_SIZE, which it requires


def create(purpose: str, size: int = 0) -> int:
    """Return the descriptor of a new segment. Its pages cost nothing until they are written."""
    fd: int = -1
    # conda's Python is built without `os.memfd_create`, although its C library has it.
    if hasattr(libc, "memfd_create"):
        fd = libc.memfd_create(f"dataprovider-{purpose}".encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    if size > machine.file_size_limit():
        os.close(fd)
        raise ConfigError(
            f"The {purpose} needs {format_size(size)} of shared memory, which counts as a file, "
            f"and ulimit -f allows {format_size(machine.file_size_limit())}. Raise that limit, or "
            "lower shuffle_window."
        )
    os.ftruncate(fd, size)
    return fd


def reserve(fd: int, offset: int, size: int) -> None:
    """Allocate pages in bulk, which is twice as fast as faulting them in."""
    if size and hasattr(os, "posix_fallocate"):
        make_huge(fd, offset, size)
        os.posix_fallocate(fd, offset, size)


def make_huge(fd: int, offset: int, size: int) -> bool:
    """Allocate the huge pages within a range, keeping what it holds. Return whether that worked.

    Filling, mapping and freeing them takes a quarter of the time that small pages take.
    """
    start = offset + -offset % HUGE_PAGE
    stop = (offset + size) // HUGE_PAGE * HUGE_PAGE
    if start >= stop or not hasattr(os, "posix_fallocate"):
        return False
    for page in range(start, stop, HUGE_PAGE):
        os.posix_fallocate(fd, page, 1)
    return MemoryMap(fd, start, stop - start, writable=True).collapse()


def discard(fd: int, offset: int, size: int) -> None:
    """Give pages back to the system. They read as zeros afterwards."""
    if size and hasattr(libc, "fallocate"):
        libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


def write(fd: int, offset: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data = data[written:]
        offset += written
