"""`Field(index=...)`. Drawn mixtures of it are in test_anywhere_against_numpy.py."""

import os
import signal

import h5py
import numpy as np
import pytest

import dataprovider as dp
from dataprovider.formats.hdf5.format import Hdf5Format
from tests.support import catalog_of, everything, frozen, joined, workers_of, write

IMAGES = np.random.default_rng(0).integers(255, size=(400, 32, 32), dtype="u1")
GZIP = dict(chunks=(4, 32, 32), compression="gzip")
FIELDS = {"id": "id", "image": dp.Field("images", index="row")}


def captions(path, rows, images=IMAGES, **layout):
    with h5py.File(path, "w") as file:
        file.update(id=np.arange(len(rows)), row=rows)
        if images is not None:
            file.create_dataset("images", data=images, **layout)
    return path


@pytest.fixture
def decoded_rows(monkeypatch):
    """The stored rows of each box of `images` that this process decodes."""
    counts = []
    read_box = Hdf5Format.read_box

    def counting(self, dataset, box, out):
        if dataset.name.endswith("images"):
            counts.append(len(box[0]))
        read_box(self, dataset, box, out)

    monkeypatch.setattr(Hdf5Format, "read_box", counting)
    return counts


def assert_all_right(batches, rows):
    ids = joined(batches, "id")
    assert sorted(ids) == list(range(len(rows)))
    assert np.array_equal(joined(batches, "image"), IMAGES[rows[ids]])


@pytest.mark.parametrize(
    ("is_sorted", "window"), [(False, "auto"), (True, "auto"), (True, "100KiB")]
)
def test_each_joined_row_is_decoded_once(tmp_path, decoded_rows, is_sorted, window):
    rows = np.arange(2000) // 5 if is_sorted else np.arange(2000) * 7 % 400
    source = dp.H5Source(captions(tmp_path / "a.h5", rows, **GZIP), FIELDS)
    with dp.DataProvider(source, batch_size=20, n_readers=0, shuffle_window=window) as provider:
        decoded_rows.clear()
        assert_all_right(list(provider), rows)
    assert 400 <= sum(decoded_rows) <= (400 if window == "auto" else 600)


def test_a_table_beyond_the_cache_is_read_as_it_is_needed_beside_a_small_one(tmp_path):
    rows = np.random.default_rng(1).permutation(2000) % 400
    with h5py.File(captions(tmp_path / "a.h5", rows, **GZIP), "a") as file:
        file.create_dataset("sizes", data=np.arange(400) * 3, compression="gzip")
    source = dp.H5Source(tmp_path / "a.h5", FIELDS | {"size": dp.Field("sizes", index="row")})
    placement = catalog_of(source, batch_size=20, shuffle_window=50_000).placement
    assert placement.blocks.joins == ["size"]
    assert placement.automatic_bytes <= 100_000
    with dp.DataProvider(source, batch_size=20, n_readers=1, shuffle_window=50_000) as provider:
        batches = list(provider)
    assert_all_right(batches, rows)
    assert np.array_equal(joined(batches, "size"), 3 * rows[joined(batches, "id")])

    larger = catalog_of(source, batch_size=20, shuffle_window=50_000, cache_size=1 << 20)
    assert larger.placement.blocks.joins == ["image", "size"]


def test_the_cache_holds_a_joined_value_once(tmp_path):
    def cached_bytes(*arguments, **options):
        source = dp.H5Source(*arguments, **options)
        return catalog_of(source, batch_size=8).placement.total_bytes

    table = captions(tmp_path / "table.h5", np.arange(400)[::-1], **GZIP)
    for number in range(5):
        captions(tmp_path / f"part{number}.h5", np.arange(400), images=None)
    for_all = {"image": dp.Field("images", file=table, index="row")}
    twice = {"one": dp.Field("images", index="row"), "other": dp.Field("images", index="id")}
    itself = {"cell": "images", "control": dp.Field("images", index="row", default=0)}
    with h5py.File(table, "a") as file:
        for number in range(5):
            file[f"groups/{number}/row"] = np.arange(400)
    from_the_root = {"image": dp.Field("/images", index="row")}

    assert cached_bytes(tmp_path / "part*.h5", for_all) == IMAGES.nbytes
    assert cached_bytes(table, twice) == IMAGES.nbytes
    assert cached_bytes(table, itself) == IMAGES.nbytes
    assert cached_bytes(table, from_the_root, groups="groups/*") == IMAGES.nbytes
    batch = everything(dp.H5Source(table, itself))
    assert np.array_equal(batch.cell, IMAGES) and np.array_equal(batch.control, IMAGES[::-1])
    batch = everything(dp.H5Source(table, from_the_root, groups="groups/*"))
    assert np.array_equal(batch.image, np.tile(IMAGES, (5, 1, 1)))


def test_every_kind_of_field_can_be_joined(tmp_path):
    rows = np.array([2, 0, -1, 2, 1])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(row=rows, flat=np.arange(6.0), splits=[0, 1, 3, 6])
        file["text"] = np.array(["a", "bé", "ccc"], object)
        file["records"] = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("a", "i2"), ("b", ">f4")])
        file["packed"] = np.array([2, 4, 6], "i2")
        file["packed"].attrs["scale_factor"] = 0.5
        file["by_column"] = np.arange(6).reshape(2, 3)
        matrix = file.create_group("matrix")
        matrix.update(data=[1.0, 2.0], indices=[3, 0], indptr=[0, 1, 1, 2])
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": (3, 4)})

    def joined_field(*arguments, default=0, **options):
        field = dp.Field(*arguments, index="row", default=default, **options)
        batch = everything(dp.H5Source(tmp_path / "a.h5", {"y": field}))
        assert batch.y_present.tolist() == (rows >= 0).tolist()
        return batch.y.tolist()

    assert joined_field("text", default="?") == ["ccc", "a", "?", "ccc", "bé"]
    assert joined_field("text", default="?", dtype=bytes)[:3] == [b"ccc", b"a", b"?"]
    assert joined_field("records", columns="b") == [6.5, 2.5, 0, 6.5, 4.5]
    assert joined_field("packed") == [3, 1, 0, 3, 2]
    assert joined_field("by_column", sample_axis=1)[:3] == [[2, 5], [0, 3], [0, 0]]
    assert joined_field("matrix")[:3] == [[2, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert joined_field("flat", row_splits="splits", ragged="concat") == [3, 4, 5, 0, 3, 4, 5, 1, 2]


def test_labels_splits_and_indices_can_be_joined(tmp_path):
    image_row = np.arange(40) // 2
    study_row = np.arange(20) // 4
    patients = np.array([b"p0", b"p1", b"p2", b"p3", b"p4"])
    kinds = np.array([b"cat", b"dog"] * 10 + [b"never joined"])
    path = write(tmp_path / "a.h5", row=image_row, study=study_row, patient=patients, kind=kinds)
    patient = dp.Field("patient", index=dp.Field("study", index="row"))

    sides = []
    for split in ((0, 0.6), (0.6, 1)):
        label = dp.Field("kind", index="row")
        fields = {"row": "row", "patient": patient}
        source = dp.H5Source(path, fields, label=label, split=split, split_by=patient)
        with dp.DataProvider(source, batch_size=64, n_readers=0) as provider:
            assert provider.classes == ["cat", "dog"]
            batch = provider[0]
        assert np.array_equal(batch.class_index, batch.row % 2)
        assert batch.patient.tolist() == [f"p{row // 4}" for row in batch.row]
        sides.append(set(batch.patient))
    assert (len(sides[0]), len(sides[1]), sides[0] & sides[1]) == (3, 2, set())


def test_a_default_stands_in_for_a_table_that_a_file_lacks(tmp_path):
    captions(tmp_path / "a.h5", [0, 1], images=None)
    captions(tmp_path / "b.h5", [5, -1])
    fields = {"image": dp.Field("images", index="row", default=9)}
    batch = everything(dp.H5Source(tmp_path / "*.h5", fields))
    assert batch.image.dtype == np.uint8
    assert batch.image_present.tolist() == [False, False, True, False]
    assert np.array_equal(batch.image[2], IMAGES[5]) and (batch.image[[0, 1, 3]] == 9).all()


def test_a_join_beside_a_grid_and_through_a_subclass(tmp_path):
    path = write(tmp_path / "a.h5", u=np.arange(12).reshape(3, 4), row=[2, 0, 1], p=[10, 20, 30])
    fields = {"u": dp.Field("u", sample_axis=(0, 1)), "p": dp.Field("p", index="row")}

    class Own(dp.H5Source):
        def read(self, part, rows, fields):
            return super().read(part, rows, fields)

    for kind in (dp.H5Source, Own):
        batch = everything(kind(path, fields))
        assert len(batch.u) == 12
        assert np.array_equal(batch.p, np.array([30, 10, 20])[batch.u // 4])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([0, 400, 401], {}, "in 2 rows, first with 400 in row 1, the index 'row' is out of range"),
        ([1, 400], {}, "seems to count from 1"),
        (np.array([2**64 - 1], "u8"), {"default": 0}, "out of range"),
        ([0, -1], {}, r"negative or missing.*Field\(default="),
        ([0, np.nan], {}, "negative or missing"),
        ([0, 1.5], {}, "1.5 in row 1, which is no row number"),
        ([[0, 1]], {}, "one row number in each"),
        ([398], {"window": 3}, "would cross the edge of 'images'.*pad="),
    ],
)
def test_a_bad_index_is_refused_at_the_start(tmp_path, rows, options, message):
    path = captions(tmp_path / "a.h5", rows)
    with pytest.raises(dp.DataError, match=message):
        catalog_of(dp.H5Source(path, dp.Field("images", index="row", **options)), batch_size=1)


def test_joined_rows_that_were_never_written_are_refused(tmp_path):
    with h5py.File(captions(tmp_path / "a.h5", [1, 6], images=None), "a") as file:
        file.create_dataset("images", (8,), "i4", chunks=(4,))[:4] = 5
    with pytest.raises(dp.DataError, match="never written"):
        everything(dp.H5Source(tmp_path / "a.h5", FIELDS))
    batch = everything(dp.H5Source(tmp_path / "a.h5", dp.Field("images", index="row", default=-1)))
    assert (batch.images.tolist(), batch.images_present.tolist()) == ([5, -1], [True, False])


def test_a_split_by_row_would_leak_joined_rows(tmp_path):
    path = captions(tmp_path / "a.h5", np.arange(100) // 5)
    with pytest.raises(dp.ConfigError, match=r"split_by=Field\('row'\)"):
        everything(dp.H5Source(path, FIELDS, split=(0, 0.8)))
    assert len(everything(dp.H5Source(path, FIELDS, split=(0, 0.8), split_by="row")).id) == 80
    one_to_one = captions(tmp_path / "b.h5", np.arange(100)[::-1])
    assert len(everything(dp.H5Source(one_to_one, FIELDS, split=(0, 0.8))).id) == 80


def test_a_state_knows_the_index_and_a_changed_table_is_noticed(tmp_path):
    table = captions(tmp_path / "table.h5", [0])
    fields = {"image": dp.Field("images", file=table, index="row")}
    rows = np.arange(2000) % 400
    options = dict(batch_size=8, n_readers=0)
    first = dp.H5Source(captions(tmp_path / "a.h5", rows, images=None), fields)
    rows[1000] = 0
    second = dp.H5Source(captions(tmp_path / "b.h5", rows, images=None), fields)
    with dp.DataProvider(first, **options) as provider:
        with dp.DataProvider(second, **options) as other, pytest.raises(dp.ConfigError):
            other.load_state_dict(provider.state_dict())
        os.utime(table, (1, 1))
        with pytest.raises(dp.DataError, match=r"table\.h5"):
            list(provider)


def test_the_scan_cache_and_a_killed_reader_change_nothing(tmp_path):
    table = captions(tmp_path / "table.h5", [0], **GZIP)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(120):
            file.create_group(f"g{number}").update(
                row=[number, 399 - number], own=[1, 2], at=[1, 0]
            )
    fields = {
        "image": dp.Field("/images", file=table, index="row"),
        "own": dp.Field("own", index="at"),
    }
    source = dp.H5Source(tmp_path / "a.h5", fields, groups="g*")
    with dp.DataProvider(source, batch_size=4, n_readers=0) as provider:
        expected = frozen(provider)
    with dp.DataProvider(source, batch_size=4, n_readers=1, read_multiplier=1) as provider:
        batches = iter(provider)
        first = next(batches)
        workers_of(provider, "reader")[0].send_signal(signal.SIGKILL)
        assert frozen([first, *batches]) == expected


@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_default_may_be_longer_than_the_tables_text(tmp_path, is_subclass):
    class Subclass(dp.H5Source):
        def read(self, part, rows, fields):
            return super().read(part, rows, fields)

    path = write(tmp_path / "a.h5", row=[1, -1, 0], name=np.array([b"a", b"b"]))
    kind = Subclass if is_subclass else dp.H5Source
    batch = everything(kind(path, dp.Field("name", index="row", default="none")))
    assert batch.name.tolist() == ["b", "none", "a"]


def test_joined_values_may_be_a_plain_field_too(tmp_path):
    write(tmp_path / "a.h5", row=[3, 0])
    write(tmp_path / "b.h5", row=[1, 2])
    values = [5, 6, 7, 8]
    fields = {"own": dp.Field(values=values), "other": dp.Field(values=values, index="row")}
    batch = everything(dp.H5Source(tmp_path, fields, label=fields["other"]))
    assert batch.own.tolist() == values
    assert batch.other.tolist() == batch.class_index.tolist() == [8, 5, 6, 7]


def test_a_leak_is_judged_by_the_stored_rows_that_samples_reach(tmp_path):
    datasets = {"table": np.arange(4), "a/row": [0, 1], "b/row": [1, 2], "row": [1, 0, 3, 2]}
    path = write(tmp_path / "a.h5", **datasets)
    of_groups = {"y": dp.Field("../table", index="row")}
    with pytest.raises(dp.ConfigError, match=r"Add split_by=Field\('row'\)"):
        everything(dp.H5Source(path, of_groups, groups=["a", "b"], split=(0, 0.5)))

    joined_rows = dp.Field("table", index="row")
    with pytest.raises(dp.ConfigError, match="equal for all samples that share a row"):
        everything(dp.H5Source(path, {"x": "table", "y": joined_rows}, split=(0, 0.5)))
    same_rows = {"x": dp.Field("table", index="row", dtype="f4"), "y": joined_rows}
    assert len(everything(dp.H5Source(path, same_rows, split=(0, 0.5))).x) == 2
