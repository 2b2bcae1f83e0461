"""A reader keeps each large constant once.

It must never give one constant in the place of another.
"""

import h5py
import numpy as np

import dataprovider as dp
from dataprovider.samples.origins import read as origins
from tests.support import everything, write

GZIP = dict(compression="gzip")
GRID = np.arange(128 * 128).reshape(128, 128).astype("i2")


def constant(name, **options):
    return dp.Field(name, sample_axis=None, **options)


def test_constants_of_other_files_and_names_differ(tmp_path):
    for number in range(2):
        write(tmp_path / f"{number}.h5", GZIP, step=np.arange(2), a=GRID + number, b=-GRID - number)
    batch = everything(dp.H5Source(tmp_path, ["step", constant("a"), constant("b")]))
    assert np.array_equal(batch.a, [GRID, GRID, GRID + 1, GRID + 1]) and np.array_equal(
        batch.b, -batch.a
    )


def test_other_columns_and_types_of_one_constant_differ(tmp_path):
    path = write(tmp_path / "a.h5", GZIP, step=np.arange(2), c=np.stack([GRID, GRID + 1, GRID + 2]))
    sources = [dp.H5Source(path, ["step", constant("c", columns=[column])]) for column in range(2)]
    assert np.array_equal(everything(sources).c[::2, 0], [GRID, GRID + 1])
    with h5py.File(path, "a") as file:
        file["c"].attrs["scale_factor"] = 0.1
    fields = {dtype: constant("c", unpack=True, dtype=dtype) for dtype in ("f4", "f8")}
    batch = everything(dp.H5Source(path, {"step": "step"} | fields))
    assert np.array_equal(batch.f8[0, 0], GRID * 0.1) and np.array_equal(
        batch.f4, batch.f8.astype("f4")
    )


def test_links_to_one_file_give_their_own_constant_and_share_an_equal_one(tmp_path, monkeypatch):
    write(tmp_path / "maps.hdf", GZIP, north=GRID, south=-GRID)
    for number, name in enumerate(["north", "south", "north"]):
        with h5py.File(write(tmp_path / f"{number}.h5", step=np.arange(2)), "a") as file:
            file["north"] = h5py.ExternalLink("maps.hdf", name)
    asked, read_kept = [], origins.read_kept
    monkeypatch.setattr(
        origins, "read_kept", lambda *given: asked.append(given[1]) or read_kept(*given)
    )
    batch = everything(dp.H5Source(tmp_path / "*.h5", ["step", constant("north")]))
    assert np.array_equal(batch.north[::2], [GRID, -GRID, GRID])
    assert sum(origin.repeated for origin in asked) == 2
