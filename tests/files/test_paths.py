"""A path means what the system takes it to mean."""

import os

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything, write


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_file_with_several_names_counts_once():
    os.makedirs("data/run")
    write("data/run/a.h5", x=np.arange(5)), np.save("data/run/a.npy", np.arange(5))
    os.symlink("run", "data/latest"), os.link("data/run/a.h5", "data/b.h5")
    for source in (
        dp.H5Source(["data/**/*.h5", "data/run/../run/a.h5"], "x"),
        dp.ArraySource({"x": "data/*/*.npy"}),
    ):
        assert everything(source).x.tolist() == list(range(5))


def test_files_may_share_a_parallel_file_through_links():
    write("labels.h5", y=[7])
    for number in range(2):
        write(f"x{number}.h5", x=[number]), os.symlink("labels.h5", f"y{number}.h5")
    batch = everything(dp.H5Source("x?.h5", ["x", dp.Field("y", file="y?.h5")]))
    assert (batch.x.tolist(), batch.y.tolist()) == ([0, 1], [7, 7])


def test_a_soft_link_to_another_match_counts_once():
    path = write("a.h5", **{"runs/first/x": [1], "other/x": [2]})
    with h5py.File(path, "a") as file:
        file["runs/latest"], file["runs/more"] = h5py.SoftLink("first"), h5py.SoftLink("/other")
    assert everything(dp.H5Source(path, "x", groups="runs/*")).x.tolist() == [1, 2]


@pytest.mark.parametrize("virtual", [False, True])
def test_dots_under_a_symlinked_folder(virtual):
    for folder in ("scratch/index", "scratch/raw", "home/raw"):
        os.makedirs(folder)
    os.symlink(os.path.abspath("scratch/index"), "home/index")
    write("scratch/raw/a.h5", x=[1, 2]), write("home/raw/a.h5", x=[8, 9])
    with h5py.File("scratch/index/m.h5", "w") as file:
        if virtual:
            layout = h5py.VirtualLayout((2,), "i8")
            layout[:] = h5py.VirtualSource("../raw/a.h5", "x", (2,))
            file.create_virtual_dataset("x", layout)
        else:
            file["x"] = h5py.ExternalLink("../raw/a.h5", "x")
    assert everything(dp.H5Source("home/index/m.h5", "x")).x.tolist() == [1, 2]


def test_a_folder_includes_files_behind_a_user_block():
    for size in (0, 512):
        with h5py.File(f"{size}.dat", "w", userblock_size=size) as file:
            file["x"] = [size]
    assert everything(dp.H5Source(".", "x")).x.tolist() == [0, 512]
