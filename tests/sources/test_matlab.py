"""MATLAB 7.3 files that hdf5storage wrote, against what it reads."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything, write

hdf5storage = pytest.importorskip("hdf5storage")


def saved(path, **variables):
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)
    return hdf5storage.loadmat(str(path))


@pytest.mark.parametrize("empty_shape", [(0, 3), (0, 0)])
@pytest.mark.parametrize("dtype", ["f8", "f4", "u8"])
def test_an_empty_array_has_no_rows(tmp_path, empty_shape, dtype):
    saved(tmp_path / "0.mat", X=np.zeros(empty_shape, dtype), y=np.zeros((0, 1)))
    read = saved(tmp_path / "1.mat", X=np.arange(6, dtype=dtype).reshape(2, 3), y=np.ones((2, 1)))
    source = dp.H5Source(
        tmp_path, dp.Field("X", sample_axis=-1), label=dp.Field("y", sample_axis=-1)
    )
    np.testing.assert_array_equal(everything(source).X, read["X"], strict=True)


def test_an_empty_array_is_a_sample_without_values(tmp_path):
    boxes = [np.ones((2, 4), "f4"), np.zeros((0, 4), "f4"), np.full((1, 4), 7, "f4")]
    read = saved(
        tmp_path / "a.mat", **{f"image{number}": {"boxes": box} for number, box in enumerate(boxes)}
    )
    field = dp.Field("boxes", sample_axis=None, ragged="pad")
    batch = everything(dp.H5Source(tmp_path / "a.mat", field, groups="image*"))
    assert batch.boxes.dtype == "f4"
    for number, (row, shape) in enumerate(zip(batch.boxes, batch.boxes_length, strict=True)):
        assert np.array_equal(
            row[: shape[0], : shape[1]].T, read[f"image{number}"]["boxes"].reshape(-1, 4)
        )


def test_an_empty_array_among_groups_of_the_same_stored_form(tmp_path):
    path = write(tmp_path / "a.mat", **{f"run{n}/ids": np.array([n, 0], "u8") for n in range(3)})
    with h5py.File(path, "a") as file:
        file["run2/ids"].attrs.update(MATLAB_empty=1, MATLAB_class=np.bytes_("uint64"))
    assert everything(dp.H5Source(path, "ids", groups="run*")).ids.tolist() == [0, 0, 1, 0]


def test_the_config_passes_over_empty_arrays(tmp_path, suggested):
    saved(tmp_path / "0.mat", X=np.zeros((0, 3)), y=np.zeros((0, 1)), unused=np.zeros((0, 0)))
    read = saved(
        tmp_path / "1.mat",
        X=np.arange(15.0).reshape(5, 3),
        y=np.ones((5, 1)),
        unused=np.zeros((0, 0)),
    )
    _, batch = suggested(tmp_path)
    assert list(batch.keys()) == ["X", "y"] and np.array_equal(batch.X, read["X"])


def test_a_cell_array_is_refused_as_references(tmp_path, suggested):
    saved(tmp_path / "a.mat", c=np.array([np.ones(2), np.ones(3)], object))
    with pytest.raises(dp.DataError, match=r"holds object references.*cell arrays"):
        everything(dp.H5Source(tmp_path / "a.mat", dp.Field("c", sample_axis=0)))
    assert "No dataset has rows" in suggested(tmp_path / "a.mat")[0]
