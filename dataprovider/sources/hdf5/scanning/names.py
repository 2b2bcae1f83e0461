"""What the conventions of common formats say a dataset's numbers and columns stand for."""

import html
import posixpath
import re
from typing import Any

import h5py
import numpy as np

from dataprovider.samples import packing, values
from dataprovider.sources.hdf5.heap_guard import dimension_scales, guarded, read_attribute
from dataprovider.sources.hdf5.open_files import child
from dataprovider.sources.hdf5.scanning import cells, pickles

_PANDAS_BLOCK = re.compile(r"(block\d+)_values")
# All that the scan looks for on a dataset, or in its path, to learn what its numbers mean.
_TELLING_ATTRIBUTES: tuple[str, ...] = (*packing.ATTRIBUTES, "units", "DIMENSION_LIST", "categories", "flag_meanings")
_TELLING_ATTRIBUTES += ("MATLAB_empty", "value_type", "NAME")  # of datasets that only stand in for something
_TELLING_PATH = re.compile(r"(^|/)(codes|table|X|raw\.X|obs|var|matrix|block\d+_values|layers/[^/]+)$")
LOOM_GENES = "genes"


def may_have_a_meaning(path: str, dataset_id: Any) -> bool:
    wanted = _TELLING_ATTRIBUTES if h5py.h5a.get_num_attrs(dataset_id) else ()
    return bool(_TELLING_PATH.search(path)) or any(h5py.h5a.exists(dataset_id, name.encode()) for name in wanted)


def attribute(node: Any, name: str) -> Any:
    """None if there is none. Bytes come as text."""
    value = read_attribute(node, name) if h5py.h5a.exists(node.id, name.encode()) else None
    return values.text(value) if isinstance(value, bytes) else value


def as_names(stored: Any) -> list[str]:
    """The entries of a dataset or an array."""
    return [str(values.text(each)) for each in np.ravel(guarded(stored)[()]).tolist()]


def column_names(pickled: Any) -> list[str]:
    """Spell out the names of pandas' columns, from `pickles`. A name on several levels is a tuple."""
    if not isinstance(pickled, list):
        raise ValueError("they are not a list")
    for name in pickled:
        levels = name if isinstance(name, tuple) else (name,)
        if not all(isinstance(level, str | int | float | None) for level in levels):
            raise ValueError("they are pickled objects")
    return [str(name) for name in pickled]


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
        categories = cells.values_of(child(dataset.parent, "categories"))
    elif name == "table" and member and (frame := child(dataset.parent, f"meta/{member}/meta/table")) is not None:
        categories = guarded(frame).fields("values")
    elif isinstance(words := attribute(dataset, "flag_meanings"), str) and "flag_values" in dataset.attrs:
        return "flag_meanings", dict(zip(np.ravel(dataset.attrs["flag_values"]).tolist(), words.split(), strict=False))
    else:
        categories = cells.older_categories_of(dataset, member)
    return (
        None
        if categories is None or isinstance(categories, h5py.Group)
        else ("categories", dict(enumerate(as_names(categories))))
    )


def columns_of(node: Any, member: str | None = None) -> tuple[str, list[str]] | None:
    """A word for them, and the name of each column of a matrix, or of one member of a pandas table.

    The names run along the axis that `named_axis` gives for that word.
    """
    name = posixpath.basename(str(node.name))
    if member is not None:
        if name != "table" or not member.startswith("values_block") or f"{member}_kind" not in node.attrs:
            return None
        return "columns", column_names(pickles.attribute(node, f"{member}_kind"))
    if (block := _PANDAS_BLOCK.fullmatch(name)) and (items := child(node.parent, f"{block[1]}_items")) is not None:
        return "columns", as_names(items)
    if (genes := cells.var_names_of(node)) is not None:
        return "var names", as_names(genes)
    if (genes := cells.loom_genes_of(node)) is not None:
        # Before version 3, loom spells what is not ASCII as XML does.
        return LOOM_GENES, [html.unescape(gene) for gene in as_names(genes)]
    if isinstance(node, h5py.Group) and (genes := child(node, "features/name") or child(node, "gene_names")):
        return "feature names", as_names(genes)
    return None


def named_axis(kind: str) -> int:
    """Return the axis of a matrix that has names of this kind. loom has a gene in each row."""
    return 0 if kind == LOOM_GENES else 1


def dimensions_of(dataset: Any) -> list[str]:
    """netCDF's name for each axis. Empty unless each has one of its own."""
    if not h5py.h5a.exists(dataset.id, b"DIMENSION_LIST"):
        return []
    dimensions = dimension_scales(dataset)
    try:
        found = [posixpath.basename(scales[0].name) for scales in dimensions]
    except (RuntimeError, OSError, KeyError, IndexError, TypeError):
        return []
    return found if len(set(found)) == len(found) and not any("phony_dim" in name for name in found) else []
