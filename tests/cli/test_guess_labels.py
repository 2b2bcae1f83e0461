"""`inspect --config` proposes a label where one is plain, and nowhere else."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from dataprovider.inspection import labels
from tests.cli.guessing import counted

X = counted(4, 3)


@pytest.mark.parametrize(
    ("name", "values", "indices"),
    [
        ("labels", [2, 0, 2, 1], [2, 0, 2, 1]),
        ("y_train", [[1.0], [0], [0], [1]], [1, 0, 0, 1]),
        ("meta/classId", [7, 3, 3, 3], [7, 3, 3, 3]),
        ("Y", np.eye(3)[[2, 0, 2, 1]], [2, 0, 2, 1]),
        ("target", [True, False, False, True], [1, 0, 0, 1]),
        ("y", [-1, 1, 1, -1], [0, 1, 1, 0]),
        ("label", ["10", "2", "2", "2"], [10, 2, 2, 2]),
    ],
)
def test_a_plain_label_gives_classes_and_stays_a_field(folder, name, values, indices):
    batch = folder.guess({"x": X, name: values}).taken
    assert batch["class_index"].tolist() == indices and np.array_equal(batch[name], values)


@pytest.mark.parametrize(
    "beside",
    [
        {"y": [0.5, 1, 1, 2]},
        {"y": [120, 120, 95, 300]},
        {"y": [0, 1, 1, 0], "z": [0, 0, 1, 1]},
        {"velocity_y": [0, 1, 1, 0]},
        {"labels": [0, 1, 2, 3]},
        {"labels": [0, 1, 1, -1]},
        {"labels": [[1, 1], [0, 1], [0, 1], [1, 0]]},
        {"labels": np.ones((4, 5, 5), int)},
        {"labels": ["cat", "", "dog", "dog"]},
        {"labels": ["cat", "Cat", "dog", "dog"]},
        {"fine_labels": [0, 1, 2, 2], "coarse_labels": [0, 0, 1, 1]},
    ],
)
def test_anything_less_plain_is_only_a_field(folder, beside):
    batch = folder.guess({"x": X} | beside).taken
    assert set(batch) == {"x", *beside} and len(batch["x"]) == 4


def test_the_text_classes_of_all_files_are_written_out(folder):
    folder.write({"x": X, "label": ["dog", "cat", "dog", "dog"]}, name="a")
    folder.write({"x": X, "label": ["dog", 'é"$', "ant", "dog"]}, name="b")
    answer = folder.guess()
    assert tomllib.loads(answer.text)["class_index_map"] == ["ant", "cat", "dog", 'é"$']
    assert answer.taken["class_index"].tolist() == [2, 1, 2, 2, 2, 3, 0, 2]


def test_an_attribute_of_each_dataset(folder):
    traces = {f"data/t{number}": X for number in range(16)}
    kinds = ["noise", "quake"] * 8
    attrs = {name: {"trace_category": kind} for name, kind in zip(traces, kinds, strict=True)}
    assert folder.guess(traces, attrs).taken["class_index"].tolist() == [0, 1] * 8


def test_classes_are_not_listed_unless_every_label_was_read(hdf5_folder, monkeypatch):
    monkeypatch.setattr(labels, "_MOST_GROUPS", 8)
    kinds = ["noise", "quake"] * 8 + ["blast"]
    attrs = {f"t{number}": {"label": kind} for number, kind in enumerate(kinds)}
    answer = hdf5_folder.guess(dict.fromkeys(attrs, X), attrs)
    assert "at least 2 classes" in answer.text
    assert answer.taken["class_index"].tolist() == [1, 2] * 8 + [0]


def test_a_member_of_records(hdf5_folder):
    jets = np.array([(0.5, 1), (2, 0), (3, 1)], [("pt", "f4"), ("label", "i4")])
    assert hdf5_folder.guess({"jets": jets}).taken["class_index"].tolist() == [1, 0, 1]


def test_a_column_of_a_frame_is_no_feature_any_more(tmp_path, suggested):
    frame = pd.DataFrame({"a": [0.5, 2, 3], "label": [1, 0, 1], "b": [4.0, 5, 6]})
    frame.to_hdf(tmp_path / "a.h5", key="df")
    _, batch = suggested(tmp_path / "a.h5")
    assert np.array_equal(batch.df, frame[["a", "b"]]) and batch.class_index.tolist() == [1, 0, 1]


@pytest.mark.parametrize(("last", "classes"), [("rare", ["a", "b", "rare"]), ("", None)])
def test_the_label_of_the_last_of_many_groups_counts(folder, last, classes):
    kinds = ["a", "b"] * 10 + [last]
    datasets = {f"g{number}/x": X for number in range(len(kinds))}
    attrs = {f"g{number}": {"label": kind} for number, kind in enumerate(kinds)}
    answer = folder.guess(datasets, attrs)
    config = tomllib.loads("version" + answer.text.split("\nversion")[1])
    assert config.get("class_index_map") == classes
