"""What a file holds, and how it would be read."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dataprovider.errors import ConfigError, DataProviderError
from dataprovider.files import paths
from dataprovider.files.access import FileAccess
from dataprovider.files.urls import is_url
from dataprovider.formats.format import Format
from dataprovider.formats.info import DatasetInfo, element_of, is_text
from dataprovider.formats.netcdf import SCALING_ATTRIBUTES
from dataprovider.formats.nodes import Dataset, Group
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.inspection import outline
from dataprovider.samples.conventions import placeholders
from dataprovider.samples.planning.row_types import references_in
from dataprovider.sizes import GIB, KIB, MIB, format_size
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.hdf5 import H5Source
from dataprovider.sources.zarr import ZarrSource, is_zarr

_PACKED = (
    "It is packed with scale_factor or add_offset, "
    "and comes unpacked unless a Field has unpack=False."
)
_REPACK = "`dataprovider pack` rewrites it with chunks that suit shuffling."
_LONG_BLOCK = 64 * MIB  # 64 such blocks make a window of 4 GiB
_MANY_CHUNKS = 1000
_LOOKED_AT = 64  # datasets of a family
_UNREADABLE = "unreadable"
_COUNTLESS_PARTS = 1 << 30


@dataclass
class Entry:
    """A line of `dataprovider inspect`."""

    name: str
    shape: str = "-"
    dtype: str = "-"
    chunks: str = "-"
    filters: str = "-"
    read_path: str = _UNREADABLE
    reason: str = ""
    warnings: list[str] = field(default_factory=list)


class Files(NamedTuple):
    """Some files of one format.

    Attributes:
        source_type: The source that reads them.
        format: Its format, which has the files' keys.
        given: The files. URLs among them have their keys.
    """

    source_type: type[FormatSource]
    format: Format
    given: list[str]

    @property
    def paths(self) -> list[str]:
        """The names of the files, which may be shown."""
        return list(map(str, self.given))


def source_type_of(given: Sequence[str]) -> type[FormatSource]:
    """Return the source for some paths, by their names.

    It is `H5Source` unless they mean Zarr stores.
    """
    source_types = {ZarrSource if is_zarr(path) else H5Source for path in given}
    if len(source_types) > 1:
        raise ConfigError(
            "Some of these files are Zarr stores, and some are not. Give one kind at a time."
        )
    return source_types.pop()


def find_files(given: Sequence[str], source_type: type[FormatSource] | None = None) -> Files:
    """Return the files that some paths, globs, folders and URLs stand for."""
    given = paths.absolute(given)
    source_type = source_type or source_type_of(given)
    access = FileAccess()
    format = source_type.format(access)
    # No rows will be read, so the scan need keep next to nothing.
    format.n_parts = _COUNTLESS_PARTS
    names = paths.distinct(format.list_files(given))
    access.look_at(name for name in names if not is_zarr(name))  # all at once, and not one by one
    return Files(
        source_type, format, [access.urls[name] if is_url(name) else name for name in names]
    )


def entries(format: Format, path: str, tree: outline.Tree) -> list[Entry]:
    """One for each dataset, or for each family of like ones."""
    root = format.open(path)
    found = []
    for form, members in outline.summary(tree).items():
        looked_at = outline.spread(members, _LOOKED_AT)
        datasets = [name for name in looked_at if not _is_no_dataset(root.child(name))]
        if datasets:
            own = [_entry(root, name) for name in datasets]
            found.append(
                own[0]
                if len(members) == 1
                else _summed_up(f"{form} ({len(members):,} of them)", own)
            )
    return found


def _is_no_dataset(node: Any) -> bool:
    return node is not None and not isinstance(node, Dataset)


def _entry(root: Group, name: str) -> Entry:
    try:
        dataset = root.child(name) or root.find(name)
        assert isinstance(dataset, Dataset)
        summary = dataset.summarize()
    except (DataProviderError, *READ_ERRORS) as error:
        return Entry(name, reason=str(error).removeprefix(f"{root.path}: "))
    shape = str(summary.shape)
    if references := references_in(summary.dtype):
        return Entry(
            name, shape, references, reason="references point to other data, and make no array"
        )
    if dataset.is_bare_dimension:
        return Entry(name, shape, reason="it stands for a netCDF dimension, and has no values")
    if empty := placeholders.empty_array_of(dataset):
        reason = "it only stands in for an empty array"
        return Entry(name, str(empty.shape), str(empty.dtype), read_path="h5py", reason=reason)

    warnings = _warnings(dataset.describe().info)
    if any(attribute in dataset.attrs for attribute in SCALING_ATTRIBUTES):
        warnings.append(_PACKED)
    return Entry(
        name,
        shape,
        dtype=_type_name(summary.dtype),
        chunks=summary.chunks,
        filters=summary.filters,
        read_path=summary.read_path,
        reason=summary.reason,
        warnings=[*warnings, *summary.notes],
    )


def _summed_up(name: str, alike: list[Entry]) -> Entry:
    """One that cannot be read stands for all. A number that differs among them is shown as `*`."""

    def merged(texts: list[str]) -> str:
        pieces = [re.split(r"(\d+)", text) for text in texts]
        if texts[0].startswith("(") and len(set(map(len, pieces))) == 1:
            return "".join(
                same[0] if len(set(same)) == 1 else "*" for same in zip(*pieces, strict=True)
            )
        return texts[0] if len(set(texts)) == 1 else "varies"

    if unread := next((each for each in alike if each.read_path == _UNREADABLE), None):
        return replace(unread, name=name)
    columns = {
        key: merged([getattr(each, key) for each in alike])
        for key in ("shape", "dtype", "chunks", "filters")
    }
    return replace(max(alike, key=lambda each: len(each.warnings)), name=name, **columns)  # type: ignore[arg-type]


def _type_name(dtype: np.dtype[Any]) -> str:
    if is_text(dtype):
        return "text"
    if (element := element_of(dtype)) is not None:
        return f"variable-length {element}"
    if dtype.names:
        return f"compound ({', '.join(dtype.names)})"
    return str(dtype)


def _warnings(dataset: DatasetInfo) -> list[str]:
    """Tell of chunks that make shuffling slow."""
    nbytes = dataset.nbytes
    if not dataset.chunks or not nbytes:
        return []
    warnings = []
    chunk_rows = dataset.chunks[0]
    block = nbytes // dataset.shape[0] * min(chunk_rows, dataset.shape[0])
    if block > _LONG_BLOCK and nbytes > GIB and chunk_rows > 1:
        warnings.append(
            f"Its chunks span {chunk_rows:,} rows, "
            f"so {format_size(block)} must be decoded to get any one "
            f"row, and a shuffle window takes {format_size(min(nbytes, 64 * block))}. {_REPACK}"
        )
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    if chunk_bytes < 4 * KIB and nbytes > _MANY_CHUNKS * chunk_bytes:
        warnings.append(
            f"Its chunks hold only {format_size(chunk_bytes)}, which makes it slow to read. "
            f"{_REPACK}"
        )
    return warnings
