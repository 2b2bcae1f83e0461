"""What a file holds, and how it would be read."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import h5py

from dataprovider.errors import DataProviderError
from dataprovider.files import paths
from dataprovider.files.access import FileAccess
from dataprovider.files.urls import is_url
from dataprovider.formats.format import Format
from dataprovider.formats.hdf5 import dimensions, filters, remote_nodes, storage
from dataprovider.formats.hdf5.format import MAX_LISTED_CHUNKS, Hdf5Format
from dataprovider.formats.hdf5.nodes import Hdf5Dataset
from dataprovider.formats.hdf5.stored import StoredDataset, chunk_grid
from dataprovider.formats.netcdf import SCALING_ATTRIBUTES
from dataprovider.formats.nodes import Dataset, Group
from dataprovider.inspection import outline
from dataprovider.samples.conventions import placeholders
from dataprovider.samples.planning.row_types import references_in
from dataprovider.sizes import GIB, KIB, MIB, format_size

_ROUTES = {"map": "memory map", "chunks": "direct decoding", "pieces": "its sources", "h5py": "h5py"}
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


def expand(given: Sequence[str]) -> list[str]:
    """URLs among the names that this gives still have their keys."""
    access = FileAccess()
    names = paths.distinct(Hdf5Format(access).list_files(paths.absolute(given)))
    return [access.urls[name] if is_url(name) else name for name in names]


def open_files_for(given: Sequence[str]) -> tuple[Format, list[str]]:
    """With the plain names of the files."""
    filters.load_plugins()
    format = Hdf5Format(FileAccess())
    format.n_parts = MAX_LISTED_CHUNKS  # No rows will be read, so hardly any chunk need be listed.
    format.access.learn(given)
    names = list(map(str, given))
    format.access.look_at(names)
    return format, names


def entries(format: Format, path: str, tree: outline.Tree) -> list[Entry]:
    """One for each dataset, or for each family of like ones."""
    root = format.open(path)
    found = []
    for form, members in outline.summary(tree).items():
        looked_at = outline.spread(members, _LOOKED_AT)
        datasets = [name for name in looked_at if not _is_no_dataset(root.child(name))]
        if datasets:
            own = [_entry(root, name) for name in datasets]
            found.append(own[0] if len(members) == 1 else _summed_up(f"{form} ({len(members):,} of them)", own))
    return found


def _is_no_dataset(node: Any) -> bool:
    return node is not None and not isinstance(node, Dataset)


def _entry(root: Group, name: str) -> Entry:
    path = root.path
    try:
        node = root.child(name) or root.find(name)
        assert isinstance(node, Hdf5Dataset)
        dataset = node.opened
        examined = node.examined
        dtype = "text" if h5py.check_string_dtype(dataset.dtype) else _type_name(dataset.dtype)
    except (DataProviderError, OSError, RuntimeError) as error:
        return Entry(name, reason=str(error).removeprefix(f"{path}: "))
    stored = examined.stored
    if references := references_in(dataset.dtype):
        return Entry(name, str(stored.shape), references, reason="references point to other data, and make no array")
    if dimensions.is_stub(dataset):
        return Entry(name, str(stored.shape), reason="it stands for a netCDF dimension, and has no values")
    if empty := placeholders.empty_array_of(node):
        reason = "it only stands in for an empty array"
        return Entry(name, str(empty.shape), str(empty.dtype), read_path=_ROUTES["h5py"], reason=reason)
    return Entry(
        name,
        shape=str(stored.shape[: stored.rank]),
        dtype=dtype,
        chunks=str(dataset.chunks or "-"),
        filters="+".join(filters.name_of(number) for number, _ in stored.pipeline) or "-",
        read_path="ranged reads"
        if stored.read_path == "map" and stored.holder.is_remote
        else _ROUTES[stored.read_path],
        reason=examined.reason,
        warnings=[*_warnings(stored), *_notes(dataset, examined)],
    )


def _summed_up(name: str, alike: list[Entry]) -> Entry:
    """One that cannot be read stands for all. A number that differs among them is shown as `*`."""

    def merged(texts: list[str]) -> str:
        pieces = [re.split(r"(\d+)", text) for text in texts]
        if texts[0].startswith("(") and len(set(map(len, pieces))) == 1:
            return "".join(same[0] if len(set(same)) == 1 else "*" for same in zip(*pieces, strict=True))
        return texts[0] if len(set(texts)) == 1 else "varies"

    if unread := next((each for each in alike if each.read_path == _UNREADABLE), None):
        return replace(unread, name=name)
    columns = {key: merged([getattr(each, key) for each in alike]) for key in ("shape", "dtype", "chunks", "filters")}
    return replace(max(alike, key=lambda each: len(each.warnings)), name=name, **columns)  # type: ignore[arg-type]


def _type_name(dtype: Any) -> str:
    if (base := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {base}"
    return f"compound ({', '.join(dtype.names)})" if dtype.names else str(dtype)


def _warnings(stored: StoredDataset) -> list[str]:
    found, nbytes = [], stored.nbytes
    if stored.chunks and nbytes:
        chunk = math.prod(stored.chunks) * stored.dtype.itemsize
        block = nbytes // stored.shape[0] * min(stored.chunks[0], stored.shape[0])
        if block > _LONG_BLOCK and nbytes > GIB and stored.chunks[0] > 1:
            found.append(
                f"Its chunks span {stored.chunks[0]:,} rows, so {format_size(block)} must be decoded to get any one "
                f"row, and a shuffle window takes {format_size(min(nbytes, 64 * block))}. {_REPACK}"
            )
        if chunk < 4 * KIB and nbytes > _MANY_CHUNKS * chunk:
            found.append(f"Its chunks hold only {format_size(chunk)}, which makes it slow to read. {_REPACK}")
    return found


def _notes(dataset: Any, examined: storage.ExaminedStorage) -> Iterator[str]:
    if any(name in dataset.attrs for name in SCALING_ATTRIBUTES):
        yield "It is packed with scale_factor or add_offset, and comes unpacked unless a Field has unpack=False."
    if examined.stored.written_shape is not None:
        fate = "needs a filter, or a Field with default=" if examined.has_netcdf_fill else "comes as missing values"
        yield f"It was written only up to the shape {examined.stored.written_shape}. The rest {fate}."
    elif unwritten := _unwritten_share(dataset, examined.stored):
        rows = f"about {round(unwritten * examined.stored.shape[0]):,} of its {examined.stored.shape[0]:,} rows"
        fate = "comes as its fill value" if examined.written is None else "needs a filter, or a Field with default="
        yield f"{unwritten:.1%} of it, {rows}, was never written, and {fate}."


def _unwritten_share(dataset: Any, stored: StoredDataset) -> float:
    if not (stored.nbytes and stored.rank) or dataset.is_virtual or stored.external_folder:
        return 0
    if dataset.chunks is None:
        return 0 if dataset.id.get_storage_size() else 1
    n_chunks = math.prod(chunk_grid(stored.shape[: stored.rank], dataset.chunks))
    if stored.holder.is_remote:
        if n_chunks > storage.MAX_REMOTE_CHUNKS:
            return 0
        remote_nodes.fetch_index(dataset)
    n_written: int = dataset.id.get_num_chunks()
    return max(0, 1 - n_written / n_chunks)
