"""Times that count differently are not mixed, and no sample crosses a gap in time."""

import itertools

import h5py
import numpy as np
import pytest

import dataprovider as dp
from dataprovider.samples.clocks import clock_of
from tests.support import everything

HOURS = "hours since 2020-01-01"


def timed(path, times, units=HOURS, first=None, **attributes):
    """Write `time`, and `x` with three columns, which has the same numbers unless they are to count
    from `first`.
    """
    times = np.asarray(times)
    with h5py.File(path, "w") as file:
        file["time"] = times
        file["x"] = np.tile((times if first is None else first + np.arange(len(times)))[:, None], 3)
        file["time"].attrs.update(units=units, **attributes)
        file["time"].make_scale()
        file["x"].dims[0].attach_scale(file["time"])
    return path


def windows(folder, length=2, **options):
    source = dp.H5Source(
        folder, dp.Field("x", window=length, columns=0), **{"concatenate": True} | options
    )
    return everything(source).x.tolist()


@pytest.mark.parametrize(
    "calendar", ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]
)
def test_dates_equal_those_of_cftime(calendar):
    cftime = pytest.importorskip("cftime")
    origin = clock_of(HOURS, calendar)
    for date in [
        "1-1-1",
        "1500-3-1",
        "1582-10-04",
        "1582-10-15",
        "1900-02-28 6:30",
        "2000-03-01T12:00:01.5",
        "2100-12-30",
    ]:
        moment = cftime.num2date(0, f"days since {date}", calendar)
        expected = cftime.date2num(moment, "milliseconds since 2020-01-01", calendar)
        assert (clock_of(f"days since {date}", calendar).start - origin.start) * 1000 == expected


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (dict(units=HOURS), dict(units="hours since 2020-01-02")),
        (dict(units=HOURS), dict(units="minutes since 2020-01-01")),
        (dict(units=HOURS), dict(units=HOURS, calendar="noleap")),
        (dict(units=HOURS), dict(units="hours since 2020-01-01 00:00 -6:00")),
        (dict(units="steps since launch"), dict(units="steps since landing")),
        (dict(units="hours"), dict(units="minutes")),
    ],
)
def test_times_that_count_differently_are_refused(tmp_path, concatenate, first, second):
    timed(tmp_path / "1.nc", [0, 1], **first)
    timed(tmp_path / "2.nc", [2, 3], **second)
    with pytest.raises(dp.DataError, match=r"2\.nc: the times of 'time'.*1\.nc.*unpack=False"):
        everything(dp.H5Source(tmp_path, "time", concatenate=concatenate))
    fields = [dp.Field("time", unpack=False), dp.Field("time", attribute="units"), "x"]
    batch = everything(dp.H5Source(tmp_path, fields, concatenate=concatenate))
    assert batch.time.tolist() == [0, 1, 2, 3] and batch.units[-1] == second["units"]


def test_other_spellings_of_one_clock_agree(tmp_path):
    spellings = [
        HOURS,
        "hour since 2020-1-1 0:0:0.0",
        "Hours since 2020-01-01T01:00:00+01:00",
        "h since 2020-01-01 UTC",
    ]
    for number, units in enumerate(spellings):
        timed(
            tmp_path / f"{number}.nc",
            [number],
            units,
            calendar=["gregorian", "proleptic_gregorian"][number % 2],
        )
    assert everything(dp.H5Source(tmp_path, "time")).time.tolist() == [0, 1, 2, 3]


def test_bounds_count_as_their_coordinate_does(tmp_path):
    for day in (1, 2):
        with h5py.File(
            timed(tmp_path / f"{day}.nc", [0], f"hours since 2020-01-0{day}", bounds="edges"), "a"
        ) as file:
            file["edges"] = [[0, 1]]
            file["edges"].dims[0].attach_scale(file["time"])
    with pytest.raises(dp.DataError, match="the times of 'edges'"):
        everything(dp.H5Source(tmp_path, "edges"))


@pytest.mark.parametrize(
    ("files", "stretches"),
    [
        ([[0, 1, 2], [3, 4], [7, 8]], [[0, 1, 2, 3, 4], [7, 8]]),
        ([[0, 1, 2], [2, 3]], [[0, 1, 2], [2, 3]]),
        ([[0, 1, 2, 5, 6], [8, 9]], [[0, 1, 2], [5, 6], [8, 9]]),
        ([[0], [1], [3], [4]], [[0, 1], [3, 4]]),
        ([[0], [1], [3]], [[0, 1]]),
        ([[9, 8, 7], [6, 5], [2, 1]], [[9, 8, 7, 6, 5], [2, 1]]),
        ([[0, 1, np.nan, 3, 4]], [[0, 1], [3, 4]]),
        ([[0, 31, 59], [90, 120, 151]], [[0, 31, 59, 90, 120, 151]]),
        ([[0, 1, 2, 3, 4, 7, 10, 13]], [[0, 1, 2, 3, 4, 7, 10, 13]]),
        ([[0, 1, 9, 12, 30, 35], [50, 52]], [[0, 1, 9, 12, 30, 35, 50, 52]]),
        ([[0, 8, 20, 27, 40, 50, 900, 913]], [[0, 8, 20, 27, 40, 50], [900, 913]]),
        ([[0, 1], [2, 3], [4, 6], [7, 8]], [[0, 1, 2, 3, 4], [6, 7, 8]]),
        ([range(20), [20, 36], range(45, 60)], [range(21), range(45, 60)]),
        (
            [range(12), range(15, 27), range(27, 87, 6)],
            [range(12), [*range(15, 27), *range(27, 87, 6)]],
        ),
        (
            [np.int16([-30001, -30000, -29999, 30000, 30001])],
            [[-30001, -30000, -29999], [30000, 30001]],
        ),
    ],
    ids=[
        "missing file",
        "overlap",
        "within a file",
        "single times",
        "three single times",
        "falling",
        "missing time",
        "months",
        "new pace",
        "events",
        "unsteady clock",
        "in a file of two times",
        "after a file of two times",
        "before a slower pace",
        "short integers",
    ],
)
def test_no_window_crosses_a_gap(tmp_path, files, stretches):
    for number, times in enumerate(files):
        timed(tmp_path / f"{number}.nc", times)
    assert windows(tmp_path) == [
        list(pair) for times in stretches for pair in itertools.pairwise(times)
    ]


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("step", [100, 150])
def test_the_rounding_of_float32_times_is_no_gap(tmp_path, step, concatenate):
    """float32 has only every 128th of these seconds."""
    seconds = 1.6e9 + step * np.delete(np.arange(60), range(30, 40))
    timed(tmp_path / "a.nc", seconds.astype("f4"), "seconds since 1970-01-01", first=0)
    assert windows(tmp_path, concatenate=concatenate) == [
        [row, row + 1] for row in range(49) if row != 29
    ]


@pytest.mark.parametrize(
    ("files", "starts"),
    [
        ([[0, 1, 2, 5, 6]], [0, 1, 3]),
        ([[0, 1, 2], [3, 4], [7, 8]], [0, 1, 2, 3, 5]),
        ([[0, 1, 2], [0, 1]], [0, 1, 2, 3]),
    ],
    ids=["within a file", "missing file", "from each file's start"],
)
def test_gaps_in_times_that_count_from_no_date(tmp_path, files, starts):
    for number, times in enumerate(files):
        timed(tmp_path / f"{number}.nc", times, "s", first=sum(map(len, files[:number])))
    assert windows(tmp_path) == [[start, start + 1] for start in starts]


def test_a_gap_within_a_file_that_is_no_series(tmp_path):
    timed(tmp_path / "a.nc", [0, 1, 2, 5, 6])
    assert windows(tmp_path, concatenate=False) == [[0, 1], [1, 2], [5, 6]]
    assert len(everything(dp.H5Source(tmp_path, "x")).x) == 5
    assert everything(dp.H5Source(tmp_path, dp.Field("time", window=3))).time.tolist() == [
        [0, 1, 2]
    ]


@pytest.mark.parametrize(("calendar", "n_windows"), [("standard", 4), ("noleap", 5)])
def test_files_that_count_from_their_own_dates(tmp_path, calendar, n_windows):
    """The 29th of February is missing only where the calendar has one."""
    timed(tmp_path / "1.nc", [0, 1, 2], "days since 2020-02-26", first=0, calendar=calendar)
    timed(tmp_path / "2.nc", [0, 24, 48], "hours since 2020-03-01", first=3, calendar=calendar)
    assert len(windows(tmp_path)) == n_windows


@pytest.mark.parametrize("grid", [{}, dict(sample_axis=(0, 1))])
def test_gaps_hold_with_offsets_strides_splits_and_grids(tmp_path, grid):
    for day in (0, 1, 3, 4):
        timed(tmp_path / f"{day}.nc", 24 * day + np.arange(24))
    back, ahead = ((-3, 0), (5, 0)) if grid else (-3, 5)
    fields = {
        "back": dp.Field("x", offset=back, **grid),
        "ahead": dp.Field("x", offset=ahead, **grid),
    }
    stride = (2, 1) if grid else 2
    batch = everything(
        dp.H5Source(
            tmp_path, fields, concatenate=True, stride=stride, split=(0, 0.75), split_by="range"
        )
    )
    starts = [*range(4, 43, 2), *range(76, 91, 2)]
    assert (
        sorted(batch.back.ravel() + 3) == sorted(3 * starts)
        and (batch.ahead - batch.back == 8).all()
    )


def test_a_series_without_any_unbroken_window_says_why(tmp_path):
    timed(tmp_path / "1.nc", [0, 1])
    timed(tmp_path / "2.nc", [5, 6])
    with pytest.raises(dp.DataError, match="would cross a gap"):
        windows(tmp_path, 3)
    timed(tmp_path / "2.nc", [2, 3], calendar="360_day")
    with pytest.raises(dp.DataError, match="cannot be compared"):
        windows(tmp_path, 3)


def test_a_gap_on_a_later_sample_axis_is_refused_with_its_cure(tmp_path):
    timed(tmp_path / "a.nc", [0, 1, 2, 5, 6])
    with pytest.raises(dp.DataError, match=r"before row 3.*first in sample_axis"):
        everything(dp.H5Source(tmp_path, dp.Field("x", sample_axis=(1, 0), window=(None, 2))))
    assert (
        len(
            everything(dp.H5Source(tmp_path, dp.Field("x", sample_axis=(0, 1), window=(2, None)))).x
        )
        == 9
    )


@pytest.mark.parametrize("remote", [False, True])
def test_times_in_an_auxiliary_coordinate(tmp_path, web, remote):
    xarray = pytest.importorskip("xarray")
    for day in (1, 2, 4):
        times = np.datetime64(f"2020-01-0{day}", "ns") + np.array([0, 12], "m8[h]")
        xarray.Dataset({"x": ("step", [day, day])}, {"valid": ("step", times)}).to_netcdf(
            tmp_path / f"{day}.nc"
        )
    paths = [f"{web.url if remote else tmp_path}/{day}.nc" for day in (1, 2, 4)]
    batch = everything(dp.H5Source(paths, dp.Field("x", window=2), concatenate=True))
    assert batch.x.tolist() == [[1, 1], [1, 2], [2, 2], [4, 4]]


def test_a_netcdf_variable_that_ends_early_leaves_no_gap(tmp_path):
    netCDF4 = pytest.importorskip("netCDF4")
    for day, n_written in enumerate([1, 3]):
        with netCDF4.Dataset(tmp_path / f"{day}.nc", "w") as file:
            file.createDimension("time", None)
            file.createVariable("time", "i4", "time")[:] = 3 * day + np.arange(3)
            file["time"].units = HOURS
            file.createVariable("x", "f4", "time")[:n_written] = np.ones(n_written)
    batch = everything(dp.H5Source(tmp_path, dp.Field("x", window=2), concatenate=True))
    assert np.isnan(batch.x).sum(axis=1).tolist() == [1, 2, 1, 0, 0]
