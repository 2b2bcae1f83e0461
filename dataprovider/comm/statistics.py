"""The frozen records that `statistics()` returns."""

from msgspec import Struct


class ConsumerStatistics(Struct, frozen=True):
    pid: int
    rank: int
    world_size: int
    epoch: int
    batch: int
    rows: int
    rows_per_second: float
    waiting_share: float


class WorkerStatistics(Struct, frozen=True):
    role: str
    pid: int
    cpu_seconds: float
    memory_bytes: int
    task_seconds: float


class Statistics(Struct, frozen=True):
    """Totals since the provider started. docs/reference.md describes each."""

    name: str | None
    pid: int
    log_file: str | None
    uptime_seconds: float
    bottleneck: str
    consumers: tuple[ConsumerStatistics, ...]
    workers: tuple[WorkerStatistics, ...]
    planning_seconds: float
    reading_seconds: float
    decoding_seconds: float
    user_function_seconds: float
    rows_read: int
    buckets_filled: int
    rows_decoded: int
    cache_hits: int
    cache_misses: int
    restarts: int
    n_readers: int
    n_fillers: int
    n_buckets: int
    bucket_bytes: int
    cache_bytes: int
    network_seconds: float = 0
    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
