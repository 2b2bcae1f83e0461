"""Jobs whose rows or class indices the release with states of version 2 got wrong, and some that it
got right.

stored/corrected-2.json has a state of each from that release, and the rows after it. Never make it
anew.
"""

import json
import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np

import dataprovider as dp

ROWS = np.arange(48)
DIGITS = [str(row % 12) for row in ROWS]


def files(folder, count=12):
    paths = [folder / f"part_{number}.h5" for number in range(count)]
    for path, rows in zip(paths, np.split(ROWS, count), strict=True):
        with h5py.File(path, "w") as file:
            file["x"] = rows
    return paths


def jobs(folder):
    """The source of each, and its options."""
    paths = files(folder)
    digits = dp.ArraySource({"x": ROWS}, label=DIGITS)
    return {
        "a split of files in another order": (dp.H5Source(paths[::-1], "x", split=(0, 0.6)), {}),
        "a split with a stride": (dp.H5Source(paths, "x", split=(0, 0.6), stride=2), {}),
        "empty labels": (dp.ArraySource({"x": ROWS}, label=["", "cat", "dog"] * 16), {}),
        "labels that spell numbers": (digits, {}),
        "a split by row": (dp.H5Source(paths, "x", split=(0, 0.6)), {}),
        "a split by file": (dp.H5Source(paths, "x", split=(0, 0.6), split_by="file"), {}),
        "numbers whose indices are not shown": (
            digits,
            dict(make_class_index=False, class_weights="balanced"),
        ),
    }


def provider_of(name, folder, **more):
    source, options = jobs(folder)[name]
    return dp.DataProvider(source, batch_size=12, n_readers=0, **options | more)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name in jobs(Path(folder)):
            with provider_of(name, Path(folder)) as provider:
                provider.set_epoch(2)
                next(provider.generate())
                state = provider.state_dict()
                provider.load_state_dict(state)
                rest = [[array.tolist() for array in batch] for batch in provider]
            lines.append(f"{json.dumps(name)}: {json.dumps({'state': state, 'rest': rest})}")
    print("{", ",\n".join(lines), "}", sep="\n")
