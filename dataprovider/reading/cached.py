"""Where the blocks of a read lie in the cache."""

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.placement.cache_blocks import BundleBlocks, CacheBlocks
from dataprovider.memory.cache import BlockCache
from dataprovider.memory.copying import bounds_of
from dataprovider.samples.in_memory import BoxesInMemory, RowsInMemory, Runs, remembering_last

_ABSENT = -1


class CacheReader:
    """One process's view of the cache.

    The blocks that `use` names stay where they are until the read is over, since they are pinned.
    """

    def __init__(self, blocks: CacheBlocks, cache: BlockCache) -> None:
        self._blocks = blocks
        self._cache = cache
        # For each block that is in use, its place among those of its bundle that are.
        self._place_of_block = np.full(len(blocks.sizes), _ABSENT, np.int64)
        self._in_use = np.empty(0, np.int64)
        self._addresses = np.empty(0, np.int64)
        self._last_given: Rows | None = None
        self._places_of_bundle: dict[BundleBlocks, Rows] = {}
        self._bundles: dict[BundleBlocks, CachedBundle] = {}
        self.has_all = True
        """Whether the cache has every block that the read needs."""

    def use(self, blocks: Rows, addresses: Rows, *, needed: Rows) -> None:
        """Note where blocks lie, for a read that needs some. An absent one has the address -1."""
        if addresses is not self._last_given and len(self._place_of_block):
            self._last_given = addresses
            is_present = addresses >= 0
            self._note(blocks[is_present], addresses[is_present])
        self.has_all = not self.lacks(needed).any()

    def lacks(self, blocks: Rows) -> np.ndarray:
        is_absent: np.ndarray = self._place_of_block.take(blocks) == _ABSENT
        return is_absent

    def _note(self, blocks: Rows, addresses: Rows) -> None:
        if np.array_equal(blocks, self._in_use) and np.array_equal(addresses, self._addresses):
            return
        self._place_of_block[self._in_use] = _ABSENT
        self._in_use = blocks
        self._addresses = addresses
        self._bundles = {}
        self._places_of_bundle = dict(self._blocks.by_bundle(blocks))
        for places in self._places_of_bundle.values():
            self._place_of_block[blocks[places]] = np.arange(len(places))

    def bundle(self, bundle_blocks: BundleBlocks) -> "CachedBundle":
        if bundle_blocks not in self._bundles:
            places = self._places_of_bundle[bundle_blocks]
            self._bundles[bundle_blocks] = CachedBundle(
                bundle_blocks,
                self._in_use[places],
                self._addresses[places],
                self._place_of_block[bundle_blocks.first :],
                self._cache,
            )
        return self._bundles[bundle_blocks]


class CachedBundle:
    """The arrays of one bundle, in those of its blocks that are in use.

    Args:
        place_of_box: For each box of the bundle's partition, its place among `blocks`.
    """

    def __init__(
        self,
        bundle_blocks: BundleBlocks,
        blocks: Rows,
        addresses: Rows,
        place_of_box: Rows,
        cache: BlockCache,
    ) -> None:
        self._partition = partition = bundle_blocks.bundle.partition
        self._place_of_box = place_of_box
        self._bounds = bounds_of(cache.memory)
        room = bundle_blocks.room(blocks, addresses)
        self._first_rows = room.boxes.corners[:, 0]
        self._stops = self._first_rows + room.boxes.lengths[:, 0]
        self._addresses = dict(zip(bundle_blocks.names, cache.address + room.starts.T, strict=True))
        self._row_bytes = dict(zip(bundle_blocks.names, room.row_bytes.T, strict=True))
        slice_of = partition.axes[0].slice_of
        self._run_of = remembering_last(lambda rows: place_of_box.take(slice_of(rows)))
        self._rows: dict[str, RowsInMemory] = {}

    def rows(self, name: str) -> RowsInMemory:
        if name not in self._rows:
            widths = np.ascontiguousarray(self._row_bytes[name])
            origins = self._addresses[name] - self._first_rows * widths
            runs = Runs(origins, widths, self._stops)
            self._rows[name] = RowsInMemory(self._run_of, runs, self._bounds)
        return self._rows[name]

    def boxes(self, name: str) -> BoxesInMemory:
        addresses = self._addresses[name]
        return BoxesInMemory(
            self._partition,
            lambda boxes: addresses[self._place_of_box[boxes]],
            lambda: self._bounds,
        )
