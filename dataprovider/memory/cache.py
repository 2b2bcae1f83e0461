"""The memory of the block cache: for each cached field, one array of rows in a sparse segment."""

from collections.abc import Mapping as MappingType

from dataprovider.array_types import Bytes
from dataprovider.memory import segment
from dataprovider.memory.mapping import HUGE_PAGE, PAGE, Mapping


def _offsets(row_bytes: MappingType[str, int], rows: int) -> list[int]:
    offsets = [0]
    for size in row_bytes.values():
        offsets.append(offsets[-1] + size * rows + -(size * rows) % PAGE)
    return offsets


def create_segment(row_bytes: MappingType[str, int], rows: int) -> int:
    return segment.create("cache", _offsets(row_bytes, rows)[-1])


class BlockCache:
    def __init__(self, fd: int, row_bytes: MappingType[str, int], rows: int) -> None:
        self._fd = fd
        self._offsets = dict(zip(row_bytes, _offsets(row_bytes, rows), strict=False))
        self._maps = {
            name: Mapping(fd, self._offsets[name], size * rows, writable=True) for name, size in row_bytes.items()
        }
        self.arrays: dict[str, Bytes] = {
            name: self._maps[name].array().reshape(rows, size) for name, size in row_bytes.items()
        }

    def make_huge(self, name: str, address: int, count: int) -> bool:
        """Give huge pages to rows that were never used, and say whether that worked."""
        array, base = self.arrays[name], self._offsets[name]
        start, stop = base + address * array.shape[1], base + (address + count) * array.shape[1]
        start, stop = max(base, start - start % HUGE_PAGE), min(base + array.nbytes, stop + -stop % HUGE_PAGE)
        return segment.make_huge(self._fd, start, stop - start)

    def store(self, name: str, address: int, rows: Bytes) -> None:
        """Write into small pages that were never used. A write call gets them twice as fast as page faults do."""
        width = self.arrays[name].shape[1]
        if rows.shape[1] == width:
            segment.write(self._fd, self._offsets[name] + address * width, rows.reshape(-1).data)
        else:
            self.arrays[name][address : address + len(rows), : rows.shape[1]] = rows
