"""`inspect --config` on small look-alikes of public data sets, and on files without samples."""

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from dataprovider.cli import main
from tests.cli.guessing import Folder, counted, shapes_of

Z = np.zeros


@pytest.mark.parametrize(
    "shapes_in",
    [
        lambda n: {"density": (24, 32)},
        lambda n: {"density": (12 + n, 14 - n)},
        lambda n: {"u": (10, 12), "v": (10, 12)},
        lambda n: {"mel": (8, 100 + n)},
        lambda n: {"points": (50, 3), "normals": (50, 3)},
        lambda n: {"cube": (9, 20, 24)},
        lambda n: dict.fromkeys(["flair", "seg"], (9, 20, 24)),
        lambda n: {"image": (4, 9, 20, 24), "label": (9, 20, 24)},
    ],
)
def test_the_lines_of_each_files_map_are_not_taken_for_samples(folder, shapes_in):
    for number in range(3):
        datasets = {
            name: counted(*shape, start=number) for name, shape in shapes_in(number).items()
        }
        folder.write(datasets, name=number)
    answer = folder.guess()
    assert answer.asks and answer.samples[0] == "a whole file"
    batch = answer.rows()
    for name, values in datasets.items():
        assert np.array_equal(batch[name][2][tuple(map(slice, values.shape))], values)


def test_nor_are_those_of_each_groups_map(folder):
    answer = folder.guess({f"map{number}/density": Z((24, 32)) for number in range(3)})
    assert answer.asks and "a whole group map*" in answer.samples


@pytest.mark.parametrize(
    "shapes",
    [
        {"features": (24, 32)},
        {"data": (200, 10)},
        {"data": (600, 128)},
        {"data": (24, 32), "t": (24,)},
    ],
)
def test_the_files_of_a_table_stay_rows(folder, shapes):
    for number in range(3):
        folder.write({name: Z(shape) for name, shape in shapes.items()}, name=number)
    for name, array in folder.guess().taken.items():
        assert array.shape == (3 * shapes[name][0], *shapes[name][1:])


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
@pytest.mark.parametrize("times", ["time", "t", "RawDataTime"])
def test_traces_with_a_list_of_times_are_no_picture(folder, dtype, times):
    traces = counted(150, 200).astype(dtype)
    answer = folder.guess({"strain": traces, times: np.arange(200)})
    assert np.array_equal(answer.taken["strain"], traces)


@pytest.mark.parametrize(
    "shapes",
    [
        {"strain": (150, 200)},
        {"strain": (150, 200), "time": (7,)},
        {"strain": (200, 200), "time": (200,)},
        {"image": (150, 200), "time": (200,)},
    ],
)
def test_a_list_of_times_that_settles_nothing(folder, shapes):
    assert folder.guess({name: Z(shape) for name, shape in shapes.items()}).asks


def test_a_mask_of_a_wider_type_does_not_hide_its_image(folder):
    answer = folder.guess({"image": Z((30, 40), "f4"), "scribble": Z((30, 40), "i8")})
    assert answer.asks and answer.samples[0].startswith("a patch")


@pytest.mark.parametrize(
    ("names", "attrs"),
    [
        (["model_weights/dense/dense/kernel:0", "optimizer_weights/m"], {}),
        (["conv/conv_W", "conv/conv_b"], {"/": {"layer_names": ["conv"]}}),
        (["layer_0/param_0", "layer_1/param_0"], {"/": {"nb_layers": 2}}),
        (["layers/dense/vars/0", "layers/dense/vars/1"], {}),
        (["data/conv1/0", "data/conv1/1", "data/score/0"], {}),
        (["fc1.weight", "fc1.bias"], {}),
    ],
)
def test_weights_have_no_samples(folder, names, attrs):
    answer = folder.guess({name: Z((6, 4)) for name in names}, attrs)
    assert answer.asks and "weights of a model, so it has no samples" in answer.text


def test_keras_3_has_empty_groups_among_its_weights(hdf5_folder):
    path = hdf5_folder.write({"layers/dense/vars/0": Z((6, 4))})
    with h5py.File(path, "a") as file:
        file.create_group("vars")
        file.create_group("layers/relu/vars")
    assert "no samples" in hdf5_folder.guess().text
    assert "it has no samples" in CliRunner().invoke(main, ["inspect", str(path)]).output


def test_the_weights_of_events_are_no_model(folder):
    assert len(folder.guess({"events/weight": Z(6)}).taken["events/weight"]) == 6


@pytest.mark.parametrize("version", [4, 5])
def test_ome_zarr_gives_patches_of_its_finest_level(tmp_path, version):
    attributes = {"multiscales": [{"datasets": [{"path": "0"}, {"path": "1"}]}]}
    image = counted(2, 16, 16)
    answer = Folder(tmp_path, ".zarr").guess(
        {"0": image, "1": image[:, ::2, ::2]},
        {"/": attributes if version == 4 else {"ome": attributes}},
    )
    assert answer.asks and np.array_equal(answer.rows()["0"][1], image[:, :8, 8:])


def test_traces_under_their_identifiers(folder):
    names = [f"data/{station}.TA_2006072{n}_EV" for n, station in enumerate(["AB", "C", "D", "E"])]
    traces = counted(4, 60, 3)
    assert np.array_equal(folder.guess(dict(zip(names, traces, strict=True))).taken["x"], traces)


def test_vectors_under_their_identifiers_may_be_columns(folder):
    vectors = counted(4, 9)
    names = ["A0A024", "O15350", "P04637", "Q9H3D4"]
    answer = folder.guess(dict(zip(names, vectors, strict=True)))
    assert answer.asks and np.array_equal(answer.rows()["x"], vectors)


@pytest.mark.parametrize("n_buckets", [2, 16])
def test_buckets_of_traces_of_several_lengths(folder, n_buckets):
    buckets = {f"data/bucket{n}": counted(2, 3, 9 + n) for n in range(n_buckets)}
    batch = folder.guess(buckets).taken
    assert len(batch["x"]) == 2 * n_buckets
    assert np.array_equal(batch["x"][2:4, :, :10], buckets["data/bucket1"])


@pytest.mark.parametrize(
    ("shapes", "left_out"),
    [
        ({"data/bucket0": (5, 3, 9), "data/bucket1": (2, 3, 9), "data/odd": (3, 7)}, "data/odd"),
        ({"set0": (40, 9, 8), "set1": (5, 4, 4)}, "set1"),
    ],
)
def test_like_data_of_another_shape_is_not_dropped_in_silence(folder, shapes, left_out):
    answer = folder.guess({name: Z(shape) for name, shape in shapes.items()})
    assert answer.asks and f"would leave out {left_out}" in answer.text


@pytest.mark.parametrize(("train", "test"), [("X_tr", "X_te"), ("Xtr", "Xva"), ("trn/x", "tst/x")])
def test_short_names_for_train_and_test(folder, train, test):
    assert list(folder.guess({train: Z((6, 3)), test: Z((6, 3))}).taken) == [train]


def test_the_times_of_an_mri_sequence_are_no_split(folder):
    assert list(folder.guess({"TR": Z(6), "TE": Z(6)}).taken) == ["TE", "TR"]


@pytest.mark.parametrize(
    "datasets",
    [
        {"x": Z((6, 9)), "train_idx": [4, 1, 2, 3], "test_idx": [0, 5]},
        {"x": Z((6, 9)), "is_train": np.arange(6) < 4, "is_test": np.arange(6) >= 4},
        {f"data/demo_{n}/x": Z((2, 9)) for n in range(3)}
        | {"mask/train": ["demo_0", "demo_1"], "mask/valid": ["demo_2"]},
    ],
)
def test_rows_that_are_only_marked_as_held_out_are_not_said_to_be(folder, datasets):
    answer = folder.guess(datasets)
    assert answer.asks and "only the training data" not in answer.text
    assert "This has all rows" in answer.text and len(answer.rows()["x"]) == 6


@pytest.mark.parametrize(
    "beside", [{"mean": Z((6, 4))}, {"x-coordinate": Z(6)}, {"classes": list("abcdef")}]
)
def test_what_describes_the_samples_is_no_field_by_chance(folder, beside):
    answer = folder.guess({"x": Z((6, 6, 4)), "y": Z(6)} | beside)
    assert shapes_of(answer.taken) == {"x": (6, 6, 4), "y": (6,)}


@pytest.mark.parametrize("name", ["predicted_label", "cluster_labels", "split_label"])
def test_only_the_truth_is_the_label(folder, name):
    batch = folder.guess({"x": Z((4, 3)), "y": [0, 1, 1, 0], name: [1, 1, 0, 0]}).taken
    assert batch["class_index"].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("target_shape", [(6, 3), (6,)])
def test_inputs_and_targets_under_one_name_are_not_joined_end_to_end(folder, target_shape):
    folder.write({"data": counted(6, 3)}, name="inputs")
    folder.write({"data": -counted(*target_shape)}, name="targets")
    answer = folder.guess()
    batch = answer.rows()
    assert answer.asks and np.array_equal(batch["inputs/data"], counted(6, 3))
    assert np.array_equal(batch["targets/data"], -counted(*target_shape))


def test_nor_are_folders_of_images_and_masks(folder):
    for number in range(3):
        folder.write({"data": Z((6, 3))}, name=f"images/{number}")
        folder.write({"data": Z((6, 3))}, name=f"masks/{number}")
    answer = folder.guess()
    assert answer.asks and "parts of the same samples: images, masks" in answer.text


@pytest.mark.parametrize("lengths", [[3, 3, 3], [3, 3, 1]])
def test_a_nexus_signal_that_is_the_first_of_a_detectors_blocks(folder, lengths):
    frames = counted(sum(lengths), 4, 5)
    blocks = np.split(frames, np.cumsum(lengths)[:-1])
    datasets = {f"entry/data/data_{n + 1:06}": block for n, block in enumerate(blocks)}
    attrs = {
        "entry": {"NX_class": "NXentry"},
        "entry/data": {"NX_class": "NXdata", "signal": "data_000001"},
    }
    assert np.array_equal(folder.guess(datasets, attrs).taken["x"], frames)


def test_an_nwb_recording_that_some_files_lack_is_not_dropped_in_silence(folder):
    for probe in "AB":
        datasets = {f"acquisition/{name}/data": Z((9, 2)) for name in (f"probe{probe}", "speed")}
        datasets |= {name.replace("data", "timestamps"): Z(9) for name in datasets}
        folder.write(datasets, {"/": {"nwb_version": "2.5"}}, name=probe)
    answer = folder.guess()
    assert answer.asks and "have acquisition/probeA, acquisition/probeB" in answer.text


@pytest.mark.parametrize("count", [2, 16])
def test_numbered_scalars(folder, count):
    batch = folder.guess({f"block{number}": number for number in range(count)}).taken
    assert np.concatenate(list(batch.values())).tolist() == list(range(count))


def test_a_scalar_that_is_an_empty_matrix_in_another_file(hdf5_folder):
    hdf5_folder.write({"x": counted(4, 3), "note": 1.0}, name="a")
    hdf5_folder.write({"x": counted(4, 3), "note": Z((0, 4))}, name="b")
    assert shapes_of(hdf5_folder.guess().taken) == {"x": (8, 3)}


def test_files_with_next_to_nothing_in_them(hdf5_folder):
    hdf5_folder.write({"grid": Z((4, 0))}, name="a")
    hdf5_folder.write({"grid": 1.0}, name="b")
    assert "No dataset has rows that can be read" in hdf5_folder.guess().text
