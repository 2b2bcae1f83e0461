"""Run the jobs of a scan in forked processes, once they prove slow enough to be worth it."""

import multiprocessing
import multiprocessing.context
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from dataprovider import processes
from dataprovider.errors import WorkerError

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Takes the jobs that are done, and their total."""

_ALONE_SECONDS = 0.1  # work that is over this soon is not worth a pool
_MAX_PROCESSES = 32


class _Process(multiprocessing.context.ForkProcess):
    def terminate(self) -> None:
        self.kill()  # it ignores SIGTERM


class _Context(multiprocessing.context.ForkContext):
    Process = _Process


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
        before_fork()
        n_processes = min(cpus, _MAX_PROCESSES, left)
        context, chunk_size = _Context(), max(1, left // (64 * n_processes))
        with ProcessPoolExecutor(n_processes, context, _begin, (os.getpid(), job)) as pool:
            try:
                for result in pool.map(_run, range(len(results), count), chunksize=chunk_size):
                    results.append(result)
                    progress(len(results), count)
            except BrokenProcessPool:
                question = "Was it out of memory, or is one of them damaged?"
                raise WorkerError(f"A process died while scanning the files. {question}") from None
    return results


def _begin(parent: int, job: Callable[[int], Any]) -> None:
    """A fork inherits `job`, which could not be pickled."""
    processes.end_with(parent)
    processes.ignore_warning_signals()
    vars(multiprocessing.current_process())["job"] = job


def _run(index: int) -> Any:
    return vars(multiprocessing.current_process())["job"](index)
