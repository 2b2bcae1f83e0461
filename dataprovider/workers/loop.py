"""The life of a filler or a reader: take a task, answer it, and sleep until the next."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress

from dataprovider.comm import control, messages
from dataprovider.comm.driver import CommDriver
from dataprovider.comm.messages import Attach, Failure, Message, Task, Working
from dataprovider.errors import blame

Reply = Callable[[Message], object]
TaskHandler = Callable[[Task], None]


def run(start: Callable[[Reply], TaskHandler], driver: CommDriver, name: str, lifeline: socket.socket) -> None:
    """`start` prepares the worker. An error in it, or one that a task lets through, ends the whole provider."""
    try:
        channel = driver.open(name)

        def send(message: Message) -> None:
            channel.write(messages.encode(message))
            if isinstance(message, Working):
                channel.read()  # the coordinator's echo: a driver may still hold the message when the batch kills us

        work = start(send)
        send(Attach())
        poll = select.poll()
        for fd in (channel.fileno(), lifeline.fileno()):
            poll.register(fd, select.POLLIN)
        while True:
            while (data := channel.try_read()) is not None:
                work(messages.to_worker(data))
            if any(fd == lifeline.fileno() for fd, _ in poll.poll()):
                return
    except Exception as error:
        with suppress(OSError):
            lifeline.sendall(control.frame(control.Refusal(Failure.of(blame("A worker", error)).clipped())))
