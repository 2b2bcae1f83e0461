"""MATLAB 7.3 files. Nothing in them says on which axis the samples lie."""

import posixpath
from dataclasses import replace

from dataprovider.errors import ConfigError, some
from dataprovider.formats.nodes import Group
from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.patterns import like_data, samples
from dataprovider.inspection.surveys import Survey, largest_of, places_of, surveys_of
from dataprovider.samples.conventions import names

_ON_AXES = "MATLAB stores axes reversed: sample_axis = -1 is its first, and 0 its last."


def is_matlab(root: Group, tree: Tree) -> bool:
    format = root.format
    stamp = format.stamp_of(root.path)
    return stamp.path == root.path and bytes(format.access.read(stamp, 0, 6)) == b"MATLAB"


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return the choices along the first and the last axis of the largest array, or whole files."""
    root = files.first
    sparse = [name for name, _ in outline.branches(tree) if "MATLAB_sparse" in root[name].attrs]
    dense = [name for name in outline.leaves(tree) if posixpath.dirname(name) not in sparse]
    surveys = surveys_of(files, places_of(files), dense)
    # Text is stored as a number for each letter, and a letter is no sample.
    arrays = [
        survey
        for survey in surveys
        if names.attribute(root[survey.name], "MATLAB_class") != "char"
        and not survey.is_single_value
    ]
    on_sparse = f"MATLAB's sparse matrices cannot be read: {some(sparse)}. Save them with full()."
    if sparse and not arrays:
        raise ConfigError(on_sparse)
    if not arrays:
        return [samples.whole(surveys)] if surveys else []

    by_rows = _along_either_end(largest_of(arrays), arrays, surveys)
    if len(files.given) > 1 and any(_is_one_target(survey) for survey in surveys):
        by_rows = samples.of_files(files, surveys, by_rows)
    elif len(files.given) > 1 and len(by_rows) > 1:
        by_rows.append(samples.whole(surveys))
    if sparse:
        return [replace(choice, doubt=on_sparse, is_usual=False) for choice in by_rows]
    return by_rows


def _is_one_target(survey: Survey) -> bool:
    return survey.is_single_value and words.says_target(survey.name)


def _along_either_end(main: Survey, arrays: list[Survey], surveys: list[Survey]) -> list[Choice]:
    """The number of samples is the length that most variables share with `main`, at either end."""
    axes = [axis for axis in (0, -1) if max(main.rows(axis)) > 1]
    if not axes:
        return [samples.whole(surveys)]
    choices = [_along(main, axis, arrays, surveys) for axis in axes]
    if len(choices) == 1:
        return choices

    def evidence(choice: Choice) -> tuple[bool, int]:
        return any(map(words.says_target, choice.fields)), len(choice.fields)

    best, other = sorted(choices, key=evidence, reverse=True)
    if evidence(best) == evidence(other):
        return choices
    lengths = [sum(main.rows(axis)) for axis in axes]
    is_the_longer = lengths[choices.index(best)] == max(lengths)
    has_the_target = evidence(best)[0] and not evidence(other)[0]
    # Without a target, the shorter length may be that of the features, which a mean has too.
    if has_the_target or is_the_longer:
        return [best]
    return usual_first([other, best]) if len(best.fields) == 2 else [best, other]


def _along(main: Survey, main_axis: int, arrays: list[Survey], surveys: list[Survey]) -> Choice:
    lengths = main.rows(main_axis)
    fields = []
    for survey in surveys:
        axes = [axis for axis in (main_axis, -1, 0) if survey.rows(axis) == lengths]
        is_one_string = survey not in arrays and all(
            min(shape, default=1) == 1 for shape in survey.shapes
        )
        if axes and not is_one_string:
            fields.append(survey.as_field(axes[0], sample_axis=axes[0]))
    choice = Choice(
        f"one of {sum(lengths):,} along sample_axis = {main_axis} of {main.name}",
        named(fields),
        notes=[_ON_AXES],
    )

    like = [
        survey.name
        for survey in arrays
        if survey.name not in choice.fields
        and like_data.is_like(survey, main, main.name, main_axis)
    ]
    if like:
        choice.doubt = like_data.doubt_about(like, main.name)
    return choice
