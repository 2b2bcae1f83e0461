"""The memory that processes take together."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def footprint(pids: Iterable[int] | None = None) -> int:
    """Bytes, with shared pages counted once and without the pages of files.

    By default, of this process's tree.
    """
    import psutil

    total = 0
    for pid in (
        [os.getpid(), *(each.pid for each in psutil.Process().children(True))]
        if pids is None
        else pids
    ):
        with suppress(psutil.Error, OSError):
            if os.path.exists("/proc/self/smaps_rollup"):
                lines = [
                    line.split()
                    for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
                ]
                total += sum(
                    1024 * int(line[1]) for line in lines if line[0] in ("Pss_Anon:", "Pss_Shmem:")
                )
            else:
                total += psutil.Process(pid).memory_info().rss
    return total
