"""Datasets whose names differ only by a key, such as `block0` and `block1`.

Each member of such a family may be a sample, a block of samples, or a column of all samples.
Families with the same keys, such as `x_*` and `y_*`, belong together.
"""

import re
from dataclasses import dataclass

from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import MANY, Tree
from dataprovider.inspection.patterns import pictures, samples
from dataprovider.inspection.surveys import Survey, largest_of, places_of, surveys_of

_ONE_SAMPLE = frozenset(
    {"sample", "image", "img", "video", "clip", "volume", "scan", "case", "patient", "subject"}
)
_MANY_SAMPLES = frozenset({"data", "x", "images", "samples", "events", "features", "traces"})


@dataclass
class Family:
    """Some families with the same keys.

    Attributes:
        surveys: By the form of each family, such as `x_*`. Each member counts as a place.
        names: The members of all those families.
    """

    surveys: dict[str, Survey]
    names: list[str]

    @property
    def form(self) -> str:
        """The form of the family that holds the most bytes."""
        return max(self.surveys, key=lambda form: self.surveys[form].nbytes)

    @property
    def main(self) -> Survey:
        return self.surveys[self.form]

    def choice(self, sample: str, axis: int | None) -> Choice:
        """Return the choice of each member as a whole, or with `axis=0` that of its rows."""
        fields = {}
        for form, survey in self.surveys.items():
            if axis == 0 and survey.rows() != self.main.rows():
                continue
            dataset = "." if form == self.form else "/" + form.replace("*", "{}")
            name = form.replace("*", "").strip("_./") or "x"
            fields[name] = survey.as_field(axis)._with(dataset=dataset)
        if len(fields) == 1:
            fields = {"x": fields.popitem()[1]}
        return Choice(sample, fields, outline.as_glob(self.form))

    def whole(self) -> Choice:
        others = ", with the others of its key" if len(self.surveys) > 1 else ""
        return self.choice(f"a dataset {self.form}{others}", None)

    def blocks(self) -> Choice:
        return self.choice(f"one of the {sum(self.main.rows()):,} rows of all {self.form}", 0)


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return the ways to read families of datasets, or none if the data lies elsewhere."""
    names = list(outline.leaves(tree))
    large = {form: group for form, group in outline.summary(tree).items() if len(group) >= MANY}
    choices = []
    if 2 * sum(map(len, large.values())) > len(names):
        for family in _by_keys(files, large):
            choices += _of_many(files, family, _beside(files, names, large))
    if choices:
        return choices

    numbered = _by_keys(files, outline.numbered_families(names))
    if not numbered:
        return []
    family = max(numbered, key=lambda family: family.main.nbytes)
    beside = _beside(files, names, {family.form: family.names})
    if beside and largest_of(beside).nbytes > family.main.nbytes:
        return []
    return _of_few(files, family, beside)


def _by_keys(files: Files, members_by_form: dict[str, list[str]]) -> list[Family]:
    def keys_of(form: str) -> frozenset[tuple[str, ...]]:
        regex = re.compile("([^/]*)".join(map(re.escape, form.split("*"))), re.S)
        matches = map(regex.fullmatch, members_by_form[form])
        return frozenset(match.groups() for match in matches if match)

    families = []
    for forms in outline.grouped(members_by_form, keys_of).values():
        family = Family({}, [])
        for form in forms:
            members = set(members_by_form[form])
            if survey := _survey_of(files, form, members):
                family.surveys[form] = survey
                family.names += members_by_form[form]
        if family.surveys:
            families.append(family)
    return families


def _survey_of(files: Files, form: str, members: set[str]) -> Survey | None:
    """Survey a family in all files. Return None if its glob matches strangers too."""
    places = places_of(files, outline.as_glob(form))
    if any(place.group not in members for place in places if place.path == places[0].path):
        return None
    surveys = surveys_of(files, places, ["."])
    return surveys[0] if surveys else None


def _beside(files: Files, names: list[str], members_by_form: dict[str, list[str]]) -> list[Survey]:
    """Survey the datasets that belong to none of some families."""
    members = {name for family in members_by_form.values() for name in family}
    return surveys_of(files, places_of(files), [name for name in names if name not in members])


def _of_many(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    """Many members are mostly a sample each."""
    main = family.main
    if _can_be_joined(main) and _is_named_as_blocks(family):
        return [family.blocks()]
    if _has_as_many_rows(family, beside):
        return [family.whole(), *_as_columns(files, family, beside)]
    lengths = main.rows()
    if _can_be_joined(main) and len(set(lengths)) > 1 and not _is_named_as_samples(family):
        if len(set(lengths[:-1])) == 1 and lengths[-1] < lengths[0]:  # The last has the remainder.
            return usual_first([family.blocks(), family.whole()])
        if main.rank > 2 or _has_label_for_each_row(family):
            return [family.blocks(), family.whole()]
    elif _can_be_joined(main) and main.rank > 1 and _has_label_for_each_row(family):
        return [family.blocks(), family.whole()]
    return [family.whole()]


def _of_few(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    """A few members are mostly blocks if their lengths differ, and else mostly columns."""
    main = family.main
    is_picture = pictures.is_picture(main, family.form)
    if not _can_be_joined(main):
        return [family.whole()] if is_picture and _is_named_as_samples(family) else []
    if _is_named_as_blocks(family) and not is_picture:
        return [family.blocks()]

    columns = []
    if _is_equally_long_in_each_file(files, family):
        is_named_so = words.has_any(family.form, words.COLUMN) or not _is_counted(family)
        if is_named_so or len(main.dtypes) > 1 or _has_as_many_rows(family, beside):
            return []
        columns = _as_columns(files, family, beside)
    if is_picture or _is_named_as_samples(family):
        return usual_first([family.whole(), family.blocks(), *columns])
    if columns:
        return [family.blocks(), *columns, family.whole()]
    if _has_label_for_each_row(family) or (
        main.rank > 1 and set(words.last_words_of(family.form)) & _MANY_SAMPLES
    ):
        return [family.blocks()]
    return [family.blocks(), family.whole()]


def _can_be_joined(survey: Survey) -> bool:
    return survey.rank > 0 and len(survey.row_shapes()) == 1


def _is_named_as_blocks(family: Family) -> bool:
    numbered_steps = [step for step in family.form.split("/") if "*" in step]
    if not words.words_of("".join(numbered_steps)):  # Then the group says it, as in `blocks/0`.
        numbered_steps = family.form.split("/")
    return words.has_any("/".join(numbered_steps), words.BLOCK)


def _is_named_as_samples(family: Family) -> bool:
    return words.has_any(family.form, _ONE_SAMPLE)


def _is_counted(family: Family) -> bool:
    """Return whether the keys count up, unlike those of `u10` and `u100`, or `int8` and `int16`."""
    numbers = sorted({int(number) for name in family.names for number in re.findall(r"\d+", name)})
    return any(number + 1 in numbers for number in numbers[:MANY]) or words.has_any(
        family.form, words.EPISODE | {"run", "day", "year", "session"}
    )


def _has_label_for_each_row(family: Family) -> bool:
    for form, survey in family.surveys.items():
        is_label = words.says_target(form.replace("/*", "")) and survey.rank == 1
        if is_label and form != family.form and survey.rows() == family.main.rows():
            return True
    return False


def _has_as_many_rows(family: Family, beside: list[Survey]) -> bool:
    """Return whether a dataset outside the family is as long as each member."""
    lengths = set(family.main.rows())
    return any(survey.rank and set(survey.rows()) == lengths for survey in beside)


def _is_equally_long_in_each_file(files: Files, family: Family) -> bool:
    places = places_of(files, outline.as_glob(family.form))
    lengths = {(place.path, rows) for place, rows in zip(places, family.main.rows(), strict=True)}
    paths = {place.path for place in places}
    return len(lengths) == len(paths) and len(places) == len(paths) * len(
        {place.group for place in places}
    )


def _as_columns(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    if not _is_equally_long_in_each_file(files, family):
        return []
    return samples.choices_of(files, None, [*family.names, *(survey.name for survey in beside)])
