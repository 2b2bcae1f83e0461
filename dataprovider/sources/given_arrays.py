"""The forms in which a user gives `ArraySource` one array."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, shown
from dataprovider.files import paths
from dataprovider.files.access import FileAccess
from dataprovider.files.held import HeldArray
from dataprovider.files.urls import plain_path
from dataprovider.formats.arrays import array_file, memmaps
from dataprovider.formats.arrays.array_file import ArrayFile, is_npy
from dataprovider.formats.arrays.format import SPARSE_MEMBERS
from dataprovider.samples import values
from dataprovider.samples.label_arrays import missing_among

_RAW_FORM = "a raw file is {'path': ..., 'dtype': ...}, with an optional 'row_shape'"
_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".npz", ".tar", ".tgz")


@dataclass(frozen=True)
class Files:
    """.npy files, or raw files if there is a `dtype`.

    Each path may be a glob, a folder or a URL.
    """

    paths: tuple[str, ...]
    dtype: np.dtype[Any] | None = None
    row_shape: tuple[int, ...] = ()

    def list_files(self, access: FileAccess) -> list[str]:
        if self.dtype is None:
            return access.list_names(self.paths, is_npy)
        names = access.list_names(self.paths, lambda path: True)
        self._check_they_are_raw(names)
        return names

    def _check_they_are_raw(self, names: list[str]) -> None:
        """Any bytes pass for raw values, so only a name can show a file of another kind."""
        name_by_suffix = {_suffix_of(name): name for name in names}
        for suffix, name in name_by_suffix.items():
            if suffix == ".npy":
                raise ConfigError(f"{name} has its type in a header. Give only its path.")
            if suffix in _PACKED_SUFFIXES:
                raise ConfigError(
                    f"{name} is compressed or an archive, and a raw file has nothing but its "
                    "values. Unpack it first."
                )
        # The suffixes of numbered pieces, such as `.000` and `.001`, are of one kind.
        kinds = {re.sub(r"\d+", "0", suffix): name for suffix, name in name_by_suffix.items()}
        were_asked_for = name_by_suffix.keys() <= set(map(_suffix_of, self.paths))
        if len(kinds) > 1 and not were_asked_for:
            first, second, *_ = kinds.values()
            raise ConfigError(
                f"{first} and {second} would both be read as raw {self.dtype}, but their suffixes "
                "differ. Give a glob such as '*.bin', or list the files."
            )

    def examine(self, access: FileAccess, path: str) -> ArrayFile:
        if self.dtype is None:
            return array_file.of_npy(access, path)
        return array_file.of_raw(access, path, self.dtype, self.row_shape)

    def as_given(self) -> Any:
        if self.dtype is None:
            return paths.as_given(self.paths)
        return {
            "path": paths.as_given(self.paths),
            "dtype": self.dtype,
            "row_shape": self.row_shape,
        }


def _suffix_of(path: str) -> str:
    return os.path.splitext(plain_path(path))[1].lower()


GivenArray = Files | ArrayFile | HeldArray
"""Files by their names, a piece of a file that the user has mapped, or an array in memory."""


def with_sparse_matrices_apart(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arrays` with the members of each SciPy sparse matrix in its place."""
    apart = {}
    for name, value in arrays.items():
        if not hasattr(value, "tocsr"):
            apart[name] = value
            continue
        if value.ndim != 2:
            raise ConfigError(f"ArraySource: {name!r} is sparse, and so needs two axes.")
        matrix = value.tocsr()
        for member in SPARSE_MEMBERS:
            if f"{name}/{member}" in arrays:
                raise ConfigError(
                    f"ArraySource: '{name}/{member}' also names a part of the sparse matrix "
                    f"{name!r}. Rename one."
                )
            apart[f"{name}/{member}"] = np.asarray(getattr(matrix, member))
    return apart


def given_array(name: str, value: Any) -> GivenArray:
    """Check one entry of `arrays`, and say which form it has."""
    if isinstance(value, Mapping):
        return _raw_files(name, value)
    if is_paths(value):
        return Files(paths.absolute(value))
    try:
        array = _as_array(value)
    except ValueError as error:
        raise ConfigError(f"ArraySource: {name!r} makes no array: {error}") from None

    mapped = memmaps.file_behind(array)
    if mapped is None:
        return HeldArray(array)
    if memmaps.is_whole_npy(value, mapped):
        return Files((mapped.file.path,))
    return mapped


def _as_array(value: Any) -> Array:
    """Return values as an array, in which missing text is "".

    Raises:
        ValueError: If they make no array.
    """
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "SUOT":
        value = value.filled("")
    try:
        return values.as_array(value)
    except ValueError:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            raise
        entries = np.array(value, object)
        is_missing = missing_among(entries.ravel().tolist()).reshape(entries.shape)
        present = entries[~is_missing]
        if not len(present) or not all(isinstance(entry, str) for entry in present):
            raise
    entries[is_missing] = ""
    return values.as_array(entries)


def is_paths(value: Any) -> bool:
    """Return whether this names files. A list of other strings is an array of text."""
    if not isinstance(value, list | tuple):
        return isinstance(value, str | os.PathLike)
    for entry in value:
        if not (isinstance(entry, os.PathLike) or (isinstance(entry, str) and is_npy(entry))):
            return False
    return bool(value)


def _raw_files(name: str, table: Mapping[str, Any]) -> Files:
    problem = f"ArraySource: {name!r} is {shown(table)}, but"
    if not {"path", "dtype"} <= table.keys() <= {"path", "dtype", "row_shape"}:
        raise ConfigError(f"{problem} {_RAW_FORM}.")

    try:
        dtype = np.dtype(table["dtype"])
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if table["dtype"] is None or dtype.hasobject or dtype.subdtype or not dtype.itemsize:
        raise ConfigError(f"{problem} its dtype must be a type of a fixed size, such as 'uint16'.")

    lengths = table.get("row_shape", ())
    if not isinstance(lengths, list | tuple):
        lengths = [lengths]
    if not all(isinstance(length, int | np.integer) and length > 0 for length in lengths):
        raise ConfigError(f"{problem} its row_shape must be a list of lengths, each 1 or more.")

    files = Files(paths.absolute(table["path"]), dtype, tuple(map(int, lengths)))
    if any(map(is_npy, files.paths)):
        raise ConfigError(f"{problem} a .npy file has its type in a header. Give only its path.")
    return files
