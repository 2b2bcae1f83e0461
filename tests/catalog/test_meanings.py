"""Files that disagree about what their numbers mean are refused, with both their names."""

import pickle

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything


def enum(file, names):
    file["x"] = np.zeros(4, h5py.enum_dtype({name: code for code, name in enumerate(names)}, "i1"))
    return "x"


def enum_member(file, names):
    kind = h5py.enum_dtype({name: code for code, name in enumerate(names)}, "i1")
    file["x"] = np.zeros(4, [("pt", "f4"), ("kind", kind)])
    return dp.Field("x", columns="kind")


def categories(file, names):
    file["obs/type/codes"], file["obs/type/categories"] = np.zeros(4, "i1"), names
    return "obs/type/codes"


def flags(file, names):
    file["x"] = np.zeros(4, "i1")
    file["x"].attrs.update(
        flag_values=np.arange(len(names)), flag_meanings=np.bytes_(" ".join(names))
    )
    return "x"


def pandas_fixed(file, names):
    file["df/block0_values"], file["df/block0_items"] = (
        np.zeros((4, len(names))),
        np.array(names, "S"),
    )
    return "df/block0_values"


def pandas_table(file, names):
    file["df/table"] = np.zeros(4, [("index", "i8"), ("values_block_0", "f8", (len(names),))])
    file["df/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(names, 0))
    return dp.Field("df/table", columns="values_block_0")


def genes(file, names):
    file["X"], file["var/symbol"] = np.zeros((4, len(names))), names
    file["var"].attrs["_index"] = "symbol"
    return "X"


def two_files(folder, store, first, second):
    for number, names in enumerate([first, second]):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            field = store(file, list(names))
    return field


@pytest.mark.parametrize(
    "store", [enum, enum_member, categories, flags, pandas_fixed, pandas_table, genes]
)
@pytest.mark.parametrize("other", ["bac", "abd"])
def test_other_names_or_another_order_are_refused(tmp_path, store, other):
    field = two_files(tmp_path, store, "abc", other)
    with pytest.raises(dp.DataError, match=r"1\.h5: the .* differ from those of .*0\.h5"):
        everything([dp.H5Source(tmp_path / f"{number}.h5", field) for number in range(2)])
    assert len(everything(dp.H5Source(tmp_path, two_files(tmp_path, store, "abc", "abc")))[0]) == 8


@pytest.mark.parametrize("store", [enum, categories])
def test_labels_may_gain_codes_but_not_move_them(tmp_path, store):
    name = two_files(tmp_path, store, "ab", "abc")
    assert len(everything(dp.H5Source(tmp_path, name, label=name))[0]) == 8
    two_files(tmp_path, store, "abc", "bc")
    with pytest.raises(dp.DataError, match="of the label differ"):
        everything(dp.H5Source(tmp_path, name, label=name))


def test_only_the_wanted_columns_must_agree_however_many_there_are(tmp_path):
    names = [f"gene{number}" for number in range(1000)]
    two_files(tmp_path, genes, names, [*names[:-2], names[-1], names[-2]])
    assert everything(dp.H5Source(tmp_path, dp.Field("X", columns=[0, 900]))).X.shape == (8, 2)
    with pytest.raises(dp.DataError, match="var names"):
        everything(dp.H5Source(tmp_path, "X"))
