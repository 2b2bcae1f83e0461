"""Child processes that cannot outlive their parent."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def fork(main: Callable[[], object], keep: Collection[int | None]) -> int:
    """Run `main` in a child that has only the standard descriptors and those in `keep`."""
    parent = os.getpid()
    # Until the child has its own handlers, a signal meant for it would be reported to the parent.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pid = os.fork()
    if not pid:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pid:
        return pid
    status = 1
    try:
        bounds = [2, *sorted(fd for fd in keep if fd is not None), os.sysconf("SC_OPEN_MAX")]
        for low, high in pairwise(bounds):
            os.closerange(low + 1, high)
        os.setpgid(0, 0)
        end_with(parent)
        main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        leave(status)


def leave(status: int) -> NoReturn:
    """Exit without running the clean-up of objects that came from the parent."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


def end_with(parent: int) -> None:
    """Die when `parent` does, whatever this process is doing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    else:
        threading.Thread(target=_await_exit, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _await_exit(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait()
    os._exit(1)


def cause_of_death(status: int) -> str:
    """Words for a status from `os.waitpid`."""
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"
