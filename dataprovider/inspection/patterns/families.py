"""Datasets whose names differ only by a key, such as `block0` and `block1`.

Each member of such a family may be a sample, a block of samples, or a column of all samples.
Families with the same keys, such as `x_*` and `y_*`, belong together.
"""

import posixpath
import re
from dataclasses import dataclass, field

from dataprovider.errors import some
from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import MANY, Tree
from dataprovider.inspection.patterns import pictures, samples
from dataprovider.inspection.surveys import Survey, places_of, surveys_of

_MOST_FAMILIES = 64
_MOST_COLUMNS = 256
_FEWEST_IDENTIFIERS = 4
_IDENTIFIER = re.compile(
    r"""
    .*\d{5}.*                           # a long number
    | (?=.*\d)[A-Z\d.-]{4,}             # capitals and digits
    | (?=.*\d)[a-f\d-]{8,}              # a hash
    """,
    re.VERBOSE,
)
_ONE_SAMPLE = frozenset(
    {"sample", "image", "img", "video", "clip", "volume", "scan", "case", "patient", "subject"}
)
_RUN = words.EPISODE | {"run", "day", "year", "session"}
_MANY_SAMPLES = frozenset({"data", "x", "images", "samples", "events", "features", "traces"})


@dataclass
class Family:
    """Some families with the same keys.

    Attributes:
        surveys: By the form of each family, such as `x_*`. Each member counts as a place.
        patterns: The glob that matches the members, by the same forms.
        names: The members of all those families.
    """

    surveys: dict[str, Survey] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)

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
        return Choice(sample, fields, self.patterns[self.form])

    def whole(self) -> Choice:
        others = ", with the others of its key" if len(self.surveys) > 1 else ""
        return self.choice(f"a dataset {self.form}{others}", None)

    def blocks(self) -> Choice:
        return self.choice(f"one of the {sum(self.main.rows()):,} rows of all {self.form}", 0)


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return the ways to read families of datasets, or none if the data lies elsewhere."""
    names = list(outline.leaves(tree))
    if choices := _of_identifiers(files, names):
        return choices

    large = {form: group for form, group in outline.summary(tree).items() if len(group) >= MANY}
    if 2 * sum(map(len, large.values())) > len(names):
        families = _by_keys(files, large)
        beside = _beside(files, names, large)
        if families and not _is_outweighed(families, beside):
            choices = [choice for family in families for choice in _of_many(files, family, beside)]
            return [*_as_classes(files, families), *choices]

    numbered = outline.numbered_families(names)
    most_members_first = sorted(numbered.items(), key=lambda pair: len(pair[1]), reverse=True)
    families = _by_keys(files, dict(most_members_first[:_MOST_FAMILIES]))
    if not families:
        return []
    family = max(families, key=lambda family: family.main.nbytes)
    beside = _beside(files, names, {family.form: family.names})
    return [] if _is_outweighed([family], beside) else _of_few(files, family, beside)


def _of_identifiers(files: Files, names: list[str]) -> list[Choice]:
    """Return the choices if most datasets lie in one group, under names that share no form.

    Such names are those of seismic traces, the accessions of proteins, or hashes.
    """
    by_folder = outline.grouped(names, posixpath.dirname)
    folder = max(by_folder, key=lambda folder: len(by_folder[folder]), default="")
    members = by_folder.get(folder, [])
    last_names = list(map(posixpath.basename, members))
    n_identifiers = sum(bool(_IDENTIFIER.fullmatch(name)) for name in last_names)
    if n_identifiers < _FEWEST_IDENTIFIERS or 4 * n_identifiers <= 3 * len(names):
        return []
    # Names of one form make a family anyway, and so do a few forms with the same keys.
    numbers = {tuple(re.findall(r"\d+", name)) for name in last_names}
    forms = {re.sub(r"\d+", "", name) for name in last_names}
    if len(forms) == 1 or len(numbers) * len(forms) == len(members):
        return []

    families = _by_keys(files, {posixpath.join(folder, "*"): members})
    if not families:
        return []
    family = families[0]
    beside = _beside(files, names, {family.form: family.names})
    if _is_outweighed(families, beside):
        return []
    if family.main.rank == 1 and (columns := _as_columns(files, family, beside)):
        if len(members) < _MOST_COLUMNS:
            return usual_first([family.whole(), *columns])
    return _of_many(files, family, beside)


def _is_outweighed(families: list[Family], beside: list[Survey]) -> bool:
    nbytes = max(family.main.nbytes for family in families)
    return any(survey.nbytes > nbytes for survey in beside)


def _by_keys(files: Files, members_by_form: dict[str, list[str]]) -> list[Family]:
    """Survey some families, and join those that have the same keys."""

    def keys_of(form: str) -> frozenset[tuple[str, ...]]:
        regex = re.compile("([^/]*)".join(map(re.escape, form.split("*"))), re.S)
        matches = map(regex.fullmatch, members_by_form[form])
        return frozenset(match.groups() for match in matches if match)

    families = []
    for forms in outline.grouped(members_by_form, keys_of).values():
        family = Family()
        for form in forms:
            patterns = [outline.as_glob(form)]
            if len(forms) == 1:  # This one matches less, but its `*` is no longer the whole key.
                patterns.append(patterns[0].replace("*", "[0-9]*"))
            for pattern in patterns:
                if survey := _survey_of(files, pattern, set(members_by_form[form])):
                    family.surveys[form] = survey
                    family.patterns[form] = pattern
                    family.names += members_by_form[form]
                    break
        if family.surveys:
            families.append(family)
    return families


def _survey_of(files: Files, pattern: str, members: set[str]) -> Survey | None:
    """Survey a family in all files. Return None unless a glob matches just its members."""
    places = places_of(files, pattern)
    in_first_file = {place.group for place in places if place.path == places[0].path}
    if not in_first_file <= members or (len(files.given) == 1 and in_first_file != members):
        return None
    surveys = surveys_of(files, places, ["."])
    return surveys[0] if surveys else None


def _as_classes(files: Files, families: list[Family]) -> list[Choice]:
    """Offer like families as classes. The keys of `cat/*` and `dog/*` may agree by chance."""
    patterns = [pattern for family in families for pattern in family.patterns.values()]
    surveys = [survey for family in families for survey in family.surveys.values()]
    kinds = {(frozenset(survey.row_shapes()), frozenset(survey.dtypes)) for survey in surveys}
    if len(patterns) == 1 or len(kinds) > 1:
        return []
    if any(words.has_any(pattern, words.PAIRED) for pattern in patterns):
        return []
    together = surveys_of(files, places_of(files, patterns), ["."])
    fields = named(survey.as_field(None) for survey in together)
    return [Choice(f"a dataset of {some(patterns, 4)}", fields, patterns, groups_are_classes=True)]


def _beside(files: Files, names: list[str], members_by_form: dict[str, list[str]]) -> list[Survey]:
    """Survey the datasets that belong to none of some families."""
    members = {name for family in members_by_form.values() for name in family}
    return surveys_of(files, places_of(files), [name for name in names if name not in members])


def _of_many(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    """Many members are mostly a sample each."""
    main = family.main
    may_be_blocks = _can_be_joined(main)
    if (may_be_blocks or _can_be_padded(main)) and _is_named_as_blocks(family):
        return _as_blocks(files, family, beside)
    if _has_as_many_rows(family, beside):
        return [family.whole(), *_as_columns(files, family, beside)]
    if not may_be_blocks or _is_named_as_samples(family):
        return [family.whole()]

    *lengths, last_length = main.rows()
    if len(set(lengths)) == 1 and last_length < lengths[0]:  # The last block has the remainder.
        return usual_first([family.blocks(), family.whole()])
    are_stacks = main.rank > 2 and len(set(main.rows())) > 1
    if are_stacks or (main.rank > 1 and _has_label_for_each_row(family)):
        return [family.blocks(), family.whole()]
    return [family.whole()]


def _of_few(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    """A few members are mostly blocks if their lengths differ, and else mostly columns."""
    main = family.main
    is_picture = pictures.is_picture(main, family.form)
    if not _can_be_joined(main):
        if _can_be_padded(main) and _is_named_as_blocks(family) and not is_picture:
            return _as_blocks(files, family, beside)
        return [family.whole()] if is_picture and _is_named_as_samples(family) else []
    if _is_named_as_blocks(family) and not is_picture:
        return _as_blocks(files, family, beside)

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
    is_named_as_rows = not _MANY_SAMPLES.isdisjoint(words.last_words_of(family.form))
    if _has_label_for_each_row(family) or (main.rank > 1 and is_named_as_rows):
        return _as_blocks(files, family, beside)
    return [family.blocks(), family.whole()]


def _as_blocks(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    """Take the members for blocks, and ask only if that would drop a label beside them."""
    blocks = family.blocks()
    targets = [survey for survey in beside if survey.rank and words.says_target(survey.name)]
    if _has_as_many_rows(family, targets):
        return [*_as_columns(files, family, beside), blocks]
    for survey in targets:
        if sum(survey.rows()) == sum(family.main.rows()):
            blocks.doubt = (
                f"{survey.name} seems to have a value for the rows of all {family.form}, and would "
                "be left out. In Python, it can be given as Field(values=...)."
            )
            blocks.is_usual = True
    return [blocks]


def _can_be_joined(survey: Survey) -> bool:
    return survey.rank > 0 and len(survey.row_shapes()) == 1


def _can_be_padded(survey: Survey) -> bool:
    """Return whether the rows differ on one axis only, as traces of several lengths do."""
    if survey.rank < 2:
        return False
    return sum(len(set(lengths)) > 1 for lengths in zip(*survey.row_shapes(), strict=True)) == 1


def _is_named_as_blocks(family: Family) -> bool:
    numbered_steps = [step for step in family.form.split("/") if "*" in step]
    if not words.words_of("".join(numbered_steps)):  # Then the group says it, as in `blocks/0`.
        numbered_steps = family.form.split("/")
    return words.has_any("/".join(numbered_steps), words.BLOCK)


def _is_named_as_samples(family: Family) -> bool:
    return words.has_any(family.form, _ONE_SAMPLE)


def _is_counted(family: Family) -> bool:
    """Return whether the keys count something, unlike those of `u10` and `u100`."""
    numbers = {int(number) for name in family.names for number in re.findall(r"\d+", name)}
    return any(number + 1 in numbers for number in numbers) or words.has_any(family.form, _RUN)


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
    """Return whether every file has all members, with one length, as it would have columns."""
    places = places_of(files, family.patterns[family.form])
    n_files = len({place.path for place in places})
    n_members = len({place.group for place in places})
    lengths = {(place.path, rows) for place, rows in zip(places, family.main.rows(), strict=True)}
    return len(lengths) == n_files and len(places) == n_files * n_members


def _as_columns(files: Files, family: Family, beside: list[Survey]) -> list[Choice]:
    if not _is_equally_long_in_each_file(files, family):
        return []
    return samples.choices_of(files, None, [*family.names, *(survey.name for survey in beside)])
