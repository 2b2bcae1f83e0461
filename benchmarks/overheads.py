"""What the pipeline itself costs: latency, memory, and the coordinator's and fillers' CPU."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import dataprovider as dp
from benchmarks import data, harness


def provider(name, batch_size, **options):
    data.warm(data.paths(name))
    return dp.DataProvider(dp.H5Source(data.paths(name), "x"), batch_size=batch_size, **options)


def ready_batch():
    """Microseconds in `next()` for a batch that is ready.

    The loop pauses between batches, as training would.
    """
    figures = {}
    for name, batch_size, pause in [
        ("table", 32, 0.0002),
        ("table", 2048, 0.0005),
        ("images", 256, 0.005),
    ]:
        with provider(name, batch_size) as made:
            stream, times = made.generate(), []
            for _ in range(1000):
                busy_until = time.perf_counter() + pause
                while (started := time.perf_counter()) < busy_until:
                    pass
                batch = next(stream)
                times.append(1e6 * (time.perf_counter() - started))
        figures[f"{name}, {len(batch.x)}"] = dict(
            median=statistics.median(times[100:]), mean=statistics.mean(times[100:])
        )
    return figures


def first_batch():
    """Seconds in a fresh interpreter, for a small file, beside those that any h5py program needs.

    A busy job does something else for a second between making the provider and using it.
    """
    code = """if True:
        import sys, time
        started = time.perf_counter()
        import dataprovider as dp
        imported = time.perf_counter()
        provider = dp.DataProvider(dp.H5Source(sys.argv[1], "x"), batch_size=10)
        time.sleep(pause := float(sys.argv[2]))
        next(iter(provider))
        print(imported - started, time.perf_counter() - imported - pause)
    """
    runs = []
    for _ in range(11):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import numpy, h5py"], check=True)
        run = {"a process that imports NumPy and h5py": time.perf_counter() - started}
        for name, pause in [("first batch", "0"), ("first batch of a busy job", "1")]:
            command = [sys.executable, "-c", code, *data.paths("tiny"), pause]
            run["import"], run[name] = map(float, subprocess.check_output(command).split())
        runs.append(run)
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def resume():
    """Milliseconds from `load_state_dict` to the next batch."""
    figures = {}
    for weights in (None, {0: 1, 1: 2, 2: 10}):
        spec = [[path, "x", number] for number, path in enumerate(data.paths("table-3-files"))]
        with dp.DataProvider(spec, batch_size=1, class_weights=weights) as made:
            times = {1: [], 10**6: []}
            for _, (batch, own) in itertools.product(range(15), times.items()):
                time.sleep(0.1)  # the readers finish what the last resume began
                started = time.perf_counter()
                made.load_state_dict(made.state_dict() | {"batch": batch})
                next(made.generate())
                own.append(1e3 * (time.perf_counter() - started))
        figures["weighted" if weights else "plain"] = {
            batch: statistics.median(own) for batch, own in times.items()
        }
    return figures


def _median_rates(cases, batch_size, runs, seconds):
    """The steady rate of each (data set, options), measured in turns."""
    rates = [[] for _ in cases]
    for _, ((name, options), own) in itertools.product(range(runs), zip(cases, rates, strict=True)):
        with provider(name, batch_size, **options) as made:
            own.append(harness.steady_rate(made, seconds))
    return [statistics.median(own) for own in rates]


def ten_times_the_rows():
    """Rows a second.

    The smallest table fits the CPU's cache, and the largest is beyond the window.
    """
    names = "table-tenth", "table", "table-tenfold"
    rates = _median_rates([(name, {}) for name in names], 2048, runs=3, seconds=1.0)
    return {data.SETS[name][0][0]: rate for name, rate in zip(names, rates, strict=True)}


def _drain_for(made, seconds):
    ends_at = time.perf_counter() + seconds
    harness.drain(itertools.takewhile(lambda _: time.perf_counter() < ends_at, made.generate()))


def _cpu(made, seconds):
    """By role: CPU nanoseconds for a row, and microseconds for a bucket."""
    before, cpu = made.statistics(), Counter()
    _drain_for(made, seconds)
    after = made.statistics()
    for old, new in zip(before.workers, after.workers, strict=True):
        cpu[new.role] += new.cpu_seconds - old.cpu_seconds
    rows, buckets = after.rows_read - before.rows_read, after.buckets_filled - before.buckets_filled
    return {
        role: dict(ns_per_row=1e9 * own / rows, us_per_bucket=1e6 * own / buckets)
        for role, own in cpu.items()
    }


def cpu_by_role():
    """The coordinator's and fillers' CPU with 64 readers, and how many readers at full speed that
    could feed.

    A reader's cost is taken from a run with two, since 64 on few cores are slower than they would
    be with a core each. Buckets have the size, in MiB, that they can grow to with 24 GiB of memory.
    """
    figures = {}
    for name, (files, batch_size, window, size) in {
        "table": ("table", 2048, "auto", 40),
        "images": ("images", 256, "auto", 40),
        "gzip images, cached": ("images-gzip", 256, "auto", 40),
        "gzip images, beyond the cache": ("images-gzip", 256, "128MiB", 40),
        "gzip table, beyond the cache": ("table-gzip", 2048, "64MiB", 8),
    }.items():
        options = dict(shuffle_window=window, epoch_size=10**10)
        with provider(files, batch_size, n_readers=2, **options) as made:
            batch_bytes = made[0].x.nbytes
            _drain_for(made, 4)
            reader = _cpu(made, 4)["reader"]["ns_per_row"]
        figures[name] = dict(reader_ns_per_row=reader)
        buckets = dict(read_multiplier=(size << 20) // batch_bytes, n_buckets=min(76, 3072 // size))
        with provider(files, batch_size, n_readers=64, **buckets, **options) as made:
            # until each has its memory
            while made.statistics().buckets_filled < 2 * buckets["n_buckets"]:
                _drain_for(made, 2)
            _drain_for(made, 2)
            costs, n_fillers = _cpu(made, 4), made.statistics().n_fillers
        figures[name] |= {
            role: dict(
                processes=count,
                **costs[role],
                readers_fed=count * reader / costs[role]["ns_per_row"],
            )
            for role, count in [("coordinator", 1), ("filler", n_fillers)]
        }
    return figures


def buckets_behind_a_step():
    """The MiB of all buckets after five seconds, with batches of 2 MB and a step of 10 ms."""
    figures = {}
    for n_readers in ("auto", 16):
        with provider("images", 72, n_readers=n_readers) as made:
            for _ in itertools.islice(made.generate(), 500):
                time.sleep(0.01)
            coordinator = Path(f"/proc/{made.statistics().pid}/fd")
            (segment,) = (fd for fd in coordinator.iterdir() if "-buckets" in os.readlink(fd))
            figures[f"n_readers={n_readers}"] = segment.stat().st_blocks * 512 / 2**20
    return figures


def kernels():
    """Rows a second with the compiled kernels and without. Workers follow the environment."""
    figures = {}
    for name, batch_size in [("table", 2048), ("table-chunked", 2048), ("images", 256)]:
        rates = {"1": [], "0": []}
        for _, (setting, of_setting) in itertools.product(range(3), rates.items()):
            with mock.patch.dict(os.environ, DATAPROVIDER_COMPILED=setting):
                with provider(name, batch_size, shuffle_window="64MiB") as made:
                    of_setting.append(harness.steady_rate(made))
        figures[name] = dict(
            compiled=statistics.median(rates["1"]), plain=statistics.median(rates["0"])
        )
    return figures


if __name__ == "__main__":
    harness.main(
        "overheads",
        ready_batch,
        first_batch,
        resume,
        ten_times_the_rows,
        cpu_by_role,
        buckets_behind_a_step,
        kernels,
    )
