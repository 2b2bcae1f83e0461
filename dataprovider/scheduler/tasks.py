"""Which worker holds which task, and what becomes of a task when its worker dies."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from dataprovider.comm.messages import Read, Task, Working
from dataprovider.scheduler.watcher import Bucket

Role = Literal["filler", "reader"]

_DEPTH = 2  # tasks for each worker, so that the next is there while the answer to the last is on its way
_STRIKES = 4  # deaths on the same batch; a hang counts twice
_MAX_DEATHS = 16  # on one task, wherever they strike


@dataclass(eq=False)
class Assignment:
    """A task, and how often it has been fatal."""

    task: Task
    bucket: Bucket | None = None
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
        return self.strikes >= _STRIKES or self.deaths >= _MAX_DEATHS


@dataclass(eq=False)
class Worker:
    """A filler or a reader, and the tasks that it holds, oldest first."""

    peer: int
    role: Role
    since: float  # when it began to start up, or began its oldest task
    started: bool = False
    hung: bool = False
    assignments: deque[Assignment] = field(default_factory=deque)

    @property
    def busy(self) -> bool:
        return bool(self.assignments) or not self.started

    @property
    def has_room(self) -> bool:
        """Nothing waits behind a suspect task. Its answer could die with the worker, and it would take the blame."""
        return (
            self.started
            and not self.hung
            and len(self.assignments) < _DEPTH
            and not (self.assignments and self.assignments[-1].suspect)
        )


class Tasks:
    """Every call takes the same time however many workers there are, since the coordinator makes several a bucket."""

    def __init__(self, timeout: float | None) -> None:
        self.workers: dict[int, Worker] = {}
        self._timeout = timeout
        # Ordered sets: the workers with no task, those with room for another, and those that could hang, by `since`.
        self._idle: dict[Role, dict[Worker, None]] = {"filler": {}, "reader": {}}
        self._able: dict[Role, dict[Worker, None]] = {"filler": {}, "reader": {}}
        self._timed: dict[Worker, None] = {}

    def add(self, peer: int, role: Role, now: float) -> None:
        self.workers[peer] = worker = Worker(peer, role, now)
        self._file(worker)

    def start(self, peer: int) -> None:
        self.workers[peer].started = True
        self._file(self.workers[peer])

    def remove(self, peer: int) -> Worker:
        worker = self.workers.pop(peer)
        for group in (self._idle[worker.role], self._able[worker.role], self._timed):
            group.pop(worker, None)
        return worker

    def free(self, role: Role) -> Worker | None:
        """The worker that fell idle last, whose caches are warm; or else the one that should be done first."""
        return next(reversed(self._idle[role]), None) or next(iter(self._able[role]), None)

    def has_idle(self, role: Role) -> bool:
        return bool(self._idle[role])

    def give(self, worker: Worker, assignment: Assignment, now: float) -> None:
        worker.assignments.append(assignment)
        self._file(worker, now if len(worker.assignments) == 1 else None)

    def note(self, peer: int, working: Working, now: float) -> None:
        self.workers[peer].assignments[0].working = working
        self._file(self.workers[peer], now)

    def take_back(self, peer: int, now: float) -> Assignment:
        assignment = self.workers[peer].assignments.popleft()
        self._file(self.workers[peer], now)
        return assignment

    def deadline(self) -> float | None:
        return None if self._timeout is None or not self._timed else next(iter(self._timed)).since + self._timeout

    def newly_hung(self, now: float) -> list[Worker]:
        hung = []
        while (deadline := self.deadline()) is not None and now >= deadline:
            hung.append(worker := next(iter(self._timed)))
            worker.hung = True
            self._file(worker)
        return hung

    def _file(self, worker: Worker, since: float | None = None) -> None:
        """Put a worker that has changed into its sets. `since` restarts its clock."""
        if since is not None:
            worker.since = since
            self._timed.pop(worker, None)
        has_room = worker.has_room
        for group, belongs in (
            (self._idle[worker.role], has_room and not worker.assignments),
            (self._able[worker.role], has_room),
            (self._timed, worker.busy and not worker.hung),
        ):
            if belongs:
                group[worker] = None
            else:
                group.pop(worker, None)
