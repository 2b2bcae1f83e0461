"""`ReadContext`: a format, and what one process remembers while it reads through that."""

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache

from dataprovider.array_types import Array
from dataprovider.formats.format import Format
from dataprovider.samples.origins.origin import Origin, decode_origins
from dataprovider.sizes import KIB, MIB

_MAX_PARTS = 1024  # whose origins are kept decoded
_MAX_CONSTANT_BYTES = 256 * MIB
_ENTRY_BYTES = KIB  # what a constant is taken to cost beside its values


class ReadContext:
    """Sources with the same format and the same way to their files share one.

    Attributes:
        format: Opens and reads the files.
        origins: Decodes a part's key into the origin of each stored array.
        allows_bad_rows: As in `Resources`.
    """

    def __init__(self, format: Format) -> None:
        self.format = format
        self.origins: Callable[[bytes], dict[str, Origin]] = lru_cache(_MAX_PARTS)(decode_origins)
        self.allows_bad_rows = False
        self._constants: OrderedDict[object, Array] = OrderedDict()
        self._constant_bytes = 0

    def remembered(self, key: object, read: Callable[[], Array]) -> Array:
        """Return a constant of a file, which is read again only after others pushed it out."""
        if key not in self._constants:
            self._constants[key] = read()
            self._constant_bytes += self._constants[key].nbytes + _ENTRY_BYTES
            while self._constant_bytes > _MAX_CONSTANT_BYTES and len(self._constants) > 1:
                _, oldest = self._constants.popitem(last=False)
                self._constant_bytes -= oldest.nbytes + _ENTRY_BYTES
        self._constants.move_to_end(key)
        return self._constants[key]

    def clear(self) -> None:
        """Close the format's files."""
        self.format.clear()
