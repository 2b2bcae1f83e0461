"""Datasets that are one image or volume, so that their rows would be lines of pixels."""

import math
from collections.abc import Sequence

import numpy as np

from dataprovider.inspection import words
from dataprovider.inspection.choices import Choice, named
from dataprovider.inspection.surveys import Survey
from dataprovider.samples.field import Field

_MIN_SIDE = 16
_LARGE_SIDE = 128
_MOST_CHANNELS = 4
_PATCH_SIDE = 64
_MIN_SIDE_OF_A_MAP = 8
_MOST_LINES_OF_A_MAP = 512  # A longer matrix must have the name or the shape of a picture.
_IMAGE = frozenset(
    {"image", "img", "picture", "photo", "slice", "frame", "mask", "depth", "rgb", "dem", "raster"}
)
_VOLUME = frozenset({"volume", "vol", "ct", "mri", "tomogram", "cube"})
_CLOUD = frozenset({"points", "xyz", "vertices", "cloud", "pointcloud"})
_MASK = frozenset({"label", "mask", "seg", "segmentation", "gt"})
_TIME = frozenset({"t", "time", "times", "timestamp", "timestamps"})
_TABLE = frozenset({"x", "y", "embedding", "feature", "table", "matrix", "train", "spectra"})


def is_picture(survey: Survey, name: str, others: Sequence[Survey] = ()) -> bool:
    """Return whether a dataset looks like one image or volume.

    Args:
        survey: The dataset.
        name: What it is called.
        others: The datasets beside it. If one has a value for each row, the rows are likely to be
            samples, and only the plainest shapes count as pictures.
    """
    if survey.is_marked_as_image:
        return True
    if _has_a_series_in_each_row(survey, name, others):
        return False
    if _has_a_plain_shape(survey):
        return True
    if has_value_for_each_row(survey, others) or not survey.has_kind("biuf"):
        return False

    shape = survey.shapes[0]
    # A mask of a wide type holds more bytes than its image, so the name of either counts.
    name_words = set(words.last_words_of(name))
    for other in others:
        if other.shapes == survey.shapes:
            name_words |= set(words.last_words_of(other.name)) & (_IMAGE | _VOLUME) - _MASK
    if _is_channels_over_a_mask(survey, others):
        return True
    sides = [length for length in shape if length > _MOST_CHANNELS]
    if len(shape) == 3 and len(sides) == 3 and name_words & (_VOLUME | {"raw"}):
        return True
    # With a first axis of length 1, its only row is the whole picture.
    if len(sides) != 2 or len(shape) > 3 or min(sides) < _MIN_SIDE or shape[0] == 1:
        return False
    aspect = max(sides) / min(sides)
    if name_words & (_IMAGE | _VOLUME):
        return aspect <= 8
    if len(shape) == 3:
        return shape[1] > _MOST_CHANNELS and aspect == 1
    return min(sides) >= _LARGE_SIDE and aspect <= 2 and not _is_named_as_table(name)


def _has_a_series_in_each_row(survey: Survey, name: str, others: Sequence[Survey]) -> bool:
    """Return whether a list of times fits the columns of a matrix, and does not fit its rows."""
    if survey.rank != 2 or survey.rows(-1) == survey.rows():
        return False
    if not _IMAGE.isdisjoint(words.last_words_of(name)):
        return False
    times = [other for other in others if not _TIME.isdisjoint(words.last_words_of(other.name))]
    return any(other.rank == 1 and other.rows() == survey.rows(-1) for other in times)


def _is_named_as_table(name: str) -> bool:
    """Return whether a name promises several samples, as `x` and any plural do."""
    return any(word in _TABLE or word.endswith("s") for word in words.last_words_of(name))


def _is_channels_over_a_mask(survey: Survey, others: Sequence[Survey]) -> bool:
    """Return whether a dataset has a few channels first, and one mask lies over all of them."""
    if survey.rank < 3 or max(survey.rows()) > _MOST_CHANNELS or max(survey.rows()) == 1:
        return False
    one_channel = [shape[1:] for shape in survey.shapes]
    return any(other.shapes == one_channel and words.says_label(other.name) for other in others)


def may_be_one_sample(survey: Survey, others: Sequence[Survey]) -> bool:
    """Return whether the matrix of each file may be a map, a spectrogram or a cloud of points.

    It may as well be a table of samples, so this is only a reason to ask.
    """
    if survey.rank != 2 or not survey.has_kind("biufc"):
        return False
    shapes = survey.row_shapes(None)
    twins = [other.name for other in others if other.shapes == survey.shapes]
    is_cloud = any(not _CLOUD.isdisjoint(words.last_words_of(name)) for name in twins)
    if is_cloud and survey.row_shapes() == {(3,)}:
        return True
    if has_value_for_each_row(survey, [other for other in others if other.shapes != survey.shapes]):
        return False
    if any(min(shape) < _MIN_SIDE_OF_A_MAP for shape in shapes):
        return False
    if len(survey.row_shapes()) > 1:  # The files of one table would agree on its columns.
        return True
    if _is_named_as_table(survey.name) or min(survey.rows()) > _MOST_LINES_OF_A_MAP:
        return False
    return all(max(shape) <= 8 * min(shape) for shape in shapes)


def is_segmented_volume(survey: Survey, others: Sequence[Survey]) -> bool:
    """Return whether a dataset has three axes and a mask of its shape, and no name is a plural."""
    if survey.rank != 3 or has_value_for_each_row(survey, others):
        return False
    twins = [other.name for other in others if other.shapes == survey.shapes]
    has_image = any(words.has_any(name, frozenset({"image", "img"})) for name in twins)
    has_mask = len(twins) > 1 and any(words.has_any(name, _MASK) for name in twins)
    return has_mask and (has_image or not any(map(_is_named_as_table, twins)))


def _has_a_plain_shape(survey: Survey) -> bool:
    """Return whether it is a square or a cube, or has the type and the shape of a photograph."""
    shape = survey.shapes[0]
    is_bytes = survey.dtypes == {np.dtype("u1")}
    is_colour = len(shape) == 3 and is_bytes and min(shape[0], shape[2]) in (3, 4)
    sides = sorted(shape)[is_colour:]
    if len(sides) not in (2, 3) or sides[0] < _MIN_SIDE:
        return False
    if is_colour:
        return sides[-1] <= 4 * sides[0]
    is_grey = len(shape) == 2 and survey.dtypes <= {np.dtype("u1"), np.dtype("u2")}
    if is_grey and sides[0] >= _LARGE_SIDE:
        return sides[-1] <= 2 * sides[0]
    return sides[-1] == sides[0]


def has_value_for_each_row(survey: Survey, others: Sequence[Survey]) -> bool:
    """Return whether another dataset has one value, or a few, for each row of this one."""
    for other in others:
        width = math.prod(other.shapes[0][1:])
        is_narrow = other.rank == 1 or (other.rank == 2 and width < _MIN_SIDE)
        if other is not survey and is_narrow and other.rows() == survey.rows():
            return True
    return False


def patches(picture: Survey, surveys: Sequence[Survey]) -> Choice:
    """Return the choice of patches that tile a picture, and all datasets of the same shape."""
    shape = picture.shapes[0]
    axes = tuple(axis for axis, length in enumerate(shape) if length > _MOST_CHANNELS)
    halves = [shape[axis] // 2 for shape in picture.shapes if all(shape) for axis in axes]
    side = max(1, min([_PATCH_SIDE, *halves]))
    fields = [
        Field(survey.name, sample_axis=axes or (0,), window=side)
        for survey in surveys
        if survey.shapes == picture.shapes
    ]
    return Choice(f"a patch of {picture.name}", named(fields), stride=side)
