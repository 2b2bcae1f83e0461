"""What choices are judged by: the type and shape of each dataset, in each file or group."""

import math
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import DataProviderError
from dataprovider.formats.nodes import Dataset, Node
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.inspection.files import Files
from dataprovider.samples.conventions import placeholders
from dataprovider.samples.field import Field
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.group_matches import match_groups
from dataprovider.samples.planning.parts import Site, Wanted, scan_part

Shape = tuple[int, ...]

Lengths = tuple[int, ...]
"""The number of rows that a dataset has in each place."""


class Place(NamedTuple):
    """A file, or a match of `groups` in it."""

    path: str
    group: str | None = None


@dataclass
class Survey:
    """One dataset, in every place.

    Attributes:
        name: Its name within a place.
        shapes: Its shape in each place.
        dtypes: The types that it has where it is not empty.
        is_marked_as_image: It has the attributes of HDF5's specification for images.
    """

    name: str
    shapes: list[Shape] = field(default_factory=list)
    dtypes: set[np.dtype[Any]] = field(default_factory=set)
    is_marked_as_image: bool = False

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * max(dtype.itemsize for dtype in self.dtypes)

    @property
    def rank(self) -> int:
        return max(map(len, self.shapes))

    @property
    def is_single_value(self) -> bool:
        return all(math.prod(shape) == 1 for shape in self.shapes)

    def has_kind(self, kinds: str) -> bool:
        """Return whether its types are all of some of NumPy's kinds, such as `"iu"`."""
        return all(dtype.kind in kinds for dtype in self.dtypes)

    def rows(self, axis: int = 0) -> Lengths:
        return tuple(shape[axis] if shape else 0 for shape in self.shapes)

    def row_shapes(self, axis: int | None = 0) -> set[Shape]:
        """Return the shapes that its rows have. With no axis, the whole dataset is a row."""
        shapes = {shape for shape in self.shapes if all(shape)}
        if axis is None:
            return shapes
        return {tuple(np.delete(shape, axis).tolist()) for shape in shapes if shape}

    def as_field(self, axis: int | None = 0, **options: Any) -> Field:
        """Return a field with the cast and the padding that make it alike in all places."""
        if len(self.dtypes) > 1 and self.has_kind("biufc") and not options.get("unpack"):
            options["dtype"] = np.result_type(*self.dtypes)
        is_opaque = any(dtype.kind == "V" and not dtype.names for dtype in self.dtypes)
        if len(self.row_shapes(axis)) > 1 or (axis is None and is_opaque):
            options["ragged"] = "pad"
        if axis != 0:
            options["sample_axis"] = axis
        return Field(self.name, **options)


def largest_of(surveys: Iterable[Survey]) -> Survey:
    return max(surveys, key=lambda survey: survey.nbytes)


def places_of(files: Files, groups: str | Sequence[str] | None = None) -> list[Place]:
    """Return each file that is not empty, or with `groups` each match in those.

    The list is empty if some file has no match, since a source would refuse that file.
    """
    patterns = [groups] if isinstance(groups, str) else groups
    places = []
    for path in files.paths:
        if files.format.open(path).is_empty():
            continue
        if patterns is None:
            places.append(Place(path))
        elif matches := match_groups(files.format, path, patterns):
            places += [Place(path, group) for group in matches]
        else:
            return []
    return places


def node_at(files: Files, place: Place, name: str) -> Node | None:
    whole_name = posixpath.join(place.group or "", name).removesuffix("/.")
    return files.format.open(place.path).child(whole_name)


def values_at(files: Files, place: Place, name: str) -> Array:
    """Read the whole of a dataset that has been surveyed."""
    dataset = node_at(files, place, name)
    assert isinstance(dataset, Dataset)
    return dataset.read()


def surveys_of(files: Files, places: Sequence[Place], names: Iterable[str]) -> list[Survey]:
    """Survey the readable datasets that every place has, with the same number of axes."""
    surveys = {name: Survey(name) for name in names}
    for place in places:
        for name, survey in list(surveys.items()):
            if not _add_place(survey, files, place):
                del surveys[name]
    return [survey for survey in surveys.values() if _is_alike_everywhere(survey)]


def _add_place(survey: Survey, files: Files, place: Place) -> bool:
    """Note the type and shape in one more place. Return False if it cannot be read there."""
    dataset = node_at(files, place, survey.name)
    type_and_shape = type_and_shape_of(dataset)
    if dataset is None or type_and_shape is None:
        return False
    # A trial takes long, so the first place with values stands for all.
    if not survey.dtypes:
        ways = (Field(survey.name, sample_axis=axis) for axis in (0, None))
        if not any(can_read(files, place, way) for way in ways):
            return False
        survey.is_marked_as_image = "IMAGE_VERSION" in dataset.attrs
    dtype, shape = type_and_shape
    survey.shapes.append(shape)
    if all(shape):
        survey.dtypes.add(dtype.newbyteorder("="))
    return True


def type_and_shape_of(node: Node | None) -> tuple[np.dtype[Any], Shape] | None:
    """Return None for anything but a dataset of a type that can be read."""
    if not isinstance(node, Dataset):
        return None
    try:
        return placeholders.empty_array_of(node) or (node.dtype, node.shape)
    except (DataProviderError, TypeError, *READ_ERRORS):
        return None


def can_read(files: Files, place: Place, field: Field) -> bool:
    """Try a field in one place. A dataset of which nothing was ever written does not count."""
    site = Site(Examiner(ReadContext(files.format)), place.path, place.group)
    try:
        part = scan_part(site, Wanted(fields={"x": field}))
    except (DataProviderError, *READ_ERRORS):
        return False
    return not any(unwritten.rows.is_uniform for unwritten in part.unwritten)


def _is_alike_everywhere(survey: Survey) -> bool:
    # A dataset without rows may have any number of axes.
    ranks = {len(shape) for shape in survey.shapes if shape[:1] != (0,)}
    if len(ranks) != 1 or not survey.dtypes:
        return False
    if len(survey.dtypes) == 1 or survey.has_kind("biufc") or survey.has_kind("SO"):
        return True
    return survey.has_kind("V") and not any(dtype.names for dtype in survey.dtypes)
