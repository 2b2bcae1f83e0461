"""`Field(values=...)`. Drawn mixtures of it are in test_anywhere_against_numpy.py."""

import io
from pathlib import Path

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import cli, everything, numbered, write

pd = pytest.importorskip("pandas")


@pytest.fixture
def slides(tmp_path):
    """Three files of two rows, whose natural order is not that of their names as text."""
    for number, name in enumerate(["s1", "s2", "s10"]):
        numbered(tmp_path / f"{name}.h5", 2, width=1, start=2 * number)
    return tmp_path / "s*.h5"


def values_of(path, values, groups=None, **options):
    fields = {"x": "x", "v": dp.Field(values=values, **options)}
    return everything(dp.H5Source(path, fields, groups=groups))


@pytest.mark.parametrize(
    "values",
    [
        {"s10": 3, "s1": 1, "s2": 2, "unused": 9},
        {"s10.h5": 3, " s1 ": 1, "\ufeffs2": 2},
        pd.Series([3, 1, 2], index=["s10", "s1", "s2"]),
        pd.Series([3, 1, 2, 0], index=["s10", "s1", "s2", None]),
        [1, 1, 2, 2, 3, 3],
        pd.Series([1, 1, 2, 2, 3, 3], index=[5, 6, 8, 9, 11, 12], dtype="Int64"),
        pd.Categorical([1, 1, 2, 2, 3, 3]),
        lambda file: int(file["x"][0, 0]) // 2 + 1,
        lambda file: file["x"][:, 0] // 2 + 1,
    ],
)
def test_every_form_gives_the_same_values(slides, values):
    batch = values_of(slides, values)
    assert (batch.v.dtype, batch.v.tolist()) == (np.int64, [1, 1, 2, 2, 3, 3])


def test_values_take_the_options_of_a_field(slides):
    table = np.arange(18.0).reshape(6, 3)
    assert np.array_equal(values_of(slides, table, columns=[2, 0]).v, table[:, [2, 0]])
    batch = values_of(slides, np.arange(6), window=2, dtype="f4")
    assert (batch.v.dtype, batch.v.tolist()) == (np.float32, [[0, 1], [2, 3], [4, 5]])
    batch = values_of(slides, [[1], [], [2, 3], [4], [5], [6]], ragged="concat")
    assert (batch.v.tolist(), batch.v_length.tolist()) == ([1, 2, 3, 4, 5, 6], [1, 0, 2, 1, 1, 1])
    whole = values_of(slides, lambda file: np.eye(3), sample_axis=None)
    assert np.array_equal(whole.v, np.tile(np.eye(3), (6, 1, 1)))
    vectors = values_of(slides, pd.DataFrame(table[:3], index=["s1", "s2", "s10"]))
    assert np.array_equal(vectors.v, table[:3].repeat(2, axis=0))


def test_empty_cells_are_missing_values(slides):
    text = "id,age,site,count\ns1,61,lung,1\ns2,,,\ns10,48,skin,3\n"
    table = pd.read_csv(io.StringIO(text), index_col="id", dtype={"count": "Int64"})
    assert values_of(slides, table["site"]).v[::2].tolist() == ["lung", "", "skin"]
    assert np.array_equal(values_of(slides, table["count"]).v[::2], [1, np.nan, 3], equal_nan=True)
    for given in (table["count"], table["count"].repeat(2).array, {"s1": 1, "s10": 3}):
        batch = values_of(slides, given, default=-1)
        assert (batch.v.dtype, batch.v[::2].tolist()) == (np.int64, [1, -1, 3])
        assert batch.v_present[::2].tolist() == [True, False, True]
    for column in ("site", "age"):
        with pytest.warns(UserWarning, match="2 rows .* missing value"):
            batch = everything(dp.H5Source(slides, "x", label=dp.Field(values=table[column])))
        assert batch.x.ravel().tolist() == [0, 1, 4, 5]


def test_a_categorical_label_has_all_its_categories(slides):
    kind = pd.CategoricalDtype(["tumour", "normal", "other"])
    column = pd.Series(["tumour", "normal", "tumour"], index=["s1", "s2", "s10"], dtype=kind)
    source = dp.H5Source(slides, "x", label=dp.Field(values=column))
    with dp.DataProvider(source, batch_size=6, shuffle=False, n_readers=0) as provider:
        assert provider.classes == ["normal", "other", "tumour"]
        assert provider[0].class_index.tolist() == [2, 2, 0, 0, 2, 2]


def test_groups_go_by_their_last_name_or_by_their_file(tmp_path):
    for name in "ab":
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.update({"data/demo_0/x": [0], "data/demo_1/x": [1]})
    path = tmp_path / "*.h5"
    assert values_of(path, {"demo_0": 5, "demo_1": 6}, "data/*").v.tolist() == [5, 6, 5, 6]
    assert values_of(path, {"a": 5, "b": 6}, "data/*").v.tolist() == [5, 5, 6, 6]
    assert values_of(path, [1, 2, 3, 4], "data/*").v.tolist() == [1, 2, 3, 4]


def test_a_table_can_say_which_rows_are_samples(tmp_path):
    path = numbered(tmp_path / "a.h5", 10, width=1)
    fields = {"x": dp.Field("x", index=dp.Field(values=[7, 2, 7])), "v": dp.Field(values=[1, 2, 3])}
    batch = everything(dp.H5Source(path, fields), n_readers=1)
    assert (batch.x.ravel().tolist(), batch.v.tolist()) == ([7, 2, 7], [1, 2, 3])


def test_other_sources_are_split_by_outside_values():
    patients = dp.Field(values=[f"p{row // 5}" for row in range(50)])
    source = dp.DatasetSource(list(range(50)), split=(0, 0.8), split_by=patients)
    (rows,) = everything(source)
    assert len(rows) == 40 and len(set(rows // 5)) == 8
    for options in ({"dtype": int}, {"index": dp.Field(values=[0] * 50)}):
        changed = dp.Field(values=np.arange(50) / 5, **options)
        with pytest.raises(dp.ConfigError, match="takes no index, columns or dtype"):
            everything(dp.DatasetSource(list(range(50)), split=(0, 0.8), split_by=changed))


def test_an_array_needs_a_dataset_that_counts_each_files_rows(slides, tmp_path):
    write(tmp_path / "s3.h5", other=[0, 1])
    fields = {"x": dp.Field("x", default=0), "v": dp.Field(values=range(8))}
    with pytest.raises(dp.ConfigError, match=r"no dataset tells how many rows .*s3\.h5"):
        everything(dp.H5Source(slides, fields))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (range(5), "5 entries, but the source of .* has 6 stored rows"),
        ({"s1": 1, "S2": 2}, "no key for 2 of .*: 's2', 's10'.*default="),
        ({"cell": 1}, "no key for 3 of .*to_numpy"),
        ({"s1": 1, "s1.h5": 2, "s2": 2, "s10": 3}, "two keys for"),
        (pd.Series([1, 2, 3, 4], index=["s1", "s1 ", "s2", "s2"]), "2 come again: 's1', 's2'"),
        ([1, "n/a", 2, 3, 4, 5], "mix text, such as 'n/a', with others"),
        ([], "Is the table empty"),
        ("table.csv", "no array, mapping or function"),
        (pd.Series([2**60 + 1, None] * 3, dtype="Int64"), "a float cannot hold"),
        (pd.cut(range(6), 2), r"Interval.*astype\(str\)"),
    ],
)
def test_bad_values_are_refused(slides, values, message):
    with pytest.raises(dp.ConfigError, match=message):
        values_of(slides, values)


def test_a_function_that_fails_or_gives_another_length_is_named(slides):
    with pytest.raises(dp.WorkerError, match=r"Field\(values=.*s1\.h5.*KeyError"):
        values_of(slides, lambda file: file["nothing"])
    with pytest.raises(dp.DataError, match="'values' has 3 rows but 'x' has 2"):
        values_of(slides, lambda file: [1, 2, 3])


def test_names_that_would_meet_the_wrong_file_are_refused(tmp_path):
    for name in ("train/007.h5", "train/012.h5", "test/007.h5"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        numbered(tmp_path / name, 1)
    with pytest.raises(dp.ConfigError, match="names both"):
        values_of(tmp_path / "*/*.h5", {"007": 1, "012": 2})
    by_folder = {"test/007": 1, "train/007": 2, "012": 3}
    assert values_of(tmp_path / "*/*.h5", by_folder).v.tolist() == [1, 2, 3]

    as_numbers = pd.read_csv(io.StringIO("id,age\n012,61\n007,48\n"), index_col="id")["age"]
    with pytest.raises(dp.ConfigError, match="read them as text"):
        values_of(tmp_path / "train", as_numbers)


@pytest.mark.parametrize("role", ["fields", "label", "split_by"])
def test_values_count_in_a_state(tmp_path, role):
    path = numbered(tmp_path / "a.h5", 5000)

    def provider(changed_row):
        values = np.arange(5000) % 2
        field = dp.Field(values=np.where(np.arange(5000) == changed_row, 1 - values, values))
        arguments = {"fields": "x", role: {"v": field} if role == "fields" else field}
        return dp.DataProvider(dp.H5Source(path, **arguments), batch_size=4, n_readers=0)

    with provider(2500) as first, provider(2500) as same, provider(2501) as other:
        same.load_state_dict(first.state_dict())
        with pytest.raises(dp.ConfigError, match="content of the data"):
            other.load_state_dict(first.state_dict())


def test_values_are_copied_and_tell_two_services_apart(slides):
    def provider(ages):
        source = dp.H5Source(slides, {"x": "x", "age": dp.Field(values=ages)})
        return dp.DataProvider(source, batch_size=6, shuffle=False, n_readers=1)

    ages = np.arange(6)
    first = provider(ages)
    ages[3] = 99
    with dp.connect("ages", start=first) as handle:
        assert handle[0].age.tolist() == list(range(6))
        dp.connect("ages", start=provider(np.arange(6))).close()
        with pytest.raises(dp.ServiceError, match="source 1"):
            dp.connect("ages", start=provider(ages))
    assert cli("stop", "ages").returncode == 0


def test_values_joins_and_segments_in_a_config(slides, tmp_path):
    np.save(tmp_path / "ages.npy", np.arange(6) + 40)
    (tmp_path / "clinic.py").write_text(
        "def sites(): return {'s1': 'lung', 's2': 'skin', 's10': 'lung'}\n"
        "def backwards(file): return [1, 0]\n"
        "def ends(file): return [1]\n"
    )
    (tmp_path / "a.toml").write_text("""
        batch_size = 6
        shuffle = false
        n_readers = 0
        [[sources]]
        path = "s*.h5"
        segments = "clinic:ends"
        label = { values = "clinic:sites" }
        stratify = true
        fields.age = { values = "ages.npy" }
        fields.x = { index = { values = "clinic:backwards" } }
    """)
    with dp.DataProvider.from_config(tmp_path / "a.toml") as provider:
        batch = provider[0]
        assert len(provider.files) == 6
    assert batch.age.tolist() == [40, 41, 42, 43, 44, 45]
    assert batch.x.ravel().tolist() == [1, 0, 3, 2, 5, 4]
    assert batch.class_index.tolist() == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "keys",
    [
        ["b", 12, "a"],
        [Path("b.h5"), Path("12.h5"), Path("a.h5")],
        ["./b.h5", "./12.h5", "./a.h5"],
        ["b", 12.0, "a"],
        pd.MultiIndex.from_arrays([["b", "12", "a"]]),
    ],
)
def test_any_index_of_names_goes_by_name(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    for name in ("12", "a", "b"):
        numbered(tmp_path / f"{name}.h5", 1)
    assert values_of("*.h5", pd.Series([3, 1, 2], index=keys)).v.tolist() == [1, 2, 3]


def test_an_xarray_goes_by_its_coordinate(slides):
    xarray = pytest.importorskip("xarray")
    values = xarray.DataArray([3, 1, 2], coords={"slide": ["s10", "s1", "s2"]})
    assert values_of(slides, values).v[::2].tolist() == [1, 2, 3]


def test_an_index_that_names_files_in_another_order_is_refused(slides):
    def bags(**arguments):
        return everything(dp.H5Source(slides, dp.Field("x", sample_axis=None), **arguments))

    names = ["s1", "s10", "s2"]
    indices = [
        pd.MultiIndex.from_arrays([["p", "p", "q"], names]),
        pd.Index([1, 10, 2], name="slide"),
        pd.Index([2, 1, 77], name="slide"),
    ]
    for index in indices:
        with pytest.raises(dp.ConfigError, match=r"another order: the entry of .* would go to"):
            bags(label=dp.Field(values=pd.Series([0, 2, 1], index=index)))
    by_rows = pd.concat({name: pd.Series([0, 1]) for name in names})
    with pytest.raises(dp.ConfigError, match=r"entry of 's10' would go to .*s2\.h5"):
        values_of(slides, by_rows)
    with pytest.raises(dp.ConfigError, match=r"label counts by position.*Field\(values="):
        bags(label=pd.Series([0, 2, 1], index=names))

    # These are in the order of the files, or have only the line numbers of a sorted table.
    assert bags(label=pd.Series([0, 1, 2], ["s1", "s2", "s10"])).class_index.tolist() == [0, 1, 2]
    for index in (pd.Index([1, 2, 10], name="slide"), [2, 0, 1]):
        label = dp.Field(values=pd.Series([0, 1, 2], index=index))
        assert bags(label=label).class_index.tolist() == [0, 1, 2]


def test_a_group_goes_by_h5pys_name_and_by_its_file_with_its_last_name(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.h5", **{"data/demo_0/x": [0], "data/demo_1/x": [1]})
    values = {"/data/demo_0": 5, "b::demo_1": 6}
    assert values_of(tmp_path / "*.h5", values, "data/*", default=0).v.tolist() == [5, 0, 5, 6]


def test_a_file_without_rows_needs_no_key(slides, tmp_path):
    write(tmp_path / "s3.h5", x=np.zeros((0, 1), int))
    write(tmp_path / "s4.h5")
    assert values_of(slides, {"s1": 1, "s2": 2, "s10": 3}).v[::2].tolist() == [1, 2, 3]
    with pytest.raises(dp.ConfigError, match=r"no key for 1 of .*: 's2'"):
        values_of(slides, {"s1": 1, "s10": 3})


def test_a_default_stands_in_for_an_empty_cell_in_every_form(slides):
    table = pd.DataFrame({"age": [61, None, 48], "size": [None, None, 2]}, ["s1", "s2", "s10"])
    ages = table["age"]
    for given in (ages.to_dict(), ages.repeat(2).to_numpy(), ages.repeat(2).tolist()):
        batch = values_of(slides, given, default=-1)
        assert batch.v[::2].tolist() == [61, -1, 48]
        assert batch.v_present[::2].tolist() == [True, False, True]
    for default in (-1, [-1, -2]):
        batch = values_of(slides, table, default=default)
        expected = table.fillna(dict(zip(table, np.broadcast_to(default, 2), strict=True)))
        assert np.array_equal(batch.v[::2], expected)
        assert batch.v_present[::2].tolist() == [True, False, True]

    def sites(file):
        return ["lung", None] if file["x"][0, 0] else [None, None]

    assert values_of(slides, sites, default="?").v.tolist() == ["?", "?", "lung", "?", "lung", "?"]


def test_arrow_columns_keep_their_integers_text_and_nulls(slides):
    pa = pytest.importorskip("pyarrow")
    numbers = pa.chunked_array([[1, None, 3], [4, 5, 2**60 + 1]])
    assert values_of(slides, numbers, default=-1).v.tolist() == [1, -1, 3, 4, 5, 2**60 + 1]
    for words in (["a", None, "c"] * 2, ["a", "b", "c"] * 2):
        for given in (pa.array(words), pa.array(words).dictionary_encode()):
            assert values_of(slides, given).v.tolist() == [word or "" for word in words]
    lists = values_of(slides, pa.array([[1], [2, 3], [], [4], [5], [6]]), ragged="concat")
    assert lists.v.tolist() == [1, 2, 3, 4, 5, 6]


def test_categories_without_rows_count_wherever_the_categorical_comes_from(slides):
    def kinds(n_files):
        return pd.Categorical(["b", "c"] * n_files, categories=["a", "b", "c"])

    labels = [
        dp.Field(values=kinds(3)),
        dp.Field(values=lambda _: kinds(1)),
        dp.Field(values=kinds(3), index="x"),
        dp.Field(values=lambda _: kinds(3), index="x"),
    ]
    for label in labels:
        assert everything(dp.H5Source(slides, "x", label=label)).class_index.tolist() == [1, 2] * 3


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": 1.5, "b": 2.5}, {"columns": ["b"]}, r"Field\(values=table\[\['b'\]\]\)"),
        ({"a": 1.5, "b": "lung"}, {}, "text in the column 'b', and numbers"),
        ({"a": 1.5, "b": 2**60 + 1}, {}, "'b' has integers that .* would round"),
    ],
)
def test_columns_that_make_no_field_are_refused(slides, columns, options, message):
    with pytest.raises(dp.ConfigError, match=message):
        values_of(slides, pd.DataFrame(columns, index=range(6)), **options)
