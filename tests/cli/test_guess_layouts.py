"""`inspect --config` on files of no convention: it gives the right rows, or it asks."""

import tomllib

import numpy as np
import pytest

from tests.cli.guessing import counted, shapes_of

Z = np.zeros


def blocks(form, lengths, *row_shape):
    """Return numbered datasets, and all their rows in order."""
    rows = counted(sum(lengths), *row_shape)
    pieces = np.split(rows, np.cumsum(lengths)[:-1])
    return {form.format(number): piece for number, piece in enumerate(pieces)}, rows


class TestNumberedBlocks:
    @pytest.mark.parametrize(
        ("form", "lengths"),
        [
            ("data/block{}", [60, 10, 30]),
            ("data/block{}", [7, 7, 7]),
            ("data/bucket{}", [5] * 17),
            ("chunks/{}", [4, 9]),
            ("X_{:03}", [4, 9]),
            ("part_{}_traces", [4, 9]),
        ],
    )
    def test_all_rows_come(self, folder, form, lengths):
        datasets, rows = blocks(form, lengths, 3, 5)
        assert np.array_equal(folder.guess(datasets | {"rate": 100.0}).taken["x"], rows)

    def test_labels_are_paired_with_their_block(self, folder):
        datasets, rows = blocks("images_{}", [4, 2], 3)
        batch = folder.guess(datasets | {"labels_0": [0, 1, 1, 0], "labels_1": [2, 2]}).taken
        assert np.array_equal(batch["images"], rows)
        assert batch["class_index"].tolist() == [0, 1, 1, 0, 2, 2]

    @pytest.mark.parametrize("n_labels", [6, 12])
    def test_a_label_beside_them_is_not_dropped_in_silence(self, folder, n_labels):
        assert folder.guess(blocks("block{}", [6, 6], 4)[0] | {"label": Z(n_labels)}).asks

    def test_a_later_file_may_have_more_blocks(self, folder):
        folder.write({"block0": Z((2, 3))}, name="a")
        folder.write({"block0": Z((2, 3)), "block1": Z((5, 3))}, name="b")
        assert len(folder.guess().taken["x"]) == 9

    @pytest.mark.parametrize(
        ("form", "lengths", "n_rows"),
        [
            ("data{}", [6, 6, 6], [18, 6, 3]),
            ("utterance{}", [6, 2, 9], [17, 3]),
            ("set{}", [4] * 16 + [3], [67, 17]),
        ],
    )
    def test_names_that_say_nothing_get_a_question(self, folder, form, lengths, n_rows):
        answer = folder.guess(blocks(form, lengths, 5)[0])
        assert answer.asks
        assert [answer.provider(n).n_rows for n in range(len(answer.samples))] == n_rows

    @pytest.mark.parametrize("names", ["ch1 ch2 ch3", "u10 u100", "image1 image2 weight"])
    def test_numbered_columns_stay_columns(self, folder, names):
        datasets = {name: Z((6, 4)) for name in names.split()}
        assert shapes_of(folder.guess(datasets).taken) == dict.fromkeys(datasets, (6, 4))


class TestADatasetForEachSample:
    def test_another_dataset_beside_them_is_no_sample(self, folder):
        datasets = {str(number): counted(5, start=number) for number in range(16)}
        assert folder.guess(datasets | {"mean": Z(3)}).taken["x"][:, 0].tolist() == list(range(16))

    def test_three_groups_with_the_same_keys(self, folder):
        datasets = {
            f"{kind}/{n}": Z((4, 5)) for kind in ("rgb", "depth", "mask") for n in range(16)
        }
        shapes = shapes_of(folder.guess(datasets).taken)
        assert shapes == dict.fromkeys(["depth", "mask", "rgb"], (16, 4, 5))

    @pytest.mark.parametrize("n_dogs", [16, 17])
    def test_classes_are_not_paired_by_their_keys(self, folder, n_dogs):
        counts = {"cat": 16, "dog": n_dogs}
        answer = folder.guess({f"{k}/{n}": Z((4, 5)) for k in counts for n in range(counts[k])})
        assert answer.asks and answer.provider().class_counts == counts


class TestEpisodes:
    def test_a_dataset_of_ends(self, folder):
        answer = folder.guess({"data/action": counted(9, 2), "meta/episode_ends": [2, 5, 9]})
        assert np.array_equal(answer.taken["data/action"], counted(9, 2))
        assert len(answer.provider().files) == 3

    @pytest.mark.parametrize(
        ("terminals", "timeouts", "segments"),
        [
            ([], [2, 5], "timeouts"),
            ([1, 4], [8], "terminals"),
            ([1], [1, 5], "timeouts"),
            ([1], [5], None),
            ([3, 4, 5], [], None),
            ([8], [], None),
        ],
    )
    def test_marks_count_only_if_one_dataset_has_all(self, folder, terminals, timeouts, segments):
        marks = {"terminals": terminals, "timeouts": timeouts}
        datasets = {name: np.isin(range(9), rows) for name, rows in marks.items()}
        answer = folder.guess(datasets | {"observations": counted(9, 2)})
        assert np.array_equal(answer.taken["observations"], counted(9, 2))
        assert tomllib.loads(answer.text)["sources"][0].get("segments") == segments


class TestLikeGroups:
    def test_folds_beside_the_data_are_no_samples(self, folder):
        folds = {f"fold{number}/rows": np.arange(8) for number in range(3)}
        assert list(folder.guess(folds | {"x": Z((10, 30))}).taken) == ["x"]

    def test_groups_within_groups(self, folder):
        trials = ["subject1/trial1", "subject1/trial2", "subject2/trial1"]
        answer = folder.guess({f"{name}/emg": Z((n + 2, 4)) for n, name in enumerate(trials)})
        assert shapes_of(answer.taken) == {"emg": (9, 4)}

    def test_another_group_beside_them_is_no_match(self, folder):
        datasets = {f"{n}/x": Z((n + 2, 4)) for n in range(3)}
        assert len(folder.guess(datasets | {"meta/version": 1}).taken["x"]) == 9

    def test_some_may_have_a_dataset_more(self, folder):
        datasets = {f"run{n}/x": Z((n + 2, 4)) for n in range(2)}
        assert len(folder.guess(datasets | {"run1/note": 1}).taken["x"]) == 5

    def test_parts_of_the_same_samples_get_a_question(self, folder):
        datasets = {f"jet{n}/pt": counted(4) for n in range(3)}
        answer = folder.guess(datasets | {"label": [0, 1, 1, 0]})
        assert answer.asks and answer.rows()["class_index"].tolist() == [0, 1, 1, 0]


class TestLikeData:
    @pytest.mark.parametrize("form", ["{}", "{}/x"])
    @pytest.mark.parametrize("n_background", [2, 9, 10])
    def test_two_classes_are_offered_together(self, folder, form, n_background):
        signal = counted(10, 3)
        background = -counted(n_background, 3)
        answer = folder.guess(
            {form.format("signal"): signal, form.format("background"): background}
        )
        assert answer.asks
        provider = answer.provider()
        assert provider.class_counts == {"signal": 10, "background": n_background}
        batch = provider[0]
        assert np.array_equal(
            batch.x[batch.class_index == provider.classes.index("signal")], signal
        )

    def test_the_question_names_what_would_be_left_out(self, folder):
        answer = folder.guess({"a": Z((50, 3)), "b": Z((5, 3))})
        assert answer.asks and "leave out b, with rows like those of a" in answer.text

    def test_statistics_and_two_sides_of_a_sample_raise_no_question(self, folder):
        answer = folder.guess(
            {"left/x": Z((9, 3)), "right/x": Z((9, 3)), "stats/centers": Z((2, 3))}
        )
        assert list(answer.taken) == ["left/x", "right/x"]

    def test_the_main_dataset_is_not_dropped_because_one_file_lacks_it(self, folder):
        folder.write({"x": Z((9, 30)), "t": Z(9)}, name="a")
        folder.write({"X2": Z((9, 30)), "t": Z(9)}, name="b")
        answer = folder.guess()
        assert answer.asks and "Only some of the files or groups have X2, x" in answer.text

    def test_files_that_lie_side_by_side(self, folder):
        folder.write({"x": counted(4, 3)}, name="set_x")
        folder.write({"y": [1, 0, 0, 1]}, name="set_y")
        answer = folder.guess()
        assert answer.asks and answer.rows()["class_index"].tolist() == [1, 0, 0, 1]


class TestFlatArrays:
    @pytest.mark.parametrize(
        "beside",
        [
            {"class_counts": [5, 3, 2]},
            {"n_per_class": [5, 3, 2], "prior": Z(3)},
            {"counts": [5, 3, 2], "prior": Z(3), "y": np.repeat([0, 1, 2], [5, 3, 2])},
            {"offsets": [0, 5, 8, 10], "labels": np.repeat([0, 1, 2], [5, 3, 2])},
        ],
    )
    def test_the_counts_of_classes_cut_nothing(self, folder, beside):
        assert np.array_equal(
            folder.guess({"x": counted(10, 4)} | beside).taken["x"], counted(10, 4)
        )

    @pytest.mark.parametrize(
        "beside",
        [
            {"counts": [5, 3, 2]},
            {"n_kind": [5, 3, 2], "kind": np.repeat([0, 1, 2], [5, 3, 2])},
            {"shape": [6, 4]},
            {"split": [0, 8, 10]},
            {"sizes": [5, 3, 2], "names": ["a", "b", "c"]},
        ],
    )
    def test_numbers_that_only_add_up_get_a_question(self, folder, beside):
        answer = folder.guess({"x": counted(10, 4)} | beside)
        assert answer.asks and answer.samples[1] == "one of the 10 rows"

    def test_lengths_cut_even_beside_a_label_for_each_token(self, folder):
        datasets = {"tokens": np.arange(5), "labels": [0, 0, 0, 1, 1], "lengths": [3, 2]}
        assert folder.guess(datasets).taken["labels"].tolist() == [[0, 0, 0], [1, 1, 0]]

    def test_a_graph_keeps_its_edges(self, folder):
        nodes = {"positions": Z((9, 30)), "n_atoms": [2, 3, 4]}
        edges = {"edges": Z((12, 2), int), "edge_offsets": [0, 1, 5, 12]}
        batch = folder.guess(nodes | edges).taken
        assert batch["positions_length"].tolist() == [2, 3, 4]
        assert batch["edges_length"].tolist() == [1, 4, 7]

    @pytest.mark.parametrize(
        "bounds",
        [
            {"times_index": [4, 9, 20]},
            {"times_index": [0, 9, 20], "id": [0, 1, 2]},
            {"offsets": [0, 4, 15]},
        ],
    )
    def test_only_stops_or_only_starts_get_a_question(self, folder, bounds):
        answer = folder.guess({"times": counted(20)} | bounds)
        assert answer.asks and "N + 1 boundaries" in answer.text


class TestAFileForEachSample:
    @pytest.mark.parametrize("shape", [(32, 32), (40, 60), (3, 20, 20), (12, 100)])
    def test_with_a_label_in_each(self, folder, shape):
        for number in range(16):
            folder.write({"image": counted(*shape, start=number), "label": number % 2}, name=number)
        batch = folder.guess().taken
        assert np.array_equal(batch["image"][5], counted(*shape, start=5))
        assert batch["class_index"].tolist() == [0, 1] * 8

    def test_with_the_label_in_an_attribute(self, folder):
        for number, kind in enumerate(["dog", "cat", "dog"]):
            folder.write({"image": Z((20, 30))}, {"/": {"label": kind}}, name=number)
        batch = folder.guess().taken
        assert batch["image"].shape == (3, 20, 30) and batch["class_index"].tolist() == [1, 0, 1]

    def test_it_may_be_a_file_for_each_class(self, folder):
        for number in range(2):
            folder.write({"x": Z((5, 3)), "label": number}, name=number)
        answer = folder.guess()
        assert answer.asks and answer.rows(1)["class_index"].tolist() == [0] * 5 + [1] * 5

    @pytest.mark.parametrize(
        "datasets",
        [
            {"ecg": Z((12, 500))},
            {"audio": Z(500)},
            {"image": Z((6, 20, 30)), "label": Z((6, 20, 30), "u1")},
            {"positions": Z((9, 3)), "energy": -1.5},
        ],
    )
    def test_without_a_label_it_is_only_the_usual_choice(self, folder, datasets):
        for number in range(16):
            folder.write(datasets, name=number)
        answer = folder.guess()
        assert answer.asks and answer.samples[0] == "a whole file" and "usual" in answer.text

    def test_shards_with_a_count_stay_rows(self, folder):
        for number in range(16):
            folder.write({"x": Z((4, 200)), "y": Z(4), "n_rows": 4}, name=number)
        assert shapes_of(folder.guess().taken) == {"x": (64, 200), "y": (64,)}


@pytest.mark.parametrize(
    "datasets",
    [
        {"image": Z((48, 64))},
        {"data": Z((240, 320))},
        {"scene": Z((3, 40, 40))},
        {"rgb": Z((30, 40, 3))},
        {"volume": Z((10, 30, 40))},
    ],
)
def test_the_lines_of_an_image_are_not_taken_for_samples(folder, datasets):
    answer = folder.guess(datasets)
    assert answer.asks and answer.samples[0].startswith("a patch")


@pytest.mark.parametrize(
    "datasets",
    [{"embeddings": Z((200, 128))}, {"image": Z((20, 64)), "t": Z(20)}, {"points": Z((20, 30, 3))}],
)
def test_a_matrix_of_samples_is_no_image(folder, datasets):
    assert shapes_of(folder.guess(datasets).taken) == shapes_of(datasets)


@pytest.mark.parametrize("beside", [{"y": [0, 1] * 10}, {"channels": list("abcde")}])
def test_samples_that_seem_to_lie_on_the_last_axis_get_a_question(folder, beside):
    answer = folder.guess({"X": counted(5, 20)} | beside)
    assert answer.asks and np.array_equal(answer.rows()["X"], counted(5, 20).T)


class TestTrainAndTest:
    @pytest.mark.parametrize(
        ("train", "test"),
        [
            ("train/x", "test/x"),
            ("X_train", "X_test"),
            ("Xtrain", "Xtest"),
            ("trainX", "validX"),
            ("x", "x_test"),
        ],
    )
    @pytest.mark.parametrize("n_test", [6, 20])
    def test_in_one_file(self, folder, train, test, n_test):
        answer = folder.guess({train: counted(6, 3), test: -counted(n_test, 3)})
        assert list(answer.taken) == [train] and f"Held out: {test}." in answer.text

    def test_with_a_dataset_for_each_sample(self, folder):
        datasets = {
            f"{side}/{n}": [sign] * 3
            for side, sign in (("train", 1), ("test", -1))
            for n in range(16)
        }
        batch = folder.guess(datasets).taken
        assert list(batch) == ["x"] and batch["x"].tolist() == [[1] * 3] * 16

    def test_among_like_groups(self, folder):
        names = ["train_a", "train_b", "train_c", "test_a"]
        assert len(folder.guess({f"{name}/x": Z((2, 3)) for name in names}).taken["x"]) == 6

    @pytest.mark.parametrize("form", ["{}", "set_{}_0", "{}/part"])
    def test_in_several_files(self, folder, form):
        folder.write({"x": counted(6, 3)}, name=form.format("train"))
        folder.write({"x": -counted(4, 3)}, name=form.format("test"))
        answer = folder.guess()
        assert np.array_equal(answer.taken["x"], counted(6, 3))
        assert f"Held out: {form.format('test')}" in answer.text

    def test_test_data_alone_is_read(self, folder):
        for number in range(2):
            folder.write({"x_test": Z((4, 3)), "strain": Z(4)}, name=f"test_{number}")
        assert shapes_of(folder.guess().taken) == {"strain": (8,), "x_test": (8, 3)}
