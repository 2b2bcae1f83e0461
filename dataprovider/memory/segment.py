"""Shared memory without a name. It ignores the size of /dev/shm, and ends with the last process that holds it."""

import ctypes
import os
import tempfile

from dataprovider import machine
from dataprovider.errors import ConfigError
from dataprovider.memory.mapping import HUGE_PAGE, Mapping, libc
from dataprovider.sizes import format_size

_CLOSE_ON_EXEC = 1
_PUNCH_HOLE = 3  # with KEEP_SIZE, which it requires


def create(purpose: str, size: int = 0) -> int:
    """The descriptor of a new segment. Its pages cost nothing until they are written."""
    # Not os.memfd_create: conda's Python is built without it, although the C library that it runs on has it.
    fd: int = (
        libc.memfd_create(f"dataprovider-{purpose}".encode(), _CLOSE_ON_EXEC) if hasattr(libc, "memfd_create") else -1
    )
    if fd < 0:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    if size > machine.file_size_limit():
        os.close(fd)
        raise ConfigError(
            f"The {purpose} needs {format_size(size)} of shared memory, which counts as a file, and ulimit -f allows "
            f"{format_size(machine.file_size_limit())}. Raise that limit, or lower shuffle_window."
        )
    os.ftruncate(fd, size)
    return fd


def reserve(fd: int, offset: int, size: int) -> None:
    """Allocate pages in bulk, which is twice as fast as faulting them in."""
    if size and hasattr(os, "posix_fallocate"):
        make_huge(fd, offset, size)
        os.posix_fallocate(fd, offset, size)


def make_huge(fd: int, offset: int, size: int) -> bool:
    """Allocate the huge pages that lie within a range, keeping what it holds. False if that gave none.

    Filling, mapping and freeing them takes a quarter of the time that small pages take.
    """
    start, stop = offset + -offset % HUGE_PAGE, (offset + size) // HUGE_PAGE * HUGE_PAGE
    if start >= stop or not hasattr(os, "posix_fallocate"):
        return False
    for page in range(start, stop, HUGE_PAGE):
        os.posix_fallocate(fd, page, 1)
    return Mapping(fd, start, stop - start, writable=True).collapse()


def discard(fd: int, offset: int, size: int) -> None:
    """Give pages back to the system. They read as zeros afterwards."""
    if size and hasattr(libc, "fallocate"):
        libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


def write(fd: int, offset: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written
