"""A folder in memory that goes away with the process that made it, however that ends."""

import fcntl
import os
import shutil
import subprocess
import tempfile
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from dataprovider.sizes import GIB

_SHM = "/dev/shm"
_PREFIX = "dataprovider-store-"
_LOCKED = "locked"  # a file that says that the folder's lock can be trusted
# It outlasts the signals that cancel a job, and says when it is ready for them.
_JANITOR = 'trap "" TERM INT HUP QUIT USR1 USR2 XCPU; echo; read -r line; exec rm -rf -- "$0"'


class VolatileFolder:
    """A pickled copy names the same folder, and does not own it."""

    def __init__(self) -> None:
        # Containers often have a /dev/shm of 64 MB. The temporary folder's pages stay in memory
        # while there is room.
        roomy = os.access(_SHM, os.W_OK) and shutil.disk_usage(_SHM).free >= GIB
        parent = Path(_SHM if roomy else tempfile.gettempdir())
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the janitor inherits it
            (self.path / _LOCKED).touch()
            janitor = subprocess.Popen(
                ["/bin/sh", "-c", _JANITOR, self.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
            )
        finally:
            os.close(lock)
        assert janitor.stdout
        janitor.stdout.readline()
        weakref.finalize(self, _dismiss, janitor, os.getpid())


def _remove_abandoned(parent: Path) -> None:
    """This user's folders whose janitor was killed together with its job."""
    for mark in parent.glob(f"{_PREFIX}*/{_LOCKED}"):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(mark.parent, os.O_RDONLY | os.O_NOFOLLOW))
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(fd).st_uid == os.geteuid():
                shutil.rmtree(mark.parent)


def _dismiss(janitor: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        janitor.communicate(b"\n")
    else:
        janitor.returncode = 0
