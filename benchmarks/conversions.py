"""The data of `benchmarks.converted`: each kind as an HDF5 file, and how dataprovider reads it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import h5py
import imagecodecs
import numpy as np

import dataprovider as dp
from benchmarks import data

N_PICTURES = 6000
N_CELLS = 40_000
N_GENES = 20_000
N_SEQUENCES = 100_000
SEQUENCE = 2048


class Sparse(NamedTuple):
    """A batch of sparse rows, end to end."""

    values: np.ndarray
    indices: np.ndarray
    lengths: np.ndarray


def n_rows_of(batch):
    return len(batch.lengths if isinstance(batch, Sparse) else batch)


def last_row_of(batch):
    """Return the bytes of a batch's last row, which is made dense."""
    if not isinstance(batch, Sparse):
        return batch[-1].tobytes()
    row = np.zeros(N_GENES, "f4")
    start = len(batch.values) - batch.lengths[-1]
    row[batch.indices[start:]] = batch.values[start:]
    return row.tobytes()


def decode_and_crop(pictures):
    out = np.empty((len(pictures), 224, 224, 3), "u1")
    for picture, target in zip(pictures, out, strict=True):
        target[...] = imagecodecs.jpeg8_decode(picture)[16:240, 16:240]
    return out


def _process_pictures(batch):
    return {"x": decode_and_crop(batch["x"])}


def _write_pictures(folder):
    rng = np.random.default_rng(0)
    with h5py.File(folder / "a.h5", "w") as file:
        x = file.create_dataset("x", (N_PICTURES,), h5py.vlen_dtype("u1"))
        for start in range(0, N_PICTURES, 100):
            pictures = data.rows(start, 100, (256, 256, 3)) + rng.integers(
                0, 14, (256, 256, 1), "u1"
            )
            for row, picture in enumerate(pictures, start):
                x[row] = np.frombuffer(imagecodecs.jpeg8_encode(picture, level=90), "u1")


def _write_cells(folder):
    """AnnData writes the file, with the gzip that most published ones have."""
    import anndata
    import scipy.sparse

    rng = np.random.default_rng(0)
    bands = []
    for _ in range(N_CELLS // 1000):
        bands.append(scipy.sparse.csr_matrix(rng.poisson(0.08, (1000, N_GENES)).astype("f4")))
    cells = anndata.AnnData(scipy.sparse.vstack(bands, "csr"))
    cells.write_h5ad(folder / "a.h5ad", compression="gzip")


def _write_tokens(folder):
    tokens = np.random.default_rng(0).integers(0, 50_000, N_SEQUENCES * SEQUENCE, "u2")
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"] = tokens


def _made(name, write):
    (path,) = data.made(name, write).iterdir()
    return path


@dataclass(frozen=True)
class Workload:
    """One kind of data. `kind` is "rows", "pictures" or "cells"."""

    make_file: Callable
    kind: str
    n_rows: int
    batch_size: int
    field: dp.Field
    stride: int = 1
    is_compressed: bool = False
    is_made_dense: bool = False
    small_window: str = "64MiB"

    @property
    def path(self):
        return self.make_file()

    def stored(self):
        """Return all samples as h5py reads them: an array, a list of pictures, or a matrix."""
        if self.kind == "cells":
            import anndata

            return anndata.read_h5ad(self.path).X
        with h5py.File(self.path) as file:
            values = file["x"][()]
        if self.kind == "pictures":
            return list(values)
        return values.reshape(self.n_rows, *(values.shape[1:] or [-1]))

    def hashes(self):
        """Return the hash of every sample, as `last_row_of` would give it."""
        stored = self.stored()
        if self.kind == "cells":
            return {hash(row.toarray().tobytes()) for row in stored}
        if self.kind == "pictures":
            return {hash(decode_and_crop([picture]).tobytes()) for picture in stored}
        return {hash(row.tobytes()) for row in stored}

    def batches(self, **options):
        """Yield dataprovider's batches without end."""
        if self.kind == "pictures":
            options["process_function"] = _process_pictures
        source = dp.H5Source(self.path, {"x": self.field}, stride=self.stride)
        with dp.DataProvider(source, batch_size=self.batch_size, **options) as provider:
            for batch in provider.generate():
                if "x_indices" in batch:
                    yield Sparse(batch.x, batch.x_indices, batch.x_length)
                else:
                    yield batch.x


def _rows(name, batch_size, **options):
    n_rows = data.SETS[name][0][0]
    return Workload(
        lambda: data.paths(name)[0], "rows", n_rows, batch_size, dp.Field("x"), **options
    )


_cells = functools.partial(_made, "cells", _write_cells)
WORKLOADS = {
    "table": _rows("table", 2048),
    "images": _rows("images", 256),
    "gzip images": _rows("images-gzip", 256, is_compressed=True),
    "JPEGs": Workload(
        functools.partial(_made, "pictures", _write_pictures),
        "pictures",
        N_PICTURES,
        128,
        dp.Field("x", ragged="list"),
        small_window="16MiB",
    ),
    "sparse cells": Workload(
        _cells, "cells", N_CELLS, 256, dp.Field("X", ragged="concat"), is_compressed=True
    ),
    "cells, made dense": Workload(
        _cells, "cells", N_CELLS, 256, dp.Field("X"), is_compressed=True, is_made_dense=True
    ),
    "token windows": Workload(
        functools.partial(_made, "tokens", _write_tokens),
        "rows",
        N_SEQUENCES,
        64,
        dp.Field("x", window=SEQUENCE),
        stride=SEQUENCE,
    ),
}
