"""What a sample is in files that do not say: a row, a group, a dataset, a keyed pair, or a piece of
a flat array.
"""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dataprovider.array_types import Array
from dataprovider.formats.format import Format
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice, Place, Survey, named, surveys_of
from dataprovider.inspection.outline import Tree
from dataprovider.samples.field import Field
from dataprovider.samples.planning.group_matches import match_groups

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|testing)(?![a-z])", re.I)
_TRAINING = re.compile(r"train", re.I)
_EPISODE = re.compile(r"episode|demo|traj|rollout", re.I)
_MOST_BOUNDARIES = 1 << 26  # a longer dataset is not read to see whether it holds boundaries
_PATCH = 64


def choices_of(format: Format, paths: Sequence[str], tree: Tree) -> list[Choice]:
    """Several if the layout leaves the sample open."""
    n_datasets = sum(1 for _ in outline.leaves(tree))
    for pattern, members in _like_groups(tree):
        inner = list(outline.leaves(next(iter(members.values()))))
        if 2 * len(members) * len(inner) > n_datasets:
            places = _places(format, paths, pattern)
            if found := places and _of_places(format, places, inner, pattern):
                return found
    datasets = outline.summary(tree)
    keyed = {form: names for form, names in datasets.items() if len(names) >= outline.MANY}
    others = [name for form, names in datasets.items() if form not in keyed for name in names]
    if 2 * len(others) < n_datasets and (found := _of_keyed(format, paths, keyed, others)):
        return found
    return _of_places(format, [(path, None) for path in paths], list(outline.leaves(tree)), None)


def _like_groups(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """A glob for groups that hold the same names, and those groups. The outermost come first."""
    groups = [name for name, branch in tree.items() if branch]
    for names in sorted(
        outline.grouped(groups, lambda name: frozenset(tree[name])).values(), key=len, reverse=True
    ):
        is_numbered = all(re.search(r"\d", name) for name in names)
        is_split = len(names) < outline.MANY and any(_HELD_OUT.search(name) for name in names)
        if len(names) >= (2 if is_numbered else 3) and not is_split:
            yield prefix + outline.glob_of(names), {name: tree[name] for name in names}
    for name in groups[: outline.MANY]:
        yield from _like_groups(tree[name], f"{prefix}{glob.escape(name)}/")


def _places(format: Format, paths: Sequence[str], pattern: str) -> list[Place]:
    return [(path, group) for path in paths for group in match_groups(format, path, [pattern])]


def _of_keyed(
    format: Format, paths: Sequence[str], keyed: dict[str, list[str]], others: list[str]
) -> list[Choice]:
    """A dataset for each sample, and with it those of other families that have its key."""

    def keys_of(form: str) -> set[tuple[str, ...]]:
        regex = re.compile("([^/]*)".join(map(re.escape, form.split("*"))), re.S)
        return {found.groups() for name in keyed[form] if (found := regex.fullmatch(name))}

    choices = []
    for forms in outline.grouped(list(keyed), lambda form: frozenset(keys_of(form))).values():
        surveys = {
            form: surveys_of(format, _places(format, paths, _as_glob(form)), ["."])
            for form in forms
        }
        usable = {form: own[0] for form, own in surveys.items() if own}
        if not usable:
            continue
        first = max(usable, key=lambda form: usable[form].nbytes)
        fields = {
            form.replace("*", "").strip("_./") if len(usable) > 1 else "x": survey.as_field(
                None
            )._with(dataset="." if form == first else "/" + form.replace("*", "{}"))
            for form, survey in usable.items()
        }
        sample = f"a dataset {first}" + (", with the others of its key" if len(usable) > 1 else "")
        choices.append(Choice(sample, fields, _as_glob(first)))
        rows = set(usable[first].rows())
        beside = surveys_of(format, [(paths[0], None)], others)
        # they may be columns
        if len(rows) == 1 and any(each.rank and set(each.rows()) == rows for each in beside):
            places: list[Place] = [(path, None) for path in paths]
            choices += _by_rows(
                format, places, surveys_of(format, places, [*keyed[first], *others])
            )
    return choices


def _as_glob(form: str) -> str:
    return "*".join(map(glob.escape, form.split("*")))


def _of_places(
    format: Format, places: list[Place], names: list[str], groups: str | None
) -> list[Choice]:
    """Rows of the files or groups, or each as a whole."""
    surveys = surveys_of(format, places, [name for name in names if not _is_index(name)])
    if not surveys:
        return []
    largest = max(surveys, key=lambda survey: survey.nbytes)
    what = f"group {groups}" if groups else "file"
    whole = [Choice(f"a whole {what}", named(survey.as_field(None) for survey in surveys), groups)]
    rows = [replace(each, groups=groups) for each in _by_rows(format, places, surveys)]
    has_scalars = any(
        not each.rank and all(dtype.kind in "biuf" for dtype in each.dtypes) for each in surveys
    )
    if not rows:
        return whole
    if largest.is_picture:
        return whole if groups else [*whole[: len(places) > 1], *_patches(largest, surveys), *rows]
    if not groups or _EPISODE.search(groups):
        return rows
    if len(set(largest.rows())) > 1:
        return [*rows, *whole] if has_scalars else rows
    agree = all(each.rows() == largest.rows() for each in surveys)
    if len(places) < outline.MANY and not has_scalars:
        return rows
    return [*whole, *rows] if agree else whole


def _is_index(name: str) -> bool:
    """PyTables keeps the index of a table in a hidden group."""
    return any(step.startswith("_i_") for step in name.split("/"))


def _patches(largest: Survey, surveys: list[Survey]) -> list[Choice]:
    shape = largest.shapes[0]
    axes = tuple(axis for axis, length in enumerate(shape) if length > 4)
    side = min(_PATCH, *(own[axis] // 2 for own in largest.shapes for axis in axes))
    alike = [each for each in surveys if each.shapes == largest.shapes]
    fields = named(Field(each.name, sample_axis=axes, window=max(side, 1)) for each in alike)
    return [Choice(f"a patch of {largest.name}", fields, stride=max(side, 1))]


def _by_rows(format: Format, places: list[Place], surveys: list[Survey]) -> list[Choice]:
    """The datasets of one length that hold most of the bytes, and any that rival them."""
    if any(_TRAINING.search(each.name) for each in surveys):
        surveys = [each for each in surveys if not _HELD_OUT.search(each.name)]
    by_length = defaultdict[tuple[int, ...], list[Survey]](list)
    for survey in surveys:
        if any(survey.rows()):
            by_length[survey.rows()].append(survey)
    sizes = {rows: sum(each.nbytes for each in own) for rows, own in by_length.items()}
    if not sizes:
        return []
    best = max(sizes, key=sizes.__getitem__)
    if found := _transitions(by_length, best) or _flat(format, places, by_length, best):
        return [found]
    rivals = sorted(
        (rows for rows in sizes if 2 * sizes[rows] > sizes[best]),
        key=sizes.__getitem__,
        reverse=True,
    )
    return [
        Choice(f"one of the {sum(rows):,} rows", named(each.as_field() for each in by_length[rows]))
        for rows in rivals
    ]


def _transitions(
    by_length: dict[tuple[int, ...], list[Survey]], best: tuple[int, ...]
) -> Choice | None:
    """Episodes with one observation more than actions."""
    for shift in (0, 1):
        longer, shorter = (
            by_length.get(tuple(rows + shift - less for rows in best)) for less in (0, 1)
        )
        if longer and shorter and all(re.search("obs|state", each.name, re.I) for each in longer):
            fields = named(each.as_field() for each in [*longer, *shorter])
            fields |= {f"next_{each.name}": each.as_field(offset=1) for each in longer}
            note = 'Transitions share observations, so a split needs split_by = "file" or "range".'
            return Choice(
                "a transition: one step, and the observation after it", fields, notes=[note]
            )
    return None


def _flat(
    format: Format,
    places: list[Place],
    by_length: dict[tuple[int, ...], list[Survey]],
    best: tuple[int, ...],
) -> Choice | None:
    """Flat arrays, if a shorter dataset holds lengths or boundaries that cut them up exactly."""
    for rows, surveys in by_length.items():
        for survey in surveys if 1 < sum(rows) < min(sum(best), _MOST_BOUNDARIES) else ():
            if survey.rank > 1 or any(dtype.kind not in "iu" for dtype in survey.dtypes):
                continue
            ways = {
                _way_to_cut(
                    format.open(path)[posixpath.join(group or "", survey.name)].read(), total
                )
                for (path, group), total in outline.spread(
                    list(zip(places, best, strict=False)), outline.MANY
                )
            }
            if len(ways) == 1 and (way := ways.pop()):
                cut = [each.as_field()._with(**{way: survey.name}) for each in by_length[best]]
                beside = by_length.get(tuple(count - (way == "row_splits") for count in rows), [])
                fields = named([*cut, *(each.as_field() for each in beside if each is not survey)])
                return Choice(f"a piece of the flat arrays, as {survey.name} cuts them", fields)
    return None


def _way_to_cut(numbers: Array, total: int) -> str | None:
    numbers = numbers.astype(np.int64)
    if len(numbers) and numbers[0] == 0 and numbers[-1] == total and (np.diff(numbers) >= 0).all():
        return "row_splits"
    return "row_lengths" if numbers.sum() == total and (numbers >= 0).all() else None
