"""Hugging Face Accelerate. Its `prepare` passes a handle through, so the handle tells it of each loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.state import GradientState

from dataprovider.errors import ConfigError
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.position import Position


class _Loop:
    """What `accumulate` and `gather_for_metrics` ask of the loader that is running."""

    remainder = 0  # no row is repeated as padding, so there is none to cut off

    def __init__(self, position: Position) -> None:
        self._position, self._epoch = position, position.epoch

    @property
    def end_of_dataloader(self) -> bool:
        return self._position.epoch != self._epoch or self._position.left == 0


@contextmanager
def running_loop(handle: GeneratorHandle) -> Iterator[None]:
    """While this lasts, gradients are synced on the epoch's last batch."""
    state = GradientState()
    dataset = getattr(state.active_dataloader, "dataset", None)
    if dataset is handle or (type(dataset).__name__ == "IterableDatasetShard" and vars(dataset)["dataset"] is handle):
        if handle._position.stream.world_size > 1:
            raise ConfigError(
                "Accelerate has prepared a DataLoader around a provider that is sharded already, and would lose rows "
                "by sharding it again. Leave the DataLoader out: prepare(provider.torch(accelerator.device))."
            )
        yield
        return
    state._add_dataloader(loop := _Loop(handle._position))
    try:
        yield
    finally:
        GradientState()._remove_dataloader(loop)
