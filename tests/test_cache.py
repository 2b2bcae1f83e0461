"""The cache holds stored data once, and only where that pays. Sizes and counts show it, never times."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import joined, write

ROWS = 1 << 16
GZIP = dict(compression="gzip", compression_opts=1)
SLACK = 1.2  # for the bookkeeping beside the values, and for blocks at the edge of a shuffle window
WIDE = 4096  # values of four bytes in a wide row


def read(sources, **options):
    """Batches of one epoch, the stored row of each of their samples, and the statistics after them."""
    with dp.DataProvider(sources, **dict(batch_size=500, make_file_index=True) | options) as provider:
        batches = list(provider)
        return batches, joined(batches, "file_index")[:, 1], provider.statistics()


def read_twice(sources):
    """The batches of two epochs, and the statistics after each."""
    with dp.DataProvider(sources, batch_size=500, make_file_index=True) as provider:
        batches = list(provider)
        first = provider.statistics()
        batches += list(provider)
        return batches, first, provider.statistics()


def compressed(tmp_path, values):
    return write(tmp_path / "a.h5", GZIP | dict(chunks=(1024, *values.shape[1:])), x=values)


def table(rows, width, dtype="f4"):
    return np.arange(rows * width).reshape(rows, width).astype(dtype)


def sequences(count):
    rows = np.empty(count, h5py.vlen_dtype(np.dtype("i4")))
    for row in range(count):
        rows[row] = np.arange(row, row + row % 7, dtype="i4")
    return rows


def sentences(count):
    return np.array([f"größe {row} " * (row % 5) for row in range(count)], h5py.string_dtype())


def delivered_rows(batches):
    """The rows of `x` as lists or strings, without their padding."""
    if "x_length" not in batches[0]._asdict():
        return joined(batches, "x").tolist()
    pairs = (pair for batch in batches for pair in zip(batch.x, batch.x_length, strict=True))
    return [row[:length].tolist() for row, length in pairs]


def stored_rows(values, rows):
    return [np.asarray(values[row]).tolist() for row in rows]


@pytest.mark.parametrize("window", [16, 512, 8192])
def test_a_window_does_not_multiply_the_cache(tmp_path, window):
    series = np.arange(ROWS, dtype="f4")
    source = dp.H5Source(compressed(tmp_path, series), dp.Field("x", window=window))
    batches, rows, statistics = read(source, batch_size=32, max_batches=4)
    assert np.array_equal(joined(batches, "x"), series[rows[:, None] + np.arange(window)])
    assert 0 < statistics.cache_bytes <= SLACK * series.nbytes


def test_fields_on_one_dataset_share_its_blocks(tmp_path):
    values = table(ROWS, 4)
    fields = {
        "now": dp.Field("x"),
        "next": dp.Field("x", offset=1),
        "long_ago": dp.Field("x", offset=-5000),
        "history": dp.Field("x", columns=2, window=3, offset=-3),
    }
    batches, rows, statistics = read(dp.H5Source(compressed(tmp_path, values), fields))
    assert sorted(rows) == list(range(5000, ROWS - 1))
    assert np.array_equal(joined(batches, "now"), values[rows])
    assert np.array_equal(joined(batches, "next"), values[rows + 1])
    assert np.array_equal(joined(batches, "long_ago"), values[rows - 5000])
    assert np.array_equal(joined(batches, "history"), values[rows[:, None] + [-3, -2, -1], 2])
    assert 0 < statistics.cache_bytes <= SLACK * values.nbytes


def test_a_widening_cast_does_not_widen_the_cache(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(ROWS, 8), dtype="u1")
    source = dp.H5Source(compressed(tmp_path, values), dp.Field("x", dtype="f8"))
    batches, rows, statistics = read(source)
    assert batches[0].x.dtype == "f8"
    assert np.array_equal(joined(batches, "x"), values[rows])
    assert 0 < statistics.cache_bytes <= SLACK * values.nbytes


def test_fixed_strings_are_cached_as_their_bytes(tmp_path):
    names = np.array([f"é{row}".encode() for row in range(ROWS)], "S12")
    batches, rows, statistics = read(dp.H5Source(compressed(tmp_path, names), "x"))
    assert joined(batches, "x").tolist() == [f"é{row}" for row in rows]
    assert 0 < statistics.cache_bytes <= SLACK * names.nbytes


@pytest.mark.parametrize("payload", ["fixed", "variable"])
def test_one_member_is_cached_without_the_others(tmp_path, payload):
    payloads = table(ROWS // 4, 16) if payload == "fixed" else sequences(ROWS // 4)
    members = [("payload", payloads.dtype, payloads.shape[1:]), ("energy", "f8")]
    records = np.empty(len(payloads), members)
    records["payload"] = payloads
    records["energy"] = np.arange(len(records)) / 2
    source = dp.H5Source(compressed(tmp_path, records), dp.Field("x", columns="energy"))
    batches, rows, statistics = read(source)
    assert np.array_equal(joined(batches, "x"), rows / 2)
    assert 0 < statistics.cache_bytes <= SLACK * records["energy"].nbytes


def test_some_columns_are_cached_without_the_others(tmp_path):
    values = table(ROWS // 4, 40)
    fields = {"ends": dp.Field("x", columns=[39, 0]), "middle": dp.Field("x", columns=17)}
    batches, rows, statistics = read(dp.H5Source(compressed(tmp_path, values), fields))
    assert np.array_equal(joined(batches, "ends"), values[rows][:, [39, 0]])
    assert np.array_equal(joined(batches, "middle"), values[rows, 17])
    assert 0 < statistics.cache_bytes <= SLACK * values[:, [0, 17, 39]].nbytes


@pytest.mark.parametrize("window", [1, 8])
def test_data_beyond_the_shuffle_window_takes_two_of_them(tmp_path, window):
    values, shuffle_window = table(4 * ROWS, 4), 512 << 10
    path = write(tmp_path / "a.h5", GZIP | dict(chunks=(128, 4)), x=values)
    source = dp.H5Source(path, dp.Field("x", window=window))
    batches, rows, statistics = read(source, shuffle_window=shuffle_window)
    assert np.array_equal(np.sort(rows), np.arange(len(values) - window + 1))
    assert np.array_equal(joined(batches, "x"), values[rows[:, None] + np.arange(window)])
    assert 0 < statistics.cache_bytes <= SLACK * 2 * shuffle_window


@pytest.mark.parametrize("storage", [{}, GZIP], ids=["contiguous", "gzip"])
@pytest.mark.parametrize("make", [sequences, sentences])
def test_rows_of_variable_length_are_decoded_once(tmp_path, make, storage):
    values = make(3000)
    batches, first, second = read_twice(dp.H5Source(write(tmp_path / "a.h5", storage, x=values), "x"))
    assert delivered_rows(batches) == stored_rows(values, joined(batches, "file_index")[:, 1])
    assert first.cache_bytes > 0
    assert second.rows_decoded == first.rows_decoded > 0


def in_chunks(folder, pieces, rows=5):
    options = dict(chunks=(rows, WIDE), maxshape=(None, WIDE))
    return dp.H5Source(write(folder / "a.h5", options, x=np.concatenate(pieces)), "x")


def in_a_chunk_each(folder, pieces):
    return in_chunks(folder, pieces, rows=1)


def in_many_files(folder, pieces):
    for number, piece in enumerate(pieces):
        write(folder / f"{number}.h5", x=piece)
    return dp.H5Source(folder, "x")


def in_many_groups(folder, pieces):
    datasets = {f"run_{number}/x": piece for number, piece in enumerate(pieces)}
    return dp.H5Source(write(folder / "a.h5", **datasets), "x", groups="run_*")


def in_a_virtual_dataset(folder, pieces):
    count, rows, _ = pieces.shape
    layout = h5py.VirtualLayout((count * rows, WIDE), pieces.dtype)
    for number, piece in enumerate(pieces):
        path = write(folder / f"{number}.h5", x=piece)
        layout[number * rows : (number + 1) * rows] = h5py.VirtualSource(path, "x", piece.shape)
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return dp.H5Source(folder / "all.h5", "x")


@pytest.mark.parametrize("store", [in_chunks, in_a_chunk_each, in_many_files, in_many_groups, in_a_virtual_dataset])
def test_wide_uncompressed_rows_take_no_cache(tmp_path, store):
    values = table(48 * 4, WIDE)
    batches, _, statistics = read(store(tmp_path, values.reshape(48, 4, WIDE)), batch_size=32)
    rows = joined(batches, "file_index") @ [4, 1]
    assert sorted(rows) == list(range(len(values)))
    assert np.array_equal(joined(batches, "x"), values[rows])
    assert (statistics.cache_bytes, statistics.rows_decoded) == (0, 0)


def test_a_dataset_source_leaves_the_cache_on_for_the_others(tmp_path):
    values = table(5020, 4)
    files = dp.H5Source(compressed(tmp_path, values[:5000]), "x")
    items = dp.DatasetSource([{"x": row} for row in values[5000:]])
    batches, first, second = read_twice([files, items])
    rows = joined(batches, "file_index") @ [5000, 1]
    assert sorted(rows) == sorted(2 * list(range(len(values))))
    assert np.array_equal(joined(batches, "x"), values[rows])
    assert first.cache_bytes > 0
    assert second.rows_decoded == first.rows_decoded > 0


@pytest.mark.parametrize("make", [np.arange, sequences, sentences])
def test_a_tiny_cache_is_enough_for_data_that_needs_none(tmp_path, make):
    values = make(3000)
    source = dp.H5Source(write(tmp_path / "a.h5", x=values), "x")
    batches, rows, statistics = read(source, cache_size=1024)
    assert sorted(rows) == list(range(len(values)))
    assert delivered_rows(batches) == stored_rows(values, rows)
    assert statistics.cache_bytes <= 1024


def a_chunk_for_each_row(tmp_path):
    values = table(600, WIDE)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, WIDE), **GZIP)
        file.create_dataset("y", data=np.arange(600), **GZIP)
    return values


@pytest.mark.parametrize("n_readers", [0, 3])
@pytest.mark.parametrize("window", ["auto", "1MiB"])
def test_a_first_batch_decodes_only_its_own_rows(tmp_path, n_readers, window):
    values = a_chunk_for_each_row(tmp_path)
    options = dict(batch_size=20, max_batches=1, n_readers=n_readers, shuffle_window=window)
    (batch,), rows, statistics = read(dp.H5Source(tmp_path / "a.h5", "x"), **options)
    assert np.array_equal(batch.x, values[rows]) and statistics.rows_decoded == 20
    assert bool(statistics.cache_bytes) == (window == "auto")


@pytest.mark.parametrize("n_readers", [0, 3])
def test_rows_on_demand_are_kept_beside_whole_blocks(tmp_path, n_readers):
    values = a_chunk_for_each_row(tmp_path)
    source = dp.H5Source(tmp_path / "a.h5", {"x": dp.Field("x", dtype="f8"), "y": "y"}, label=np.arange(600) < 5)
    options = dict(batch_size=50, n_readers=n_readers, class_weights="balanced", read_multiplier=1)
    with dp.DataProvider(source, **options) as provider:  # readers meet at the rows of the rare class
        batches = [batch for _ in range(4) for batch in provider]
        before = provider.statistics().rows_decoded
        batches += list(provider)
        assert provider.statistics().rows_decoded == before
    assert np.array_equal(joined(batches, "x"), values[joined(batches, "y")])
