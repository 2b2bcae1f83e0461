"""Each recipe in docs/studies.md, against NumPy."""

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import doc_blocks, everything, frozen, write

(_, PREAMBLE), *RECIPES = doc_blocks("docs/studies.md")
RNG = np.random.default_rng(0)
IMAGES, PATIENTS = RNG.normal(3, 2, (300, 6, 6)).astype("f4"), RNG.integers(20, size=300)
DIAGNOSES = RNG.choice(["benign", "healthy", "malignant"], 300, p=[0.3, 0.6, 0.1])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("scans.h5", images=IMAGES, patient=PATIENTS, diagnosis=DIAGNOSES.astype("S"))
    names = {}

    def run(heading):
        (code,) = [code for own, code in RECIPES if own.startswith(heading)]
        exec(f"{PREAMBLE}\n{code}", names)
        return names

    yield run
    names.clear()


def rows(source):
    return everything(source, make_file_index=True).file_index[:, 1]


def test_mean_and_standard_deviation(run):
    ran = run("Mean")
    own = IMAGES[rows(ran["scans"](split=(0, 0.8)))].astype("f8")
    assert (ran["mean"], ran["std"]) == pytest.approx((own.mean(), own.std()))


def test_k_fold(run):
    folds = [list(map(rows, run("K-fold")["fold"](k))) for k in range(5)]
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(300))
    assert all(
        sorted([*train, *held]) == list(range(300)) and len(held) == 60 for train, held in folds
    )


def test_splits_by_patient_and_time(run):
    ran = run("Splitting")
    train, held = (set(PATIENTS[rows(source)]) for source in ran["by_patient"])
    assert (len(train), len(held), train & held) == (16, 4, set())
    assert [rows(source).tolist() for source in ran["by_time"]] == [
        list(range(240)),
        list(range(240, 300)),
    ]


def test_a_transform_for_each_sample(run):
    known = {each.tobytes() for each in np.concatenate([IMAGES, IMAGES[:, :, ::-1]])}
    with run("A transform")["provider"] as provider:
        plain, noisy = (
            [image.astype("f4").tobytes() in known for b in provider for image in b.images]
            for _ in "01"
        )
    assert plain == [True] * 300 and not any(noisy)


def test_loss_weights(run):
    ran = run("Loss")
    counts = np.unique(DIAGNOSES[rows(ran["scans"](split=(0, 0.8)))], return_counts=True)[1]
    assert ran["loss_weights"] == pytest.approx(80 / counts)


@pytest.mark.filterwarnings("ignore:.*stratify")
def test_the_loss_weight_of_a_class_without_rows(run):
    held_row = rows(dp.H5Source("scans.h5", "images", split=(0.8, 1)))[0]
    diagnoses = DIAGNOSES.astype("S")
    diagnoses[held_row] = "rare"
    write("scans.h5", images=IMAGES, diagnosis=diagnoses)
    ran = run("Loss")
    assert ran["counts"][3] == 0
    assert ran["loss_weights"] == pytest.approx([*(80 / ran["counts"][:3]), 1])


def test_a_curriculum(run):
    assert (
        run("A curriculum")["seen"] == [[15, 15, 0]] * 10 + [[12, 12, 6]] * 10 + [[10, 10, 10]] * 10
    )


def test_predictions_from_a_callback(run, tmp_path):
    run("Predictions")
    with h5py.File("predictions.h5") as file:
        assert len(file["row"]) == 60 and set(file["file"].asstr()[:]) == {
            str(tmp_path / "scans.h5")
        }
        assert np.allclose(file["score"][:], IMAGES[file["row"][:]].mean(axis=(1, 2)))


def test_debugging(run):
    ran = run("Debugging")
    with dp.DataProvider(ran["scans"](), batch_size=32) as provider:
        provider.set_epoch(3)
        assert ran["shapes"] == [(32, 6, 6)] and frozen([ran["batch"]]) == frozen([provider[7]])
