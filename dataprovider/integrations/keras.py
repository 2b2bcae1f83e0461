"""`handle.keras()`: what `fit`, `evaluate` and `predict` take."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from dataprovider.errors import ConfigError
from dataprovider.generator.batch import Batch
from dataprovider.integrations.keras_read_ahead import ReadAhead, variables_of_running_fit
from dataprovider.integrations.lengths import refuse_another_length
from dataprovider.integrations.protocol import Handle

_MAX_PEEK = 3  # Keras may take so many batches to build a model, and then start again.
_BATCHES_TO_COMPARE = 32  # of a `process_function`, to learn which of their axes vary


class _PassStart(NamedTuple):
    state: dict[str, Any]
    n_yielded: int


class KerasDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Gives Keras the stream's batches in order.

    Within a Keras epoch, the index that is asked for is ignored. The stream is shuffled already,
    and following Keras's own shuffle would turn every batch into a seek.

    A pass over the data is not the same as a Keras epoch, which `steps_per_epoch` may end in the
    middle of one. Keras asks for `num_batches` whenever it starts a pass, and that tells a new pass
    from one that was only paused. TensorFlow reads ahead in a thread of its own, also in a pause.

    Args:
        parts: The names of the fields in `x`, and perhaps in `y` and `sample_weight`.
    """

    def __init__(self, handle: Handle, parts: tuple[Any, ...]) -> None:
        super().__init__()
        self._handle = handle
        self._parts = parts
        self._lock = threading.RLock()
        self._read_ahead = ReadAhead(handle, self._lock, self._end_fit)
        self._training_thread: int | None = None  # the one that begins and ends epochs
        self._last_batch: tuple[Any, ...] = ()
        self._place = (0, 0)  # where the last batch has left the handle

        # What Keras has done lately
        self._is_in_epoch = False
        self._epoch_has_ended = False  # since the last batch
        self._length_was_asked = False  # since the last batch
        self._fit_has_ended = False

        # The current pass
        self._pass_start: _PassStart | None = None
        self._pass_length = 0
        self._n_taken = 0
        self._has_trained = False

    def __len__(self) -> int:
        with self._lock:
            self._follow_keras_shards()
            length = len(self._handle)
            max_batches = self._handle._position.info.max_batches
        if max_batches is None:
            return length
        return min(length, max_batches)

    @property
    def num_batches(self) -> int:
        """Keras gives each process its share of this number."""
        self._length_was_asked = True
        _, n_shards = _keras_shard()
        return len(self) * n_shards

    def _follow_keras_shards(self) -> None:
        """Keras would shard by the index, so the stream is sharded in its place."""
        position = self._handle._position
        shard, n_shards = _keras_shard()
        if n_shards > 1 and not position.shard_was_given:
            position.find_shard()
            # With model parallelism, several of the launcher's ranks want the same rows.
            position.asks_launcher = False
            position.move_to_shard((shard, n_shards))

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._is_in_epoch = True
            self._training_thread = threading.get_ident()
            self._fit_has_ended = False
            fit = variables_of_running_fit()
            if self._read_ahead.begin_epoch(fit):
                self._pass_start = None
            if fit.get("epoch"):
                self._catch_up(fit["epoch"] * (fit.get("steps_per_epoch") or len(self)))

    def _catch_up(self, n_batches: int) -> None:
        """Move an unused handle to where a `fit` resumes, as it does with `initial_epoch`."""
        position = self._handle._position
        if position.n_yielded or position.step_in_epoch != (0, 0):
            return
        epoch, batch = divmod(n_batches, len(self))
        self._handle.set_epoch(epoch)
        if batch:
            position.skip(batch)

    def on_epoch_end(self) -> None:
        # To give up a pass that only served to build the model, Keras asks for the length first.
        if self._is_in_epoch and not self._length_was_asked:
            self._has_trained = True
        self._is_in_epoch = False
        self._epoch_has_ended = True

    def _end_fit(self) -> None:
        """Give back the batches that were read ahead, and that `fit` has stopped short of."""
        if n_unused := self._read_ahead.give_back():
            self._n_taken -= n_unused
            self._place = self._handle._position.step_in_epoch
        self._is_in_epoch = False
        self._has_trained = True
        self._epoch_has_ended = True
        self._fit_has_ended = True

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        with self._lock:
            is_reading_ahead = self._training_thread not in (None, threading.get_ident())
            if is_reading_ahead and self._fit_has_ended:
                return self._last_batch  # TensorFlow's thread outlives `fit`. Nobody will get this.
            if self._is_in_epoch or is_reading_ahead:
                batch = self._next()
            elif index == 1 and self._length_was_asked and keras.config.backend() == "tensorflow":
                batch = self._unlike_the_first()
            else:
                _, n_shards = _keras_shard()
                batch = self._handle[index // n_shards]
            if index != 0:
                self._length_was_asked = False
            self._last_batch = tuple(_pick(batch, names) for names in self._parts)
            return self._last_batch

    def _unlike_the_first(self) -> Any:
        """Return a batch that differs from the first on every axis whose length may vary.

        TensorFlow looks at two batches beforehand, and fixes every axis on which they agree.
        """
        handle = self._handle
        info = handle._position.info
        first = handle[0]
        if not isinstance(first, Batch | Mapping):
            return handle[1]
        unlike = dict(first.items()) if isinstance(first, Mapping) else first._asdict()
        if isinstance(first, Batch) and not info.processed:
            for name, (_, row_shape) in info.fields.items():
                padding = [(0, 1 if length < 0 else 0) for length in row_shape]
                unlike[name] = np.pad(first[name], [(0, 0), *padding])
            return unlike

        # Only the batches themselves can tell what the user's functions return.
        for index in range(1, min(len(handle), _BATCHES_TO_COMPARE)):
            other = handle[index]
            for name in unlike:
                if np.shape(other[name])[1:] != np.shape(first[name])[1:]:
                    unlike[name] = other[name]
        return unlike

    def _next(self) -> Any:
        position = self._handle._position
        if self._pass_start is None or (self._epoch_has_ended and self._length_was_asked):
            self._begin_pass()
        self._epoch_has_ended = False
        self._length_was_asked = False
        self._n_taken += 1
        with self._read_ahead.reading(ends_pass=self._n_taken == self._pass_length):
            for batch in self._handle.generate():
                self._place = position.step_in_epoch
                return batch
        raise ConfigError(
            "Keras asked for a batch beyond max_batches. Leave that unset, and use steps_per_epoch."
        )

    def _begin_pass(self) -> None:
        """Go back if the last pass was only a peek, and to the next epoch if it was cut short."""
        handle = self._handle
        position = handle._position
        start = self._pass_start
        is_untouched = start is not None and self._place == position.step_in_epoch
        was_complete = is_untouched and self._n_taken >= self._pass_length
        is_used_up = position.batches_left == 0
        # A short pass was a peek unless it was trained on or covered the epoch. At `max_batches`,
        # going back is the only way to have any batches.
        was_short = is_untouched and self._n_taken <= _MAX_PEEK
        was_peek = was_short and (is_used_up or not (self._has_trained or was_complete))
        if start and was_peek:
            handle.load_state_dict(start.state)
            position.n_yielded = start.n_yielded
        elif position.under_way and not position.resumed and not was_complete:
            handle.set_epoch(position.epoch + 1)
        position.after_last_batch = False  # A pass of Keras cannot be empty.
        self._read_ahead.forget()
        self._pass_length = len(self)
        # A look at the second epoch finds most such samplers before any training.
        refuse_another_length(handle, max(1, position.epoch), "Keras")
        self._pass_start = _PassStart(position.save(), position.n_yielded)
        self._n_taken = 0
        self._has_trained = False


def _keras_shard() -> tuple[int, int]:
    """Return this process's shard of the data, and the number of shards, as Keras sees them."""
    distribution = keras.distribution.distribution()
    is_sharded = getattr(distribution, "auto_shard_dataset", False)
    if not is_sharded or not hasattr(distribution, "num_data_shards"):
        return 0, 1
    return distribution.data_shard_id, distribution.num_data_shards


def _pick(batch: Any, names: Any) -> Any:
    """Return the fields of a batch, nested in the same way as their names."""
    if names is None:
        return None
    if isinstance(names, Mapping):
        return {key: _pick(batch, inner) for key, inner in names.items()}
    if isinstance(names, list | tuple):
        return tuple(_pick(batch, inner) for inner in names)
    try:
        return batch[names]
    except KeyError as error:
        raise ConfigError(f"keras(): {error.args[0]}") from None
