"""What the conventions of common formats say a dataset's numbers and columns stand for."""

import pickletools
import posixpath
import re
from typing import Any

import h5py
import numpy as np

from dataprovider.sources import values
from dataprovider.sources.hdf5.open_files import child

_PANDAS_BLOCK = re.compile(r"(block\d+)_values")
PACKING = ("scale_factor", "add_offset")
# All that the scan looks for on a dataset, or in its path, to learn what its numbers mean.
_TELLING_ATTRIBUTES = (*PACKING, "units", "DIMENSION_LIST", "categories", "flag_meanings")
_TELLING_PATH = re.compile(r"(^|/)(codes|table|X|block\d+_values|layers/[^/]+)$")


def may_have_a_meaning(path: str, dataset_id: Any) -> bool:
    wanted = _TELLING_ATTRIBUTES if h5py.h5a.get_num_attrs(dataset_id) else ()
    return bool(_TELLING_PATH.search(path)) or any(h5py.h5a.exists(dataset_id, name.encode()) for name in wanted)


def attribute(node: Any, name: str) -> Any:
    """None if there is none. Bytes come as text."""
    value = node.attrs[name] if h5py.h5a.exists(node.id, name.encode()) else None
    return values.text(value) if isinstance(value, bytes) else value


def as_names(stored: Any) -> list[str]:
    """The entries of a dataset or an array."""
    return [str(values.text(each)) for each in np.ravel(stored[()]).tolist()]


def pickled_names(data: bytes) -> list[str]:
    """The strings and integers in a pickled list. The pickle is only parsed, and never run."""
    literals = ("UNICODE", "STRING", "INT", "INT1", "INT2", "LONG", "LONG1", "UNICODE8", "FLOAT")
    steps = [(code.name, value) for code, value, _ in pickletools.genops(data)]
    if any(name.endswith(("GLOBAL", "GET")) for name, _ in steps):
        raise ValueError("they are pickled objects")
    return [str(value) for name, value in steps if name.endswith(literals)]


def values_of(node: Any) -> Any:
    """The dataset of one of AnnData's arrays, which may be a group with a mask beside it."""
    return child(node, "values") if isinstance(node, h5py.Group) else node


def codes_of(dataset: Any, member: str | None) -> tuple[str, dict[int, str]] | None:
    """A word for them, and the name of each code of a dataset or of one of its members."""
    dtype = dataset.dtype.base if member is None else dataset.dtype.base[member].base
    if dtype.kind not in "iu":
        return None
    if members := h5py.check_enum_dtype(dtype):
        return "enum members", {number: str(values.text(name)) for name, number in members.items()}
    name = posixpath.basename(str(dataset.name))
    categories = None
    if name == "codes":
        categories = values_of(child(dataset.parent, "categories"))
    elif name == "table" and member and (frame := child(dataset.parent, f"meta/{member}/meta/table")) is not None:
        categories = frame.fields("values")
    elif h5py.h5a.get_num_attrs(dataset.id):
        if isinstance(reference := attribute(dataset, "categories"), h5py.Reference):  # AnnData before 0.8
            categories = dataset.file[reference]
        elif isinstance(words := attribute(dataset, "flag_meanings"), str) and "flag_values" in dataset.attrs:
            return "flag_meanings", dict(
                zip(np.ravel(dataset.attrs["flag_values"]).tolist(), words.split(), strict=False)
            )
    return (
        None
        if categories is None or isinstance(categories, h5py.Group)
        else ("categories", dict(enumerate(as_names(categories))))
    )


def columns_of(node: Any, member: str | None = None) -> tuple[str, list[str]] | None:
    """A word for them, and the name of each column of a matrix, or of one member of a pandas table."""
    folder, name = posixpath.split(str(node.name))
    if member is not None:
        pickled = node.attrs.get(f"{member}_kind") if name == "table" and member.startswith("values_block") else None
        return None if pickled is None else ("columns", pickled_names(bytes(pickled)))
    if (block := _PANDAS_BLOCK.fullmatch(name)) and (items := child(node.parent, f"{block[1]}_items")) is not None:
        return "columns", as_names(items)
    if name == "X" or posixpath.basename(folder) == "layers":
        var = child(node.parent if name == "X" else node.parent.parent, "var")
        return None if (found := _index_of(var)) is None else ("var names", as_names(found))
    if isinstance(node, h5py.Group) and (genes := child(node, "features/name") or child(node, "gene_names")):
        return "feature names", as_names(genes)
    return None


def _index_of(frame: Any) -> Any:
    """Of one of AnnData's data frames."""
    if isinstance(frame, h5py.Dataset):  # before 0.7
        return frame.fields("index") if "index" in (frame.dtype.names or ()) else None
    index = None if frame is None else child(frame, str(attribute(frame, "_index") or "_index"))
    return values_of(index)


def dimensions_of(dataset: Any) -> list[str]:
    """netCDF's name for each axis. Empty unless each has one of its own."""
    if not h5py.h5a.exists(dataset.id, b"DIMENSION_LIST"):
        return []
    try:
        found = [posixpath.basename(scales[0].name) for scales in dataset.dims]
    except (RuntimeError, OSError, KeyError, IndexError, TypeError):
        return []
    return found if len(set(found)) == len(found) and not any("phony_dim" in name for name in found) else []


def packing_of(dataset: Any) -> tuple[float, float] | None:
    """netCDF's scale and offset, unless they change nothing."""
    if not h5py.h5a.get_num_attrs(dataset.id):
        return None
    given = [
        np.ravel(default if (value := attribute(dataset, name)) is None else value)
        for name, default in zip(PACKING, (1, 0), strict=True)
    ]
    if not all(each.size == 1 and each.dtype.kind in "iuf" for each in given):
        return None
    scale, offset = (float(each[0]) for each in given)
    return None if (scale, offset) == (1, 0) else (scale, offset)
