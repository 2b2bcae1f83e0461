"""What has happened lately, since the totals of a long run would hide what holds it back now."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from dataprovider.comm.messages import Advance
from dataprovider.coordinator.consumers import Consumer
from dataprovider.scheduler.totals import Totals

_STEP_SECONDS, _RECENT_SECONDS = 0.1, 5.0


class _Mark(NamedTuple):
    time: float
    totals: Totals
    progress: dict[int, Advance]  # by peer


class Lately(NamedTuple):
    seconds: float
    totals: Totals
    waiting_shares: list[float]  # of the consumers that have taken a batch


class History:
    """Marks of the totals over the last five seconds of work, or over the second half of a shorter run."""

    def __init__(self) -> None:
        self._marks: deque[_Mark] = deque()
        self._began = self._due = 0.0

    def note(self, now: float, totals: Totals, consumers: Mapping[int, Consumer]) -> None:
        if now < self._due or not (progress := _progress(consumers)):
            return
        if self._marks and self._marks[-1].progress == progress:
            return
        self._began, self._due = self._began or now, now + _STEP_SECONDS
        self._marks.append(_Mark(now, dataclasses.replace(totals), progress))
        oldest = max(now - _RECENT_SECONDS, (self._began + now) / 2)
        while len(self._marks) > 2 and self._marks[1].time <= oldest and self._has_moved(self._marks[1], progress):
            self._marks.popleft()

    @staticmethod
    def _has_moved(mark: _Mark, progress: dict[int, Advance]) -> bool:
        return any(peer not in mark.progress or mark.progress[peer].rows < own.rows for peer, own in progress.items())

    def lately(self, now: float, started: float, totals: Totals, consumers: Mapping[int, Consumer]) -> Lately:
        mark = self._marks[0] if len(self._marks) > 2 else _Mark(started, Totals(), {})
        shares = []
        for peer, own in _progress(consumers).items():
            before = mark.progress.get(peer)
            seconds, waited = (before.seconds, before.waited) if before else (0, 0)
            shares.append((own.waited - waited) / max(1e-9, own.seconds - seconds))
        return Lately(now - mark.time, totals.since(mark.totals), shares)


def _progress(consumers: Mapping[int, Consumer]) -> dict[int, Advance]:
    return {peer: each.progress for peer, each in consumers.items() if each.progress and each.progress.rows}
