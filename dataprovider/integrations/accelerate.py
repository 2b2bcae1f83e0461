"""Hugging Face Accelerate. Its `prepare` passes a handle through, so the handle tells it of each loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.data_loader import IterableDatasetShard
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
    _refuse_prepared_dataloader(state.active_dataloader, handle)
    state._add_dataloader(loop := _Loop(handle._position))
    try:
        yield
    finally:
        GradientState()._remove_dataloader(loop)


def _refuse_prepared_dataloader(dataloader: Any, handle: GeneratorHandle) -> None:
    """Raise if `dataloader`, which Accelerate is running, has the handle for its dataset.

    Such a loader reads a batch ahead, sets the epoch back to 0 after a resume, and shards again.
    """
    dataset = getattr(dataloader, "dataset", None)
    if isinstance(dataset, IterableDatasetShard):
        dataset = dataset.dataset
    if dataset is not handle:
        return
    dataloader.end()  # Otherwise it would count as running, and the cure would be refused too.
    if dataloader.batch_size is None:
        raise ConfigError(
            "Accelerate has prepared a DataLoader around a provider. It would read ahead of a saved "
            "state, and shard the batches again, so rows would be lost. Leave the DataLoader out: "
            "loader = accelerator.prepare(provider.torch(accelerator.device))."
        )
    raise ConfigError(
        "A provider yields whole batches, and is being used as a dataset of samples, so its batches "
        "would be batched again. With Hugging Face's Trainer, make it the loader: "
        "trainer.get_train_dataloader = lambda: provider.torch(), and likewise "
        "trainer.get_eval_dataloader = lambda dataset: validation.torch(), or "
        "get_test_dataloader for predict. With Accelerate alone, leave the DataLoader out: "
        "accelerator.prepare(provider.torch(accelerator.device))."
    )
