"""The coordinator process, from its start to its exit."""

import gc
import importlib
import io
import logging
import os
import resource
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dataprovider import processes
from dataprovider.comm import control, runtime
from dataprovider.comm.messages import Failure
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.coordinator.listener import Listener
from dataprovider.coordinator.loop import Line, Loop, Stopped
from dataprovider.coordinator.scan_process import scan_in_child
from dataprovider.coordinator.server import Server
from dataprovider.errors import DataProviderError, ServiceError, blame
from dataprovider.files import scratch
from dataprovider.memory import shared_pickle
from dataprovider.sizes import MIB
from dataprovider.text import printable

log = logging.getLogger("dataprovider")

_LOG_BYTES = MIB  # in the log file, and as many in the one before it
_MAX_DESCRIPTORS = 1 << 16


def main(owner_fd: int, config_fd: int, sources_fd: int, filters_fd: int, functions_fd: int) -> NoReturn:
    _prepare_process()
    for fd in (owner_fd, config_fd, sources_fd, filters_fd, functions_fd):
        os.set_inheritable(fd, False)
    loop, server, claimed, serving = Loop(), None, None, False

    def on_owner() -> None:
        try:
            for message in owner.messages():
                if server and isinstance(message, control.Stop):
                    server.answer(owner, message)
        except EOFError:
            if config.lifetime == "owned" or not serving:
                raise Stopped from None
            owner.close()

    def on_request_to_end() -> None:
        """A job's own provider ends with the job, and one on demand with its consumers. They may have more to read."""
        if config.lifetime == "on demand" and server:
            server.end_when_idle()
        elif config.lifetime != "on demand" and config.name:
            raise Stopped

    owner = Line(loop, socket.socket(fileno=owner_fd), on_owner)
    failure: DataProviderError | None = None
    try:
        config: CoordinatorConfig = shared_pickle.unpack(config_fd)
        listener = Listener(loop)
        home = runtime.Home(config.folder)
        if not home.claim(listener.listen):
            owner.send(control.Taken())
            raise Stopped
        claimed, loop.on_request_to_end = home, on_request_to_end
        _set_up_log(loop, runtime.log_file(config.folder) if config.name else None)
        scratch_fd = scratch.create()
        catalog = scan_in_child(loop, config, sources_fd, filters_fd, functions_fd, scratch_fd, owner.send)
        server = Server(loop, listener, home, config, catalog, sources_fd, functions_fd, scratch_fd)
        server.start()
        serving = True
        for text in [*catalog.warnings, f"Serving {catalog.n_rows} rows."]:
            log.info("%s", text)
        owner.send(control.Started(os.getpid(), catalog.warnings))
        server.run()
    except Stopped:
        pass
    except Exception as error:
        failure = blame("The coordinator", error)
    log.info("Stopping%s", f": {failure}" if failure else ".")
    try:
        if server:
            server.close(failure or ServiceError("The provider has been stopped."))
        if claimed:
            claimed.release()
        if owner.open:
            owner.send(control.Refusal(Failure.of(failure)) if failure else control.Ended())
            owner.drain(5)
    finally:
        processes.leave(int(failure is not None))


def _prepare_process() -> None:
    # Forking is safe here: the only other thread is ZeroMQ's, and no child touches what it owns.
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    for stream in (sys.stdout, sys.stderr):  # workers are ended by a signal, which would lose what they have printed
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        most = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    for module in ("dataprovider.formats.hdf5.format", "numpy.random"):
        importlib.import_module(module)  # once, for every child
    gc.freeze()
    gc.enable()


class _Printable(logging.Formatter):
    """No control character reaches the terminal that shows the log, and no printed line looks like an entry."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n\t").replace("\n", "\n    ")


def _set_up_log(loop: Loop, file: Path | None) -> None:
    """A provider warns on the job's terminal. A service logs to a file, along with whatever its workers print."""
    log.propagate = False
    if file is None:
        handler: logging.Handler = logging.StreamHandler()
        handler.setFormatter(_Printable("dataprovider: %(message)s"))
    else:
        from logging.handlers import RotatingFileHandler

        handler = RotatingFileHandler(file, maxBytes=_LOG_BYTES, backupCount=1, errors="backslashreplace")
        handler.setFormatter(_Printable("%(asctime)s %(message)s"))
        log.setLevel(logging.INFO)
        output, sink = os.pipe()
        for standard in (1, 2):
            os.dup2(sink, standard)
        os.close(sink)
        logging.raiseExceptions = False  # a complaint about a full disk would go into the pipe, and come back
        loop.watch(output, lambda: log.info("%s", os.read(output, 1 << 16).decode(errors="replace").rstrip()))
    log.addHandler(handler)
