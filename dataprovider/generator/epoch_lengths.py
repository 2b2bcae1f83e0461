"""How long an epoch is under a sampler. Only the provider can tell, so its answers are kept."""

from collections.abc import Callable

from msgspec.structs import replace

from dataprovider.generator.feed import ProviderFeed
from dataprovider.plan.stream import Detour, Stream

_KEPT_ANSWERS = 8
_EVERY_EPOCH = -1


class EpochLengths:
    """Asks a feed only for what it does not know yet. Asking makes that feed seek again."""

    def __init__(self) -> None:
        self._n_batches: dict[tuple[Stream, int], int] = {}  # of all ranks together

    def known(self, stream: Stream, epoch: int) -> int | None:
        """Return the batches of the stream's rank in what it has left of an epoch, if known."""
        shared = _for_all_ranks(stream, epoch)
        n_batches = self._n_batches.get((shared, epoch))
        if n_batches is None:
            n_batches = self._n_batches.get((shared, _EVERY_EPOCH))
        if n_batches is None:
            return None
        return len(range(stream.rank, n_batches, stream.world_size))

    def of_later_epochs(self, stream: Stream) -> int:
        """Return the batches of the stream's rank in every whole epoch, or 0 if they differ."""
        return self.known(replace(stream, detour=Detour()), _EVERY_EPOCH) or 0

    def find(self, stream: Stream, epoch: int, feed: Callable[[], ProviderFeed]) -> int:
        """Like `known`, but ask if need be."""
        if self.known(stream, epoch) is None:
            shared = _for_all_ranks(stream, epoch)
            n_batches, is_lasting = feed().count_batches(shared, epoch)
            if len(self._n_batches) >= _KEPT_ANSWERS:
                del self._n_batches[next(iter(self._n_batches))]
            is_whole = shared.detour == Detour()
            self._n_batches[shared, _EVERY_EPOCH if is_lasting and is_whole else epoch] = n_batches
        return self.known(stream, epoch) or 0


def _for_all_ranks(stream: Stream, epoch: int) -> Stream:
    detour = stream.detour if stream.detour.epoch == epoch else Detour()
    return replace(stream, rank=0, detour=detour)
