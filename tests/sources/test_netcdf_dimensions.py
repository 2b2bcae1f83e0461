"""netCDF variables that differ from the HDF5 dataset of their name, against what netCDF4 reads."""

import re

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import dataprovider as dp
from dataprovider.cli import main
from tests.support import everything, joined

netCDF4 = pytest.importorskip("netCDF4")


def read(path, name):
    with netCDF4.Dataset(path) as file:
        return file[name][:].astype("f8").filled(np.nan)


def with_names_of_dimensions(path, group="/"):
    with netCDF4.Dataset(path, "w") as file:
        inner = file.createGroup(group)
        for name, length in {"time": 3, "depth": 3, "count": 2, "level": 6}.items():
            inner.createDimension(name, length)
        depth = inner.createVariable("depth", "f4", ("time",))
        depth[:] = [10, 20, 30]
        depth.units = "m"
        inner.createVariable("count", "i4", ("time",))[:] = [1, 3, 2]
        inner.createVariable("salt", "f4", ("level",))[:] = np.arange(6)
    return path


@pytest.mark.parametrize("group", ["/", "cast"])
def test_a_variable_with_the_name_of_a_dimension(tmp_path, web, group):
    path = with_names_of_dimensions(tmp_path / "a.nc", group)
    fields = {
        "depth": "depth",
        "units": dp.Field("depth", attribute="units"),
        "salt": dp.Field("salt", row_lengths="count"),
    }
    for given in (path, web.url_of(path)):
        batch = everything(dp.H5Source(given, fields, groups=group, label="count"))
        assert (
            np.array_equal(batch.depth, read(path, f"{group}/depth"))
            and batch.units.tolist() == ["m"] * 3
        )
        assert (
            batch.salt_length.tolist()
            == batch.class_index.tolist()
            == read(path, f"{group}/count").tolist()
        )


def test_a_dimension_without_a_variable_has_no_values(tmp_path):
    with pytest.raises(dp.ConfigError, match="'time' is a netCDF dimension without a variable"):
        everything(dp.H5Source(with_names_of_dimensions(tmp_path / "a.nc"), "time"))


def test_inspect_uses_the_names_of_variables(tmp_path, suggested):
    path = with_names_of_dimensions(tmp_path / "a.nc")
    text, batch = suggested(path)
    assert list(batch.keys()) == ["count", "depth"] and batch.depth.tolist() == [10, 20, 30]
    assert "Left out: salt." in text
    output = CliRunner().invoke(main, ["inspect", str(path)]).output
    assert re.search(r"\ntime .*netCDF dimension", output) and "never written" not in output


def ending_early(
    path,
    n_written,
    n_steps=6,
    first_step=0,
    dtype="f4",
    coordinate=True,
    attributes=None,
    **options,
):
    """`v` and `across` end early along `time`, whose length comes from `whole` and perhaps its
    coordinate.
    """
    steps = first_step + np.arange(n_steps)
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        if coordinate:
            file.createVariable("time", "f8", ("time",))[:] = steps
        file.createVariable("whole", "i4", ("time",))[:] = steps
        v = file.createVariable("v", dtype, ("time", "x"), **options)
        across = file.createVariable("across", dtype, ("x", "time"), **options)
        v.setncatts(attributes or {})
        across.setncatts(attributes or {})
        if n_written:
            v[:n_written] = steps[:n_written, None] + [0, 100]
            across[:, :n_written] = steps[:n_written] + np.array([[0], [100]])
    return path


@pytest.mark.parametrize("n_written", [0, 3])
@pytest.mark.parametrize(
    "options",
    [
        dict(fill_value=-1),
        dict(fill_value=np.nan, zlib=True, chunksizes=(2, 2), coordinate=False),
        dict(dtype="f8"),
        dict(dtype="i2", fill_value=-9, attributes={"scale_factor": 0.5}),
    ],
)
def test_a_variable_is_as_long_as_its_dimension(tmp_path, web, n_written, options):
    path = ending_early(tmp_path / "a.nc", n_written, **options)
    expected = np.full((6, 2), np.nan)
    expected[:n_written] = np.arange(n_written)[:, None] + [0, 100]
    np.testing.assert_array_equal(read(path, "v"), expected)
    fields = {
        "v": "v",
        "one": dp.Field("v", columns=1),
        "across": dp.Field("across", sample_axis=1),
    }
    for given in (path, web.url_of(path)):
        batch = everything(dp.H5Source(given, fields), shuffle=True, make_file_index=True)
        rows = batch.file_index[:, 1]
        assert sorted(rows) == list(range(6))
        np.testing.assert_array_equal(batch.v, expected[rows])
        np.testing.assert_array_equal(batch.one, expected[rows, 1])
        np.testing.assert_array_equal(batch.across, expected[rows])
    np.testing.assert_array_equal(
        everything(dp.H5Source(path, dp.Field("v", sample_axis=None))).v, [expected]
    )
    np.testing.assert_array_equal(
        everything(dp.H5Source(path, dp.Field("v", sample_axis=(0, 1)))).v, expected.ravel()
    )


def test_a_series_does_not_close_up_after_a_variable_that_ends_early(tmp_path):
    paths = [
        ending_early(tmp_path / f"{n}.nc", 2 + 4 * n, first_step=6 * n, fill_value=-1)
        for n in range(2)
    ]
    series = np.concatenate([read(path, "v") for path in paths])
    source = dp.H5Source(paths, dp.Field("v", window=2), concatenate=True)
    with dp.DataProvider(source, batch_size=4, shuffle=False, n_readers=1) as provider:
        np.testing.assert_array_equal(
            joined(list(provider), "v"), np.stack([series[:-1], series[1:]], 1)
        )


def test_a_coordinate_that_ends_early(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("step", None)
        file.createVariable("step", "f4", ("step",))[:2] = [0, 1]
        file.createVariable("v", "f4", ("step",))[:4] = np.arange(4)
    np.testing.assert_array_equal(
        everything(dp.H5Source(path, ["step", "v"])).step, read(path, "step")
    )


def test_integers_that_end_early(tmp_path):
    path = ending_early(tmp_path / "a.nc", 2, dtype="i2", fill_value=-9)
    first = dp.Field("v", columns=0)
    assert everything(dp.H5Source(path, first)).v.tolist() == [0, 1, -9, -9, -9, -9]
    with pytest.warns(UserWarning, match="4 rows"):
        assert everything(dp.H5Source(path, "whole", label=first)).whole.tolist() == [0, 1]

    path = ending_early(tmp_path / "b.nc", 2, dtype="i2")
    with pytest.raises(dp.DataError, match="default="):
        everything(dp.H5Source(path, first))
    batch = everything(dp.H5Source(path, dp.Field("v", columns=0, default=7)))
    assert (
        batch.v.tolist() == [0, 1, 7, 7, 7, 7]
        and batch.v_present.tolist() == [True] * 2 + [False] * 4
    )


@pytest.mark.parametrize("n_written", [0, 2])
def test_unpacking_marks_the_end_of_plain_integers(tmp_path, n_written):
    path = ending_early(tmp_path / "a.nc", n_written, dtype="i4")
    np.testing.assert_array_equal(
        everything(dp.H5Source(path, dp.Field("v", unpack=True))).v, read(path, "v")
    )
    with pytest.raises(dp.DataError, match="default="):
        everything(dp.H5Source(path, dp.Field("across", sample_axis=1)))
    output = CliRunner().invoke(main, ["inspect", str(path)]).output
    assert (
        f"v: It was written only up to the shape ({n_written}, 2). The rest needs a filter"
        in output
    )


def test_integers_that_netcdf_filled_in_are_no_data(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("row", 4)
        file.createVariable("n", "i4", ("row",), chunksizes=(2,))[:2] = [5, 6]
    with pytest.raises(dp.DataError, match="from row 2 on"):
        everything(dp.H5Source(path, "n"))


def test_text_that_ends_early_is_refused(tmp_path):
    with netCDF4.Dataset(ending_early(tmp_path / "a.nc", 6), "a") as file:
        file.createVariable("word", str, ("time",))[0] = "a"
    with pytest.raises(dp.DataError, match=r"written only up to the shape \(1,\)"):
        everything(dp.H5Source(tmp_path / "a.nc", "word"))


def test_dimension_scales_outside_netcdf_bind_no_lengths(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("time", data=np.arange(5), maxshape=(None,)).make_scale()
        file.create_dataset("v", data=[1.0, 2], maxshape=(None,)).dims[0].attach_scale(file["time"])
    assert everything(dp.H5Source(tmp_path / "a.h5", "v")).v.tolist() == [1, 2]
