"""`stratify=True`, and the warning about a class that a split leaves on one side."""

import warnings
import zlib

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import everything, write

FOLDS = [(number / 5, (number + 1) / 5) for number in range(5)]
# 60 patients of four rows each. The first row of each has the class 0, whatever the others have.
KINDS = np.repeat([1, 2, 3], [43, 12, 5])[np.random.default_rng(0).permutation(60)]
LABELS = np.where(np.arange(240) % 4, KINDS.repeat(4), 0)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for patient, rows in enumerate(np.arange(240).reshape(60, 4)):
            file.create_group(f"p{patient}").update(x=rows, y=LABELS[rows], patient=rows // 4)
    return tmp_path / "a.h5"


def rows_in(path, split, split_by, groups="p*", provider=None, **options):
    options |= dict(groups=groups, label="y", split=split, split_by=split_by, stratify=True)
    return everything(dp.H5Source(path, "x", **options), **provider or {}).x


@pytest.mark.parametrize(
    ("split_by", "pinned"),
    [("row", 628529694), ("file", 2197837830), (dp.Field("patient"), 3705085042)],
)
def test_each_class_gives_its_share_to_every_fold(path, split_by, pinned):
    folds = [rows_in(path, fold, split_by) for fold in FOLDS]
    assert sorted(np.concatenate(folds)) == list(range(240))
    for rows in folds:
        classes, everyones = LABELS[rows], LABELS
        if split_by != "row":
            assert len(rows) == 4 * len(set(rows // 4))
            classes, everyones = KINDS[rows[::4] // 4], KINDS
        assert (abs(np.bincount(classes, minlength=4) - np.bincount(everyones) / 5) < 1).all()

    rest = rows_in(path, [(0, 0.2), (0.4, 1)], split_by)
    assert sorted([*rest, *folds[1]]) == list(range(240))
    # A row that changed sides between two releases would leak from training into validation.
    assert zlib.crc32(np.concatenate(folds).astype("<i8")) == pinned


@pytest.mark.parametrize("split_by", ["row", "file", dp.Field("patient")])
def test_nothing_else_moves_a_row_to_another_side(path, split_by):
    rows = set(rows_in(path, (0, 0.6), split_by))
    backwards = [f"p{number}" for number in reversed(range(60))]
    assert set(rows_in(path, (0, 0.6), split_by, groups=backwards)) == rows
    assert set(rows_in(path, (0, 0.6), split_by, stride=2)) == {row for row in rows if row % 2 == 0}
    choices = dict(
        seed=5, filter_function=lambda *_: [1, 2], class_index_map={0: 0, 1: 0, 2: 1, 3: 2}
    )
    filtered = rows_in(path, (0, 0.6), split_by, provider=choices)
    assert set(filtered) == {row for row in rows if row % 4 in (1, 2)}


@pytest.mark.filterwarnings("ignore:The split leaves")
def test_many_small_classes_fill_all_folds():
    arrays = {"x": np.arange(1000), "y": np.arange(1000) // 2}
    for fold in FOLDS:
        rows = everything(dp.ArraySource(arrays, label="y", split=fold, stratify=True)).x
        assert 150 < len(rows) < 250


@pytest.mark.parametrize("split_by", ["row", dp.Field("tile", sample_axis=(0, 1))])
def test_on_a_grid_a_stride_moves_no_start(tmp_path, split_by):
    x = np.arange(400).reshape(20, 20)
    path = write(tmp_path / "a.h5", x=x, y=x >= 360, tile=x // 4)

    def starts(stride):
        grid = dict(sample_axis=(0, 1))
        options = dict(
            label=dp.Field("y", **grid), split=(0, 0.5), split_by=split_by, stratify=True
        )
        return everything(dp.H5Source(path, dp.Field("x", **grid), stride=stride, **options)).x

    assert (len(starts(1)), (starts(1) >= 360).sum()) == (200, 20)
    assert set(starts(2)) == set(starts(1)) & set(x[::2, ::2].ravel())


def test_a_dataset_is_stratified():
    labels = [0] * 90 + [1] * 10
    source = dp.DatasetSource(list(range(100)), label=labels, split=(0.9, 1), stratify=True)
    assert np.bincount(everything(source).class_index).tolist() == [9, 1]


def test_a_class_on_one_side_is_named():
    def warnings_of(split, **options):
        arrays = {"x": np.arange(100), "y": ["normal"] * 99 + ["tumour"]}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            everything(dp.ArraySource(arrays, label="y", split=split, **options))
        return " ".join(str(warning.message) for warning in caught)

    told = sorted([warnings_of((0, 0.5)), warnings_of((0.5, 1))])
    assert "no row inside it of 'tumour'. With stratify=True" in told[0]
    assert "no row outside it of 'tumour'. With stratify=True" in told[1]
    assert "too few rows" in warnings_of((0, 0.5), stratify=True)
    assert not warnings_of((0, 0.5), split_by=dp.Field("y"))
    assert not warnings_of(None)


def test_what_cannot_be_stratified_is_refused():
    arrays = {"x": np.arange(10), "y": np.arange(10) % 2}
    with pytest.raises(dp.ConfigError, match="needs a label"):
        dp.ArraySource(arrays, class_name="a", split=(0, 0.5), stratify=True)
    with pytest.raises(dp.ConfigError, match="split_by='range'"):
        dp.ArraySource(arrays, label="y", split=(0, 0.5), split_by="range", stratify=True)
    with pytest.raises(dp.ConfigError, match="True or False"):
        dp.ArraySource(arrays, label="y", split=(0, 0.5), stratify=arrays["y"])
    options = dict(label="y", split=(0, 0.5), split_by=dp.Field("x"))
    with pytest.raises(dp.ConfigError, match="only some of them have stratify"):
        everything([dp.ArraySource(arrays, stratify=flag, **options) for flag in (True, False)])
