"""Which snapshot of the live sources each epoch has, so that all consumers of an epoch get the same rows."""

from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from dataprovider.comm.messages import Refresh, Refreshed

_REMEMBERED = 2  # epochs, for consumers that lag


class Snapshots:
    """One request is at a filler at a time, since each tells the source all that must stay readable."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, Refresh]] = deque()
        self._busy = False
        self._held: dict[tuple[int, bool], tuple[int, ...]] = {}  # by generator, and whether it only looked
        self._by_epoch: dict[int, tuple[Refreshed, set[int]]] = {}  # and who has had it

    def ask(self, peer: int, request: Refresh) -> None:
        self._waiting.append((peer, request))

    def leave(self, peer: int) -> None:
        self._held = {key: snapshot for key, snapshot in self._held.items() if key[0] != peer}

    def next(self) -> Iterator[tuple[int, Refresh | Refreshed]]:
        """Answers that are known already, and then perhaps a task for a filler."""
        while self._waiting and not self._busy:
            peer, request = self._waiting.popleft()
            known, served = (
                self._by_epoch.get(request.epoch, (None, set())) if request.snapshot is None else (None, set())
            )
            if known and known.snapshot and peer not in served:  # one that starts an epoch again gets the newest rows
                served.update([peer] if request.binding else [])
                self._held[peer, request.binding] = known.snapshot
                yield peer, replace(known, token=request.token)
            else:
                self._busy = True
                remembered = (answer.snapshot for answer, _ in self._by_epoch.values() if answer.snapshot)
                yield peer, replace(request, keep=list({*self._held.values(), *remembered}))

    def answered(self, peer: int | None, request: Refresh, answer: Refreshed) -> None:
        """`peer` is None if it has left."""
        self._busy = False
        if peer is not None and answer.snapshot:
            self._held[peer, request.binding] = answer.snapshot
            if request.binding:
                self._by_epoch.pop(request.epoch, None)
                self._by_epoch[request.epoch] = answer, {peer}
                self._by_epoch = dict(list(self._by_epoch.items())[-_REMEMBERED:])
