"""The warnings that a provider gives as it starts. What would give wrong rows is an error."""

from collections.abc import Iterator, Sequence

from dataprovider.catalog.contents import Contents
from dataprovider.catalog.placement.choice import Placement
from dataprovider.errors import some
from dataprovider.options import Options
from dataprovider.samples.part import Part
from dataprovider.sizes import MIB, format_size

_PACK = "`dataprovider pack` with shuffle_window='all'"


def of_missing_labels(parts: Sequence[Part]) -> Iterator[str]:
    counts = {}
    for part in parts:
        count = part.labels.count_missing(part.n_rows) if part.labels else 0
        if count:
            counts[part.name] = count
    if counts:
        yield (
            f"{sum(counts.values()):,} rows of {some(list(counts), 3)} have a missing value for "
            "their label. They have no class, and are left out. To keep them as a class, give '' "
            "an index in class_index_map."
        )


def of_order(
    contents: Contents, placement: Placement, options: Options, row_bytes: int
) -> Iterator[str]:
    order = contents.layout
    if not order.windowed:
        return
    held = options.cache_size or placement.automatic_bytes
    if len(order.pools) > 1 and placement.needed_bytes > held:
        window_mib = -(-placement.needed_rows * row_bytes // MIB)
        yield (
            f"The {len(order.pools):,} weighted classes lie apart, and need "
            f"{format_size(placement.needed_bytes)} of blocks at once. The cache holds "
            f"{format_size(held)}, so blocks will be decoded again and again. Set "
            f"shuffle_window='{window_mib}MiB', or rewrite the data with {_PACK}."
        )
