"""Whole batches equal a NumPy model, for drawn files, layouts, fields and orders.

To cover a new argument of `Field`, draw it in `draw_field` and apply it in tests/model.py. A new
layout is an entry in `LAYOUTS`, and a new stored type an entry in `TYPES`.
For a longer search, set DRAWS=1000 in the environment.
"""

import importlib.util
import math
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import Phase, assume, given, note, settings
from hypothesis import strategies as st

import dataprovider as dp
from tests import model
from tests.support import draws

# drawn data is not ordinary
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DRAWS = draws(100)
HAS_ZARR = importlib.util.find_spec("zarr") is not None
TEXT, SEQUENCE = h5py.string_dtype(), h5py.vlen_dtype(np.dtype("i2"))
TYPES = {
    "number": ["f4", "u1", "i2", ">i4", "i8", ">f8", "f2", "?"],
    "flat compound": [[("a", ">i2"), ("b", "f4"), ("c", "u1")]],
    "compound": [[("a", "i2"), ("b", ">f8"), ("vector", "u1", (3,)), ("word", "S5")]],
    "compound with payload": [[("a", "i4"), ("sequence", SEQUENCE), ("b", "f4"), ("text", TEXT)]],
    "fixed string": ["S"],  # each file has its own width
    "text": [TEXT],
    "sequence": [h5py.vlen_dtype(np.dtype(base)) for base in ("i2", "f4", "u1")],
    "packed": ["i2", "u1", ">f4"],
    "flat": ["f4", ">i2", "u1"],
    "sparse": ["f4", "i8"],
    "categorical": ["i1", ">i2"],
}
MADE_OF_SEVERAL = ("flat", "sparse", "categorical")
VARIABLE_KINDS = ("text", "sequence", "compound with payload")
KINDS_ONLY_OF_HDF5 = ("sequence", "compound", "compound with payload")
# What a source of another kind can hold, so that its fields match those of the HDF5 files.
KINDS_BESIDE = {
    "arrays": ["number", "flat compound", "fixed string"],
    "npy": ["number", "flat compound", "fixed string"],
    "dataset": ["number", "text"],
}
BOUNDS = [("row_splits", "splits"), ("row_splits", "pairs"), ("row_lengths", "lengths")]
NARROW_SHAPES = [(), (3,), (1,), (6,), (4, 3), (2, 3, 2)]
WIDE_SHAPES = [(4200,), (3, 1500), (17_000,)]
WORDS = [b"", b"a", b"jet", b"two words", "é".encode(), "日本語".encode(), b"\xff!", b"long" * 20]
LABELS = {
    "integer": lambda codes: codes.astype(">i2") * 2,
    "float column": lambda codes: codes.astype("f4")[:, None],
    "one-hot": lambda codes: np.eye(3, dtype="u1")[codes],
    "string": lambda codes: np.array([b"top", b"gluon", b"quark"])[codes],
}


# What is drawn


@dataclass
class Dataset:
    """A dataset that every file or group has."""

    kind: str
    dtype: np.dtype
    row_shape: tuple[int, ...]
    sample_axis: int | None
    uneven_axes: tuple[int, ...] = ()  # of a row; they are longer in some files
    parallel: bool = False


@dataclass
class Source:
    kind: str  # "hdf5", or a key of KINDS_BESIDE
    n_files: int
    n_groups: int  # in each file; with none, the datasets lie at the root
    most_rows: int
    layouts: list[str]  # each dataset of each file or group takes one of these
    class_name: str | None
    split_by: str | None  # "keep" stands for the field of that name
    stride: int = 1
    concatenate: bool = False
    as_zarr: bool = False  # whether its HDF5 files are copied to Zarr stores, and those are read


@dataclass
class Case:
    seed: int  # of the values, and of all that differs from file to file
    datasets: dict[str, Dataset]
    fields: dict[str, dict]
    sources: list[Source]
    label: str | None  # of the sources without a class_name
    mapped: bool  # whether there is a class_index_map
    filtered: bool
    split_at: float
    weights: list[float] | str | None
    world_size: int
    window_rows: int | None  # the shuffle window, roughly
    tight_cache: bool
    options: dict


def pick(random, *choices):
    return random.choice(choices)


def one_in(random, count):
    return random.randint(1, count) == count


def draw_dataset(random, kinds, whole):
    kind = pick(random, "number", "number", *kinds)
    kind = "number" if whole and kind in MADE_OF_SEVERAL else kind
    dtype = np.dtype(pick(random, *TYPES[kind]))
    if kind in MADE_OF_SEVERAL:
        shape = {
            "flat": pick(random, (), (3,)),
            "sparse": pick(random, (7,), (300,)),
            "categorical": (),
        }[kind]
        return Dataset(kind, dtype, shape, 0, parallel=one_in(random, 8))
    if kind in VARIABLE_KINDS:
        shape = pick(random, (), (), (2,)) if kind == "text" else ()
    else:
        wide = kind in ("number", "packed") and one_in(random, 4)
        shape = pick(random, *WIDE_SHAPES if wide else NARROW_SHAPES)

    axis = None if whole else 0
    if shape and not whole and kind not in VARIABLE_KINDS and one_in(random, 5):
        axis = pick(random, 1, -1)
    uneven = pick(random, (0,), (len(shape) - 1,)) if shape and one_in(random, 5) else ()
    return Dataset(kind, dtype, shape, axis, uneven, parallel=one_in(random, 8))


def draw_columns(random, dataset):
    if dataset.dtype.names and (dataset.dtype.hasobject or not one_in(random, 3)):
        return pick(random, *dataset.dtype.names, ["b", "a"], ["a"])
    if dataset.row_shape and not dataset.dtype.hasobject and one_in(random, 2):
        width = dataset.row_shape[0]
        indices = [random.randrange(-width, width) for _ in range(random.randint(1, 4))]
        return pick(random, indices, indices[0])
    return None


def draw_window(random):
    window = pick(random, 3, None, 1, 2, 9)
    pad = pick(random, None, None, "edge", "zero")
    offsets = [1, -1, -4, 25, -25, *([1000, -1000] if pad else [])]
    offset = pick(random, *offsets) if window is None or one_in(random, 2) else None
    return dict(
        window=window, offset=offset, pad=pad, step=pick(random, None, None, 3) if window else None
    )


def draw_field(random, names, dataset, beside):
    """`Field`'s arguments for the dataset `names[0]`, on which the other names can be stacked."""
    field = dict(dataset=names[0], columns=draw_columns(random, dataset))
    by_member = isinstance(field["columns"], str) or field["columns"] in (["b", "a"], ["a"])
    element = dataset.dtype[np.ravel(field["columns"])[0]].base if by_member else dataset.dtype

    if len(names) > 1 and not one_in(random, 4):
        field["dataset"] = names
    castable = element.kind in "biuf" or isinstance(h5py.check_vlen_dtype(element), np.dtype)
    castable |= dataset.kind == "flat compound" and field["columns"] is None
    if dataset.kind == "packed" and not one_in(random, 4):
        field |= dict(unpack=pick(random, None, True), dtype=pick(random, None, "f8"))
    elif dataset.kind in ("fixed string", "text", "categorical"):
        field["dtype"] = bytes if one_in(random, 3) and not beside else None
    elif castable and one_in(random, 3):
        field["dtype"] = pick(random, "f8", "f4", "i8", "i2")
    if dataset.kind == "packed":
        field.setdefault("unpack", False)
    varies = element.hasobject or dataset.kind == "flat"
    if dataset.kind == "flat":
        field |= pick(random, *({key: f"{names[0]}_{name}"} for key, name in BOUNDS))
    if (
        dataset.sample_axis is not None
        and not varies
        and dataset.kind != "sparse"
        and one_in(random, 2)
    ):
        field |= draw_window(random)
    if dataset.kind != "sparse" and (dataset.uneven_axes or one_in(random, 3 if varies else 12)):
        joinable = dataset.kind in ("flat", "sequence") or (
            dataset.uneven_axes == (0,)
            and set(field) == {"dataset", "columns"}
            and field["columns"] is None
        )
        field["ragged"] = pick(random, "pad", "list", *["concat"] * joinable)
    if dataset.kind == "sparse" and not isinstance(field["columns"], int) and one_in(random, 2):
        field["ragged"] = "concat"
    if dataset.parallel:
        field["file"] = "parallel/*.h5"

    field = {key: value for key, value in field.items() if value is not None}
    return field if dataset.sample_axis == 0 else field | {"sample_axis": dataset.sample_axis}


def draw_source(random, kind, class_names, can_concatenate):
    n_files, n_groups = pick(random, (1, 0), (1, 0), (2, 0), (3, 0), (5, 0), (1, 4), (2, 2))
    most_rows = pick(random, 40, 7, 150)
    if one_in(random, 10):
        n_files, n_groups = pick(random, (35, 0), (1, 35), (2, 18))
        most_rows = 6
    if kind != "hdf5":
        n_files, n_groups = 1, 0
    layouts = [pick(random, "contiguous", *LAYOUTS) for _ in range(pick(random, 1, 1, 2, 3))]
    split_by = (
        pick(random, "row", "file", "range", *["keep"] * (kind == "hdf5"))
        if one_in(random, 4)
        else None
    )
    source = Source(
        kind, n_files, n_groups, most_rows, layouts, pick(random, *class_names), split_by
    )
    if kind == "hdf5":
        source.stride, source.concatenate = (
            pick(random, 1, 1, 1, 2, 5),
            can_concatenate and one_in(random, 3),
        )
    return source


def draw_case(random):
    beside = pick(random, *KINDS_BESIDE) if one_in(random, 5) else None
    whole = one_in(random, 10)  # each file or group is one sample

    datasets, fields = {}, {}
    for name in "xyz"[: pick(random, 1, 2, 2, 3)]:
        repeated = name != "x" and one_in(random, 5)
        datasets[name] = dataset = draw_dataset(
            random, KINDS_BESIDE.get(beside, list(TYPES)), whole or repeated
        )
        names = [name]
        if dataset.kind == "number" and not dataset.uneven_axes and one_in(random, 3):
            names.append(f"more/{name}")
            other_type = np.dtype(pick(random, *TYPES["number"]))
            datasets[names[1]] = Dataset(**vars(dataset) | {"dtype": other_type})
        for number in range(pick(random, 1, 1, 2, 3)):
            fields[f"{name}{number}"] = draw_field(random, names, dataset, beside)
    if one_in(random, 5):
        attributes = ["energy", "origin"] if beside == "dataset" else ["energy", "origin", "title"]
        fields["constant"] = dict(dataset=".", attribute=pick(random, *attributes))
    fields = {name: fields[name] for name in random.sample(list(fields), len(fields))}

    label = pick(random, *LABELS) if one_in(random, 3) else None
    named = not label and one_in(random, 2)
    class_names = ["b", "a", "c"] if named else [None, None, "other"] if label else [None]
    kinds = ["hdf5"] * pick(random, 1, 1, 2, 3) + ([beside] if beside else [])
    alike = not any(
        each.uneven_axes or each.kind == "compound with payload" for each in datasets.values()
    )
    sources = [
        draw_source(random, kind, class_names, alike) for kind in random.sample(kinds, len(kinds))
    ]

    if not any(dataset.kind in KINDS_ONLY_OF_HDF5 for dataset in datasets.values()):
        for source in sources:
            source.as_zarr = source.kind == "hdf5" and one_in(random, 3) and HAS_ZARR

    options = dict(
        batch_size=pick(random, 16, 2, 7, 64),
        shuffle=pick(random, True, True, False, "once"),
        seed=pick(random, 0, 1, 2),
        read_multiplier=pick(random, "auto", 1, 3),
    )
    weights = None
    if label or named:
        options |= dict(make_class_index=not one_in(random, 4), make_one_hot=one_in(random, 2))
        weights = pick(random, None, None, "balanced", [1, 2, 10], [0.3, 0, 1])
    return Case(
        seed=random.randrange(1000),
        datasets=datasets,
        fields=fields,
        sources=sources,
        label=label,
        mapped=bool(label or named) and one_in(random, 5),
        filtered=not beside and one_in(random, 4),
        split_at=pick(random, 0.5, 0.8, 0.25),
        weights=weights,
        world_size=pick(random, 1, 1, 2, 3),
        window_rows=pick(random, None, 8, 40),
        tight_cache=one_in(random, 3),
        options=options,
    )


# Hypothesis's own choices make near copies of each case, which cover about half as much. To have a
# failure shrunk, set use_true_random=False.
CASES = st.randoms(use_true_random=True).map(draw_case)


# Writing the files


def random_values(rng, dtype, shape):
    if dtype.kind == "S":
        width = dtype.itemsize or rng.integers(1, 12)
        return rng.choice(WORDS, shape).astype(f"S{width}")
    values = np.empty(shape, dtype)
    if dtype.names:
        for name in dtype.names:
            values[name] = random_values(rng, dtype[name].base, values[name].shape)
    elif dtype.hasobject:
        base = h5py.check_vlen_dtype(dtype)
        for index in np.ndindex(shape):
            if base is str:
                values[index] = WORDS[rng.integers(len(WORDS))] + b"7" * rng.integers(3)
            else:
                values[index] = random_values(rng, base, (rng.integers(6),))
    elif dtype.kind == "f":
        values[...] = rng.uniform(-2000, 2000, shape)
    else:
        values[...] = (
            rng.integers(2, size=shape)
            if dtype.kind == "b"
            else rng.integers(-30_000, 30_000, shape)
        )
    return values


def stored_values(rng, dataset, n_rows):
    shape = list(dataset.row_shape)
    for axis in dataset.uneven_axes:
        shape[axis] += rng.integers(3)
    if dataset.sample_axis is not None:
        shape.insert(dataset.sample_axis % (len(shape) + 1), n_rows)
    swapped = dataset.kind == "number" and rng.random() < 0.1
    dtype = dataset.dtype.newbyteorder() if swapped else dataset.dtype
    return random_values(rng, dtype, tuple(shape))


def along(axis, start, stop):
    return (*[slice(None)] * axis, slice(start, stop))


def write_contiguous(group, name, values, axis, rng):
    group.create_dataset(name, data=values)


def write_chunked(group, name, values, axis, rng, rows=None, tiles=False, hole=False, **filters):
    chunks = [
        math.ceil(length / rng.integers(1, 4)) if tiles else length for length in values.shape
    ]
    length = values.shape[axis]
    chunks[axis] = rows or int(rng.choice([2, 5, 16, 64]))
    maxshape = [None if index == axis else each for index, each in enumerate(values.shape)]
    if values.dtype.kind in "iuf":
        filters["fillvalue"] = 7
    else:
        hole = False  # without a fill value, it would be refused
    dataset = group.create_dataset(
        name, values.shape, values.dtype, chunks=tuple(chunks), maxshape=maxshape, **filters
    )
    for start, stop in [(0, length // 4), (3 * length // 4, length)] if hole else [(0, length)]:
        if start < stop:
            dataset.write_direct(values, along(axis, start, stop), along(axis, start, stop))


def write_virtual(group, name, values, axis, rng):
    """Two pieces, each with its own layout. Some are cut across the rows, and some are left out."""
    cut_axis = axis if rng.random() < 0.8 else int(rng.integers(values.ndim))
    length = values.shape[cut_axis]
    cut = int(rng.integers(length))
    gap = not values.dtype.hasobject and rng.random() < 0.2 and values.dtype.kind in "iuf"
    spans = [(cut, length)] if gap or not cut else [(0, cut), (cut, length)]
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    with h5py.File(f"{group.file.filename}.pieces", "a") as other_file:
        for start, stop in spans:
            holder = other_file if rng.random() < 0.8 else group.file
            own_name = f"pieces{group.name}/{name}_{start}"
            lead = int(rng.integers(start + 1))  # stored before the piece, and not mapped
            stored = values[along(cut_axis, start - lead, stop)].copy()
            write = LAYOUTS[rng.choice(["contiguous", "contiguous", "chunks of rows", "gzip"])]
            write(holder, own_name, stored, axis, rng)
            piece = h5py.VirtualSource(holder[own_name])
            layout[along(cut_axis, start, stop)] = (
                piece[along(cut_axis, lead, None)] if lead else piece
            )
    group.create_virtual_dataset(name, layout, fillvalue=0 if values.dtype.kind in "iuf" else None)


def write_linked(group, name, values, axis, rng):
    path, own_name = Path(f"{group.file.filename}.linked"), f"{group.name}/{name}_elsewhere"
    with h5py.File(path, "a") as file:
        LAYOUTS[rng.choice(["contiguous", "chunks of rows", "gzip"])](
            file, own_name, values, axis, rng
        )
    group[name] = h5py.ExternalLink(path.name, own_name)


LAYOUTS = {
    "contiguous": write_contiguous,
    "chunks of rows": write_chunked,
    "a chunk for each row": partial(write_chunked, rows=1),
    "tiles": partial(write_chunked, tiles=True),
    "gzip": partial(write_chunked, compression="gzip", compression_opts=1),
    "gzip, a chunk for each row": partial(
        write_chunked, rows=1, compression="gzip", compression_opts=1
    ),
    "lzf tiles": partial(write_chunked, tiles=True, compression="lzf", shuffle=True),
    "partly unwritten": partial(write_chunked, hole=True),
    "partly unwritten lzf": partial(write_chunked, hole=True, compression="lzf"),
    "virtual": write_virtual,
    "external link": write_linked,
}


def write_companions(group, name, dataset, n_rows, rng):
    """For a kind that is made of several datasets.

    Returns the name and the values of the main one.
    """
    if dataset.kind == "categorical":
        group[f"{name}/categories"] = np.array(rng.permutation(WORDS[1:6]).tolist(), TEXT)
        return f"{name}/codes", rng.integers(-1, 5, n_rows).astype(dataset.dtype)
    lengths = rng.integers(6, size=n_rows)
    splits = np.cumsum([0, *lengths])
    if dataset.kind == "flat":
        group[f"{name}_lengths"], group[f"{name}_splits"] = lengths, splits
        group[f"{name}_pairs"] = np.sort(rng.integers(splits[-1] + 1, size=(n_rows, 2)), axis=1)
        return name, random_values(rng, dataset.dtype, (splits[-1], *dataset.row_shape))
    (width,), tidy = dataset.row_shape, rng.random() < 0.7
    indices = [
        np.sort(rng.choice(width, n, replace=False)) if tidy else rng.integers(width, size=n)
        for n in lengths
    ]
    group[f"{name}/indptr"], group[f"{name}/indices"] = (
        splits,
        np.concatenate([[], *indices]).astype("i4"),
    )
    group[name].attrs.update({"encoding-type": "csr_matrix", "shape": (n_rows, width)})
    return f"{name}/data", rng.integers(-99, 99, splits[-1]).astype(dataset.dtype)


def write_part(case, source, group, parallel_group, n_rows, rng):
    for name, dataset in case.datasets.items():
        holder = parallel_group if dataset.parallel else group
        if dataset.kind in MADE_OF_SEVERAL:
            name, values = write_companions(holder, name, dataset, n_rows, rng)
        else:
            values = stored_values(rng, dataset, n_rows)
        if source.as_zarr and dataset.kind == "text":  # Zarr's text must be valid UTF-8.
            values.flat = [text.replace(b"\xff", b"?") for text in values.flat]
        # A fill value in the place of codes or indices would be an error.
        layouts = [
            each
            for each in source.layouts
            if dataset.kind != "categorical" or ("unwritten" not in each and each != "virtual")
        ]
        layout = rng.choice(layouts) if values.ndim and values.size and layouts else "contiguous"
        LAYOUTS[layout](holder, name, values, (dataset.sample_axis or 0) % max(1, values.ndim), rng)
        if dataset.kind == "packed":
            missing = values.flat[0] if values.size else 0
            holder[name].attrs.update(
                scale_factor=rng.random(), add_offset=rng.random(), _FillValue=missing
            )
    group["keep"] = rng.random(n_rows) < 0.7
    if case.label:
        group["label"] = LABELS[case.label](rng.choice(3, n_rows, p=[0.6, 0.3, 0.1]))
    group.attrs["energy"] = rng.random()
    has_zarr = any(source.as_zarr for source in case.sources)  # JSON has only one type of integer
    group.attrs["origin"] = rng.integers(100, size=3).astype("i8" if has_zarr else ">i2")
    group.attrs["title"] = "é" * rng.integers(1, 5)


ZARR_ENCODINGS = [
    dict(compressors=None),
    dict(compressors={"name": "gzip", "configuration": {"level": 1}}, shards=True),
    dict(shards=True),
    dict(zarr_format=2),
    dict(zarr_format=2, order="F", compressors=None),
]


def copy_as_zarr(path, rng):
    """Write a store beside an HDF5 file, with the same values and chunks, and return its path."""
    import zarr

    options = dict(rng.choice(ZARR_ENCODINGS))
    root = zarr.open_group(
        path.with_suffix(".zarr"), mode="w", zarr_format=options.pop("zarr_format", 3)
    )
    is_sharded = options.pop("shards", False)

    def copy(node, target):
        target.attrs.put({name: np.asarray(value).tolist() for name, value in node.attrs.items()})
        # h5py holds its lock while `items()` is iterated. zarr's thread needs that lock if it
        # collects an h5py object as garbage, and then each would wait for the other.
        children = list(node.items()) if isinstance(node, h5py.Group) else []
        for name, child in children:
            if name == "pieces":  # of virtual datasets
                continue
            if isinstance(child, h5py.Group):
                copy(child, target.create_group(name))
                continue
            values = np.array(child.asstr()[...], "T") if child.dtype.hasobject else child[...]
            # zarr forgets their members' byte order
            if values.dtype.names and root.metadata.zarr_format == 3:
                values = values.astype(values.dtype.newbyteorder("="))
            chunks = child.chunks or tuple(max(1, length) for length in child.shape)
            shards = None
            # zarr cannot write shards of records
            if is_sharded and chunks and not values.dtype.names:
                shards = tuple(3 * length for length in chunks)
            array = target.create_array(name, data=values, chunks=chunks, shards=shards, **options)
            copy(child, array)

    with h5py.File(path) as file:
        copy(file, root)
    return path.with_suffix(".zarr")


def row_counts(case, source, rng):
    """The first part is long enough for every window. Others may be too short, or even empty."""
    n_parts = source.n_files * max(1, source.n_groups)
    if case.datasets["x"].sample_axis is None:
        return [1] * n_parts
    unpadded = [field for field in case.fields.values() if "pad" not in field]
    before = max((-field.get("offset", 0) for field in unpadded), default=0)
    after = max(
        (
            field.get("offset", 0) + field.get("window", 1) * field.get("step", 1)
            for field in unpadded
        ),
        default=0,
    )
    others = rng.integers(source.most_rows + 1, size=n_parts - 1).tolist()
    return [max(0, before) + max(0, after) + source.most_rows, *others]


def write_source(case, source, folder, rng):
    """Return each part's file, parallel file and group."""
    (folder / "parallel").mkdir(parents=True)
    counts, places = iter(row_counts(case, source, rng)), []
    for number in range(source.n_files):
        paths = folder / f"part_{number}.h5", folder / "parallel" / f"part_{number}.h5"
        userblock, libver = rng.choice([0, 0, 512]), rng.choice(["earliest", "latest"])
        with ExitStack() as stack:
            files = [
                stack.enter_context(h5py.File(path, "w", userblock_size=userblock, libver=libver))
                for path in paths
            ]
            files[0]["odd"] = np.zeros(3, "u1")  # leaves what follows unaligned
            for group in [f"runs/run_{index}" for index in range(source.n_groups)] or ["/"]:
                groups = [file.require_group(group) for file in files]
                write_part(case, source, *groups, next(counts), rng)
                places.append((*paths, group))
    return places


class Data:
    """A case's files, the sources that read them, and the model of them."""

    def __init__(self, case, folder):
        self.case, rng = case, np.random.default_rng(case.seed)
        self.makers, self.source_of, self.names = [], [], []
        parts, self.labels = [], set()
        for number, source in enumerate(case.sources):
            own_folder = folder / str(number)
            places = write_source(case, source, own_folder, rng)
            own_parts = self.read_parts(source, places)
            if source.as_zarr:
                stores = {
                    path: copy_as_zarr(path, rng) for path in sorted(own_folder.rglob("*.h5"))
                }
                places = [(stores[path], None, group) for path, _, group in places]
            if source.kind == "hdf5":
                self.makers.append(self.hdf5_maker(source, own_folder))
                self.names += [
                    f"{path}::{group}" if source.n_groups else str(path)
                    for path, _, group in places
                ]
            else:
                self.makers.append(self.other_maker(source, own_folder, *own_parts))
                self.names.append(None)
            self.source_of += [number] * len(own_parts)
            parts += own_parts

        mentions = []
        for source in case.sources:
            mentions += [source.class_name] if source.class_name else sorted(self.labels)
        indices = model.number_classes(mentions)
        if case.mapped:
            indices = {name: (7 - index) // 2 for name, index in indices.items()}
        extras = [name for name in ("class_index", "one_hot") if case.options.get(f"make_{name}")]
        self.model = model.Model(parts, case.fields, indices, [*extras, "file_index"])

    def read_parts(self, source, places):
        stored, parts = [], []
        for path, parallel_path, group in places:
            with h5py.File(path) as file, h5py.File(parallel_path) as parallel_file:
                stored.append(
                    model.read_stored(file[group], parallel_file[group], self.case.fields)
                )
        for series in [stored] if source.concatenate else [[each] for each in stored]:
            parts += model.make_parts(series, self.case.fields, source.stride)
        for part, (path, _, group) in zip(parts, places, strict=True):
            with h5py.File(path) as file:
                part.keys = file[group]["keep"][...]
                if self.case.filtered:
                    part.is_sample &= part.keys
                if source.class_name:
                    part.classes = [source.class_name] * len(part.classes)
                elif self.case.label:
                    part.classes, names = model.read_labels(file[group], dict(dataset="label"))
                    self.labels |= names
        return parts

    def hdf5_maker(self, source, folder):
        suffix = ".zarr" if source.as_zarr else ".h5"
        fields = {}
        for name, field in self.case.fields.items():
            parallel = (
                {"file": (folder / field["file"]).with_suffix(suffix)} if "file" in field else {}
            )
            fields[name] = dp.Field(**field | parallel)
        groups = "runs/*" if source.n_groups else None
        label = "label" if self.case.label and not source.class_name else None
        return partial(
            dp.ZarrSource if source.as_zarr else dp.H5Source,
            folder / f"*{suffix}",
            fields,
            groups=groups,
            label=label,
            stride=source.stride,
            concatenate=source.concatenate,
        )

    def other_maker(self, source, folder, part):
        """A source that stores the finished samples of an HDF5 file, so that the fields agree."""
        part.is_sample[:] = True
        label = None
        if self.case.label and not source.class_name:
            with h5py.File(folder / "part_0.h5") as file:
                label = file["label"][...]
        if source.kind == "dataset":
            columns = {
                name: rows.tolist() if rows.dtype == object else rows
                for name, rows in part.arrays.items()
            }
            items = [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
            return partial(dp.DatasetSource, items, label=label)
        arrays = dict(part.arrays)
        if source.kind == "npy":
            for name, rows in part.arrays.items():
                arrays[name] = folder / f"{name}.npy"
                np.save(arrays[name], rows)
        return partial(dp.ArraySource, arrays, label=label)

    def sources(self, share):
        sources = []
        for source, make in zip(self.case.sources, self.makers, strict=True):
            split = (
                dict(
                    split=share,
                    split_by=dp.Field("keep") if source.split_by == "keep" else source.split_by,
                )
                if source.split_by
                else {}
            )
            sources.append(make(class_name=source.class_name, **split))
        return sources


# Reading and checking


def list_joiner():
    """A `process_function` that keeps all that a list of rows tells.

    It is local, so that it is sent by value.
    """

    def join_lists(batch):
        joined = {}
        for name, rows in batch.items():
            if isinstance(rows, list):
                joined[name] = np.concatenate([np.ravel(row) for row in rows])
                joined[f"{name}_shapes"] = np.array([np.shape(row) for row in rows], np.int64)
            else:
                joined[name] = rows
        return joined

    return join_lists


def options_of(data):
    case = data.case
    options = case.options | dict(make_file_index=True)
    if case.mapped:
        options["class_index_map"] = data.model.class_indices
    if case.filtered:
        options["filter_function"] = lambda group, names: group["keep"][...]
    if any(field.get("ragged") == "list" for field in case.fields.values()):
        options["process_function"] = list_joiner()
    if case.window_rows:
        row_bytes = sum(rows[:1].nbytes for rows in data.model.filled[0].arrays.values())
        options["shuffle_window"] = case.window_rows * row_bytes
        if case.tight_cache:
            options["cache_size"] = 2 * options["shuffle_window"]
    return options


def start(sources, options):
    """Start a provider.

    A `cache_size` that is refused is doubled, in `options`, until it will do.
    """
    while True:
        try:
            return dp.DataProvider(sources, **options).start()
        except dp.ConfigError as error:
            if "cache_size" not in options or "Raise cache_size" not in str(error):
                raise
            options["cache_size"] *= 2


def check_batch(data, batch, process):
    """Return the batch's samples, as pairs of file and row."""
    samples = [tuple(pair) for pair in batch["file_index"].tolist()]
    assert set(samples) <= data.model.samples
    expected = data.model.batch(samples)
    expected = process(expected) if process else expected
    got = batch._asdict()
    assert list(got) == list(expected)
    for name, array in got.items():
        assert (name, array.dtype, array.shape) == (
            name,
            expected[name].dtype,
            expected[name].shape,
        )
        assert array.flags.c_contiguous and array.flags.aligned
        if array.tobytes() != expected[name].tobytes():
            pytest.fail(
                f"{name!r} of the samples {samples} is\n{array}\nand should be\n{expected[name]}"
            )
    return samples


def read_epochs(data, share, options, count):
    """The samples of each batch of each epoch. Every batch is compared with the model."""
    with start(data.sources(share), options) as provider:
        for name, expected in zip(provider.files, data.names, strict=True):
            assert expected is None or name.replace("::/", "::") == expected
        epochs = [list(provider) for _ in range(count)]
    process = options.get("process_function")
    return [[check_batch(data, batch, process) for batch in epoch] for epoch in epochs]


def flat(lists):
    return [item for each in lists for item in each]


def samples_in(data, share, options):
    try:
        (epoch,) = read_epochs(data, share, options, 1)
    except dp.ConfigError as error:
        if "No rows are left" not in str(error):
            raise
        return set()
    assert len(set(flat(epoch))) == len(flat(epoch))
    return set(flat(epoch))


def check_split(data, options):
    """Return the samples of the first share."""
    case, parts = data.case, data.model.parts
    first = samples_in(data, (0, case.split_at), options)
    rest = samples_in(data, (case.split_at, 1), options)
    moves = any("window" in field or "offset" in field for field in case.fields.values())
    for number, source in enumerate(case.sources):
        files = [file for file, owner in enumerate(data.source_of) if owner == number]
        sides = [{sample for sample in side if sample[0] in files} for side in (first, rest)]
        if not (
            moves
            and (
                source.split_by in ("range", "keep")
                or (source.split_by == "file" and source.concatenate)
            )
        ):
            assert sides[0] | sides[1] == {
                sample for sample in data.model.samples if sample[0] in files
            }
        if source.split_by is None:
            assert sides[0] == sides[1]
            continue
        if source.split_by == "keep":
            assert not set.intersection(
                *({parts[file].keys[row] for file, row in side} for side in sides)
            )
            continue
        if source.split_by == "range":
            assert not sides[0] & sides[1]
            assert all(
                a < b for a in sides[0] for b in sides[1] if a[0] == b[0] or source.concatenate
            )
            continue
        sizes = [len(parts[file].is_sample) for file in files]
        total = sum(sizes)
        if source.split_by == "file":
            sides = [{file for file, _ in side} for side in sides]
            total = np.count_nonzero(sizes)
        assert not sides[0] & sides[1]
        assert len(sides[0]) < case.split_at * total + 1
        assert len(sides[1]) < (1 - case.split_at) * total + 1
    return first


def check_passes(ranks, samples, shuffle):
    for epoch in zip(*ranks, strict=True):
        delivered = flat(flat(epoch))
        assert sorted(delivered) == sorted(samples)
        assert shuffle or delivered == sorted(samples)
    if shuffle == "once":
        assert all(first == second for first, second in ranks)


def weights_of(data, samples):
    """A weight for every class that has a sample, and the `class_weights` that say so."""
    present = sorted({data.model.class_of(sample) for sample in samples}, key=str)
    if data.case.weights == "balanced":
        weights = dict.fromkeys(present, 1)
        all_present = len(present) == len(data.model.class_indices)
        return weights, "balanced" if all_present else weights
    weights = {name: data.case.weights[index % 3] for index, name in enumerate(present)}
    return weights, weights


def check_mix(data, ranks, samples, weights):
    for epoch in zip(*ranks, strict=True):
        assert len(flat(flat(epoch))) == len(samples)
    batches = flat(flat(ranks))
    for batch in batches:
        counts = Counter(map(data.model.class_of, batch))
        for name, weight in weights.items():
            share = len(batch) * weight / sum(weights.values())
            assert abs(counts[name] - share) <= (1 if weight else 0)

    uses = Counter(flat(batches))
    assert uses.keys() <= samples
    # or it holds only within each shuffle window
    if not (data.case.label and data.case.window_rows):
        for name in weights:
            own = [uses[sample] for sample in samples if data.model.class_of(sample) == name]
            assert max(own) - min(own) <= 1


def check(case, n_readers):
    note(case)
    with tempfile.TemporaryDirectory() as folder:
        data = Data(case, Path(folder))
        options = options_of(data) | dict(n_readers=n_readers)
        samples = data.model.samples
        if any(source.split_by for source in case.sources):
            samples = check_split(data, options)
        assume(samples)

        weights = None
        if case.weights:
            weights, options["class_weights"] = weights_of(data, samples)
        ranks, world_size = [], min(case.world_size, len(samples))
        for rank in range(world_size):
            options |= dict(rank=rank, world_size=world_size)
            ranks.append(read_epochs(data, (0, case.split_at), options, 2))

    assert len({len(epoch) for epoch in flat(ranks)}) == 1
    for epoch in flat(ranks):
        assert all(len(batch) == options["batch_size"] for batch in epoch[:-2])
    if weights:
        check_mix(data, ranks, samples, weights)
    else:
        check_passes(ranks, samples, options["shuffle"])


@pytest.mark.timeout(2 * DRAWS + 120)
@settings(max_examples=DRAWS)
@given(CASES)
def test_batches_read_in_the_caller_equal_the_model(case):
    check(case, n_readers=0)


@settings(max_examples=8, phases=[Phase.generate])  # shrinking would start hundreds of providers
@given(CASES)
def test_batches_read_by_workers_equal_the_model(case):
    check(case, n_readers=2)
