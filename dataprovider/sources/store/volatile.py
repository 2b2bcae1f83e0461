"""A folder in memory that goes away with the process that made it, however that ends."""

import os
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

from dataprovider.sizes import GIB

_SHM = "/dev/shm"


class VolatileFolder:
    """A pickled copy names the same folder, and does not own it."""

    def __init__(self) -> None:
        # Containers often have a /dev/shm of 64 MB. The temporary folder's pages stay in memory while there is room.
        roomy = os.access(_SHM, os.W_OK) and shutil.disk_usage(_SHM).free >= GIB
        self.path = Path(tempfile.mkdtemp(prefix="dataprovider-store-", dir=_SHM if roomy else None))
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line; exec rm -rf -- "$0"', self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        weakref.finalize(self, _dismiss, janitor, os.getpid())


def _dismiss(janitor: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        janitor.communicate(b"\n")
    else:
        janitor.returncode = 0
