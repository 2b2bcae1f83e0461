"""The actors, and the batches that they are working on.

Ray places them, restarts them and repeats their calls. What it gives up on, or has no room to restart, goes to another.
"""

import math
import os
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import ray

from dataprovider.array_types import Array
from dataprovider.comm.messages import Failure
from dataprovider.errors import ConfigError, WorkerError, blame
from dataprovider.reading import raw
from dataprovider.reading.process import Process, initialise

_DEPTH = 2  # batches for each actor, so that the next is there when one is done
_USUAL_OPTIONS: dict[str, Any] = {"num_cpus": 1, "max_restarts": -1, "max_task_retries": 1}
_USUAL_OPTIONS |= {"scheduling_strategy": "SPREAD"}  # also keeps them out of a Ray Train worker's placement group
_MAX_FAILURES = 3  # of one batch, each after Ray's own retries
_STRAGGLING_SECONDS = 10.0  # after which a batch that holds all others up also goes to an idle actor


@dataclass(frozen=True, kw_only=True)
class Settings:
    n_actors: int
    actor_options: dict[str, Any]
    functions: bytes  # `process_function` and `worker_init_function`, pickled
    import_path: list[str]
    timeout: float | None


class Processor:
    """One actor. An error is the answer for its batch, with the traceback as a reader would give it."""

    def __init__(self, functions: bytes, import_path: list[str], number: int) -> None:
        sys.path += [each for each in import_path if each not in sys.path]
        self._process: Process | Failure
        try:
            process_function, worker_init_function = pickle.loads(functions)
            initialise(worker_init_function, number)
            self._process = Process(process_function)
        except Exception as error:
            self._process = Failure.of(blame("Loading the functions in a Ray actor", error))

    def start(self) -> None:
        """Returns once the actor has been placed and made."""

    def run(self, packed: dict[str, Array], key: int, epoch: int, number: int) -> dict[str, Array] | Failure:
        try:
            process = self._process
            return process if isinstance(process, Failure) else raw.finish(process, packed, key, epoch, number)
        except Exception as error:
            return Failure.of(blame("A Ray actor", error))


@dataclass(eq=False)
class _Actor:
    handle: Any
    number: int
    starting: Any  # the call of `start`, until it has returned
    n_jobs: int = 0


@dataclass(eq=False)
class Job:
    """One batch."""

    arguments: tuple[Any, ...]
    calls: dict[Any, _Actor] = field(default_factory=dict)
    result: dict[str, Array] | Failure | None = None
    n_failures: int = 0


class Actors:
    """Only those that have started get work, so a cluster that has room for some of them, or that grows, will do."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._pid = settings, os.getpid()
        try:
            self._class = ray.remote(**_USUAL_OPTIONS | settings.actor_options)(Processor)
        except (TypeError, ValueError, AssertionError) as error:
            raise ConfigError(f"ray() takes the options of a Ray actor. {error}") from None
        self._actors = [self._spawn(number) for number in range(settings.n_actors)]
        self._jobs: set[Job] = set()  # submitted, and not collected yet
        self._waited = 0.0  # in vain, since the last batch

    def _spawn(self, number: int) -> _Actor:
        handle = self._class.remote(self._settings.functions, self._settings.import_path, number)
        return _Actor(handle, number, handle.start.remote())

    def _replace(self, actor: _Actor) -> None:
        if self._actors[actor.number] is actor:
            ray.kill(actor.handle)
            self._actors[actor.number] = self._spawn(actor.number)

    @property
    def has_room(self) -> bool:
        for actor in self._actors:
            if actor.starting and ray.wait([actor.starting], timeout=0)[0]:
                actor.starting = None
        return len(self._jobs) < _DEPTH * sum(not actor.starting for actor in self._actors)

    def submit(self, *arguments: Any) -> Job:
        self._jobs.add(job := Job(arguments))
        self._call(job)
        return job

    def _call(self, job: Job) -> None:
        actor = min(self._actors, key=lambda each: (each in job.calls.values(), bool(each.starting), each.n_jobs))
        job.calls[actor.handle.run.remote(*job.arguments)] = actor
        actor.n_jobs += 1

    def is_done(self, job: Job) -> bool:
        for call in ray.wait(list(job.calls), timeout=0)[0] if job.result is None else ():
            try:
                job.result = ray.get(call)
            except ray.exceptions.RayError as error:
                self._failed(job, call, f"died ({str(error).strip().splitlines()[-1]})")
        return job.result is not None

    def _failed(self, job: Job, call: Any, cause: str) -> None:
        actor, job.n_failures = job.calls.pop(call), job.n_failures + 1
        self._replace(actor)
        if job.n_failures >= _MAX_FAILURES:
            _, _, epoch, number = job.arguments
            job.result = Failure(
                "WorkerError", f"A Ray actor {cause} on batch {number} of epoch {epoch}, again and again."
            )
        elif not job.calls:
            self._call(job)

    def wait(self, job: Job | None) -> None:
        """Until the job may be done, or an actor has started."""
        timeout = self._settings.timeout or math.inf
        calls = [*(job.calls if job else ()), *(actor.starting for actor in self._actors if actor.starting)]
        if ray.wait(calls, timeout=(seconds := min(_STRAGGLING_SECONDS, timeout)))[0]:
            return
        self._waited += seconds
        if job is None and self._waited >= timeout:
            raise WorkerError(
                f"No Ray actor has started within {timeout:g} s (worker_timeout). The cluster has "
                f"{ray.available_resources()} to spare. Each needs one CPU, unless ray() is given other options."
            )
        if job and self._waited >= timeout:
            for call in list(job.calls):
                self._failed(job, call, f"hung for {timeout:g} s (worker_timeout)")
            self._waited = 0
        elif job and len(job.calls) == 1 and sum(not actor.starting for actor in self._actors) > 1:
            self._call(job)

    def collect(self, job: Job) -> dict[str, Array]:
        self._jobs.remove(job)
        self._waited = 0
        for actor in job.calls.values():
            actor.n_jobs -= 1
        if isinstance(job.result, Failure):
            raise job.result.error()
        assert job.result is not None
        return job.result

    def forget_jobs(self) -> None:
        self._jobs.clear()
        self._waited = 0
        for actor in self._actors:
            actor.n_jobs = 0

    def stop(self) -> None:
        actors, self._actors = self._actors, []
        if not actors or os.getpid() != self._pid or not ray.is_initialized():
            return
        for job in self._jobs:
            for call in job.calls:
                ray.cancel(call)  # or Ray would tell the user that it has failed, and will be tried again
        for actor in actors:
            ray.kill(actor.handle)
