"""Ordinary layouts, each beside a DataLoader as such projects write it, and beside loading
everything into memory.
"""

import functools
import os

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import data, harness

IMAGE = data.IMAGES[1:]


@functools.cache
def _file(path, pid):
    return h5py.File(path)


@functools.cache
def opened(path, name, pid):
    return _file(path, pid)[name]


class Items:
    """A map-style dataset.

    `item(get, index)` has a function that gives a dataset by its name and its file's number.
    """

    def __init__(self, paths, count, item):
        self.paths, self.count, self.item = paths, count, item

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(lambda name, file=0: opened(self.paths[file], name, os.getpid()), index)


def measure(source, batch_size, items, gather, **loader_options):
    """`gather(rows)` makes a batch from what has been loaded into memory, which is not timed."""

    def from_memory():
        order = np.random.default_rng().permutation(len(items))
        return (
            gather(order[start : start + batch_size])[0]
            for start in range(0, len(order), batch_size)
        )

    data.warm(items.paths)
    sampler = np.random.default_rng(0).permutation(len(items))[:200_000].tolist()
    peers = harness.in_loaders(
        "DataLoader", items, batch_size=min(256, batch_size), sampler=sampler, **loader_options
    )
    return harness.side_by_side(
        source, dict(batch_size=batch_size), peers | {"all in memory": from_memory}
    )


def _made(name, write):
    def into(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            write(file, np.random.default_rng(0))

    return data.made(name, into) / "a.h5"


def _loaded(path, name):
    with h5py.File(path) as file:
        return file[name][()]


def _plain_rows(name, batch_size):
    paths = data.paths(name)
    x = np.concatenate([_loaded(path, "x") for path in paths])
    each = len(x) // len(paths)
    items = Items(paths, len(x), lambda get, row: get("x", row // each)[row % each])
    return measure(dp.H5Source(paths, "x"), batch_size, items, lambda rows: [x.take(rows, 0)])


def chunked_images():
    return _plain_rows("images-chunked", 256)


def chunked_table():
    return _plain_rows("table-chunked", 2048)


def table_in_files():
    return _plain_rows("table-1000-files", 2048)


def columns():
    """A dataset for each of 32 columns."""
    table, names = data.rows(0, 1_000_000, (32,)), [f"c{number}" for number in range(32)]
    path = _made("columns", lambda file, _: file.update(dict(zip(names, table.T, strict=True))))
    items = Items([path], len(table), lambda get, row: np.array([get(name)[row] for name in names]))
    return measure(
        dp.H5Source(path, {"x": dp.Field(names)}), 2048, items, lambda rows: [table.take(rows, 0)]
    )


def small_fields():
    """250 fields of 2,000 rows, each delivered by itself."""
    table, names = (
        data.rows(0, 2000, (250,)).T.astype("f8"),
        [f"c{number}" for number in range(250)],
    )
    path = _made("small-fields", lambda file, _: file.update(dict(zip(names, table, strict=True))))
    items = Items([path], 2000, lambda get, row: [get(name)[row] for name in names])
    return measure(
        dp.H5Source(path, names), 256, items, lambda rows: [column.take(rows) for column in table]
    )


def text_ids():
    """The table, with a string for each row."""
    table, ids = data.rows(0, 1_000_000, (32,)), [f"event-{number}" for number in range(1_000_000)]
    path, as_array = _made("text-ids", lambda file, _: file.update(x=table, id=ids)), np.array(ids)
    items = Items([path], len(table), lambda get, row: (get("x")[row], get("id")[row]))
    return measure(
        dp.H5Source(path, ["x", "id"]),
        2048,
        items,
        lambda rows: [table.take(rows, 0), as_array.take(rows)],
    )


def _padded(rows):
    batch = np.zeros((len(rows), max(map(len, rows))), "u1")
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return batch


def blobs():
    """40,000 byte strings of 4 to 8 kB, padded."""

    def write(file, rng):
        x = file.create_dataset("x", (40_000,), h5py.vlen_dtype("u1"))
        x[:] = [
            rng.integers(256, size=size, dtype="u1") for size in rng.integers(4000, 8000, len(x))
        ]

    x = _loaded(path := _made("blobs", write), "x")
    items = Items([path], len(x), lambda get, row: get("x")[row])
    return measure(
        dp.H5Source(path, "x"), 256, items, lambda rows: [_padded(x[rows])], collate_fn=_padded
    )


def dataset_for_each_sample():
    """5,000 traces of (6000, 3) floats."""
    x = np.random.default_rng(0).random((5000, 6000, 3), "f4")
    path = _made(
        "traces",
        lambda file, _: file.update({f"trace_{number}": own for number, own in enumerate(x)}),
    )
    items = Items([path], len(x), lambda get, row: get("/")[f"trace_{row}"][()])
    source = dp.H5Source(path, {"x": dp.Field(".", sample_axis=None)}, groups="*")
    return measure(source, 64, items, lambda rows: [x.take(rows, 0)])


def episodes():
    """150 episodes of 100 steps. A sample is two frames and 16 actions, padded with the last."""
    frames, actions = data.rows(0, 15_000, IMAGE), np.random.default_rng(0).random((15_000, 7))

    def write(file, _):
        for number in range(150):
            own = slice(100 * number, 100 * number + 100)
            file[f"demo_{number}/frames"], file[f"demo_{number}/actions"] = (
                frames[own],
                actions[own],
            )

    def window(dataset, step, length):
        rows = dataset[step : step + length]
        return rows if len(rows) == length else rows[np.minimum(np.arange(length), len(rows) - 1)]

    def item(get, row):
        return [
            window(get(f"demo_{row // 100}/{name}"), row % 100, n)
            for name, n in [("frames", 2), ("actions", 16)]
        ]

    def gather(rows):
        steps = np.minimum(rows[:, None] + np.arange(16), (rows // 100 * 100 + 99)[:, None])
        return frames.take(steps[:, :2], 0), actions.take(steps, 0)

    path = _made("episodes", write)
    fields = [dp.Field("frames", window=2, pad="edge"), dp.Field("actions", window=16, pad="edge")]
    return measure(
        dp.H5Source(path, fields, groups="*"), 64, Items([path], len(frames), item), gather
    )


def series():
    """Windows of 96 steps from a gzip series of 500,000 x 8 floats."""
    x = data.rows(0, 500_000, (8,))
    path = _made("series", lambda file, _: file.create_dataset("x", data=x, compression="gzip"))
    items = Items([path], len(x) - 95, lambda get, row: get("x")[row : row + 96])
    windows = np.lib.stride_tricks.sliding_window_view(x, (96, 8))[:, 0]
    return measure(
        dp.H5Source(path, dp.Field("x", window=96)), 256, items, lambda rows: [windows[rows]]
    )


if __name__ == "__main__":
    of_rows = chunked_images, chunked_table, table_in_files, columns, small_fields, text_ids
    harness.main("layouts", *of_rows, blobs, dataset_for_each_sample, episodes, series)
