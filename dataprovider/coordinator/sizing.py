"""The `"auto"` options, and the check that everything fits in memory."""

import math
import os
from dataclasses import dataclass

from dataprovider import machine
from dataprovider.config.options import Options
from dataprovider.errors import ConfigError
from dataprovider.memory.buckets import BUCKET_LIMIT
from dataprovider.sizes import MIB, format_size
from dataprovider.sources.catalog import Catalog
from dataprovider.workers.finish import fixed_shapes

# A bucket costs the coordinator, a filler and the consumer about half a millisecond together, whatever its size. But
# its memory must be faulted in once, so the buckets together hold half an epoch at most.
_LEAST_BUCKET_BYTES, _USUAL_BUCKET_BYTES = 4 * MIB, 32 * MIB
_BUCKET_BYTES_PER_READER = MIB  # more readers need larger buckets, or the coordinator would hold them back
_EARLY_BUCKET_SHARE = 1 / 8  # of the full size, while the cache fills: decoding is slow enough for small buckets
_LEAST_ROW_BYTES = 64  # bounds the row lists of very narrow data
_MOST_CLASS_COUNTS = 1 << 19  # a plan has a count for each weighted class in each batch
_BUCKET_SECONDS = 0.02  # of a reader's time, so that costly batches spread over the readers
_SHARE_BYTES = 16 * MIB  # a batch of twice this is filled by several readers
_MOST_GATHERERS = 16  # plain copying saturates memory with fewer
_MOST_READERS = 64
_PLANNING_BYTES = 96  # planning a row costs about as much as copying this many bytes
_FEWEST_READERS_PER_FILLER, _MOST_READERS_PER_FILLER = 2, 16


@dataclass(frozen=True)
class Sizing:
    n_readers: int
    n_fillers: int
    n_buckets: int  # for each consumer, or each group that moves together
    read_multiplier: int | None
    bucket_bytes: int  # to aim for
    row_bytes: int  # as delivered
    plain: bool  # a batch is only gathered, so its cost and size are known beforehand
    window_rows: int  # cache rows that one consumer needs
    usual_cache_rows: int  # that one consumer gets
    most_cache_rows: int
    cache_row_bytes: int
    worker_timeout: float | None
    early_rows: int = 0  # that are read in smaller buckets
    n_weights: int = 0

    @property
    def early_bucket_bytes(self) -> float:
        return max(_LEAST_BUCKET_BYTES, self.bucket_bytes * _EARLY_BUCKET_SHARE)

    def batches_in_bucket(self, batch_size: int, row_seconds: float | None, row_bytes: float, rows_read: float) -> int:
        """The last three are as measured so far."""
        if self.read_multiplier:
            return self.read_multiplier
        size = self.bucket_bytes if rows_read >= self.early_rows else self.early_bucket_bytes
        rows = size / max(_LEAST_ROW_BYTES, self.row_bytes, row_bytes)
        if not self.plain:
            rows = 0 if row_seconds is None else min(rows, _BUCKET_SECONDS / max(row_seconds, 1e-12))
        return max(1, min(int(rows // batch_size), _MOST_CLASS_COUNTS // max(1, self.n_weights)))

    def shares(self, rows: int) -> int:
        return max(1, min(self.n_readers, rows, rows * self.row_bytes // _SHARE_BYTES)) if self.plain else 1

    def check_batch(self, batch_size: int, n_rows: int) -> None:
        """Refuse a consumer whose buckets cannot fit beside the cache."""
        rows = min(n_rows, batch_size * self.batches_in_bucket(batch_size, 0, 0, math.inf))
        bucket, cache = rows * self.row_bytes, self.usual_cache_rows * self.cache_row_bytes
        if bucket > BUCKET_LIMIT:
            raise ConfigError(
                f"A bucket would take {format_size(bucket)}, and the limit is {format_size(BUCKET_LIMIT)}. Lower "
                "batch_size or read_multiplier."
            )
        if self.n_buckets * bucket + cache > (memory := machine.memory()):
            cure = "n_buckets, read_multiplier or batch_size"
            raise ConfigError(
                f"{self.n_buckets} buckets of {format_size(bucket)} and a cache of {format_size(cache)} do not fit in "
                f"the {format_size(memory)} of memory that this process may use. Lower "
                f"{'cache_size or shuffle_window' if cache > self.n_buckets * bucket else cure}."
            )


def size(options: Options, catalog: Catalog, processed: bool, alone: bool) -> Sizing:
    """Unless it is `alone`, the provider is one rank's, and leaves the other ranks on its machine their share."""
    neighbours = 1 if alone else _ranks_on_this_machine()
    cpus, memory = max(1, machine.cpus() // neighbours), machine.memory()
    plain = catalog.uniform and not processed and not catalog.live
    row_bytes = sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in fixed_shapes(catalog, 1))
    row_bytes = row_bytes if catalog.uniform else max(row_bytes, catalog.row_bytes)
    most_readers = _MOST_GATHERERS if plain and not catalog.cached else _MOST_READERS
    n_readers = options.n_readers or min(most_readers, cpus if cpus <= 4 else cpus - 1)
    fed = max(_FEWEST_READERS_PER_FILLER, row_bytes // _PLANNING_BYTES) if plain else _MOST_READERS_PER_FILLER
    n_fillers = options.n_fillers or -(-n_readers // min(fed, _MOST_READERS_PER_FILLER))

    n_rows = options.epoch_size or catalog.rules.n_rows
    budget = memory // neighbours // 8  # for the buckets
    bucket = max(_LEAST_BUCKET_BYTES, min(n_rows, options.batch_size * (options.read_multiplier or 1)) * row_bytes)
    n_buckets = options.n_buckets or max(2, min(n_readers + min(n_readers, 8) + 4, 2 * budget // bucket))
    largest = max(_USUAL_BUCKET_BYTES, n_readers * _BUCKET_BYTES_PER_READER)
    together = min(budget, n_rows * row_bytes // 2)
    bucket_bytes = max(_LEAST_BUCKET_BYTES, min(largest, together // n_buckets))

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
    sizing.check_batch(options.batch_size, n_rows)
    return sizing


def _ranks_on_this_machine() -> int:
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    return 1
