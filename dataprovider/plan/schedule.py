"""Which positions of which pool make each batch. This needs only counts, so handles use it too."""

from abc import ABC, abstractmethod
from functools import lru_cache
from itertools import pairwise

from msgspec.structs import replace

from dataprovider.plan.chain import Chain, Series
from dataprovider.plan.dealing import Deal
from dataprovider.plan.passes import Strand
from dataprovider.plan.stream import Detour, Rules, Stream


class Schedule(ABC):
    """An epoch's length, and the part of the order that does not depend on weights."""

    def __init__(self, rules: Rules, stream: Stream) -> None:
        self.rules, self.stream = rules, stream
        self.epoch_rows = self._epoch_rows()
        self._split_epochs()

    def _split_epochs(self) -> None:
        stream = self.stream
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
        """The stream for all of `epoch`, less the parts of the detour that no longer matter."""

    @abstractmethod
    def changed(self, epoch: int, steps: int, world_size: int) -> Detour:
        """The detour of a job that goes on with `world_size` ranks or another batch size, after
        `steps` of `epoch`.
        """

    def _history(self, epoch: int, steps: int) -> tuple[tuple[int, int, int], ...]:
        detour, stream = self.stream.detour, self.stream
        before = detour.history if epoch == detour.epoch else ()
        return (*before, (stream.world_size, stream.batch_size, steps)) if steps else before


class Sampled(Schedule):
    """Under a sampler. Only an epoch's plan can tell its length, so `deal` and `length` cannot."""

    def _split_epochs(self) -> None:
        """There is nothing to work out here."""

    def at_start_of(self, epoch: int) -> Stream:
        return replace(self.stream, detour=Detour())

    def changed(self, epoch: int, steps: int, world_size: int) -> Detour:
        history = self._history(epoch, steps)
        return Detour(epoch, history) if history else Detour()


class Plain(Schedule):
    """No weights: an epoch is a stretch of the passes over one pool, and each rank owns a stretch
    of that.
    """

    def __init__(self, rules: Rules, stream: Stream) -> None:
        super().__init__(rules, stream)
        self._own = lru_cache(2)(self._stretch_of_rank)
        self._has_lanes = bool(rules.shuffle) and rules.is_windowed(stream.order_version)

    def _lanes(self, number: int) -> int:
        if not self._has_lanes:
            return 1
        return next(
            (lanes for last, lanes in self.stream.detour.lanes if number <= last),
            self.stream.world_size,
        )

    def _lane_changes(self, first: int, last: int) -> list[int]:
        """The passes from `first` to `last` after which the number of lanes changes, and `last`."""
        ends = sorted({number for number, _ in self.stream.detour.lanes if first <= number < last})
        return [
            *(number for number in ends if self._lanes(number) != self._lanes(number + 1)),
            last,
        ]

    def _epoch(self, epoch: int) -> list[Series]:
        """The epoch's positions, lane by lane.

        Each strand's step is the number of lanes of its pass.
        """
        size, start, stop = (
            self.rules.n_rows,
            epoch * self.epoch_rows,
            (epoch + 1) * self.epoch_rows,
        )
        if not self._has_lanes:
            return [Series(Strand(start, stop - start, 1))]
        first, last, series = start // size, (stop - 1) // size, []
        # The passes between two cuts are whole, and have the same lanes.
        cuts = sorted(
            {first, first + 1, last, *(number + 1 for number in self._lane_changes(first, last))}
        )
        for number, following in pairwise(cuts):
            lanes, origin = self._lanes(number), number * size
            begin, end = max(start, origin), min(stop, origin + size)
            for position in range(begin, min(end, begin + lanes)):
                strand = Strand(position, -(-(end - position) // lanes), lanes)
                series.append(
                    ((position - origin) % lanes, Series(strand, following - number, size))
                )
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
        lanes = tuple(
            entry
            for entry in detour.lanes
            if (entry[0] + 1) * self.rules.n_rows > epoch * self.epoch_rows
        )
        # A pass that starts afresh has no reason to keep old lanes.
        begun = lanes and epoch >= detour.epoch and epoch * self.epoch_rows % self.rules.n_rows
        return replace(
            self.stream, detour=replace(detour, history=(), lanes=lanes) if begun else Detour()
        )

    def changed(self, epoch: int, steps: int, world_size: int) -> Detour:
        history, size = self._history(epoch, steps), self.rules.n_rows
        start, stop = epoch * self.epoch_rows, (epoch + bool(history)) * self.epoch_rows
        begun = range(start // size, (stop - 1) // size + 1) if self._has_lanes else range(0)
        lanes = (
            tuple((n, self._lanes(n)) for n in self._lane_changes(begun[0], begun[-1]))
            if begun
            else ()
        )
        return Detour(epoch, history, lanes) if history or lanes else Detour()
