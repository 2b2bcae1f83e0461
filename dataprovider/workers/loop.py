"""The life of a filler or a reader: take a task, answer it, and sleep until the next."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress

from dataprovider.comm import control, messages
from dataprovider.comm.driver import CommDriver
from dataprovider.comm.messages import Attach, Failure, Message, Task, Working
from dataprovider.errors import DataProviderError, blame

Reply = Callable[[Message], object]
TaskHandler = Callable[[Task], None]


def run(
    make_worker: Callable[[Reply], TaskHandler],
    driver: CommDriver,
    channel_name: str,
    lifeline: socket.socket,
) -> None:
    """Serve tasks until the coordinator has gone.

    An error in `make_worker`, or one that a task lets through, ends the whole provider.
    """
    try:
        channel = driver.open(channel_name)

        def send(message: Message) -> None:
            channel.write(messages.encode(message))
            if isinstance(message, Working):
                # Wait for the coordinator's echo. Otherwise a driver might still hold the message
                # when the batch kills this process, and the error would name other rows.
                channel.read()

        handle_task = make_worker(send)
        send(Attach())
        poll = select.poll()
        poll.register(channel.fileno(), select.POLLIN)
        poll.register(lifeline.fileno(), select.POLLIN)
        while True:
            while (data := channel.try_read()) is not None:
                handle_task(messages.to_worker(data))
            readable = dict(poll.poll())
            if lifeline.fileno() in readable:  # Nothing is ever sent there, so it has closed.
                return
    except Exception as error:
        send_last_words(lifeline, blame("A worker", error))


def send_last_words(lifeline: socket.socket, error: DataProviderError) -> None:
    """Leave an error for the coordinator, which raises it once it has reaped this process."""
    with suppress(OSError):
        lifeline.sendall(control.frame(control.Refusal(Failure.of(error).clipped())))
