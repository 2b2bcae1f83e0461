"""The last check of a guess: it must neither leave out data like its own, nor pair it by chance."""

import math
import posixpath
import re
from dataclasses import replace

from dataprovider.errors import some
from dataprovider.inspection import left_out, outline, words
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import MANY, Tree
from dataprovider.inspection.surveys import Survey, largest_of, places_of, surveys_of

_LOOKED_AT = 256  # of the datasets that are left out


def reconsidered(files: Files, tree: Tree, choices: list[Choice]) -> list[Choice]:
    """Add the choice of all like data together, or a doubt, where the first choice needs one."""
    if not choices:
        return []
    choice = choices[0]
    first_file = files.only_first()
    places = places_of(first_file, choice.groups)[:1]
    names = choice.own_datasets
    used = surveys_of(files, places, names)
    if not used:
        return choices
    main = largest_of(used)
    main_name = posixpath.normpath(posixpath.join(places[0].group or "", main.name))

    others = outline.spread(left_out.datasets_of(choice, tree), _LOOKED_AT)
    candidates = surveys_of(files, places_of(first_file), others)
    like = [other.name for other in candidates if is_like(other, main, main_name)]
    if not like and not choice.doubt and (kin := _kin(candidates, main, main_name, choice)):
        doubt = f"It would leave out {some(kin, 4)}, which may be more data like {main_name}."
        return [replace(choice, doubt=doubt, is_usual=len(choices) == 1), *choices[1:]]
    is_plain = choice.groups is None and all(f.has_rows for f in choice.fields.values())
    if like:
        doubt = choice.doubt or doubt_about(like, main_name)
        like_rows = sum(sum(other.rows()) for other in candidates if other.name in like)
        is_usual = len(choices) == 1 and 10 * like_rows < sum(main.rows()) and not choice.doubt
        choices = [replace(choice, doubt=doubt, is_usual=is_usual), *choices[1:]]
        if is_plain and (together := _as_classes(files, [main.name, *like], names)):
            # Groups with the same contents leave little doubt, and so do names such as `signal`.
            members = together.groups or ()
            if main.name not in members or all(map(_is_named_as_a_class, members)):
                return usual_first([together, *choices])
            return [together, *choices]
    elif is_plain and len(choices) == 1 and (twins := _twins_by_chance(main, used)):
        if together := _as_classes(files, twins, names):
            return [together, choice]
    return choices


def _kin(candidates: list[Survey], main: Survey, main_name: str, choice: Choice) -> list[str]:
    """Return the datasets beside `main` that may hold like samples, though in another shape."""
    folder = posixpath.dirname(main_name)
    kin = []
    for other in candidates:
        if posixpath.dirname(other.name) != folder or _kind_of(other) != _kind_of(main):
            continue
        is_namesake = other.rank == main.rank and _stem_of(other.name) == _stem_of(main_name)
        # A sample that fits into no block is stored by itself, among the blocks.
        is_among_blocks = bool(folder) and main.name == "." and choice.groups is not None
        is_one_sample = is_among_blocks and 1 < other.rank == main.rank - 1
        if (is_namesake or is_one_sample) and not words.has_any(other.name, words.STATISTIC):
            kin.append(other.name)
    return kin


def doubt_about(like_names: list[str], main_name: str) -> str:
    return f"It would leave out {some(like_names, 4)}, with rows like those of {main_name}."


def is_like(other: Survey, main: Survey, main_name: str, axis: int = 0) -> bool:
    """Return whether a dataset seems to hold more samples of the same kind as `main`."""
    if not (other.rank and main.rank) or other.row_shapes(axis) != main.row_shapes(axis):
        return False
    if _kind_of(other) != _kind_of(main) or words.has_any(other.name, words.STATISTIC):
        return False
    if _stem_of(other.name) == _stem_of(main_name):
        return True
    if _is_named_as_a_class(other.name) and _is_named_as_a_class(main_name):
        return True
    if other.name.count("/") != main_name.count("/"):
        return False
    # Any two lists of numbers have like rows, and a single row is likely to be a constant.
    is_wide = any(math.prod(shape) > 1 for shape in other.row_shapes(axis))
    has_members = isinstance(_kind_of(other), tuple)
    return (is_wide or has_members) and max(other.rows(axis)) > 1


def _is_named_as_a_class(name: str) -> bool:
    return words.has_any(name, words.CLASS_NAME)


def _kind_of(survey: Survey) -> str | tuple[str, ...]:
    dtype = min(survey.dtypes, key=str)
    return dtype.names or dtype.kind


def _stem_of(name: str) -> str:
    return re.sub(r"\d+", "", posixpath.basename(name))


def _twins_by_chance(main: Survey, used: list[Survey]) -> list[str]:
    """Return datasets that only their equal length pairs, such as `cats/x` and `dogs/x`."""
    twins = [survey.name for survey in used if survey.row_shapes() == main.row_shapes()]
    folder, last_name = posixpath.split(main.name)
    in_groups = [name for name in twins if posixpath.basename(name) == last_name]
    if folder and len(in_groups) > 1:
        folders = [posixpath.dirname(name) for name in in_groups]
        contents = {frozenset(_within(folder, used)) for folder in folders}
        # A dataset outside the groups, such as a label, shows that their rows belong together.
        is_all = sum(len(_within(folder, used)) for folder in folders) == len(used)
        sides = words.PAIRED | words.COLUMN
        are_sides = all(words.has_any(posixpath.basename(folder), sides) for folder in folders)
        if len(contents) == 1 and is_all and not are_sides:
            return in_groups
    elif 1 < len(twins) == len(used):
        if all(words.has_any(posixpath.basename(name), words.CLASS_NAME) for name in twins):
            return twins
    return []


def _within(folder: str, surveys: list[Survey]) -> list[str]:
    prefix = f"{folder}/"
    return [survey.name[len(prefix) :] for survey in surveys if survey.name.startswith(prefix)]


def _as_classes(files: Files, like_names: list[str], used_names: list[str]) -> Choice | None:
    """Return the choice in which each like dataset, or the group that holds it, is a class."""
    folder, last_name = posixpath.split(like_names[0])
    if all(name.endswith(f"/{last_name}") for name in like_names):
        groups = [posixpath.dirname(name) for name in like_names]
        inner_names = [n[len(folder) + 1 :] for n in used_names if n.startswith(f"{folder}/")]
    else:
        groups = like_names
        inner_names = ["."]
    class_names = {posixpath.basename(group) for group in groups}
    are_named = len(class_names) == len(groups) and min(map(len, class_names)) > 1
    if not are_named or len(groups) > MANY:
        return None
    surveys = surveys_of(files, places_of(files, groups), inner_names)
    if not surveys:
        return None
    rows = largest_of(surveys).rows()
    fields = named(survey.as_field() for survey in surveys if survey.rows() == rows)
    # Where the rows have labels of their own, the groups are only parts of one set.
    has_labels = any(map(words.says_target, fields))
    sample = f"one of the {sum(rows):,} rows of {some(groups, 4)}"
    return Choice(sample, fields, groups, groups_are_classes=not has_labels)
