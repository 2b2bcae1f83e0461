"""Sparse cells, patches and netCDF windows, each beside its field's own tools on the same file.

Samples a second.
"""

import itertools
import tempfile
from pathlib import Path

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import harness
from benchmarks.harness import in_loaders, side_by_side


def cells():
    """100,000 cells of 2,000 genes, 5% filled, with gzip, in dense batches of 256."""
    import anndata
    import scipy.sparse
    from scdataset import BlockShuffling, scDataset

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        x = scipy.sparse.random(
            100_000, 2000, 0.05, "csr", "f4", rng, lambda n: 1 + rng.poisson(1, n)
        )
        anndata.AnnData(x).write_h5ad(path := Path(folder, "cells.h5ad"), compression="gzip")
        backed = anndata.read_h5ad(path, backed="r")

        def by_batch():
            return (
                backed.X[np.sort(rows)].toarray()
                for rows in np.array_split(rng.permutation(x.shape[0]), 390)
            )

        blocks = scDataset(
            backed,
            BlockShuffling(block_size=64),
            batch_size=256,
            fetch_factor=64,
            fetch_callback=lambda cells, rows: cells.X[rows],
            batch_transform=lambda batch: batch.toarray(),
        )
        peers = {"AnnData, backed": by_batch} | in_loaders("scDataset", blocks, batch_size=None)
        return side_by_side(dp.H5Source(path, "X"), dict(batch_size=256), peers)


class Slices:
    def __init__(self, path, side, stride):
        self.path, self.side, self.dataset = path, side, None
        with h5py.File(path) as file:
            self.corners = list(
                itertools.product(*(range(0, n - side + 1, stride) for n in file["raw"].shape))
            )

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, index):
        self.dataset = h5py.File(self.path)["raw"] if self.dataset is None else self.dataset
        return self.dataset[tuple(slice(start, start + self.side) for start in self.corners[index])]


def patches():
    """Patches of 64^3 at half overlap, from a volume of 384^3 int16 in gzip chunks of 64^3, in
    batches of 8.
    """
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "scan.h5"), "w") as file:
            volume = np.random.default_rng(0).integers(64, size=(384,) * 3, dtype="i2")
            file.create_dataset("raw", data=volume, chunks=(64,) * 3, compression="gzip")
        source = dp.H5Source(path, dp.Field("raw", sample_axis=(0, 1, 2), window=64), stride=32)
        peers = in_loaders("h5py slices", Slices(path, 64, 32), batch_size=8, shuffle=True)
        return side_by_side(source, dict(batch_size=8), peers)


class Windows:
    def __init__(self, path):
        self.path, self.windows = path, None

    def __len__(self):
        return 4000 - 3

    def __getitem__(self, index):
        import xarray
        import xbatcher

        if self.windows is None:
            variable = xarray.open_dataset(self.path).t2m
            self.windows = xbatcher.BatchGenerator(
                variable, {"time": 4, "y": 64, "x": 128}, {"time": 3}
            )
        return self.windows[index].to_numpy().astype("f4")


def netcdf():
    """Windows of four steps from 4,000 packed fields of 64 x 128, with gzip and a chunk for each,
    in batches of 32.
    """
    import xarray

    with tempfile.TemporaryDirectory() as folder:
        kelvin = np.random.default_rng(0).normal(280, 5, (4000, 64, 128))
        packing = dict(
            dtype="i2",
            scale_factor=0.1,
            add_offset=280,
            _FillValue=-32767,
            zlib=True,
            chunksizes=(1, 64, 128),
        )
        dataset = xarray.Dataset({"t2m": (("time", "y", "x"), kelvin)})
        dataset.to_netcdf(path := Path(folder, "t2m.nc"), encoding={"t2m": packing})
        peers = in_loaders("xbatcher", Windows(path), batch_size=32, shuffle=True)
        return side_by_side(
            dp.H5Source(path, dp.Field("t2m", window=4, unpack=True)), dict(batch_size=32), peers
        )


if __name__ == "__main__":
    harness.main("shapes", cells, patches, netcdf)
