"""Child processes that cannot outlive their parent."""

import ctypes
import fcntl
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
WARNING_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
"""A batch system sends these to every process of a job, so that the job can save its work before it
is killed.
"""


class Fork:
    """A child that runs `main`, with only the standard descriptors and those in `keep`.

    It leads a process group. That ends as a whole when the child is reaped, or when this process
    dies.
    """

    def __init__(self, main: Callable[[], object], keep: Collection[int | None]) -> None:
        parent = os.getpid()
        tie, self._tie = os.pipe()
        # Until the child has its own handlers, a signal meant for it would be reported to the
        # parent.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.pid = os.fork()
        if not self.pid:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            ignore_warning_signals()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if not self.pid:
            _run_child(main, {tie, *keep}, parent, tie)
        os.close(tie)

    def kill(self) -> None:
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)

    def reap(self, *, now: bool = False) -> int | None:
        """Its status, or None while it runs. With `now`, it is killed first."""
        if not (now or os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            return None
        self.kill()  # while it is not reaped, its number cannot mean another group
        os.close(self._tie)
        return os.waitpid(self.pid, 0)[1]


def _run_child(
    main: Callable[[], object], keep: Collection[int | None], parent: int, tie: int
) -> NoReturn:
    status = 1
    try:
        # Not a range up to the limit, which can be a billion.
        for fd in map(
            int, os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd")
        ):
            if fd > 2 and fd not in keep:
                with suppress(OSError):
                    os.close(fd)
        os.setpgid(0, 0)
        _end_group_with(tie)
        end_with(parent)
        main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        leave(status)


def _end_group_with(tie: int) -> None:
    """Have the system kill this process group as soon as the other end of a pipe is closed."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(tie, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(tie, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(tie, fcntl.F_SETFL, os.O_ASYNC)


def ignore_warning_signals() -> None:
    """In this process only. One that a user's code starts from it still obeys them."""
    own_pid = os.getpid()

    def on_signal(number: int, _: object) -> None:
        if os.getpid() != own_pid:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    for number in WARNING_SIGNALS:
        signal.signal(number, on_signal)
        signal.siginterrupt(number, False)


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
