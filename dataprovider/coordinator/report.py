"""`statistics()`: the coordinator's totals, each worker's use of the machine, and a verdict."""

import dataclasses
import os
import time
from contextlib import suppress

from dataprovider import machine
from dataprovider.comm import runtime
from dataprovider.comm.statistics import ConsumerStatistics, Statistics, WorkerStatistics
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.coordinator.consumers import Consumer, Consumers
from dataprovider.coordinator.supervisor import Supervisor
from dataprovider.coordinator.writers import Writers
from dataprovider.scheduler.scheduler import Scheduler

_KEEPING_UP = 0.1  # a consumer that waits for less of its time than this is not held back
_SLOW_TASK_SECONDS = 30
_WASTEFUL = 3  # rows decoded for each row read


def report(
    config: CoordinatorConfig,
    started: float,
    scheduler: Scheduler,
    supervisor: Supervisor,
    writers: Writers,
    peers: Consumers,
) -> Statistics:
    now, sizing, table = (
        time.monotonic(),
        scheduler.sizing,
        scheduler.cache_policy.table if scheduler.cache_policy else None,
    )
    consumers = tuple(map(_consumer, peers.all.values()))
    workers = [_worker("coordinator", os.getpid(), 0)]
    for peer, child in supervisor.children.items():
        worker = scheduler.tasks.workers[peer]
        workers.append(_worker(child.role, child.process.pid, scheduler.now - worker.since if worker.busy else 0))
    workers += [_worker("writer", pid, 0) for pid in writers.running]
    return Statistics(
        name=config.name,
        pid=os.getpid(),
        log_file=str(runtime.log_file(config.folder)) if config.name else None,
        uptime_seconds=now - started,
        bottleneck=_bottleneck(scheduler, consumers, workers),
        consumers=consumers,
        workers=tuple(workers),
        cache_hits=table.hits if table else 0,
        cache_misses=table.misses if table else 0,
        n_readers=sizing.n_readers,
        n_fillers=sizing.n_fillers,
        n_buckets=sizing.n_buckets,
        bucket_bytes=scheduler.largest_bucket,
        cache_bytes=table.capacity if table else 0,
        **dataclasses.asdict(scheduler.totals),
    )


def _consumer(consumer: Consumer) -> ConsumerStatistics:
    seek, progress = consumer.seek, consumer.progress
    rank, world_size = (seek.stream.rank, seek.stream.world_size) if seek else (0, 1)
    epoch, batch = consumer.place
    rows, seconds, waited = (progress.rows, max(progress.seconds, 1e-9), progress.waited) if progress else (0, 1, 0)
    return ConsumerStatistics(consumer.pid, rank, world_size, epoch, batch, rows, rows / seconds, waited / seconds)


def _worker(role: str, pid: int, task_seconds: float) -> WorkerStatistics:
    import psutil  # slow to import, and not needed for the first batch

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        times, memory = process.cpu_times(), process.memory_info()
        own = memory.rss - getattr(memory, "shared", 0)
        return WorkerStatistics(role, pid, times.user + times.system, own, task_seconds)
    return WorkerStatistics(role, pid, 0, 0, task_seconds)


def _bottleneck(
    scheduler: Scheduler, consumers: tuple[ConsumerStatistics, ...], workers: list[WorkerStatistics]
) -> str:
    totals, sizing = scheduler.totals, scheduler.sizing
    slowest = max(workers, key=lambda worker: worker.task_seconds)
    if slowest.task_seconds > _SLOW_TASK_SECONDS:
        return (
            f"The {slowest.role} with pid {slowest.pid} has been on one task for {slowest.task_seconds:.0f} s, and "
            "may hang; worker_timeout says when it is replaced."
        )
    if not any(consumer.rows for consumer in consumers):
        return "No consumer has taken a batch, so there is no bottleneck yet."
    if max(consumer.waiting_share for consumer in consumers) < _KEEPING_UP:
        return "The bottleneck is the consumer's own work: it hardly waits for data, so no option needs to change."

    cpus = machine.cpus()
    more = f"raise n_readers (now {sizing.n_readers})" if sizing.n_readers < cpus else "give n_readers more CPUs"
    reading = totals.reading_seconds + totals.decoding_seconds + totals.user_function_seconds
    if totals.network_seconds > reading:
        return (
            "The bottleneck is the network: set disk_cache, so that each byte is fetched once, or raise n_readers (now "
            f"{sizing.n_readers}) for more requests at once."
        )
    if totals.planning_seconds / sizing.n_fillers > reading / sizing.n_readers:
        return f"The bottleneck is planning: raise n_fillers (now {sizing.n_fillers}) or read_multiplier."
    if totals.user_function_seconds > max(totals.reading_seconds, totals.decoding_seconds):
        return f"The bottleneck is process_function, or the source's own code: make it cheaper, or {more}."
    if totals.decoding_seconds > totals.reading_seconds:
        if totals.rows_decoded > _WASTEFUL * (totals.rows_read + sizing.early_rows):
            return (
                "The bottleneck is decoding the same blocks again and again: raise cache_size or lower shuffle_window."
            )
        return f"The bottleneck is decoding: {more}, or raise cache_size until it holds all of the data."
    if not totals.restarts and sum(each.cpu_seconds for each in workers if each.role == "reader") < reading / 3:
        return (
            f"The bottleneck is reading, which waits for the disk or a CPU: raise n_readers (now {sizing.n_readers})."
        )
    return f"The bottleneck is reading, which copies rows at the speed of memory: {more}, or read fewer fields."
