"""Tells an error that some rows are to blame for from one that would strike any rows.

Only the first kind can make a bad row. An error counts as such if the place that raised it has said
so with `of_rows`, and if nothing that led to it is a failure of the machine or the network.
"""

import errno
import re
import socket
import sys
import traceback
from collections.abc import Callable, Iterator

from dataprovider.errors import DataProviderError, WorkerError, clipped, without_secrets
from dataprovider.files.remote.failures import status_of
from dataprovider.text import printable

_MESSAGE_CHARACTERS = 400

_NEVER_OF_ROWS = (
    MemoryError,
    SystemExit,
    ConnectionError,
    TimeoutError,
    socket.gaierror,
    socket.herror,
)

# An item's own file may be missing, or have an offset that leads nowhere. Any other error of the
# system, such as too many open files or a stale mount, says nothing about the row.
_ERRNOS_OF_ROWS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL, errno.ENAMETOOLONG)

# HDF5 and torch report a lack of memory in words alone.
_LACK_OF_MEMORY = re.compile("out of memory|allocate memory|memory allocation failed", re.I)


def is_fault_of_rows(error: DataProviderError) -> bool:
    """Return whether leaving some rows out could cure this error."""
    if not error._may_be_of_rows:
        return False
    for cause in _causes(error):
        if isinstance(cause, DataProviderError):
            if not cause._may_be_of_rows:
                return False
        elif _is_of_machine_or_network(cause):
            return False
    return True


def fault_of(attempt: Callable[[], object]) -> DataProviderError | None:
    """Make an attempt, and return its error if rows are to blame. Raise any other."""
    try:
        attempt()
    except DataProviderError as raised:
        error = raised
    else:
        return None
    if not is_fault_of_rows(error):
        raise error
    return error


def is_raised_by_user(error: BaseException) -> bool:
    """Return whether the `raise` of a caught error stands outside this package."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] != "dataprovider"


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the errors that have led to this one.

    Call this outside any `except` block of the package. With `n_readers=0`, the training job may be
    handling an error of its own, which Python also puts into the chain.
    """
    seen = {id(error), id(sys.exception())}
    waiting = [error]
    while waiting:
        effect = waiting.pop()
        for cause in (effect.__cause__, effect.__context__):
            if cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                waiting.append(cause)
                yield cause


def _is_of_machine_or_network(error: BaseException) -> bool:
    if isinstance(error, _NEVER_OF_ROWS):
        return True
    if isinstance(error, OSError) and error.errno in errno.errorcode:
        return error.errno not in _ERRNOS_OF_ROWS
    if isinstance(error, OSError | RuntimeError) and _LACK_OF_MEMORY.search(str(error)):
        return True
    return status_of(error) is not None  # A user's code has had a refusal from a server.


def in_one_line(error: DataProviderError) -> str:
    """Return an error's message without its traceback: printable, short and free of secrets."""
    first_line, _, rest = str(error).partition("\n")
    if isinstance(error, WorkerError) and error.__cause__ not in (None, error):
        culprit = first_line.rpartition(" raised ")[0]
        raised = "".join(traceback.format_exception_only(error.__cause__))
        text = f"{culprit} raised {raised}"
    else:
        last_line = rest.rpartition("\n")[2]
        text = f"{first_line} {last_line}"
    text = clipped(without_secrets(text.strip()), _MESSAGE_CHARACTERS)
    return clipped(printable(text), _MESSAGE_CHARACTERS)
