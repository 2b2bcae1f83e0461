"""What a saved state must agree with. It leaves out paths, so that the files may move."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog import sampling
from dataprovider.catalog.catalog import Catalog
from dataprovider.plan.ranges import Joined, Runs
from dataprovider.plan.state import CHOICE_OF_ROWS, MAP_COUNTS_BY_PLACE, Identity


def identity_of(catalog: Catalog, order_version: int) -> Identity:
    """Return all that decides the order and the rows, under the names that an error shows."""
    contents = catalog.at_start
    fixed = catalog.fixed.parts
    rules = contents.rules
    layout = contents.layout_in(order_version)
    has_map = catalog.options.class_index_map is not None
    shows_indices = "class_index" in catalog.extras or "one_hot" in catalog.extras
    # Earlier releases counted the classes by place, and then saved no indices.
    names_indices = has_map or (shows_indices and not catalog.classes.counts_by_place)
    identity: Identity = {
        "shuffle": rules.shuffle,
        "drop_last": rules.drop_last,
        "even_batches": rules.even_batches,
        "wrap_examples": rules.wrap_examples,
        "epoch_size": rules.epoch_size,
        "class_weights": _digest(rules.weights) or None,
        "class_index_map": _digest(catalog.classes.indices) if names_indices else None,
        "fields": _digest(sorted(field.name for field in contents.fields)),
        "files": len(contents.parts),
        "rows in the files": _digest([part.n_rows for part in fixed]),
        "content of the data": _digest([part.checksum for part in fixed]),
    }
    if catalog.sampling:
        identity["sampler"] = sampling.identity_of(contents, has_live_sources=bool(catalog.live))
    if has_map and catalog.classes.counts_by_place:
        identity[MAP_COUNTS_BY_PLACE] = True
    grids = [part.grid for part in fixed if part.grid]
    if grids:
        identity["grids"] = _digest(
            [(grid.firsts, grid.strides, grid.counts, grid.tile) for grid in grids]
        )
    if catalog.live:  # Which rows are samples depends on the snapshot.
        return identity

    samples = []
    for pool in layout.pools:
        assert not isinstance(pool.rows, Joined)
        if isinstance(pool.rows, Runs):
            samples += [pool.rows.starts, pool.rows.lengths]
        else:
            samples.append(pool.rows)
    shuffled_in_blocks = bool(layout.windowed and rules.shuffle)
    return identity | {
        "n_rows": rules.n_rows,
        CHOICE_OF_ROWS: _crc(*samples),
        "shuffle_window in rows": layout.shuffle_window_rows if shuffled_in_blocks else None,
        "chunk layout": _crc(layout.block_of.edges) if shuffled_in_blocks else None,
    }


def _digest(values: Sequence[Any]) -> str:
    """Return few values as they are, so that an error can show them, and many with a checksum."""
    text = ", ".join(map(str, values))
    if len(text) <= 48:
        return text
    return f"{text[:32]}... ({zlib.crc32(text.encode()):08x})"


def _crc(*arrays: Rows) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(str(len(array)).encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array, "<i8").data, checksum)
    return f"{checksum:08x}"
