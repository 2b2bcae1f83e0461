"""Joins, outside values, segments and stratified splits equal a NumPy model, in drawn mixtures.

Each case is read with ranks, a resume and often a small shuffle window, from HDF5, Zarr or arrays.
"""

import importlib.util
import itertools
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import dataprovider as dp
from tests import model
from tests.support import draws, frozen, write_zarr

pytestmark = pytest.mark.filterwarnings("ignore:The split leaves", "ignore:.*weighted classes lie")

DRAWS = draws(100)
FORMATS = ["hdf5", "hdf5", "arrays", *["zarr"] * bool(importlib.util.find_spec("zarr"))]
LAYOUTS = [{}, {"chunks": 4}, {"chunks": 7, "compression": "gzip"}]
LAYOUTS.append({"chunks": 1, "compression": "gzip"})
DEFAULT = -7


@dataclass
class Case:
    seed: int
    format: str
    n_files: int
    layout: dict
    width: int  # of the joined rows
    window: dict  # of the source's own field
    stride: int
    segments: str | None
    concatenate: bool
    join: str | None  # where the joined dataset is
    join_window: dict
    index: str  # where the index is
    is_sorted: bool
    has_default: bool
    values: str | None
    label: str | None
    split_by: str | None
    weights: str | None
    world_size: int
    shuffle_window: str
    batch_size: int


def draw_window(random):
    choices = [{}, {}, {"window": 3}, {"window": 2, "offset": -2, "step": 2}, {"offset": 4}]
    window = random.choice(choices)
    if window and random.random() < 0.6:
        return window | {"pad": random.choice(["edge", "zero"])}
    return window


def draw_case(random):
    pick = random.choice
    segments = pick([None, None, "ends", "marks", "function"])
    label = pick([None, "dataset", "values", "joined"])
    join_window = draw_window(random)
    return Case(
        seed=random.randrange(10_000),
        format=pick(FORMATS),
        n_files=pick([1, 2, 3]),
        layout=pick(LAYOUTS),
        width=pick([2, 2, 2100]),
        window=draw_window(random),
        stride=pick([1, 1, 1, 3]),
        segments=segments,
        concatenate=not segments and pick([False, False, True]),
        join=pick([None, "own file", "own file", "one for all", "itself", "text", "values"]),
        join_window=join_window and {"pad": "edge"} | join_window,
        index=pick(["dataset", "dataset", "values"]),
        is_sorted=pick([True, False]),
        has_default=pick([True, False]),
        values=pick([None, "array", "text", "mapping", "function"]),
        label=label,
        split_by=label and pick([None, "row", "file", "patient"]),
        weights=label and pick([None, None, "balanced"]),
        world_size=pick([1, 2, 3]),
        shuffle_window=pick(["auto", "1KiB", "300KiB"]),
        batch_size=pick([3, 16]),
    )


CASES = st.randoms(use_true_random=True).map(draw_case)


class Data:
    """The files of a case, and the arguments that read them."""

    def __init__(self, case, folder):
        self.case = case
        self.folder = folder
        self.rng = np.random.default_rng(case.seed)
        self.shared = self.rng.integers(9999, size=(23, case.width))
        self.files = [self._draw_file(number) for number in range(case.n_files)]
        if case.format != "hdf5" and case.join == "text":
            case.join = "own file"
        for number, arrays in enumerate(self.files):
            self._write(f"file{number}", arrays)
        self._write("shared", {"images": self.shared})

    def _draw_file(self, number):
        case = self.case
        n_rows = int(self.rng.integers(20, 90))
        n_joined = {"one for all": 23, "values": 23, "itself": n_rows}.get(case.join, n_rows // 4)
        index = self.rng.integers(-2 if case.has_default else 0, n_joined, n_rows)
        ends = np.unique(self.rng.integers(1, n_rows + 1, 6))
        return {
            "x": 1000 * number + np.arange(n_rows)[:, None] + np.zeros(case.width, int),
            "images": self.rng.integers(9999, size=(n_joined, case.width)),
            "index": np.sort(index) if case.is_sorted else index,
            "ends": ends,
            "marks": np.isin(np.arange(1, n_rows + 1), ends),
            "kinds": np.arange(4) % 3,
            "kind_row": self.rng.integers(4, size=n_rows),
            "patient": 10 * number + np.arange(n_rows) // 9,
        }

    def _write(self, name, arrays):
        layout = self.case.layout
        if "kinds" in arrays:
            arrays["label"] = arrays["kinds"][arrays["kind_row"]]
        if self.case.format == "arrays":
            for key, values in arrays.items():
                np.save(self.folder / f"{name}.{key}.npy", values)
        elif self.case.format == "zarr":
            for key, values in arrays.items():
                # Zarr writes a file for each chunk, which is slow.
                chunks = (max(8, layout.get("chunks", 99)), *values.shape[1:])
                write_zarr(self.folder / f"{name}.zarr", {"chunks": chunks}, **{key: values})
        else:
            with h5py.File(self.folder / f"{name}.h5", "w") as file:
                for key, values in arrays.items():
                    options = dict(layout)
                    if layout:
                        options["chunks"] = (min(len(values), layout["chunks"]), *values.shape[1:])
                    file.create_dataset(key, data=values, **options)
                file["words"] = words_of(arrays["images"]).astype(object)

    def column(self, name):
        return np.concatenate([arrays[name] for arrays in self.files])

    def key_of(self, number):
        return f"file{number}.x" if self.case.format == "arrays" else f"file{number}"

    def fields(self):
        case = self.case
        fields = {"x": dp.Field("x", **case.window)}
        if case.join:
            index = "index" if case.index == "dataset" else dp.Field(values=self.column("index"))
            options = dict(index=index, default=DEFAULT if case.has_default else None)
            options |= case.join_window
            if case.join == "text":
                default = "none" if case.has_default else None
                fields["y"] = dp.Field("words", index=index, default=default)
            elif case.join == "values":
                fields["y"] = dp.Field(values=self.shared, **options)
            elif case.join == "one for all" and case.format != "arrays":
                (path,) = self.folder.glob("shared.*")
                fields["y"] = dp.Field("images", file=path, **options)
            else:
                name = {"own file": "images", "one for all": "shared", "itself": "x"}[case.join]
                fields["y"] = dp.Field(name, **options)
        if case.values:
            given = {
                "array": self.column("x")[:, 0] / 2,
                "text": words_of(self.column("x")).tolist(),
                "mapping": {self.key_of(number): number + 0.5 for number in (2, 0, 1)},
                "function": lambda file: file["x"][:, 0] / 2,
            }
            fields["z"] = dp.Field(values=given[case.values])
        return fields

    def source(self, split):
        case = self.case
        labels = {
            "dataset": "label",
            "values": dp.Field(values=self.column("label")),
            "joined": dp.Field("kinds", index="kind_row"),
        }
        segments = {"ends": "ends", "marks": "marks", "function": lambda file: file["ends"][...]}
        options = dict(
            stride=case.stride,
            concatenate=case.concatenate,
            segments=segments.get(case.segments),
            label=labels.get(case.label),
        )
        if split:
            by_patient = dp.Field(values=self.column("patient"))
            split_by = by_patient if case.split_by == "patient" else case.split_by
            options |= dict(split=split, split_by=split_by, stratify=True)
        if case.format == "hdf5":
            return dp.H5Source(self.folder / "file*.h5", self.fields(), **options)
        if case.format == "zarr":
            return dp.ZarrSource(self.folder / "file*.zarr", self.fields(), **options)
        paths = {name: self.folder / f"file*.{name}.npy" for name in self.files[0]}
        if case.join == "one for all":
            paths["shared"] = self.folder / "shared.images.npy"
        return dp.ArraySource(paths, self.fields(), **options)

    def expected(self):
        """Return the fields of each sample, by its entry in `file_index`."""
        case = self.case
        stored = [self._stored_rows(number) for number in range(case.n_files)]
        everything = {name: np.concatenate([rows[name] for rows in stored]) for name in stored[0]}
        sizes = []
        for arrays in self.files:
            cuts = [0, *(arrays["ends"] if case.segments else ()), len(arrays["x"])]
            sizes += np.diff(np.unique(cuts)).tolist()
        edges = np.cumsum([0, *sizes])

        samples = {}
        for start, stop in itertools.pairwise(edges[[0, -1]] if case.concatenate else edges):
            fields = {name: rows[start:stop] for name, rows in everything.items()}
            fields["x"], inside = model.cut_windows(fields["x"], case.window)
            if "pad" in case.window:
                fields["x_mask"] = inside
            for row in range(0, stop - start, case.stride):
                if "pad" in case.window or inside[row].all():
                    file = int(edges.searchsorted(start + row, "right")) - 1
                    place = (file, int(start + row - edges[file]))
                    samples[place] = {name: rows[row] for name, rows in fields.items()}
        return samples

    def _stored_rows(self, number):
        case = self.case
        arrays = self.files[number]
        rows = {"x": arrays["x"]}
        if case.label:
            rows["class_index"] = arrays["label"]
        if case.values == "mapping":
            rows["z"] = np.full(len(arrays["x"]), number + 0.5)
        elif case.values:
            rows["z"] = words_of(arrays["x"]) if case.values == "text" else arrays["x"][:, 0] / 2
        if not case.join:
            return rows

        index = arrays["index"]
        if case.has_default:
            rows["y_present"] = index >= 0
        if case.join == "text":
            rows["y"] = np.where(index < 0, "none", words_of(arrays["images"])[index])
            return rows
        tables = {"own file": arrays["images"], "itself": arrays["x"]}
        windows, inside = model.cut_windows(tables.get(case.join, self.shared), case.join_window)
        rows["y"] = windows[index]
        rows["y"][index < 0] = DEFAULT
        if case.join_window:
            rows["y_mask"] = inside[index]
            rows["y_mask"][index < 0] = False
        return rows


def words_of(rows):
    return np.array([f"é{number}" + "!" * (number % 5) for number in rows[:, 0].tolist()])


def delivered(data, split, expected, n_readers):
    """Check an epoch of every rank and a resume, and return how often each sample came."""
    case = data.case
    counts = Counter()
    for rank in range(case.world_size):
        options = dict(
            batch_size=case.batch_size,
            shuffle_window=case.shuffle_window,
            class_weights=case.weights,
            rank=rank,
            world_size=case.world_size,
            even_batches=False,
            make_file_index=True,
        )
        with dp.DataProvider(data.source(split), n_readers=n_readers, **options) as provider:
            batches = list(provider)
            if rank == 0 and len(batches) > 1:
                second_epoch = iter(provider)
                next(second_epoch)
                state = provider.state_dict()
                rest = frozen(second_epoch)
                with dp.DataProvider(data.source(split), n_readers=0, **options) as resumed:
                    resumed.load_state_dict(state)
                    assert frozen(resumed) == rest
        for batch in batches:
            fields = batch._asdict()
            for row, place in enumerate(map(tuple, fields.pop("file_index").tolist())):
                assert fields.keys() == expected[place].keys()
                for name, values in fields.items():
                    assert np.array_equal(values[row], expected[place][name]), (name, place)
                counts[place] += 1
    return counts


def check(case, n_readers):
    note(case)
    with tempfile.TemporaryDirectory() as folder:
        data = Data(case, Path(folder))
        expected = data.expected()
        assume(expected)
        splits = [(0, 0.6), (0.6, 1)] if case.split_by else [None]
        try:
            sides = [delivered(data, split, expected, n_readers) for split in splits]
        except dp.ConfigError as error:
            # One side of a split of a few files may be empty.
            assume(not (case.split_by and "No rows are left" in str(error)))
            raise

    if len(sides) == 2:
        assert not sides[0].keys() & sides[1].keys()
    if case.weights:
        return
    counts = sum(sides, Counter())
    assert set(counts.values()) == {1}
    loses_margins = case.window and (case.split_by == "patient" or case.concatenate)
    if not (case.split_by and loses_margins):
        assert counts.keys() == expected.keys()


@pytest.mark.timeout(2 * DRAWS + 120)
@settings(max_examples=DRAWS)
@given(CASES)
def test_samples_read_in_the_caller_equal_the_model(case):
    check(case, n_readers=0)


@pytest.mark.slow
@pytest.mark.timeout(2 * DRAWS + 120)
@settings(max_examples=max(1, DRAWS // 15))
@given(CASES)
def test_samples_read_by_workers_equal_the_model(case):
    case.world_size = 1
    check(case, n_readers=2)
