"""Lists of arrays that a `process_function` returns, against `ragged="pad"` and NumPy."""

import pickle

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests import model
from tests.support import everything, frozen, write, write_zarr

LENGTHS = np.random.default_rng(0).integers(9, size=201)
STORED = {"flat": np.arange(3 * LENGTHS.sum(), dtype="i2").reshape(-1, 3), "n": LENGTHS}


def returning(result, **options):
    source = dp.ArraySource({"row": np.arange(2)})
    return everything(source, process_function=lambda batch: result, **options)


def source_of(kind, folder, ragged):
    fields = {"x": dp.Field("flat", row_lengths="n", ragged=ragged), "n": "n"}
    if kind == "arrays":
        return dp.ArraySource(STORED, fields)
    if kind == "hdf5":
        return dp.H5Source(write(folder / f"{ragged}.h5", {"chunks": True}, **STORED), fields)
    pytest.importorskip("zarr")
    return dp.ZarrSource(write_zarr(folder / f"{ragged}.zarr", **STORED), fields)


@pytest.mark.parametrize(("kind", "n_readers"), [("hdf5", 2), ("zarr", 0), ("arrays", 0)])
def test_a_list_is_padded_as_a_ragged_field_is(tmp_path, kind, n_readers):
    options = dict(batch_size=8, shuffle_window=1000, n_readers=n_readers)
    with dp.DataProvider(source_of(kind, tmp_path, "pad"), **options) as provider:
        expected = list(provider)
    listed = source_of(kind, tmp_path, "list")
    with dp.DataProvider(listed, process_function=lambda batch: batch, **options) as provider:
        got = list(provider)
    assert frozen(got[:-1]) == frozen(expected[:-1])
    assert len(got[-1].x) == 1
    for name, array in expected[-1].items():
        np.testing.assert_array_equal(got[-1][name], array, strict=True)


def objects(*rows):
    array = np.empty(len(rows), object)
    for place, row in enumerate(rows):
        array[place] = row
    return array


@pytest.mark.parametrize(
    ("rows", "padded", "dtype", "lengths"),
    [
        ([[1, 2], [], [3]], [[1, 2], [0, 0], [3, 0]], "i8", [2, 0, 1]),
        ((np.ones(1, "u1"), np.ones(2, "f4")), [[1, 0], [1, 1]], "f4", [1, 2]),
        ([np.ones(1, ">i2"), np.ones(2, ">i2")], [[1, 0], [1, 1]], "i2", [1, 2]),
        ([[], np.ones((1, 2), "f2")], [[[0, 0]], [[1, 1]]], "f2", [0, 1]),
        ([np.zeros((0, 2)), np.ones((1, 2), "i1")], [[[0, 0]], [[1, 1]]], "i1", [0, 1]),
        ([b"a\0", b"b"], [[97, 0], [98, 0]], "u1", [2, 1]),
        ([["a", "é"], [], ["long"]], [["a", "é"], ["", ""], ["long", ""]], "U4", [2, 0, 1]),
        ([[2**64 - 1], [1, 2]], [[2**64 - 1, 0], [1, 2]], "u8", [1, 2]),
        (objects(np.ones(2, "?"), np.ones(1, "?")), [[1, 1], [1, 0]], "?", [2, 1]),
        (objects(np.ones(1), np.ones(1)), [[1], [1]], "f8", [1, 1]),
    ],
)
def test_rows_keep_their_values_and_their_type(rows, padded, dtype, lengths):
    batch = returning({"x": rows})
    np.testing.assert_array_equal(batch.x, np.array(padded, dtype), strict=True)
    np.testing.assert_array_equal(batch.x_length, np.array(lengths, "i8"), strict=True)


def test_rows_that_differ_on_a_later_axis_have_whole_shapes():
    rows = [np.full(shape, 7, "u1") for shape in [(2, 5, 3), (4, 1, 3)]]
    padded, shapes = returning({"image": rows})
    np.testing.assert_array_equal(padded, model.pad(rows, (4, 5, 3)), strict=True)
    assert shapes.tolist() == [[2, 5, 3], [4, 1, 3]]


def test_lists_in_nested_dicts_and_in_sequences():
    rows = [np.ones(1), np.ones(2)]
    nested = returning({"a": {"b": rows}, "c": [1, 2]})
    assert list(nested.keys()) == ["a/b", "a/b_length", "c"]
    assert nested["a/b_length"].tolist() == [1, 2]
    for sequence in (list, tuple):
        padded, lengths, other = returning(sequence([rows, [5, 6]]))
        assert padded.tolist() == [[1, 0], [1, 1]]
        assert (lengths.tolist(), other.tolist()) == ([1, 2], [5, 6])


def test_a_list_of_tensors_is_padded_as_torch_pads_it():
    torch = pytest.importorskip("torch")
    rows = [torch.rand(length, 2, requires_grad=True) for length in (3, 0, 1)]
    expected = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).detach().numpy()
    padded, lengths = returning({"x": [rows[0], torch.tensor([]), rows[2]]})
    np.testing.assert_array_equal(padded, expected, strict=True)
    assert lengths.tolist() == [3, 0, 1]


def test_equal_arrays_gain_no_field_but_tell_their_lengths():
    batch = returning({"x": [np.ones((3, 2))] * 2, "y": [4, 5], "z": np.ones((2, 3))})
    x, y, _ = batch
    assert (x.shape, y.tolist(), list(batch.keys())) == ((2, 3, 2), [4, 5], ["x", "y", "z"])
    for copy in (batch, pickle.loads(pickle.dumps(batch)), batch._replace(y=None)):
        assert copy.x_length.tolist() == copy["x_length"].tolist() == [3, 3]
    assert not hasattr(batch, "y_length") and not hasattr(batch, "z_length")


def test_the_lengths_of_equal_tensors_are_a_tensor():
    torch = pytest.importorskip("torch")
    options = dict(batch_size=2, n_readers=0, process_function=lambda batch: [list(batch["x"])])
    with dp.DataProvider(dp.ArraySource({"x": np.ones((2, 3))}), **options) as provider:
        (batch,) = provider.torch()
    assert batch.field_0_length.dtype == torch.int64 and batch.field_0_length.tolist() == [3, 3]


@pytest.mark.parametrize("widths", [(2, 2), (2, 3)])
def test_a_function_may_return_the_lengths_or_the_shapes_itself(widths):
    rows = [np.ones((width, width)) for width in widths]
    for given in ([len(row) for row in rows], [list(row.shape) for row in rows]):
        lengths, padded = returning({"x_length": given, "x": rows})
        assert lengths.tolist() == given
        assert np.array_equal(padded, model.pad(rows, rows[1].shape))


def test_equal_arrays_may_come_with_any_lengths():
    """A function may have padded them itself."""
    _, lengths = returning({"x": [np.ones(4)] * 2, "x_length": [1, 3]})
    assert lengths.tolist() == [1, 3]


@pytest.mark.parametrize("given", [[2, 2], [1], ["1", "2"], [[1], [2, 3]]], ids=str)
def test_another_field_with_the_name_of_the_lengths_is_refused(given):
    with pytest.raises(dp.WorkerError, match=r"two fields named 'a/x_length'.*Rename"):
        returning({"a": {"x": [[1], [1, 2]], "x_length": given}})


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([np.ones(2), np.ones((2, 2))], "number of axes"),
        ([1, [1, 2]], "number of axes"),
        ([1, []], "number of axes"),
        ([["a"], [1, 2]], "types"),
        ([[2**53 + 1], [0.5, 1]], "cannot hold"),
        ([np.ones(2), None], "NoneType"),
        ([np.ones(1), np.ma.masked_equal([1, 2], 2)], "masked"),
    ],
)
def test_what_cannot_be_padded_is_refused(rows, words):
    with pytest.raises(dp.WorkerError, match=f"returned 'x', which makes no array.*{words}"):
        returning({"x": rows})


def test_the_writer_takes_a_last_batch_of_one_row(tmp_path):
    options = dict(batch_size=8, shuffle=False, n_readers=0, process_function=lambda batch: batch)
    with dp.DataProvider(source_of("arrays", None, "list"), **options) as provider:
        dp.H5Writer(tmp_path / "a.h5").write(provider)
    written = everything(dp.H5Source(tmp_path / "a.h5", ["x", "n"]))
    assert frozen([written]) == frozen([everything(source_of("arrays", None, "pad"))])


def written_from(path, rows, batch_size, compression=None):
    """Have a function return these rows, and save its batches."""
    options = dict(batch_size=batch_size, shuffle=False, n_readers=0)
    options["process_function"] = lambda batch: {"x": [rows[row] for row in batch["row"]]}
    with dp.DataProvider(dp.ArraySource({"row": np.arange(len(rows))}), **options) as provider:
        dp.H5Writer(path, compression=compression).write(provider)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (3,), (1,), (4,), (3,), (3,)],
        [(3, 2), (3, 2), (5, 2), (5, 2)],
        [(3, 2), (3, 2), (1, 4), (2, 2), (3, 3), (3, 3)],
        [(3, 2), (1, 2), (3, 4), (3, 4), (2, 1), (4, 1)],
        [(3, 2), (1, 4), (2, 2), (2, 2)],
        [(0,), (0,), (2,), (1,)],
    ],
    ids=str,
)
def test_the_writer_takes_rows_that_are_equal_in_some_batches(tmp_path, shapes, batch_size):
    rows = [np.random.default_rng(n).random(shape, "f4") for n, shape in enumerate(shapes)]
    written_from(tmp_path / "a.h5", rows, batch_size)
    read = everything(dp.H5Source(tmp_path / "a.h5", "x"))
    np.testing.assert_array_equal(read.x, model.pad(rows, np.max(shapes, axis=0)), strict=True)
    lengths = read.x_length.reshape(len(rows), -1)
    assert np.array_equal(lengths, np.array(shapes)[:, : lengths.shape[1]])


def test_the_writer_takes_lists_of_words_that_are_equally_long_at_first(tmp_path):
    written_from(tmp_path / "a.h5", [["a", "é"], ["c", "dd"], ["e"], ["f", "g"]], 2)
    words, lengths = everything(dp.H5Source(tmp_path / "a.h5", "x"))
    assert words.tolist() == [["a", "é"], ["c", "dd"], ["e", ""], ["f", "g"]]
    assert lengths.tolist() == [2, 2, 1, 2]


@pytest.mark.parametrize("compression", [None, "gzip", "lzf", "zstd"])
def test_many_chunks_of_equal_rows_may_come_first(tmp_path, compression):
    rows = [np.arange(row, row + 10_000 - row // 15) for row in range(16)]
    written_from(tmp_path / "a.h5", rows, 2, compression)
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["x_length"][:].tolist() == list(map(len, rows))
        assert all(map(np.array_equal, file["x"], rows))


def test_rows_that_are_always_equal_are_written_as_one_array(tmp_path):
    rows = np.arange(24).reshape(4, 3, 2)
    written_from(tmp_path / "a.h5", rows, 2)
    with h5py.File(tmp_path / "a.h5") as file:
        assert list(file) == ["x"] and np.array_equal(file["x"], rows)
