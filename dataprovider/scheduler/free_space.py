"""The free bytes of the cache."""

from bisect import bisect_left, insort


class FreeSpace:
    """Holes that are never adjacent. Taking and giving back look at no hole but those that they touch."""

    def __init__(self) -> None:
        self.total = 0
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int | None:
        """The start of `size` bytes from the smallest hole that has them."""
        if (index := bisect_left(self._by_size, (size, 0))) == len(self._by_size):
            return None
        start = self._by_size[index][1]
        stop = self._remove(start)
        if start + size < stop:
            self._add(start + size, stop)
        self.total -= size
        return start

    def give_back(self, start: int, stop: int) -> None:
        self.total += stop - start
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if stop in self._stop_of:
            stop = self._remove(stop)
        self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        self._stop_of[start], self._start_of[stop] = stop, start
        insort(self._by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop], self._by_size[bisect_left(self._by_size, (stop - start, start))]
        return stop
