"""Files behind a URL, on the link that `distant` imitates."""

import functools
import os
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import h5py

import dataprovider as dp
from benchmarks import data, distant, harness

SMALL_WINDOW = "64MiB"


def _served():
    return distant.storage(data.FOLDER)


def _url(root, path):
    return f"{root}/{path.relative_to(data.FOLDER)}"


def link():
    """Images beyond the shuffle window, so that every epoch fetches them all.

    With gzip, the CPU may be the limit.
    """
    return {name: _link(name) for name in ("images", "images-gzip")}


def _link(name):
    (path,), figures = data.paths(name), {}
    data.warm([path])
    options = dict(batch_size=256, shuffle_window=SMALL_WINDOW)
    limit = data.IMAGES[0] * distant.LINK_RATE / path.stat().st_size
    with _served() as (root, sent):
        with dp.DataProvider(dp.H5Source(_url(root, path), "x"), **options) as provider:
            figures["rows_per_second"] = rate = harness.steady_rate(provider, 10)
            figures["share_of_link"], figures["megabytes"] = (
                rate / limit,
                harness.megabytes(provider),
            )
            figures["bytes_over_needed"] = sent.value / (provider.epoch * path.stat().st_size)
        with tempfile.TemporaryDirectory() as folder:
            for run in ("filling the disk cache", "from the disk cache"):
                before, started = sent.value, time.perf_counter()
                with dp.DataProvider(
                    dp.H5Source(_url(root, path), "x"), disk_cache=folder, **options
                ) as provider:
                    rate = harness.drain(provider) / (time.perf_counter() - started)
                figures[run] = dict(
                    rows_per_second=rate, megabytes_fetched=(sent.value - before) / harness.MB
                )
    with dp.DataProvider(dp.H5Source(path, "x"), **options) as provider:
        rate = harness.steady_rate(provider)
        return figures | {
            "a local file": dict(rows_per_second=rate, megabytes=harness.megabytes(provider))
        }


def small_split():
    """The bytes that one epoch of a tenth of the rows fetches, as a share of the file."""
    figures = {}
    for name in ("images", "images-gzip"):
        (path,) = data.paths(name)
        with _served() as (root, sent):
            source = dp.H5Source(_url(root, path), "x", split=(0, 0.1))
            with dp.DataProvider(source, batch_size=256) as provider:
                harness.drain(provider)
            figures[name] = sent.value / path.stat().st_size
    return figures


@functools.cache
def _remote_dataset(url, library, pid):
    import fsspec
    import remfile

    file = (
        remfile.File(url)
        if library == "remfile"
        else fsspec.open(url, cache_type="blockcache", block_size=1 << 16)
    )
    return h5py.File(file if library == "remfile" else file.open())["x"]


class Rows:
    def __init__(self, url, library):
        self.url, self.library = url, library

    def __len__(self):
        return data.IMAGES[0]

    def __getitem__(self, row):
        return _remote_dataset(self.url, self.library, os.getpid())[row]


def _download(url, size, target):
    def piece(start):
        request = urllib.request.Request(
            url, headers={"Range": f"bytes={start}-{min(size, start + (8 << 20)) - 1}"}
        )
        with urllib.request.urlopen(request) as answer:
            os.pwrite(target.fileno(), answer.read(), start)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(piece, range(0, size, 8 << 20)))


def other_ways():
    """Rows a second of DataLoaders with 16 workers, and the seconds to a first batch and a first
    epoch.
    """
    from torch.utils.data import DataLoader

    (path,), figures = data.paths("images-gzip"), {}
    with _served() as (root, _), tempfile.NamedTemporaryFile(suffix=".h5") as copy:
        url = _url(root, path)
        for library in ("fsspec", "remfile"):
            times = []
            for _ in DataLoader(Rows(url, library), batch_size=4, shuffle=True, num_workers=16):
                times.append(time.perf_counter())
                if times[-1] - times[0] > 30:
                    break
            # by then it has seen most of the chunk index
            later = [each for each in times if each > times[0] + 15]
            figures[f"h5py over {library}"] = 4 * (len(later) - 1) / (later[-1] - later[0])
        for name in ("streaming", "downloading first"):
            with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
                started = time.perf_counter()
                if name != "streaming":
                    _download(url, path.stat().st_size, copy)
                source = dp.H5Source(url if name == "streaming" else copy.name, "x")
                with dp.DataProvider(
                    source, batch_size=256, shuffle_window=SMALL_WINDOW
                ) as provider:
                    times = [time.perf_counter() - started for _ in provider]
            figures[name] = dict(first_batch=times[0], first_epoch=times[-1])
    return figures


def _first_batch(source, sent, **options):
    before, started = sent.value, time.perf_counter()
    with dp.DataProvider(source, batch_size=256, **options) as provider:
        next(iter(provider))
        return dict(
            seconds=time.perf_counter() - started,
            megabytes_fetched=(sent.value - before) / harness.MB,
        )


def many_chunks():
    """The first batch of 200,000 gzip chunks of 4 KiB, each time without the scan cache."""

    def write(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            x = file.create_dataset("x", (200_000, 1024), "f4", chunks=(1, 1024), **data.GZIP)
            for start in range(0, len(x), 10_000):
                x[start : start + 10_000] = data.rows(start, 10_000, (1024,))

    path, figures = data.made("200000-chunks", write) / "a.h5", {}
    with _served() as (root, sent):
        for window in (SMALL_WINDOW, "auto"):
            with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
                figures[window] = _first_batch(
                    dp.H5Source(_url(root, path), "x"), sent, shuffle_window=window
                )
    return figures | dict(seconds_of_the_link_for_the_file=path.stat().st_size / distant.LINK_RATE)


def many_files():
    paths = data.paths("table-1000-files")
    with _served() as (root, sent), tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        source = dp.H5Source([_url(root, path) for path in paths], "x")
        return {
            name: _first_batch(source, sent, shuffle_window="16MiB")
            for name in ("first start", "second start")
        }


if __name__ == "__main__":
    harness.main("remote", link, small_split, other_ways, many_chunks, many_files)
