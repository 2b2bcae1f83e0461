"""`H5Writer`: save batches as an HDF5 file that suits the readers."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from dataprovider.errors import ConfigError, shown
from dataprovider.files import paths
from dataprovider.files.atomic import AtomicFile

if TYPE_CHECKING:
    from dataprovider.writing.draft import Draft

COMPRESSIONS = ("gzip", "lzf", "zstd")


class H5Writer:
    """Saves batches, with one dataset for each field. The file appears complete or not at all.

    Args:
        path: The file to make.
        pre_write_function: `f(batch)` gives what to write in its place, or None to write nothing.
        compression: `"gzip"`, `"lzf"` or `"zstd"`. Other programs need hdf5plugin for the last.
        overwrite: Whether a file that exists may be replaced.

    Example:
        >>> with H5Writer("features.h5", compression="gzip") as writer:
        ...     for batch in provider:
        ...         writer.append({"x": model(batch.x), "y": batch.y})
    """

    _draft: "Draft | None" = None
    _in_block = False

    def __init__(
        self,
        path: paths.PathLike,
        *,
        pre_write_function: Callable[[Any], Any] | None = None,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"path must name one file, not {shown(path)}.")
        if pre_write_function is not None and not callable(pre_write_function):
            given = shown(pre_write_function)
            raise ConfigError(f"pre_write_function must be a function, not {given}.")
        if compression is not None and compression not in COMPRESSIONS:
            raise ConfigError(
                f"compression must be one of {COMPRESSIONS} or None, not {shown(compression)}."
            )
        if not isinstance(overwrite, bool):
            raise ConfigError(f"overwrite must be True or False, not {shown(overwrite)}.")
        self.path = paths.to_write(path, "path")
        self.pre_write_function = pre_write_function
        self.compression = compression
        self.overwrite = overwrite

    def __repr__(self) -> str:
        return f"H5Writer({self.path!r})"

    def write(self, batches: Iterable[Any]) -> int:
        """Save batches as the whole file, and return how many rows they have.

        A batch is an array with rows along its first axis, or a `Batch`, dict or tuple of such
        arrays. Within a `with` block, the batches are only added.
        """
        if self._in_block:
            return sum(map(self._append, batches))
        with self:
            for batch in batches:
                self.append(batch)
            return self.close()

    def __enter__(self) -> Self:
        self._begin()
        self._in_block = True
        return self

    def _begin(self) -> "Draft":
        from dataprovider.writing.draft import Draft

        if self._draft is None or self._draft.ended:
            self._draft = Draft(self.path, self.overwrite, self.compression)
        return self._draft

    def append(self, batch: Any) -> None:
        """Add one batch. The file appears at `close()`, or when a `with` block ends normally."""
        self._append(batch)

    def _append(self, batch: Any) -> int:
        draft = self._draft or self._begin()
        if self.pre_write_function:
            batch = self.pre_write_function(batch)
        return draft.append(batch)

    def close(self) -> int:
        """Complete the file, and return its rows. If nothing was begun, no file is made."""
        if not self._draft:
            return 0
        return self._draft.finish()

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._in_block = False
        if kind is None:
            self.close()
        elif self._draft:
            self._draft.discard()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in a file that is being written."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_draft", "_in_block")
        }

    def check(self, inputs: Iterable[str]) -> None:
        """Raise what would make `write` fail, given the files that are being read."""
        if os.path.exists(self.path):
            for path in inputs:
                if os.path.exists(path) and os.path.samefile(path, self.path):
                    problem = "is one of the files that are being read. Write to another path."
                    raise ConfigError(f"{self.path} {problem}")
        AtomicFile(self.path, self.overwrite).discard()
