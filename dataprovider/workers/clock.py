"""How long a process has been blocked, as by a disk."""

import os
import resource
import time
from contextlib import suppress


class BlockedClock:
    """It counts the time in which this thread neither ran nor waited for a CPU."""

    def __init__(self) -> None:
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._at_start = self._read()

    def start(self) -> None:
        self._at_start = self._read()

    def elapsed(self) -> float:
        """A virtual machine also loses time to its host. So none counts unless the process has given its CPU up."""
        seconds, n_sleeps = self._read()
        return max(0, seconds - self._at_start[0]) if n_sleeps > self._at_start[1] else 0

    def _read(self) -> tuple[float, int]:
        in_line = int(os.pread(self._fd, 128, 0).split()[1]) / 1e9 if self._fd is not None else 0
        return time.perf_counter() - time.thread_time() - in_line, resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
