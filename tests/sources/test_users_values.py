"""Values from a user's own code arrive as they were given, or are refused by name."""

import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything

RECORD = np.dtype([("n", "i1"), ("energy", "f4")])


def own_source(info, values):
    class Given(dp.Source):
        def scan(self, item):
            return [dp.Part("given", len(values), {"x": info})]

        def read(self, part, rows, fields):
            return {
                "x": values[rows]
                if isinstance(values, np.ndarray)
                else [values[row] for row in rows]
            }

    return Given()


@pytest.mark.parametrize("blockwise", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "values"),
    [
        ("i1", (), np.array([1, 300])),
        ("i8", (), [1, 1.5]),
        ("i8", (), [1.0, np.nan]),
        ("u8", (), np.array([1, -1])),
        ("?", (), [0, 2]),
        ("f4", (), [0.5, 0.1]),
        ("f8", (), np.array([1, 2**53 + 1])),
        ("f8", (), [1, 1j]),
        ("f8", (), [1.0, None]),
        ("i8", (), ["1", "2"]),
        (str, (), ["a", None]),
        (str, (), [b"a", b"b"]),
        ("U2", (), ["ab", "abc"]),
        ("S2", (), [b"ab", b"abc"]),
        ("M8[D]", (), np.array(["2020-01-01T00", "2020-01-01T12"], "M8[h]")),
        (RECORD, (), np.ones(2, [("energy", "f4"), ("n", "i1")])),
        (RECORD, (), [(1, 0.5), (1.5, 0.5)]),
        ("u1", (-1,), [[1], [2, 256]]),
        ("u1", (-1, 3), [np.ones((2, 3)), np.ones((2, 1))]),
    ],
    ids=str,
)
def test_what_does_not_fit_a_declared_field_is_refused(dtype, shape, values, blockwise):
    with pytest.raises(dp.DataError, match="given: 'x' is unlike its FieldInfo"):
        everything(
            own_source(dp.FieldInfo(dtype, shape, "pad" if shape else None, blockwise), values)
        )


@pytest.mark.parametrize(
    ("dtype", "shape", "values", "expected"),
    [
        ("i1", (), np.array([-128, 127]), [-128, 127]),
        ("u1", (), [1.0, 255.0], [1, 255]),
        ("f4", (), [0.5, np.inf, np.nan], [0.5, np.inf, np.nan]),
        ("u8", (), [1, 2**64 - 1], [1, 2**64 - 1]),
        ("U3", (), ["a", "abc"], ["a", "abc"]),
        ("U3", (), np.array(["a", "abc"], object), ["a", "abc"]),
        ("S3", (), [b"a", b"abc"], [b"a", b"abc"]),
        (RECORD, (), np.ones(1, [("n", "i8"), ("energy", "f8")]), [(1, 1)]),
        (RECORD, (), [(1, 0.5)], [(1, 0.5)]),
        ("u1", (-1,), [[], [2, 255], b"a"], [[0, 0], [2, 255], [97, 0]]),
        ("u1", (-1, 2), [[], [[1, 2]]], [[[0, 0]], [[1, 2]]]),
    ],
    ids=str,
)
def test_what_fits_comes_in_the_declared_type(dtype, shape, values, expected):
    batch = everything(own_source(dp.FieldInfo(dtype, shape, "pad" if shape else None), values))
    np.testing.assert_array_equal(batch.x, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (None, "item 27 is None.*filter_function"),
        ((np.zeros(3), None), "item 27 is unlike item 0.*'field_1' is None"),
        ((np.zeros(3),), r"item 27 is unlike item 0.*members \['field_1'\]"),
        ((np.zeros(4), 1), "item 27 is unlike item 0.*for 'field_0', it has the shapes"),
        ((np.zeros(3), 1.5), "item 27 is unlike item 0.*for 'field_1', it has the type int64"),
    ],
)
def test_the_one_odd_item_of_a_batch_is_named(odd, words):
    dataset = [odd if index == 27 else (np.zeros(3), 1) for index in range(40)]
    with pytest.raises(dp.DataError, match=words):
        everything(dp.DatasetSource(dataset), shuffle=True)


def test_a_first_item_that_is_none_is_named():
    with pytest.raises(dp.DataError, match="item 0 is None"):
        everything(dp.DatasetSource([None, 1]))


def test_a_nested_member_does_not_replace_its_namesake():
    with pytest.raises(dp.DataError, match="two members would be called 'a/b'"):
        everything(dp.DatasetSource([{"a/b": 1, "a": {"b": 2}}]))


def test_tensors_of_different_types_are_not_rounded():
    torch = pytest.importorskip("torch")
    dataset = [torch.tensor([2**24 + 1]), torch.tensor([2.0], dtype=torch.bfloat16)]
    assert everything(dp.DatasetSource(dataset)).field_0.tolist() == [[2**24 + 1], [2]]


NUMBERS = [[1.5, -(2.0**100)], [0.0, 2.0**-100]]  # beyond the range of float16


@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
def test_the_writer_stores_bfloat16_as_float32(tmp_path, library):
    module = pytest.importorskip(library)
    if library == "torch":
        scores = module.tensor(NUMBERS, dtype=module.bfloat16, requires_grad=True)
    else:
        scores = np.array(NUMBERS, module.bfloat16)
    batch = {
        "whole": scores,
        "ragged": [scores[0], scores[1, :1]],
        "single": [scores[0, 0], scores[1, 1]],
    }
    dp.H5Writer(tmp_path / "a.h5").write([batch])
    stored = everything(dp.H5Source(tmp_path / "a.h5", list(batch)))
    assert stored.whole.dtype == stored.ragged.dtype == stored.single.dtype == np.float32
    assert stored.whole.tolist() == NUMBERS and stored.single.tolist() == [1.5, 2.0**-100]
    assert stored.ragged.tolist() == [NUMBERS[0], [0, 0]] and stored.ragged_length.tolist() == [
        2,
        1,
    ]


@pytest.mark.parametrize("kind", ["None", "NaN", "masked", "object", "string", "category"])
def test_missing_text_in_an_array_is_empty(kind):
    if kind in ("None", "NaN"):
        words = ["é", None if kind == "None" else np.nan, "nan"]
    elif kind == "masked":
        words = np.ma.masked_array(["é", "hidden", "nan"], [False, True, False])
    else:
        words = pytest.importorskip("pandas").Series(["é", None, "nan"], dtype=kind)
    assert everything(dp.ArraySource({"x": words})).x.tolist() == ["é", "", "nan"]


@pytest.mark.parametrize(
    "entries", [[1, None], ["a", 1, None], [None, None], [b"a", None]], ids=str
)
def test_missing_entries_among_anything_but_text_are_refused(entries):
    with pytest.raises(dp.ConfigError, match="'x' makes no array"):
        dp.ArraySource({"x": entries})
