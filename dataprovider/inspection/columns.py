"""The names of a field's columns, for the titles of a preview."""

import posixpath

import numpy as np

from dataprovider.formats.info import is_text
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.samples.conventions import frames, names
from dataprovider.samples.field import Field
from dataprovider.samples.planning.group_matches import match_groups
from dataprovider.sources.arrays import ArraySource
from dataprovider.sources.format_source import FormatSource

# What people call the attribute, or the dataset beside a matrix, that names its columns.
_LISTS_OF_NAMES = ("columns", "column_names", "feature_names", "channel_names")


def column_names(source: FormatSource, field: Field) -> list[str]:
    """Return the name of each column of a field, or an empty list if nothing names them."""
    if isinstance(field.dataset, tuple):
        return list(field.dataset)
    picked = field.columns if isinstance(field.columns, tuple) else ()
    if picked and isinstance(picked[0], str):
        return list(map(str, picked))
    if field.values or field.file or field.attribute or (field.columns is not None and not picked):
        return []

    stored = [] if isinstance(source, ArraySource) else _stored_names(source, field)
    if not picked:
        return stored
    positions = [int(position) for position in picked]
    if all(-len(stored) <= position < len(stored) for position in positions):
        return [stored[position] for position in positions]
    return [f"column {position}" for position in positions]


def _stored_names(source: FormatSource, field: Field) -> list[str]:
    """Return the names of all stored columns, as the first file has them."""
    format = source._format
    path = source.locate()[0][0]
    with format.checked():
        groups = list(match_groups(format, path, source.groups)) if source.groups else [""]
        name = posixpath.join(groups[0] if groups else "", str(field.dataset)).removesuffix("/.")
        node = format.open(path).child(name)
        if isinstance(node, Group) and frames.is_frame(node):
            return frames.frame_of(name, node).order
        if isinstance(node, Dataset) and node.dtype.names:
            return list(node.dtype.names)
        if node is None:
            return []
        if by_convention := names.columns_of(node):
            kind, stored = by_convention
            return [] if names.named_axis(kind) == field.sample_axis else stored
        if isinstance(node, Dataset) and node.ndim == 2:
            return _of_matrix(node, column_axis=0 if field.sample_axis in (1, -1) else 1)
        return []


def _of_matrix(matrix: Dataset, column_axis: int) -> list[str]:
    lists: list[Node | None] = [*matrix.coordinates(column_axis)]
    for name in _LISTS_OF_NAMES:
        if name in matrix.attrs:
            return names.as_names(np.asarray(matrix.attrs[name]))
        lists.append(matrix.parent.child(name))
    for node in lists:
        is_a_list = isinstance(node, Dataset) and node.shape == (matrix.shape[column_axis],)
        if isinstance(node, Dataset) and is_a_list and is_text(node.dtype):
            return names.as_names(node.read())
    return []
