"""The classes of a provider, and their weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from dataprovider.errors import ConfigError, nearest, some
from dataprovider.samples.class_names import ClassName

T = TypeVar("T")


@dataclass(frozen=True)
class Classes:
    """A class has a *place* in `names`, and an *index* that batches show.

    Several places may share an index. The order of a weighted stream depends on the places, and
    never on the indices.
    """

    names: list[ClassName]  # that the rows or the sources mention
    indices: list[int]  # by place
    by_index: list[ClassName | None]
    left_out: frozenset[ClassName] = frozenset()  # These are no classes, and their rows no samples.
    counts_by_place: bool = True  # The indices of all but integer labels just count the places.

    def match(self, given: Mapping[ClassName, T], option: str) -> dict[int, T]:
        """Key an option's values by place. Classes that only `class_index_map` knows drop out."""
        known = [name for name in [*self.by_index, *self.left_out] if name is not None]
        return match_names(given, self.names, option, known)


def match_names(
    given: Mapping[ClassName, T],
    names: Sequence[ClassName],
    option: str,
    also_known: Iterable[ClassName],
) -> dict[int, T]:
    """Key an option's values by their class's place in `names`.

    A name in `also_known` is passed over, and any other one is an error.
    """
    place_of = lookup((name, place) for place, name in enumerate(names))
    known_texts = set(map(str, also_known))
    matched = {}
    for name, value in given.items():
        place = place_of.get(name, place_of.get(str(name)))
        if place is not None:
            matched[place] = value
        elif str(name) not in known_texts:
            raise ConfigError(
                f"{option} names {name!r}, which is not a class. {nearest(name, names)}"
            )
    return matched


def weigh(
    classes: Classes,
    given: Mapping[ClassName, float] | Literal["balanced"],
    counts: Sequence[int],
) -> list[float]:
    """Return the weight of each class. `counts` has its rows after splits and filters."""
    if isinstance(given, str):
        return [float(count > 0) for count in counts]
    matched = classes.match(given, "class_weights")
    weights = []
    without_weight = []
    without_rows = []
    for place, (name, count) in enumerate(zip(classes.names, counts, strict=True)):
        weight = matched.get(place, 0.0)
        weights.append(weight)
        if count and place not in matched:
            without_weight.append(repr(name))
        if weight and not count:
            without_rows.append(repr(name))
    if without_weight:
        hint = "A weight of 0 leaves a class out."
        raise ConfigError(f"class_weights has no weight for {some(without_weight)}. {hint}")

    in_data = {str(name) for name in classes.names}
    not_in_data = [
        repr(name) for name, weight in given.items() if weight and str(name) not in in_data
    ]
    if not_in_data or without_rows:
        raise _no_rows(not_in_data or without_rows)
    return weights


def _no_rows(names: list[str]) -> ConfigError:
    return ConfigError(
        f"The class {some(names)} has a weight but no rows. Check its files, split, "
        "filter_function and class_index_map, or give it a weight of 0 in class_weights."
    )


def lookup(pairs: Iterable[tuple[ClassName, T]]) -> dict[ClassName, T]:
    """Return a dict that also has each name as text, since a TOML table's keys are strings."""
    exact = dict(pairs)
    return {str(name): value for name, value in exact.items()} | exact
