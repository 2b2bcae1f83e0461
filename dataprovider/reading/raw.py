"""A batch before `process_function`, as arrays alone, so that another machine can finish it."""

import pickle
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.reading.process import Process, globals_state, seed_globals, set_globals

_REST = "\0"  # no field has this name


def pack(batch: dict[str, Any], *, seeded: bool) -> dict[str, Array]:
    """If reading has drawn on the global generators, `process_function` goes on from where that left them."""
    arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
    rest = {name: None if name in arrays else value for name, value in batch.items()}
    return {_REST: np.frombuffer(pickle.dumps((rest, globals_state() if seeded else None)), np.uint8), **arrays}


def finish(process: Process, packed: dict[str, Array], key: int, epoch: int, number: int) -> dict[str, Array]:
    """What a reader would have put into the bucket."""
    rest, state = pickle.loads(packed[_REST].data)
    batch = {name: packed[name].copy() if name in packed else value for name, value in rest.items()}
    seed_globals(key)
    if state:
        set_globals(state)
    result = process(batch, key, epoch, number)
    return {name: np.asarray(array, array.dtype.newbyteorder("="), "C") for name, array in result.items()}
