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
    """A kind of file that holds arrays. A subclass needs `open` and `read_box`.

    Each process makes its own instance, which may keep files open until `clear` is called. Only
    `will_read` is ever called from a second thread.

    A read that fails may raise `OSError`, `RuntimeError`, `ValueError` or `KeyError`. The package
    then names the file, the dataset and the rows.

    Args:
        access: The way to the bytes of local and remote files: `stamp_of(path)`,
            `read(stamp, offset, size)`, `open(stamp)` and `will_read(stamp, ranges)`. A format that
            reads only through it gets URLs, the disk cache and the check for changed files.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings, in lower case, by which the format's files are found in a folder."""

    def __init__(self, access: FileAccess) -> None:
        self.access = access
        self.n_parts = 1
        """About how many files or groups are being scanned. They share what a scan may keep."""

    @abstractmethod
    def open(self, path: str) -> Group:
        """Return the root group of a file. Raise `DataError` if it is not a file of this format."""

    @abstractmethod
    def read_box(self, dataset: DatasetInfo, box: Box, out: Array) -> None:
        """Fill `out` with a box of a dataset.

        The box is never empty, and lies within the dataset. `out` has the box's shape, the
        dataset's type, and any strides.
        """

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
        return plain_path(path).lower().endswith(self.suffixes)

    def list_files(self, given: Sequence[str]) -> list[str]:
        """Return the files that some paths, globs, folders and URLs stand for, in natural order."""
        return self.access.list_names(given, self.recognises)

    def stamp_of(self, path: str) -> Stamp:
        """Return the stamp by which a change to a file's list of datasets is noticed."""
        return self.access.stamp_of(path)

    def follow_links(self, path: str, names: Sequence[str]) -> dict[str, LinkTarget]:
        """Say where each of some groups is stored, so that one with several names counts once."""
        return dict.fromkeys(names, LinkTarget(None, 0))

    # Errors

    def explain(self, error: BaseException) -> str:
        """Return one or more sentences about an error of a read."""
        return f"{str(error).rstrip('.')}."

    def checked(self) -> AbstractContextManager[None]:
        """Return a context for a scan or a user's function.

        It may raise an error that those have swallowed.
        """
        return nullcontext()

    # Quicker ways. The package gets the same values without them.

    def read_rows(self, dataset: DatasetInfo, rows: Rows, out: Array) -> bool:
        """Fill a C-contiguous array with scattered rows of the first axis, and return whether it
        did.
        """
        return False

    def read_end_to_end(self, dataset: DatasetInfo, rows: range) -> tuple[Bytes, Rows] | None:
        """Like `read_varying`, but return the values as one run of bytes, and the bytes of each.

        Text is in UTF-8, and numbers have the byte order of their `varying_type`.
        """
        return None

    def measure_varying(self, dataset: DatasetInfo, rows: range) -> Rows | None:
        """Return the bytes of each value that `read_varying` would give, without reading the
        values.

        Whether the result is None must not depend on `rows`, which may be empty.
        """
        return None

    def extents(self, dataset: DatasetInfo, file_numbers: Mapping[Stamp, int]) -> Rows | None:
        """Say where the rows of a dataset without an `offset` lie as they are, so that they can be
        mapped.

        Returns:
            As `(runs, 3)`, each run's first row, file among `file_numbers` and offset there.
            None unless all rows of the first axis lie so.
        """
        return None
