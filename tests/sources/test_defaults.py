"""Rows that were never written are refused, and `Field(default=...)` stands in for what a file does
not have.
"""

import itertools
import pickle

import h5py
import numpy as np
import pytest

import dataprovider as dp
from dataprovider.samples.planning import lookalikes, parts
from dataprovider.samples.regions import Region
from dataprovider.samples.stored import Reach
from tests.support import everything, frozen, joined, write

TEXT = h5py.string_dtype()
NEVER = r"never written.*filter_function.*default="


def partly_written(path, dtype="f4", row=(4,), written=((0, 20), (30, 40)), libver=None, **options):
    """`x` has 50 rows, and 1 wherever it was written. `n` numbers the rows."""
    options = dict(chunks=(10, *row)) | options
    with h5py.File(path, "w", libver=libver) as file:
        file["n"] = np.arange(50)
        dataset = file.create_dataset("x", (50, *row), dtype, **options)
        for start, stop in written:
            dataset[start:stop] = np.full((stop - start, *row), "1" if dtype == TEXT else 1, dtype)
    return path


IS_WRITTEN = np.repeat([True, True, False, True, False], 10)
LAYOUTS = {
    "small chunks": {},
    "gzip": dict(compression="gzip"),
    "tiles": dict(chunks=(10, 3), compression="lzf"),
    "read by h5py": dict(dtype="i4", scaleoffset=0),
    "turned index": dict(chunks=(10, 2), maxshape=(50, None), libver="latest", compression="gzip"),
    "text": dict(dtype=TEXT, row=()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("remote", [False, True])
def test_unwritten_chunks_are_refused_filtered_or_stood_in_for(tmp_path, web, layout, remote):
    path = partly_written(tmp_path / "a.h5", **LAYOUTS[layout])
    path = f"{web.url}/a.h5" if remote else path
    with pytest.raises(
        dp.DataError, match=r"'x' has rows that were never written, from row 20 on.*default="
    ):
        everything(dp.H5Source(path, "x"))
    assert len(everything(dp.H5Source(path, "x"), filter_function=lambda *_: IS_WRITTEN).x) == 30
    with pytest.raises(dp.DataError, match=NEVER):
        everything(dp.H5Source(path, "x"), filter_function=lambda *_: [0, 49])

    one, default = ("1", "none") if layout == "text" else (1, -1)
    batch = everything(dp.H5Source(path, dp.Field("x", default=default)))
    assert (
        list(batch.keys()) == ["x", "x_present"] and batch.x_present.tolist() == IS_WRITTEN.tolist()
    )
    assert (batch.x[IS_WRITTEN] == one).all() and (batch.x[~IS_WRITTEN] == default).all()


def test_a_dataset_that_was_never_allocated(tmp_path):
    path = partly_written(tmp_path / "a.h5", "u1", written=(), chunks=None)
    for fields, label in [
        ("x", None),
        (["n", dp.Field("x", sample_axis=None)], None),
        ("n", dp.Field("x", columns=0)),
    ]:
        with pytest.raises(dp.DataError, match=r"'x' was never written.*default="):
            everything(dp.H5Source(path, fields, label=label))
    batch = everything(dp.H5Source(path, dp.Field("x", default=np.uint8(0))))
    assert batch.x.dtype == "u1" and batch.x.shape == (50, 4) and not batch.x_present.any()


def test_what_counts_as_written(tmp_path):
    """A fill value says what the rest is, and HDF5 knows nothing finer than a chunk or a contiguous
    dataset.
    """
    assert (
        everything(dp.H5Source(partly_written(tmp_path / "a.h5", fillvalue=0), "x")).x.sum() == 120
    )
    assert (
        everything(dp.H5Source(partly_written(tmp_path / "b.h5", chunks=None), "x")).x.sum() == 120
    )
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset("x", (4, 4), "i4", chunks=(2, 2))[:, 0] = 1
    assert everything(dp.H5Source(tmp_path / "c.h5", "x")).x.sum() == 4
    with pytest.raises(dp.DataError, match=NEVER):
        everything(dp.H5Source(tmp_path / "c.h5", dp.Field("x", columns=[2, 3])))
    with pytest.raises(dp.DataError, match="from row 2 on"):
        everything(dp.H5Source(tmp_path / "c.h5", dp.Field("x", sample_axis=1)))


def test_windows_and_splits_decide_which_rows_are_needed(tmp_path):
    path = partly_written(tmp_path / "a.h5")
    assert len(everything(dp.H5Source(path, "x", split=(0, 0.4), split_by="range")).x) == 20
    windows = dp.H5Source(path, dp.Field("x", window=2, step=11))
    assert len(everything(windows, filter_function=lambda *_: [8, 19]).x) == 2
    with pytest.raises(dp.DataError, match=NEVER):
        everything(windows, filter_function=lambda *_: [9])


def test_weighted_classes_are_all_looked_at(tmp_path):
    sources = [
        dp.H5Source(partly_written(tmp_path / "a.h5", written=[(0, 50)]), "x", class_name="a"),
        dp.H5Source(partly_written(tmp_path / "b.h5"), "x", class_name="b"),
    ]
    with pytest.raises(dp.DataError, match=r"b\.h5.*never written"):
        everything(sources, class_weights="balanced")


def test_one_unwritten_group_among_many(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(4):
            file.create_dataset(f"g{number}/x", (4, 2), "f4", chunks=(2, 2), compression="gzip")[
                : 4 - number // 3 * 2
            ] = 1
    with pytest.raises(dp.DataError, match=r"g3/x.*never written"):
        everything(dp.H5Source(tmp_path / "a.h5", "x", groups="g*"))


def test_a_default_leaves_like_groups_quick_to_scan(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", **{f"g{number}/x": [number] for number in range(9)})
    scanned = []
    monkeypatch.setattr(
        lookalikes, "scan_part", lambda *a, **k: scanned.append(a) or parts.scan_part(*a, **k)
    )
    batch = everything(dp.H5Source(tmp_path / "a.h5", dp.Field("x", default=0), groups="g*"))
    assert batch.x.tolist() == list(range(9)) and batch.x_present.all() and len(scanned) == 1


@pytest.mark.parametrize("gap", ["not mapped", "not written"])
def test_virtual_datasets(tmp_path, gap):
    partly_written(tmp_path / "source.h5")
    layout = h5py.VirtualLayout((40, 4), "f4")
    source = h5py.VirtualSource("source.h5", "x", (50, 4))
    layout[:10] = source[30:40]
    if gap == "not written":
        layout[10:] = source[:30]
    else:
        layout[10:30] = source[:20]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(dp.DataError, match="from row 30 on"):
        everything(dp.H5Source(tmp_path / "a.h5", "x"))
    assert (
        everything(dp.H5Source(tmp_path / "a.h5", dp.Field("x", default=5))).x[:, 0].tolist()
        == [1] * 30 + [5] * 10
    )


def test_rows_that_are_cut_from_unwritten_values(tmp_path):
    path = partly_written(tmp_path / "a.h5", row=())
    with h5py.File(path, "a") as file:
        file["splits"] = [0, 3, 20, 20, 30, 32]
    with pytest.raises(dp.DataError, match="from row 3 on"):
        everything(dp.H5Source(path, dp.Field("x", row_splits="splits")))
    batch = everything(dp.H5Source(path, dp.Field("x", row_splits="splits", default=0)))
    assert batch.x_length.tolist() == [3, 17, 0, 0, 2] and batch.x_present.tolist() == [
        True,
        True,
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(window=3, step=2, offset=-1, pad="edge"),
        dict(window=2, columns=[2, 0], dtype="f8"),
        dict(sample_axis=(0, 1), window=(2, 3)),
        dict(sample_axis=(0, 2), window=(None, 2), pad="edge"),
        dict(sample_axis=(0,), window=4),
    ],
)
def test_stand_ins_equal_a_file_that_stores_them(tmp_path, options, concatenate):
    """The second file lacks `x`, and the third has holes in it."""
    values = np.arange(12 * 4 * 6, dtype="i2").reshape(12, 4, 6)
    holed = values.copy()
    holed[4:8] = -1
    for folder in ("given", "full"):
        (tmp_path / folder).mkdir()
    for number, full in enumerate([values, np.full_like(values, -1), holed]):
        write(tmp_path / f"full/{number}.h5", x=full, other=values)
        with h5py.File(write(tmp_path / f"given/{number}.h5", other=values), "a") as file:
            if number != 1:
                dataset = file.create_dataset("x", values.shape, "i2", chunks=(2, 2, 3))
                for row in np.flatnonzero(full[:, 0, 0] >= 0):
                    dataset[row] = full[row]

    def read(folder, **more):
        fields = {"x": dp.Field("x", **options, **more), "other": dp.Field("other", **options)}
        source = dp.H5Source(tmp_path / folder, fields, concatenate=concatenate)
        with dp.DataProvider(
            source, batch_size=7, n_readers=0, shuffle_window="2KiB", make_file_index=True
        ) as provider:
            batches = list(provider)
        order = np.lexsort(joined(batches, "file_index").T)
        return {name: joined(batches, name)[order] for name in batches[0].keys()}  # noqa: SIM118

    given, full = read("given", default=-1), read("full")
    is_present = (full["x"] != -1).reshape(len(full["x"]), -1).any(axis=1)
    assert given.pop("x_present").tolist() == is_present.tolist() and list(given) == list(full)
    assert all(
        given[name].dtype == full[name].dtype and np.array_equal(given[name], full[name])
        for name in full
    )


def test_unwritten_tiles_of_a_grid(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (8, 8), "u1", chunks=(4, 4))
        dataset[:4] = dataset[:, :4] = 1
    patches = dict(sample_axis=(0, 1), window=4)
    source = dp.H5Source(tmp_path / "a.h5", dp.Field("x", **patches), stride=4)
    with pytest.raises(dp.DataError, match=NEVER):
        everything(source)
    assert everything(
        source, filter_function=lambda *_: np.array([[True, True], [True, False]])
    ).x.all()
    batch = everything(
        dp.H5Source(tmp_path / "a.h5", dp.Field("x", default=9, **patches), stride=2)
    )
    assert (
        np.array_equal(batch.x_present, (batch.x == 1).any(axis=(1, 2)))
        and (~batch.x_present).sum() == 1
    )


def test_a_series_names_the_file_that_has_the_unwritten_rows(tmp_path):
    partly_written(tmp_path / "1.h5", written=[(0, 50)])
    partly_written(tmp_path / "2.h5", written=[(10, 50)])
    source = dp.H5Source(tmp_path, dp.Field("x", window=2), concatenate=True)

    def without(last_row):
        return lambda file, _: (
            np.arange(last_row) if file.filename.endswith("1.h5") else np.arange(10, 50)
        )

    assert len(everything(source, filter_function=without(49)).x) == 88
    with pytest.raises(dp.DataError, match=r"2\.h5: 'x'.*from row 0 on"):
        everything(source, filter_function=without(50))


@pytest.mark.parametrize("concatenate", [False, True])
def test_every_kind_of_field_can_be_lacking(tmp_path, concatenate):
    steps = np.array([np.arange(1, dtype="i2"), np.arange(2, dtype="i2")], h5py.vlen_dtype("i2"))
    record = np.array([(1, 2.5)] * 2, [("a", "i2"), ("b", "f4")])
    datasets = dict(
        text=np.array(["é", "b"], TEXT), short=np.array([b"a", b"b"]), steps=steps, record=record
    )
    with h5py.File(
        write(tmp_path / "2.h5", n=[2, 3], scalar=np.int8(4), y=[1, 0], **datasets), "a"
    ) as file:
        file.attrs["energy"] = np.float32(3)
        file["kind/codes"], file["kind/categories"] = np.array([1, 0], "i1"), ["B", "T"]
    write(tmp_path / "1.h5", n=[0, 1])
    fields = {
        "n": "n",
        "text": dp.Field("text", default="none"),
        "short": dp.Field("short", default="longer"),
        "steps": dp.Field("steps", default=0),
        "record": dp.Field("record", default=(7, 0.5)),
        "scalar": dp.Field("scalar", sample_axis=None, default=-1),
        "energy": dp.Field(".", attribute="energy", default=np.nan),
        "kind": dp.Field("kind", default=""),
    }
    source = dp.H5Source(tmp_path, fields, label=dp.Field("y", default=2), concatenate=concatenate)
    batch = everything(source)
    assert batch.text.tolist() == ["none", "none", "é", "b"] and batch.short.tolist() == [
        "longer"
    ] * 2 + ["a", "b"]
    assert batch.steps.dtype == "i2" and batch.steps_length.tolist() == [0, 0, 1, 2]
    assert batch.record.tolist() == [(7, 0.5)] * 2 + [(1, 2.5)] * 2 and batch.kind.tolist() == [
        "",
        "",
        "T",
        "B",
    ]
    assert batch.scalar.dtype == "i1" and batch.scalar.tolist() == [-1, -1, 4, 4]
    assert batch.energy.dtype == "f4" and np.array_equal(
        batch.energy, [np.nan, np.nan, 3, 3], equal_nan=True
    )
    assert batch.class_index.tolist() == [2, 2, 1, 0]
    assert all(
        batch[f"{name}_present"].tolist() == [False, False, True, True] for name in list(fields)[1:]
    )
    shuffled = dict(batch_size=3, shuffle=True)
    assert frozen([everything(source, n_readers=1, **shuffled)]) == frozen(
        [everything(source, **shuffled)]
    )


def test_many_groups_of_which_some_lack_a_dataset(tmp_path):
    datasets = {f"g{number}/n": [number] * 3 for number in range(80)}
    datasets |= {f"g{number}/w": np.full((3, 2), number, "f4") for number in range(1, 80, 2)}
    source = dp.H5Source(
        write(tmp_path / "a.h5", **datasets), ["n", dp.Field("w", default=[-1, -2])], groups="g*"
    )
    batch = everything(source, shuffle=True)
    assert np.array_equal(batch.w_present, batch.n % 2 == 1)
    assert np.array_equal(batch.w, np.where(batch.w_present[:, None], batch.n[:, None], [-1, -2]))


def test_the_scan_cache_keeps_what_each_part_lacks(tmp_path, monkeypatch):
    datasets = {f"g{number}/n": [number] for number in range(120)}
    with h5py.File(write(tmp_path / "1.h5", **datasets), "a") as file:
        file["g/n"] = [0, 0]
        file.create_dataset("g/w", (2,), "i1", chunks=(1,))[0] = 1
    source = dp.H5Source(tmp_path, ["n", dp.Field("w", default=3)], groups="g*")
    first = everything(source)
    monkeypatch.setattr(lookalikes, "scan_part", None)
    assert frozen([everything(source)]) == frozen([first]) and first.w.sum() == 1 + 3 * 121


def test_a_source_takes_the_type_from_another(tmp_path):
    paths = (
        write(tmp_path / "1.h5", n=[0]),
        write(tmp_path / "2.h5", n=[1], w=np.ones((1, 2), "f2")),
    )
    batch = everything([dp.H5Source(path, ["n", dp.Field("w", default=0)]) for path in paths])
    assert batch.w.dtype == "f2" and batch.w.tolist() == [[0, 0], [1, 1]]


def test_a_lacking_row_of_a_ragged_field_is_empty(tmp_path):
    write(tmp_path / "1.h5", n=0)
    write(tmp_path / "2.h5", n=1, boxes=np.ones((3, 4)))
    fields = [
        dp.Field("n", sample_axis=None),
        dp.Field("boxes", sample_axis=None, ragged="concat", default=0),
    ]
    batch = everything(dp.H5Source(tmp_path, fields))
    assert batch.boxes.shape == (3, 4) and batch.boxes_length.tolist() == [0, 3]


def as_datasets(path, columns):
    write(path, **columns)
    return lambda names, **options: dp.Field(names, **options)


def as_members(path, columns):
    write(path, table=np.rec.fromarrays(list(columns.values()), names=list(columns)))
    return lambda names, **options: dp.Field("table", columns=names, **options)


def as_frame(path, columns):
    pytest.importorskip("tables")
    pytest.importorskip("pandas").DataFrame(columns).to_hdf(path, key="table", format="table")
    return lambda names, **options: dp.Field("table", columns=names, **options)


def as_cells(path, columns, matrix=np.asarray):
    cells = pytest.importorskip("anndata").AnnData(
        matrix(np.stack(list(columns.values()), axis=1).astype("f8"))
    )
    cells.var_names = list(columns)
    cells.write_h5ad(path)
    return lambda names, **options: dp.Field("X", columns=names, **options)


def as_sparse_cells(path, columns):
    return as_cells(path, columns, pytest.importorskip("scipy.sparse").csr_matrix)


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("store", [as_datasets, as_members, as_frame, as_cells, as_sparse_cells])
def test_columns_that_some_files_lack(tmp_path, store, concatenate):
    columns = {
        "a": np.array([1], "i4"),
        "b": np.array([2.5]),
        "c": np.array([3], "i4"),
        "n": np.array([0], "i4"),
    }
    for number, names in enumerate(["can", "abcn", "n"]):
        field = store(tmp_path / f"{number}.h5", {name: columns[name] for name in names})
    fields = {
        "x": field(["a", "b", "c"], default=0.5),
        "b": field("b", default=np.nan),
        "n": field("n"),
    }
    batch = everything(dp.H5Source(tmp_path, fields, concatenate=concatenate))
    assert batch.x.tolist() == [
        [1, 0.5, 3],
        [1, 2.5, 3],
        [0.5] * 3,
    ] and batch.x_present.tolist() == [
        True,
        True,
        False,
    ]
    assert np.array_equal(batch.b, [np.nan, 2.5, np.nan], equal_nan=True)
    with pytest.raises(dp.ConfigError, match=r"has no .* 'b'.*default="):
        everything(dp.H5Source(tmp_path, {"x": field(["n", "b"])}))


def test_stacked_datasets_each_have_their_own_holes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (3,), "i4", chunks=(1,))[:1] = 1
        file.create_dataset("b", (3,), "i4", chunks=(1,))[:2] = 2
    batch = everything(
        dp.H5Source(tmp_path, {"x": dp.Field(["a", "lacking", "b"], default=[7, 8, 9])})
    )
    assert batch.x.tolist() == [[1, 8, 2], [7, 8, 2], [7, 8, 9]] and batch.x_present.tolist() == [
        True,
        True,
        False,
    ]


def test_a_name_that_no_file_has_is_taken_for_a_mistake(tmp_path):
    path = write(tmp_path / "a.h5", n=[0, 1], weight=[1, 2])
    for source in (
        dp.H5Source(path, ["n", dp.Field("wieght", default=1)]),
        dp.H5Source(path, "n", label=dp.Field("wieght", default=1)),
    ):
        with pytest.raises(dp.ConfigError, match=r"Did you mean 'weight'.*dtype"):
            everything(source)
    batch = everything(dp.H5Source(path, ["n", dp.Field("mass", default=[1, 2], dtype="f4")]))
    assert (
        batch.mass.dtype == "f4"
        and batch.mass.tolist() == [[1, 2]] * 2
        and not batch.mass_present.any()
    )
    with pytest.raises(dp.DataError, match="how many rows"):
        everything(dp.H5Source(path, dp.Field("mass", default=1, dtype="f4")))


@pytest.mark.parametrize("default", [-1, 256, 0.5, np.nan, "a", [1, 2, 3], 1j])
def test_a_default_must_fit_the_field(tmp_path, default):
    with pytest.raises(dp.ConfigError, match=r"default=.* does not fit.*dtype="):
        everything(
            dp.H5Source(
                write(tmp_path / "a.h5", x=np.ones((2, 2), "u1")), dp.Field("x", default=default)
            )
        )


def test_bad_arguments(tmp_path):
    with pytest.raises(dp.ConfigError, match="default must be"):
        dp.Field("x", default=object())
    with pytest.raises(dp.ConfigError, match="'x_present'"):
        dp.H5Source(tmp_path, [dp.Field("x", default=0), "x_present"])


def test_a_field_with_a_default_equals_its_copy_and_shows_it():
    field = dp.Field("x", default=[np.nan, 1])
    assert pickle.loads(pickle.dumps(field)) == field != dp.Field("x", default=[np.nan, 2])
    assert repr(field) == "Field('x', default=[nan, 1.0])"


def test_a_default_in_a_config(tmp_path):
    partly_written(tmp_path / "a.h5")
    config = tmp_path / "a.toml"
    config.write_text(
        'batch_size = 50\n[[sources]]\npath = "a.h5"\nfields = { x = { default = nan, '
        "unpack = false } }\n"
    )
    batch = dp.DataProvider.from_config(config, n_readers=0)[0]
    assert np.array_equal(np.isnan(batch.x[:, 0]), ~batch.x_present) and batch.x_present.sum() == 30


@pytest.mark.parametrize("seed", range(20))
def test_regions_equal_masks(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12, rng.integers(1, 4)).tolist()
    starts = rng.integers(0, lengths, (rng.integers(1, 5), len(lengths)))
    stops = starts + rng.integers(1, 6, starts.shape)
    uncovered = np.ones(lengths, bool)
    for start, stop in zip(starts, stops, strict=True):
        uncovered[tuple(map(slice, start, stop))] = False
    region = Region.outside_of(starts, stops, lengths)
    box = tuple(map(range, lengths))
    assert np.array_equal(region.mask_of(box), uncovered)

    reaches = [Reach(*rng.integers([1, -3, 1], [7, 3, 4]).tolist()) for _ in lengths]
    reached = np.zeros(lengths, bool)
    for distances in itertools.product(
        *(range(reach.offset, reach.last + 1, reach.step) for reach in reaches)
    ):
        reached |= uncovered[
            np.ix_(
                *(
                    (np.arange(n) + far).clip(0, n - 1)
                    for n, far in zip(lengths, distances, strict=True)
                )
            )
        ]
    assert np.array_equal(region.reached_from(reaches).mask_of(box), reached)

    joined = Region.end_to_end([region, ~region], [0, lengths[0]])
    assert np.array_equal(
        joined.mask_of((range(2 * lengths[0]), *box[1:])), np.concatenate([uncovered, ~uncovered])
    )
