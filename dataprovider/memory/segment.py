"""Shared memory without a name. It ignores the size of /dev/shm, and ends with the last process that holds it."""

import mmap
import os
import tempfile

from dataprovider.memory.mapping import PAGE, Mapping


def create(purpose: str, size: int = 0) -> int:
    """The descriptor of a new segment. Its pages cost nothing until they are written."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create(f"dataprovider-{purpose}")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return fd


def reserve(fd: int, offset: int, size: int) -> None:
    """Allocate pages in bulk, which is twice as fast as faulting them in."""
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, offset, size)


def discard(fd: int, offset: int, size: int) -> None:
    """Give pages back to the system. They read as zeros afterwards."""
    if size and hasattr(mmap, "MADV_REMOVE"):
        Mapping(fd, offset, size + -size % PAGE, writable=True).advise(mmap.MADV_REMOVE)


def write(fd: int, offset: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written
