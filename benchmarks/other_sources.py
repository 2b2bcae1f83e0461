"""The writer, DatasetSource and the sample store, each beside what people do without them.

Rows a second.
"""

import pickle
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import data, harness


def alternate(rows, **contenders):
    """Median rates of functions that each take an empty folder."""
    rates = {name: [] for name in contenders}
    for _ in range(3):
        for name, run in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                run(Path(folder))
                rates[name].append(rows / (time.perf_counter() - started))
    return {name: float(np.median(own)) for name, own in rates.items()}


def writing():
    """The h5py loop appends each batch to a dataset with h5py's own chunks, or fills one of a known
    size.
    """
    figures = {}
    for name, batch, count in [
        ("table", data.rows(0, 2048, (32,)), 400),
        ("images", data.rows(0, 256, (96, 96, 3)), 16),
    ]:
        for compression in (None, "gzip"):

            def append(folder, batch=batch, count=count, compression=compression):
                with h5py.File(folder / "a.h5", "w") as file:
                    shape = batch.shape[1:]
                    x = file.create_dataset(
                        "x",
                        (0, *shape),
                        batch.dtype,
                        maxshape=(None, *shape),
                        compression=compression,
                    )
                    for _ in range(count):
                        x.resize(len(x) + len(batch), 0)
                        x[-len(batch) :] = batch

            def fill(folder, batch=batch, count=count):
                with h5py.File(folder / "a.h5", "w") as file:
                    x = file.create_dataset(
                        "x", (count * len(batch), *batch.shape[1:]), batch.dtype
                    )
                    for start in range(0, len(x), len(batch)):
                        x[start : start + len(batch)] = batch

            def ours(folder, batch=batch, count=count, compression=compression):
                dp.H5Writer(folder / "a.h5", compression=compression).write([batch] * count)

            others = {"h5py, appending": append} | (
                {} if compression else {"h5py, known size": fill}
            )
            figures[f"{name}, {compression}"] = alternate(
                count * len(batch), H5Writer=ours, **others
            )
    return figures


class SmallItems:
    def __init__(self):
        self.x = data.rows(0, 100_000, (32,))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], index % 10


def small_items():
    """Later epochs, with two workers each."""
    import torch

    figures = {}
    for batch_size in (32, 256):
        loader = torch.utils.data.DataLoader(
            SmallItems(), batch_size, shuffle=True, num_workers=2, persistent_workers=True
        )
        with dp.DataProvider(
            dp.DatasetSource(SmallItems()), batch_size=batch_size, n_readers=2
        ) as provider:
            next(iter(loader)), next(iter(provider))
            contenders = dict(
                DatasetSource=lambda _, p=provider: sum(1 for _ in p),
                DataLoader=lambda _, p=loader: sum(1 for _ in p),
            )
            figures[batch_size] = alternate(100_000, **contenders)
    return figures


def sample_store():
    """Samples of 64 floats and a label, added 256 to a call and read in shuffled batches of 256."""
    samples = [{"x": row, "y": n % 10} for n, row in enumerate(data.rows(0, 51_200, (64,)))]

    def add(folder, at_a_time=256):
        store = dp.SampleStore(folder)
        for start in range(0, len(samples), at_a_time):
            store.add("set", samples[start : start + at_a_time])
        return store

    def dump(folder):
        for number, sample in enumerate(samples):
            with open(folder / f"{number}.pkl", "wb") as file:
                pickle.dump(sample, file)

    def load(folder):
        for numbers in np.random.default_rng().permutation(len(samples)).reshape(-1, 256).tolist():
            loaded = [pickle.loads((folder / f"{number}.pkl").read_bytes()) for number in numbers]
            np.stack([each["x"] for each in loaded]), np.array([each["y"] for each in loaded])

    adding = alternate(
        len(samples),
        store=add,
        pickles=dump,
        **{"store, one to a call": lambda folder: add(folder, 1)},
    )
    with (
        tempfile.TemporaryDirectory() as name,
        dp.DataProvider(add(Path(name)).source("set"), batch_size=256) as provider,
    ):
        dump(Path(name))
        harness.drain(provider)
        reading = alternate(
            len(samples),
            store=lambda _: harness.drain(provider),
            pickles=lambda _: load(Path(name)),
        )
    return dict(adding=adding, reading=reading)


if __name__ == "__main__":
    harness.main("other_sources", writing, small_items, sample_store)
