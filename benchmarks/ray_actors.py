"""`provider.ray()`, on a cluster of this one machine."""

import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import dataprovider as dp
from benchmarks import data, harness

WAIT = 0.05


@contextlib.contextmanager
def _cluster():
    with tempfile.TemporaryDirectory() as home:
        # Without a cluster config, Ray asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        on_loopback = dict(
            HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        with mock.patch.dict(os.environ, on_loopback):
            import ray

            ray.init(
                address="local", num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1"
            )
            try:
                yield
            finally:
                ray.shutdown()


def _measure(name, batch_size, n_actors, seconds):
    def wait(batch):
        time.sleep(seconds)
        return {"x": batch["x"], "pid": os.getpid()}

    provider = dp.DataProvider(
        dp.H5Source(data.paths(name), "x"), batch_size=batch_size, process_function=wait
    )
    with provider.ray(n_actors) as handle:
        stream, at_work = handle.generate(), set()
        while len(at_work) < n_actors:
            at_work.add(int(next(stream).pid))
        harness.drain(itertools.islice(stream, 4 * n_actors))
        started, cpu, count = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - started < 5:
            count += bool(next(stream))
        rate, cpu = count / (time.perf_counter() - started), (time.process_time() - cpu) / count
    return dict(batches_per_second=rate, trainer_ms_per_batch=1e3 * cpu)


def scaling():
    """A function that waits.

    With the images, passing batches on can use up the cores of a small machine.
    """
    figures = {}
    for (name, size), count in itertools.product([("table", 256), ("images", 64)], (1, 2, 4, 8)):
        run = _measure(name, size, count, WAIT)
        figures[f"{name}, {size}, {count} actors"] = run["batches_per_second"] * WAIT / count
    return dict(share_of_linear=figures)


def trainer():
    """With a function that costs nothing.

    One core of the trainer's is used up at `limit` batches a second.
    """
    sizes = [("table", 256), ("images", 64), ("images", 256)]
    runs = {f"{name}, {size}": _measure(name, size, 2, 0) for name, size in sizes}
    return {name: run | dict(limit=1e3 / run["trainer_ms_per_batch"]) for name, run in runs.items()}


if __name__ == "__main__":
    with _cluster():
        harness.main("ray_actors", scaling, trainer)
