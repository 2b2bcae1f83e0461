"""Joins the scheduler to the world: messages become events, and commands become messages."""

import gc
import time

import numpy as np

from dataprovider.catalog.catalog import Catalog
from dataprovider.comm import control, drivers
from dataprovider.comm.control import ServiceInfo
from dataprovider.comm.messages import Failure
from dataprovider.coordinator import sizing
from dataprovider.coordinator.channels import Channels
from dataprovider.coordinator.config import CoordinatorConfig
from dataprovider.coordinator.consumers import Consumers
from dataprovider.coordinator.listener import Listener
from dataprovider.coordinator.loop import Line, Loop
from dataprovider.coordinator.report import report
from dataprovider.coordinator.supervisor import Supervisor
from dataprovider.coordinator.writers import Writers
from dataprovider.errors import ConfigError, DataProviderError, ServiceError, combined
from dataprovider.memory import buckets, cache
from dataprovider.scheduler.cache_policy import CachePolicy
from dataprovider.scheduler.scheduler import Command, Discard, Place, Scheduler, Send
from dataprovider.workers.context import Context, Segments

LINGER_SECONDS = 60.0  # for which a service that was started on demand outlives its last consumer


class Server:
    def __init__(
        self,
        loop: Loop,
        listener: Listener,
        config: CoordinatorConfig,
        catalog: Catalog,
        sources_fd: int,
        functions_fd: int,
        scratch_fd: int | None,
    ) -> None:
        self._loop, self._listener, self._config, self._started = loop, listener, config, time.monotonic()
        options = config.options
        _check(config, catalog)
        sizes = sizing.size(options, catalog, config.processed, alone=config.name is not None or config.shard is None)
        self._segments = Segments(
            sources_fd,
            functions_fd,
            buckets.create_segment("buckets"),
            buckets.create_segment("requests"),
            cache.create_segment(catalog.cached, sizes.most_cache_rows),
            scratch_fd,
        )
        block_rows = np.diff(catalog.block_of.edges)[: catalog.n_cacheable]
        cache_policy = CachePolicy(block_rows, catalog.layout.stored, sizes) if catalog.n_cacheable else None
        company = config.name is not None or options.n_generators + config.n_writers > 1
        self._scheduler = Scheduler(sizes, cache_policy, company)
        self._channels = Channels(loop, drivers.resolve(options.comm_driver), config.folder)
        context = Context(options, catalog, self._segments, sizes.most_cache_rows)
        self._supervisor = Supervisor(context, self._scheduler, self._channels)
        self._writers = Writers(context, config.folder, config.writers_shard)
        self._stopping: list[Line] = []  # who waits for the writers to finish
        info = ServiceInfo(
            catalog.rules,
            catalog.identity(),
            [part.name for part in catalog.parts],
            catalog.classes.by_index,
            options.seed,
            options.batch_size,
            config.shard,
            options.max_batches,
            sizes.n_buckets,
            bool(catalog.live),
            company,
            config.summary,
            config.config,
            config.delivery,
        )
        self._consumers = Consumers(self._channels, self._scheduler, info, options.comm_driver, self._segments.buckets)
        self.admit, self.drop, self.depart = self._consumers.admit, self._consumers.drop, self._consumers.depart

    def start(self) -> None:
        """Return once every worker has loaded the user's code, so that what fails there fails the start."""
        gc.freeze()  # or the collector would write to the pages that the workers share
        self._loop.on_child = self._reap
        self._scheduler.pass_time(time.monotonic())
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

    def _reap(self) -> None:
        self._supervisor.reap()
        self._writers.reap()

    def run(self) -> None:
        self._consumers.alone_since = time.monotonic()
        while not self._stopping or self._writers.running:
            idle = self._config.life == "on demand" and not self._consumers.all
            ends_at = self._consumers.alone_since + LINGER_SECONDS if idle else None
            if ends_at is not None and time.monotonic() >= ends_at:
                return
            self._turn(ends_at)
        if self._writers.failures:
            failure = combined(self._writers.failures)
            for line in self._stopping:
                if line.open:
                    line.send(control.Refusal(Failure.of(failure).clipped()))

    def _turn(self, wake_at: float | None = None) -> None:
        scheduler = self._scheduler
        deadline = min((each for each in (wake_at, scheduler.deadline()) if each is not None), default=None)
        callbacks = self._channels.rearm()
        callbacks += self._loop.wait(0 if callbacks else None if deadline is None else deadline - time.monotonic())
        scheduler.pass_time(time.monotonic())
        for callback in callbacks:
            callback()
        for command in scheduler.commands():
            self._carry_out(command)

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
        statistics = report(
            self._config, self._started, self._scheduler, self._supervisor, self._writers, self._consumers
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


def _check(config: CoordinatorConfig, catalog: Catalog) -> None:
    options, rules = config.options, catalog.rules
    if not config.processed and (listed := [each.name for each in catalog.fields if each.ragged == "list"]):
        raise ConfigError(f"{listed[0]!r} has ragged='list', which needs a process_function to make arrays of it.")
    if not options.wrap_examples and not rules.weights and (options.epoch_size or 0) > rules.n_rows:
        raise ConfigError(
            f"epoch_size is {options.epoch_size:,}, but there are {rules.n_rows:,} rows, and wrap_examples=False "
            "forbids repeating them. Change one of the two."
        )
