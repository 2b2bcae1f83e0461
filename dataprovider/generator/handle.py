"""The generator handle: what a training loop iterates."""

import operator
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Self

import cloudpickle

from dataprovider import checks
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ConfigError
from dataprovider.generator import class_mix, display
from dataprovider.generator.batch import Batch
from dataprovider.generator.position import Position, Relay
from dataprovider.options import OPTIONS

UNKNOWN = object()
"""An option of a provider that has not been given its options yet."""


class GeneratorHandle:
    """A position on a provider's stream. Use it from one thread at a time.

    A pickled handle, or one in a forked child, is an independent copy with the same position.
    """

    batch_sampler: Any = None  # Lightning expects this of whatever has a `sampler`

    def __init__(self, position: Position, delivery_function: Callable[..., Any] | None) -> None:
        self._own_position = position
        self._delivery = delivery_function

    @property
    def _position(self) -> Position:
        return self._own_position

    @property
    def _relay(self) -> Relay:
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        """Options are fixed, and an assignment that looks like a change would be ignored."""
        if (
            name in (*OPTIONS, "sources")
            and (current := self._option_in_force(name)) is not UNKNOWN
            and not _same(value, current)
        ):
            raise ConfigError(f"{name} cannot be changed. Make a new provider, and load this one's state_dict().")
        super().__setattr__(name, value)

    def _option_in_force(self, name: str) -> Any:
        return getattr(self._position.stream, name, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """A DataLoader looks here to learn what it was given. It must iterate, or it would index epoch 0 for ever."""
        if (data := sys.modules.get("torch.utils.data")) and hasattr(data, "IterableDataset"):
            data.IterableDataset.register(GeneratorHandle)
        return type(self)

    def _deliver(self, batch: Batch) -> Any:
        return batch if self._delivery is None else self._delivery(batch)

    def _take(self, position: Position) -> Any:
        batch = self._deliver(position.fetch(self._relay))
        position.step()
        return batch

    def __iter__(self) -> Iterator[Any]:
        """One epoch: the next, also after a `break`, or the rest of one that was loaded."""
        _refuse_in_loader_worker()
        position = self._position
        if not position.begin_loop():
            return
        epoch = position.epoch
        position.loop = loop = [epoch]
        try:
            with _known_to_accelerate(self):
                while position.loop is loop and position.epoch == epoch and position.left != 0:
                    if not position.has_next():
                        position.start_epoch(epoch + 1)
                        return
                    yield self._take(position)
        finally:
            if position.loop is loop:
                position.loop = None

    def generate(self) -> Generator[Any, None, None]:
        """Batches from the current position on, across epochs. With `wrap_examples=False`, to the epoch's end."""
        _refuse_in_loader_worker()
        position = self._position
        position.find_shard()
        epoch, position.loop = position.epoch, None
        if position.after_last_batch:
            position.start_epoch(epoch)
            epoch -= 1
        while position.left != 0 and (position.rules.wrap_examples or position.epoch == epoch):
            if position.batch == 0:
                position.find_shard()
            if position.has_next():
                yield self._take(position)
            else:
                position.start_epoch(position.epoch + 1)
                if not position.schedule.usual.batches(position.stream.rank):
                    return

    def __len__(self) -> int:
        """Batches in an epoch."""
        position = self._position
        position.look()
        return position.schedule.usual.batches(position.stream.rank)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        """Batch `index` of the current epoch. The position does not move."""
        _refuse_in_loader_worker()
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"There is no batch {index:,}: an epoch has {length:,}.")
        return self._deliver(self._position.fetch_at(self.epoch, index % length, self._relay))

    @property
    def epoch(self) -> int:
        """The epoch of the loop that is running, or else that of the next batch."""
        position = self._position
        return position.loop[0] if position.loop else position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        The epoch of a state that was just loaded is not begun again: the next loop is what is left
        of it. If the state was saved at that epoch's last batch, nothing is left.
        """
        epoch = checks.integer("epoch", epoch, 0, 1 << 40)
        position = self._position
        position.state_in_training = None
        if position.resumed:
            # A state from an epoch's last batch stands at the start of the next epoch.
            position.after_last_batch = epoch == position.epoch - 1 and not position.under_way
            if position.after_last_batch or epoch == position.epoch:
                return
        position.start_epoch(epoch)
        position.loop = None

    @property
    def sampler(self) -> Any:
        """Where trainers look for `set_epoch`."""
        from dataprovider.integrations.sampler import Sampler

        return vars(self).get("sampler") or Sampler(self)

    @sampler.setter
    def sampler(self, own: Any) -> None:
        vars(self)["sampler"] = own

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as a small JSON-safe dict. One rank's serves every rank."""
        position = self._position
        if position.state_in_training is not None:
            return position.state_in_training()
        return position.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a position that `state_dict()` has returned, on this or any other rank."""
        position = self._position
        position.load(state)
        position.loop = None
        position.after_last_batch = False
        position.state_in_training = None

    @property
    def files(self) -> list[str]:
        """The paths that `file_index` counts, with `path::group` for groups."""
        return list(self._position.info.files)

    @property
    def classes(self) -> list[str | int | None]:
        """The classes in index order."""
        return list(self._position.info.classes)

    @property
    def n_rows(self) -> int:
        """Rows in the data, after splits and filters."""
        self._position.look()
        return self._position.rules.n_rows

    @property
    def class_counts(self) -> dict[str | int, int]:
        """The rows of each class, after splits and filters, in index order."""
        self._position.look()
        return class_mix.counts(self._position.info, self._position.rules)

    def set_class_weights(self, weights: Mapping[Any, float] | Literal["balanced"]) -> None:
        """A new mix from the next batch on, for this handle alone. All ranks must call it at the same step."""
        position = self._position
        position.look()
        position.reweigh(class_mix.by_place(position.info, position.rules, weights))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {display.place_of(self._position)}>"

    def _repr_html_(self) -> str | None:
        return display.as_html(repr(self), self._position)

    def statistics(self) -> Statistics:
        """Rates and waits of the whole provider, and a sentence that names the bottleneck."""
        return self._position.feed.statistics()

    def torch(self, device: Any = None) -> "GeneratorHandle":
        """The same handle, yielding tensors. Text passes through.

        On the CPU they share the batch's memory. For another `device`, the next batch is moved while this one is used.
        """
        from dataprovider.integrations.torch import TorchHandle

        return TorchHandle(self, device)

    def keras(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """What `model.fit`, `evaluate` and `predict` take. Each argument is a field name, or a list or dict."""
        from dataprovider.integrations.keras import KerasDataset

        return KerasDataset(self, (x, y, sample_weight)[: 3 if sample_weight is not None else 1 if y is None else 2])

    def close(self) -> None:
        """Detach. Batches stay valid, and so does `state_dict()`."""
        self._position.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._position.__getstate__(), cloudpickle.dumps(self._delivery))


def _same(value: Any, current: Any) -> bool:
    is_empty = isinstance(value, list | tuple) and not value
    return value is current or (not current if is_empty else isinstance(equal := value == current, bool) and equal)


def _restore(saved: dict[str, Any], delivery: bytes) -> GeneratorHandle:
    position = Position.__new__(Position)
    position.__setstate__(saved)
    return GeneratorHandle(position, cloudpickle.loads(delivery))


def _known_to_accelerate(handle: GeneratorHandle) -> AbstractContextManager[object]:
    if not getattr(sys.modules.get("accelerate.state"), "is_initialized", bool)():
        return nullcontext()
    from dataprovider.integrations.accelerate import running_loop

    return running_loop(handle)


def _refuse_in_loader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise ConfigError(
            "A provider is being read inside a DataLoader worker, where every worker would repeat every batch. It has "
            "workers of its own: iterate provider.torch() directly, or give the DataLoader num_workers=0."
        )
