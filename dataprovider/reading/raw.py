"""A batch before `process_function`, as arrays alone, so that another machine can finish it."""

import pickle
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.comm.left_out import with_note
from dataprovider.reading.bad_rows import BadRowSearch, Description
from dataprovider.reading.process import Process
from dataprovider.seeding import globals_state, seed_globals, set_globals

_REST = "\0"  # No field has this name.


def pack(
    batch: dict[str, Any], search: BadRowSearch, description: Description | None, *, seeded: bool
) -> dict[str, Array]:
    """Return a batch's arrays, and one more array with all the rest.

    Args:
        search: It has the rows that could not be read, and goes on where the batch is finished.
        description: What that needs to know. It is None if `max_bad_rows` is 0.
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
    pickled = pickle.dumps((rest, state, search, description))
    return {_REST: np.frombuffer(pickled, np.uint8), **arrays}


def finish(
    process: Process, packed: dict[str, Array], key: int, epoch: int, number: int
) -> dict[str, Array]:
    """Return what a reader would have put into the bucket for a packed batch."""
    rest, state, search, description = pickle.loads(packed[_REST].data)

    def completed(batch: dict[str, Any]) -> dict[str, Any]:
        for name in batch:
            if name in packed:
                batch[name] = packed[name].copy()
        seed_globals(key)
        if state:
            set_globals(state)
        return batch

    def once_more() -> tuple[dict[str, Any], Description]:
        fresh_rest = pickle.loads(packed[_REST].data)[0]
        return completed(fresh_rest), description

    arrays = search.process(process, completed(rest), (key, epoch, number), once_more)
    finished = {}
    for name, array in arrays.items():
        finished[name] = np.asarray(array, array.dtype.newbyteorder("="), "C")
    return with_note(finished, search.left_out)
