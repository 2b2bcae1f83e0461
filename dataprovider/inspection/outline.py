"""The names in a file, with like groups and datasets summed up by a glob."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dataprovider.errors import DataError
from dataprovider.files.paths import natural
from dataprovider.formats.format import Format
from dataprovider.formats.reads import READ_ERRORS

Tree = dict[str, "Tree"]  # a dataset is an empty one

MANY = 16  # so many names of one form are a family
# datasets with names of their own in one group; beyond this, the names are taken for keys
_MOST_COLUMNS = 1000
_MOST_FORMS = 8


def tree_of(format: Format, path: str) -> Tree:
    """Also the names of soft and external links, and of links that are broken."""
    tree = Tree()
    try:
        for name in format.open(path).all_names():
            branch = tree
            for step in name.split("/"):
                branch = branch.setdefault(step, {})
    except READ_ERRORS as error:
        raise DataError(f"{path} cannot be listed: {format.explain(error)}") from None
    return tree


def leaves(tree: Tree, prefix: str = "") -> Iterator[str]:
    for name in sorted(tree, key=natural):
        yield from leaves(tree[name], f"{prefix}{name}/") if tree[name] else [prefix + name]


def summary(tree: Tree) -> dict[str, list[str]]:
    """For each plain name or glob, the datasets that it stands for."""
    return dict(sorted(_summed_up("", [("", tree)]), key=lambda pair: natural(pair[0])))


def _summed_up(prefix: str, alike: list[tuple[str, Tree]]) -> Iterator[tuple[str, list[str]]]:
    groups, datasets = (
        defaultdict[str, list[tuple[str, Tree]]](list),
        defaultdict[str, list[str]](list),
    )
    for place, tree in alike:
        for name, branch in tree.items():
            if branch:
                groups[name].append((f"{place}{name}/", branch))
            else:
                datasets[name].append(place + name)
    for form, names in families(list(groups), most_others=MANY).items():
        yield from _summed_up(f"{prefix}{form}/", [each for name in names for each in groups[name]])
    for form, names in families(list(datasets), most_others=_MOST_COLUMNS).items():
        yield prefix + form, [each for name in names for each in datasets[name]]


def families(names: Sequence[str], most_others: int = _MOST_COLUMNS) -> dict[str, list[str]]:
    """Many names of one form, such as `demo_*` or `*_boxes`, come under it.

    Each of the others stands for itself.
    """
    for form_of in (_by_number, _by_ending):
        forms = grouped(names, form_of)
        large = {form: own for form, own in forms.items() if len(own) >= MANY}
        others = {name: [name] for form, own in forms.items() if form not in large for name in own}
        if len(large) <= _MOST_FORMS and len(others) <= most_others:
            return large | others
    return {"*": list(names)}


def _by_number(name: str) -> str:
    return re.sub(r"\d(.*\d)?", "*", name, count=1, flags=re.S)


def _by_ending(name: str) -> str:
    return re.sub(r"^.+(?=[_.])", "*", name, flags=re.S)


def grouped(names: Sequence[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    found = defaultdict[Any, list[str]](list)
    for name in names:
        found[key(name)].append(name)
    return found


def glob_of(names: Sequence[str]) -> str:
    """One `*` between the start and the end that the names share, apart from digits."""
    start = _shared_start(names)
    start = (
        start
        if all(name[len(start) :][:1].isdigit() for name in names) or start.endswith("_")
        else ""
    )
    end = _shared_start([name[len(start) :][::-1] for name in names])[::-1]
    end = next(iter(re.findall(r"[_.]\D*$", end)), "")
    return f"{glob.escape(start.rstrip('0123456789'))}*{glob.escape(end)}"


def _shared_start(names: Sequence[str]) -> str:
    return "".join(
        a
        for a, _ in itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(min(names), max(names), strict=False)
        )
    )


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Evenly, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[number * (len(items) - 1) // (most - 1)] for number in range(most)]
