"""What the conventions of common formats say a dataset's numbers and columns stand for."""

import html
import posixpath
import re
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.formats.info import marks_of
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.samples import packing, values
from dataprovider.samples.conventions import cells, pickles

LOOM_GENES = "genes"

TELLING_ATTRIBUTES = (
    *packing.ATTRIBUTES,
    "units",
    "categories",
    "flag_meanings",
    "MATLAB_empty",
    "value_type",
)
"""All that any convention looks for on a dataset, to learn what its numbers mean."""

_TELLING_NAME = re.compile(
    r"(^|/)(codes|table|X|raw\.X|obs|var|matrix|block\d+_values|layers/[^/]+)$"
)
_PANDAS_BLOCK = re.compile(r"(block\d+)_values")


def is_telling_name(name: str) -> bool:
    """Return whether some convention may give a dataset a meaning by its name alone."""
    return bool(_TELLING_NAME.search(name))


def attribute(node: Node, name: str) -> Any:
    """Return an attribute, or None if there is none. Bytes come as text."""
    value = node.attrs.get(name)
    if isinstance(value, bytes):
        return values.text(value)
    return value


def holds_stops(dataset: Dataset) -> bool:
    """Return whether a dataset is the index of one of NWB's ragged columns: each row's stop."""
    kinds = [attribute(dataset, name) for name in ("neurodata_type", "data_type")]
    return any(isinstance(kind, str) and kind == "VectorIndex" for kind in kinds)


def as_names(entries: Array) -> list[str]:
    """Return the entries of an array as text."""
    return [str(values.text(entry)) for entry in np.ravel(entries).tolist()]


def column_names(pickled: Any) -> list[str]:
    """Spell out the names of pandas' columns, from `pickles`.

    A name on several levels is a tuple.
    """
    if not isinstance(pickled, list):
        raise ValueError("they are not a list")
    for name in pickled:
        levels = name if isinstance(name, tuple) else (name,)
        if not all(isinstance(level, str | int | float | None) for level in levels):
            raise ValueError("they are pickled objects")
    return [str(name) for name in pickled]


def codes_of(dataset: Dataset, member: str | None) -> tuple[str, dict[int, str]] | None:
    """Return a word for the codes in a dataset or in one of its members, and the name of each."""
    dtype = dataset.dtype if member is None else dataset.dtype[member].base
    if dtype.kind not in "iu":
        return None
    if enum := marks_of(dtype).get("enum"):
        return "enum members", {number: str(values.text(name)) for name, number in enum.items()}
    flag_meanings = attribute(dataset, "flag_meanings")
    if isinstance(flag_meanings, str) and "flag_values" in dataset.attrs:
        flag_values = np.ravel(dataset.attrs["flag_values"]).tolist()
        return "flag_meanings", dict(zip(flag_values, flag_meanings.split(), strict=False))
    categories = _categories_of(dataset, member)
    if categories is None:
        return None
    return "categories", dict(enumerate(as_names(categories)))


def _categories_of(dataset: Dataset, member: str | None) -> Array | None:
    last_name = posixpath.basename(dataset.stored_name)
    if last_name == "table" and member:
        table = dataset.parent.child(f"meta/{member}/meta/table")
        if isinstance(table, Dataset):
            return table.read(member="values")
    if last_name == "codes":
        categories = cells.values_of(dataset.parent.child("categories"))
    else:
        categories = cells.older_categories_of(dataset, member)
    if categories is None:
        return None
    return categories.read()


def columns_of(node: Node, member: str | None = None) -> tuple[str, list[str]] | None:
    """Return a word for the columns of a matrix or of a pandas table's member, and the name of
    each.

    The names run along the axis that `named_axis` gives for that word.
    """
    last_name = posixpath.basename(node.stored_name)
    if member is not None:
        is_block = last_name == "table" and member.startswith("values_block")
        if not is_block or f"{member}_kind" not in node.attrs:
            return None
        return "columns", column_names(pickles.attribute(node, f"{member}_kind"))
    if block := _PANDAS_BLOCK.fullmatch(last_name):
        items = node.parent.child(f"{block[1]}_items")
        if isinstance(items, Dataset):
            return "columns", as_names(items.read())
    if (var_names := cells.var_names_of(node)) is not None:
        return "var names", as_names(var_names)
    if (genes := cells.loom_genes_of(node)) is not None:
        # Before version 3, loom spells what is not ASCII as XML does.
        return LOOM_GENES, [html.unescape(gene) for gene in as_names(genes.read())]
    if isinstance(node, Group):
        features = node.child("features/name") or node.child("gene_names")
        if isinstance(features, Dataset):
            return "feature names", as_names(features.read())
    return None


def named_axis(kind: str) -> int:
    """Return the axis of a matrix that has names of this kind. loom has a gene in each row."""
    return 0 if kind == LOOM_GENES else 1


def dimensions_of(dataset: Dataset) -> list[str]:
    """Return netCDF's name for each axis. The list is empty unless each axis has one of its own."""
    given = dataset.dimension_names
    dimensions = [name for name in given if name and "phony_dim" not in name]
    if len(set(dimensions)) < len(given):
        return []
    return dimensions
