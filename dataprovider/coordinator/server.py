"""Joins the scheduler to the world: messages become events, and commands become messages."""

import gc
import math
import time

from dataprovider.catalog.catalog import Catalog
from dataprovider.comm import control, drivers, runtime
from dataprovider.comm.messages import Failure
from dataprovider.coordinator import sizing
from dataprovider.coordinator.channels import Channels
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.coordinator.consumers import Consumers
from dataprovider.coordinator.listener import Listener
from dataprovider.coordinator.loop import Line, Loop
from dataprovider.coordinator.recent import History
from dataprovider.coordinator.report import report
from dataprovider.coordinator.supervisor import Supervisor
from dataprovider.coordinator.writers import Writers
from dataprovider.errors import DataProviderError, ServiceError, combined
from dataprovider.memory import buckets, segment
from dataprovider.scheduler.cache_policy import CachePolicy
from dataprovider.scheduler.scheduler import Command, Discard, Place, Scheduler, Send, Settle
from dataprovider.workers.context import Context, Segments

LINGER_SECONDS = 60.0  # for which a service that was started on demand outlives its last consumer


class Server:
    """Owns the shared memory, the workers and the consumers of one provider, and turns the event loop for them."""

    def __init__(
        self,
        loop: Loop,
        listener: Listener,
        home: runtime.Home,
        config: CoordinatorConfig,
        catalog: Catalog,
        sources_fd: int,
        functions_fd: int,
        scratch_fd: int | None,
    ) -> None:
        self._loop, self._listener, self._config, self._started = loop, listener, config, time.monotonic()
        options = config.options
        config.check(catalog)
        sizes = sizing.size(config, catalog)
        self._segments = Segments(
            sources=sources_fd,
            functions=functions_fd,
            buckets=buckets.create_segment("buckets"),
            requests=buckets.create_segment("requests"),
            overlays=buckets.create_segment("overlays"),
            streams=buckets.create_segment("streams"),
            cache=segment.create("cache", sizes.cache.most),
            scratch=scratch_fd,
        )
        placement = catalog.placement
        cache_policy = CachePolicy(placement.blocks.sizes, placement.reachable, sizes) if sizes.cache.total else None
        self._scheduler = Scheduler(sizes, cache_policy, config.expects_company)
        self._scheduler.totals.add_traffic(catalog.scan_traffic)
        self._channels = Channels(loop, drivers.resolve(options.comm_driver), home)
        context = Context(catalog, self._segments, sizes.cache.most, options.open_disk_cache())
        self._supervisor = Supervisor(context, self._scheduler, self._channels)
        self._writers = Writers(context, config.writers_batches)
        self._catalog, self._history = catalog, History()
        self._warned = False
        self._stopping: list[Line] = []  # who waits for the writers to finish
        info = config.service_info(catalog, sizes.n_buckets)
        self._consumers = Consumers(
            listener, self._channels, self._scheduler, info, options.comm_driver, self._segments
        )
        self.admit, self.drop, self.depart = self._consumers.admit, self._consumers.drop, self._consumers.depart

    def start(self) -> None:
        """Return once every worker has loaded the user's code, so that what fails there fails the start."""
        gc.freeze()  # or the collector would write to the pages that the workers share
        self._loop.on_child = self._reap
        self._scheduler.pass_time(self._loop.now)
        self._supervisor.start()
        while not all(worker.started for worker in self._scheduler.tasks.workers.values()):
            self._turn()
        self._listener.open(self)
        for number in range(self._config.n_writers):
            self._writers.spawn(number)
        while self._writers.running.keys() - {each.pid for each in self._consumers.all.values() if each.seek}:
            self._turn()
        if self._writers.failures:
            raise combined(self._writers.failures)

    def end_when_idle(self) -> None:
        """For a service that was started on demand, whose jobs are about to be cancelled."""
        self._warned = True

    def _reap(self) -> None:
        self._supervisor.reap()
        self._writers.reap()

    def run(self) -> None:
        self._consumers.alone_since = time.monotonic()
        while not self._stopping or self._writers.running:
            idle = self._config.lifetime == "on demand" and not self._consumers.all
            left = self._consumers.alone_since + LINGER_SECONDS - time.monotonic()
            if idle and (left <= 0 or self._warned):
                return
            self._turn(left if idle else None)
        if self._writers.failures:
            failure = combined(self._writers.failures)
            for line in self._stopping:
                if line.open:
                    line.send(control.Refusal(Failure.of(failure).clipped()))

    def _turn(self, timeout: float | None = None) -> None:
        scheduler = self._scheduler
        if (deadline := scheduler.deadline()) is not None:
            timeout = min(deadline - self._loop.now, math.inf if timeout is None else timeout)
        callbacks = self._channels.rearm()
        callbacks += self._loop.wait(0 if callbacks else timeout, lazily=scheduler.is_waiting_for_readers)
        scheduler.pass_time(self._loop.now)
        for callback in callbacks:
            callback()
        for command in scheduler.commands():
            self._carry_out(command)
        self._history.note(time.monotonic(), scheduler.totals, self._consumers.all)

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Send):
            if self._channels.write(command.peer, command.message):
                return
            # Far fewer messages are ever under way than a channel holds, so this peer is dead or broken.
            if consumer := self._consumers.all.get(command.peer):
                self.drop(consumer.caller, ServiceError("This generator stopped reading its channel."))
            else:
                self._supervisor.kill(command.peer)
        elif isinstance(command, Place):
            self._supervisor.requests.read(command.bucket).addresses[:] = command.addresses
        elif isinstance(command, Settle):
            self._supervisor.requests.settle(*command)
        elif isinstance(command, Discard):
            buckets.discard(self._segments.buckets, command.bucket)
        else:
            self._supervisor.kill(command.peer)

    def answer(self, line: Line, request: control.Ask | control.Stop) -> None:
        if isinstance(request, control.Stop):
            self._stopping.append(line)
            return
        for peer in list(self._consumers.all):  # so that the report has what the asker has just said
            self._consumers.attend(peer)
        lately = self._history.lately(time.monotonic(), self._started, self._scheduler.totals, self._consumers.all)
        statistics = report(
            self._config,
            self._catalog,
            self._started,
            lately,
            self._scheduler,
            self._supervisor,
            self._writers,
            self._consumers,
        )
        line.send(control.Report(statistics))

    def close(self, reason: DataProviderError) -> None:
        self._writers.stop()
        self._supervisor.stop()
        for consumer in list(self._consumers.all.values()):
            self.drop(consumer.caller, reason)
            self._listener.attend(consumer.caller)  # it may have hung up already
        # A batch that is kept holds on to the whole segment, so empty what no generator can be reading.
        watcher = self._scheduler.watcher
        for number in [*watcher.spare, *(each.number for each in watcher.in_use.values() if not each.wanted)]:
            buckets.discard(self._segments.buckets, number)
