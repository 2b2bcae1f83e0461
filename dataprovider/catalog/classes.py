"""The classes of a provider, and their weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from dataprovider.errors import ConfigError, nearest, some
from dataprovider.samples.class_names import ClassName

T = TypeVar("T")


@dataclass(frozen=True)
class Classes:
    """A class has a *place* in `names`, and an index that batches show. Several places may share an index.

    The order of a weighted stream depends on the places, and never on the indices.
    """

    names: list[ClassName]  # that the rows or the sources mention
    indices: list[int]
    by_index: list[ClassName | None]
    left_out: frozenset[ClassName] = frozenset()  # these are no classes, and their rows no samples
    counts_by_place: bool = True  # whether the indices of all but integer labels just count the places

    def match(self, given: Mapping[ClassName, T], option: str) -> dict[int, T]:
        """`given`, keyed by place in `names`. Classes that only `class_index_map` knows are left out."""
        known = [name for name in [*self.by_index, *self.left_out] if name is not None]
        return match_names(given, self.names, option, known)


def match_names(
    given: Mapping[ClassName, T], names: Sequence[ClassName], option: str, also_known: Iterable[ClassName]
) -> dict[int, T]:
    places, known = lookup((name, place) for place, name in enumerate(names)), set(map(str, also_known))
    matched = {}
    for name, value in given.items():
        if (place := places.get(name, places.get(str(name)))) is not None:
            matched[place] = value
        elif str(name) not in known:
            raise ConfigError(f"{option} names {name!r}, which is not a class. {nearest(name, names)}")
    return matched


def weigh(classes: Classes, given: Mapping[ClassName, float] | Literal["balanced"], rows: Sequence[int]) -> list[float]:
    """The weight of each class. `rows` counts its rows after splits and filters."""
    if isinstance(given, str):
        return [float(count > 0) for count in rows]
    matched = classes.match(given, "class_weights")
    if missing := [repr(name) for place, name in enumerate(classes.names) if place not in matched and rows[place]]:
        raise ConfigError(f"class_weights has no weight for {some(missing)}. A weight of 0 leaves a class out.")
    weights = [matched.get(place, 0.0) for place in range(len(rows))]
    present = {str(name) for name in classes.names}
    if absent := [repr(name) for name, weight in given.items() if weight and str(name) not in present]:
        raise _no_rows(absent)
    if empty := [repr(name) for name, weight, n in zip(classes.names, weights, rows, strict=True) if weight and not n]:
        raise _no_rows(empty)
    return weights


def _no_rows(names: list[str]) -> ConfigError:
    return ConfigError(
        f"The class {some(names)} has a weight but no rows. Check its files, split, filter_function and "
        "class_index_map, or give it a weight of 0 in class_weights."
    )


def lookup(pairs: Iterable[tuple[ClassName, T]]) -> dict[ClassName, T]:
    """Also by the name as text, since the keys of a TOML table are always strings."""
    exact = dict(pairs)
    return {str(name): value for name, value in exact.items()} | exact
