"""One file while it is being written."""

import os
import weakref
from contextlib import ExitStack
from typing import Any

from dataprovider.errors import ConfigError, DataError
from dataprovider.files.atomic import AtomicFile
from dataprovider.sources import items
from dataprovider.text import warn
from dataprovider.writing.table import Table


class Draft:
    """A file that is not complete yet. It ends once, by being finished or discarded.

    A batch that fails discards it, since some of the columns may have taken that batch.
    """

    def __init__(self, path: str, overwrite: bool, compression: str | None) -> None:
        self._path = path
        self._n_batches = 0
        self._failure = ""
        with ExitStack() as stack:
            self._file = stack.enter_context(AtomicFile(path, overwrite))
            self._table = stack.enter_context(Table(self._file, compression))
            self._stack = stack.pop_all()
        # This also runs at exit, where an h5py file that is still open over a Python object would
        # crash the interpreter.
        self._if_forgotten = weakref.finalize(self, _forget, self._stack, path, os.getpid())

    @property
    def ended(self) -> bool:
        return not self._if_forgotten.alive

    def append(self, batch: Any) -> int:
        """Add a batch, and return how many rows it has. None is passed over."""
        if self._failure:
            raise DataError(self._failure)
        if self.ended:
            raise ConfigError(f"The writer of {self._path} is closed.")
        n_before = self._table.n_rows
        try:
            if batch is not None:
                self._table.append(_fields_of(batch), getattr(batch, "_implied_lengths", ()))
            self._file.check()
        except BaseException as error:
            self._failure = f"{self._path} was not written. In batch {self._n_batches:,}, {error}."
            self.discard()
            if isinstance(error, ValueError):
                raise DataError(self._failure) from None
            raise
        self._n_batches += 1
        return self._table.n_rows - n_before

    def finish(self) -> int:
        """Make the file appear, and return how many rows it has."""
        if self._failure:
            raise DataError(self._failure)
        if self._if_forgotten.detach():
            self._stack.close()
        return self._table.n_rows

    def discard(self) -> None:
        if self._if_forgotten.detach():
            _discard(self._stack)


def _fields_of(batch: Any) -> dict[str, Any]:
    # A DataLoader yields a list of fields. Any other list holds the rows of one field.
    if isinstance(batch, list) and any(map(_is_a_field, batch)):
        batch = tuple(batch)
    fields = batch._asdict() if hasattr(batch, "_asdict") else items.members(batch)
    if fields is None:
        return {"data": batch}
    return items.flatten(fields)


def _is_a_field(entry: Any) -> bool:
    return bool(getattr(entry, "ndim", 0)) or isinstance(entry, dict)


def _discard(stack: ExitStack) -> None:
    stack.__exit__(InterruptedError, InterruptedError(), None)


def _forget(stack: ExitStack, path: str, owner: int) -> None:
    if os.getpid() == owner:
        _discard(stack)
        cure = "Use `with`, or call close()."
        warn(f"{path} was not written, since its H5Writer was never closed. {cure}")
