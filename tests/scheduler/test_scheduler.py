"""The scheduler, driven through any order of deaths, joins and seeks by simulated workers and generators."""

import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dataprovider.comm.messages import Advance, Decode, Done, Plan, Seek, Working
from dataprovider.memory.requests import ReadRequest
from dataprovider.plan.stream import Stream
from dataprovider.scheduler.cache_policy import CachePolicy
from dataprovider.scheduler.positions import PATIENCE
from dataprovider.scheduler.scheduler import Discard, Kill, Place, Scheduler
from dataprovider.scheduler.sizing import CacheSizes, Sizing

LENGTH, BLOCK_ROWS = 7, np.array([3, 3, 1, 2, 3, 3, 2, 3])
choice = st.integers(0, 10)


@dataclass
class Generator:
    stream: Stream | None = None
    token: int = 0
    place: tuple = (0, 0)
    finished: int = 0
    inbox: deque = field(default_factory=deque)
    held: dict = field(default_factory=dict)  # bucket: what this generator wrote there


class Simulation:
    def __init__(self, n_buckets=4, multiplier=1, cache_rows=20):
        cache = CacheSizes(total=int(BLOCK_ROWS.sum()), working=8, usual=cache_rows, most=cache_rows)
        sizing = Sizing(
            n_readers=2,
            n_fillers=1,
            n_buckets=n_buckets,
            read_multiplier=multiplier,
            bucket_bytes=1,
            row_bytes=1,
            plain=True,
            cache=cache,
            worker_timeout=100,
        )
        self.scheduler = Scheduler(sizing, CachePolicy(BLOCK_ROWS, sizing), False)
        self.numbers, self.now, self.n_buckets = itertools.count(), 0.0, n_buckets
        self.tasks, self.generators, self.requests, self.memory = {}, {}, {}, {}
        self.cache = np.full(cache_rows, -1)
        self.reads = 0
        for role in ("filler", "reader", "reader"):
            self.spawn(role)

    def spawn(self, role):
        self.tasks[peer := next(self.numbers)] = deque()
        self.scheduler.worker_spawned(peer, role)
        self.scheduler.worker_started(peer)

    def step(self, seconds=0.0):
        self.now += seconds
        self.scheduler.pass_time(self.now)
        doomed = []
        for command in self.scheduler.commands():
            if isinstance(command, Place):
                self.requests[command.bucket].addresses[:] = command.addresses
            elif isinstance(command, Discard):
                self.memory[command.bucket] = None
            elif isinstance(command, Kill):
                doomed.append(command.peer)
            elif command.peer in self.tasks:
                self.tasks[command.peer].append(command.message)
            else:
                self.generators[command.peer].inbox.append(command.message)
        for peer in doomed:
            self.kill(peer)

    def kill(self, peer):
        """A dying worker leaves rubbish wherever its task let it write."""
        if tasks := self.tasks.pop(peer):
            if isinstance(tasks[0], Decode):
                for block, address in zip(tasks[0].blocks, tasks[0].addresses, strict=True):
                    self.cache[address : address + BLOCK_ROWS[block]] = -1
            else:
                self.memory[tasks[0].bucket] = None
                if getattr(tasks[0], "careful", False):
                    self.scheduler.working(peer, Working(tasks[0].span.count - 1, "rows"))
        role = self.scheduler.tasks.workers[peer].role
        self.scheduler.worker_reaped(peer, "died")
        self.spawn(role)
        self.step()

    def work(self, peer):
        task = self.tasks[peer].popleft()
        if isinstance(task, Plan):
            rng = np.random.default_rng([task.span.stream.seed, task.span.epoch, task.span.first])
            blocks, ahead = rng.choice(8, rng.integers(1, 6), replace=False), rng.choice(8, rng.integers(3))
            self.requests[task.bucket] = ReadRequest(blocks, blocks, blocks, blocks.copy(), ahead)
        elif isinstance(task, Decode):
            for block, address in zip(task.blocks, task.addresses, strict=True):
                assert address + BLOCK_ROWS[block] <= len(self.cache)
                self.cache[address : address + BLOCK_ROWS[block]] = block
        else:
            request = self.requests[task.bucket]
            for block, address in zip(request.blocks, request.addresses, strict=True):
                assert address < 0 or (self.cache[address : address + BLOCK_ROWS[block]] == block).all()
            self.memory[task.bucket] = task.span
            self.reads += 1
        self.scheduler.done(
            peer, Done(0.001, rows=1, good=getattr(task, "span", None) and task.span.count), self.requests.get
        )
        self.step()

    def work_off(self):
        while busy := [peer for peer, tasks in self.tasks.items() if tasks]:
            self.work(busy[0])

    def join(self, seed=0):
        self.generators[peer := next(self.numbers)] = Generator(Stream(seed, 1, 0, 1))
        self.scheduler.positions.join(peer)
        self.seek(peer, (0, 0))
        return peer

    def seek(self, peer, place):
        own = self.generators[peer]
        own.token, own.place, own.finished = own.token + 1, place, 0
        own.inbox.clear()
        self.scheduler.seek(peer, Seek(own.token, own.stream, *place, LENGTH, LENGTH, None, list(own.held)))
        self.step()

    def report(self, peer, waiting=False):
        own = self.generators[peer]
        self.scheduler.positions.advance(peer, Advance(own.finished, list(own.held), *own.place, 0, 0, 0, waiting))
        self.step()

    def take(self, peer, keep=False):
        """Consume a bucket if one is ready, checking that it holds the right batches."""
        own = self.generators[peer]
        if not own.inbox:
            self.report(peer, waiting=True)
            return False
        ready = own.inbox.popleft()
        epoch, batch = own.place
        assert ready.token == own.token and ready.first <= batch
        if ready.count:
            span = self.memory[ready.bucket]
            assert (span.stream, span.epoch, span.first) == (
                own.stream,
                epoch,
                ready.first,
            ) and span.count >= ready.count
        if ready.failure:
            self.seek(peer, own.place)
            return True
        assert batch < ready.first + ready.count <= LENGTH
        if ready.lent:
            self.memory[ready.bucket] = mark = object()
            if keep and len(own.held) < self.n_buckets // 2:
                own.held[ready.bucket] = mark
        own.place = (epoch + 1, 0) if ready.first + ready.count == LENGTH else (epoch, ready.first + ready.count)
        own.finished += 1
        self.report(peer)
        return True

    def take_eventually(self, peer):
        """With the other generators stalled."""
        deadline = self.now + 2 * PATIENCE
        while not self.take(peer):
            self.work_off()
            if not self.generators[peer].inbox:
                assert self.scheduler.deadline() <= deadline
                self.step(max(0, self.scheduler.deadline() - self.now) + 1e-6)

    def leave(self, peer):
        del self.generators[peer]
        self.scheduler.leave(peer)
        self.step()


class Machine(RuleBasedStateMachine):
    @initialize(n_buckets=st.integers(1, 4), multiplier=st.integers(1, 3), cache_rows=st.sampled_from([8, 16, 20]))
    def start(self, **sizes):
        self.sim = Simulation(**sizes)
        self.sim.join()

    def generator(self, pick):
        return list(self.sim.generators)[pick % len(self.sim.generators)]

    @precondition(lambda self: len(self.sim.generators) < 4)
    @rule(seed=st.integers(0, 1))
    def join(self, seed):
        self.sim.join(seed)

    @precondition(lambda self: len(self.sim.generators) > 1)
    @rule(pick=choice)
    def leave(self, pick):
        self.sim.leave(self.generator(pick))

    @rule(pick=choice, epoch=st.integers(0, 1), batch=st.integers(0, LENGTH - 1))
    def seek(self, pick, epoch, batch):
        self.sim.seek(self.generator(pick), (epoch, batch))

    @rule(picks=st.lists(choice, max_size=12))
    def work(self, picks):
        for pick in picks:
            if busy := [peer for peer, tasks in self.sim.tasks.items() if tasks]:
                self.sim.work(busy[pick % len(busy)])

    @rule(picks=st.lists(choice, min_size=1, max_size=8))
    def kill(self, picks):
        for pick in picks:
            self.sim.kill(list(self.sim.tasks)[pick % 3])

    @rule(pick=choice, keep=st.booleans())
    def take(self, pick, keep):
        self.sim.take(self.generator(pick), keep)

    @rule(pick=choice)
    def let_go(self, pick):
        self.sim.generators[self.generator(pick)].held.clear()

    @rule(seconds=st.sampled_from([0.05, 1, 3, 200]))
    def wait(self, seconds):
        self.sim.step(seconds)

    @rule(pick=choice)
    def there_is_always_progress(self, pick):
        self.sim.take_eventually(self.generator(pick))

    @invariant()
    def held_buckets_are_not_reused(self):
        for own in self.sim.generators.values():
            assert all(self.sim.memory[bucket] is mark for bucket, mark in own.held.items())

    def teardown(self):
        if sim := getattr(self, "sim", None):
            for peer in list(sim.generators):
                sim.leave(peer)
            sim.work_off()
            table = sim.scheduler.cache_policy.table
            assert not sim.scheduler.watcher.in_use and not table.pins.any()
            assert table.free.total + BLOCK_ROWS[table.address >= 0].sum() == table.capacity


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=200, stateful_step_count=60)


def test_a_slow_companion_costs_the_leader_a_bounded_time():
    sim = Simulation()
    fast, slow = sim.join(), sim.join()
    for _ in range(300):
        sim.work_off()
        if not sim.take(fast) and not any(sim.tasks.values()):
            sim.step(0.5)
            sim.take(slow)
    assert sim.now <= 2 * PATIENCE and sim.generators[fast].place > (30, 0)
    sim.take_eventually(slow)


def test_a_late_joiner_catches_up_and_then_shares():
    sim = Simulation()
    first = sim.join()
    for _ in range(10):
        sim.take_eventually(first)
    second = sim.join()
    while sim.generators[second].place < (50, 0):
        sim.work_off()
        sim.take(first)
        sim.take(second)
    assert sim.reads < 50 * LENGTH + 30
