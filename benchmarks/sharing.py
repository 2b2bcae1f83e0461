"""What several jobs, and several ranks, cost beside one."""

import multiprocessing

import dataprovider as dp
from benchmarks import data, harness
from dataprovider import service
from dataprovider.cli.footprint import footprint

NAME = "benchmark-sharing"


def job(barrier):
    with dp.connect(NAME) as handle:
        barrier.wait()
        harness.drain(handle)
        barrier.wait()
        barrier.wait()


def serve_to(n_jobs):
    source = dp.H5Source(data.paths("images"), "x")
    provider = dp.DataProvider(source, batch_size=64, process_function=data.process)
    dp.connect(NAME, start=provider).close()
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(n_jobs + 1)
    jobs = [context.Process(target=job, args=(barrier,)) for _ in range(n_jobs)]
    for each in jobs:
        each.start()
    barrier.wait()
    barrier.wait()
    workers = service.status(NAME).workers
    pids = [worker.pid for worker in workers]
    # Shared pages are divided among all who map them, so the jobs' part of the buckets is added
    # back.
    memory = footprint(pids) + sum(shared_bytes(each.pid) for each in jobs)
    barrier.wait()
    for each in jobs:
        each.join()
    service.stop(NAME)
    return dict(
        cpu_seconds=sum(worker.cpu_seconds for worker in workers), megabytes=memory / harness.MB
    )


def shared_bytes(pid):
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return next(1024 * int(line.split()[1]) for line in file if line.startswith("Pss_Shmem"))


def four_jobs():
    """The service's CPU and memory for one epoch with a costly process_function."""
    data.warm(data.paths("images"))
    one, four = serve_to(1), serve_to(4)
    return dict(one=one, four=four, ratio={key: four[key] / one[key] for key in one})


def eight_ranks():
    """Rows that each rank decodes, over its share, on compressed data of ten windows."""
    source, window, ratios = (
        dp.H5Source(data.paths("images-gzip"), "x"),
        24_000 * 96 * 96 * 3 // 10,
        [],
    )
    for rank in range(8):
        options = dict(
            batch_size=64, shuffle_window=window, rank=rank, world_size=8, max_batches=3 * 47
        )
        with dp.DataProvider(source, **options) as provider:
            rows = harness.drain(provider.generate())
            ratios.append(provider.statistics().rows_decoded / rows)
    return dict(epochs=3, worst=max(ratios), best=min(ratios))


if __name__ == "__main__":
    harness.main("sharing", four_jobs, eight_ranks)
