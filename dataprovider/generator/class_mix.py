"""The classes as a handle shows them, and the weights that it is given."""

from typing import Any

from dataprovider import checks
from dataprovider.catalog.classes import Classes, weigh
from dataprovider.comm.control import ServiceInfo
from dataprovider.errors import ConfigError
from dataprovider.plan.stream import Rules


def counts(info: ServiceInfo, rules: Rules) -> dict[str | int, int]:
    """A class that no row has, but that has an index, counts 0."""
    mentioned = {
        name: (index, count) for (name, index), count in zip(info.class_places, rules.class_counts, strict=True)
    }
    known = set(map(str, mentioned))
    others = {
        name: (index, 0) for index, name in enumerate(info.classes) if name is not None and str(name) not in known
    }
    return {name: count for name, (_, count) in sorted((mentioned | others).items(), key=lambda pair: pair[1][0])}


def by_place(info: ServiceInfo, rules: Rules, given: Any) -> tuple[float, ...]:
    """Checked as the option `class_weights` is."""
    if not info.weights:
        raise ConfigError(
            "set_class_weights needs a provider that has class_weights, since only that keeps the classes apart. "
            "Start it with class_weights='balanced', or with weights of your own."
        )
    checked = checks.class_weights("class_weights", {} if given is None else given)
    names, indices = map(list, zip(*info.class_places, strict=True))
    return tuple(weigh(Classes(names, indices, info.classes, frozenset(info.left_out)), checked, rules.class_counts))
