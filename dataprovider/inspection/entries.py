"""The lines of `dataprovider inspect`: what a file holds, and how it would be read."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dataprovider.errors import DataProviderError
from dataprovider.formats.info import DatasetInfo, element_of, is_text
from dataprovider.formats.netcdf import SCALING_ATTRIBUTES
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.inspection import bookkeeping, outline
from dataprovider.samples.conventions import placeholders
from dataprovider.samples.planning.row_types import references_in
from dataprovider.sizes import GIB, KIB, MIB, format_size

_PACKED = (
    "It is packed with scale_factor or add_offset, "
    "and comes unpacked unless a Field has unpack=False."
)
_REPACK = "`dataprovider pack` rewrites it with chunks that suit shuffling."
_LONG_BLOCK = 64 * MIB  # 64 such blocks make a window of 4 GiB
_MANY_CHUNKS = 1000
_LOOKED_AT = 64  # datasets of a family
_UNREADABLE = "unreadable"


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


def entries(root: Group, tree: outline.Tree) -> list[Entry]:
    """Return an entry for each dataset, or for each family of like ones."""
    lines = []
    for form, members in outline.summary(tree).items():
        looked_at = outline.spread(members, _LOOKED_AT)
        alike = [_entry(root, name) for name in looked_at if _may_be_a_dataset(root.child(name))]
        if alike and len(members) > 1:
            lines.append(_summed_up(f"{form} ({len(members):,} of them)", alike))
        else:
            lines += alike
    return lines


def _may_be_a_dataset(node: Node | None) -> bool:
    """A broken link leads to no node. It gets a line too, which says what is wrong."""
    return node is None or isinstance(node, Dataset)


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

    warnings = _warnings_on_chunks(dataset.describe().info)
    if any(attribute in dataset.attrs for attribute in SCALING_ATTRIBUTES):
        warnings.append(_PACKED)
    warnings += summary.notes
    if warnings and bookkeeping.is_bookkeeping(dataset):
        warnings = []
    return Entry(
        name,
        shape,
        dtype=_type_name(summary.dtype),
        chunks=summary.chunks,
        filters=summary.filters,
        read_path=summary.read_path,
        reason=summary.reason,
        warnings=warnings,
    )


def _summed_up(name: str, alike: list[Entry]) -> Entry:
    """Return one entry for a family. A member that cannot be read stands for all."""
    for entry in alike:
        if entry.read_path == _UNREADABLE:
            return replace(entry, name=name)
    return replace(
        max(alike, key=lambda entry: len(entry.warnings)),
        name=name,
        shape=_merged([entry.shape for entry in alike]),
        dtype=_merged([entry.dtype for entry in alike]),
        chunks=_merged([entry.chunks for entry in alike]),
        filters=_merged([entry.filters for entry in alike]),
    )


def _merged(texts: list[str]) -> str:
    """Return what some texts share. In shapes, a number that differs is shown as `*`."""
    if len(set(texts)) == 1:
        return texts[0]
    pieces = [re.split(r"(\d+)", text) for text in texts]
    if not texts[0].startswith("(") or len(set(map(len, pieces))) > 1:
        return "varies"
    return "".join(same[0] if len(set(same)) == 1 else "*" for same in zip(*pieces, strict=True))


def _type_name(dtype: np.dtype[Any]) -> str:
    if is_text(dtype):
        return "text"
    if (element := element_of(dtype)) is not None:
        return f"variable-length {element}"
    if dtype.names:
        return f"compound ({', '.join(dtype.names)})"
    return str(dtype)


def _warnings_on_chunks(dataset: DatasetInfo) -> list[str]:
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
