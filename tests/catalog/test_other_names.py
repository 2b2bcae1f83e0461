"""Files and groups that have several names: they keep their side of a split, and have one class."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import write


def values(sources):
    with dp.DataProvider(sources, batch_size=100, n_readers=0) as provider:
        return sorted(provider[0].x.tolist())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Six files, and six groups, each with its number for a value.

    Number 4 is also called `best`.
    """
    monkeypatch.chdir(tmp_path)
    with h5py.File("groups.h5", "w") as file:
        for number in range(6):
            write(tmp_path / f"run{number}.h5", x=[number], y=[number])
            file[f"run{number}/x"] = [number]
        file["best"] = file["run4"]
    (tmp_path / "best.h5").symlink_to("run4.h5")
    for name, numbers in (("a.h5", [3, 4, 5]), ("b.h5", [0, 1, 2, 3, 4])):
        with h5py.File(name, "w") as file:
            for number in numbers:
                file[f"link{number}"] = h5py.ExternalLink("groups.h5", f"run{number}")
    return tmp_path


@pytest.mark.parametrize("linked", ["files", "groups", "external groups"])
def test_the_order_of_a_list_with_links_does_not_change_a_split(folder, linked):
    def side(step, share):
        names = ["best", *(f"run{number}" for number in range(6))][::step]
        if linked == "files":
            where = {"path": [f"{name}.h5" for name in names]}
        elif linked == "groups":
            where = {"path": "groups.h5", "groups": names}
        else:
            where = {"path": ["a.h5", "b.h5"][::step], "groups": "link*"}
        return values(dp.H5Source(fields="x", split=share, split_by="file", **where))

    assert sorted(side(1, (0, 0.5)) + side(-1, (0.5, 1))) == list(range(6))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"path": "groups.h5", "groups": "run4"}, {"path": "groups.h5", "groups": "best"}),
        ({"path": "groups.h5", "groups": "run4"}, {"path": "a.h5", "groups": "link*"}),
        ({"path": "run1.h5"}, {"path": "run1.h5", "fields": {"x": dp.Field("/x", dtype="int64")}}),
    ],
)
def test_rows_under_two_names_cannot_have_two_classes(folder, first, second):
    sources = [
        dp.H5Source(**{"fields": "x"} | first, class_name="a"),
        dp.H5Source(**{"fields": "x"} | second, class_name="b"),
    ]
    with pytest.raises(dp.ConfigError, match="in two classes"):
        values(sources)


def test_one_file_makes_other_samples_with_another_parallel_file(folder):
    def source(parallel, class_name):
        return dp.H5Source("run0.h5", ["x", dp.Field("y", file=parallel)], class_name=class_name)

    assert values([source("run1.h5", "a"), source("run2.h5", "b")]) == [0, 0]
    with pytest.raises(dp.ConfigError, match="in two classes"):
        values([source("run4.h5", "a"), source("best.h5", "b")])


def test_sets_of_npy_files_cannot_have_two_classes(folder):
    for name in ("cat_x", "cat_y", "cattle_x", "cattle_y"):
        np.save(name, [len(name)])

    def source(x, y, class_name):
        return dp.ArraySource({"x": f"{x}_x.npy", "y": f"{y}_y.npy"}, class_name=class_name)

    assert values([source("cat", "cat", "same"), source("cat", "cattle", "other")]) == [5, 5]
    with pytest.raises(dp.ConfigError, match="in two classes"):
        values([source("cat*", "cat*", "cat"), source("cattle", "cattle", "cattle")])
