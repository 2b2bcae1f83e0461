"""Samples that are not one stored row: what the property tests do not draw, and what is refused."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from dataprovider import Field, H5Source
from tests.support import everything, frozen, write

Z = np.zeros


def test_keyed_pairs(tmp_path):
    datasets = {
        f"{kind}/{key}": np.full(2, value + more)
        for kind, more in (("ir", 0), ("vis", 10))
        for value, key in enumerate("ab")
    }
    fields = {"ir": Field(".", sample_axis=None), "vis": Field("/vis/{}", sample_axis=None)}
    batch = everything(H5Source(write(tmp_path / "a.h5", **datasets), fields, groups="ir/*"))
    assert batch.ir.tolist() == [[0, 0], [1, 1]] and batch.vis.tolist() == [[10, 10], [11, 11]]
    with pytest.raises(dp.ConfigError, match="vis/c"):
        everything(
            H5Source(write(tmp_path / "b.h5", **datasets, **{"ir/c": Z(2)}), fields, groups="ir/*")
        )


def test_blobs_of_many_sizes(tmp_path):
    blobs = [bytes(range(n + 1)) + b"\0" for n in range(4)]
    path = write(tmp_path / "a.h5", **{f"img_{n}": np.void(blob) for n, blob in enumerate(blobs)})
    rows, lengths = everything(
        H5Source(path, {"x": Field(".", sample_axis=None, ragged="pad")}, groups="*")
    )
    assert [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)] == blobs


def test_labels_from_an_array_and_from_a_function(tmp_path):
    for number in range(2):
        write(tmp_path / f"{number}.h5", x=np.arange(3) + 3 * number)
    batch = everything(H5Source(tmp_path, Field("x", window=2), label=np.array(list("abcdef"))))
    assert batch.x[:, 0].tolist() == batch.class_index.tolist() == [0, 1, 3, 4]
    assert (
        everything(
            H5Source(tmp_path, "x", label=lambda file: file["x"][:] % 2)
        ).class_index.tolist()
        == [0, 1] * 3
    )
    with pytest.raises(dp.ConfigError, match=r"5 entries.*6 stored rows"):
        everything(H5Source(tmp_path, "x", label=[0] * 5))


def test_overlapping_rows_from_a_function(tmp_path):
    field = Field("t", row_splits=lambda file: [[0, 3], [2, 4], [4, 4]], ragged="concat")
    batch = everything(H5Source(write(tmp_path / "a.h5", t=np.arange(5)), {"t": field}))
    assert batch.t.tolist() == [0, 1, 2, 2, 3] and batch.t_length.tolist() == [3, 2, 0]


def test_joined_rows_are_written_and_read_back(tmp_path):
    path = write(
        tmp_path / "a.h5", x=np.arange(24).reshape(12, 2), n=[2, 0, 3, 1, 1, 1, 4], y=np.arange(7)
    )
    options = dict(batch_size=3, shuffle=False, n_readers=0)
    batches = list(
        dp.DataProvider(
            H5Source(path, {"x": Field("x", row_lengths="n", ragged="concat"), "y": "y"}), **options
        )
    )
    assert dp.H5Writer(tmp_path / "b.h5").write(batches) == 7
    again = dp.DataProvider(
        H5Source(tmp_path / "b.h5", {"x": Field("x", ragged="concat"), "y": "y"}), **options
    )
    assert frozen(again) == frozen(batches)


def test_the_new_options_in_toml(tmp_path):
    write(tmp_path / "a.h5", u=np.arange(24).reshape(2, 12), c=5, flat=np.arange(4))
    (tmp_path / "shape_functions.py").write_text(
        "kind = lambda file: 'a'\nsplits = lambda file: [0, 1, 4]\n"
    )
    (tmp_path / "grid.toml").write_text("""batch_size = 99
        [[sources]]
        path = "a.h5"
        stride = [1, 4]
        label = "shape_functions:kind"
        fields.u = { sample_axis = [0, 1], window = ["none", 2], step = [1, 3] }
        fields.c = { sample_axis = "none" }""")
    (tmp_path / "flat.toml").write_text("""batch_size = 99
        sources = [{ path = "a.h5", fields.flat = { row_splits = "shape_functions:splits" } }]""")
    grid, flat = (
        dp.DataProvider.from_config(tmp_path / f"{name}.toml", shuffle=False, n_readers=0)[0]
        for name in ("grid", "flat")
    )
    assert (
        sorted(grid.u.tolist()) == [[n, n + 3] for n in range(0, 24, 4)]
        and grid.c.tolist() == [5] * 6
    )
    assert flat.flat.tolist() == [[0, 0, 0], [1, 2, 3]]


@pytest.mark.parametrize("constant", [7, np.arange(5)])
def test_a_constant_among_rows_is_told_its_cure(tmp_path, constant):
    path = write(tmp_path / "a.h5", x=Z(3), c=constant)
    with pytest.raises(dp.DataProviderError, match="sample_axis=None"):
        everything(H5Source(path, ["x", "c"]))
    assert np.array_equal(
        everything(H5Source(path, ["x", Field("c", sample_axis=None)])).c, [constant] * 3
    )


GRID = dict(sample_axis=(0, 1), window=2)


@pytest.mark.parametrize(
    ("datasets", "fields", "options", "said"),
    [
        (dict(x=Z(9), s=[0, 5, 3, 9]), Field("x", row_splits="s"), {}, "goes backwards in row 1"),
        (dict(x=Z(9), s=[0, 5, 10]), Field("x", row_splits="s"), {}, "past the end"),
        (dict(x=Z(9), s=[5, 9]), Field("x", row_splits="s"), {}, "each row's stop"),
        (dict(x=Z(9), n=[5, -1, 5]), Field("x", row_lengths="n"), {}, "negative length"),
        (dict(x=Z(9), n=[5, 3]), Field("x", row_lengths="n"), {}, "adds up to 8"),
        (dict(x=Z(9), n=[5.5, 3.5]), Field("x", row_lengths="n"), {}, "should have N lengths"),
        (
            dict(x=Z((4, 6)), y=Z((4, 5))),
            [Field("x", **GRID), Field("y", **GRID)],
            {},
            "grids do not agree",
        ),
        (dict(x=Z((4, 1))), Field("x", **GRID), {}, "smaller window, or pad"),
        (dict(x=Z((4, 6))), Field("x", **GRID), dict(stride=(1, 2, 3)), "stride"),
        (dict(x=Z(5), y=Z(4)), "x", dict(label="y"), "5 rows|4 rows"),
        (
            {"a/x": Z((3, 2)), "b/x": Z((3, 4))},
            "x",
            dict(groups="*", concatenate=True),
            "one series",
        ),
        (dict(x=["a"]), Field("x", unpack=True), {}, "only numbers"),
    ],
)
def test_bad_layouts_are_refused_at_the_start(tmp_path, datasets, fields, options, said):
    source = H5Source(write(tmp_path / "a.h5", **datasets), fields, **options)
    with pytest.raises(dp.DataProviderError, match=said):
        dp.DataProvider(source, batch_size=1, n_readers=0).start()


@pytest.mark.parametrize(
    "options",
    [
        dict(step=2),
        dict(window=(2, 2)),
        dict(sample_axis=(0, 1), window=(2, 2, 2)),
        dict(sample_axis=None, window=2),
        dict(row_splits="a", row_lengths="b"),
        dict(row_splits="a", window=2),
        dict(unpack=True, dtype=int),
    ],
)
def test_options_that_make_no_sense_together(options):
    with pytest.raises(dp.ConfigError, match=r"Field\('x'\)"):
        Field("x", **options)


def test_a_filter_on_a_grid_has_an_entry_for_each_start(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(30).reshape(5, 6)
    source = H5Source(tmp_path / "a.h5", Field("x", **GRID), stride=2)
    batch = everything(
        source, filter_function=lambda file, _: np.eye(2, 3, dtype=bool), make_file_index=True
    )
    assert batch.file_index.tolist() == [[0, 0, 0], [0, 2, 2]] and batch.x[:, 0, 0].tolist() == [
        0,
        14,
    ]
