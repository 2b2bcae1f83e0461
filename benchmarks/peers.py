"""The contenders.

Each takes a workload and a number of workers, and returns a function that yields an epoch.
"""

import functools
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import data
from benchmarks.workloads import mapped

BUFFER_BYTES, SLAB_BYTES = 32 << 20, 1 << 20
SMALL_WINDOW = "64MiB"  # for the workloads that stand for data beyond memory


def provider(workload, workers):
    weights = workload.weights
    spec = (
        [[path, "x", n, weights[n]] for n, path in enumerate(workload.paths)]
        if weights
        else [[workload.paths, "x"]]
    )
    process = data.process if workload.costly else None
    window = SMALL_WINDOW if workload.beyond else "auto"
    made = dp.DataProvider(
        spec, batch_size=workload.batch_size, process_function=process, shuffle_window=window
    )
    return lambda epoch: (x for (x,) in made)


@functools.cache
def _opened(path, pid):
    return h5py.File(path, rdcc_nbytes=64 << 20)["x"]


_mapped = functools.cache(mapped)


class Files:
    def __init__(self, workload):
        self.workload, self.paths, self.total = workload, workload.paths, workload.shape[0]
        self.edges = np.linspace(0, self.total, len(self.paths) + 1).astype(int)

    def order(self, epoch):
        rng = np.random.default_rng(epoch)
        if not (weights := self.workload.weights):
            return rng.permutation(self.total)
        # with replacement
        file = rng.choice(len(weights), self.total, p=np.divide(weights, sum(weights)))
        return rng.integers(self.edges[file], self.edges[file + 1])

    def finish(self, x):
        return data.augment(x) if self.workload.costly else x


class Rows(Files):
    def __getitem__(self, row):
        file = self.edges.searchsorted(row, "right") - 1 if len(self.paths) > 1 else 0
        x = _opened(self.paths[file], os.getpid())[row - self.edges[file]]
        return self.finish(x[None])[0]


class MappedBatches(Files):
    """A task is a batch of a full shuffle, gathered from memory maps."""

    def tasks(self, epoch):
        order, size = self.order(epoch), self.workload.batch_size
        return [order[start : start + size] for start in range(0, len(order), size)]

    def __getitem__(self, rows):
        if len(self.paths) == 1:
            return self.finish(_mapped(self.paths[0]).take(rows, 0, mode="clip"))
        rows = np.sort(rows)
        cuts = rows.searchsorted(self.edges).tolist()
        pairs = zip(self.paths, self.edges, cuts, cuts[1:], strict=False)
        return self.finish(
            np.concatenate(
                [_mapped(path).take(rows[a:b] - first, 0) for path, first, a, b in pairs if a < b]
            )
        )


def in_memory(workload, workers):
    """Load everything through h5py, and then gather each batch in the training process."""
    batches, x = MappedBatches(workload), None
    for path, start, stop in zip(batches.paths, batches.edges, batches.edges[1:], strict=False):
        with h5py.File(path) as file:
            x = np.empty(workload.shape, file["x"].dtype) if x is None else x
            file["x"].read_direct(x[start:stop])
    return lambda epoch: (
        batches.finish(x.take(rows, 0, mode="clip")) for rows in batches.tasks(epoch)
    )


class Slabs(Files):
    """A task fills a shuffle buffer with random chunk-aligned slabs.

    It mixes far less than a full shuffle.
    """

    def tasks(self, epoch):
        shape, span = self.workload.shape, self.workload.storage.get("chunks", (1,))[0]
        row_bytes = int(np.prod(shape[1:])) * (4 if len(shape) == 2 else 1)
        rows = min(max(1, SLAB_BYTES // row_bytes // span) * span, int(self.edges[1]))
        slabs = [
            (n, at, at + rows)
            for n, count in enumerate(np.diff(self.edges))
            for at in range(0, count, rows)
        ]
        slabs = [slabs[index] for index in np.random.default_rng(epoch).permutation(len(slabs))]
        together = max(2, BUFFER_BYTES // (rows * row_bytes))
        return [slabs[start : start + together] for start in range(0, len(slabs), together)]

    def __getitem__(self, slabs):
        x = np.concatenate(
            [_opened(self.paths[file], os.getpid())[start:stop] for file, start, stop in slabs]
        )
        x = x.take(np.random.default_rng().permutation(len(x)), 0)
        size = self.workload.batch_size
        return (
            np.concatenate([self.finish(x[at : at + size]) for at in range(0, len(x), size)])
            if self.workload.costly
            else x
        )


class Resampled:
    def __init__(self, draw):
        self.draw, self.epoch = draw, 0

    def __iter__(self):
        return iter(self.draw(self.epoch))


def _batches(workload, arrays):
    size = workload.batch_size
    for array in map(np.asarray, arrays):
        yield from (array[start : start + size] for start in range(0, len(array), size))


def _data_loader(workload, workers, dataset, draw, batch_size=None):
    import torch

    sampler = Resampled(draw)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )

    def epoch(number):
        sampler.epoch = number
        return _batches(workload, loader)

    return epoch


def loader_by_row(workload, workers):
    # Where each row costs a whole run of chunks, one full batch would take a minute. The rate does
    # not depend on it.
    rows, batch_size = (
        Rows(workload),
        4 if workload.storage.get("chunks", (1,))[0] > 100 else workload.batch_size,
    )
    return _data_loader(
        workload, workers, rows, lambda epoch: map(int, rows.order(epoch)), batch_size
    )


def loader_mapped(workload, workers):
    return _data_loader(workload, workers, batches := MappedBatches(workload), batches.tasks)


def loader_slabs(workload, workers):
    return _data_loader(workload, workers, slabs := Slabs(workload), slabs.tasks)


def _best_reader(workload):
    return (
        Slabs(workload)
        if workload.storage or workload.cold or len(workload.paths) > 100
        else MappedBatches(workload)
    )


def grain_pipeline(workload, workers):
    """A negative number of workers means threads."""
    import grain

    reader = _best_reader(workload)

    def epoch(number):
        options = grain.ReadOptions(
            num_threads=max(0, -workers), prefetch_buffer_size=4 * max(0, -workers)
        )
        return (
            grain.MapDataset.source(reader.tasks(number))
            .map(reader.__getitem__)
            .to_iter_dataset(options)
        )

    if workers <= 0:
        return lambda number: _batches(workload, epoch(number))
    # Processes start once, so the epochs are laid end to end.
    count, quiet = len(reader.tasks(0)), grain.ReadOptions(0, 0)
    tasks = grain.MapDataset.source(
        [task for number in range(3) for task in reader.tasks(number)]
    ).repeat()
    stream = iter(
        tasks.map(reader.__getitem__)
        .to_iter_dataset(quiet)
        .mp_prefetch(grain.MultiprocessingOptions(workers, 2))
    )
    return lambda number: _batches(workload, itertools.islice(stream, count))


def spdl_pipeline(workload, workers):
    """A negative number of workers means threads."""
    from spdl.pipeline import PipelineBuilder

    reader = _best_reader(workload)
    pool = (
        ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) if workers > 0 else None
    )
    if pool:
        pool.submit(int).result()  # forks before any thread starts

    def epoch(number):
        builder = PipelineBuilder().add_source(reader.tasks(number))
        pipeline = (
            builder.pipe(reader.__getitem__, concurrency=2 * abs(workers), executor=pool)
            .add_sink(4)
            .build(num_threads=abs(workers))
        )
        with pipeline.auto_stop():
            yield from _batches(workload, pipeline.get_iterator(timeout=120))

    return epoch


def contenders(workload, cores):
    """{name: (function, the numbers of workers to try)}"""
    some = [0, cores]
    found = {
        "dataprovider": (provider, ["auto"]),
        "all in memory": (in_memory, [0]),
        "DataLoader, by row": (loader_by_row, [cores]),
        "DataLoader, memory map": (loader_mapped, some),
        "DataLoader, slabs": (loader_slabs, some),
        "Grain": (grain_pipeline, [0, -cores, cores]),
        "SPDL": (spdl_pipeline, [-cores, cores]),
    }
    if workload.beyond:
        del found["all in memory"]
    if workload.storage:
        del found["DataLoader, memory map"]
    if workload.weights:
        del found["DataLoader, slabs"]
    return found
