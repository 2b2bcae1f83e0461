"""A batch before `process_function`, as arrays alone, so that another machine can finish it."""

import pickle
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.reading.process import Process
from dataprovider.seeding import globals_state, seed_globals, set_globals

_REST = "\0"  # No field has this name.


def pack(batch: dict[str, Any], *, seeded: bool) -> dict[str, Array]:
    """Return a batch's arrays, and one more array with all the rest.

    Args:
        seeded: Reading has drawn on the global generators. `process_function` must then go on from
            where that left them, so their state comes along.
    """
    arrays = {}
    rest = {}  # It keeps the order of the fields, and has None in place of each array.
    for name, value in batch.items():
        if isinstance(value, np.ndarray):
            arrays[name] = value
            value = None
        rest[name] = value
    state = globals_state() if seeded else None
    return {_REST: np.frombuffer(pickle.dumps((rest, state)), np.uint8), **arrays}


def finish(
    process: Process, packed: dict[str, Array], key: int, epoch: int, number: int
) -> dict[str, Array]:
    """Return what a reader would have put into the bucket for a packed batch."""
    batch, state = pickle.loads(packed[_REST].data)
    for name in batch:
        if name in packed:
            batch[name] = packed[name].copy()
    seed_globals(key)
    if state:
        set_globals(state)
    finished = {}
    for name, array in process(batch, key, epoch, number).items():
        finished[name] = np.asarray(array, array.dtype.newbyteorder("="), "C")
    return finished
