"""The generated data.

In every data set `x` holds the rows, and the first eight bytes of a row are its number.
"""

import os
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np

FOLDER = Path(
    os.environ.get(
        "DATAPROVIDER_BENCH_DATA", Path(tempfile.gettempdir()) / "dataprovider-benchmarks"
    )
)
TABLE, IMAGES = (2_000_000, 32), (24_000, 96, 96, 3)
GZIP = dict(compression="gzip", compression_opts=1)
SETS = {  # name: (shape, files, how it is stored)
    "tiny": ((100, 32), 1, {}),
    "table": (TABLE, 1, {}),
    "table-tenth": ((TABLE[0] // 10, 32), 1, {}),
    "table-tenfold": ((TABLE[0] * 10, 32), 1, {}),
    "table-gzip": (TABLE, 1, GZIP | dict(chunks=(31_250, 1))),
    "table-1000-files": (TABLE, 1000, {}),
    "table-3-files": (TABLE, 3, {}),
    "images": (IMAGES, 1, {}),
    "images-gzip": (IMAGES, 1, GZIP | dict(chunks=(1, 96, 96, 3))),
    "images-tiled": (IMAGES, 1, GZIP | dict(chunks=(750, 12, 12, 1))),
    "table-chunked": (TABLE, 1, dict(chunks=(1000, 32))),
}


def rows(start, count, shape):
    """Tables are rounded normal noise, and images are smooth with a little noise; both compress
    about twofold.
    """
    rng = np.random.default_rng(start)
    if len(shape) == 1:
        values = rng.standard_normal((count, *shape), "f4").round(2)
    else:
        coarse = (
            rng.integers(0, 240, (count, shape[0] // 8, shape[1] // 8, 1), "u1")
            .repeat(8, 1)
            .repeat(8, 2)
        )
        values = coarse + (rng.integers(0, 256, (count, *shape), "u1") > 200)
    values.reshape(count, -1).view("u1")[:, :8] = np.arange(start, start + count)[:, None].view(
        "u1"
    )
    return values


def numbers(batch):
    flat = np.asarray(batch).reshape(len(batch), -1).view("u1")
    return np.ascontiguousarray(flat[:, :8]).view("i8").ravel()


def made(name, write):
    """A folder that `write` fills on first use."""
    if not (folder := FOLDER / name).exists():
        shutil.rmtree(partial := FOLDER / f"{name}.partial", ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def paths(name):
    (total, *shape), n_files, options = SETS[name]

    def write(folder):
        edges, step = (
            np.linspace(0, total, n_files + 1).astype(int),
            125_000 if len(shape) == 1 else 1500,
        )
        for number in range(n_files):
            first, count = int(edges[number]), int(edges[number + 1] - edges[number])
            with h5py.File(folder / f"{number:04}.h5", "w") as file:
                x = file.create_dataset(
                    "x", (count, *shape), "f4" if len(shape) == 1 else "u1", **options
                )
                for start in range(0, count, step):
                    x[start : start + step] = rows(first + start, min(step, count - start), shape)

    return sorted(made(name, write).iterdir())


def warm(files):
    buffer = bytearray(8 << 20)
    for path in files:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(files):
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def augment(x):
    """A costly transform: to floats, a few passes of arithmetic, and back.

    It keeps each row's number.
    """
    values = x.astype("f4") / 255
    result = (np.sqrt(np.exp(-values) * values) * 255).astype("u1")
    result.reshape(len(x), -1)[:, :8] = x.reshape(len(x), -1)[:, :8]
    return result


def process(batch):
    return {"x": augment(batch["x"])}
