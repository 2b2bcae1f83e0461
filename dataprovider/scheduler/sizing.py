"""The sizes in force, and what follows from them for each bucket."""

from dataclasses import dataclass

from dataprovider.sizes import KIB, MIB

MIN_BUCKET_BYTES = 4 * MIB
FIELD_BYTES = 32 * KIB  # in a bucket for each field, or its calls would take longer than its rows
_FILLS_TO_GROW = 4  # fresh memory costs as much as filling it several times, so buckets grow with what has been read
_MIN_ROW_BYTES = 64  # bounds the row lists of very narrow data
_MAX_CLASS_COUNTS = 1 << 19  # a plan has a count for each weighted class in each batch
_BUCKET_SECONDS = 0.02  # of a reader's time, so that costly batches spread over the readers
_SHARE_BYTES = 16 * MIB  # a batch of twice this is filled by several readers


@dataclass(frozen=True, kw_only=True)
class CacheSizes:
    """In bytes."""

    total: int = 0  # of all blocks
    working: int = 0  # that one consumer needs
    usual: int = 0  # that one consumer gets
    most: int = 0  # that all of them get together


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What the automatic options came to. It is fixed at the start."""

    n_readers: int
    n_fillers: int
    n_buckets: int  # for each consumer, or each group that moves together
    read_multiplier: int | None
    bucket_bytes: int  # to grow to
    row_bytes: int  # as delivered
    plain: bool  # a batch is only gathered, so its cost and size are known beforehand
    cache: CacheSizes
    worker_timeout: float | None
    smallest_bucket: int = MIN_BUCKET_BYTES
    cached_rows: int = 0  # about so many fill the cache
    n_weights: int = 0
    fetches: bool = False  # blocks come over a network, so a task should ask for many at once

    def bucket_bytes_after(self, bytes_read: float) -> int:
        """It doubles a few times, up to the full size."""
        size = self.bucket_bytes
        while size > self.smallest_bucket and size * self.n_buckets * _FILLS_TO_GROW > bytes_read:
            size = max(self.smallest_bucket, size // 2)
        return size

    def batches_in_bucket(self, batch_size: int, row_seconds: float | None, row_bytes: float, rows_read: float) -> int:
        """The last three are as measured so far."""
        if self.read_multiplier:
            return self.read_multiplier
        row_bytes = max(_MIN_ROW_BYTES, self.row_bytes, row_bytes)
        rows = self.bucket_bytes_after((rows_read - self.cached_rows) * row_bytes) / row_bytes
        if not self.plain:
            rows = 0 if row_seconds is None else min(rows, _BUCKET_SECONDS / max(row_seconds, 1e-12))
        return max(1, min(int(rows // batch_size), _MAX_CLASS_COUNTS // max(1, self.n_weights)))

    def shares(self, rows: int) -> int:
        return max(1, min(self.n_readers, rows, rows * self.row_bytes // _SHARE_BYTES)) if self.plain else 1
