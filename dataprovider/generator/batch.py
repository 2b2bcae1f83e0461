"""A batch: a named tuple of arrays that can also be indexed by any field's name."""

from collections import namedtuple
from collections.abc import Callable, ItemsView, Iterable, KeysView
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from dataprovider.errors import nearest


class Batch(tuple[Any, ...]):
    """The fields in order. `batch["train/data"]` works for any name, and `batch.jets` for plain ones.

    It has a dict's `keys`, `items` and `in`, but iterating gives the arrays.
    """

    __slots__ = ()
    _names: dict[str, int]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._names:
                raise KeyError(f"The batch has no field {key!r}. {nearest(key, self._names)}")
            key = self._names[key]
        return tuple.__getitem__(self, key)

    def __contains__(self, key: object) -> bool:
        return key in self._names if isinstance(key, str) else tuple.__contains__(self, key)

    def keys(self) -> KeysView[str]:
        return self._names.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._asdict().items()

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._names, self, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return make_batch, (tuple(self._names), list(self))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@cache
def batch_maker(names: tuple[str, ...]) -> Callable[[Iterable[Any]], Batch]:
    """One class for each list of fields, since JAX compares types to decide whether to compile again."""
    members = {"__slots__": (), "__module__": __name__, "_names": {name: index for index, name in enumerate(names)}}
    named = namedtuple("Batch", names, rename=True)  # type: ignore[misc]
    members |= {name: getattr(named, name) for name in ("keys", "items") if name in names}  # a field comes first
    return partial(tuple.__new__, type("Batch", (Batch, named), members))


def make_batch(names: tuple[str, ...], arrays: list[Any]) -> Batch:
    return batch_maker(names)(arrays)
