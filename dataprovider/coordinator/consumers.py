"""The generators that are connected, and their messages."""

import logging
import time
from dataclasses import dataclass

import cloudpickle

from dataprovider.comm import control, messages
from dataprovider.comm.control import ServiceInfo
from dataprovider.comm.driver import CommDriver
from dataprovider.comm.messages import Advance, Attach, Seek
from dataprovider.coordinator.channels import Channels
from dataprovider.coordinator.listener import MALFORMED, Caller, Listener
from dataprovider.coordinator.sizing import check_batch
from dataprovider.errors import ConfigError, DataProviderError, ServiceError
from dataprovider.memory.buckets import geometry
from dataprovider.scheduler.scheduler import Scheduler
from dataprovider.workers.context import Segments

log = logging.getLogger("dataprovider")


@dataclass(eq=False)
class Consumer:
    """A connected generator, and the last that it said of its position."""

    caller: Caller
    pid: int
    stream_slot: int
    seek: Seek | None = None
    progress: Advance | None = None
    place: tuple[int, int] = (0, 0)


class Consumers:
    """Gives each generator a channel, and passes its messages to the scheduler. One that misbehaves is dropped."""

    def __init__(
        self,
        listener: Listener,
        channels: Channels,
        scheduler: Scheduler,
        info: ServiceInfo,
        driver: str | CommDriver,
        segments: Segments,
    ) -> None:
        self._listener, self._channels, self._scheduler, self._info = listener, channels, scheduler, info
        self._driver, self._segments = cloudpickle.dumps(driver), segments
        self.all: dict[int, Consumer] = {}
        self._peer_of: dict[Caller, int] = {}
        self.alone_since = time.monotonic()

    def admit(self, caller: Caller) -> None:
        assert caller.hello
        try:
            if (len(self.all) + 2) * self._info.n_buckets > (most := geometry(self._segments.buckets)[0]):
                raise OSError(f"they may have {most:,} buckets in all; lower n_buckets")
            side_line = self._listener.side_line(caller.hello.pid)
            peer = self._peer_of[caller] = self._channels.open(self.attend, can_wait=True)
        except Exception as error:
            caller.refuse(ServiceError(f"The coordinator cannot take another consumer: {error}."))
            return
        slots_in_use = {consumer.stream_slot for consumer in self.all.values()}
        stream_slot = min(set(range(len(slots_in_use) + 1)) - slots_in_use)
        self.all[peer] = Consumer(caller, caller.hello.pid, stream_slot)
        self._scheduler.positions.join(peer)
        welcome = control.Welcome(self._info, self._channels.name(peer), self._driver, stream_slot)
        segments = self._segments
        with side_line:
            caller.line.send(welcome, [segments.buckets, segments.overlays, segments.streams, side_line.fileno()])
        log.info("Process %d has connected.", caller.hello.pid)

    def attend(self, peer: int) -> None:
        if (consumer := self.all.get(peer)) is None:
            return
        try:
            while (data := self._channels.read(peer)) is not None:
                message = messages.from_generator(data)
                if isinstance(message, Advance):
                    self._scheduler.positions.advance(peer, message)
                    consumer.progress, consumer.place = message, (message.epoch, message.batch)
                elif isinstance(message, Seek):
                    if (
                        consumer.seek is None
                        or consumer.seek.cursor.stream.batch_size != message.cursor.stream.batch_size
                    ):
                        rules = self._info.rules
                        check_batch(
                            self._scheduler.sizing, message.cursor.stream.batch_size, rules.epoch_size or rules.n_rows
                        )
                    self._scheduler.seek(peer, message)
                    consumer.seek, consumer.place = message, (message.cursor.epoch, message.cursor.batch)
                elif isinstance(message, Attach):
                    self._channels.connected(peer)
                else:
                    self._scheduler.snapshots.ask(peer, message)
        except ConfigError as error:
            self.drop(consumer.caller, error)
        except MALFORMED as error:
            self.drop(consumer.caller, ServiceError(f"The coordinator could not understand a message: {error}"))

    def drop(self, caller: Caller, error: DataProviderError) -> None:
        """Serve a generator no more. It keeps its buckets until it hangs up, since it may still be reading them."""
        if not caller.refused and (peer := self._peer_of.get(caller)) is not None:
            log.info("Dropped process %d: %s", self.all[peer].pid, error)
            self._channels.close(peer)
            self._scheduler.positions.suspend(peer)
        caller.refuse(error)

    def depart(self, caller: Caller) -> None:
        if (peer := self._peer_of.pop(caller, None)) is not None:
            log.info("Process %d has left.", self.all.pop(peer).pid)
            self._channels.close(peer)
            self._scheduler.leave(peer)
            self.alone_since = time.monotonic()
