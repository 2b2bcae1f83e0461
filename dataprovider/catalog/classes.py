"""The classes of a provider: their indices and their weights."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from dataprovider.errors import ConfigError, nearest, some
from dataprovider.sources.labels import ClassName

T = TypeVar("T")

_MAX_CLASSES = 1 << 24


@dataclass(frozen=True)
class Classes:
    """A class has a *place* in `names`, and an index that batches show. Several places may share an index."""

    names: list[ClassName]  # that the data or the sources mention
    indices: list[int]
    by_index: list[ClassName | None]
    left_out: frozenset[ClassName] = frozenset()  # these are no classes, and their rows no samples
    absent: frozenset[ClassName] = frozenset()  # those of them that the data does not mention

    def match(self, given: Mapping[ClassName, T], option: str) -> dict[int, T]:
        """`given`, keyed by place in `names`. Classes that only `class_index_map` knows are left out."""
        known = [name for name in [*self.by_index, *self.left_out] if name is not None]
        return match_names(given, self.names, option, known)


def match_names(
    given: Mapping[ClassName, T], names: Sequence[ClassName], option: str, also_known: Iterable[ClassName]
) -> dict[int, T]:
    places, known = _lookup((name, place) for place, name in enumerate(names)), set(map(str, also_known))
    matched = {}
    for name, value in given.items():
        if (place := places.get(name, places.get(str(name)))) is not None:
            matched[place] = value
        elif str(name) not in known:
            raise ConfigError(f"{option} names {name!r}, which is not a class. {nearest(name, names)}")
    return matched


def find_classes(
    mentions: Sequence[tuple[Sequence[ClassName], bool]],
    index_map: Mapping[ClassName, int | None] | None,
    filtered_out: Collection[ClassName] = (),
) -> Classes:
    """Number the classes. `mentions` has each source's classes, and whether they come from labels.

    A label that is `filtered_out` of all rows is still a class, unless it could have no index.
    """
    labelled = {name for names, is_label in mentions if is_label for name in names}
    numbers = sorted(name for name in labelled if isinstance(name, int))
    strings = sorted(name for name in labelled if isinstance(name, str))
    mentioned = (name for names, is_label in mentions for name in (strings if is_label else names))
    names = list(dict.fromkeys([*numbers, *mentioned]))

    known = _lookup((index_map or {}).items())
    given = {name: known[key] for name in names if (key := name if name in known else str(name)) in known}
    explicit = {name: index for name, index in (index_map or {}).items() if index is not None}
    is_mapped = bool(explicit) or index_map == {}
    unfit = [name for name in names if name not in given] if is_mapped else [name for name in numbers if name < 0]
    too_large = [] if is_mapped else [name for name in numbers if name >= _MAX_CLASSES]
    left_out = {name for name, index in given.items() if index is None} | ({*unfit, *too_large} & set(filtered_out))
    names, numbers = [each for each in names if each not in left_out], [n for n in numbers if n not in left_out]
    if unfit := [name for name in unfit if name not in left_out]:
        raise _without_index(unfit, index_map if is_mapped else None)

    if is_mapped:
        indices = [given[name] or 0 for name in names]
    else:
        after = numbers[-1] + 1 if numbers else 0
        indices = [*numbers, *range(after, after + len(names) - len(numbers))]
    by_index = {index: name for name, index in reversed(list(explicit.items()))}
    by_index |= dict(reversed(list(zip(indices, names, strict=True))))
    count = max(by_index, default=-1) + 1
    if count > _MAX_CLASSES:
        raise ConfigError(
            f"The class index {count - 1:,} is beyond the limit of {_MAX_CLASSES:,} classes. Number the classes with "
            "class_index_map, or deliver the labels as a field."
        )
    in_order = [by_index.get(index, None if is_mapped or index in left_out else index) for index in range(count)]
    without_index = (index_map or {}).keys() - explicit.keys()
    absent = frozenset(name for name in without_index if str(name) not in map(str, left_out))
    return Classes(names, indices, in_order, frozenset(left_out | without_index), absent)


def _without_index(names: list[ClassName], index_map: Iterable[ClassName] | None) -> ConfigError:
    if index_map is not None:
        return ConfigError(
            f"class_index_map has no index for {some([repr(name) for name in names])}. An index of None leaves a "
            f"class out. {nearest(names[0], index_map)}"
        )
    return ConfigError(
        f"The label {names[0]} is negative, so it is no index. To leave its rows out, give class_index_map="
        f"{{{names[0]}: None}}. To keep them, give every class an index there."
    )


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


def _lookup(pairs: Iterable[tuple[ClassName, T]]) -> dict[ClassName, T]:
    """Also by the name as text, since the keys of a TOML table are always strings."""
    exact = dict(pairs)
    return {str(name): value for name, value in exact.items()} | exact
