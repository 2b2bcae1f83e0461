"""Which datasets belong to the same rows, and along which axis those run."""

import math
import re

from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.patterns import episodes, flat
from dataprovider.inspection.surveys import Lengths, Place, Survey, largest_of

# Such a list is as long as the samples only by chance.
_LIST_OF_NAMES = re.compile(r"(^|/)(class|feature|column|channel)_?names$", re.I)
_LIST_OF_COLUMNS = re.compile(r"(^|/)(channels|genes|(ch|channel|gene|feature)_?names)$", re.I)
_ABOUT_AN_AXIS = frozenset(
    {"mean", "std", "coordinate", "grid", "wavelength", "wavelengths", "frequencies", "freqs"}
)


def choices_of(files: Files, places: list[Place], surveys: list[Survey]) -> list[Choice]:
    """Return the datasets of one length that hold most of the bytes, and any that rival them."""
    with_rows = [survey for survey in surveys if any(survey.rows())]
    with_values = [survey for survey in with_rows if not _only_describes(survey, with_rows)]
    by_length = outline.grouped(with_values or with_rows, Survey.rows)
    if not by_length:
        return []
    sizes = {rows: sum(survey.nbytes for survey in by_length[rows]) for rows in by_length}
    best, *others = sorted(sizes, key=sizes.__getitem__, reverse=True)

    if transitions := episodes.transitions(by_length, best):
        return [transitions]
    plain = _plain(by_length, best)
    if segmented := episodes.segmented(files, places, by_length, best, plain):
        return [segmented]
    if pieces := flat.choices_of(files, places, by_length, best, plain):
        return pieces
    if transposed := _along_the_last_axis(with_rows):
        return usual_first([transposed, plain])
    rivals = [_plain(by_length, rows) for rows in others if 2 * sizes[rows] > sizes[best]]
    return [plain, *rivals]


def _only_describes(survey: Survey, surveys: list[Survey]) -> bool:
    """Return whether a dataset has no value for each sample, even if it is as long as those."""
    if _LIST_OF_NAMES.search(survey.name):
        return True
    name_words = words.last_words_of(survey.name)
    if name_words[-1:] == ["classes"]:  # Beside the labels, it lists what they mean.
        return sum(words.says_target(other.name) for other in surveys if other is not survey) > 0
    if _ABOUT_AN_AXIS.isdisjoint(name_words):
        return False
    row_shape = largest_of(surveys).shapes[0][1:]
    shape = survey.shapes[0]
    return shape == row_shape or (len(shape) == 1 and shape[0] in row_shape)


def _plain(by_length: dict[Lengths, list[Survey]], rows: Lengths) -> Choice:
    fields = named(survey.as_field() for survey in by_length[rows])
    return Choice(f"one of the {sum(rows):,} rows", fields)


def _along_the_last_axis(surveys: list[Survey]) -> Choice | None:
    """Return that choice if the labels fit the last axis, or the channels' names the first."""
    largest = largest_of(surveys)
    targets = [survey for survey in surveys if words.says_target(survey.name)]
    count = largest.rows(-1)
    if largest.rank < 2 or count == largest.rows() or sum(count) < outline.MANY:
        return None
    if any(survey.rows() == largest.rows() for survey in targets):
        return None
    labels_fit = any(_is_for_samples(survey) and survey.rows(-1) == count for survey in targets)
    names_fit = largest.rank == 2 and any(
        _LIST_OF_COLUMNS.search(survey.name) and survey.shapes[0] == largest.shapes[0][:1]
        for survey in surveys
    )
    if not (labels_fit or names_fit):
        return None
    fields = named(survey.as_field(-1) for survey in surveys if survey.rows(-1) == count)
    return Choice(f"one of {sum(count):,} along the last axis", fields)


def _is_for_samples(target: Survey) -> bool:
    """A list of floats that is called `y` is as likely to be a coordinate."""
    if target.rank > 2:  # It is a mask.
        return math.prod(target.shapes[0][:-1]) == 1
    return target.has_kind("biu") or target.rank == 2 or words.says_label(target.name)
