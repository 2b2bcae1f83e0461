"""A background writer: a consumer of the provider's own stream."""

import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from dataprovider.comm import control
from dataprovider.comm.messages import Failure
from dataprovider.errors import blame
from dataprovider.workers.context import Context


def run(context: Context, number: int, batches: Callable[[], Iterable[object]], lifeline: socket.socket) -> None:
    what = "A writer"
    try:
        writer = context.options.writers[number]
        what = f"The writer of {writer.path}"
        writer.check(stamp.path for part in context.catalog.fixed.parts for stamp in part.stamps)
        writer.write(batches())
    except (Exception, SystemExit) as error:
        with suppress(OSError):
            lifeline.sendall(control.frame(control.Refusal(Failure.of(blame(what, error)).clipped())))
