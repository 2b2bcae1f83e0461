"""What the pipeline itself costs: latency, the coordinator's and fillers' CPU, and the choices of
"auto".
"""

import itertools
import statistics
import subprocess
import sys
import time
from collections import Counter

import dataprovider as dp
from benchmarks import data, harness, peers
from benchmarks.workloads import Workload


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
    """Seconds in a fresh interpreter, for a small file."""
    code = (
        "from time import perf_counter as now; "
        "a = now(); import sys, dataprovider as dp; b = now();"
        "next(iter(dp.DataProvider([[sys.argv[1], 'x']], batch_size=10))); print(b - a, now() - b)"
    )
    runs = [
        subprocess.check_output([sys.executable, "-c", code, *data.paths("tiny")]).split()
        for _ in range(7)
    ]
    return {
        name: statistics.median(float(run[at]) for run in runs)
        for at, name in enumerate(["import", "first batch"])
    }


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
    be with a core each. Buckets have the sizes, in MiB, that they grow to with 24 GiB of memory and
    with 80 GiB or more.
    """
    figures = {}
    for name, (files, batch_size, window, sizes) in {
        "table": ("table", 2048, "auto", (40, 128)),
        "images": ("images", 256, "auto", (40, 128)),
        "gzip images, cached": ("images-gzip", 256, "auto", (40, 128)),
        "gzip images, beyond the cache": ("images-gzip", 256, "128MiB", (40, 128)),
        "gzip table, beyond the cache": ("table-gzip", 2048, "64MiB", (8,)),
    }.items():
        options = dict(shuffle_window=window, epoch_size=10**10)
        with provider(files, batch_size, n_readers=2, **options) as made:
            batch_bytes = made[0].x.nbytes
            _drain_for(made, 4)
            reader = _cpu(made, 4)["reader"]["ns_per_row"]
        figures[name] = dict(reader_ns_per_row=reader)
        for size in sizes:
            buckets = dict(
                read_multiplier=(size << 20) // batch_bytes, n_buckets=min(76, 3072 // size)
            )
            with provider(files, batch_size, n_readers=64, **buckets, **options) as made:
                # until each has its memory
                while made.statistics().buckets_filled < 2 * buckets["n_buckets"]:
                    _drain_for(made, 2)
                _drain_for(made, 2)
                costs, n_fillers = _cpu(made, 4), made.statistics().n_fillers
            figures[name][f"{size} MiB"] = {
                role: dict(
                    processes=count,
                    **costs[role],
                    readers_fed=count * reader / costs[role]["ns_per_row"],
                )
                for role, count in [("coordinator", 1), ("filler", n_fillers)]
            }
    return figures


def drivers():
    """The table's rows a second with each comm driver."""
    names = "queue", "zmq"
    return dict(
        zip(
            names,
            _median_rates([("table", dict(comm_driver=n)) for n in names], 2048, 3, 1),
            strict=True,
        )
    )


def automatic_options():
    """The rate with "auto" over that of the best hand-set value, changing one option at a time.

    The best of many noisy figures is too high, so the sweep's winner and "auto" are then timed
    afresh.
    """
    figures = {}
    for name, batch_size, multipliers in [
        ("table", 2048, (4, 8, 32, 128)),
        ("images", 256, (1, 2, 8)),
    ]:
        sweep = dict(
            n_readers=(1, 3, 4), n_fillers=(2,), n_buckets=(4, 6, 16), read_multiplier=multipliers
        )
        settings = [{option: value} for option, values in sweep.items() for value in values]
        rates = _median_rates(
            [(name, options) for options in settings], batch_size, runs=1, seconds=0.7
        )
        best = settings[rates.index(max(rates))]
        automatic, by_hand = _median_rates(
            [(name, {}), (name, best)], batch_size, runs=7, seconds=0.5
        )
        figures[name] = dict(share_of_best=automatic / by_hand, best=str(best))
    return figures


def training_step():
    """The share of time spent waiting for gzip images, when a step takes 5 ms on an accelerator."""
    figures = {}
    for batch_size in (32, 256):
        workload = Workload("images-gzip", batch_size)
        for name, make in [("dataprovider", peers.provider), ("DataLoader", peers.loader_by_row)]:
            epoch, shares = make(workload, 2), []
            for number in range(2):
                started, stepping = time.perf_counter(), 0
                for _ in epoch(number):
                    stepping -= time.perf_counter()
                    time.sleep(0.005)
                    stepping += time.perf_counter()
                shares.append(1 - stepping / (time.perf_counter() - started))
            figures[f"{name}, batches of {batch_size}"] = dict(first=shares[0], later=shares[1])
    return figures


if __name__ == "__main__":
    harness.main(
        "overheads",
        ready_batch,
        first_batch,
        resume,
        ten_times_the_rows,
        cpu_by_role,
        drivers,
        automatic_options,
        training_step,
    )
