"""What this process may really use: a container's limits count, and not only the hardware."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

UNLIMITED = 1 << 62


def cpus() -> int:
    bound_to = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(bound_to, all_cpus())


def all_cpus() -> int:
    """Those of the machine or the container, whichever of them this process is bound to."""
    usable = os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0] > 0:
            usable = min(usable, math.ceil(quota[0] / quota[1]))
    return usable


def memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), address_space_limit()]
    for folder in _cgroups("memory"):
        # Beyond memory.high a process is not killed, but it is throttled until it hardly moves.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def address_space_limit() -> int:
    """`ulimit -v`, in bytes."""
    return _limit(resource.RLIMIT_AS)


def file_size_limit() -> int:
    """`ulimit -f`, in bytes. It holds for shared memory too."""
    return _limit(resource.RLIMIT_FSIZE)


def _limit(kind: int) -> int:
    soft = resource.getrlimit(kind)[0]
    return UNLIMITED if soft == resource.RLIM_INFINITY else soft


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dataprovider"


def _cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 and version 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for each in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / each


def _numbers(*paths: Path) -> list[int]:
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []
