"""The generator handle: what a training loop iterates."""

import operator
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Self

import cloudpickle

from dataprovider.comm.statistics import Statistics
from dataprovider.config.options import whole
from dataprovider.errors import ConfigError
from dataprovider.generator import connection
from dataprovider.generator.batch import Batch
from dataprovider.generator.position import Cursor


class GeneratorHandle:
    """A cursor on a provider's stream. Use it from one thread at a time.

    A pickled handle, or one in a forked child, is an independent copy with the same position.
    """

    def __init__(self, cursor: Cursor, delivery_function: Callable[..., Any] | None) -> None:
        self._own_cursor, self._delivery = cursor, delivery_function

    @property
    def _cursor(self) -> Cursor:
        return self._own_cursor

    def _deliver(self, batch: Batch) -> Any:
        return batch if self._delivery is None else self._delivery(batch)

    def _take(self, cursor: Cursor) -> Any:
        batch = self._deliver(cursor.fetch())
        cursor.step()
        return batch

    def __iter__(self) -> Iterator[Any]:
        """One epoch: the next, also after a `break`, or the rest of one that was loaded."""
        _refuse_in_loader_worker()
        cursor = self._cursor
        if cursor.batch and not cursor.resumed and cursor.left != 0:
            cursor.start_epoch(cursor.epoch + 1)
        cursor.find_shard()
        epoch = cursor.epoch
        cursor.loop = loop = [epoch]
        try:
            while cursor.loop is loop and cursor.epoch == epoch and cursor.left != 0:
                if not cursor.has_next():
                    cursor.start_epoch(epoch + 1)
                    return
                yield self._take(cursor)
        finally:
            if cursor.loop is loop:
                cursor.loop = None

    def generate(self) -> Generator[Any, None, None]:
        """Batches from the current position on, across epochs. With `wrap_examples=False`, to the epoch's end."""
        _refuse_in_loader_worker()
        cursor = self._cursor
        cursor.find_shard()
        epoch, cursor.loop = cursor.epoch, None
        while cursor.left != 0 and (cursor.rules.wrap_examples or cursor.epoch == epoch):
            if cursor.has_next():
                yield self._take(cursor)
            else:
                cursor.start_epoch(cursor.epoch + 1)
                if not cursor.schedule.usual.batches(cursor.stream.rank):
                    return

    def __len__(self) -> int:
        """Batches in an epoch."""
        cursor = self._cursor
        cursor.look()
        return cursor.schedule.usual.batches(cursor.stream.rank)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        """Batch `index` of the current epoch. The position does not move."""
        _refuse_in_loader_worker()
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"There is no batch {index:,}: an epoch has {length:,}.")
        return self._deliver(self._cursor.fetch_at(self.epoch, index % length))

    @property
    def epoch(self) -> int:
        """The epoch of the loop that is running, or else that of the next batch."""
        cursor = self._cursor
        return cursor.loop[0] if cursor.loop else cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. For the epoch just loaded from a state, this does nothing."""
        cursor, epoch = self._cursor, whole("epoch", epoch, 0, 1 << 40)
        if not (cursor.resumed and epoch == cursor.epoch):
            cursor.start_epoch(epoch)
            cursor.loop = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as a small JSON-safe dict. One rank's serves every rank."""
        return self._cursor.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load(state)
        self._cursor.loop = None

    @property
    def files(self) -> list[str]:
        """The paths that `file_index` counts, with `path::group` for groups."""
        return list(self._cursor.facts.files)

    @property
    def classes(self) -> list[str | int | None]:
        """The classes in index order."""
        return list(self._cursor.facts.classes)

    @property
    def n_rows(self) -> int:
        """Rows in the data, after splits and filters."""
        self._cursor.look()
        return self._cursor.rules.n_rows

    def statistics(self) -> Statistics:
        """Rates and waits of the whole provider, and a sentence that names the bottleneck."""
        cursor = self._cursor
        cursor.feed.link.check()
        cursor.feed.report()
        return connection.ask(cursor.folder)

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
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._cursor.__getstate__(), cloudpickle.dumps(self._delivery))


def _restore(saved: dict[str, Any], delivery: bytes) -> GeneratorHandle:
    cursor = Cursor.__new__(Cursor)
    cursor.__setstate__(saved)
    return GeneratorHandle(cursor, cloudpickle.loads(delivery))


def _refuse_in_loader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise ConfigError(
            "A provider is being read inside a DataLoader worker, where every worker would repeat every batch. It has "
            "workers of its own: iterate provider.torch() directly, or give the DataLoader num_workers=0."
        )
