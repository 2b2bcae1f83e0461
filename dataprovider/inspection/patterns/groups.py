"""Groups that hold the same datasets, such as one for each episode, molecule or patient."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from typing import NamedTuple

from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import MANY, Tree
from dataprovider.inspection.patterns import samples
from dataprovider.inspection.surveys import largest_of, places_of, surveys_of

_LOOKED_AT = 256  # of the datasets outside the groups


class LikeGroups(NamedTuple):
    """Some groups that hold like data."""

    pattern: str | list[str]  # what matches these and no others, as the argument `groups`
    members: dict[str, Tree]  # by their whole names


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return the ways to read like groups, if those hold most of the datasets."""
    all_names = list(outline.leaves(tree))
    for like_groups in _like_groups(files, tree):
        pattern, members = _innermost(like_groups)
        inside = {leaf for name in members for leaf in outline.leaves(members[name], f"{name}/")}
        outside = [name for name in all_names if name not in inside]
        if len(inside) <= len(outside) and not _are_pieces(pattern):
            continue
        inner_names: dict[str, None] = {}
        for branch in outline.spread(list(members.values()), MANY):
            inner_names.update(dict.fromkeys(outline.leaves(branch)))
        if _is_outweighed(files, pattern, list(inner_names), outside):
            continue
        choices = samples.choices_of(files, pattern, list(inner_names))
        if choices and _may_be_columns(files, pattern, list(inner_names), outside):
            return samples.choices_of(files, None, all_names) + choices
        if choices:
            return choices
    return []


def _is_outweighed(
    files: Files, pattern: str | list[str], inner_names: list[str], outside: list[str]
) -> bool:
    """Return whether a dataset outside some groups, such as folds, is larger than all of them."""
    first_file = files.only_first()
    beside = surveys_of(files, places_of(first_file), outline.spread(outside, _LOOKED_AT))
    if not beside:
        return False
    places = places_of(first_file, pattern)
    looked_at = outline.spread(places, MANY)
    nbytes = sum(survey.nbytes for survey in surveys_of(files, looked_at, inner_names))
    return largest_of(beside).nbytes * len(looked_at) > nbytes * len(places)


def _are_pieces(pattern: str | list[str]) -> bool:
    """Return whether groups are named as blocks or episodes. Then all else only describes them."""
    return isinstance(pattern, str) and words.has_any(pattern, words.BLOCK | words.EPISODE)


def _like_groups(files: Files, tree: Tree, prefix: str = "") -> Iterator[LikeGroups]:
    """Yield each set of like groups. The outermost come first, and among those the largest."""
    groups = [name for name, branch in tree.items() if branch]
    # Numbered groups are alike even if some of them lack a dataset.
    candidates = list(outline.numbered_families(groups).values())
    for names in outline.grouped(groups, lambda name: frozenset(tree[name])).values():
        if _are_alike(names, tree[names[0]]):
            candidates.append(names)
    distinct = map(list, dict.fromkeys(map(tuple, candidates)))
    for names in sorted(distinct, key=len, reverse=True)[:MANY]:
        members = {prefix + name: tree[name] for name in names}
        yield LikeGroups(_pattern_for(files, prefix, names, tree), members)
    for name in groups[:MANY]:
        yield from _like_groups(files, tree[name], f"{prefix}{name}/")


def _are_alike(names: list[str], contents: Tree) -> bool:
    """Return whether some groups that all have the same `contents` hold like data."""
    if len(names) < MANY and any(words.has_any(name, words.HELD_OUT) for name in names):
        return False
    if all(re.search(r"\d", name) for name in names):
        return len(names) >= 2
    # In `rgb/0`, `depth/0` and `mask/0`, the datasets are the samples, and the groups are not.
    keyed = outline.numbered_families(name for name, branch in contents.items() if not branch)
    n_keys = max(map(len, keyed.values()), default=0)
    return len(names) >= 3 and n_keys < max(MANY, len(names))


def _pattern_for(files: Files, prefix: str, names: list[str], tree: Tree) -> str | list[str]:
    """Return a glob for some groups, or their names if every glob would match too much."""
    folder = files.first.child(prefix or "/")
    siblings = {*tree, *getattr(folder, "names", list)()}  # `tree` lacks what is held out.
    shared = set.intersection(*(set(tree[name]) for name in names))
    # A group with a dataset more or less than these is still one of them.
    strangers = [
        name
        for name in siblings - set(names)
        if 2 * len(shared.intersection(tree.get(name, ()))) <= len(shared)
    ]
    plain = outline.glob_of(names)
    for pattern in (plain, plain.replace("*", "[0-9]*"), plain.replace("*", "*[0-9]")):
        matches_all = all(fnmatch.fnmatchcase(name, pattern) for name in names)
        if matches_all and not any(fnmatch.fnmatchcase(name, pattern) for name in strangers):
            return glob.escape(prefix) + pattern
    return [prefix + name for name in names]


def _innermost(outer: LikeGroups) -> LikeGroups:
    """Go down from `subject_*` to `subject_*/trial_*`, if the outer groups hold nothing else."""
    members = {}
    for name, branch in outer.members.items():
        members.update({f"{name}/{inner}": branch[inner] for inner in branch})
    inner_names = list({name.rpartition("/")[2]: None for name in members})
    is_one_family = list(outline.numbered_families(inner_names).values()) == [inner_names]
    if not (isinstance(outer.pattern, str) and is_one_family and all(members.values())):
        return outer
    inner_pattern = outline.glob_of(inner_names)
    if words.has_any(inner_pattern, words.COLUMN):
        return outer
    return _innermost(LikeGroups(f"{outer.pattern}/{inner_pattern}", members))


def _may_be_columns(
    files: Files, pattern: str | list[str], inner_names: list[str], outside: list[str]
) -> bool:
    """Return whether groups such as `jet1` and `jet2` may be parts of the same samples.

    They are then equally long. Either their names say so, or a label beside them is as long.
    """
    targets = list(filter(words.says_target, outside))
    is_named_so = not words.COLUMN.isdisjoint(words.last_words_of(str(pattern)))
    if not (targets or is_named_so):
        return False
    first_file = files.only_first()
    surveys = surveys_of(files, places_of(first_file, pattern), inner_names)
    lengths = {rows for survey in surveys if survey.rank for rows in survey.rows()}
    if len(lengths) != 1:
        return False
    beside = surveys_of(files, places_of(first_file), targets)
    return is_named_so or any(set(survey.rows()) == lengths for survey in beside)
