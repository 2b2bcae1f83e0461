"""Labels, filters and classes at their edges."""

import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything, write


def labelled(tmp_path, labels, **field):
    path = write(tmp_path / "a.h5", x=np.arange(len(labels)), y=labels)
    return dp.H5Source(path, "x", label=dp.Field("y", **field))


@pytest.mark.parametrize("mask", [np.array([1, 0, 1, 1], "u1"), [0, 1, 1, 1], np.ones((4, 1), int)])
def test_a_mask_of_integers_is_not_taken_for_row_numbers(mask):
    with pytest.raises(dp.ConfigError, match="give booleans"):
        everything(dp.ArraySource({"x": np.arange(4)}), filter_function=lambda *_: mask)


@pytest.mark.parametrize("count", [1, 2])
def test_the_numbers_of_all_rows_of_a_tiny_part_are_no_mask(count):
    assert (
        len(
            everything(
                dp.ArraySource({"x": np.arange(count)}), filter_function=lambda *_: range(count)
            ).x
        )
        == count
    )


@pytest.mark.parametrize(
    ("bad", "dtype"), [(np.nan, "u1"), (np.nan, "?"), (np.inf, "i8"), (300, "u1"), (-1, "u2")]
)
def test_a_cast_does_not_make_a_class_of_what_is_none(tmp_path, bad, dtype):
    source = labelled(tmp_path, [1, bad, 0], dtype=dtype)
    with pytest.raises(dp.DataError, match=r"row 1: the label is NaN, or does not fit"):
        everything(source)
    assert everything(source, filter_function=lambda *_: [0, 2]).class_index.tolist() == [1, 0]


@pytest.mark.parametrize(
    "labels", [[0, -1, 1, 1], [0, np.nan, 1, 1], [0, 0.5, 1, 1], [[1, 0], [0, 0], [0, 1], [0, 1]]]
)
@pytest.mark.parametrize(
    "options", [{}, dict(class_index_map={0: 0, 1: 1}), dict(class_weights={0: 1, 1: 2})], ids=str
)
def test_labels_of_rows_that_the_filter_removes_are_no_error(tmp_path, labels, options):
    source = labelled(tmp_path, labels)
    batch = everything(source, filter_function=lambda *_: [0, 2, 3], make_one_hot=True, **options)
    assert (batch.x.tolist(), batch.class_index.tolist(), batch.one_hot.shape) == (
        [0, 2, 3],
        [0, 1, 1],
        (3, 2),
    )
    with pytest.raises(dp.DataProviderError):
        everything(source, filter_function=lambda *_: [1, 2], **options)


def test_balanced_balances_the_classes_that_have_rows(tmp_path):
    options = dict(
        filter_function=lambda file, _: file["y"][:] != 1, class_weights="balanced", batch_size=10
    )
    assert np.bincount(
        everything(labelled(tmp_path, np.arange(30) % 3), **options).class_index
    ).tolist() == [5, 0, 5]


@pytest.mark.parametrize(
    ("labels", "index_map", "classes", "indices"),
    [
        ([0, -1, 1, -1], {-1: None}, [0, 1], [0, 1]),
        ([b"cat", b"none", b"dog", b"none"], {"none": None}, ["cat", "dog"], [0, 1]),
        ([5, 7, 9, 7], {9: 0, 7: None, 5: 1}, [9, 5], [1, 0]),
    ],
)
def test_an_index_of_none_leaves_a_class_out(tmp_path, labels, index_map, classes, indices):
    options = dict(batch_size=4, shuffle=False, class_index_map=index_map, n_readers=0)
    with dp.DataProvider(labelled(tmp_path, labels), **options) as provider:
        assert (provider.classes, provider[0].x.tolist(), provider[0].class_index.tolist()) == (
            classes,
            [0, 2],
            indices,
        )


def test_a_whole_source_is_left_out_from_toml(tmp_path):
    tables = ""
    for name in "ab":
        write(tmp_path / f"{name}.h5", x=[ord(name)])
        tables += f'[[sources]]\npath = "{name}.h5"\nfields = "x"\nclass_name = "{name}"\n'
    (tmp_path / "c.toml").write_text('batch_size = 4\nclass_index_map = { a = "none" }\n' + tables)
    with dp.DataProvider.from_config(tmp_path / "c.toml", n_readers=0) as provider:
        assert (provider.classes, provider[0].x.tolist()) == (["b"], [98])


def test_labels_that_are_not_utf8_stay_apart():
    source = dp.ArraySource({"x": [0, 1]}, label=np.array([b"caf\xe9", b"caf\xe8"]))
    assert everything(source).class_index.tolist() == [1, 0]
