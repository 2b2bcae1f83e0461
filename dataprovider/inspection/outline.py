"""The names in a file, with like groups and datasets summed up by a glob."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from dataprovider.errors import DataError
from dataprovider.files.paths import natural
from dataprovider.formats.format import Format
from dataprovider.formats.reads import READ_ERRORS

Tree = dict[str, "Tree"]
"""The names in a group, each with the names below it. A dataset has none below it."""

MANY = 16
"""So many names of one form are a family."""

# A group with more datasets than this has a dataset for each sample, whatever their names are.
_MOST_COLUMNS = 1000
_MOST_FORMS = 8

Item = TypeVar("Item")
Key = TypeVar("Key")


def tree_of(format: Format, *paths: str) -> Tree:
    """Return the names that any of some files has. Links count too, even broken ones."""
    tree = Tree()
    for path in paths:
        try:
            for name in format.open(path).all_names():
                branch = tree
                for step in name.split("/"):
                    branch = branch.setdefault(step, {})
        except READ_ERRORS as error:
            raise DataError(f"{path} cannot be listed: {format.explain(error)}") from None
    return tree


def leaves(tree: Tree, prefix: str = "") -> Iterator[str]:
    """Yield the whole name of each dataset, in natural order."""
    for name in sorted(tree, key=natural):
        if tree[name]:
            yield from leaves(tree[name], f"{prefix}{name}/")
        else:
            yield prefix + name


def branches(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """Yield the whole name of each group, at any depth, with the names in it."""
    for name, branch in tree.items():
        if branch:
            yield prefix + name, branch
            yield from branches(branch, f"{prefix}{name}/")


def summary(tree: Tree) -> dict[str, list[str]]:
    """Return the datasets that each plain name or glob stands for."""
    pairs = _summed_up("", [("", tree)])
    return dict(sorted(pairs, key=lambda pair: natural(pair[0])))


def _summed_up(prefix: str, alike: list[tuple[str, Tree]]) -> Iterator[tuple[str, list[str]]]:
    """Sum up what lies in some like groups. `prefix` is the glob that matches those."""
    groups = defaultdict[str, list[tuple[str, Tree]]](list)
    datasets = defaultdict[str, list[str]](list)
    for folder, tree in alike:
        for name, branch in tree.items():
            if branch:
                groups[name].append((f"{folder}{name}/", branch))
            else:
                datasets[name].append(folder + name)
    for form, names in _families(list(groups), most_others=MANY).items():
        members = [group for name in names for group in groups[name]]
        yield from _summed_up(f"{prefix}{form}/", members)
    for form, names in _families(list(datasets), most_others=_MOST_COLUMNS).items():
        yield prefix + form, [dataset for name in names for dataset in datasets[name]]


def _families(names: Sequence[str], most_others: int) -> dict[str, list[str]]:
    """Put many names of one form under a glob such as `demo_*` or `*_boxes`.

    Each other name stands for itself. If more than `most_others` would, all come under `*`.
    """
    for form_of in (_without_numbers, _without_start):
        families = {}
        others = {}
        for form, members in grouped(names, form_of).items():
            if len(members) >= MANY:
                families[form] = members
            else:
                others.update({name: [name] for name in members})
        if len(families) <= _MOST_FORMS and len(others) <= most_others:
            return families | others
    return {"*": list(names)}


def _without_numbers(name: str) -> str:
    return re.sub(r"\d(.*\d)?", "*", name, count=1, flags=re.S)


def _without_start(name: str) -> str:
    return re.sub(r"^.+(?=[_.])", "*", name, flags=re.S)


def numbered_families(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the names that differ only in their numbers, under a form with `*` for those.

    >>> numbered_families(["t2m_0", "t2m_1", "y"])
    {'t2m_*': ['t2m_0', 't2m_1']}
    """
    families = {}
    for members in grouped(names, lambda name: tuple(re.split(r"\d+", name))).values():
        if len(members) < 2:
            continue
        form = ""
        for pieces in zip(*(re.split(r"(\d+)", name) for name in members), strict=True):
            form += pieces[0] if len(set(pieces)) == 1 else "*"
        families[form] = members
    return families


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the items that have each key, in their order."""
    items_by_key: dict[Key, list[Item]] = {}
    for item in items:
        items_by_key.setdefault(key(item), []).append(item)
    return items_by_key


def as_glob(form: str) -> str:
    """Escape all that is special in a glob, except for `*`."""
    return "*".join(map(glob.escape, form.split("*")))


def glob_of(names: Sequence[str]) -> str:
    """Return a glob with one `*`, between the start and the end that some names share.

    Neither of those holds a part of a number or of a word.
    """
    start = shared_start(names)
    numbers_follow = all(name[len(start) :][:1].isdigit() for name in names)
    if not (numbers_follow or start.endswith("_")):
        start = ""
    rests = [name.removeprefix(start) for name in names]
    end = re.search(r"[_.]\D*$", _shared_end(rests))
    return glob.escape(start.rstrip("0123456789")) + "*" + glob.escape(end[0] if end else "")


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Return up to `most` evenly spaced items, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[number * (len(items) - 1) // (most - 1)] for number in range(most)]


def shared_start(names: Sequence[str]) -> str:
    """Return the longest text that all of some names begin with."""
    first = min(names)
    last = max(names)
    length = 0
    while length < len(first) and first[length] == last[length]:
        length += 1
    return first[:length]


def _shared_end(names: Sequence[str]) -> str:
    """Return the longest text that all of some names end with."""
    backwards = [name[::-1] for name in names]
    return shared_start(backwards)[::-1]
