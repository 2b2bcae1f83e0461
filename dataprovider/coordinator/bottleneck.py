"""The sentence that names the slow stage, and what to change."""

from dataprovider import machine
from dataprovider.catalog.catalog import Catalog
from dataprovider.comm.statistics import WorkerStatistics
from dataprovider.coordinator.recent import Lately
from dataprovider.scheduler.sizing import Sizing
from dataprovider.scheduler.totals import Totals
from dataprovider.sizes import KIB

_KEEPING_UP = 0.1  # a consumer that waits for less of its time than this is not held back
_SLOW_TASK_SECONDS = 30
_WASTEFUL = 3  # rows decoded for each row read
_IDLE = 0.1  # workers that are busy for less of their time than this are not what anyone waits for
_MANY_FIELDS, _SMALL_FIELD = 16, 128 * KIB  # in a bucket; the calls for such a field take longer than its bytes


def verdict(lately: Lately, totals: Totals, sizing: Sizing, catalog: Catalog, slowest: WorkerStatistics) -> str:
    """`totals` count from the start, and `slowest` is the worker that has been on its task the longest."""
    if slowest.task_seconds > _SLOW_TASK_SECONDS:
        return (
            f"The {slowest.role} with pid {slowest.pid} has been on one task for {slowest.task_seconds:.0f} s, and "
            "may hang; worker_timeout says when it is replaced."
        )
    if not lately.waiting_shares:
        return "No consumer has taken a batch, so there is no bottleneck yet."
    if max(lately.waiting_shares) < _KEEPING_UP:
        return "The bottleneck is the consumer's own work: it hardly waits for data, so no option needs to change."
    return f"The bottleneck is {_slow_stage(lately, totals, sizing, catalog)}."


def _slow_stage(lately: Lately, totals: Totals, sizing: Sizing, catalog: Catalog) -> str:
    recent, now = lately.totals, f"(now {sizing.n_readers})"
    own_work = recent.reading_seconds + recent.decoding_seconds
    busy = own_work + recent.user_function_seconds + recent.network_seconds
    planning, reading = recent.planning_seconds / sizing.n_fillers, busy / sizing.n_readers
    more = f"raise n_readers {now}" + ("" if sizing.n_readers < machine.cpus() else " and give the job more CPUs")

    if max(planning, reading) < _IDLE * lately.seconds and min(lately.waiting_shares) < _KEEPING_UP:
        return "a slower consumer of the same stream: to let one go ahead, give it a seed of its own"
    if planning > reading:
        return f"planning: raise n_fillers (now {sizing.n_fillers}) or read_multiplier"
    if recent.network_seconds > max(own_work, recent.user_function_seconds):
        return f"the network: set disk_cache, so that each byte is fetched once, or raise n_readers {now}"
    if recent.user_function_seconds > own_work:
        return f"process_function, or the source's own code: make it cheaper, or {more}"
    if recent.disk_seconds > own_work / 3:
        return f"the disk: move the files to a faster one, or on network storage raise n_readers {now}"
    if recent.decoding_seconds > recent.reading_seconds:
        return _about_decoding(recent, totals, sizing, catalog, more)
    if catalog.live or any(plan.calls_sources for plan in catalog.placement.plans):
        return f"reading through the source's own calls: {more}, or rewrite the data with `dataprovider pack`"
    n_fields, bucket_rows = len(catalog.at_start.fields), recent.rows_read / max(1, recent.buckets_filled)
    if n_fields >= _MANY_FIELDS and bucket_rows * sizing.row_bytes < n_fields * _SMALL_FIELD:
        return (
            f"the calls for each of {n_fields:,} small fields: stack them into one with Field([names]), or read fewer"
        )
    if bucket_rows * sizing.row_bytes < _SMALL_FIELD:
        return "handing small buckets over: raise read_multiplier, or with very little data epoch_size"
    return f"copying rows at the speed of memory: {more}, or read fewer fields"


def _about_decoding(recent: Totals, totals: Totals, sizing: Sizing, catalog: Catalog, more: str) -> str:
    past_the_cache = any(plan.decodes_rows for plan in catalog.placement.plans)
    if sizing.cache.total <= sizing.cache.usual and not past_the_cache:
        return f"decoding each row once, after which all come from the cache: to get there sooner, {more}"
    if totals.rows_decoded > _WASTEFUL * (totals.rows_read + sizing.cached_rows) and (
        recent.rows_decoded > _WASTEFUL * recent.rows_read
    ):
        return "decoding the same blocks again and again: raise cache_size or lower shuffle_window"
    return f"decoding in every epoch: {more}, or raise cache_size until it holds all of the data"
