"""Jobs whose order changed with version 3 of the saved state. This file uses public names only.

stored/resumes-N.json has the state of each, and a digest of the batches after it, as the release
with version N gave them. Never make those anew. A new version is recorded with `python -m
tests.released_states`.
"""

import hashlib
import itertools
import json
import tempfile
from pathlib import Path

import h5py
import numpy as np

import dataprovider as dp

ROWS = np.arange(6000)
CHANGES = [{0: 1, 1: 0, 2: 3}, dict(rank=2, world_size=3), {0: 2, 1: 1, 2: 1}]


def more_classes_than_a_batch_has_rows(folder):
    return dict(sources=dp.ArraySource({"x": ROWS}, label=ROWS % 70), class_weights="balanced")


def changes_within_the_window(folder):
    return dict(
        sources=dp.ArraySource({"x": ROWS}, label=ROWS**2 % 7 % 3),
        class_weights="balanced",
        changes=CHANGES,
    )


def changes_with_labels_beyond_the_window(folder):
    return changes_within_the_window(folder) | dict(shuffle_window="8KiB")


def changes_with_sources_beyond_the_window(folder):
    sources = [dp.ArraySource({"x": ROWS[name::3]}, class_name=name) for name in range(3)]
    return changes_with_labels_beyond_the_window(folder) | dict(sources=sources)


def sorted_classes(folder, n_classes=4096, **storage):
    """Each class is a block of 1 MiB, and the rows are a hole on the disk."""
    with h5py.File(folder / "a.h5", "w") as file:
        file["y"] = np.arange(16 * n_classes) // 16
        rows = file.create_dataset(
            "x", (16 * n_classes, 1 << 16), "u1", fillvalue=1, fill_time="never", **storage
        )
        rows[-1, -1] = 1
    return dict(sources=dp.H5Source(folder / "a.h5", "x", label="y"), rank=1, world_size=2)


CASES = {
    case.__name__: case
    for case in (
        more_classes_than_a_batch_has_rows,
        changes_within_the_window,
        changes_with_labels_beyond_the_window,
        changes_with_sources_beyond_the_window,
        sorted_classes,
    )
}


def provider_of(options, n_changes=None):
    """With the sizes that the job has after so many of its changes."""
    options = dict(batch_size=16, seed=3, make_file_index=True, n_readers=0) | options
    for change in options.pop("changes", [])[:n_changes]:
        if "rank" in change:
            options |= change
    return dp.DataProvider(**options)


def rest_of(provider):
    rows = [batch.file_index.tolist() for batch in itertools.islice(provider.generate(), 130)]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def record(name, folder):
    options = CASES[name](folder)
    provider = provider_of(options, 0)
    list(itertools.islice(provider.generate(), 9))
    for number, change in enumerate(options.get("changes", [])):
        if "rank" in change:
            state = provider.state_dict()
            provider = provider_of(options, number + 1)
            provider.load_state_dict(state)
        else:
            provider.set_class_weights(change)
        list(itertools.islice(provider.generate(), 9))
    return {"state": provider.state_dict(), "rest": rest_of(provider)}


if __name__ == "__main__":
    lines = []
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"{json.dumps(name)}: {json.dumps(record(name, Path(folder)))}")
    print("{", ",\n".join(lines), "}", sep="\n")
