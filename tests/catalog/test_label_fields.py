"""A label that is a field of arrays, items or lines means what an array of labels means."""

import json

import numpy as np
import pandas as pd
import pytest

import dataprovider as dp
from dataprovider.sources.text import pieces


def read(source, **options):
    with dp.DataProvider(source, batch_size=100, n_readers=0, shuffle=False, **options) as provider:
        return provider[0], provider.classes


@pytest.fixture(params=["arrays", "items", "lines"])
def source_of(request, tmp_path, monkeypatch):
    def make(labels):
        rows = [{"x": number, "y": label} for number, label in enumerate(labels)]
        if request.param == "arrays":
            return dp.ArraySource({"x": np.arange(len(labels)), "y": labels}, label="y")
        if request.param == "items":
            return dp.DatasetSource(rows, label="y")
        monkeypatch.setattr(pieces, "_PIECE_BYTES", 30)  # Some pieces then have no label at all.
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return dp.TextSource(path, json.loads, label="y")

    return make


@pytest.mark.parametrize(
    ("labels", "rows", "indices"),
    [
        ([None, None, "b", "a", None, "b"], [2, 3, 5], [1, 0, 1]),
        ([None, None, 2, 0, None, 2], [2, 3, 5], [2, 0, 2]),
        ([2, 0, "", "", 1, None], [0, 1, 4], [2, 0, 1]),
        ([np.nan, "b", "a", np.nan, np.nan, "b"], [1, 2, 5], [1, 0, 1]),
    ],
)
def test_rows_without_a_label_are_left_out(source_of, labels, rows, indices):
    with pytest.warns(Warning, match="3 rows"):
        batch, _ = read(source_of(labels))
    assert batch.x.tolist() == rows
    assert batch.y.tolist() == [labels[row] for row in rows]
    assert batch.class_index.tolist() == indices


def test_missing_text_that_is_kept_as_a_class_is_empty(source_of):
    batch, _ = read(source_of([None, "b", "a", None]), class_index_map=["a", "b", ""])
    assert batch.y.tolist() == ["", "b", "a", ""]
    assert batch.class_index.tolist() == [2, 1, 0, 2]


def test_no_integer_is_made_up_for_a_missing_label():
    source = dp.DatasetSource([{"y": 0}, {"y": None}], label="y")
    with pytest.raises(dp.DataError, match="a label is missing, which int64 cannot show"):
        read(source, class_index_map=[0, ""])


def test_a_filter_may_remove_a_first_label_that_is_nan_among_numbers():
    source = dp.DatasetSource([{"y": np.nan}, {"y": 1}, {"y": 0}], label="y")
    batch, _ = read(source, filter_function=lambda dataset, names: [1, 2])
    assert batch.class_index.tolist() == [1, 0]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (pd.Series(pd.Categorical(["z", "b"], ["z", "m", "b"])), ["b", "m", "z"], [2, 0]),
        (pd.DataFrame({"y": pd.Categorical(["z", "b"], ["z", "m", "b"])}), ["b", "m", "z"], [2, 0]),
        (pd.Categorical([True, False]), [0, 1], [1, 0]),
        (pd.Categorical([1, 0], [0, 1, 2]), [0, 1, 2], [1, 0]),
    ],
)
def test_the_categories_of_pandas_are_the_classes(labels, classes, indices, by_name):
    batch, found_classes = read(dp.ArraySource({"y": labels}, label="y" if by_name else labels))
    assert found_classes == classes
    assert batch.class_index.tolist() == indices


def test_a_list_from_pandas_may_hold_its_missing_value():
    labels = pd.Series(["b", None, "a"], dtype="string").tolist()
    batch, _ = read(dp.ArraySource({"x": np.arange(3)}, label=labels), class_index_map={"": None})
    assert batch.x.tolist() == [0, 2]


def test_labels_that_differ_in_size_are_refused():
    store = dp.SampleStore()
    store.add("set", [{"y": b"cat"}, {"y": b"horse"}])
    with pytest.raises(dp.DataError, match="Give text as str"):
        read(store.source("set", label="y"))


@pytest.mark.parametrize(
    ("labels", "name"), [(["3.0", "1.0"], 3), (["03", "1", "3"], "03"), ([3, 1], "3.0")]
)
def test_a_number_is_left_out_however_it_is_spelt(labels, name):
    batch, _ = read(
        dp.ArraySource({"x": np.arange(len(labels))}, label=labels), class_index_map={name: None}
    )
    assert batch.x.tolist() == [1]


def test_the_classes_of_another_provider_fit_numbers_in_another_spelling():
    batch, _ = read(
        dp.ArraySource({"x": np.arange(2)}, label=["2.0", "1.0"]), class_index_map=[0, "1", "2"]
    )
    assert batch.class_index.tolist() == [2, 1]


def test_numbers_among_other_text_are_names():
    source = dp.ArraySource({"x": np.arange(3)}, label=["7", "007", "other"])
    batch, _ = read(source, class_index_map={"7": None})
    assert batch.x.tolist() == [1, 2]


def test_full_width_letters_make_no_class_of_their_own():
    with pytest.raises(dp.ConfigError, match="form of their letters"):
        read(dp.ArraySource({"x": np.arange(2)}, label=["A", "\uff21"]))
