"""One part's share of some outside values, in the form that the planner knows."""

import zlib

import numpy as np

from dataprovider.formats import inline
from dataprovider.formats.format import Format
from dataprovider.formats.info import Description
from dataprovider.formats.nodes import Dataset, Group
from dataprovider.samples.outside.column import Column


class OutsideDataset(Dataset):
    """A dataset that is in no file.

    Args:
        part_name: The file or group that it belongs to, for messages.
        has_default: Whether something stands in for missing entries. They then count as rows that
            were never written.
    """

    def __init__(self, format: Format, part_name: str, share: Column, *, has_default: bool) -> None:
        self.is_whole = share.is_whole
        entries = share.entries
        if share.is_whole:
            entries = entries.reshape(entries.shape[1:])
        self._description = inline.describe(part_name, "values", entries)
        super().__init__(format, self._description.info)

        if has_default and share.is_missing.any():
            edges = np.flatnonzero(np.diff(~share.is_missing, prepend=False, append=False))
            boxes = np.zeros((len(edges) // 2, 2, entries.ndim), np.int64)
            boxes[:, 1] = entries.shape
            boxes[:, :, 0] = edges.reshape(-1, 2)
            self._description.written = boxes
            self._description.checksum = zlib.crc32(edges.tobytes(), self._description.checksum)

    def describe(self) -> Description:
        return self._description

    @property
    def parent(self) -> Group:
        """An empty group, so that no convention takes a neighbour for categories or names."""
        return Group(self.format, self.path)
