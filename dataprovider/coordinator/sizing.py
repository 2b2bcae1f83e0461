"""The `"auto"` options, and the check that everything fits in memory."""

import math
import os

from dataprovider import machine
from dataprovider.catalog.catalog import Catalog
from dataprovider.config.options import Options
from dataprovider.errors import ConfigError
from dataprovider.memory.buckets import BUCKET_LIMIT
from dataprovider.scheduler.sizing import MIN_BUCKET_BYTES, Sizing
from dataprovider.sizes import MIB, format_size
from dataprovider.workers.finish import fixed_shapes

# A bucket costs the coordinator, a filler and the consumer about half a millisecond together, whatever its size. But
# its memory must be faulted in once, so the buckets together hold half an epoch at most.
_USUAL_BUCKET_BYTES = 32 * MIB
_BUCKET_BYTES_PER_READER = MIB  # more readers need larger buckets, or the coordinator would hold them back
_MAX_GATHERERS = 16  # plain copying saturates memory with fewer
_MAX_READERS = 64
_PLANNING_BYTES = 96  # planning a row costs about as much as copying this many bytes
_MIN_READERS_PER_FILLER, _MAX_READERS_PER_FILLER = 2, 16


def check_batch(sizing: Sizing, batch_size: int, n_rows: int) -> None:
    """Refuse a consumer whose buckets cannot fit beside the cache."""
    rows = min(n_rows, batch_size * sizing.batches_in_bucket(batch_size, 0, 0, math.inf))
    bucket, cache = rows * sizing.row_bytes, sizing.usual_cache_rows * sizing.cache_row_bytes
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


def size(options: Options, catalog: Catalog, processed: bool, alone: bool) -> Sizing:
    """Unless it is `alone`, the provider is one rank's, and leaves the other ranks on its machine their share."""
    neighbours = 1 if alone else _ranks_on_this_machine()
    cpus, memory = max(1, machine.cpus() // neighbours), machine.memory()
    plain = catalog.uniform and not processed and not catalog.live
    row_bytes = sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in fixed_shapes(catalog, 1))
    row_bytes = row_bytes if catalog.uniform else max(row_bytes, catalog.row_bytes)
    most_readers = _MAX_GATHERERS if plain and not catalog.cached else _MAX_READERS
    n_readers = options.n_readers or min(most_readers, cpus if cpus <= 4 else cpus - 1)
    fed = max(_MIN_READERS_PER_FILLER, row_bytes // _PLANNING_BYTES) if plain else _MAX_READERS_PER_FILLER
    n_fillers = options.n_fillers or -(-n_readers // min(fed, _MAX_READERS_PER_FILLER))

    n_rows = options.epoch_size or catalog.rules.n_rows
    budget = memory // neighbours // 8  # for the buckets
    bucket = max(MIN_BUCKET_BYTES, min(n_rows, options.batch_size * (options.read_multiplier or 1)) * row_bytes)
    n_buckets = options.n_buckets or max(2, min(n_readers + min(n_readers, 8) + 4, 2 * budget // bucket))
    largest = max(_USUAL_BUCKET_BYTES, n_readers * _BUCKET_BYTES_PER_READER)
    together = min(budget, n_rows * row_bytes // 2)
    bucket_bytes = max(MIN_BUCKET_BYTES, min(largest, together // n_buckets))

    layout, width = catalog.layout, sum(catalog.cached.values())
    window = usual = most = 0
    if catalog.n_cacheable:
        window = layout.working_rows
        if options.cache_size is None:
            # Room for the next window too, so that it is decoded while this one is in use.
            most = max(window, min(layout.stored, memory // neighbours // 2 // width))
            usual = min(most, 2 * (window + layout.largest_block))
        elif options.cache_size < window * width:
            raise ConfigError(
                f"cache_size is {format_size(options.cache_size)}, but a shuffle window needs "
                f"{format_size(window * width)} ({window * width:,} bytes); with less, every block would be decoded "
                "again and again. Raise cache_size, or lower shuffle_window."
            )
        else:
            most = usual = min(layout.stored, options.cache_size // width)
    sizing = Sizing(
        n_readers,
        n_fillers,
        n_buckets,
        options.read_multiplier,
        bucket_bytes,
        row_bytes,
        plain,
        window,
        usual,
        most,
        width,
        options.worker_timeout,
        early_rows=usual,
        n_weights=len(catalog.rules.weights),
    )
    check_batch(sizing, options.batch_size, n_rows)
    return sizing


def _ranks_on_this_machine() -> int:
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    return 1
