"""Datasets that a format keeps for its own use. They hold no samples."""

import re

from dataprovider.formats.nodes import Dataset
from dataprovider.inspection.outline import Tree
from dataprovider.samples.conventions import frames

# PyTables has the index of a table in `_i_NAME`, and MATLAB the contents of cells in `#refs#`.
_HIDDEN_GROUP = re.compile(r"_i_.+|#refs#|#subsystem#")
_NAMES_OF_PANDAS = re.compile(r"axis0(_.+)?|block\d+_items")
CELL_BOUNDS = ("_bnds", "_bounds")


def without_hidden_groups(tree: Tree) -> Tree:
    """Return a tree without the groups that a format's own library does not show."""
    kept = Tree()
    for name, branch in tree.items():
        is_nwb_schema = name == "specifications" and not {"core", "hdmf-common"}.isdisjoint(branch)
        if not (is_nwb_schema or _HIDDEN_GROUP.fullmatch(name)):
            kept[name] = without_hidden_groups(branch)
    return kept


def is_coordinate(dataset: Dataset) -> bool:
    """Return whether a dataset has the positions along an axis, or the bounds of its cells."""
    last_name = dataset.name.rpartition("/")[2]
    dimensions = dataset.dimension_names
    return dimensions == (last_name,) or (any(dimensions) and last_name.endswith(CELL_BOUNDS))


def is_bookkeeping(dataset: Dataset) -> bool:
    """Return whether a dataset only describes others, so that no row of it is ever served."""
    steps = dataset.name.split("/")
    if any(map(_HIDDEN_GROUP.fullmatch, steps)) or is_coordinate(dataset):
        return True
    return bool(_NAMES_OF_PANDAS.fullmatch(steps[-1])) and frames.is_frame(dataset.parent)
