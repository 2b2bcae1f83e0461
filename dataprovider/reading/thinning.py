"""Leaves the long gaps between samples out of a block, so that they are not fetched or decoded.

A split or a filter can leave few samples among a block's stored rows. The gaps keep whatever the
cache held before. So this applies only to arrays of which a sample reaches just its own row.
"""

from functools import cached_property, lru_cache

import numpy as np

from dataprovider.array_types import Bytes
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.placement.bundles import Bundle
from dataprovider.sizes import KIB

_PAGE_ROWS = 1 << 15
_REMEMBERED_PAGES = 4096  # They take 16 MiB.
_MIN_ROW_BYTES = KIB  # For narrower rows, looking for gaps would be a good part of the work.
_MIN_GAP_BYTES = 128 * KIB  # Fetching and decoding less is quicker than making another request.


class Thinning:
    """Knows which stored rows are samples, of whichever class and whatever its weight."""

    def __init__(self, catalog: Catalog) -> None:
        self._table = catalog.fixed
        self._plans = catalog.placement.plans
        self._page_at = lru_cache(_REMEMBERED_PAGES)(self._make_page)

    @cached_property
    def _has_gaps(self) -> bool:
        n_rows = self._table.n_rows
        if sum(map(len, self._table.samples)) == n_rows:
            return False
        # A part can be the table of a join, which then reaches any of its rows.
        for plan in self._plans:
            for field in plan.joined_fields:
                if ((field.targets >= 0) & (field.targets < n_rows)).any():
                    return False
        return True

    def arrays_of(self, bundle: Bundle) -> list[str]:
        """Return the arrays of a bundle that may be read in pieces."""
        like_parts = bundle.like_parts
        is_joined_table = like_parts.first_samples[0] >= self._table.n_rows
        reaches_own_row = bundle.spans == (((0, 0),),)
        if not (self._has_gaps and reaches_own_row) or like_parts.on_grid or is_joined_table:
            return []
        names = []
        for name, array in bundle.arrays.items():
            has_row_for_each = array.rows == "fixed" and not array.constant and array.short == (0,)
            if has_row_for_each and array.nbytes >= _MIN_ROW_BYTES and name not in bundle.on_demand:
                names.append(name)
        return names

    def pieces(
        self, first_sample: int, rows: range, chunk_rows: int, row_bytes: int
    ) -> list[range]:
        """Return the stretches of some rows of a part that have all their samples.

        Args:
            first_sample: The number that the part's first row has among all.
            chunk_rows: Stretches end at multiples of this.
        """
        is_sample = self._are_samples(first_sample + rows.start, first_sample + rows.stop)
        samples = rows.start + np.flatnonzero(is_sample)
        if not len(samples):
            return []
        chunk_starts = samples - samples % chunk_rows
        starts = np.maximum(chunk_starts, rows.start)
        stops = np.minimum(chunk_starts + chunk_rows, rows.stop)
        gap_starts = np.append(rows.start, stops)
        gap_stops = np.append(starts, rows.stop)
        is_long = (gap_stops - gap_starts) * row_bytes >= _MIN_GAP_BYTES
        piece_starts = [rows.start, *gap_stops[is_long].tolist()]
        piece_stops = [*gap_starts[is_long].tolist(), rows.stop]
        return list(filter(None, map(range, piece_starts, piece_stops)))

    def _are_samples(self, start: int, stop: int) -> Bytes:
        """Return 1 or 0 for each of some stored rows, by their numbers among all."""
        pieces = []
        for page_start in range(start - start % _PAGE_ROWS, stop, _PAGE_ROWS):
            page = np.unpackbits(self._page_at(page_start))
            pieces.append(page[max(0, start - page_start) : stop - page_start])
        return np.concatenate(pieces)

    def _make_page(self, start: int) -> Bytes:
        """Return a bit for each row. Asking thousands of classes about each block would be slow."""
        is_sample = np.zeros(_PAGE_ROWS, bool)
        edges = np.array([start, start + _PAGE_ROWS])
        for samples in self._table.samples:
            first, stop = samples.searchsorted(edges).tolist()
            if first < stop:
                is_sample[samples.take(np.arange(first, stop)) - start] = True
        return np.packbits(is_sample)
