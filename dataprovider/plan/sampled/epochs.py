"""The plans of whole epochs, of which the latest are kept."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError
from dataprovider.plan.layout import Layout
from dataprovider.plan.permutation import derive
from dataprovider.plan.sampled import groups, lengths, mixed_groups, weights
from dataprovider.plan.sampled.dealing import BatchList, Job, dealt_by_lanes, evened
from dataprovider.plan.stream import Rules, Stream

OwnSampler = Callable[[int, int, int], tuple[Array, Rows | None]]
"""Takes a key, the epoch and the number of samples. It gives the samples of that epoch, and the
sizes of its batches if it has made those too."""

_KEPT_JOBS = 8  # A service may have consumers with other seeds and sizes.
_KEPT_EPOCHS = 3  # of each: one for ranks that lag, the present one and the next


class Plan(NamedTuple):
    """The batches of an epoch, or of its rest. Batch `i` goes to rank `i % world_size`."""

    samples: Array
    batches: BatchList


class Plans:
    """Works plans out, and keeps the latest.

    Args:
        keys: What the sampler needs of each sample: its weight, its group or its length.

    Attributes:
        own_sampler: Must be set if the user has one.
        background: If it is set, all plans are made there, and those of next epochs ahead of time.
    """

    own_sampler: OwnSampler | None = None
    background: Executor | None = None

    def __init__(self, layout: Layout, rules: Rules, keys: Callable[[], Array]) -> None:
        assert rules.sampling
        self._layout = layout
        self._rules = rules
        self._sampling = rules.sampling
        self._keys = keys
        self._kept: OrderedDict[tuple[int, ...], OrderedDict[int, Future[Plan]]] = OrderedDict()

    @property
    def all_are_equally_long(self) -> bool:
        """Whether every whole epoch is sure to have the same number of batches."""
        if self._rules.shuffle == "once":
            return True
        if self._sampling.kind == "own":
            return False
        return self._sampling.budget is None or not self._layout.windowed

    def of(self, stream: Stream, epoch: int) -> Plan:
        """Return the plan of what is left of an epoch after the stream's changes of size."""
        history = stream.detour.history if stream.detour.epoch == epoch else ()
        world_sizes = [*(world_size for world_size, _, _ in history), stream.world_size]
        whole = self._whole(stream, world_sizes[0], epoch).result()
        batches = whole.batches
        for (before, _, n_steps), now in zip(history, world_sizes[1:], strict=True):
            job = self._job(stream, now, epoch)
            try:
                batches = self._dealt_again(batches, before * n_steps, before, job)
            except ConfigError:
                raise ConfigError(
                    f"The rest of epoch {epoch} has too few rows to make the same number of "
                    f"batches on each of {now} ranks, and rows are never repeated as padding. "
                    f"Resume with world_size={before}, or call set_epoch({epoch + 1}) in place of "
                    "load_state_dict to leave the rest out."
                ) from None
        return Plan(whole.samples, batches)

    def prepare(self, stream: Stream, epoch: int) -> Plan | None:
        """Start on the plan of a whole epoch in any background, and return it if it is done."""
        if self.background is None:
            return None
        future = self._whole(stream, stream.world_size, epoch)
        if future.done() and future.exception() is None:
            return future.result()
        return None

    def _job(self, stream: Stream, world_size: int, epoch: int) -> Job:
        rules = self._rules
        key = derive(stream.seed, "sampler", 0 if rules.shuffle == "once" else epoch)
        return Job(key, stream.batch_size, world_size, rules.drop_last, rules.even_batches)

    def _whole(self, stream: Stream, world_size: int, epoch: int) -> Future[Plan]:
        if self._rules.shuffle == "once":
            epoch = 0
        sizes = (stream.seed, stream.batch_size, world_size)
        epochs = self._kept.setdefault(sizes, OrderedDict())
        _keep_latest(self._kept, sizes, _KEPT_JOBS)
        if epoch not in epochs:
            job = self._job(stream, world_size, epoch)
            future: Future[Plan] = Future()
            if self.background:
                future = self.background.submit(self._make, job, epoch)
            else:
                future.set_result(self._make(job, epoch))
            epochs[epoch] = future
        _keep_latest(epochs, epoch, _KEPT_EPOCHS if self.background else 1)
        return epochs[epoch]

    def _make(self, job: Job, epoch: int) -> Plan:
        sampling = self._sampling
        layout = self._layout
        if sampling.kind == "own":
            return self._of_own_sampler(job, epoch)
        if sampling.kind == "weighted":
            n_rows = self._rules.epoch_size or self._rules.n_rows
            return Plan(*weights.plan(self._totals, n_rows, layout, job))
        if sampling.kind == "group" and sampling.size:
            _check_groups_fill_a_batch(int(self._groups.max()) + 1, sampling.size, job.batch_size)
            return Plan(*mixed_groups.plan(self._groups, sampling.size, layout, job))
        if sampling.kind == "group":
            return Plan(*groups.plan(self._groups, layout, job))
        if sampling.budget:
            budget = sampling.budget
            return Plan(*lengths.plan_by_budget(self._bands, budget, sampling.is_sum, layout, job))
        return Plan(*lengths.plan(self._bands, layout, job))

    @cached_property
    def _totals(self) -> Rows:
        return weights.running_totals(self._keys())

    @cached_property
    def _groups(self) -> Array:
        return self._keys()

    @cached_property
    def _bands(self) -> lengths.Bands:
        return lengths.Bands.of(self._keys())

    def _of_own_sampler(self, job: Job, epoch: int) -> Plan:
        assert self.own_sampler
        samples, sizes = self.own_sampler(job.key, epoch, self._rules.n_rows)
        if sizes is None:
            return Plan(samples, evened(BatchList.of_one_size(len(samples), job), job))
        return Plan(samples, evened(BatchList.end_to_end(sizes), job))

    def _dealt_again(self, batches: BatchList, n_done: int, n_ranks: int, job: Job) -> BatchList:
        """Deal out what so many ranks have left of their batches."""
        left = np.arange(min(n_done, batches.n_batches), batches.n_batches)
        goes_by_lanes = self._layout.windowed and self._sampling.kind != "own"
        if goes_by_lanes:
            left = left[np.argsort(left % n_ranks, kind="stable")]
        if self._sampling.size and job.even_batches:
            # Half a batch would not have its K rows of P groups, so earlier batches come again.
            left = np.append(left, np.arange(-len(left) % job.world_size) % batches.n_batches)
        rest = evened(batches.at(left), job)
        if goes_by_lanes:
            return dealt_by_lanes(rest, job.world_size)
        return rest


def _check_groups_fill_a_batch(n_groups: int, size: int, batch_size: int) -> None:
    if batch_size % size:
        raise ConfigError(
            f"GroupSampler takes {size} rows of each group, so batch_size must be a multiple of "
            f"{size}, and not {batch_size}."
        )
    if n_groups < batch_size // size:
        raise ConfigError(
            f"A batch of {batch_size} takes {size} rows from each of {batch_size // size} "
            f"different groups, but there are only {n_groups}. Lower batch_size, or raise size."
        )


def _keep_latest(kept: OrderedDict, used: object, most: int) -> None:  # type: ignore[type-arg]
    kept.move_to_end(used)
    while len(kept) > most:
        kept.popitem(last=False)
