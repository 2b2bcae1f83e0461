"""Which classes there are, and the index that batches show for each."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dataprovider.array_types import Mask
from dataprovider.catalog.classes import Classes, lookup
from dataprovider.errors import ConfigError, nearest, some
from dataprovider.options import Options
from dataprovider.samples.class_names import ClassName, look_of, whole_number
from dataprovider.samples.labels import MISSING, NoClass
from dataprovider.samples.part import Part
from dataprovider.sources.source import Source

_MAX_CLASSES = 1 << 24


def settle_spellings(parts: Sequence[Part], options: Options) -> None:
    """Rename labels, so that each class has one name in all parts."""
    labels_of_parts = [part.labels for part in parts if part.labels]
    new_names: dict[ClassName | NoClass, ClassName | NoClass] = {}
    if "" in (options.class_index_map or ()):
        new_names[MISSING] = ""
    if not options.gives_indices:
        names: set[ClassName] = set()
        for labels in labels_of_parts:
            names.update(name for name in labels.names if not isinstance(name, NoClass))
        new_names.update(_respelt_numbers(names).items())
    if new_names:
        for labels in labels_of_parts:
            labels.names = [new_names.get(name, name) for name in labels.names]


def _respelt_numbers(names: Collection[ClassName]) -> dict[ClassName, int]:
    """Where all labels are numbers, 7 in one file and "7" or "07" in another are one class."""
    spellings: dict[int, list[ClassName]] = {}
    for name in names:
        number = whole_number(name)
        if number is None:
            return {}
        spellings.setdefault(number, []).append(name)
    respelt: dict[ClassName, int] = {}
    for number, names_of_number in spellings.items():
        if len(names_of_number) > 1:
            respelt.update(dict.fromkeys(names_of_number, number))
    return respelt


@dataclass
class _Mentions:
    """The classes that the sources speak of."""

    # Integer labels come first. The rest are in order of first mention, with text labels sorted.
    names: list[ClassName]
    labels: set[ClassName]  # those that are labels or categories, and not only a `class_name`
    only_categories: set[ClassName]  # those that no row has
    without_samples: set[ClassName]  # those, and the ones that a filter has removed from all rows


def number_classes(
    sources: Sequence[Source], parts: Sequence[Part], filters: Mapping[int, Mask], options: Options
) -> Classes:
    """Find the classes and number them.

    A label that a filter removes from all rows is still a class, unless it could have no index.

    Args:
        filters: The rows that `filter_function` keeps, by the number of their part.
    """
    mentions = _mentions(sources, parts, filters)
    index_map = options.class_index_map or {}
    given = _given_indices(mentions, index_map)
    names = [name for name in mentions.names if given.get(name, 0) is not None]

    if options.gives_indices:
        index_of = {name: index for name, index in given.items() if index is not None}
        _refuse_unmapped([name for name in names if name not in index_of], mentions, index_map)
    else:
        _refuse_near_misses(
            index_map, [name for name in names if name not in given], mentions.names
        )
        _refuse_lookalikes(name for name in names if name not in mentions.without_samples)
        index_of = _natural_indices(names, mentions, options.shows_indices(sources))

    left_out = set(mentions.names) - index_of.keys()
    left_out |= {name for name, index in index_map.items() if index is None}
    placed = [name for name in names if name in index_of and name not in mentions.only_categories]
    indices = [index_of[name] for name in placed]
    by_index = _names_by_index(index_of, options, left_out)
    counts_by_place = indices == _counted(placed, mentions)
    return Classes(placed, indices, by_index, frozenset(left_out), counts_by_place)


def _mentions(
    sources: Sequence[Source], parts: Sequence[Part], filters: Mapping[int, Mask]
) -> _Mentions:
    in_rows: set[ClassName | NoClass] = set()
    in_samples: set[ClassName | NoClass] = set()
    categories: set[ClassName] = set()
    for number, part in enumerate(parts):
        if part.labels:
            in_rows.update(part.labels.names)
            if number in filters:
                in_samples.update(part.labels.among(filters[number]))
            else:
                in_samples.update(part.labels.names)
            categories.update(part.labels.categories)
    labels = categories | {name for name in in_rows if not isinstance(name, NoClass)}
    class_names = {source.class_name for source in sources}

    names: list[ClassName] = [*sorted(name for name in labels if isinstance(name, int))]
    text_labels = sorted(name for name in labels if isinstance(name, str))
    for source in sources:
        if source.class_name is not None:
            names.append(source.class_name)
        elif source.label is not None:
            names += text_labels
            text_labels = []
    return _Mentions(
        names=list(dict.fromkeys(names)),
        labels=labels,
        only_categories=categories - in_rows - class_names,
        without_samples=labels - in_samples - class_names,
    )


def _given_indices(
    mentions: _Mentions, index_map: Mapping[ClassName, int | None]
) -> dict[ClassName, int | None]:
    """Return what `index_map` says of each class. It may spell a number in another way."""
    known = lookup(index_map.items())
    indices_of_number: dict[int | None, set[int | None]] = {}
    for name, index in index_map.items():
        indices_of_number.setdefault(whole_number(name), set()).add(index)
    numbers = _numbers(mentions.names, mentions)

    given = {}
    for name in mentions.names:
        if name in known:
            given[name] = known[name]
        elif str(name) in known:
            given[name] = known[str(name)]
        elif name in numbers and len(indices_of_number.get(numbers[name], ())) == 1:
            (given[name],) = indices_of_number[numbers[name]]
    return given


def _numbers(names: Sequence[ClassName], mentions: _Mentions) -> dict[ClassName, int]:
    """Return the number of each class that counts as one."""
    numbers: dict[ClassName, int] = {name: name for name in names if isinstance(name, int)}
    texts = [name for name in names if isinstance(name, str)]
    text_labels = [name for name in texts if name in mentions.labels]
    return numbers | (_spelt_numbers(texts) or _spelt_numbers(text_labels))


def _natural_indices(
    names: Sequence[ClassName], mentions: _Mentions, are_shown: bool
) -> dict[ClassName, int]:
    """Numbers are their own index, and the other names count on from the largest of those."""
    numbers = _numbers(names, mentions)
    index_of = {}
    counted = [name for name in names if name not in numbers]
    for name, number in numbers.items():
        if 0 <= number < _MAX_CLASSES:
            index_of[name] = number
        elif not are_shown and not (isinstance(name, int) and name in mentions.labels):
            counted.append(name)  # No batch shows its index, so any will do.
        elif name not in mentions.without_samples:
            raise _no_index(name, number)

    first = max(index_of.values(), default=-1) + 1
    return index_of | {name: index for index, name in enumerate(counted, first)}


def _spelt_numbers(texts: Iterable[str]) -> dict[ClassName, int]:
    """Return each text's number if all are whole numbers. Very large ones are ids, so names."""
    numbers: dict[ClassName, int] = {}
    for text in texts:
        number = whole_number(text)
        if number is None or number >= _MAX_CLASSES:
            return {}
        numbers[text] = number
    return numbers


def _counted(names: Sequence[ClassName], mentions: _Mentions) -> list[int]:
    """Return the indices for which `Classes.counts_by_place` holds."""
    numbers = [name for name in names if isinstance(name, int) and name in mentions.labels]
    first = max(numbers, default=-1) + 1
    return [*numbers, *range(first, first + len(names) - len(numbers))]


def _names_by_index(
    index_of: Mapping[ClassName, int], options: Options, left_out: Collection[ClassName]
) -> list[ClassName | None]:
    """Return the name of each index. Where classes share an index, the first one names it."""
    name_of: dict[int, ClassName] = {}
    for name, index in [*index_of.items(), *(options.class_index_map or {}).items()]:
        if index is not None:
            name_of.setdefault(index, name)
    count = max(name_of, default=-1) + 1
    if count > _MAX_CLASSES:
        raise _no_index(count - 1, count - 1)

    # An integer below the largest is a class too, although nothing mentions it.
    by_index: list[ClassName | None] = [None] * count
    if not options.gives_indices:
        left_out_numbers = set(map(whole_number, left_out))
        by_index = [None if index in left_out_numbers else index for index in range(count)]
    for index, name in name_of.items():
        by_index[index] = name
    return by_index


def _no_index(name: ClassName, number: int) -> ConfigError:
    if number < 0:
        return ConfigError(
            f"The label {name!r} is negative, so it is no index. To leave its rows out, give "
            f"class_index_map={{{name!r}: None}}. To keep them, give every class an index there."
        )
    return ConfigError(
        f"The class index {number:,} is beyond the limit of {_MAX_CLASSES:,} classes. Number the "
        "classes with class_index_map, or deliver the labels as a field."
    )


def _refuse_unmapped(
    names: Iterable[ClassName], mentions: _Mentions, index_map: Iterable[ClassName]
) -> None:
    unmapped = [name for name in names if name not in mentions.without_samples]
    if unmapped:
        raise ConfigError(
            f"class_index_map has no index for {some([repr(name) for name in unmapped])}. An index "
            f"of None leaves a class out. {nearest(unmapped[0], index_map)}"
        )


def _refuse_lookalikes(names: Iterable[ClassName]) -> None:
    """Raise for names that look alike. They may be one class, or two, as Co and CO are."""
    first_of_look: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str):
            continue
        first = first_of_look.setdefault(look_of(name), name)
        if first != name:
            raise ConfigError(
                f"The classes {first!a} and {name!a} differ only by case, inner space or invisible "
                "characters, or by the form of their letters. Say what is meant with a "
                f"class_index_map of all classes: {{{first!a}: 0, {name!a}: 0, ...}} joins them, "
                f"and [{first!a}, {name!a}, ...] keeps them apart."
            )


def _refuse_near_misses(
    left_out: Iterable[ClassName], delivered: Sequence[ClassName], mentioned: Sequence[ClassName]
) -> None:
    """Refuse to leave out a class that no row has, if one that looks like it would be delivered."""
    present = set(map(str, mentioned))
    for absent in left_out:
        if str(absent) in present:
            continue
        for name in delivered:
            if look_of(name) == look_of(absent):
                raise ConfigError(
                    f"class_index_map leaves out {absent!a}, which no row has, so the rows of "
                    f"{name!a} would be delivered. Write {name!a} to leave those out."
                )
