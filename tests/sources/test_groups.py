"""Every group counts once, whatever links lead to it, and no file's groups are passed over."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import write


def episodes(path, numbers, name="data/ep_{}"):
    return write(
        path, **{f"{name.format(number)}/x": np.arange(4) + 4 * number for number in numbers}
    )


def rows_and_files(path, groups, field="x"):
    source = dp.H5Source(path, {"x": field}, groups=groups)
    with dp.DataProvider(source, batch_size=1000, shuffle=False, n_readers=0) as provider:
        return sorted(provider[0].x.tolist()), [name.rpartition("/")[2] for name in provider.files]


ALIASES = {
    "hard": lambda file: {"data/top": file["data/ep_1"]},
    "soft": lambda file: {"data/best": h5py.SoftLink("ep_1")},
    "soft twice": lambda file: {
        "data/a": h5py.SoftLink("/data/b"),
        "data/b": h5py.SoftLink("/data/ep_2"),
    },
    "soft parent": lambda file: {"current": h5py.SoftLink("/data")},
    "hard parent": lambda file: {"same": file["data"]},
    "external": lambda file: {"data/again": h5py.ExternalLink("a.h5", "data/ep_0")},
    "external parent": lambda file: {"again": h5py.ExternalLink("a.h5", "data")},
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_group_with_several_names_counts_once(tmp_path, web, alias, remote):
    path = episodes(tmp_path / "a.h5", range(3))
    with h5py.File(path, "a") as file:
        file.update(ALIASES[alias](file))
    assert rows_and_files(web.url_of(path) if remote else path, "*/*") == (
        list(range(12)),
        ["ep_0", "ep_1", "ep_2"],
    )


def test_links_count_where_their_target_is_no_match(tmp_path):
    path = episodes(tmp_path / "a.h5", range(3))
    with h5py.File(path, "a") as file:
        file["train/a"] = file["train/b"] = h5py.SoftLink("/data/ep_1")
        file["train/c"] = file["data/ep_2"]
    assert rows_and_files(path, "train/*") == (list(range(4, 12)), ["a", "c"])
    assert rows_and_files(path, ["train/a", "data/ep_1"]) == (list(range(4, 8)), ["ep_1"])
    assert rows_and_files(path, "**/x", ".")[0] == list(range(12))


@pytest.mark.parametrize("remote", [False, True])
def test_groups_that_other_files_link_to_count_once(tmp_path, web, remote):
    """The two parts have their groups at equal addresses."""
    episodes(tmp_path / "part_0.h5", [0]), episodes(tmp_path / "part_1.h5", [1])
    for name in ("all.h5", "also.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            for number in range(2):
                file[f"data/link_{number}"] = h5py.ExternalLink(
                    f"part_{number}.h5", f"data/ep_{number}"
                )
    folder = web.url if remote else tmp_path
    assert rows_and_files(f"{folder}/*.h5", "data/*") == (list(range(8)), ["ep_0", "ep_1"])
    assert rows_and_files(f"{folder}/al*.h5", "data/*") == (list(range(8)), ["link_0", "link_1"])


def test_a_file_whose_data_has_other_names_is_refused(tmp_path):
    episodes(tmp_path / "a.h5", [0]), episodes(tmp_path / "b.h5", [1], "data/demo_{}")
    with pytest.raises(
        dp.ConfigError, match=r"matches nothing in .*b\.h5.*data/demo_1.*leave the file out"
    ):
        rows_and_files(tmp_path, "data/ep_*")
    assert rows_and_files(tmp_path, ["data/ep_*", "data/demo_*"])[0] == list(range(8))


def test_a_file_without_data_is_passed_over(tmp_path):
    episodes(tmp_path / "a.h5", [0]), write(tmp_path / "empty.h5")
    with h5py.File(write(tmp_path / "begun.h5", version=3, mask=np.zeros(0)), "a") as file:
        file.create_group("data")["loop"] = file["/"]
    assert rows_and_files(tmp_path, "data/ep_*") == (list(range(4)), ["ep_0"])


def test_groups_behind_a_broken_link_are_not_passed_over(tmp_path):
    with h5py.File(path := episodes(tmp_path / "a.h5", [0]), "a") as file:
        file["more"] = h5py.ExternalLink("gone.h5", "data")
    with pytest.raises(dp.DataError, match=r"'more' is a link to 'data' in gone\.h5"):
        rows_and_files(path, "*/ep_*")
