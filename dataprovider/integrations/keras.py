"""`handle.keras()`: what `fit`, `evaluate` and `predict` take."""

from collections.abc import Mapping
from typing import Any

import keras

from dataprovider.errors import ConfigError
from dataprovider.generator.handle import GeneratorHandle

_PEEK = 3  # batches that Keras may take to build a model, before it starts again


class KerasDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Within a Keras epoch, the index that is asked for is ignored, and the stream's next batch is given.

    The stream is shuffled already, and following Keras's own shuffle would turn every batch into a seek. Keras asks
    for `num_batches` whenever it starts a pass, which tells a new pass from one that `steps_per_epoch` only paused.
    """

    def __init__(self, handle: GeneratorHandle, parts: tuple[Any, ...]) -> None:
        super().__init__()
        self._handle, self._parts = handle, parts
        self._within = self._ended = self._asked = False
        self._start: tuple[dict[str, Any], int] | None = None  # of this pass: the state, and the batches yielded
        self._taken = 0
        self._place = 0, 0  # where the last batch left the handle

    def __len__(self) -> int:
        length, most = len(self._handle), self._handle._position.info.max_batches
        return length if most is None else min(length, most)

    @property
    def num_batches(self) -> int:
        self._asked = True
        return len(self)

    def on_epoch_begin(self) -> None:
        self._within = True

    def on_epoch_end(self) -> None:
        self._within, self._ended = False, True

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        batch = self._next() if self._within else self._handle[index]
        return tuple(_pick(batch, names) for names in self._parts)

    def _next(self) -> Any:
        position = self._handle._position
        if self._start is None or (self._ended and self._asked):
            self._begin_pass()
        self._ended = self._asked = False
        self._taken += 1
        for batch in self._handle.generate():
            self._place = position.epoch, position.batch
            return batch
        raise ConfigError("Keras asked for a batch beyond max_batches. Leave that unset, and use steps_per_epoch.")

    def _begin_pass(self) -> None:
        handle, position = self._handle, self._handle._position
        untouched = self._start is not None and self._place == (position.epoch, position.batch)
        complete = untouched and self._taken >= len(self)
        if self._start and untouched and self._taken <= _PEEK and (not complete or position.left == 0):
            handle.load_state_dict(self._start[0])
            position.yielded = self._start[1]
        elif position.batch and not position.resumed and not complete:
            handle.set_epoch(position.epoch + 1)
        self._start, self._taken = (handle.state_dict(), position.yielded), 0


def _pick(batch: Any, names: Any) -> Any:
    if isinstance(names, Mapping):
        return {key: _pick(batch, each) for key, each in names.items()}
    if isinstance(names, list | tuple):
        return tuple(_pick(batch, each) for each in names)
    try:
        return None if names is None else batch[names]
    except KeyError as error:
        raise ConfigError(f"keras(): {error.args[0]}") from None
