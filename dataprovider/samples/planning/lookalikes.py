"""Groups that differ from an earlier one only in where their bytes lie.

A file may have a hundred thousand groups. Such a group gets a copy of the earlier one's part, with
its own addresses. That is only for plain datasets that no convention gives a meaning. Any other
group is scanned in full.
"""

import posixpath
from collections.abc import Callable, Hashable
from typing import NamedTuple

from msgspec.structs import replace

from dataprovider.errors import DataProviderError
from dataprovider.formats.nodes import Glance
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.memory import records
from dataprovider.samples.conventions import names
from dataprovider.samples.field import Field
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.origins.origin import Origin, decode_origins
from dataprovider.samples.part import Part
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.parts import Site, Wanted, checksum_of, scan_part
from dataprovider.samples.stored import Storage


class _Model(NamedTuple):
    """A part that others may be copied from."""

    part: Part
    origins: dict[str, tuple[Origin, int]]  # each with the place of its dataset among the glances
    presences: dict[str, Origin]  # These are the same in every group that lacks nothing.


class Lookalikes:
    """Scans the groups of one file."""

    def __init__(self, context: ReadContext, path: str, wanted: Wanted) -> None:
        self._path = path
        self._wanted = wanted
        self._fields = [wanted.fields[output] for output in sorted(wanted.fields)]
        self._models: dict[Hashable, _Model | None] = {}
        is_remote = context.format.stamp_of(path).is_remote
        needs_values = bool(wanted.label or wanted.split_by or wanted.segments)
        self._applies = all(map(_is_plain, self._fields)) and not (needs_values or is_remote)

    def scan(self, site: Site) -> Part:
        """Return what `scan_part` would."""
        glances = None
        if self._applies and site.group:
            dataset_names = self._dataset_names(site.group, site.with_keys)
            glances = self._glance_at(site.examiner, dataset_names)
        if glances is None:
            return scan_part(site, self._wanted)

        # Two names of the fields may lead to one dataset in one group, and to two in another.
        sameness = tuple(map(dataset_names.index, dataset_names))
        likeness = (sameness, *(glance.likeness for glance in glances))
        model = self._models.get(likeness)
        if model:
            return _copy(model, site.name, glances)
        part = scan_part(site, self._wanted)
        if likeness not in self._models:
            self._models[likeness] = _model_of(part, glances)
        return part

    def _dataset_names(self, group: str, with_keys: Callable[[Field], Field]) -> list[str]:
        fields = map(with_keys, self._fields)
        return [
            posixpath.normpath(posixpath.join(group, name))
            for field in fields
            for name in field.datasets
        ]

    def _glance_at(self, examiner: Examiner, dataset_names: list[str]) -> list[Glance] | None:
        """Return a glance for each name, or None unless all the datasets are plain."""
        glances: dict[str, Glance] = {}
        for name in dict.fromkeys(dataset_names):
            if names.is_telling_name(name):
                return None
            try:
                glance = examiner.root(self._path).glance(name, names.TELLING_ATTRIBUTES)
            except (DataProviderError, TypeError, *READ_ERRORS):
                return None  # The full scan says what is wrong.
            if glance is None:
                return None
            glances[name] = glance
        return [glances[name] for name in dataset_names]


def _is_plain(field: Field) -> bool:
    is_elsewhere = field.attribute or field.file or field.values or field.index
    return not (is_elsewhere or field.is_flat or field.unpack)


def _model_of(part: Part, glances: list[Glance]) -> _Model | None:
    """Return None unless a copy of the part, made for its own group, is that part again."""
    if not part.storage:
        return None
    places = {glance.info.name: place for place, glance in enumerate(glances)}
    model = _Model(part, {}, {})
    for array, origin in decode_origins(part.key).items():
        if origin.presence:
            model.presences[array] = origin
        elif origin.dataset and origin.dataset.name in places:
            model.origins[array] = (origin, places[origin.dataset.name])
        else:
            return None
    if _copy(model, part.name, glances) != part:
        return None
    return model


def _copy(model: _Model, name: str, glances: list[Glance]) -> Part:
    storage = model.part.storage
    assert storage
    origins = {}
    extents = {}
    for array, (origin, place) in model.origins.items():
        glance = glances[place]
        origins[array] = replace(origin, dataset=glance.info)
        if array in storage.extents and glance.extents is not None:
            extents[array] = glance.extents.astype("i8", copy=False).tobytes()
    return replace(
        model.part,
        name=name,
        key=records.encode(origins | model.presences),
        checksum=checksum_of([glance.checksum for glance in glances]),
        storage=Storage(storage.layout, extents),
    )
