"""Plain h5py on a user's data, as most loaders use it: one shuffled row at a time."""

import time
from collections.abc import Sequence

import numpy as np

from dataprovider.files.maps import FileMaps
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import boxes
from dataprovider.sources.hdf5.source import H5Source

_FILES = 8  # of each source; they are opened beforehand, which favours h5py


def rate(sources: Sequence[H5Source], seconds: float) -> tuple[int, int, float] | None:
    """Rows, bytes and seconds."""
    files = OpenFiles(FileMaps())
    parts = [
        (
            part.n_rows,
            [
                (boxes.dataset_of(files, each.dataset), each.axis)
                for each in files.origins(part.key).values()
                if each.dataset
            ],
        )
        for source in sources[:_FILES]
        for item in source.locate()[:_FILES]
        for piece in source.divide(item)[:1]
        for part in source.scan(piece)
        if part.n_rows
    ]
    rng, rows, nbytes, started = np.random.default_rng(0), 0, 0, time.perf_counter()
    while parts:
        for part, place in zip(rng.integers(len(parts), size=256).tolist(), rng.random(256).tolist(), strict=True):
            n_rows, datasets = parts[part]
            for dataset, axis in datasets:
                index = () if axis is None else (*[slice(None)] * axis, int(place * n_rows))
                nbytes += np.asarray(dataset[index[0] if axis == 0 else index]).nbytes
            rows += 1
            if (elapsed := time.perf_counter() - started) > seconds:
                return rows, nbytes, elapsed
    return None
