"""Groups that differ from an earlier one only in where their bytes lie. A file may have a hundred thousand of them."""

import posixpath
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
from msgspec.structs import replace

from dataprovider.errors import DataProviderError
from dataprovider.memory import records
from dataprovider.samples.field import Field
from dataprovider.samples.part import Part
from dataprovider.samples.stored import Storage
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.scanning import addresses, names, storage
from dataprovider.sources.hdf5.scanning.parts import Wanted, checksum_of, chunks_to_list, scan_part
from dataprovider.sources.hdf5.scanning.storage import Examined, Examiner
from dataprovider.sources.hdf5.stored import Origin, decode_origins


class _Seen(NamedTuple):
    """One dataset of a group."""

    examined: Examined
    extents: bytes | None
    likeness: tuple[Any, ...]  # all that the rest of the scan would look at


class _Model(NamedTuple):
    part: Part
    origins: dict[str, tuple[Origin, int]]  # each with the place of its dataset among those of the fields
    presences: dict[str, Origin]  # these are the same in every group that lacks nothing


class Lookalikes:
    """Scans the groups of one file. One that is like an earlier one gets a copy of that part, with its own addresses.

    That is only for plain datasets that no convention gives a meaning. Any other group is scanned in full.
    """

    def __init__(self, files: OpenFiles, path: str, wanted: Wanted, n_parts: int) -> None:
        self._files, self._path, self._wanted, self._n_parts = files, path, wanted, n_parts
        self._stamp = files.access.stamp_of(path)
        self._fields = [wanted.fields[output] for output in sorted(wanted.fields)]
        plain = not any(field.attribute or field.file or field.is_flat or field.unpack for field in self._fields)
        self._applies = plain and not (wanted.label or wanted.split_by or self._stamp.is_remote)
        self._contiguous: dict[tuple[Any, ...], Examined] = {}
        self._models: dict[tuple[Any, ...], _Model | None] = {}

    def scan(self, group: str | None, for_group: Callable[[Field], Field] | None, parallel: dict[Field, str]) -> Part:
        examiner = Examiner(self._files, chunks_to_list(self._n_parts))
        fields = map(for_group, self._fields) if for_group else self._fields
        seen = self._look_at(examiner, group, list(fields)) if self._applies and group else None
        likeness = tuple(each.likeness for each in seen or ())
        if seen and (model := self._models.get(likeness)):
            return _copy(model, f"{self._path}::{group}", seen)
        options: dict[str, Any] = dict(parallel=parallel, for_group=for_group, n_parts=self._n_parts)
        part = scan_part(self._files, self._path, group, self._wanted, examiner=examiner, **options)
        if seen and likeness not in self._models:
            self._models[likeness] = _model_of(part, seen)
        return part

    def _look_at(self, examiner: Examiner, group: str, fields: list[Field]) -> list[_Seen] | None:
        """The dataset of each name in the fields, or None unless all are plain."""
        paths = [posixpath.normpath(posixpath.join(group, name)) for field in fields for name in field.datasets]
        try:
            found = {name: self._dataset(examiner, name) for name in dict.fromkeys(paths)}
        except (DataProviderError, KeyError, OSError, RuntimeError, TypeError, ValueError):
            return None  # the full scan says what is wrong
        seen = [each for each in map(found.get, paths) if each]
        sameness = tuple(map(paths.index, paths))  # two names may lead to one dataset in one group only
        return [each._replace(likeness=(*each.likeness, sameness)) for each in seen] if all(found.values()) else None

    def _dataset(self, examiner: Examiner, name: str) -> _Seen | None:
        dataset = h5py.h5d.open(self._files.file(self._path).id, name.encode())
        if names.may_have_a_meaning(name, dataset) or h5py.h5f.get_name(dataset) != self._path.encode():
            return None
        offset, size = dataset.get_offset(), dataset.get_storage_size()
        form = dataset.get_type().encode(), dataset.shape, size if offset else None
        if offset and (model := self._contiguous.get(form)) and offset + size <= self._stamp.size:
            checksum = zlib.crc32(storage.ends_of(self._files.access, self._stamp, offset, size))
            examined = replace(model, stored=replace(model.stored, name=name, offset=offset), checksum=checksum)
        else:
            examined = examiner.examine(self._path, name, h5py.Dataset(dataset, readonly=True))
        stored = examined.stored
        if stored.route not in ("map", "chunks") or examined.stamps != [self._stamp] or examined.written is not None:
            return None
        if stored.route == "map":
            self._contiguous[form] = examined
        extents = addresses.extents_of(stored, {self._stamp: 0})
        how = stored.route, stored.chunks, stored.pipeline, stored.chunk_list is None
        if extents is None:
            return _Seen(examined, None, (form, how))
        return _Seen(examined, extents.astype("i8").tobytes(), (form, how, len(extents) == 1))


def _model_of(part: Part, seen: list[_Seen]) -> _Model | None:
    """None unless a copy of the part, made for its own group, is that part again."""
    places = {each.examined.stored.name: place for place, each in enumerate(seen)}
    origins = decode_origins(part.key)
    presences = {name: origins.pop(name) for name in list(origins) if origins[name].presence}
    if not part.storage or not all(each.dataset and each.dataset.name in places for each in origins.values()):
        return None
    placed = {name: (each, places[each.dataset.name]) for name, each in origins.items() if each.dataset}
    model = _Model(part, placed, presences)
    return model if _copy(model, part.name, seen) == part else None


def _copy(model: _Model, name: str, seen: list[_Seen]) -> Part:
    assert model.part.storage
    origins = {array: replace(each, dataset=seen[at].examined.stored) for array, (each, at) in model.origins.items()}
    extents = {array: seen[model.origins[array][1]].extents or b"" for array in model.part.storage.extents}
    return replace(
        model.part,
        name=name,
        key=records.encode(origins | model.presences),
        checksum=checksum_of([each.examined for each in seen]),
        storage=Storage(model.part.storage.layout, extents, {}),
    )
