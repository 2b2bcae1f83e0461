"""`statistics()`: the coordinator's totals, each worker's use of the machine, and a verdict."""

import os
import time
from contextlib import suppress

from dataprovider.catalog.catalog import Catalog
from dataprovider.comm import runtime
from dataprovider.comm.statistics import ConsumerStatistics, Statistics, WorkerStatistics
from dataprovider.coordinator.bottleneck import verdict
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.coordinator.consumers import Consumer, Consumers
from dataprovider.coordinator.recent import Lately
from dataprovider.coordinator.supervisor import Supervisor
from dataprovider.coordinator.writers import Writers
from dataprovider.scheduler.scheduler import Scheduler


def report(
    config: CoordinatorConfig,
    catalog: Catalog,
    started: float,
    lately: Lately,
    scheduler: Scheduler,
    supervisor: Supervisor,
    writers: Writers,
    peers: Consumers,
) -> Statistics:
    sizing, table = scheduler.sizing, scheduler.cache_policy.table if scheduler.cache_policy else None
    consumers = tuple(map(_consumer, peers.all.values()))
    workers = [_worker("coordinator", os.getpid(), 0)]
    for peer, child in supervisor.children.items():
        worker = scheduler.tasks.workers[peer]
        workers.append(_worker(child.role, child.process.pid, scheduler.now - worker.busy_since if worker.busy else 0))
    workers += [_worker("writer", pid, 0) for pid in writers.running]
    return Statistics(
        name=config.name,
        pid=os.getpid(),
        log_file=str(runtime.log_file(config.folder)) if config.name else None,
        uptime_seconds=time.monotonic() - started,
        bottleneck=verdict(lately, scheduler.totals, sizing, catalog, max(workers, key=lambda each: each.task_seconds)),
        consumers=consumers,
        workers=tuple(workers),
        cache_hits=table.hits if table else 0,
        cache_misses=table.misses if table else 0,
        n_readers=sizing.n_readers,
        n_fillers=sizing.n_fillers,
        n_buckets=sizing.n_buckets,
        bucket_bytes=scheduler.largest_bucket,
        cache_bytes=table.capacity if table else 0,
        **scheduler.totals.for_statistics(),
    )


def _consumer(consumer: Consumer) -> ConsumerStatistics:
    seek, progress = consumer.seek, consumer.progress
    rank, world_size = (seek.cursor.stream.rank, seek.cursor.stream.world_size) if seek else (0, 1)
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
