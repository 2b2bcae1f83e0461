"""Run the jobs of a scan in forked processes, once they prove slow enough to be worth it."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Takes the jobs that are done, and their total."""

_ALONE_SECONDS = 0.1  # work that is over this soon is not worth a pool
_MAX_PROCESSES = 32


def run_all(
    job: Callable[[int], T],
    count: int,
    *,
    cpus: int,
    progress: Progress,
    before_fork: Callable[[], None],
) -> list[T]:
    """`job` of each number below `count`. With one CPU, no process is started."""
    results: list[T] = []
    deadline = time.monotonic() + _ALONE_SECONDS
    while len(results) < count and (
        cpus == 1 or len(results) == count - 1 or time.monotonic() < deadline
    ):
        results.append(job(len(results)))
        progress(len(results), count)
    if left := count - len(results):
        from dataprovider.catalog import pool

        before_fork()
        n_processes = min(cpus, _MAX_PROCESSES, left)
        for result in pool.results_of(job, range(len(results), count), n_processes):
            results.append(result)
            progress(len(results), count)
    return results
