"""Start a coordinator, from the training job's side.

It is a fresh interpreter and never a fork, so it inherits no CUDA state, threads or open files, and the job needs no
`__main__` guard. It has a session of its own, so Ctrl-C reaches only the job; it ends when the job's socket closes.
"""

import errno
import json
import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from dataprovider.comm import control, runtime
from dataprovider.comm.control import Lifeline
from dataprovider.config.launcher import resolve
from dataprovider.config.recipe import Recipe, import_path
from dataprovider.coordinator.config import CoordinatorConfig, Life
from dataprovider.errors import ConfigError, DataProviderError, ServiceError
from dataprovider.generator.coordinator_feed import CoordinatorFeed
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.position import Position
from dataprovider.memory import segment, shared_pickle
from dataprovider.options import Shard
from dataprovider.pickling import with_hdf5_plugins

_BOOT = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until it has its handlers
import gc, json, os, sys
gc.disable()  # until the imports are over, which make no garbage
path, detach, fds = json.loads(sys.argv[2])
if detach and os.fork():
    os._exit(0)
sys.path[:] = path
from dataprovider.coordinator.main import main
main(*fds)
"""
# Readers are the parallelism. A pool of threads in each would only fight over the same cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLOSC_NTHREADS"), "1")
# Or glibc hands each temporary array back to the system, and faulting it in again takes half of a filler's time.
_KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(48 << 20)}
_BAR_AFTER_SECONDS = 1.0
_EXIT_SECONDS = 10.0


class NameTaken(ServiceError):
    pass


class Coordinator:
    """A started coordinator. An owned one is stopped when this object is dropped."""

    def __init__(self, recipe: Recipe, name: str | None = None, life: Life = "owned") -> None:
        self.folder = runtime.folder_of(name)
        config = _config_of(recipe, self.folder, name, life)
        ours, theirs = socket.socketpair()
        ours.settimeout(None)  # whatever the job's default is
        self._lifeline = Lifeline(ours)
        _lifelines.add(self._lifeline)
        with ExitStack() as stack, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            fds = [stack.enter_context(theirs).fileno()]
            pickles = {
                "comm_driver": config,
                "The sources": recipe.sources,
                "filter_function": recipe.options.filter_function,
                "process_function, worker_init_function or a writer": recipe.options.without(
                    "filter_function", "delivery_function"
                ),
            }
            for what, value in pickles.items():
                fds.append(segment.create("startup"))
                stack.callback(os.close, fds[-1])
                with sending(what):
                    is_code = value is not config and recipe.has_users_code
                    shared_pickle.pack(fds[-1], with_hdf5_plugins(value) if is_code else value)
            path = list(dict.fromkeys([*recipe.import_path, *import_path(), str(Path(__file__).parents[2])]))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, "dataprovider", json.dumps([path, life != "owned", fds])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if name else None,
                pass_fds=fds,
                env=_ONE_THREAD | _KEEP_HEAP | dict(os.environ),
                start_new_session=True,
            )
            on_failure.pop_all()
        self._end = weakref.finalize(self, _end, process, self._lifeline, self.folder, os.getpid())
        try:
            started = self._await_start()
            self.pid, self.warnings = started.pid, started.warnings
        except BaseException:
            self._end()
            raise
        # Finalizers run in reverse order, so this one comes before the end.
        self._finish = weakref.finalize(self, _let_writers_finish, self._lifeline)
        if life != "owned" or not config.n_writers:
            self._finish.detach()
        if life != "owned":
            self._end()

    def _await_start(self) -> control.Started:
        bar, started = None, time.monotonic()
        try:
            while isinstance(message := self._lifeline.receive(), control.Scanning):
                if bar is None and time.monotonic() - started > _BAR_AFTER_SECONDS:
                    from tqdm import tqdm

                    bar = tqdm(desc="Scanning", unit=" files", leave=False, disable=None)
                if bar is not None:
                    bar.total = message.total
                    bar.update(message.done - bar.n)
        finally:
            if bar is not None:
                bar.close()
        if isinstance(message, control.Taken):
            raise NameTaken(
                f"A service named {self.folder.stem!r} is running already. Stop it, or choose another name."
            )
        if not isinstance(message, control.Started):
            raise ServiceError("The coordinator died while it was starting. Its last words, if any, are above.")
        return message

    def wait(self) -> None:
        """Block until the coordinator ends, and raise what ended it."""
        if self._lifeline.receive() is None:
            raise ServiceError("The coordinator has died.")

    def stop(self, wait_for_writers: bool) -> None:
        self._finish.detach()
        try:
            if wait_for_writers and self._lifeline.socket.fileno() >= 0:
                self._lifeline.send(control.Stop())
                self._lifeline.receive()
        finally:
            self._end()


def _config_of(recipe: Recipe, folder: Path, name: str | None, life: Life) -> CoordinatorConfig:
    options, delivery = recipe.options, None
    if name and options.delivery_function:
        with sending("delivery_function"):
            delivery = cloudpickle.dumps(options.delivery_function)
    return CoordinatorConfig(
        options=options.without_code(),
        processed=options.process_function is not None,
        folder=folder,
        life=life,
        n_writers=len(options.writers),
        writers_batches=partial(batches_to_write, folder, resolve(recipe.options.shard) if options.writers else (0, 1)),
        name=name,
        summary=recipe.summary() if name else {},
        config_file=recipe.config_file,
        delivery=delivery,
    )


def batches_to_write(folder: Path, shard: Shard) -> Iterator[Any]:
    """What a background writer saves: one epoch, or `max_batches`."""
    position = Position(partial(CoordinatorFeed, folder), shard)
    with GeneratorHandle(position, None) as handle:
        yield from handle if position.left is None else handle.generate()


@contextmanager
def sending(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EFBIG:
            raise ConfigError(f"{what} must go into shared memory, and ulimit -f is too low for that.") from None
        raise ConfigError(
            f"{what} cannot be sent to the workers: {error}. Whatever it refers to is pickled with it, so open files, "
            "locks and h5py objects must be made inside the function, or in worker_init_function."
        ) from error


def _let_writers_finish(lifeline: Lifeline) -> None:
    """For a provider that was never stopped, unless the job is ending with an exception."""
    # At a prompt or in a notebook, an exception ends nothing, and the last one may be long past.
    failing = hasattr(sys, "last_value") and not (hasattr(sys, "ps1") or sys.flags.interactive)
    if lifeline.socket.fileno() >= 0 and not failing:
        lifeline.send(control.Stop())
        with suppress(DataProviderError):  # the coordinator has printed it
            lifeline.receive()


def _end(process: "subprocess.Popen[bytes]", lifeline: Lifeline, folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        process.returncode = 0  # it is not this process's child
        return
    with suppress(OSError):
        lifeline.socket.shutdown(socket.SHUT_WR)
        lifeline.socket.settimeout(_EXIT_SECONDS)
        while process.poll() is None and lifeline.socket.recv(1 << 16):
            pass
    lifeline.close()
    try:
        process.wait(1)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    runtime.claimed(folder)


_lifelines: "weakref.WeakSet[Lifeline]" = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked child that kept these open would hide its parent's death."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_close_in_child)
