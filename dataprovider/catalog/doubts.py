"""Warnings: what will be delivered as documented, and is probably not what was meant. None fires on ordinary data."""

from collections.abc import Iterator, Sequence

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.options import CatalogOptions
from dataprovider.catalog.placement.choice import Placement
from dataprovider.errors import some
from dataprovider.plan import layout
from dataprovider.plan.permutation import hashes
from dataprovider.plan.ranges import Runs
from dataprovider.sizes import MIB, format_size
from dataprovider.sources.source import Part

_SAMPLED_ROWS = 1 << 16
_CLUMPED = 0.5  # of the rows, whose class a shuffle window lacks although a full shuffle would have it there
_PACK = "`dataprovider pack` with shuffle_window='all'"


def of_parts(parts: Sequence[Part]) -> list[str]:
    places: dict[str, list[str]] = {}
    for part in parts:
        for where, text in part.doubts:
            places.setdefault(text, []).append(where)
    return [f"{some(list(dict.fromkeys(own)), 3)}: {text}" for text, own in places.items()]


def of_missing_labels(parts: Sequence[Part]) -> Iterator[str]:
    counts = {part.name: count for part in parts if part.labels and (count := part.labels.count_missing(part.n_rows))}
    if counts:
        yield (
            f"{sum(counts.values()):,} rows of {some(list(counts), 3)} have a missing value for their label. They have "
            "no class, and are left out. To keep them as a class, give '' an index in class_index_map."
        )


def of_order(contents: Contents, placement: Placement, options: CatalogOptions, row_bytes: int) -> Iterator[str]:
    order = contents.layout
    if not order.windowed:
        return
    window = order.shuffle_window_rows * row_bytes
    held = options.cache_size or placement.automatic_bytes
    if len(order.pools) > 1 and placement.needed_bytes > held:
        cure = MIB * -(-placement.needed_rows * row_bytes // MIB)
        yield (
            f"The {len(order.pools):,} weighted classes lie apart, and need {format_size(placement.needed_bytes)} of "
            f"blocks at once. The cache holds {format_size(held)}, so blocks will be decoded again and again. Set "
            f"shuffle_window='{cure // MIB}MiB', or rewrite the data with {_PACK}."
        )
    if options.shuffle and options.class_weights is None and len(contents.class_names) > 1:
        enough = window
        while enough < order.stored * row_bytes and _lacking(contents, enough, row_bytes) > _CLUMPED / (
            1 + (enough > window)
        ):
            enough *= 2
        if enough > window:
            cure = min(enough, order.stored * row_bytes)
            yield (
                f"The rows are sorted by class, and a shuffle window of {format_size(window)} holds only a few of the "
                f"{len(contents.class_names):,} classes. Batches will be clumped, which harms training. Set "
                f"shuffle_window='{-(-cure // MIB)}MiB', or rewrite the data with {_PACK}."
            )


def _lacking(contents: Contents, window: int, row_bytes: int) -> float:
    """The share of the rows whose class is not in a shuffle window of this size, less that for a full shuffle."""
    samples = contents.layout.pools[0].rows
    n_windows = max(1, round(contents.layout.stored * row_bytes / window))
    block_rows = max(contents.layout.largest_block, layout.block_bytes(window, 0, 1) // row_bytes)
    length = max(1, block_rows * len(samples) // contents.layout.stored)  # of a block, in samples
    starts = np.arange(0, len(samples), length)
    starts = starts[(np.arange(len(starts)) + hashes(0, 0, 1).item() % n_windows) % n_windows == 0]
    stretch = Runs(starts, np.minimum(length, len(samples) - starts))
    count = min(len(stretch), _SAMPLED_ROWS)
    if not count:
        return 0

    def classes_at(positions: Rows) -> Rows:
        return contents.class_index(samples.take(positions))

    def drawn(key: int, size: int) -> Rows:
        return (hashes(key, 0, count) % np.uint64(size)).astype(np.int64)

    in_window, anywhere = classes_at(stretch.take(drawn(1, len(stretch)))), classes_at(drawn(2, len(samples)))
    probes = classes_at(drawn(3, len(samples)))
    return float(np.isin(probes, anywhere).mean() - np.isin(probes, in_window).mean())
