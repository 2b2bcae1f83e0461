"""The classes of a provider: their indices and their weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from dataprovider.errors import ConfigError, nearest, some
from dataprovider.sources.labels import ClassName

T = TypeVar("T")

_MAX_CLASSES = 1 << 24


@dataclass(frozen=True)
class Classes:
    names: list[ClassName]  # that the data or the sources mention
    indices: list[int]  # of each; several names may share one
    by_index: list[ClassName | None]

    def match(self, given: Mapping[ClassName, T], option: str) -> dict[int, T]:
        """`given`, keyed by place in `names`. Classes that only `class_index_map` knows are left out."""
        places = _lookup((name, place) for place, name in enumerate(self.names))
        matched = {}
        for name, value in given.items():
            if (place := places.get(name, places.get(str(name)))) is not None:
                matched[place] = value
            elif str(name) not in {str(each) for each in self.by_index}:
                raise ConfigError(f"{option} names {name!r}, which is not a class. {nearest(name, self.names)}")
        return matched


def find_classes(
    mentions: Sequence[tuple[Sequence[ClassName], bool]], index_map: Mapping[ClassName, int] | None
) -> Classes:
    """Number the classes. `mentions` has each source's classes, and whether they come from labels."""
    labelled = {name for names, is_label in mentions if is_label for name in names}
    numbers = sorted(name for name in labelled if isinstance(name, int))
    strings = sorted(name for name in labelled if isinstance(name, str))
    mentioned = (name for names, is_label in mentions for name in (strings if is_label else names))
    names = list(dict.fromkeys([*numbers, *mentioned]))

    by_index: dict[int, ClassName] = {}
    if index_map is not None:
        known = _lookup(index_map.items())
        if missing := [name for name in names if name not in known and str(name) not in known]:
            raise ConfigError(
                f"class_index_map has no index for {some([repr(name) for name in missing])}. "
                f"{nearest(missing[0], index_map)}"
            )
        indices = [known[name if name in known else str(name)] for name in names]
        by_index = {index: name for name, index in reversed(list(index_map.items()))}
    elif numbers and numbers[0] < 0:
        example = {name: index for index, name in enumerate(numbers[:8])}
        raise ConfigError(f"The label {numbers[0]} is negative, so it is no index. Give class_index_map={example}.")
    else:
        after = numbers[-1] + 1 if numbers else 0
        indices = numbers + list(range(after, after + len(names) - len(numbers)))
    by_index |= dict(reversed(list(zip(indices, names, strict=True))))
    count = max(by_index, default=-1) + 1
    if count > _MAX_CLASSES:
        raise ConfigError(
            f"The class index {count - 1:,} is beyond the limit of {_MAX_CLASSES:,} classes. Number the classes with "
            "class_index_map, or deliver the labels as a field."
        )
    return Classes(
        names, indices, [by_index.get(index, index if index_map is None else None) for index in range(count)]
    )


def weigh(
    classes: Classes, given: Mapping[ClassName, float] | Literal["balanced"], before: Sequence[int], rows: Sequence[int]
) -> list[float]:
    """The weight of each class. `before` and `rows` count its rows before and after splits and filters."""
    if isinstance(given, str):
        weights = [float(count > 0) for count in before]
    else:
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
        f"The class {some(names)} has a weight but no rows. Check its files, split and filter_function, or give it a "
        "weight of 0 in class_weights."
    )


def _lookup(pairs: Iterable[tuple[ClassName, T]]) -> dict[ClassName, T]:
    """Also by the name as text, since the keys of a TOML table are always strings."""
    exact = dict(pairs)
    return {str(name): value for name, value in exact.items()} | exact
