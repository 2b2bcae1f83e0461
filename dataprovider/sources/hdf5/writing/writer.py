"""`H5Writer`: save batches as an HDF5 file that suits the readers."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from dataprovider.errors import ConfigError, DataError
from dataprovider.files import paths
from dataprovider.files.atomic import AtomicFile
from dataprovider.sources import items

COMPRESSIONS = ("gzip", "lzf", "zstd")


class H5Writer:
    """Saves batches, with one dataset for each field. The file appears complete or not at all.

    Args:
        path: The file to make.
        pre_write_function: `f(batch)` gives what to write in its place, or None to write nothing.
        compression: `"gzip"`, `"lzf"` or `"zstd"`. Other programs need hdf5plugin for the last.
        overwrite: Whether a file that exists may be replaced.
    """

    def __init__(
        self,
        path: paths.PathLike,
        *,
        pre_write_function: Callable[[Any], Any] | None = None,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"path must name one file, not {path!r}.")
        if pre_write_function is not None and not callable(pre_write_function):
            raise ConfigError(f"pre_write_function must be a function, not {pre_write_function!r}.")
        if compression is not None and compression not in COMPRESSIONS:
            raise ConfigError(f"compression must be one of {COMPRESSIONS} or None, not {compression!r}.")
        if not isinstance(overwrite, bool):
            raise ConfigError(f"overwrite must be True or False, not {overwrite!r}.")
        (self.path,) = paths.absolute(path)
        self.pre_write_function, self.compression, self.overwrite = pre_write_function, compression, overwrite

    def write(self, batches: Iterable[Any]) -> int:
        """Save arrays, or batches, dicts or tuples of them, each with rows along its first axis. Returns the rows."""
        from dataprovider.sources.hdf5.writing.columns import Table

        with AtomicFile(self.path, self.overwrite) as file, Table(file, self.compression) as table:
            for number, given in enumerate(batches):
                if (batch := self.pre_write_function(given) if self.pre_write_function else given) is None:
                    continue
                if isinstance(batch, list) and any(
                    getattr(each, "ndim", 0) or isinstance(each, dict) for each in batch
                ):
                    batch = tuple(batch)  # as a DataLoader yields them
                fields = batch._asdict() if hasattr(batch, "_asdict") else items.members(batch)
                try:
                    table.append({"data": batch} if fields is None else items.flatten(fields))
                except ValueError as error:
                    raise DataError(f"{self.path} was not written. In batch {number:,}, {error}.") from None
                file.check()
        return table.n_rows

    def check(self, inputs: Iterable[str]) -> None:
        """Raise what would make `write` fail, given the files that are being read."""
        if os.path.exists(self.path) and any(
            os.path.exists(each) and os.path.samefile(each, self.path) for each in inputs
        ):
            raise ConfigError(f"{self.path} is one of the files that are being read. Write to another path.")
        AtomicFile(self.path, self.overwrite).discard()
