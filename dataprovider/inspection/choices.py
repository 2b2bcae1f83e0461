"""Ways to read some files, and what they are judged by: the shape of each dataset in each file or
group.
"""

import math
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataprovider.errors import DataProviderError
from dataprovider.formats.format import Format
from dataprovider.formats.nodes import Dataset, Node
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.samples.conventions import placeholders
from dataprovider.samples.field import Field
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.parts import Site, Wanted, scan_part

Place = tuple[str, str | None]  # a file, and perhaps a group of it


@dataclass
class Choice:
    """One way to read the files. `sample` completes the words "A sample is"."""

    sample: str
    fields: dict[str, Field]
    groups: str | None = None
    stride: int = 1
    notes: list[str] = field(default_factory=list)


class Survey(NamedTuple):
    """One dataset, in every place."""

    name: str
    shapes: list[tuple[int, ...]]
    dtypes: set[np.dtype[Any]]
    is_picture: bool

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * max(dtype.itemsize for dtype in self.dtypes)

    @property
    def rank(self) -> int:
        return max(map(len, self.shapes))

    def rows(self, axis: int = 0) -> tuple[int, ...]:
        return tuple(shape[axis] if shape else 0 for shape in self.shapes)

    def as_field(self, axis: int | None = 0, **options: Any) -> Field:
        """With the cast and the padding that it needs to be alike in all places."""
        rows = {
            shape if axis is None else tuple(np.delete(shape, axis))
            for shape in set(self.shapes)
            if all(shape)
        }
        if (
            len(self.dtypes) > 1
            and all(dtype.kind in "biufc" for dtype in self.dtypes)
            and not options.get("unpack")
        ):
            options["dtype"] = np.result_type(*self.dtypes)
        if len(rows) > 1 or (
            axis is None and any(dtype.kind == "V" and not dtype.names for dtype in self.dtypes)
        ):
            options["ragged"] = "pad"
        if axis != 0:
            options["sample_axis"] = axis
        return Field(self.name, **options)


def surveys_of(format: Format, places: Sequence[Place], names: Iterable[str]) -> list[Survey]:
    """Of the readable datasets that every place has, with the same number of axes."""
    found = {name: Survey(name, [], set(), False) for name in names}
    for path, group in places:
        root = format.open(path)
        if group is None and root.is_empty():
            continue
        for name, survey in list(found.items()):
            dataset = root.child(posixpath.join(group or "", name).removesuffix("/."))
            form = _type_and_shape(dataset)
            has_been_read = any(map(math.prod, survey.shapes[:1]))
            if form is None or not (has_been_read or _can_read(format, path, group, name)):
                del found[name]
                continue
            dtype, shape = form
            if not survey.shapes and isinstance(dataset, Dataset):
                found[name] = survey._replace(is_picture=_is_picture(dataset))
            survey.shapes.append(shape)
            if all(shape):
                survey.dtypes.add(dtype.newbyteorder("="))
    return [each for each in found.values() if _is_alike(each)]


def _type_and_shape(node: Node | None) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    """Return None for anything but a dataset of a type that can be read."""
    if not isinstance(node, Dataset):
        return None
    try:
        return placeholders.empty_array_of(node) or (node.dtype, node.shape)
    except (DataProviderError, TypeError, *READ_ERRORS):
        return None


def _can_read(format: Format, path: str, group: str | None, name: str) -> bool:
    """A dataset of which nothing was ever written does not count."""
    for axis in (0, None):
        try:
            site = Site(Examiner(ReadContext(format)), path, group)
            part = scan_part(site, Wanted(fields={"x": Field(name, sample_axis=axis)}))
        except (DataProviderError, OSError, RuntimeError, KeyError, ValueError):
            continue
        return not any(unwritten.rows.is_uniform for unwritten in part.unwritten)
    return False


def _is_alike(survey: Survey) -> bool:
    kinds = {dtype.kind for dtype in survey.dtypes}
    same_type = len(survey.dtypes) == 1 or kinds <= set("biufc") or kinds <= set("SO")
    same_type |= kinds == {"V"} and not any(dtype.names for dtype in survey.dtypes)
    return same_type and len({len(shape) for shape in survey.shapes if all(shape)}) == 1


def _is_picture(dataset: Dataset) -> bool:
    """Whether the whole of it looks like one image or volume, so that its rows would be rows of
    pixels.
    """
    shape = dataset.shape
    if "IMAGE_VERSION" in dataset.attrs:
        return True
    is_colour = len(shape) == 3 and dataset.dtype == np.uint8 and min(shape[0], shape[2]) in (3, 4)
    sides = sorted(shape)[is_colour:]
    if len(sides) < 2 or sides[0] < 16:
        return False
    if is_colour:
        return bool(sides[-1] <= 4 * sides[0])
    is_grey = len(shape) == 2 and dataset.dtype in (np.uint8, np.uint16) and sides[0] >= 128
    return bool(len(shape) <= 3 and sides[-1] <= (2 if is_grey else 1) * sides[0])


def named(fields: Iterable[Field]) -> dict[str, Field]:
    """Padding adds a field of lengths, and a stored one of that name would clash with it."""
    given = {"x" if each.dataset == "." else str(each.dataset): each for each in fields}
    taken = {f"{name}_length" for name, each in given.items() if each.ragged}
    return {f"{name}_stored" if name in taken else name: each for name, each in given.items()}
