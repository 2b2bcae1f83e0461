"""How the chunks of one array are stored: all that a reader needs, as plain data."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

CodecConfig = dict[str, Any]
"""A codec as numcodecs spells it, such as `{"id": "zstd", "level": 3}`."""


class Encoding(Struct, frozen=True):
    """How a stored chunk turns into values.

    Attributes:
        steps: The codecs to undo, in the order of decoding.
        axis_order: The array's axes, from the slowest to the fastest, if they are not in C order.
        rest: If only zarr-python can go on from there, the document of an array of this one chunk.
    """

    steps: list[CodecConfig]
    axis_order: tuple[int, ...] | None = None
    rest: str | None = None


class Sharding(Struct, frozen=True):
    """How a file holds many chunks. Its index has an offset and a size for each, in C order."""

    counts: tuple[int, ...]  # of chunks in a shard, on each axis
    index_type: str
    index_is_first: bool
    has_checksum: bool

    @property
    def index_size(self) -> int:
        return 16 * math.prod(self.counts) + 4 * self.has_checksum


class Layout(Struct, frozen=True):
    """The files of one array. `DatasetInfo.key` holds it as JSON.

    Attributes:
        folder: The key of the array's folder within the store. It ends in a slash, or is empty.
        key_prefix: What comes before the numbers in a chunk's key, such as `"c"`.
        separator: What stands between those.
        fill_value: The bytes of the value in a chunk that was left out.
        since: When the scan began, in nanoseconds. No chunk may be newer.
    """

    folder: str
    key_prefix: str
    separator: str
    encoding: Encoding
    sharding: Sharding | None
    fill_value: bytes
    since: int = 0

    def key_of(self, position: Sequence[int]) -> str:
        """Return the key of the chunk, or else the shard, at a position of the grid of files."""
        steps = list(map(str, position))
        if self.key_prefix:
            steps.insert(0, self.key_prefix)
        return self.folder + (self.separator.join(steps) or "0")
