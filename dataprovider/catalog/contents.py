"""The data as one epoch sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.classes import Classes, weigh
from dataprovider.catalog.options import CatalogOptions
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.schema import BatchField
from dataprovider.errors import ConfigError, some
from dataprovider.plan import layout
from dataprovider.plan.order import Order
from dataprovider.plan.ranges import Locator, edges_of, split_by
from dataprovider.plan.stream import Rules, Stream

_STREAMS = 64  # whose orders are kept ready


@dataclass(frozen=True)
class Overlay:
    """What one snapshot of the live sources adds to the catalog. It holds nothing of the other parts."""

    snapshot: tuple[int, ...]
    live: PartTable
    fields: list[BatchField]


class PartRows(NamedTuple):
    """Some rows of one part, and their places among the rows that were asked for. None stands for all of those."""

    part: int
    rows: Rows
    places: Rows | None


class Contents:
    """The fixed parts, followed by those of an overlay. So fixed rows have the same numbers in every snapshot.

    The order's blocks may be cut anew for a snapshot. The cache has blocks of its own, and does not notice.
    """

    def __init__(
        self, fixed: PartTable, overlay: Overlay, classes: Classes, options: CatalogOptions, row_bytes: int
    ) -> None:
        self._fixed, self._classes, self._options, self._row_bytes = fixed, classes, options, row_bytes
        self.overlay, self.fields = overlay, overlay.fields
        self.parts = fixed.parts + overlay.live.parts
        self.source_of = fixed.source_of + overlay.live.source_of
        self.part_of = Locator(edges_of(np.append(fixed.sizes, overlay.live.sizes)))
        self.class_names, self._class_index = classes.names, np.array(classes.indices, np.int64)

    # For the readers

    def class_index(self, rows: Rows) -> Rows:
        live = self.overlay.live
        if not live.n_rows:
            return self._class_index.take(self._fixed.class_places(rows))
        places, is_live = np.empty(len(rows), np.int64), rows >= live.first_row
        places[~is_live] = self._fixed.class_places(rows[~is_live])
        places[is_live] = live.class_places(rows[is_live])
        return self._class_index.take(places)

    def by_part(self, rows: Rows) -> Iterator[PartRows]:
        """`rows` by the part that holds them, each in the order given."""
        if len(self.parts) == 1:
            yield PartRows(0, rows, None)
            return
        parts = self.part_of(rows)
        local, groups = rows - self.part_of.edges.take(parts), split_by(parts, len(self.parts))
        for part, places in groups:
            yield PartRows(part, local.take(places), places if len(groups) > 1 else None)

    def name_rows(self, rows: Rows) -> str:
        """Files and rows, for a message."""
        return some([f"{self.parts[part].name} rows {some(own.tolist())}" for part, own, _ in self.by_part(rows)], 4)

    # For the fillers

    @cached_property
    def _sample_counts(self) -> list[int]:
        return [len(a) + len(b) for a, b in zip(self._fixed.samples, self.overlay.live.samples, strict=True)]

    @cached_property
    def _weights(self) -> dict[int, float]:
        """By pool, for those that are drawn from."""
        if not sum(self._sample_counts):
            raise ConfigError("No rows are left after split, filter_function and windows. Widen one of them.")
        if self._options.class_weights is None:
            return {0: 1.0}
        every = weigh(self._classes, self._options.class_weights, self._sample_counts)
        return {pool: weight for pool, weight in enumerate(every) if weight}

    @property
    def _in_step(self) -> bool:
        return self._fixed.labelled_by_row or self.overlay.live.labelled_by_row

    @cached_property
    def target_block_rows(self) -> int:
        n_cursors = 1 if self._in_step else len(self._weights)
        block_bytes = layout.block_bytes(self._options.shuffle_window, self._fixed.n_rows * self._row_bytes, n_cursors)
        return block_bytes // self._row_bytes

    @cached_property
    def layout(self) -> layout.Layout:
        fixed, live = self._fixed, self.overlay.live
        chunk_rows = np.append(fixed.chunk_rows, live.chunk_rows)
        block_of = layout.cut_blocks(np.diff(self.part_of.edges), chunk_rows, self.target_block_rows)
        pools = []
        for index in self._weights:
            pool = layout.Pool.of(fixed.samples[index], block_of)
            pools.append(pool.followed_by(layout.Pool.of(live.samples[index], block_of)) if live.n_rows else pool)
        return layout.Layout(block_of, pools, self._options.shuffle_window, self._row_bytes, in_step=self._in_step)

    @cached_property
    def rules(self) -> Rules:
        options = self._options
        weights = {} if options.class_weights is None else self._weights
        return Rules(
            shuffle=options.shuffle,
            drop_last=options.drop_last,
            even_batches=options.even_batches,
            wrap_examples=options.wrap_examples,
            epoch_size=options.epoch_size,
            n_rows=sum(self._sample_counts),
            weights=tuple(weights.values()),
            class_rows=tuple(self._sample_counts[pool] for pool in weights),
            windowed=self.layout.windowed,
        )

    @cached_property
    def order_of(self) -> Callable[[Stream], Order]:
        return lru_cache(_STREAMS)(partial(Order, self.layout, self.rules))
