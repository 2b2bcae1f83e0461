import os
import random

import numpy as np
import pytest

import dataprovider as dp
from tests.support import catalog_of, everything, frozen, joined


def test_arrays_and_npy_files_of_any_layout(tmp_path):
    values = np.arange(6000.0).reshape(1000, 3, 2)
    for name, array in {
        "big": values.astype(">f4"),
        "fortran": np.asfortranarray(values),
        "plain": values,
    }.items():
        np.save(tmp_path / name, array)
    arrays = {name: tmp_path / f"{name}.npy" for name in ("big", "fortran")}
    mapped = np.load(tmp_path / "plain.npy", mmap_mode="r")
    arrays |= {
        "mapped": mapped,
        "reversed": mapped[::-1],
        "wide": np.tile(values, 20),
        "words": [f"é{n}" for n in range(1000)],
    }
    batches = list(
        dp.DataProvider(
            dp.ArraySource(arrays, label=np.arange(1000) % 3), batch_size=300, make_file_index=True
        )
    )
    rows = joined(batches, "file_index")[:, 1]
    for name, array in arrays.items():
        assert np.array_equal(
            joined(batches, name),
            (values if name in ("big", "fortran") else np.asarray(array))[rows],
        )
    assert (
        np.array_equal(joined(batches, "class_index"), rows % 3)
        and batches[0].big.dtype == np.float32
    )


def test_a_specification_takes_its_kind_from_the_file(tmp_path):
    for index in range(2):
        np.save(tmp_path / f"part{index}", np.arange(3) + 3 * index)
    (tmp_path / "more.txt").write_text("6\n7\n")
    spec = [[tmp_path / "part*.npy", "x"], [tmp_path / "more.txt", lambda line: [{"x": int(line)}]]]
    assert joined(dp.DataProvider(spec, batch_size=5, shuffle=False), "x").tolist() == list(
        range(8)
    )


def test_every_kind_has_a_place_in_toml(tmp_path):
    np.save(tmp_path / "x.npy", [0, 1])
    (tmp_path / "own_items.py").write_text("def make():\n    return [{'x': 2}]")
    dp.SampleStore(tmp_path / "replay").add("games", {"x": [3]})
    (tmp_path / "c.toml").write_text("""
        batch_size = 9
        shuffle = false
        sources = [
            { kind = "array", arrays = { x = "x.npy" } },
            { kind = "dataset", dataset = "own_items:make" },
            { kind = "store", folder = "replay", name = "games" },
        ]
        writers = [{ path = "out.h5", compression = "lzf" }]
    """)
    with dp.DataProvider.from_config(tmp_path / "c.toml") as provider:
        assert provider[0].x.tolist() == [0, 1, 2, 3]
    assert dp.DataProvider([[tmp_path / "out.h5", "x"]], batch_size=9, shuffle=False)[
        0
    ].x.tolist() == [0, 1, 2, 3]


def test_bad_arrays_are_refused(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "cut.npy", np.zeros(1000))
    os.truncate(tmp_path / "cut.npy", 500)
    for arrays, words in [
        ({"x": tmp_path / "pickled.npy"}, "pickled.npy is not a whole .npy file"),
        ({"x": tmp_path / "cut.npy"}, "cut.npy is not a whole .npy file"),
        ({"x": [1, 2], "y": [1]}, "same number of rows"),
        ({"x": [{}, {}]}, "makes no array"),
        ({"x": 3}, "has no rows"),
    ]:
        with pytest.raises(dp.DataProviderError, match=words):
            catalog_of(dp.ArraySource(arrays))


def test_augmentations_differ_by_epoch_and_not_by_reader():
    class Augmented:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return index, {"noise": np.array([np.random.random(), random.random()])}

    def epochs(**options):
        with dp.DataProvider(
            dp.DatasetSource(Augmented()), batch_size=4, shuffle=False, **options
        ) as provider:
            return list(provider) + list(provider)

    batches = epochs(n_readers=1, read_multiplier=5)
    assert frozen(batches) == frozen(epochs(n_readers=3, read_multiplier=1))
    assert (
        joined(batches, "field_0").tolist() == 2 * list(range(30))
        and len(np.unique(joined(batches, "field_1/noise"))) == 120
    )


def test_items_may_depend_on_worker_init_function():
    class Connected:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return int(os.environ["CONNECTION"])

    init = lambda number: os.environ.update(CONNECTION=str(number + 5))  # noqa: E731
    provider = dp.DataProvider(
        dp.DatasetSource(Connected()),
        batch_size=1,
        n_readers=2,
        epoch_size=25,
        worker_init_function=init,
    )
    assert len(got := joined(provider, "field_0")) == 25 and set(got) <= {5, 6}


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ((0.5, [1]), "cannot hold"),
        ((1, [1, 2]), "ragged='pad'"),
        ((1,), "members"),
        (("a", [1]), "numbers and text"),
    ],
)
def test_an_item_unlike_the_first_is_an_error_in_its_place(odd, words):
    got = []
    with pytest.raises(dp.DataError, match=rf"items 4, 5.*{words}"):
        got.extend(
            dp.DataProvider(dp.DatasetSource([(1, [1])] * 5 + [odd]), batch_size=2, shuffle=False)
        )
    assert len(got) == 2


def test_ragged_items_are_padded():
    source = dp.DatasetSource(
        [(np.ones((n, 2)), f"word {n}") for n in (2, 3, 1)], ragged="pad", label=1
    )
    (batch,) = dp.DataProvider(source, batch_size=3, shuffle=False)
    assert batch.field_0.sum(axis=(1, 2)).tolist() == [
        4,
        6,
        2,
    ] and batch.field_0_length.tolist() == [2, 3, 1]
    assert batch.class_index.tolist() == [1, 2, 0] and batch.field_1.tolist() == [
        "word 2",
        "word 3",
        "word 1",
    ]


def test_large_integers_and_bytes_keep_their_values():
    items = [(2**63 + 1, b"ab\0"), (5, b"\xff\xd8\0\0"), (2**63 + 3, b"")]
    (batch,) = dp.DataProvider(dp.DatasetSource(items, ragged="pad"), batch_size=3, shuffle=False)
    assert [
        (int(n), row[:length].tobytes()) for n, row, length in zip(*batch, strict=True)
    ] == items
    for spoilt in ([-1, 2**63 + 1], [0.5, 2**60 + 1], [[1, 2], ["x", "y"]], ["a", 0.5]):
        with pytest.raises(dp.ConfigError, match="makes no array"):
            dp.ArraySource({"x": spoilt})


def test_a_list_of_npy_files_is_read_and_not_delivered(tmp_path):
    paths = [str(tmp_path / f"{index}.npy") for index in range(2)]
    for index, path in enumerate(paths):
        np.save(path, [index])
    assert dp.DataProvider([[paths + paths[:1], "x"]], batch_size=9, shuffle=False)[
        0
    ].x.tolist() == [0, 1]


def test_a_dataset_that_refills_one_buffer():
    class Refilling:
        buffer = np.zeros(2)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            self.buffer[:] = index
            return {"x": self.buffer}

    assert everything(dp.DatasetSource(Refilling())).x[:, 0].tolist() == list(range(6))
    store, dataset = dp.SampleStore(), Refilling()
    store.add("set", (dataset[index] for index in range(6)))
    assert everything(store.source("set")).x[:, 0].tolist() == list(range(6))


def test_process_function_cannot_spoil_a_datasets_items():
    def double(batch):
        for row in batch["field_0"]:
            row *= 2
        return {"first": np.array([row[0] for row in batch["field_0"]])}

    source = dp.DatasetSource([np.ones(1 + index % 3) for index in range(6)], ragged="list")
    with dp.DataProvider(source, batch_size=6, process_function=double, n_readers=1) as provider:
        assert [batch.first.tolist() for _ in range(3) for batch in provider] == [[2.0] * 6] * 3


def test_a_mask_is_never_dropped_without_a_word():
    masked = np.ma.masked_equal([[1, 2], [3, -9]], -9)
    attempts = [
        lambda: everything(dp.ArraySource({"x": masked})),
        lambda: everything(dp.DatasetSource(list(masked))),
        lambda: everything(dp.ArraySource({"x": [1, 2]}), process_function=lambda _: {"x": masked}),
        lambda: everything(dp.ArraySource({"x": [1, 2]}), filter_function=lambda *_: masked[1] > 0),
        lambda: dp.SampleStore().add("set", list(masked)),
    ]
    for attempt in attempts:
        with pytest.raises(dp.DataProviderError, match="masked values"):
            attempt()
    assert everything(dp.ArraySource({"x": np.ma.masked_equal([1, 2], -9)})).x.tolist() == [1, 2]
