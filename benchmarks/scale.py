"""Many files, many groups, many rows, and balanced labels on data beyond the window."""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import data, harness

DESCRIPTORS = 256


def first_batch(source, **options):
    started = time.perf_counter()
    with dp.DataProvider(source, batch_size=256, **options) as provider:
        next(iter(provider))
        return dict(seconds=time.perf_counter() - started, megabytes=harness.megabytes(provider))


def two_starts(source):
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        figures = dict(first_start=first_batch(source), second_start=first_batch(source))
        with dp.DataProvider(source, batch_size=256) as provider:
            return figures | dict(rows_per_second=harness.steady_rate(provider))


def with_few_descriptors(source):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(two_starts, source).result()


def many_files():
    def write(folder):
        for number in range(10_000):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file["x"] = data.rows(number * 20, 20, (32,))

    folder = data.made("10000-files", write)
    return {
        count: with_few_descriptors(dp.H5Source(folder / glob, "x")) for count, glob in [(1000, "*0.h5"), (10_000, "*")]
    }


def many_groups():
    def write(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            for number in range(100_000):
                file[f"episode_{number}/x"] = data.rows(number * 5, 5, (32,))

    folder, globs = data.made("100000-groups", write), {10_000: "episode_*0", 100_000: "episode_*"}
    return {count: with_few_descriptors(dp.H5Source(folder, "x", groups=glob)) for count, glob in globs.items()}


def many_rows():
    """Sparse files, whose rows take no room on the disk."""
    figures = {}
    for count in (10**7, 10**8, 10**9):
        with tempfile.TemporaryDirectory() as folder:
            with h5py.File(f"{folder}/a.h5", "w") as file:
                file.create_dataset("x", (count, 32), "f4", fill_time="never")[-1] = 1
            figures[count] = first_batch(dp.H5Source(folder, "x"))
    return figures


def balanced_labels():
    """Rows decoded in an epoch over the rows in the data, on gzip data of ten windows."""
    n_rows, shares = 1_000_000, {"99:1": np.array([99, 1]), "zipf": 1 / np.arange(1, 11)}

    def write(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("x", data=data.rows(0, n_rows, (32,)), chunks=(1024, 32), **data.GZIP)
            for name, weights in shares.items():
                file[name] = np.random.default_rng(0).choice(len(weights), n_rows, p=weights / weights.sum())

    figures = {}
    for name in ("plain", *shares):
        source = dp.H5Source(data.made("labelled", write), "x", label=None if name == "plain" else name)
        options = dict(shuffle_window=n_rows * 128 // 10, class_weights=None if name == "plain" else "balanced")
        for epoch in (0, 1000):
            with dp.DataProvider(source, batch_size=2000, max_batches=3 * n_rows // 2000, **options) as provider:
                provider.set_epoch(epoch)
                rows = harness.drain(provider.generate())
                figures[f"{name}, from epoch {epoch}"] = provider.statistics().rows_decoded / rows
    return figures


if __name__ == "__main__":
    harness.main("scale", many_files, many_groups, many_rows, balanced_labels)
