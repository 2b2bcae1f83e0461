"""Decide whether a sample is a whole file or group, a patch of it, or one of its rows."""

import math
from dataclasses import replace

from dataprovider.errors import some
from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import MANY
from dataprovider.inspection.patterns import pictures, rows
from dataprovider.inspection.surveys import (
    Place,
    Survey,
    largest_of,
    node_at,
    places_of,
    surveys_of,
    type_and_shape_of,
)

_MOST_CHANNELS = 32
# What models predict of a whole sample.
_PROPERTIES = frozenset({"energy", "age", "score", "grade", "survival", "outcome", "rating"})


def choices_of(files: Files, groups: str | list[str] | None, names: list[str]) -> list[Choice]:
    """Return the ways to read some datasets of each file, or of each match of `groups`."""
    places = places_of(files, groups)
    surveys = surveys_of(files, places, names)
    if not surveys:
        return []
    by_rows = [replace(choice, groups=groups) for choice in rows.choices_of(files, places, surveys)]
    for choice in by_rows:
        choice.label_candidates = named(
            survey.as_field(None)
            for survey in surveys
            if survey.is_single_value and words.says_target(survey.name)
        )
    if not by_rows:
        choices = [whole(surveys, groups)]
    elif groups:
        choices = _of_groups(surveys, groups, by_rows)
    else:
        choices = of_files(files, surveys, by_rows)

    if lacking := _large_and_lacking(files, places, names, surveys):
        doubt = f"Only some of the files or groups have {some(lacking)}, in the same form."
        return [replace(choice, doubt=doubt, is_usual=False) for choice in choices]
    return choices


def whole(surveys: list[Survey], groups: str | list[str] | None = None) -> Choice:
    """Return the choice in which each file or group is one sample."""
    fields = named(survey.as_field(None) for survey in surveys)
    if groups is None:
        return Choice("a whole file", fields)
    shown = groups if isinstance(groups, str) else f"of {some(groups, 3)}"
    return Choice(f"a whole group {shown}", fields, groups)


def _of_groups(
    surveys: list[Survey], groups: str | list[str], by_rows: list[Choice]
) -> list[Choice]:
    largest = largest_of(surveys)
    as_whole = whole(surveys, groups)
    if pictures.is_picture(largest, largest.name, surveys):
        if _has_target_for_each_row(surveys):
            return [*by_rows, as_whole]
        return [as_whole]
    if words.has_any(str(groups), words.EPISODE | words.BLOCK):
        return by_rows

    has_scalars = any(not survey.rank and survey.has_kind("biuf") for survey in surveys)
    has_scalars |= _has_target_for_the_whole(surveys)
    if len(set(largest.rows())) > 1:
        if not has_scalars and not pictures.may_be_one_sample(largest, surveys):
            return by_rows
        if _has_target_for_the_whole(surveys):
            return usual_first([as_whole, *by_rows])
        return [*by_rows, as_whole]
    if len(largest.shapes) < MANY and not has_scalars:
        if pictures.may_be_one_sample(largest, surveys):
            return [*by_rows, as_whole]
        return by_rows
    if _has_target_for_each_row(surveys):
        return usual_first([*by_rows, as_whole])
    if all(survey.rows() == largest.rows() for survey in surveys):
        return [as_whole, *by_rows]
    return [as_whole]


def of_files(files: Files, surveys: list[Survey], by_rows: list[Choice]) -> list[Choice]:
    """Return the choices for whole files, given those in which a sample is a row."""
    largest = largest_of(surveys)
    n_files = len(largest.shapes)
    has_rows = _has_target_for_each_row(surveys)
    has_one_target = _has_target_for_the_whole(surveys) or _has_label_attribute(files)
    is_one_sample = n_files > 1 and has_one_target and not has_rows

    if pictures.is_picture(largest, largest.name, surveys):
        if is_one_sample:
            return [whole(surveys)]
        as_whole = [whole(surveys)] if n_files > 1 else []
        as_patches = pictures.patches(largest, surveys)
        if has_rows:
            return usual_first([*by_rows, *as_whole, as_patches])
        return usual_first([*as_whole, as_patches, *by_rows])

    if max(largest.rows()) == 1 and largest.rank:  # Both ways give the same samples.
        return by_rows
    if is_one_sample and n_files < MANY:  # It may as well be a file for each class.
        return [whole(surveys), *by_rows]
    if is_one_sample and largest.rank <= 2 and len(largest.row_shapes(None)) == 1:
        return [whole(surveys)]
    if is_one_sample or (not has_rows and _may_be_one_sample_each(surveys)):
        return usual_first([whole(surveys), *by_rows])
    return by_rows


def _may_be_one_sample_each(surveys: list[Survey]) -> bool:
    """Return whether files without a label look more like samples than like shards."""
    largest = largest_of(surveys)
    n_files = len(largest.shapes)
    if n_files == 1:
        return False
    if pictures.is_segmented_volume(largest, surveys):
        return True
    if pictures.may_be_one_sample(largest, surveys):
        return True
    if any(survey.is_single_value and _is_named_as_a_property(survey) for survey in surveys):
        return True
    if n_files < (4 if largest.rank == 2 else MANY):
        return False
    n_as_long = sum(survey.rows() == largest.rows() for survey in surveys)
    is_one_curve = largest.rank == 1 and n_as_long == 1 and largest.has_kind("biufc")
    return is_one_curve or _has_channels_first(largest)


def _is_named_as_a_property(survey: Survey) -> bool:
    return survey.has_kind("biuf") and not _PROPERTIES.isdisjoint(words.last_words_of(survey.name))


def _has_target_for_each_row(surveys: list[Survey]) -> bool:
    largest = largest_of(surveys)
    targets = [survey for survey in surveys if words.says_target(survey.name)]
    return max(largest.rows()) > 1 and pictures.has_value_for_each_row(largest, targets)


def _has_target_for_the_whole(surveys: list[Survey]) -> bool:
    """Return whether a place has one label, or one short vector of targets, for all its rows."""
    largest = largest_of(surveys)
    for survey in surveys:
        if survey is largest or not words.says_target(survey.name):
            continue
        if survey.is_single_value:
            return True
        is_vector = survey.rank == 1 and survey.has_kind("biuf") and len(set(survey.shapes)) == 1
        lists_the_classes = words.has_any(survey.name, frozenset({"classes", "categories"}))
        if not is_vector or lists_the_classes:
            continue
        (length,) = survey.shapes[0]
        may_be_a_coordinate = length in largest.shapes[0]
        if not may_be_a_coordinate:
            return True
    return False


def _has_label_attribute(files: Files) -> bool:
    """Return whether the files have an attribute that is named as a label, and differs."""
    if len(files.given) == 1:
        return False
    for name in filter(words.says_label, files.first.attrs):
        roots = (files.format.open(path) for path in outline.spread(files.paths, 4 * MANY))
        if len({str(root.attrs.get(name)) for root in roots}) > 1:
            return True
    return False


def _has_channels_first(survey: Survey) -> bool:
    """Return whether each file has the same few long rows, as the leads of an ECG are."""
    n_rows, *row_shape = survey.shapes[0] or (0,)
    is_same_everywhere = len(set(survey.rows())) == 1
    return is_same_everywhere and n_rows <= _MOST_CHANNELS and math.prod(row_shape) >= 32 * n_rows


def _large_and_lacking(
    files: Files, places: list[Place], names: list[str], surveys: list[Survey]
) -> list[str]:
    """Return the datasets that rival the surveyed ones in size, but differ among the places."""
    if len(places) == 1:
        return []
    surveyed = {survey.name for survey in surveys}
    mean_bytes = sum(survey.nbytes for survey in surveys) / len(places)
    lacking = []
    for name in outline.spread([name for name in names if name not in surveyed], 16 * MANY):
        for place in outline.spread(places, MANY):
            if type_and_shape_of(node_at(files, place, name)) is None:
                continue
            alone = surveys_of(files, [place], [name])
            if alone and alone[0].nbytes > mean_bytes:
                lacking.append(name)
            break
    return lacking
