"""The samplers: their padding, their decoding beyond the shuffle window, and the cost of a plan."""

import itertools
import os
import statistics
import time
import tracemalloc

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import data, harness
from dataprovider.plan.layout import Layout, Pool
from dataprovider.plan.ranges import Locator, Runs
from dataprovider.plan.sampled.epochs import Plans
from dataprovider.plan.stream import Rules, Sampling, Stream

N_ROWS = 100_000
SHAPE = (48, 48, 3)
N_DOCUMENTS = 400_000
BATCH_SIZE = 64
BUDGET = 16_384
PLANNED_ROWS = int(os.environ.get("PLANNED_ROWS", 10_000_000))


def log_normal(count):
    return np.random.default_rng(0).lognormal(5.5, 1, count).clip(1, 8192).astype(np.int64)


def gzip_file():
    """Images and documents of about 690 and 640 MB, and what samplers can go by."""

    def write(folder):
        rng = np.random.default_rng(0)
        with h5py.File(folder / "samples.h5", "w") as file:
            options = dict(chunks=(8, *SHAPE), compression="gzip", compression_opts=1)
            images = file.create_dataset("images", (N_ROWS, *SHAPE), "u1", **options)
            for start in range(0, N_ROWS, 4000):
                images[start : start + 4000] = data.rows(start, 4000, SHAPE)
            file["weight"] = np.sort(rng.lognormal(0, 1, N_ROWS))
            file["montage"] = rng.integers(6, size=N_ROWS)
            file["recording"] = np.arange(N_ROWS) // 1500
            file["identity"] = np.arange(N_ROWS) // 50
            file["species"] = rng.integers(200, size=N_ROWS)
            file["lengths"] = lengths = log_normal(N_DOCUMENTS)
            tokens = rng.integers(50_000, size=lengths.sum(), dtype="i4")
            file.create_dataset(
                "tokens", data=tokens, chunks=(8192,), compression="gzip", compression_opts=1
            )

    path = data.made("samplers", write) / "samples.h5"
    data.warm([path])
    return path


def documents(path):
    return dp.H5Source(path, dp.Field("tokens", row_lengths="lengths"))


def padding():
    """The share of padding in all batches, and of the budget that is filled."""
    figures = {}
    samplers = {
        "no sampler": (None, BATCH_SIZE),
        "LengthSampler": (dp.LengthSampler("tokens"), BATCH_SIZE),
        "with a budget": (dp.LengthSampler("tokens", budget=BUDGET), 4096),
    }
    for (name, (sampler, size)), window in itertools.product(samplers.items(), ("auto", "64MiB")):
        options = dict(batch_size=size, sampler=sampler, shuffle_window=window)
        with dp.DataProvider(documents(gzip_file()), **options) as provider:
            sizes = [(batch.tokens.size, batch.tokens_length.sum()) for batch in provider]
        padded, filled = np.sum(sizes, axis=0).tolist()
        figures[f"{name}, {window}"] = {"padding": 1 - filled / padded}
        if sampler and sampler.budget:
            figures[f"{name}, {window}"]["filled"] = filled / len(sizes) / BUDGET
    return figures


def later_epoch(source, **options):
    """Return the rows a second in the second epoch, and the rows decoded in an epoch."""
    with dp.DataProvider(source, shuffle_window="64MiB", **options) as provider:
        harness.drain(provider)
        before = provider.statistics().rows_decoded
        started = time.perf_counter()
        n_rows = harness.drain(provider)
        rate = n_rows / (time.perf_counter() - started)
        return rate, provider.statistics().rows_decoded - before


def beyond_the_window():
    """Gzip data of ten shuffle windows, beside the plain order. Medians of three."""
    images = dp.H5Source(gzip_file(), "images")
    text = documents(gzip_file())
    contenders = {
        images: {
            "plain": None,
            "weights, sorted": dp.WeightedSampler("weight"),
            "6 groups, scattered": dp.GroupSampler(dp.Field("montage")),
            "67 groups, sorted": dp.GroupSampler(dp.Field("recording")),
            "16 by 4 of 200, scattered": dp.GroupSampler(dp.Field("species"), size=4),
            "16 by 4 of 2,000, sorted": dp.GroupSampler(dp.Field("identity"), size=4),
        },
        text: {
            "plain documents": None,
            "lengths": dp.LengthSampler("tokens"),
            "budget": dp.LengthSampler("tokens", budget=BUDGET),
        },
    }
    figures = {}
    for source, samplers in contenders.items():
        turns = {name: [] for name in samplers}
        for _, (name, sampler) in itertools.product(range(3), samplers.items()):
            size = 4096 if name == "budget" else BATCH_SIZE
            turns[name].append(later_epoch(source, batch_size=size, sampler=sampler))
        medians = {name: np.median(results, axis=0) for name, results in turns.items()}
        plain_rate, plain_decoded = next(iter(medians.values()))
        for name, (rate, decoded) in medians.items():
            figures[name] = dict(
                rate=rate, of_plain=rate / plain_rate, decoded=decoded / plain_decoded
            )
    return figures


class Rows:
    """The usual dataset, which opens the file in each worker."""

    def __init__(self, path, name, edges=None):
        self.path = path
        self.name = name
        self.edges = edges
        self.dataset = None

    def __getitem__(self, row):
        if self.dataset is None:
            self.dataset = h5py.File(self.path)[self.name]
        if self.edges is None:
            return self.dataset[row]
        return self.dataset[self.edges[row] : self.edges[row + 1]]


def padded(rows):
    import torch

    return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)


def rate_of(batches, seconds=2.0):
    """Rows a second from the fifth batch on."""
    batches = iter(batches)
    for _ in range(4):
        next(batches)
    started = time.perf_counter()
    n_rows = 0
    while time.perf_counter() - started < seconds:
        batch = next(batches)
        n_rows += len(batch[0] if isinstance(batch, dp.Batch) else batch)
    return n_rows / (time.perf_counter() - started)


def beside_a_data_loader():
    """The same file and samplers of the same kind, with two workers. Medians of three."""
    from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

    path = gzip_file()
    with h5py.File(path) as file:
        weights = file["weight"][...]
        lengths = file["lengths"][...]
    rng = np.random.default_rng(0)
    by_identity = [
        np.concatenate(
            [50 * person + rng.choice(50, 4, False) for person in rng.choice(2000, 16, False)]
        )
        for _ in range(2000)
    ]
    by_length = rng.permutation(np.argsort(lengths).reshape(-1, BATCH_SIZE))
    images = Rows(path, "images")
    text = Rows(path, "tokens", np.append(0, lengths.cumsum()))
    at_random = RandomSampler(range(N_ROWS))
    loaders = {
        "weights": DataLoader(
            images, BATCH_SIZE, sampler=WeightedRandomSampler(weights, N_ROWS), num_workers=2
        ),
        "16 by 4": DataLoader(images, batch_sampler=by_identity, num_workers=2),
        "lengths": DataLoader(text, batch_sampler=by_length, collate_fn=padded, num_workers=2),
        "RandomSampler": DataLoader(images, BATCH_SIZE, sampler=at_random, num_workers=2),
    }
    figures = {
        name: statistics.median(rate_of(loader) for _ in range(3))
        for name, loader in loaders.items()
    }

    for name, cache_size in (("beyond the cache", "auto"), ("in the cache", "1GiB")):
        options = dict(batch_size=BATCH_SIZE, shuffle_window="64MiB", cache_size=cache_size)
        with dp.DataProvider(dp.H5Source(path, "images"), sampler=at_random, **options) as provider:
            if cache_size != "auto":
                harness.drain(provider)
            rates = [rate_of(provider.generate()) for _ in range(3)]
        figures[f"ours with RandomSampler, {name}"] = statistics.median(rates)
    return figures


def plans():
    """Seconds for an epoch's plan, and its bytes a row: kept, and at the peak while it is made."""
    n_rows = PLANNED_ROWS
    rng = np.random.default_rng(0)
    groups = rng.integers(10_000, size=n_rows, dtype="i4")
    lengths = log_normal(n_rows).astype("u2")
    cases = {
        "weights": (Sampling("weighted", ""), rng.random(n_rows)),
        "one group": (Sampling("group", ""), groups),
        "16 by 4": (Sampling("group", "", size=4), groups),
        "lengths": (Sampling("length", ""), lengths),
        "budget": (Sampling("length", "", budget=BUDGET), lengths),
    }
    block_of = Locator(np.arange(0, n_rows + 1, 1000))
    pool = Pool.of(Runs(np.array([0]), np.array([n_rows])), block_of)
    figures = {}
    for (name, (sampling, keys)), n_windows in itertools.product(cases.items(), (1, 10)):
        layout = Layout(block_of, [pool], n_rows // n_windows, 1, in_step=False)
        rules = Rules(
            True, False, True, True, None, n_rows, (), (), layout.windowed, sampling=sampling
        )
        stream = Stream(0, 4096 if sampling.budget else BATCH_SIZE, 0, 8)
        tracemalloc.start()
        started = time.perf_counter()
        planner = Plans(layout, rules, lambda keys=keys: keys)
        planner.of(stream, 0)
        seconds = time.perf_counter() - started
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del planner
        figures[f"{name}, {n_windows} windows"] = dict(
            seconds=seconds, kept=kept / n_rows, peak=peak / n_rows
        )
    return {f"{n_rows:,} rows": figures}


if __name__ == "__main__":
    harness.main("samplers", padding, beyond_the_window, beside_a_data_loader, plans)
