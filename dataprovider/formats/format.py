"""`Format`: opens the files of one kind, and reads boxes of their datasets."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.files.access import FileAccess
from dataprovider.files.stamps import Stamp
from dataprovider.files.urls import plain_path
from dataprovider.formats.info import Box, DatasetInfo
from dataprovider.formats.nodes import Group

GroupAddress = tuple[str, int]
"""Where a group is stored: the real path of a file or else `THIS_FILE`, and a number within it."""

THIS_FILE = ""


class LinkTarget(NamedTuple):
    """What a name leads to."""

    address: GroupAddress | None  # None if it leads nowhere, or if the format has no links
    n_links: int  # soft and external ones on the way


class Format(ABC):
    """A kind of file that holds arrays. A subclass needs `open`, and most need `read_box`.

    Each process makes its own instance, which may keep files open until `clear` is called. Only
    `will_read` is ever called from a second thread.

    A read that fails may raise `OSError`, `RuntimeError`, `ValueError` or `KeyError`. The package
    then names the file, the dataset and the rows.

    Args:
        access: The way to the bytes of local and remote files. A format that reads only through it
            gets URLs and the disk cache.

            - `stamp_of(path)` returns a `Stamp`: the file's `path`, `size` and version.
            - `read(stamp, offset, size)` returns a `memoryview`, which is short at the file's end.
            - `open(stamp)` returns a binary file object.
            - `will_read(stamp, ranges)` has each `(start, stop)` fetched, without waiting for it.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings, in lower case, by which the format's files are found in a folder."""

    is_folder: ClassVar[bool] = False
    """Whether a "file" of this format is a folder, as a Zarr store is. See also `stamp_of`."""

    def __init__(self, access: FileAccess) -> None:
        self.access = access
        self.n_parts = 1
        """About how many files or groups are being scanned. They share what a scan may keep."""

    @abstractmethod
    def open(self, path: str) -> Group:
        """Return the root group of a file. Raise `DataError` if it is not a file of this format."""

    def read_box(self, dataset: DatasetInfo, box: Box, out: Array) -> None:
        """Fill `out` with a box of a dataset.

        The box is a `range` of step 1 for each axis. It is never empty, and lies within the
        dataset. `out` has the box's shape, the dataset's type, and any strides, so assign to it
        with `out[...] = values`. This is never called for a dataset that has an `offset`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs read_box, since the dataset has no offset."
        )

    def read_varying(self, dataset: DatasetInfo, rows: Rows | range) -> Array:
        """Return rows of a dataset that has a `varying_type`, as an array of objects.

        The rows count along the first axis, and ascend. A dataset without axes has the one row 0.
        Text may come as `str` or as UTF-8 `bytes`, and numbers come as an array for each value.
        """
        raise NotImplementedError(f"{type(self).__name__} does not read values of variable length.")

    def will_read(self, dataset: DatasetInfo, box: Box, keep: bool) -> None:  # noqa: B027
        """Take the hint that a box is about to be read, and pass its bytes to `access.will_read`.

        `keep` says that the box is so small that what is fetched for it should stay for later ones.
        """

    def clear(self) -> None:  # noqa: B027
        """Close all files. They are opened again when they are needed."""

    # Finding files

    def recognises(self, path: str) -> bool:
        """Return whether a file in a folder is one of this format."""
        return plain_path(path).rstrip("/").lower().endswith(self.suffixes)

    def list_files(self, given: Sequence[str]) -> list[str]:
        """Return the files that some paths, globs, folders and URLs stand for, in natural order."""
        return self.access.list_names(given, self.recognises, takes_folders=self.is_folder)

    def stamp_of(self, path: str) -> Stamp:
        """Return the stamp by which a change to a file's list of datasets is noticed.

        With `is_folder`, return that of the file which lists them. The default, which is the
        folder's own stamp, changes with any new entry, and a folder on a server has none.
        """
        return self.access.stamp_of(path)

    def follow_links(self, path: str, names: Sequence[str]) -> dict[str, LinkTarget]:
        """Say where each of some groups is stored, so that one with several names counts once."""
        return dict.fromkeys(names, LinkTarget(None, 0))

    # Errors

    def explain(self, error: BaseException) -> str:
        """Return one or more sentences about an error of a read."""
        return f"{str(error).rstrip('.')}."

    def checked(self) -> AbstractContextManager[None]:
        """Return a context in which a scan or a user's function runs.

        As it ends, it may raise an error of a read that was caught and dropped inside it.
        """
        return nullcontext()

    # Quicker ways. The package gets the same values without them.

    def read_rows(self, dataset: DatasetInfo, rows: Rows, out: Array) -> bool:
        """Fill a C-contiguous array with rows of the first axis, which come in any order.

        Return True if that is done, or False to leave the rows to `read_box`.
        """
        return False

    def read_end_to_end(self, dataset: DatasetInfo, rows: range) -> tuple[Bytes, Rows] | None:
        """Like `read_varying`, but return the values as one run of bytes, and the size of each.

        Text is in UTF-8, and numbers have the byte order of their `varying_type`.
        """
        return None

    def locate_varying(self, dataset: DatasetInfo, rows: range) -> tuple[Rows, Rows] | None:
        """Say where each value of `read_end_to_end` lies in `dataset.file`, to be mapped.

        Return the offset and the size of each, or None unless all lie there as they are. If the
        result is None for no rows at all, this is not called again for the dataset.
        """
        return None

    def measure_varying(self, dataset: DatasetInfo, rows: range) -> Rows | None:
        """Return the size in bytes of each value of `read_varying`, without reading the values.

        Whether the result is None must not depend on `rows`, which may be empty.
        """
        return None

    def extents(self, dataset: DatasetInfo, file_numbers: Mapping[Stamp, int]) -> Rows | None:
        """Say where a dataset without an `offset` has runs of uncompressed rows, to be mapped.

        Returns:
            An array of the shape `(runs, 3)`. For each run, it has the first row, the number that
            `file_numbers` gives its file, and the offset in that file. None unless every row of
            the first axis is in such a run.
        """
        return None
