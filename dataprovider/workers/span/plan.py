"""The first half of reading a span: which rows, and which blocks of the cache."""

from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.contents import Contents
from dataprovider.comm.messages import Span
from dataprovider.memory.requests import ReadRequest

_ROWS_THAT_MISS_NO_BLOCK = 16  # for each block; with more, it is not worth finding out which they touch


class Planned(NamedTuple):
    request: ReadRequest  # whose addresses are still to be filled in
    ahead: tuple[Rows, Rows]  # the starts and stops of the runs of rows that later spans will draw on


def plan_span(catalog: Catalog, contents: Contents, span: Span, *, fresh: bool, look_ahead: bool) -> Planned:
    """`fresh` says that the batches before the span were not asked for."""
    order = contents.order_of(span.stream)
    rows, sizes, ahead = order.batches(span.epoch, span.first, span.count, fresh)
    ahead, edges = ahead if look_ahead else ahead[:0], order.block_edges
    starts, stops = edges[ahead], edges[ahead + 1]
    blocks = _cache_blocks(catalog, contents, rows, reweighed=span.stream.mix is not None)
    blocks_ahead = catalog.placement.blocks.holding(starts, stops) if len(ahead) else ahead
    return Planned(ReadRequest(rows, np.array(sizes), blocks, np.full(len(blocks), -1), blocks_ahead), (starts, stops))


def _cache_blocks(catalog: Catalog, contents: Contents, rows: Rows, *, reweighed: bool) -> Rows:
    wanted, layout, rules = catalog.placement.wanted, catalog.placement.blocks, contents.rules
    if not catalog.placement.total_bytes:
        return wanted
    if rules.shuffle and not (rules.windowed or reweighed) and len(rows) > _ROWS_THAT_MISS_NO_BLOCK * len(wanted):
        return wanted
    blocks = layout.block_of(rows[rows < catalog.fixed.n_rows] if catalog.live else rows)
    if len(layout.sizes) > 16 * len(blocks):
        blocks = np.unique(blocks)
    else:
        seen = np.zeros(len(layout.sizes), bool)
        seen.put(blocks, True, mode="clip")
        blocks = np.flatnonzero(seen)
    return blocks[layout.sizes[blocks] > 0]
