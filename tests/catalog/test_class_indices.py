"""Each row gets the class that its label means, and each class the index that a user expects."""

import os

import h5py
import numpy as np
import pandas as pd
import pytest

import dataprovider as dp
from tests.support import everything, write


def provider_of(sources, **options):
    return dp.DataProvider(sources, **dict(batch_size=100, shuffle=False, n_readers=0) | options)


def labelled(labels):
    return dp.ArraySource({"x": np.arange(len(labels))}, label=labels)


def named(*names):
    return [dp.ArraySource({"x": [number]}, class_name=name) for number, name in enumerate(names)]


def indices_of(sources, **options):
    return everything(sources, make_class_index=True, **options).class_index.tolist()


def categorical(path, codes, categories):
    with h5py.File(write(path, x=np.arange(len(codes))), "a") as file:
        file["y/codes"] = np.array(codes, "i1")
        file["y/categories"] = categories
    return dp.H5Source(path, "x", label="y")


@pytest.fixture(params=["array", "array of a file", "function"])
def given_as(request, tmp_path):
    """A function that makes a source with these labels, in each of the ways to hand them over."""

    def make(labels):
        if request.param == "array":
            return labelled(labels)
        path = write(tmp_path / "a.h5", x=np.arange(len(labels)))
        return dp.H5Source(
            path, "x", label=(lambda _: labels) if request.param == "function" else labels
        )

    return make


@pytest.mark.parametrize(
    ("names", "indices"),
    [
        ((1, 0), [1, 0]),
        ((5, "noise", 2), [5, 6, 2]),
        (("1", "0"), [1, 0]),
        (("7", "b", "a"), [0, 1, 2]),
    ],
)
def test_a_class_name_that_is_a_number_is_its_own_index(names, indices):
    assert indices_of(named(*names)) == indices


def test_a_class_name_that_cannot_be_an_index_matters_only_if_indices_are_delivered():
    assert len(everything(named(-1, 1, 10**9), class_weights="balanced").x) == 3
    with pytest.raises(dp.ConfigError, match=r"negative.*class_index_map"):
        indices_of(named(-1, 1))
    assert indices_of(named(-1, 1), class_index_map=[-1, 1]) == [0, 1]


@pytest.mark.parametrize(
    ("labels", "indices"),
    [
        (["10", "2", "0"], [10, 2, 0]),
        (["010", " 2", "3.0"], [10, 2, 3]),
        ([b"10", b"2"], [10, 2]),
        (["10", "2", "X"], [0, 1, 2]),
        (["20240101123", "5"], [0, 1]),
        (["\u00b2", "1"], [1, 0]),
    ],
)
def test_text_labels_are_their_own_index_if_all_are_whole_numbers(given_as, labels, indices):
    assert indices_of(given_as(labels)) == indices


def test_a_negative_number_is_no_index_as_text_either():
    with pytest.raises(dp.ConfigError, match="negative"):
        indices_of(labelled(["-1", "0", "1"]))
    assert indices_of(labelled(["-1", "0", "1"]), class_index_map={-1: None}) == [0, 1]
    assert indices_of(labelled(["?", "10", "2"]), class_index_map={"?": None}) == [10, 2]


def test_a_number_is_one_class_however_a_file_stores_it():
    with provider_of([labelled([0, 2]), labelled(["2", "01", "1"])]) as provider:
        assert provider[0].class_index.tolist() == [0, 2, 2, 1, 1]
        assert provider.class_counts == {0: 1, 1: 2, 2: 2}


def test_the_indices_do_not_change_a_weighted_order():
    labels = [str(number % 12) for number in range(240)]
    options = dict(shuffle=True, class_weights="balanced", batch_size=48)
    by_number = everything(labelled(labels), **options)
    by_text = everything(labelled(labels), class_index_map=sorted(set(labels)), **options)
    assert by_number.x.tolist() == by_text.x.tolist()
    assert by_number.class_index.tolist() == (by_number.x % 12).tolist()


def test_all_stored_categories_are_classes_in_sorted_order(tmp_path):
    source = categorical(tmp_path / "a.h5", [0, 2, 0], [b"T", b"NK", b"B", b"mono"])
    with provider_of(source, make_one_hot=True) as provider:
        assert provider.class_counts == {"B": 1, "NK": 0, "T": 2, "mono": 0}
        assert provider[0].class_index.tolist() == [2, 0, 2] and provider[0].one_hot.shape == (3, 4)
    assert indices_of(source, class_index_map=["T", "B"]) == [0, 1, 0]
    assert indices_of(source, class_index_map={"NK": None}) == [1, 0, 1]
    assert sorted(indices_of(source, class_weights={"B": 1, "T": 2, "NK": 0})) == [0, 2, 2]
    assert indices_of(source, filter_function={"NK": lambda *_: []}) == [2, 0, 2]


def test_the_categories_of_a_series_and_of_pandas_count_too(tmp_path, given_as):
    assert indices_of(
        given_as(pd.Series(["T", "B"], dtype=pd.CategoricalDtype(["T", "NK", "B"])))
    ) == [2, 0]
    paths = [
        categorical(tmp_path / f"{n}.h5", [0, 2], [b"B", b"NK", b"T"]).path[0] for n in range(2)
    ]
    assert indices_of(dp.H5Source(paths, "x", label="y", concatenate=True)) == [0, 2, 0, 2]


def test_integer_categories_are_their_own_index(tmp_path):
    assert indices_of(categorical(tmp_path / "a.h5", [2, 0, 1], [2, 10, 1])) == [1, 2, 10]


MISSING_LABELS = {
    "empty": ["b", "", "a"],
    "blank": ["b", " ", "a"],
    "empty bytes": np.array([b"b", b"", b"a"]),
    "None": ["b", None, "a"],
    "None among numbers": [1, None, 0],
    "NaN among text": ["b", float("nan"), "a"],
    "masked": np.ma.masked_array([1, -9, 0], [False, True, False]),
    "masked NaN": np.ma.masked_invalid([1, np.nan, 0]),
    "masked one-hot": np.ma.masked_array([[0, 1], [0, 0], [1, 0]], [[0, 0], [1, 1], [0, 0]]),
    "pandas text": pd.Series(["b", None, "a"], dtype="string"),
    "pandas integers": pd.Series([1, None, 0], dtype="Int64"),
    "pandas categorical": pd.Series(["b", None, "a"], dtype="category"),
}


@pytest.mark.parametrize("name", MISSING_LABELS)
def test_a_row_without_a_label_is_left_out_and_counted(given_as, name):
    with pytest.warns(UserWarning, match=r"1 rows of .* missing value"):
        batch = everything(given_as(MISSING_LABELS[name]))
    assert (batch.x.tolist(), batch.class_index.tolist()) == ([0, 2], [1, 0])


def test_a_whole_file_may_lack_its_label(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.h5", x=[ord(name)] * 2)
    source = dp.H5Source(tmp_path, "x", label=lambda file: {97: "yes", 99: "no"}.get(file["x"][0]))
    with pytest.warns(UserWarning, match=r"2 rows of .*b.h5"):
        assert indices_of(source) == [1, 1, 0, 0]
    with pytest.raises(dp.DataError, match=r"No rows are left. 6 rows .* missing"):
        everything(dp.H5Source(tmp_path, "x", label=lambda file: None))


def test_the_map_can_say_what_a_missing_label_means():
    source = labelled(["b", None, "a", ""])
    assert indices_of(source, class_index_map=["", "a", "b"]) == [2, 0, 1, 0]
    assert indices_of(source, class_index_map={"": None}) == [1, 0]


@pytest.mark.parametrize(
    "twin", ["caf\xe9 ", "\tcaf\xe9", "cafe\u0301", "\ufeffcaf\xe9", "caf\xe9\xa0"]
)
def test_outer_space_and_normal_form_make_no_class(given_as, twin):
    source = given_as(["caf\xe9", twin, "tea"])
    with provider_of(source) as provider:
        assert provider.class_counts == {"caf\xe9": 2, "tea": 1}
    assert indices_of(source, class_index_map={twin: 1, "tea": 0}) == [1, 1, 0]
    assert indices_of(named("caf\xe9", "tea", twin)) == [0, 1, 0]
    with pytest.raises(dp.ConfigError, match="one class"):
        indices_of(source, class_index_map=["caf\xe9", twin, "tea"])


@pytest.mark.parametrize(
    "pair", [("B cell", "b cell"), ("F", "f"), ("B  cell", "B cell"), ("B\u200bc", "Bc")]
)
def test_names_that_differ_by_case_need_the_map(pair):
    source = labelled([*pair, "T"])
    with pytest.raises(dp.ConfigError, match=r"differ only by case.*class_index_map"):
        everything(source)
    assert indices_of(source, class_index_map={pair[0]: 0, pair[1]: 0, "T": 1}) == [0, 0, 1]
    assert indices_of(source, class_index_map=[*pair, "T"]) == [0, 1, 2]
    assert len(indices_of(source, class_index_map={pair[0]: None})) == 2


def test_leaving_out_a_class_in_the_wrong_case_is_refused():
    with pytest.raises(dp.ConfigError, match=r"leaves out 'Noise'.*Write 'noise'"):
        everything(labelled(["noise", "signal"]), class_index_map={"Noise": None})


@pytest.mark.parametrize("bad", [["a", "b", "a"], {"a", "b"}, "ab", [0.5]])
def test_a_list_of_classes_has_each_once_and_in_an_order(bad):
    with pytest.raises(dp.ConfigError, match="class_index_map"):
        provider_of(labelled(["a", "b"]), class_index_map=bad)


@pytest.mark.parametrize("n_readers", [0, 1])
def test_running_providers_number_their_classes_alike(n_readers):
    train, val = labelled(["cat", "dog", "fox"]), labelled(["cat", "fox"])
    with provider_of(train) as first:
        with pytest.raises(
            dp.ConfigError, match=r"'fox' has the index 1 .* and 2 .*class_index_map=train.classes"
        ):
            indices_of(val, n_readers=n_readers)
        assert indices_of(val, class_index_map=first.classes, n_readers=n_readers) == [0, 2]
    assert indices_of(val) == [0, 1]


def test_the_provider_with_fewer_classes_may_start_first():
    with provider_of(labelled(["cat", "fox"])):
        for options in ({}, dict(class_index_map=["cat", "dog", "fox"])):
            with pytest.raises(dp.ConfigError, match=r"train.classes"):
                indices_of(labelled(["cat", "dog", "fox"]), **options)
    with (
        provider_of(named("signal", "noise"), make_class_index=True),
        pytest.raises(dp.ConfigError),
    ):
        indices_of(named("noise", "signal"))


def test_providers_that_have_nothing_to_do_with_each_other_are_left_alone():
    with provider_of(labelled(["cat", "dog", "fox"])):
        assert indices_of(labelled(["fox", "hen"])) == [0, 1]
        assert indices_of(labelled(["cat", "dog"])) == [0, 1]
        assert indices_of(labelled(["cat", "fox"]), class_index_map=["fox", "cat"]) == [1, 0]
        assert len(everything(labelled(["fox"]), make_class_index=False).x) == 1
    forgotten = provider_of(labelled(["cat", "dog", "fox"])).start()
    forgotten.itself = forgotten
    del forgotten
    assert indices_of(labelled(["fox"])) == [0]


@pytest.mark.parametrize("options", [{}, dict(class_weights="balanced")])
@pytest.mark.parametrize("how", ["glob", "link", "series", "label", "npy", "text"])
def test_the_same_rows_in_two_classes_are_refused(tmp_path, how, options):
    for name in ("ant", "antelope"):
        write(tmp_path / f"{name}.h5", x=np.arange(6), y=[b"ant"] * 6)
        np.save(tmp_path / f"{name}.npy", np.arange(6))
        (tmp_path / f"{name}.txt").write_text("1\n2\n")
    os.link(tmp_path / "ant.h5", tmp_path / "bee.h5")
    antelopes = dp.H5Source(tmp_path / "antelope.h5", "x", class_name="antelope")
    sources = {
        "glob": [[tmp_path / "ant*.h5", "x", "ant"], antelopes],
        "link": [[tmp_path / "ant.h5", "x", "ant"], [tmp_path / "bee.h5", "x", "bee"]],
        "series": [
            dp.H5Source(tmp_path / "ant*.h5", "x", class_name="ant", concatenate=True),
            antelopes,
        ],
        "label": [dp.H5Source(tmp_path / "ant*.h5", "x", label="y"), antelopes],
        "npy": [[tmp_path / f"{name}*.npy", "x", name] for name in ("ant", "antelope")],
        "text": [[tmp_path / f"{name}*.txt", None, name] for name in ("ant", "antelope")],
    }
    with pytest.raises(dp.ConfigError, match="row 0, is in two classes: 'ant' and"):
        everything(sources[how], **options)


def test_classes_may_share_a_file_but_not_a_row(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(10), other=np.arange(10, 20))
    both = [[path, "x", "low"], [path, "x", "high"]]
    assert indices_of(both, filter_function={"low": lambda *_: [0, 1], "high": lambda *_: [2]}) == [
        0,
        0,
        1,
    ]
    with pytest.raises(dp.ConfigError, match="row 1, is in two classes"):
        indices_of(both, filter_function={"low": lambda *_: [0, 1], "high": lambda *_: [1, 2]})
    assert len(indices_of([[path, "x", "a"], [path, {"x": "other"}, "b"]])) == 20
    halves = [
        dp.H5Source(path, "x", class_name=n, split=(n / 2, n / 2 + 0.5), split_by="range")
        for n in (0, 1)
    ]
    assert indices_of(halves) == [0] * 5 + [1] * 5


@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(
    ("marker", "dtype"),
    [
        (np.int16(-999), None),
        (np.int16(-999), "u1"),
        (np.uint8(255), None),
        (np.float32(9.96921e36), None),
        (np.float64("nan"), None),
    ],
    ids=str,
)
def test_a_fill_value_is_a_missing_label(tmp_path, marker, attribute, dtype):
    with h5py.File(
        write(tmp_path / "a.nc", x=np.arange(3), y=np.array([1, marker, 0], marker.dtype)), "a"
    ) as file:
        file["y"].attrs[attribute] = [marker]
    with pytest.warns(UserWarning, match="1 rows of"):
        batch = everything(dp.H5Source(tmp_path / "a.nc", "x", label=dp.Field("y", dtype=dtype)))
    assert (batch.x.tolist(), batch.class_index.tolist()) == ([0, 2], [1, 0])


@pytest.mark.parametrize("dtype", ["S4", h5py.string_dtype()])
def test_stored_text_may_be_empty_or_the_fill_value(tmp_path, dtype):
    with h5py.File(
        write(tmp_path / "a.nc", x=np.arange(4), y=np.array(["b", "", "n/a", "a"], dtype)), "a"
    ) as file:
        file["y"].attrs["_FillValue"] = "n/a"
    with pytest.warns(UserWarning, match="2 rows of"):
        assert indices_of(dp.H5Source(tmp_path / "a.nc", "x", label="y")) == [1, 0]
