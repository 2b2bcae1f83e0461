"""Which positions of which pool make each batch. This needs only counts, so handles use it too."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.errors import ConfigError
from dataprovider.plan.chain import Chain, Series
from dataprovider.plan.dealing import Deal
from dataprovider.plan.mixing import Comb
from dataprovider.plan.passes import Strand
from dataprovider.plan.stream import Detour, Mix, Rules, Stream, drawn_classes


class Schedule(ABC):
    """An epoch's length, and the part of the order that does not depend on weights."""

    def __init__(self, rules: Rules, stream: Stream) -> None:
        self.rules, self.stream = rules, stream
        self.epoch_rows = self._epoch_rows()
        self.usual = self._deal(self.epoch_rows, stream.world_size, stream.batch_size)
        self._rest = self._deal(self._rows_left(), stream.world_size, stream.batch_size)

    def _epoch_rows(self) -> int:
        return self.rules.epoch_size or self.rules.n_rows

    def _rows_left(self) -> int:
        """Rows that the detour's epoch has still to deliver."""
        mix = self.stream.mix
        rows = mix.epoch_rows if mix and mix.epoch_rows else self.epoch_rows
        for world_size, batch_size, steps in self.stream.detour.history:
            deal = self._deal(rows, world_size, batch_size)
            rows -= sum(deal.taken(rank, steps) for rank in range(world_size))
        return rows

    def _deal(self, rows: int, world_size: int, batch_size: int) -> Deal:
        return Deal(rows, world_size, batch_size, self.rules.drop_last, self.rules.even_batches)

    def deal(self, epoch: int) -> Deal:
        return self._rest if epoch == self.stream.detour.epoch else self.usual

    def length(self, epoch: int) -> int:
        return self.deal(epoch).batches(self.stream.rank)

    @abstractmethod
    def at_start_of(self, epoch: int) -> Stream:
        """The stream for the whole of `epoch`, less the parts of the detour that no longer matter."""

    @abstractmethod
    def changed(self, epoch: int, steps: int) -> Detour:
        """The detour of a job that goes on with another world size or batch size, after `steps` of `epoch`."""

    def _history(self, epoch: int, steps: int) -> tuple[tuple[int, int, int], ...]:
        detour, stream = self.stream.detour, self.stream
        before = detour.history if epoch == detour.epoch else ()
        return (*before, (stream.world_size, stream.batch_size, steps)) if steps else before


class Plain(Schedule):
    """No weights: an epoch is a stretch of the passes over one pool, and each rank owns a stretch of that."""

    def __init__(self, rules: Rules, stream: Stream) -> None:
        super().__init__(rules, stream)
        self._own = lru_cache(2)(self._stretch_of_rank)

    def _lanes(self, number: int) -> int:
        if not (self.rules.windowed and self.rules.shuffle):
            return 1
        return next((lanes for last, lanes in self.stream.detour.lanes if number <= last), self.stream.world_size)

    def _lane_changes(self, first: int, last: int) -> list[int]:
        """The passes from `first` to `last` after which the number of lanes changes, and `last`."""
        ends = sorted({number for number, _ in self.stream.detour.lanes if first <= number < last})
        return [*(number for number in ends if self._lanes(number) != self._lanes(number + 1)), last]

    def _epoch(self, epoch: int) -> list[Series]:
        """The epoch's positions, lane by lane. Each strand's step is the number of lanes of its pass."""
        size, start, stop = self.rules.n_rows, epoch * self.epoch_rows, (epoch + 1) * self.epoch_rows
        if not (self.rules.windowed and self.rules.shuffle):
            return [Series(Strand(start, stop - start, 1))]
        first, last, series = start // size, (stop - 1) // size, []
        # The passes between two cuts are whole, and have the same lanes.
        cuts = sorted({first, first + 1, last, *(number + 1 for number in self._lane_changes(first, last))})
        for number, following in pairwise(cuts):
            lanes, origin = self._lanes(number), number * size
            begin, end = max(start, origin), min(stop, origin + size)
            for position in range(begin, min(end, begin + lanes)):
                strand = Strand(position, -(-(end - position) // lanes), lanes)
                series.append(((position - origin) % lanes, Series(strand, following - number, size)))
        return [each for _, each in sorted(series)]

    def _stretch_of_rank(self, epoch: int) -> Chain:
        chain, rows, detour = Chain(self._epoch(epoch)), self.epoch_rows, self.stream.detour
        for world_size, batch_size, steps in detour.history if epoch == detour.epoch else ():
            deal, left = self._deal(rows, world_size, batch_size), list[Series]()
            for rank in range(world_size):
                (start, length), taken = deal.share(rank), deal.taken(rank, steps)
                left += chain.cut(start + taken, length - taken)
                rows -= taken
            chain = Chain(left)
        return Chain(chain.cut(*self.deal(epoch).share(self.stream.rank)))

    def strands(self, epoch: int, first: int, count: int) -> list[Strand]:
        deal, rank = self.deal(epoch), self.stream.rank
        start = deal.taken(rank, first)
        series = self._own(epoch).cut(start, deal.taken(rank, first + count) - start)
        return [each.strand_at(index) for each in series for index in range(each.times)]

    def at_start_of(self, epoch: int) -> Stream:
        detour = self.stream.detour
        lanes = tuple(entry for entry in detour.lanes if (entry[0] + 1) * self.rules.n_rows > epoch * self.epoch_rows)
        # A pass that starts afresh has no reason to keep old lanes.
        begun = lanes and epoch >= detour.epoch and epoch * self.epoch_rows % self.rules.n_rows
        return replace(self.stream, detour=replace(detour, history=(), lanes=lanes) if begun else Detour())

    def changed(self, epoch: int, steps: int) -> Detour:
        history, size = self._history(epoch, steps), self.rules.n_rows
        start, stop = epoch * self.epoch_rows, (epoch + bool(history)) * self.epoch_rows
        begun = range(start // size, (stop - 1) // size + 1) if self.rules.windowed and self.rules.shuffle else range(0)
        lanes = tuple((n, self._lanes(n)) for n in self._lane_changes(begun[0], begun[-1])) if begun else ()
        return Detour(epoch, history, lanes) if history or lanes else Detour()


class Weighted(Schedule):
    """Each class is a pool of its own. In every step the ranks together take the next positions of each."""

    def __init__(self, rules: Rules, stream: Stream) -> None:
        if stream.mix:
            if not (drawn := drawn_classes(rules, stream.mix)):
                raise ConfigError("None of the classes that set_class_weights has given a weight has any rows now.")
            class_rows = tuple(rules.class_counts[place] for place in drawn)
            rules = replace(rules, weights=tuple(drawn.values()), class_rows=class_rows)
        self.weights = [Fraction(weight) for weight in rules.weights]
        self._comb = cache(lambda size: Comb(self.weights, size))
        super().__init__(rules, stream)
        if stream.mix:  # the comb turns on, or weights that change often would round the same classes down every time
            epoch = stream.detour.epoch
            turns = stream.detour.steps_before(epoch) + (epoch * self.usual.batches(0) if rules.wrap_examples else 0)
            self._comb = cache(lambda size: Comb(self.weights, size, turns))
        self._tail = lru_cache(2)(self._tail_sizes)
        self._origin = lru_cache(2)(self._start_of)

    def _epoch_rows(self) -> int:
        rows = super()._epoch_rows()
        if self.rules.wrap_examples:
            return rows
        world_size, batch_size, held = self.stream.world_size, self.stream.batch_size, np.array(self.rules.class_rows)
        low, high = 0, rows // (world_size * batch_size)
        while low < high:
            middle = (low + high + 1) // 2
            fits = (world_size * self._comb(batch_size).used(middle) <= held).all()
            low, high = (middle, high) if fits else (low, middle - 1)
        if self.rules.epoch_size and low == rows // (world_size * batch_size):
            deal = self._deal(rows, world_size, batch_size)
            if (self._used(deal, 0, 1, self._tail_sizes(deal)) <= held).all():
                return rows
        if not low:
            raise ConfigError(
                f"With wrap_examples=False, the classes ({', '.join(f'{n:,}' for n in held[:8])} rows) cannot fill one "
                f"batch of {batch_size:,} rows on each of {world_size} ranks at these weights. Lower batch_size, or "
                "set wrap_examples=True."
            )
        return low * world_size * batch_size

    def _rows_left(self) -> int:
        if self.rules.wrap_examples or (self.stream.mix and self.stream.mix.epoch_rows):
            return super()._rows_left()
        # The epoch's length depends on the batch size here. Whole steps keep the rest within what the classes hold.
        step = self.stream.world_size * self.stream.batch_size
        done = sum(world_size * batch_size * steps for world_size, batch_size, steps in self.stream.detour.history)
        return max(0, self.epoch_rows - done) // step * step if done else self.epoch_rows

    def _tail_sizes(self, deal: Deal) -> list[list[int]]:
        """Each rank's batch size in the steps, two at most, in which some batch is short."""
        ranks = range(deal.world_size)
        return [[deal.size(rank, step) for rank in ranks] for step in range(deal.full_steps, deal.batches(0))]

    def _used(self, deal: Deal, first: int, epochs: int, tail: list[list[int]]) -> Rows:
        """Rows of each class in `epochs` equal epochs. Each batch size has a comb of its own."""
        full = self._comb(deal.batch_size)
        used = deal.world_size * (full.used(first + epochs * deal.full_steps) - full.used(first))
        for sizes in tail:
            for size, ranks in Counter(sizes).items():
                used = used + ranks * self._comb(size).used(epochs)
        return used

    def total(self) -> Rows:
        """Rows of each class in an epoch that starts every class afresh."""
        return self._used(self.usual, 0, 1, self._tail(self.usual))

    def _start_of(self, epoch: int) -> tuple[Rows, int, int]:
        """Where `epoch` starts: each class's position, the number of its first full step, and that of its tail."""
        later = epoch - self.stream.detour.epoch if self.rules.wrap_examples else 0
        if not later:
            return np.zeros(len(self.weights), np.int64), 0, 0
        first, usual = self._rest, self.usual
        if first == usual:
            return self._used(usual, 0, later, self._tail(usual)), later * usual.full_steps, later
        used = self._used(first, 0, 1, self._tail(first))
        used = used + self._used(usual, first.full_steps, later - 1, self._tail(usual))
        return used, first.full_steps + (later - 1) * usual.full_steps, later - 1

    def draws(self, epoch: int, first: int, count: int) -> Iterator[tuple[Rows, Rows]]:
        """Pairs of (a position for each class, rows of each class in each of some batches).

        A class's rows lie at that position and at every `world_size`-th one after it. A batch of the tail may take
        several pairs to complete.
        """
        deal, rank, world_size = self.deal(epoch), self.stream.rank, self.stream.world_size
        origin, step, phase = self._origin(epoch)
        comb = self._comb(deal.batch_size)
        full = min(first, deal.full_steps)
        at = origin + world_size * (comb.used(step + full) - comb.used(step))
        if first < deal.full_steps:
            counts = comb.counts(step + first, min(count, deal.full_steps - first))
            yield at + (rank - at) % world_size, counts
            at = at + world_size * counts.sum(axis=0)
        for index, sizes in enumerate(self._tail(deal)[: max(0, first + count - deal.full_steps)]):
            by_size = {size: self._comb(size).counts(phase)[0] for size in set(sizes)}
            counts = np.array([by_size[size] for size in sizes])
            if deal.full_steps + index >= first:
                # What all ranks take stays in their lanes. The few odd rows follow, rank by rank.
                common = counts.min(axis=0)
                yield at + (rank - at) % world_size, common[None]
                odd = counts - common
                for extra in range(int(odd[rank].max())):
                    start = at + world_size * common + odd[:rank].sum(axis=0) + extra
                    yield start, (odd[rank] > extra).astype(np.int64)[None]
            at = at + counts.sum(axis=0)

    def at_start_of(self, epoch: int) -> Stream:
        detour = self.stream.detour
        if epoch < detour.epoch or not self.rules.wrap_examples:
            return replace(self.stream, detour=Detour(), mix=self.stream.mix and Mix(self.stream.mix.weights))
        return replace(self.stream, detour=replace(detour, history=())) if epoch == detour.epoch else self.stream

    def changed(self, epoch: int, steps: int) -> Detour:
        history = self._history(epoch, steps)
        if len(history) > 1 and history[-1][:2] == history[-2][:2]:  # so that new weights do not make it grow
            history = (*history[:-2], (*history[-1][:2], history[-2][2] + history[-1][2]))
        return Detour(epoch, history, (), self.stream.detour.restarts + 1) if epoch or history else Detour()

    def reweighed(self, epoch: int, steps: int, weights: tuple[float, ...]) -> Stream:
        """The stream that goes on with other weights after `steps` of `epoch`. That epoch keeps its length."""
        detour, epoch_rows = self.changed(epoch, steps), 0
        if detour.history and not self.rules.wrap_examples:
            earlier = sum(world_size * batch_size * n for world_size, batch_size, n in self._history(epoch, 0))
            epoch_rows = (self.stream.mix and self.stream.mix.epoch_rows) or earlier + self.deal(epoch).rows
        return replace(self.stream, detour=detour, mix=Mix(weights, epoch_rows))


def schedule_of(rules: Rules, stream: Stream) -> Schedule:
    return Weighted(rules, stream) if rules.weights else Plain(rules, stream)
