"""Groups that are copied from a like one must be just what a full scan makes of them."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import dataprovider as dp
from dataprovider.samples.planning import lookalikes
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.parts import Site, scan_part
from tests.support import draws, everything

STORAGES = [
    {},
    dict(chunks=(2, 3)),
    dict(chunks=(4, 3), compression="gzip"),
    dict(chunks=(4, 1), compression="lzf"),
]
FIELDS = [
    {"x": "x"},
    {
        "x": dp.Field("x", sample_axis=None, ragged="pad"),
        "y": dp.Field("y", columns=[2, 0], sample_axis=None, ragged="pad"),
    },
    {"w": dp.Field("x", window=2, pad="edge"), "both": dp.Field(["y", "x"], dtype="f8")},
    {"p": dp.Field("x", sample_axis=(0, 1), window=2)},
]
dataset = st.tuples(st.sampled_from(["<f4", ">f4"]), st.sampled_from(STORAGES), st.booleans())


@settings(max_examples=draws(40))
@given(
    st.lists(st.tuples(st.sampled_from([4, 5]), dataset), min_size=1, max_size=3),
    st.sampled_from(FIELDS),
    st.booleans(),
)
def test_a_copy_equals_a_full_scan(tmp_path_factory, kinds, fields, user_block):
    path, rng = tmp_path_factory.mktemp("groups") / "a.h5", np.random.default_rng(0)
    with h5py.File(path, "w", userblock_size=512 * user_block) as file:
        for number, (rows, (dtype, storage, written)) in enumerate(3 * kinds):
            file[f"g{number}/y"] = rng.random((rows, 3))
            x = file.create_dataset(f"g{number}/x", (rows, 3), dtype, **storage)
            x[: rows if written or number < 2 else 0] = rng.random(3)
    source = dp.H5Source(path, fields, groups="g*")
    (piece,) = source.divide(source.locate()[0])
    assert source.scan(piece) == [
        replace(
            scan_part(Site(Examiner(source._context), str(path), name), source._wanted),
            group_address=address,
        )
        for name, address in piece.groups
    ]


def test_like_groups_are_scanned_once(tmp_path, monkeypatch):
    values, calls = np.arange(600.0).reshape(100, 2, 3), []
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, own in enumerate(values):
            file.create_dataset(
                f"g{number}/x", data=own, compression="gzip" if number % 2 else None
            ).attrs["n"] = number
    monkeypatch.setattr(
        lookalikes, "scan_part", lambda *a, **k: calls.append(a) or scan_part(*a, **k)
    )
    assert np.array_equal(
        everything(dp.H5Source(tmp_path / "a.h5", "x", groups="g*")).x, values.reshape(-1, 3)
    )
    assert len(calls) == 2


@pytest.mark.parametrize("meaning", ["enum", "flags"])
def test_a_later_group_with_other_meanings_is_noticed(tmp_path, meaning):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, names in enumerate(["a b", "a b", "b a"]):
            codes = h5py.enum_dtype({name: at for at, name in enumerate(names.split())}, "i1")
            x = file.create_dataset(
                f"g{number}/x", data=[0, 1], dtype=codes if meaning == "enum" else "i1"
            )
            x.attrs.update(
                dict(flag_meanings=names, flag_values=[0, 1]) if meaning == "flags" else {}
            )
    with pytest.raises(dp.DataError, match="g2"):
        everything(dp.H5Source(tmp_path / "a.h5", "x", groups="g*"))
