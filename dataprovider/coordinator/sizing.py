"""The `"auto"` options, and the check that everything fits in memory."""

import math

from dataprovider import machine
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.placement.choice import Placement
from dataprovider.config import launcher
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.errors import ConfigError
from dataprovider.memory.buckets import BUCKET_LIMIT, largest_bucket
from dataprovider.reading.columns import fixed_kinds
from dataprovider.scheduler.sizing import FIELD_BYTES, MIN_BUCKET_BYTES, CacheSizes, Sizing
from dataprovider.sizes import MIB, format_size

# A bucket costs the coordinator, a filler and the consumer about a millisecond together, whatever its size, since each
# wakes with cold caches. Small data is not worth that memory, so the buckets together hold half an epoch at most.
_USUAL_BUCKET_BYTES = 64 * MIB
_BUCKET_BYTES_PER_READER = 2 * MIB  # more readers need larger buckets, or the coordinator would hold them back
_BUCKETS_IN_A_SHUFFLE_WINDOW = 8
_MAX_GATHERERS = 16  # plain copying saturates memory with fewer
_MAX_READERS = 64
_MIN_REMOTE_READERS = 4  # each waits for a round trip as a task begins, and fewer would leave the link idle
_PLANNING_BYTES = 96  # planning a row costs about as much as copying this many bytes
_MIN_READERS_PER_FILLER, _MAX_READERS_PER_FILLER = 2, 16


def check_batch(sizing: Sizing, batch_size: int, n_rows: int) -> None:
    """Refuse a consumer whose buckets cannot fit beside the cache."""
    rows = min(n_rows, batch_size * sizing.batches_in_bucket(batch_size, 0, 0, math.inf))
    bucket, cache = rows * sizing.row_bytes, sizing.cache.usual
    if bucket > BUCKET_LIMIT:
        raise ConfigError(
            f"A bucket would take {format_size(bucket)}, and the limit is {format_size(BUCKET_LIMIT)}. Lower "
            "batch_size or read_multiplier."
        )
    if sizing.n_buckets * bucket + cache > (memory := machine.memory()):
        cure = "n_buckets, read_multiplier or batch_size"
        raise ConfigError(
            f"{sizing.n_buckets} buckets of {format_size(bucket)} and a cache of {format_size(cache)} do not fit in "
            f"the {format_size(memory)} of memory that this process may use. Lower "
            f"{'cache_size or shuffle_window' if cache > sizing.n_buckets * bucket else cure}."
        )


def memory_share(config: CoordinatorConfig) -> int:
    """One rank's provider leaves the other ranks on its machine their share."""
    return machine.memory() // (launcher.ranks_on_this_machine() if config.is_one_rank else 1)


def size(config: CoordinatorConfig, catalog: Catalog) -> Sizing:
    options, contents = config.options, catalog.at_start
    cpus, memory = launcher.cpus_of_this_rank() if config.is_one_rank else machine.cpus(), memory_share(config)
    uniform = not catalog.seeded and all(each.fixed for each in contents.fields)
    plain = uniform and not config.processed and not catalog.live
    row_bytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in fixed_kinds(catalog, contents, 1).values())
    row_bytes = row_bytes if uniform else max(row_bytes, catalog.row_bytes)
    cache = _cache_sizes(catalog.placement, options.cache_size, memory)

    decodes = cache.total or any(plan.decodes_rows for plan in catalog.placement.plans)
    most_readers = _MAX_GATHERERS if plain and not decodes else _MAX_READERS
    least_readers = _MIN_REMOTE_READERS if catalog.has_urls else 1
    n_readers = options.n_readers or max(least_readers, min(most_readers, cpus if cpus <= 4 else cpus - 1))
    fed = max(_MIN_READERS_PER_FILLER, row_bytes // _PLANNING_BYTES) if plain else _MAX_READERS_PER_FILLER
    n_fillers = options.n_fillers or -(-n_readers // min(fed, _MAX_READERS_PER_FILLER))

    n_rows = options.epoch_size or catalog.n_rows
    budget = memory // 8  # for the buckets
    bucket = max(MIN_BUCKET_BYTES, min(n_rows, options.batch_size * (options.read_multiplier or 1)) * row_bytes)
    n_buckets = options.n_buckets or max(2, min(n_readers + min(n_readers, 8) + 4, 2 * budget // bucket))
    largest = max(_USUAL_BUCKET_BYTES, n_readers * _BUCKET_BYTES_PER_READER)
    if cache.usual < cache.total:  # a read pins its blocks, and a long one would leave no room to decode ahead
        largest = min(largest, cache.working // _BUCKETS_IN_A_SHUFFLE_WINDOW)
    together = min(budget, n_rows * row_bytes // 2)
    smallest = max(MIN_BUCKET_BYTES, min(len(contents.fields) * FIELD_BYTES, budget // n_buckets))
    room = largest_bucket() // 2
    sizing = Sizing(
        n_readers=n_readers,
        n_fillers=n_fillers,
        n_buckets=n_buckets,
        read_multiplier=options.read_multiplier,
        bucket_bytes=min(room, max(smallest, min(largest, together // n_buckets))),
        smallest_bucket=min(room, smallest),
        row_bytes=row_bytes,
        plain=plain,
        cache=cache,
        worker_timeout=options.worker_timeout,
        cached_rows=min(max(bool(decodes), cache.usual // max(1, row_bytes)), contents.layout.stored),
        is_remote=catalog.has_urls,
        n_weights=len(contents.rules.weights),
    )
    check_batch(sizing, options.batch_size, n_rows)
    return sizing


def _cache_sizes(placement: Placement, cache_size: int | None, memory: int) -> CacheSizes:
    total, working = placement.total_bytes, placement.working_bytes
    if cache_size is None:
        usual = placement.automatic_bytes
        most = max(usual, min(total, memory // 2))
    elif cache_size < working:
        raise ConfigError(
            f"cache_size is {format_size(cache_size)}, but a shuffle window needs {format_size(working)} "
            f"({working:,} bytes); with less, every block would be decoded again and again. Raise cache_size, or "
            "lower shuffle_window."
        )
    else:
        most = usual = min(total, cache_size)
    if usual > (limit := machine.file_size_limit()) >= working:
        usual = limit
    most = min(most, max(usual, limit))
    return CacheSizes(total=total, working=working, usual=usual, most=most)
