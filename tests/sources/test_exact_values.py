"""Stacking and series round no value, and a series takes equal values however they are stored."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from dataprovider.samples.planning import part_storage
from tests.support import everything, write

LARGE = 2**60 + 1
ROUNDED = rf"has the value {LARGE}, which would be rounded.*dtype="


def table(path, ids):
    ids = np.array(ids)
    records = np.rec.fromarrays([ids, np.ones(len(ids), "f4")], names="id,energy")
    columns = dict(id=ids, energy=records.energy, pairs=np.stack([ids, np.zeros_like(ids)], axis=1))
    with h5py.File(
        write(
            path, records=records, floats=np.ones((len(ids), 2)), splits=[0, len(ids)], **columns
        ),
        "a",
    ) as file:
        file.attrs["last"] = records[-1]
    return path


STACKS = [
    dict(dataset=["id", "energy"]),
    dict(dataset=["id", "energy"], window=2),
    dict(dataset=["id", "energy"], row_splits="splits"),
    dict(dataset=["pairs", "floats"], columns=0),
    dict(dataset=["pairs", "floats"], sample_axis=(0, 1)),
    dict(dataset=["pairs", "floats"], sample_axis=None),
    dict(dataset="records", columns=["energy", "id"]),
    dict(dataset=".", attribute="last", columns=["energy", "id"]),
]


@pytest.mark.parametrize("stack", STACKS)
def test_stacking_refuses_only_the_values_that_it_would_round(tmp_path, stack):
    path = table(tmp_path / "a.h5", [1, 2**60, LARGE])
    with pytest.raises(dp.DataError, match=ROUNDED):
        everything(dp.H5Source(path, {"x": dp.Field(**stack)}))
    assert everything(dp.H5Source(path, {"x": dp.Field(**stack, dtype="f8")})).x.max() == 2**60
    assert (
        everything(
            dp.H5Source(table(tmp_path / "b.h5", [1, 2, 2**60]), {"x": dp.Field(**stack)})
        ).x.max()
        == 2**60
    )


def test_large_values_in_other_columns_are_no_matter(tmp_path):
    fields = {"x": dp.Field(["pairs", "floats"], columns=1), "ids": dp.Field("pairs", columns=0)}
    batch = everything(dp.H5Source(table(tmp_path / "a.h5", [LARGE]), fields))
    assert batch.x.tolist() == [[0, 1]] and batch.ids.tolist() == [LARGE]


@pytest.mark.parametrize("largest", [np.int64(2**63 - 1), np.uint64(2**64 - 1)])
def test_the_largest_integers_are_rounded_too(tmp_path, largest):
    with pytest.raises(dp.DataError, match="would be rounded"):
        everything(dp.H5Source(table(tmp_path / "a.h5", [largest]), {"x": ["id", "energy"]}))


def test_the_columns_of_a_frame(tmp_path):
    pytest.importorskip("tables")
    pytest.importorskip("pandas").DataFrame({"id": [LARGE], "energy": [0.5]}).to_hdf(
        tmp_path / "a.h5", key="df"
    )
    with pytest.raises(dp.DataError, match=ROUNDED):
        everything(dp.H5Source(tmp_path, "df"))


def test_the_scan_looks_at_the_first_rows_and_readers_at_all(tmp_path, monkeypatch):
    source = dp.H5Source(table(tmp_path / "a.h5", [1, 2, 3, LARGE]), {"x": ["id", "energy"]})
    with pytest.raises(dp.DataError, match=ROUNDED):
        dp.DataProvider(source, batch_size=2, n_readers=0).start()
    monkeypatch.setattr(part_storage, "_MAX_CHECKED_BYTES", 8)
    with dp.DataProvider(source, batch_size=2, n_readers=0, shuffle=False) as provider:
        assert provider[0].x.tolist() == [[1, 1], [2, 1]]
        with pytest.raises(dp.DataError, match=ROUNDED):
            provider[1]


@pytest.mark.parametrize("other", ["f8", "u8"])
@pytest.mark.parametrize("options", [{}, dict(sample_axis=(0,))])
def test_a_series_casts_each_file_by_itself(tmp_path, other, options):
    write(tmp_path / "1.h5", x=np.array([LARGE]))
    write(tmp_path / "2.h5", x=np.array([5], other))
    assert everything(
        dp.H5Source(tmp_path, dp.Field("x", dtype="i8", **options), concatenate=True)
    ).x.tolist() == [
        LARGE,
        5,
    ]
    with pytest.raises(dp.DataError, match="dtype="):
        everything(dp.H5Source(tmp_path, dp.Field("x", **options), concatenate=True))


def test_a_series_of_equal_records_in_other_layouts(tmp_path):
    members = [("energy", "f4"), ("name", h5py.string_dtype()), ("hits", "i2")]
    records = np.array([(1, "é", 2), (3, "b", 4)], members)
    turned = np.array([(2, "é", 1), (4, "b", 3)], [("hits", ">i2"), members[1], members[0]])
    write(tmp_path / "1.h5", x=records)
    write(tmp_path / "2.h5", dict(shuffle=True), x=records)
    write(tmp_path / "3.h5", dict(compression="gzip"), x=turned)
    fields = {
        "numbers": dp.Field("x", columns=["energy", "hits"], window=2),
        "hits": dp.Field("x", columns="hits"),
        "name": dp.Field("x", columns="name"),
    }
    batch = everything(dp.H5Source(tmp_path, fields, concatenate=True))
    rows = [[1, 2], [3, 4]] * 3
    assert batch.numbers.tolist() == [rows[start : start + 2] for start in range(5)]
    assert batch.hits.tolist() == [2, 4, 2, 4, 2] and batch.name.tolist() == [
        "é",
        "b",
        "é",
        "b",
        "é",
    ]
