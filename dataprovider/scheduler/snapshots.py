"""Which snapshot of the live sources each epoch has, so that all consumers of an epoch get the same rows."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from dataprovider.comm.messages import Refresh, Refreshed, Snap

Snapshot = tuple[int, ...]

_REMEMBERED = 2  # epochs, for consumers that lag


@dataclass
class _Epoch:
    """Its snapshot is given to others while a consumer that has had it is connected, and afterwards to its heirs."""

    snapshot: Snapshot
    holders: set[int]
    heirs: set[int] = field(default_factory=set)  # connected when the last holder left

    def is_for(self, peer: int) -> bool:
        """One that starts an epoch again gets the newest rows."""
        return peer not in self.holders and (bool(self.holders) or peer in self.heirs)


class Snapshots:
    """Every snapshot in use has a slot with its overlay, and its samples stay readable.

    One request is at a filler at a time, since each tells the sources all that must stay so.
    """

    def __init__(self) -> None:
        self.slots: dict[Snapshot, int] = {}
        self._waiting: deque[tuple[int, Refresh]] = deque()
        self._at_filler: tuple[int, Refresh] | None = None
        self._held: dict[tuple[int, bool], Snapshot] = {}  # by generator, and whether it binds an epoch
        self._epochs: dict[int, _Epoch] = {}

    def ask(self, peer: int, request: Refresh) -> None:
        self._waiting.append((peer, request))

    def leave(self, peer: int, remaining: Collection[int]) -> None:
        self._waiting = deque(each for each in self._waiting if each[0] != peer)
        self._held = {key: snapshot for key, snapshot in self._held.items() if key[0] != peer}
        for epoch in self._epochs.values():
            if epoch.holders == {peer}:
                epoch.heirs = set(remaining)
            epoch.holders.discard(peer)
            epoch.heirs.discard(peer)
        self._epochs = {number: epoch for number, epoch in self._epochs.items() if epoch.holders or epoch.heirs}

    def next(self, being_read: Callable[[], Iterable[Snapshot]]) -> Iterator[tuple[int, Snap | Refreshed]]:
        """Answers that are known already, and then perhaps a task for a filler."""
        while self._waiting and self._at_filler is None:
            peer, request = self._waiting.popleft()
            epoch = self._epochs.get(request.epoch) if request.snapshot is None else None
            if epoch and epoch.is_for(peer):
                epoch.holders.update([peer] if request.binding else [])
                self._held[peer, request.binding] = epoch.snapshot
                yield peer, Refreshed(request.token, epoch.snapshot, self.slots[epoch.snapshot])
                continue
            self._at_filler = peer, request
            in_use = {*self._held.values(), *(each.snapshot for each in self._epochs.values()), *being_read()}
            self.slots = {snapshot: slot for snapshot, slot in self.slots.items() if snapshot in in_use}
            free = next(slot for slot in itertools.count() if slot not in self.slots.values())
            yield peer, Snap(request.token, request.snapshot, list(self.slots), free, request.seat)

    def answered(self, task: Snap, answer: Refreshed, connected: Collection[int]) -> tuple[int, Refreshed]:
        """Who asked, and what to tell it."""
        assert self._at_filler
        (peer, request), self._at_filler = self._at_filler, None
        if answer.snapshot is None or peer not in connected:
            return peer, answer
        self._held[peer, request.binding] = answer.snapshot
        if request.binding:
            self._epochs.pop(request.epoch, None)
            self._epochs[request.epoch] = _Epoch(answer.snapshot, {peer})
            self._epochs = dict(list(self._epochs.items())[-_REMEMBERED:])
        return peer, replace(answer, slot=self.slots.setdefault(answer.snapshot, task.slot))
