"""Where the rows of one stored array lie in the files, for some like parts."""

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.files.stamps import Stamp
from dataprovider.samples.like_parts import LikeParts
from dataprovider.samples.partition import Partition


class Extents:
    """The boxes of `partition` lie in the files as they are. On a grid, each member is one box.

    Box `k` is in `files[file_of_box[k]]`, from the byte `offsets[k]` on.
    """

    def __init__(self, like_parts: LikeParts, name: str) -> None:
        parts = like_parts.parts
        encoded = [part.storage.extents[name] for part in parts if part.storage]
        triples = np.frombuffer(b"".join(encoded), np.int64).reshape(-1, 3)
        first_rows, stamp_places, self.offsets = triples.T.copy()
        members = np.cumsum(first_rows == 0) - 1

        numbering = like_parts.numbering(like_parts.layout.arrays[name])
        starts = numbering.firsts[members, 0] + first_rows
        no_cuts = [starts[:0]] * (numbering.firsts.shape[1] - 1)
        self.partition = Partition(numbering, [starts, *no_cuts])
        assert len(self.partition) == len(members)
        self.row_bytes = like_parts.row_bytes(name)[members]

        file_numbers: dict[Stamp, int] = {}
        file_of_box = []
        for member, place in zip(members.tolist(), stamp_places.tolist(), strict=True):
            stamp = parts[member].stamps[place]
            file_of_box.append(file_numbers.setdefault(stamp, len(file_numbers)))
        self.file_of_box = np.array(file_of_box, np.int64)
        self.files = list(file_numbers)

    def byte_ranges(self, members: Rows, firsts: Rows, lasts: Rows) -> tuple[Rows, Rows, Rows]:
        """Return the file, the start and the stop of each piece of some ranges of rows."""
        boxes, ranges = self.partition.covering(members, [(firsts[:, None], lasts[:, None])])
        (axis,) = self.partition.axes
        lengths = axis.stops[boxes] - axis.starts[boxes]
        lows = (firsts[ranges] - axis.starts[boxes]).clip(0, lengths - 1)
        highs = (lasts[ranges] + 1 - axis.starts[boxes]).clip(1, lengths)
        offsets = self.offsets[boxes]
        row_bytes = self.row_bytes[boxes]
        return self.file_of_box[boxes], offsets + lows * row_bytes, offsets + highs * row_bytes
