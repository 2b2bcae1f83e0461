"""Scan the sources in a child, so that the coordinator never runs a user's code or opens a file."""

import gc
import os
import socket
import time
from collections.abc import Callable
from functools import partial

from dataprovider import machine, processes
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.scan import Scan
from dataprovider.comm import control
from dataprovider.comm.messages import Failure
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.coordinator.loop import Line, Loop
from dataprovider.coordinator.sizing import memory_share
from dataprovider.errors import WorkerError, blame
from dataprovider.files.resources import Resources
from dataprovider.memory import segment, shared_pickle
from dataprovider.workers.context import load

_PROGRESS_SECONDS = 0.1
_REMOTE_PROCESSES = 32  # they mostly wait, and HDF5 lets only one thread of each do so


def scan_in_child(
    loop: Loop,
    config: CoordinatorConfig,
    sources: int,
    filters: int,
    functions: int,
    scratch: int | None,
    tell: Callable[[control.Control], None],
) -> Catalog:
    options = config.options
    result = segment.create("catalog")
    ours, theirs = socket.socketpair()
    with theirs:
        main = partial(_scan, config, sources, filters, functions, scratch, result, theirs)
        child = processes.Fork(main, [sources, filters, functions, result, theirs.fileno(), scratch])

    def relay() -> None:
        try:
            for message in line.messages():
                tell(message)
        except EOFError:
            line.close()

    line = Line(loop, ours, relay)
    status, timeout, heard_at = None, options.worker_timeout, loop.now
    try:
        while (status := child.reap()) is None:
            callbacks = loop.wait(None if timeout is None else heard_at + timeout - loop.now)
            for callback in callbacks:
                heard_at = loop.now
                callback()
            if timeout is not None and loop.now >= heard_at + timeout:
                raise WorkerError(
                    f"The scan of the sources has made no progress for {timeout:g} s. If the storage, filter_function "
                    "or parse is that slow and does not hang, raise worker_timeout."
                )
    finally:
        if status is None:
            child.reap(now=True)
        line.close()
    if status:
        raise WorkerError(
            f"The process that scans the sources {processes.cause_of_death(status)}. Was it out of memory, or did "
            "filter_function crash?"
        )
    gc.disable()
    found = shared_pickle.unpack(result)
    gc.freeze()
    gc.enable()
    os.close(result)
    if isinstance(found, Failure):
        raise found.error()
    assert isinstance(found, Catalog)
    return found


def _scan(
    config: CoordinatorConfig,
    sources: int,
    filters: int,
    functions: int,
    scratch: int | None,
    result: int,
    line: socket.socket,
) -> None:
    told = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal told
        if time.monotonic() - told > _PROGRESS_SECONDS:
            told = time.monotonic()
            line.sendall(control.frame(control.Scanning(done, total)))

    gc.set_threshold(500_000)  # with many parts, collecting would take as long as the scan
    resources = Resources(scratch, (os.getppid(), ""), config.options.open_disk_cache())
    found: Catalog | Failure
    try:
        loaded = load(sources, "the sources")
        cpus = max(machine.cpus(), _REMOTE_PROCESSES * any(source._has_urls for source in loaded))
        scan = Scan(loaded, resources, cpus=cpus, progress=progress)
        found = scan.catalog(
            config.options,
            load(filters, "filter_function"),
            memory=memory_share(config),
            worker_init=lambda: load(functions, "the functions").worker_init_function,
        )
    except Exception as error:
        found = Failure.of(blame("Scanning the sources", error))
    shared_pickle.pack(result, found)
