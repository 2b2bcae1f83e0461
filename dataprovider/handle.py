"""What a training loop iterates.

A handle is the public face of a `Position`. `torch()` and `ray()` return views: other handles on
the same position, which deliver its batches in another way. The frameworks themselves are imported
only when they are used, by way of `integrations/`.
"""

import operator
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal, Self

import cloudpickle

from dataprovider import checks
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ConfigError
from dataprovider.generator import class_mix, display
from dataprovider.generator.batch import Batch
from dataprovider.generator.position import Loop, Position, Relay
from dataprovider.integrations.lightning import Sampler
from dataprovider.options import OPTIONS
from dataprovider.plan.state import BadRow
from dataprovider.samplers import BuiltInSampler

NOT_SET_YET = object()
"""Stands for an option of a provider whose `__init__` has not run, as a subclass's may not have."""

_MAX_EPOCH = 1 << 40


class GeneratorHandle:
    """A position on a provider's stream of batches. Use it from one thread at a time.

    A `DataProvider` is a handle, and `connect()` and `provider.generators` give others. A pickled
    handle, or one in a forked child, is an independent copy with the same position.

    Example:
        >>> source = dp.ArraySource({"x": range(6)})
        >>> with dp.DataProvider(source, batch_size=4, shuffle=False) as handle:
        ...     for batch in handle:  # one epoch
        ...         print(handle.epoch, batch.x)
        0 [0 1 2 3]
        0 [4 5]
    """

    batch_sampler: Any = None  # Lightning expects this of whatever has a `sampler`.

    def __init__(self, position: Position, delivery_function: Callable[..., Any] | None) -> None:
        self._own_position = position
        self._delivery_function = delivery_function

    # What a provider or a view does in its own way

    @property
    def _position(self) -> Position:
        return self._own_position

    _relay: Relay = None

    def _deliver(self, batch: Batch) -> Any:
        """Return what the user gets for a batch."""
        if self._delivery_function is None:
            return batch
        return self._delivery_function(batch)

    def _take(self, position: Position) -> Any:
        """Deliver the next batch. The position moves only if that succeeds."""
        delivered = self._deliver(position.fetch(self._relay))
        position.step()
        return delivered

    def _option_in_force(self, name: str) -> Any:
        return getattr(self._position.stream, name, None)

    # Batches

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch: the next, also after a `break`, or the rest of one that was loaded."""
        if _accelerate_is_running():
            from dataprovider.integrations.accelerate import as_running_loader

            return as_running_loader(self, self._one_epoch())
        return self._one_epoch()

    def _one_epoch(self) -> Generator[Any, None, None]:
        _refuse_in_loader_worker()
        position = self._position
        if not position.begin_loop():
            return
        cursor = position.cursor
        loop = Loop(cursor.epoch)
        position.loop = loop
        try:
            while position.loop is loop and cursor.epoch == loop.epoch:
                info = position.info
                if info.max_batches is not None and position.batches_left == 0:
                    return
                # The first test spares most batches a call.
                is_within_epoch = cursor.batch < cursor.length and not info.live
                if not is_within_epoch and not position.has_next():
                    position.start_epoch(loop.epoch + 1)
                    return
                yield self._take(position)
        finally:
            if position.loop is loop:
                position.loop = None

    def generate(self) -> Generator[Any, None, None]:
        """Yield batches from the current position on, across epochs.

        With `wrap_examples=False`, this stops at the end of the epoch.

        Example:
            >>> batches = provider.generate()
            >>> for step in range(1000):
            ...     batch = next(batches)
        """
        _refuse_in_loader_worker()
        position = self._position
        position.find_shard()
        position.loop = None
        first_epoch = position.epoch
        if position.after_last_batch:
            position.start_epoch(position.epoch)
            first_epoch -= 1  # That is the epoch which `set_epoch` has named.

        cursor = position.cursor
        while position.batches_left != 0:
            if cursor.epoch != first_epoch and not position.rules.wrap_examples:
                return
            if cursor.batch == 0:
                position.find_shard()
            if position.has_next():
                yield self._take(position)
            else:
                position.start_epoch(cursor.epoch + 1)
                position.refuse_empty_epoch(cursor.epoch - 1)
                if not position.whole_length(cursor.epoch - 1):
                    return

    def __len__(self) -> int:
        """Return the batches in the current epoch."""
        self._position.update_sizes()
        return self._position.whole_length(self.epoch)

    def __bool__(self) -> bool:
        return True  # Otherwise `if handle` would ask `__len__`, which starts a provider.

    def __getitem__(self, index: int) -> Any:
        """Return batch `index` of the current epoch. The position does not move."""
        _refuse_in_loader_worker()
        index = operator.index(index)
        length = len(self)
        if not -length <= index < length:
            raise IndexError(f"There is no batch {index:,}: an epoch has {length:,}.")
        return self._deliver(self._position.fetch_at(self.epoch, index % length, self._relay))

    # The position

    @property
    def epoch(self) -> int:
        """The epoch of the loop that is running, or else that of the next batch."""
        position = self._position
        if position.loop:
            return position.loop.epoch
        return position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Each loop is the next epoch even without this call.

        The epoch of a state that was just loaded is not begun again: the next loop is what is left
        of it. If the state was saved at that epoch's last batch, nothing is left.

        Args:
            epoch: Its number, counted from 0.

        Example:
            >>> provider.set_epoch(3)
            >>> provider.epoch
            3
        """
        epoch = checks.integer("epoch", epoch, 0, _MAX_EPOCH)
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch yielded, as a small dict that JSON can hold.

        One rank's state serves every rank.

        Example:
            >>> checkpoint = {"data": provider.state_dict()}
        """
        position = self._position
        if position.state_in_training is not None:
            return position.state_in_training()
        return position.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. The next loop is the rest of its epoch.

        Args:
            state: What `state_dict()` has returned, on this or any other rank.

        Example:
            >>> state = provider.state_dict()
            >>> provider.load_state_dict(state)
        """
        position = self._position
        position.load(state)
        position.loop = None
        position.after_last_batch = False
        position.state_in_training = None

    # The data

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
        """The rows in the data, after splits and filters."""
        self._position.update_sizes()
        return self._position.rules.n_rows

    @property
    def class_counts(self) -> dict[str | int, int]:
        """The rows of each class, after splits and filters, in index order."""
        position = self._position
        position.update_sizes()
        return class_mix.class_counts(position.info, position.rules)

    @property
    def bad_rows(self) -> list[BadRow]:
        """The rows that `max_bad_rows` has left out of this epoch so far, as (file, row, message).

        After an epoch, its rows stay listed until the next batch is yielded. `file` is one of
        `files`, and `row` is as in `file_index`.

        Example:
            >>> for file, row, message in provider.bad_rows:
            ...     print(f"Left out row {row} of {file}: {message}")
        """
        position = self._position
        if position.tally_in_training is not None:
            return position.tally_in_training().rows
        return position.tally.rows

    def set_class_weights(self, weights: Mapping[Any, float] | Literal["balanced"]) -> None:
        """Mix the classes in another way from the next batch on, for this handle alone.

        The provider must have `class_weights`, and all ranks must call this at the same step.

        Args:
            weights: As for the option `class_weights`.

        Example:
            >>> provider.set_class_weights({"cat": 3, "dog": 1})
        """
        position = self._position
        position.update_sizes()
        position.set_weights(class_mix.checked_weights(position.info, position.rules, weights))

    def statistics(self) -> Statistics:
        """Return the rates and waits of the whole provider. Any thread may ask.

        Example:
            >>> advice = provider.statistics().bottleneck  # a sentence that names the slow stage
        """
        return self._position.feed.statistics()

    # Frameworks

    def torch(self, device: Any = None) -> "GeneratorHandle":
        """Return a handle on the same position that yields tensors. Text passes through.

        Args:
            device: On the CPU, the tensors share the batch's memory. For any other device, the
                next batch is moved there while the current one is in use.

        Example:
            >>> for x, class_index in provider.torch("cuda"):  # doctest: +SKIP
            ...     loss = criterion(model(x), class_index)
        """
        return TorchHandle(self, device)

    def keras(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Return a dataset that Keras's `fit`, `evaluate` and `predict` take.

        Args:
            x: The model's inputs: the name of a field, or a list or dict of such names.
            y: The targets, likewise.
            sample_weight: The weights of the rows, likewise.

        Example:
            >>> model.fit(provider.keras("x", "class_index"), epochs=5)  # doctest: +SKIP
        """
        from dataprovider.integrations.keras import KerasDataset

        if sample_weight is not None:
            return KerasDataset(self, (x, y, sample_weight))
        if y is not None:
            return KerasDataset(self, (x, y))
        return KerasDataset(self, (x,))

    @property
    def sampler(self) -> Any:
        """Where trainers look for `set_epoch`."""
        return vars(self).get("sampler") or Sampler(self)

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """A safety net for a bare handle that is given to a DataLoader.

        `torch()` registers handles as iterable datasets. Without it, torch may be imported long
        after the handle was made, and the DataLoader's `isinstance`, which reads this attribute, is
        the only moment left. A DataLoader that indexed the handle would repeat one epoch for ever.
        """
        _register_as_iterable_dataset()
        return type(self)

    # As an object

    def close(self) -> None:
        """Detach from the provider. Batches stay valid, and so does `state_dict()`."""
        self._position.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to change an option, since the change would have no effect."""
        # The attribute `sampler` is not the option, but where trainers look for `set_epoch`.
        is_for_trainers = name == "sampler" and not isinstance(value, BuiltInSampler)
        if (name in OPTIONS or name == "sources") and not is_for_trainers:
            current = self._option_in_force(name)
            if current is not NOT_SET_YET and not _is_same_option(value, current):
                raise ConfigError(
                    f"{name} cannot be changed. "
                    "Make a new provider, and load this one's state_dict()."
                )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {display.as_text(self._position)}>"

    def _repr_html_(self) -> str | None:
        return display.as_html(repr(self), self._position)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._position.__getstate__(), cloudpickle.dumps(self._delivery_function))


class HandleView(GeneratorHandle):
    """A handle on the position of another one. Closing either closes both."""

    def __init__(self, handle: GeneratorHandle) -> None:
        self._handle = handle
        self._relay = handle._relay

    @property
    def _position(self) -> Position:
        return self._handle._position

    def _deliver(self, batch: Batch) -> Any:
        return self._handle._deliver(batch)

    def _option_in_force(self, name: str) -> Any:
        return self._handle._option_in_force(name)

    def _repr_html_(self) -> str | None:
        return self._handle._repr_html_()

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        self._handle.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._handle.__exit__(*details)


class TorchHandle(HandleView):
    """Yields tensors, and has the attributes that trainers expect of a DataLoader."""

    prefetch_factor = None  # Accelerate copies this into a DataLoader without workers.

    def __init__(self, handle: GeneratorHandle, device: Any) -> None:
        from dataprovider.integrations.torch import TensorDelivery

        super().__init__(handle)
        self._device = device
        self._tensors = TensorDelivery(handle._deliver, device)
        _register_as_iterable_dataset()

    def _deliver(self, batch: Batch) -> Any:
        return self._tensors.deliver(batch)

    def _take(self, position: Position) -> Any:
        return self._tensors.take(position, self._relay)

    def __iter__(self) -> Iterator[Any]:
        from dataprovider.integrations.transformers import with_exact_evaluation

        return with_exact_evaluation(self, super().__iter__())

    @property
    def dataset(self) -> Any:
        """An object whose `len` is the rows."""
        from dataprovider.integrations.loader_parts import Dataset

        return Dataset(self)

    @property
    def batch_sampler(self) -> Any:
        from dataprovider.integrations.loader_parts import BatchSampler

        return BatchSampler(self)

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch

    @property
    def batch_size(self) -> int:
        return self._position.stream.batch_size

    @batch_size.setter
    def batch_size(self, same: int) -> None:
        """Do nothing: `__setattr__` has refused any other value than the current one."""

    def torch(self, device: Any = None) -> GeneratorHandle:
        return self._handle.torch(device)

    def __repr__(self) -> str:
        argument = "" if self._device is None else repr(self._device)
        return f"{self._handle!r}.torch({argument})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchHandle, (self._handle, self._device)


def _is_same_option(value: Any, current: Any) -> bool:
    if value is current:
        return True
    if isinstance(value, list | tuple) and not value:
        return not current
    return (value == current) is True  # An array's `==` gives an array.


def _restore(members: dict[str, Any], delivery_function: bytes) -> GeneratorHandle:
    position = Position.__new__(Position)
    position.__setstate__(members)
    return GeneratorHandle(position, cloudpickle.loads(delivery_function))


# These look only at frameworks that the job has imported itself.


def _accelerate_is_running() -> bool:
    state = sys.modules.get("accelerate.state")
    is_initialized = getattr(state, "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def _register_as_iterable_dataset() -> None:
    iterable_dataset = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
    if iterable_dataset is not None:
        iterable_dataset.register(GeneratorHandle)


def _refuse_in_loader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise ConfigError(
            "A provider is being read inside a DataLoader worker, where every worker would repeat "
            "every batch. It has workers of its own: iterate provider.torch() directly, or give "
            "the DataLoader num_workers=0."
        )
