"""The data as one epoch sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Kind, Rows
from dataprovider.catalog.classes import Classes, weigh
from dataprovider.catalog.clumping import MixingSizes
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.schema import BatchField
from dataprovider.errors import ConfigError, some
from dataprovider.options import Options
from dataprovider.plan.layout import Layout, Pool, block_bytes, rows_in_block
from dataprovider.plan.order import Order
from dataprovider.plan.ranges import Locator, edges_of, split_by
from dataprovider.plan.stream import ClassMode, Rules, Stream, drawn_classes
from dataprovider.samples.grid import starts_of
from dataprovider.samples.part import Part

_STREAMS = 64  # whose orders are kept ready
_MIXES = 4  # sets of classes whose layouts are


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
        self,
        fixed: PartTable,
        overlay: Overlay,
        classes: Classes,
        options: Options,
        row_bytes: int,
        mixing_sizes: MixingSizes | None,
    ) -> None:
        self._mixing_sizes = mixing_sizes
        self._fixed, self._classes, self._options, self._row_bytes = fixed, classes, options, row_bytes
        self.overlay, self.fields = overlay, overlay.fields
        self.source_of = fixed.source_of + overlay.live.source_of
        self.part_of = Locator(edges_of(np.append(fixed.sizes, overlay.live.sizes)))
        self.class_names, self._class_index = classes.names, np.array(classes.indices, np.int64)

    @cached_property
    def parts(self) -> list[Part]:
        return self._fixed.parts + self.overlay.live.parts if self.overlay.live.parts else self._fixed.parts

    # For the readers

    @cached_property
    def fixed_kinds(self) -> Callable[[int], dict[str, Kind]]:
        """For a number of rows, the array of each field that has one shape."""
        fixed = [each for each in self.fields if each.fixed]
        return lru_cache(4)(lambda n_rows: {each.name: (each.dtype, (n_rows, *each.shape)) for each in fixed})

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

    @cached_property
    def files(self) -> list[str]:
        return [name for part in self.parts for name, _ in part.members or [(part.name, 0)]]

    @cached_property
    def n_sample_axes(self) -> int:
        return max((len(part.grid.shape) for part in self.parts if part.grid), default=1)

    @cached_property
    def _on_grid(self) -> bool:
        return any(part.grid for part in self.parts)

    @cached_property
    def _grid_numbers(self) -> Rows:
        """A part without a grid counts as one tile along one axis."""
        rank = self.n_sample_axes
        plain = [np.array([[0], [1], [part.n_rows], [part.n_rows]]).repeat(rank, 1) for part in self.parts]
        return np.array(
            [part.grid.numbers if part.grid else each for part, each in zip(self.parts, plain, strict=True)]
        )

    @cached_property
    def _file_edges(self) -> tuple[Rows, Rows]:
        """Where each part and each file begins, among all stored rows along the first sample axis."""
        of_parts = edges_of([part.grid.shape[0] if part.grid else part.n_rows for part in self.parts])
        firsts = ([first for _, first in part.members] or [0] for part in self.parts)
        return of_parts, np.array(
            [origin + first for origin, own in zip(of_parts, firsts, strict=False) for first in own]
        )

    def file_index(self, rows: Rows, out: Rows) -> None:
        """Each sample's place in `files`, and its start there on each sample axis."""
        out[:, 0] = parts = self.part_of(rows)
        within = rows - self.part_of.edges.take(parts)
        out[:, 1:] = starts_of(self._grid_numbers[parts], within) if self._on_grid else within[:, None]
        if len(self.files) > len(self.parts):
            of_parts, of_files = self._file_edges
            stored = of_parts.take(parts) + out[:, 1]
            out[:, 0] = of_files.searchsorted(stored, "right") - 1
            out[:, 1] = stored - of_files.take(out[:, 0])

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
            raise ConfigError(
                "No rows are left after split, filter_function, class_index_map and windows. Widen one of them."
            )
        if self._options.class_weights is None:
            return {0: 1.0}
        every = weigh(self._classes, self._options.class_weights, self._sample_counts)
        return {pool: weight for pool, weight in enumerate(every) if weight}

    @property
    def weights_by_place(self) -> tuple[float, ...]:
        if self._options.class_weights is None:
            return ()
        return tuple(self._weights.get(place, 0.0) for place in range(len(self.class_names)))

    @property
    def _in_step(self) -> bool:
        return self._fixed.labelled_by_row or self.overlay.live.labelled_by_row

    @cached_property
    def target_block_rows(self) -> int:
        if self._mixing_sizes:
            return self._mixing_sizes.block_rows
        n_cursors = 1 if self._in_step else len(self._weights)
        nbytes = block_bytes(self._options.shuffle_window, self._fixed.n_rows * self._row_bytes, n_cursors)
        return nbytes // self._row_bytes

    @cached_property
    def _block_of(self) -> Locator:
        fixed, live = self._fixed, self.overlay.live
        edges = [
            table.block_edges(
                rows_in_block(table.chunk_rows, self.target_block_rows), lambda _, grid: grid.tile_edges()
            )
            for table in (fixed, live)
        ]
        return Locator(np.append(edges[0][:-1], edges[1]))

    def _layout_of(self, pool_numbers: tuple[int, ...]) -> Layout:
        fixed, live, block_of, pools = self._fixed, self.overlay.live, self._block_of, []
        for index in pool_numbers:
            pool = Pool.of(fixed.samples[index], block_of)
            pools.append(pool.followed_by(Pool.of(live.samples[index], block_of)) if live.n_rows else pool)
        window, sweep_rows = self._options.shuffle_window, self._options.epoch_size if self._on_grid else None
        if self._mixing_sizes:
            window = self._mixing_sizes.window_bytes
        return Layout(block_of, pools, window, self._row_bytes, in_step=self._in_step, sweep_rows=sweep_rows)

    @cached_property
    def layout(self) -> Layout:
        """Under the provider's own weights."""
        return self._layout_of(tuple(self._weights))

    @cached_property
    def widest_layout(self) -> Layout:
        """With the classes of weight 0 too, which a handle may turn on."""
        filled = tuple(pool for pool, count in enumerate(self._sample_counts) if count)
        return self.layout if filled == tuple(self._weights) else self._layout_of(filled)

    @cached_property
    def _before_order_3(self) -> "Contents":
        return Contents(self._fixed, self.overlay, self._classes, self._options, self._row_bytes, None)

    def layout_in(self, order_version: int) -> Layout:
        """Return `layout` as it is in this version of the order."""
        if self._mixing_sizes and order_version < 3:
            return self._before_order_3.layout
        return self.layout

    def _class_modes(self) -> tuple[ClassMode, ...]:
        """A class goes by the provider's own layout, or by the widest if its weight there is 0."""
        if self._options.class_weights is None or not self._options.shuffle or not self.widest_layout.windowed:
            return ()
        modes: list[ClassMode] = ["whole"] * len(self._sample_counts)
        filled = [place for place, count in enumerate(self._sample_counts) if count]
        for layout, places in [(self.widest_layout, filled), (self.layout, list(self._weights))]:
            for place, pool in zip(places, layout.pools, strict=True):
                if layout.in_step:
                    modes[place] = "paced"
                else:
                    modes[place] = "tape" if layout.windows(pool.stored, 1) else "whole"
        return tuple(modes)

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
            class_counts=tuple((self._fixed.class_counts + self.overlay.live.class_counts).tolist()),
            class_places=tuple(weights),
            class_modes=self._class_modes(),
            sweep_rows=self.layout.sweep_rows,
            windowed_before_order_3=self._mixing_sizes is not None,
        )

    @cached_property
    def order_of(self) -> Callable[[Stream], Order]:
        layout_of = lru_cache(_MIXES)(self._layout_of)

        def order(stream: Stream) -> Order:
            if stream.detour.progress is not None:
                return Order(self.layout, self.rules, stream, self.widest_layout)
            if stream.mix:  # from a state of version 2, whose mix has a layout of its own
                return Order(layout_of(tuple(drawn_classes(self.rules, stream.mix))), self.rules, stream)
            return Order(self.layout_in(stream.order_version), self.rules, stream)

        return lru_cache(_STREAMS)(order)
