"""Bad files are refused at the start, all of them together, with the cause and the cure."""

import os
import re

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import catalog_of, numbered, row_numbers, write


def test_every_bad_file_is_listed(tmp_path):
    x, y = np.zeros((500, 4)), np.zeros(500)
    write(tmp_path / "good.h5", x=x, y=y)
    os.truncate(write(tmp_path / "cut.h5", x=x, y=y), 9000)
    (tmp_path / "page.h5").write_text("<html>")
    write(tmp_path / "uneven.h5", x=x, y=y[1:])
    write(tmp_path / "narrow.h5", x=x[:, :3], y=y)
    write(tmp_path / "single.h5", x=x.astype("f4"), y=y)
    write(tmp_path / "nan.h5", x=x, y=np.append(y[1:], np.nan))
    write(tmp_path / "half.h5", x=x, y=y + 0.5)
    write(tmp_path / "soft.h5", x=x, y=np.full((500, 2), 0.5))
    with h5py.File(write(tmp_path / "dangling.h5", y=y), "a") as file:
        file["x"] = h5py.ExternalLink("gone.h5", "x")
    with h5py.File(write(tmp_path / "plugin.h5", y=y), "a") as file:
        file.create_dataset("x", x.shape, x.dtype, compression=40_000, allow_unknown_filter=True)
    with (
        h5py.File(write(tmp_path / "writing.h5", x=x, y=y), "a"),
        pytest.raises(dp.DataError) as caught,
    ):
        dp.DataProvider(dp.H5Source(tmp_path, "x", label="y"), batch_size=1).start()
    for words in (
        r"cut\.h5 is truncated",
        r"page\.h5 is not an HDF5 file",
        r"uneven\.h5: 'y' has 499 rows but 'x' has 500",
        r"narrow\.h5.*shape \(3,\).*ragged=",
        r"single\.h5.*float32.*dtype=",
        r"nan\.h5: 'y', row 499.*NaN",
        r"half\.h5.*fractional",
        r"soft\.h5.*not one-hot",
        r"dangling\.h5.*gone\.h5",
        r"plugin\.h5.*40000.*hdf5plugin",
        r"writing\.h5 is still open for writing",
    ):
        assert re.search(words, str(caught.value)), words


@pytest.mark.parametrize(
    ("shape", "label"),
    [((10**13, 100), None), ((2**40,), None), ((4, 10**6, 10**6), None), ((10**9,), "x")],
)
def test_an_enormous_declared_shape_is_refused(tmp_path, shape, label):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=(1,) * len(shape))
    with pytest.raises(dp.DataError, match="declares the shape"):
        catalog_of(dp.H5Source(tmp_path / "a.h5", "x", label=label))


@pytest.mark.parametrize(
    ("source", "choices", "words"),
    [
        (dict(label="signed"), {}, "negative.*class_index_map"),
        (
            dict(label="y"),
            dict(class_weights={0: 1, 1: 1, 2: 1}),
            "class 1 has a weight but no rows",
        ),
        (dict(label="y"), dict(class_weights={0: 1}), "no weight for 2"),
        (
            dict(label="y", split=(0, 0.25)),
            dict(class_weights={0: 1, 2: 1}),
            "has a weight but no rows",
        ),
        (dict(groups="grup*"), {}, "matches nothing.*Did you mean 'group'"),
        (dict(fields="group"), {}, "not a dataset.*group/x"),
        (dict(fields="scalar"), {}, "sample_axis=None"),
        (dict(fields=dp.Field("x", columns=[4])), {}, "lack the columns"),
        (dict(fields=dp.Field("records", columns="ptt")), {}, "Did you mean 'pt'"),
        (dict(fields=dp.Field("x", attribute="unit")), {}, "no attribute 'unit'"),
        (dict(fields=dp.Field("x", window=5)), {}, "No rows are left"),
        (dict(fields={"x": dp.Field(["x", "y"])}), {}, "cannot be stacked"),
        (
            dict(fields={"file_index": "x"}),
            dict(make_file_index=True),
            "two fields named 'file_index'",
        ),
    ],
)
def test_a_description_that_does_not_fit_the_file(tmp_path, source, choices, words):
    datasets = {
        "group/x": [1],
        "scalar": 1,
        "records": np.zeros(4, [("pt", "f4")]),
        "signed": [1, -1, 1, 1],
    }
    path = write(tmp_path / "a.h5", x=np.zeros((4, 2)), y=[0, 2, 2, 0], **datasets)
    with pytest.raises(dp.DataProviderError, match=words):
        catalog_of(dp.H5Source(path, **{"fields": "x"} | source), **choices)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dp.Field("x", window=0),
        lambda: dp.Field("x", pad="edge"),
        lambda: dp.Field("x", ragged=True),
        lambda: dp.Field("x", dtype="flaot32"),
        lambda: dp.Field("x", columns=[]),
        lambda: dp.H5Source("a.h5", []),
        lambda: dp.H5Source("a.h5", "x", split=(0.9, 0.1)),
        lambda: dp.H5Source("a.h5", "x", class_name="a", label="y"),
    ],
)
def test_a_description_that_makes_no_sense(make):
    with pytest.raises(dp.ConfigError):
        make()


def test_a_corrupt_chunk_is_reported_after_the_good_batches(tmp_path, driver):
    path, got = numbered(tmp_path / "a.h5", 40_000, compression="gzip", chunks=(100, 4)), []
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((700, 0), b"rubbish")
    with dp.DataProvider(
        [[path, "x"]], batch_size=50, shuffle=False, comm_driver=driver
    ) as provider:
        with pytest.raises(dp.DataError, match=r"a\.h5: 'x', rows 700 to 799"):
            got.extend(provider)
    assert row_numbers(got) == list(range(700))
    sound = lambda *_: np.arange(40_000) // 100 != 7  # noqa: E731
    assert (
        len(row_numbers(dp.DataProvider([[path, "x"]], batch_size=5000, filter_function=sound)))
        == 39_900
    )


def test_one_cause_is_told_once_with_a_count(tmp_path):
    names = [f"{first}{second}" for first in "abcdefghijklmnopqrst" for second in "abcdefghij"]
    datasets = {
        f"{name}/{own}": np.zeros(len(own) + row)
        for row, name in enumerate(names)
        for own in ("a", "bb")
    }
    with pytest.raises(dp.DataError) as caught:
        catalog_of(dp.H5Source(write(tmp_path / "a.h5", **datasets), ["a", "bb"], groups="*"))
    message = str(caught.value)
    assert (
        message.startswith("200 problems")
        and "197 more like that" in message
        and len(message) < 3000
    )


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"PK\x03\x04", "zip archive"),
        (b"CDF\x01", "netCDF-3.*nccopy"),
        (b"MATLAB 5.0 MAT-file", "MATLAB.*-v7.3"),
        (b"", "empty"),
    ],
)
def test_a_file_of_another_format_is_named_for_what_it_is(tmp_path, head, words):
    (tmp_path / "a.h5").write_bytes(head + bytes(600 * bool(head)))
    with pytest.raises(dp.DataError, match=words):
        catalog_of(dp.H5Source(tmp_path / "a.h5", "x"))


def test_a_name_that_is_not_utf8_matters_only_if_it_matches(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["run/x"], file[b"caf\xe9/x"] = np.arange(9), np.arange(9)
    assert catalog_of(dp.H5Source(tmp_path / "a.h5", "x", groups="r*")).n_rows == 9
    with pytest.raises(dp.DataError, match="not valid UTF-8"):
        catalog_of(dp.H5Source(tmp_path / "a.h5", "x", groups="*"))
