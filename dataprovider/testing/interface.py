"""Checks of each method of a format, called as the package calls it."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.files.access import FileAccess
from dataprovider.formats import Dataset, DatasetInfo, Description, Format, Group, reads
from dataprovider.formats.info import element_of, is_text
from dataprovider.memory import records
from dataprovider.samples import values
from dataprovider.testing.boxes import boxes_in, likely_cause, slices, spelt, strided_arrays
from dataprovider.testing.checking import (
    numbers,
    require,
    require_equal,
    sequences,
    succeeding,
    texts,
)
from dataprovider.testing.subject import Subject, files_in, shift_time

_SHAPES = {
    "line": (101,),
    "table": (37, 11),
    "volume": (9, 5, 7, 3),
    "column": (20, 1),
    "row": (1, 6),
}
_SCATTERED_ROWS = np.array([36, 0, 17, 17, 18, 3])
_decode_info = records.decoder(DatasetInfo)


class InterfaceChecks(Subject):
    """The part of `FormatConformance` that needs no provider."""

    # Describing

    def test_a_file_lists_its_datasets(self, tmp_path: Path) -> None:
        path = self._written(tmp_path, {"x": numbers((6, 2)), "y": numbers((6,))})
        with self._format() as format:
            root = _opened(format, path)
            require(
                sorted(root.names()) == ["x", "y"],
                f"The root lists {list(root.names())}, and not x and y. "
                "Give the Group each dataset as a child.",
            )
            with succeeding("child('missing')", "Return None for a name that leads nowhere."):
                missing = root.child("missing")
            require(
                missing is None,
                "child('missing') gave a node. Return None for a name that leads nowhere.",
            )
            require(
                root.child("/") is not None,
                "child('/') gave None. A group's own name is '/' or '.'.",
            )

    def test_a_dataset_has_its_type_and_shape(self, tmp_path: Path) -> None:
        arrays = {name: numbers(shape) for name, shape in _SHAPES.items()} | self._of_each_type()
        arrays["empty"] = numbers((0, 3))
        path = self._written(tmp_path, arrays)
        for name, description in self._descriptions(path, arrays).items():
            info = description.info
            expected = arrays[name]
            require(
                (info.path, info.name) == (path, name),
                f"The DatasetInfo of {name!r} has the path {info.path!r} and the name "
                f"{info.name!r}. Give it the "
                "path that `open` got, and the dataset's name without a slash before it.",
            )
            require(
                isinstance(info.shape, tuple) and info.shape == expected.shape,
                f"{name!r} has the shape {info.shape!r}. "
                f"DatasetInfo.shape must be the tuple {expected.shape}.",
            )
            require(
                info.dtype.newbyteorder("=") == expected.dtype.newbyteorder("="),
                f"{name!r} has the type {info.dtype!r}. "
                f"DatasetInfo.dtype must be the np.dtype {expected.dtype}.",
            )
            require(
                info.file in description.stamps,
                f"The stamps of {name!r} lack its DatasetInfo.file. "
                "List every file that its values depend on.",
            )

    def test_chunks_fit_their_dataset(self, tmp_path: Path) -> None:
        arrays = {name: numbers(shape) for name, shape in _SHAPES.items()}
        for name, description in self._descriptions(
            self._written(tmp_path, arrays), arrays
        ).items():
            chunks = description.info.chunks
            if chunks is None:
                require(
                    not self.has_chunks,
                    f"{name!r} has no DatasetInfo.chunks, "
                    "so a chunk would be decoded again for each block of rows. "
                    "Give the shape of what is decoded as a whole.",
                )
                continue
            require(
                len(chunks) == arrays[name].ndim and min(chunks) >= 1,
                f"{name!r} has the chunks {chunks}. Give a length of 1 or more for each axis.",
            )
            require(
                description.info.offset is None,
                f"{name!r} has both chunks and an offset. "
                "Give an offset only for values in one piece.",
            )

    def test_attributes_are_kept(self, tmp_path: Path) -> None:
        self._needs("has_attributes")
        path = self._written(tmp_path, {"x": numbers((4,))})
        attributes = {"title": "é", "count": 3, "origin": [0.5, 2.0]}
        self.write_attributes(Path(path), "x", attributes)
        with self._format() as format:
            attrs = _opened(format, path)["x"].attrs
            cure = "Give the Dataset its `attrs`, as text, numbers and arrays."
            for name, expected in attributes.items():
                require(name in attrs, f"'x' lacks its attribute {name!r}. {cure}")
                require_equal(
                    values.text(attrs[name]) if name == "title" else attrs[name],
                    expected,
                    repr(name),
                    cure,
                )

    # Reading. Plain boxes come first, since a fault in them fails every later check too.

    def test_every_box_has_its_values(self, tmp_path: Path) -> None:
        arrays = {name: numbers(shape) for name, shape in _SHAPES.items()}
        self._check_boxes(self._written(tmp_path, arrays), arrays)

    def test_every_type_has_its_values(self, tmp_path: Path) -> None:
        arrays = self._of_each_type()
        self._check_boxes(self._written(tmp_path, arrays), arrays)

    def test_a_dataset_without_axes_has_its_value(self, tmp_path: Path) -> None:
        self._needs("has_scalars")
        arrays = {"x": numbers(())}
        self._check_boxes(self._written(tmp_path, arrays), arrays)

    def test_a_box_fills_an_array_with_any_strides(self, tmp_path: Path) -> None:
        expected = numbers(_SHAPES["volume"])
        info = self._info(self._written(tmp_path, {"x": expected}), "x")
        cure = (
            "Assign to it with `out[...] = values`. "
            "A reshape or a buffer of such an array is a copy."
        )
        with self._format() as format:
            for box in boxes_in(info.shape):
                shape = tuple(map(len, box))
                for kind, whole, out in strided_arrays(shape, info.dtype):
                    what = f"read_box of {spelt(box)} into {kind}"
                    with succeeding(what, cure):
                        reads.read_box(format, info, box, out)
                    require_equal(out, expected[slices(box)], what, cure)
                    out[...] = 0
                    require(not whole.any(), f"{what} wrote beside that array. {cure}")

    def test_groups_lead_to_their_datasets(self, tmp_path: Path) -> None:
        self._needs("has_groups")
        arrays = {
            "a/x": numbers((4,), seed=1),
            "a/b/x": numbers((4,), seed=2),
            "x": numbers((4,), seed=3),
        }
        path = self._written(tmp_path, arrays)
        with self._format() as format:
            root = _opened(format, path)
            cure = (
                "Make a Group for each folder, named from the root as in 'a/b', with its children."
            )
            names = sorted(root.all_names())
            require(
                names == ["a", "a/b", "a/b/x", "a/x", "x"],
                f"The file has the names {names}. {cure}",
            )
            require(isinstance(root.child("a/b"), Group), f"'a/b' is no Group. {cure}")
            require(
                root["a/b/x"].parent.stored_name == "/a/b",
                f"The parent of 'a/b/x' is not 'a/b'. {cure}",
            )
            for name, expected in arrays.items():
                require_equal(
                    root[name].read(),
                    expected,
                    repr(name),
                    "Tell datasets apart by their whole names.",
                )

    def test_two_files_are_told_apart(self, tmp_path: Path) -> None:
        arrays = [numbers((8, 3), seed=number) for number in range(2)]
        paths = [
            self._written(tmp_path, {"x": array}, f"file_{number}")
            for number, array in enumerate(arrays)
        ]
        infos = [self._info(path, "x") for path in paths]
        cure = (
            "One instance reads many files. Key what it keeps by `dataset.file` and `dataset.name`."
        )
        with self._format() as format:
            for number in (0, 1, 0):
                require_equal(
                    _read_all(format, infos[number]),
                    arrays[number],
                    f"'x' of {paths[number]}",
                    cure,
                )

    def test_files_are_opened_again_after_clear(self, tmp_path: Path) -> None:
        expected = numbers((8, 3))
        info = self._info(self._written(tmp_path, {"x": expected}), "x")
        cure = "Have `clear` forget the files that it closes."
        with self._format() as format:
            _read_all(format, info)
            format.clear()
            with succeeding("A read after clear()", cure):
                got = _read_all(format, info)
            require_equal(got, expected, "'x' after clear()", cure)

    def test_every_file_that_is_read_has_a_stamp(self, tmp_path: Path) -> None:
        """Change those files of a folder that have no stamp. The package would not notice that."""
        # These compress to one size, so that no error of a decoder hides the change.
        old = np.full((8, 3), 1, "int32")
        new = np.full((8, 3), 2, "int32")
        path = self._written(tmp_path, {"x": old})
        new_path = self._written(tmp_path, {"x": new}, "new")
        description = self._descriptions(path, ["x"])["x"]
        info = _as_readers_get_it(description.info)
        stamped = {Path(stamp.path) for stamp in description.stamps}
        for file in set(files_in(path)) - stamped:
            new_file = new_path / file.relative_to(path)
            if new_file.exists():
                file.write_bytes(new_file.read_bytes())
                shift_time(file, hours=1)

        with self._format() as format:
            try:
                got = _read_all(format, info)
            except (DataError, *reads.READ_ERRORS):
                return  # The format has noticed the change by itself.
        require_equal(
            got,
            old,
            "'x', after a change to the files that have no stamp,",
            "DatasetInfo.file must be the file that holds the values. "
            "If there are several, override Dataset.describe, and list all in its `stamps`.",
        )

    def test_a_hint_may_come_from_another_thread(self, tmp_path: Path) -> None:
        expected = numbers(_SHAPES["table"])
        info = self._info(self._written(tmp_path, {"x": expected}), "x")
        cure = "will_read may only tell `access.will_read` of bytes, and must change nothing."
        with self._format() as format, ThreadPoolExecutor(1) as thread:
            for box, keep in itertools.product(boxes_in(info.shape), (False, True)):
                hint = thread.submit(reads.will_read, format, info, box, keep)
                require_equal(_read_all(format, info), expected, "'x' beside a hint", cure)
                with succeeding(f"will_read of {spelt(box)}", cure):
                    hint.result()

    def test_the_quicker_ways_give_the_same_rows(self, tmp_path: Path) -> None:
        expected = numbers(_SHAPES["table"])
        description = self._descriptions(self._written(tmp_path, {"x": expected}), ["x"])["x"]
        info = _as_readers_get_it(description.info)
        if info.offset is not None:
            return  # The package reads such a dataset by itself.
        with self._format() as format:
            out = np.zeros((len(_SCATTERED_ROWS), *info.shape[1:]), info.dtype)
            cure = (
                "Its rows come in any order, and may repeat. "
                "Return False to leave them to read_box."
            )
            with succeeding("read_rows", cure):
                is_read = format.read_rows(info, _SCATTERED_ROWS.copy(), out)
            if is_read:
                require_equal(
                    out, expected[_SCATTERED_ROWS], f"read_rows of {_SCATTERED_ROWS}", cure
                )

            extents = format.extents(
                info, {stamp: number for number, stamp in enumerate(description.stamps)}
            )
            if extents is None:
                return
            cure = (
                "Give each run's first row, "
                "file and offset, or None unless all rows lie there as they are."
            )
            require(
                len(extents) and extents[0, 0] == 0, f"The extents do not begin with row 0. {cure}"
            )
            stops = [*extents[1:, 0].tolist(), len(expected)]
            for (start, file, offset), stop in zip(extents.tolist(), stops, strict=True):
                rows = expected[start:stop].astype(info.dtype)
                stored = format.access.read(description.stamps[file], offset, rows.nbytes)
                require(
                    stored == rows.tobytes(),
                    f"The extent at row {start} has other bytes than its rows. {cure}",
                )

    def test_text_has_its_values(self, tmp_path: Path) -> None:
        self._needs("has_text")
        expected = texts(37)
        info = self._info(self._written(tmp_path, {"x": expected}), "x")
        require(
            info.dtype.hasobject and is_text(info.dtype), "Give text the type varying_type(str)."
        )
        self._check_varying(info, [text.encode() for text in expected])

    def test_sequences_have_their_values(self, tmp_path: Path) -> None:
        self._needs("has_sequences")
        expected = sequences(37)
        info = self._info(self._written(tmp_path, {"x": expected}), "x")
        element = element_of(info.dtype)
        require(
            element is not None and element.name == "int16",
            "Give these rows the type varying_type('int16').",
        )
        self._check_varying(info, [row.astype(element).tobytes() for row in expected])

    # What the checks share

    @contextmanager
    def _format(self) -> Iterator[Format]:
        """Yield a new instance, which knows nothing of any scan, as that of a reader."""
        format = self.make_format(FileAccess())
        try:
            yield format
        finally:
            format.clear()

    def _descriptions(
        self, path: str, names: Mapping[str, Array] | list[str]
    ) -> dict[str, Description]:
        descriptions = {}
        with self._format() as format:
            root = _opened(format, path)
            for name in names:
                dataset = root.child(name)
                require(
                    isinstance(dataset, Dataset),
                    f"child({name!r}) gave {dataset!r}, and no Dataset.",
                )
                assert isinstance(dataset, Dataset)
                require(
                    isinstance(dataset.dtype, np.dtype),
                    f"{name!r} has the type {dataset.dtype!r}. Pass it through np.dtype().",
                )
                cure = "By default, describe() calls read_box for a few values at each end."
                with succeeding(f"describe() of {name!r}", cure):
                    descriptions[name] = dataset.describe()
        return descriptions

    def _info(self, path: str, name: str) -> DatasetInfo:
        return _as_readers_get_it(self._descriptions(path, [name])[name].info)

    def _of_each_type(self) -> dict[str, Array]:
        return {
            f"type_{number}": numbers((13, 3), dtype) for number, dtype in enumerate(self.dtypes)
        }

    def _check_boxes(self, path: str, arrays: Mapping[str, Array]) -> None:
        for name, description in self._descriptions(path, arrays).items():
            info = _as_readers_get_it(description.info)
            cure = (
                "Fill all of `out`, also where a box crosses chunks. "
                "A reader has a new instance and only the "
                "DatasetInfo, in whose key each tuple has become a list."
            )
            if info.offset is not None:
                cure = (
                    "DatasetInfo.offset must be where the values begin, "
                    "uncompressed, in C order and in `dtype`."
                )
            with self._format() as format:
                for box in boxes_in(info.shape):
                    what = f"read_box of {spelt(box)} in {name!r}, {info.dtype} {info.shape},"
                    out = np.zeros(tuple(map(len, box)), info.dtype)
                    with succeeding(what, cure):
                        reads.read_box(format, info, box, out)
                    cause = likely_cause(out, arrays[name], box)
                    require_equal(out, arrays[name][slices(box)], what, cause or cure)

    def _check_varying(self, info: DatasetInfo, expected: list[bytes]) -> None:
        """Compare each way to a dataset's values of variable length with the bytes of each."""
        element = element_of(info.dtype)
        with self._format() as format:
            for rows in (
                range(len(expected)),
                range(5, 6),
                range(11, 30),
                np.array([0, 1, 17, 36]),
            ):
                wanted = [expected[row] for row in rows]
                what = f"read_varying of the rows {rows}"
                cure = (
                    "Return an array of objects, with one entry for each row. "
                    "Rows are a range or an array."
                )
                with succeeding(what, cure):
                    got = format.read_varying(info, rows)
                    as_bytes = [_bytes_of(value, element) for value in got]
                require(
                    isinstance(got, np.ndarray) and got.dtype.hasobject,
                    f"{what} gave no such array. {cure}",
                )
                require(as_bytes == wanted, f"{what} gave other values than were written. {cure}")
                if not isinstance(rows, range):
                    continue

                sizes = list(map(len, wanted))
                cure = "Count bytes, and not characters or numbers, or return None."
                if (measured := format.measure_varying(info, rows)) is not None:
                    require_equal(measured, sizes, f"measure_varying of {rows}", cure)
                if (located := format.locate_varying(info, rows)) is not None:
                    places = zip(*(numbers.tolist() for numbers in located), strict=True)
                    in_file = [bytes(format.access.read(info.file, *place)) for place in places]
                    require(in_file == wanted, f"locate_varying of {rows} leads to other bytes.")
                if (end_to_end := format.read_end_to_end(info, rows)) is not None:
                    require_equal(
                        end_to_end[1], sizes, f"read_end_to_end of {rows}, in its sizes,", cure
                    )
                    require(
                        bytes(end_to_end[0]) == b"".join(wanted),
                        f"read_end_to_end of {rows} gave other bytes.",
                    )


def _opened(format: Format, path: str) -> Group:
    with succeeding(f"open({path!r})", "It must open what `write` has written."):
        root = format.open(path)
    require(isinstance(root, Group), f"open() gave {root!r}. Return the root as a Group.")
    return root


def _as_readers_get_it(info: DatasetInfo) -> DatasetInfo:
    """Send a description as the package does. That is by msgpack, which allows less than pickle."""
    cure = (
        "Its key may hold only bytes, "
        "text, Python's numbers and lists of those, and its shapes only Python's int."
    )
    with succeeding(f"Sending the DatasetInfo of {info.name!r} to another process", cure):
        # The package's own encoder would take NumPy's values too, and deliver them as lists.
        msgspec.msgpack.encode(info.key)
        sent: DatasetInfo = _decode_info(records.encode(info))
    return sent


def _read_all(format: Format, info: DatasetInfo) -> Array:
    out = np.zeros(info.shape, info.dtype)
    reads.read_box(format, info, tuple(map(range, info.shape)), out)
    return out


def _bytes_of(value: object, element: np.dtype[np.generic] | None) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return value
    return np.asarray(value, element).tobytes()
