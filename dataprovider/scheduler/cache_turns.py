"""When the cache cannot hold every consumer's window, they take turns, so that they do not evict each other's blocks
at every read."""

import math
from dataclasses import dataclass

_TURN_SECONDS = 1.5  # counted from the first read that is served, so that decoding a window does not use it up
_PAUSE_SECONDS = 0.1  # a consumer that asks for nothing for this long gives up its turn


@dataclass
class _Seat:
    active_at: float
    ends_at: float = math.inf


class CacheTurns:
    """A consumer's reads may use the cache while it has a seat. There is one for each shuffle window that fits."""

    def __init__(self) -> None:
        self._seats: dict[int, _Seat] = {}
        self.deadline: float | None = None

    def end(self) -> None:
        """There is room for all."""
        self._seats.clear()
        self.deadline = None

    def admit(self, waiting: list[int], busy: set[int], n_seats: int, now: float) -> set[int]:
        """Those of `waiting` that may use the cache. `busy` have a read under way."""
        self.deadline = None
        for owner in busy & self._seats.keys():
            self._seats[owner].active_at = now

        def expiry(owner: int) -> float:
            seat = self._seats[owner]
            return min(seat.ends_at, math.inf if owner in busy else seat.active_at + _PAUSE_SECONDS)

        for owner in dict.fromkeys(waiting):
            if owner in self._seats:
                continue
            while len(self._seats) >= max(1, n_seats):
                if (due := expiry(first := min(self._seats, key=expiry))) > now:
                    self.deadline = due if due < math.inf else None
                    return set(self._seats)
                del self._seats[first]
            self._seats[owner] = _Seat(now)
        return set(self._seats)

    def served(self, owner: int, now: float) -> None:
        if (seat := self._seats.get(owner)) and seat.ends_at == math.inf:
            seat.ends_at = now + _TURN_SECONDS
