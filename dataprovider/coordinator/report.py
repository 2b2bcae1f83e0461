"""The figures in `statistics()`: of each consumer, of each worker, and of the last few seconds."""

import dataclasses
import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from dataprovider.comm.messages import Advance
from dataprovider.comm.statistics import ConsumerStatistics, WorkerStatistics
from dataprovider.coordinator.consumers import Consumer
from dataprovider.coordinator.supervisor import Supervisor
from dataprovider.coordinator.writers import Writers
from dataprovider.scheduler.scheduler import Scheduler
from dataprovider.scheduler.totals import Totals

_SECONDS_BETWEEN_READINGS = 0.1
_RECENT_SECONDS = 5.0


def of_consumer(consumer: Consumer) -> ConsumerStatistics:
    rows = 0
    seconds = 1.0
    seconds_waited = 0.0
    if consumer.progress:
        rows = consumer.progress.rows
        seconds = max(consumer.progress.seconds, 1e-9)
        seconds_waited = consumer.progress.waited
    return ConsumerStatistics(
        pid=consumer.pid,
        rank=consumer.stream.rank if consumer.stream else 0,
        world_size=consumer.stream.world_size if consumer.stream else 1,
        epoch=consumer.epoch,
        batch=consumer.batch,
        rows=rows,
        rows_per_second=rows / seconds,
        waiting_share=seconds_waited / seconds,
    )


def of_workers(
    scheduler: Scheduler, supervisor: Supervisor, writers: Writers
) -> list[WorkerStatistics]:
    """Return the figures of the coordinator and of all its children."""
    workers = [_of_process("coordinator", os.getpid())]
    for peer, child in supervisor.children.items():
        worker = scheduler.tasks.workers[peer]
        task_seconds = scheduler.now - worker.busy_since if worker.busy else 0
        workers.append(_of_process(child.role, child.process.pid, task_seconds))
    for pid in writers.running:
        workers.append(_of_process("writer", pid))
    return workers


def _of_process(role: str, pid: int, task_seconds: float = 0) -> WorkerStatistics:
    import psutil  # It is slow to import, and not needed for the first batch.

    try:
        process = psutil.Process(pid)
        times = process.cpu_times()
        memory = process.memory_info()
    except psutil.Error:  # It has just died.
        return WorkerStatistics(role, pid, 0, 0, task_seconds)
    private_bytes = memory.rss - getattr(memory, "shared", 0)
    return WorkerStatistics(role, pid, times.user + times.system, private_bytes, task_seconds)


class RecentWork(NamedTuple):
    """What has happened lately. The totals of a long run would hide what holds it back now."""

    seconds: float
    totals: Totals
    waiting_shares: list[float]  # of the consumers that have taken a batch


class _Reading(NamedTuple):
    """The running totals at one moment."""

    time: float
    totals: Totals
    progress: dict[int, Advance]  # by peer


class History:
    """Keeps readings over the last five seconds of work, or the second half of a shorter run."""

    def __init__(self, started_at: float) -> None:
        self._at_start = _Reading(started_at, Totals(), {})
        self._readings: deque[_Reading] = deque()
        self._work_began_at = 0.0
        self._next_reading_at = 0.0

    def note(self, now: float, totals: Totals, consumers: Mapping[int, Consumer]) -> None:
        if now < self._next_reading_at:
            return
        readings = self._readings
        progress = _progress_of(consumers)
        if not progress or (readings and readings[-1].progress == progress):
            return
        self._work_began_at = self._work_began_at or now
        self._next_reading_at = now + _SECONDS_BETWEEN_READINGS
        readings.append(_Reading(now, dataclasses.replace(totals), progress))

        # The oldest reading goes once the next is old enough, unless no row has come since that.
        old_enough = max(now - _RECENT_SECONDS, (self._work_began_at + now) / 2)
        while len(readings) > 2 and readings[1].time <= old_enough:
            if not _has_more_rows(progress, than=readings[1].progress):
                break
            readings.popleft()

    def recent(self, now: float, totals: Totals, consumers: Mapping[int, Consumer]) -> RecentWork:
        earlier = self._readings[0] if len(self._readings) > 2 else self._at_start
        waiting_shares = []
        for peer, latest in _progress_of(consumers).items():
            seconds = latest.seconds
            seconds_waited = latest.waited
            if before := earlier.progress.get(peer):
                seconds -= before.seconds
                seconds_waited -= before.waited
            waiting_shares.append(seconds_waited / max(1e-9, seconds))
        return RecentWork(now - earlier.time, totals.since(earlier.totals), waiting_shares)


def _progress_of(consumers: Mapping[int, Consumer]) -> dict[int, Advance]:
    """Return the latest report of each consumer that has taken a batch."""
    progress = {}
    for peer, consumer in consumers.items():
        if consumer.progress and consumer.progress.rows:
            progress[peer] = consumer.progress
    return progress


def _has_more_rows(progress: dict[int, Advance], than: dict[int, Advance]) -> bool:
    return any(peer not in than or than[peer].rows < progress[peer].rows for peer in progress)
