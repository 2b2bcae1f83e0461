"""`handle.keras()`: what `fit`, `evaluate` and `predict` take."""

import threading
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from dataprovider.errors import ConfigError
from dataprovider.generator.batch import Batch
from dataprovider.integrations.keras_read_ahead import ReadAhead, variables_of_running_fit
from dataprovider.integrations.protocol import Handle

_PEEK = 3  # batches that Keras may take to build a model, before it starts again
_LOOKED_AT = 32  # batches of a process_function, to learn which of their axes vary


class KerasDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Within a Keras epoch, the index that is asked for is ignored, and the stream's next batch is given.

    The stream is shuffled already, and following Keras's own shuffle would turn every batch into a seek. Keras asks
    for `num_batches` whenever it starts a pass, which tells a new pass from one that `steps_per_epoch` only paused.
    TensorFlow reads ahead in a thread of its own, also during such a pause.
    """

    def __init__(self, handle: Handle, parts: tuple[Any, ...]) -> None:
        super().__init__()
        self._handle, self._parts = handle, parts
        self._within = self._ended = self._asked = self._trained = False
        self._start: tuple[dict[str, Any], int] | None = None  # of this pass: the state, and the batches yielded
        self._taken = 0
        self._pass_length = 0
        self._place = 0, 0  # where the last batch left the handle
        self._lock = threading.RLock()
        self._trainer: int | None = None  # the thread that begins and ends epochs
        self._read_ahead = ReadAhead(handle, self._lock, self._end_fit)
        self._fit_has_ended = False
        self._last_batch: tuple[Any, ...] = ()

    def __len__(self) -> int:
        with self._lock:
            self._follow_keras_shards()
            length, most = len(self._handle), self._handle._position.info.max_batches
        return length if most is None else min(length, most)

    @property
    def num_batches(self) -> int:
        """Keras gives each process its share of this number."""
        self._asked = True
        return len(self) * _keras_shard()[1]

    def _follow_keras_shards(self) -> None:
        """Keras would shard by the index, so the stream is sharded in its place."""
        position, shard = self._handle._position, _keras_shard()
        if shard[1] > 1 and not position.shard_was_given:
            position.find_shard()
            position.asks_launcher = False  # with model parallelism, several processes want the same rows
            position.move_to_shard(shard)

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._within, self._trainer = True, threading.get_ident()
            self._fit_has_ended = False
            fit = variables_of_running_fit()
            if self._read_ahead.begin_epoch(fit):
                self._start = None
            if fit.get("epoch"):
                self._catch_up(fit["epoch"] * (fit.get("steps_per_epoch") or len(self)))

    def _catch_up(self, n_batches: int) -> None:
        """A `fit` that resumes, as with `initial_epoch`, must not give an unused handle's first rows again."""
        position = self._handle._position
        if position.n_yielded or position.step_in_epoch != (0, 0):
            return
        epoch, batch = divmod(n_batches, len(self))
        self._handle.set_epoch(epoch)
        if batch:
            position.skip(batch)

    def on_epoch_end(self) -> None:
        # To give up a pass that only served to build the model, Keras asks for the length first.
        self._trained |= self._within and not self._asked
        self._within, self._ended = False, True

    def _end_fit(self) -> None:
        """Give back the batches that were read ahead, and that `fit` has stopped short of."""
        if n_unused := self._read_ahead.give_back():
            self._taken -= n_unused
            self._place = self._handle._position.step_in_epoch
        self._within = False
        self._trained = self._ended = self._fit_has_ended = True

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        with self._lock:
            is_reading_ahead = self._trainer not in (None, threading.get_ident())
            if is_reading_ahead and self._fit_has_ended:
                return self._last_batch  # TensorFlow's thread outlives `fit`. Nobody will get this.
            if self._within or is_reading_ahead:
                batch = self._next()
            elif index == 1 and self._asked and keras.config.backend() == "tensorflow":
                batch = self._unlike_the_first()
            else:
                batch = self._handle[index // _keras_shard()[1]]
            self._asked &= index == 0
            self._last_batch = tuple(_pick(batch, names) for names in self._parts)
            return self._last_batch

    def _unlike_the_first(self) -> Any:
        """TensorFlow fixes every axis on which the two batches that it looks at beforehand agree."""
        handle, info = self._handle, self._handle._position.info
        first = handle[0]
        if not isinstance(first, Batch | Mapping):
            return handle[1]
        unlike = first._asdict() if isinstance(first, Batch) else dict(first)
        is_plain = not info.processed and isinstance(first, Batch)
        if is_plain:
            for name, (_, shape) in info.fields.items():
                unlike[name] = np.pad(first[name], [(0, 0), *((0, int(length < 0)) for length in shape)])
        for other in map(handle.__getitem__, range(1, min(len(handle), _LOOKED_AT))) if not is_plain else ():
            unlike |= {name: other[name] for name in unlike if np.shape(other[name])[1:] != np.shape(first[name])[1:]}
        return unlike

    def _next(self) -> Any:
        position = self._handle._position
        if self._start is None or (self._ended and self._asked):
            self._begin_pass()
        self._ended = self._asked = False
        self._taken += 1
        with self._read_ahead.reading(ends_pass=self._taken == self._pass_length):
            for batch in self._handle.generate():
                self._place = position.step_in_epoch
                return batch
        raise ConfigError("Keras asked for a batch beyond max_batches. Leave that unset, and use steps_per_epoch.")

    def _begin_pass(self) -> None:
        handle, position = self._handle, self._handle._position
        untouched = self._start is not None and self._place == position.step_in_epoch
        complete = untouched and self._taken >= len(self)
        was_peek = untouched and self._taken <= _PEEK and not (self._trained and position.batches_left != 0)
        if self._start and was_peek and (not complete or position.batches_left == 0):
            handle.load_state_dict(self._start[0])
            position.n_yielded = self._start[1]
        elif position.under_way and not position.resumed and not complete:
            handle.set_epoch(position.epoch + 1)
        position.after_last_batch = False  # A pass of Keras cannot be empty.
        self._read_ahead.forget()
        self._pass_length = len(self)
        self._start, self._taken, self._trained = (position.save(), position.n_yielded), 0, False


def _keras_shard() -> tuple[int, int]:
    distribution = keras.distribution.distribution()
    if not getattr(distribution, "auto_shard_dataset", False) or not hasattr(distribution, "num_data_shards"):
        return 0, 1
    return distribution.data_shard_id, distribution.num_data_shards


def _pick(batch: Any, names: Any) -> Any:
    if isinstance(names, Mapping):
        return {key: _pick(batch, each) for key, each in names.items()}
    if isinstance(names, list | tuple):
        return tuple(_pick(batch, each) for each in names)
    try:
        return None if names is None else batch[names]
    except KeyError as error:
        raise ConfigError(f"keras(): {error.args[0]}") from None
