"""Which worker holds which task, and what becomes of a task when its worker dies."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from dataprovider.comm.messages import Read, Task, Working
from dataprovider.coordinator.watcher import Bucket

Role = Literal["filler", "reader"]

_DEPTH = 2  # tasks for each worker, so that the next is there while the answer to the last is on its way
_STRIKES = 4  # deaths on the same batch; a hang counts twice
_MOST_DEATHS = 16  # on one task, wherever they strike


@dataclass(eq=False)
class Job:
    task: Task
    bucket: Bucket | None = None
    asker: int | None = None
    working: Working | None = None  # what a careful read announced last
    strikes: int = 0
    struck_at: int = 0
    deaths: int = 0

    @property
    def suspect(self) -> bool:
        return self.deaths > 0 or (isinstance(self.task, Read) and self.task.careful)

    def strike(self, hung: bool) -> bool:
        """Count a death, and say whether to give up."""
        batch = self.working.batch if self.working else 0
        self.strikes = (self.strikes if batch == self.struck_at else 0) + (2 if hung else 1)
        self.struck_at, self.deaths = batch, self.deaths + 1
        return self.strikes >= _STRIKES or self.deaths >= _MOST_DEATHS


@dataclass(eq=False)
class Worker:
    peer: int
    role: Role
    since: float  # when it began to start up, or began its oldest task
    started: bool = False
    hung: bool = False
    jobs: deque[Job] = field(default_factory=deque)

    @property
    def busy(self) -> bool:
        return bool(self.jobs) or not self.started

    @property
    def has_room(self) -> bool:
        """Nothing waits behind a suspect task. Its answer could die with the worker, and it would take the blame."""
        return self.started and not self.hung and len(self.jobs) < _DEPTH and not (self.jobs and self.jobs[-1].suspect)


class Crew:
    def __init__(self, timeout: float | None) -> None:
        self.workers: dict[int, Worker] = {}
        self._timeout = timeout

    def free(self, role: Role) -> Worker | None:
        """The least busy worker that can take another task."""
        able = [worker for worker in self.workers.values() if worker.role == role and worker.has_room]
        return min(able, key=lambda worker: len(worker.jobs), default=None)

    def give(self, worker: Worker, job: Job, now: float) -> None:
        if not worker.jobs:
            worker.since = now
        worker.jobs.append(job)

    def take_back(self, peer: int, now: float) -> Job:
        worker = self.workers[peer]
        worker.since = now
        return worker.jobs.popleft()

    def deadline(self) -> float | None:
        since = min((each.since for each in self.workers.values() if each.busy and not each.hung), default=None)
        return None if since is None or self._timeout is None else since + self._timeout

    def newly_hung(self, now: float) -> list[Worker]:
        if self._timeout is None:
            return []
        hung = [
            each for each in self.workers.values() if each.busy and not each.hung and now >= each.since + self._timeout
        ]
        for worker in hung:
            worker.hung = True
        return hung
