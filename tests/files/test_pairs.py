"""Parallel files are paired only if their names allow it."""

import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything, write


def paired(tmp_path, firsts, seconds, listed=False):
    """Read files that have their place in the lists for a value."""
    paths = {}
    for dataset, names in (("x", firsts), ("y", seconds)):
        paths[dataset] = [tmp_path / dataset / f"{name}.h5" for name in names]
        for place, path in enumerate(paths[dataset]):
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, **{dataset: [place]})
        if not listed:
            paths[dataset] = tmp_path / dataset / "**/*.h5"
    return everything(dp.H5Source(paths["x"], ["x", dp.Field("y", file=paths["y"])]))


@pytest.mark.parametrize(
    ("firsts", "seconds"),
    [
        (["scan_1", "scan_2", "scan_10"], ["v2_mask_001", "v2_mask_002", "v2_mask_010"]),
        (["s1/data", "s2/data"], ["labels_1", "labels_2"]),
        (["a_1_job77", "a_2_job91"], ["b_1_job80", "b_2_job95"]),
        (["t_2020-01-31", "t_2020-02-01"], ["p_20200131", "p_20200201"]),
        (["run1", "run1_b2", "run2"], ["run1", "run1_b2", "run2"]),
        (["ada", "bo"], ["first", "second"]),
        (["scan_1", "scan_2"], ["left", "right"]),
    ],
)
def test_names_that_agree_or_say_nothing_are_paired(tmp_path, firsts, seconds):
    batch = paired(tmp_path, firsts, seconds)
    assert batch.x.tolist() == batch.y.tolist() == list(range(len(firsts)))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("firsts", "seconds"),
    [
        (["scan_1", "scan_3", "scan_4"], ["mask_1", "mask_2", "mask_4"]),
        (["s1_r1", "s1_r2", "s2_r1"], ["s1_r1", "s1_r3", "s2_r1"]),
        (["s1/data", "s2/data"], ["s2/labels", "s3/labels"]),
        (["ada_x", "bo_x", "cy_x"], ["ada_y", "cy_y", "di_y"]),
    ],
)
def test_names_that_disagree_are_refused(tmp_path, firsts, seconds, listed):
    with pytest.raises(dp.ConfigError, match=r"would go with .* names disagree"):
        paired(tmp_path, firsts, seconds, listed)


def test_unrelated_numbers_need_a_list_of_each(tmp_path):
    firsts, seconds = ["scan_1", "scan_2"], ["job_71", "job_93"]
    with pytest.raises(dp.ConfigError, match="disagree: 1 and 71"):
        paired(tmp_path, firsts, seconds)
    assert paired(tmp_path, firsts, seconds, listed=True).y.tolist() == [0, 1]


def test_a_list_in_another_order_than_a_glob_is_refused(tmp_path):
    for n in range(11):
        np.save(tmp_path / f"x_{n}.npy", [n])
        np.save(tmp_path / f"y_{n}.npy", [n])
    with pytest.raises(dp.ConfigError, match=r"x_10.npy would go with .*y_2.npy"):
        everything(dp.ArraySource({"x": sorted(tmp_path.glob("x_*")), "y": tmp_path / "y_*.npy"}))


def test_numbers_are_compared_by_the_words_before_them(tmp_path):
    firsts = ["sub1_run1", "sub1_run2", "sub2_run1", "sub2_run2"]
    seconds = ["run1_sub1", "run2_sub1", "run1_sub2", "run2_sub2"]
    with pytest.raises(
        dp.ConfigError, match=r"sub1_run2.h5 would go with .*run1_sub2.h5.* belong with .*run2_sub1"
    ):
        paired(tmp_path, firsts, seconds)
    assert paired(tmp_path, firsts, seconds, listed=True).y.tolist() == [0, 1, 2, 3]
