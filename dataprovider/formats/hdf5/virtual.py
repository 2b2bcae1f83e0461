"""The sources of a virtual dataset. For one that is missing or short, HDF5 would give fill values without a word.

A mapping may be *unlimited*: it goes on as far as its source does, or over sources that are numbered with `%b`. HDF5
then takes the dataset's length from the sources that it happens to be able to open, so that is worked out here too.
"""

import glob
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from dataprovider.errors import DataError
from dataprovider.files import urls
from dataprovider.formats.hdf5.heap_guard import check_every_value
from dataprovider.formats.hdf5.open_files import OpenFiles, child

SourceName = tuple[str, str]
"""A file, and a dataset in it."""

_LOOKED_BEYOND_A_GAP = 16  # numbers that are tried one by one, where the files cannot be listed


class Mapping(NamedTuple):
    """One source, and a bounded selection on either side."""

    source: SourceName
    target: Any
    selection: Any


class Mappings(NamedTuple):
    """Where each part of a virtual dataset comes from, and the shape that this gives it."""

    shape: tuple[int, ...]
    sources: list[SourceName]
    bounds: list[tuple[tuple[int, ...], tuple[int, ...], int]]  # of each mapping: its corners, and its source's number
    pieces: tuple[tuple[int, int, int], ...]  # as in `StoredDataset`; none unless the sources' rows make up all of it
    numbered: bool
    absent: list[str]  # the files that would make a numbered series longer


@dataclass(frozen=True)
class _Slab:
    """A regular selection that is unlimited along one axis. Its *steps* are the indices that it selects there."""

    start: list[int]
    stride: list[int]
    count: list[int]
    block: list[int]
    axis: int

    def steps_within(self, length: int) -> int:
        start, stride, block = (each[self.axis] for each in (self.start, self.stride, self.block))
        if block == h5py.h5s.UNLIMITED:
            return max(0, length - start)
        blocks, rest = divmod(max(0, length - start), stride)
        return blocks * block + min(rest, block)

    def _index_of(self, step: int) -> int:
        blocks, rest = divmod(step, self.block[self.axis])
        return self.start[self.axis] + blocks * self.stride[self.axis] + rest

    def bounded(self, skip: int, steps: int) -> Any:
        """A selection of so many steps, after the first `skip`, which are whole blocks."""
        start, count, block, axis = self.start.copy(), self.count.copy(), self.block.copy(), self.axis
        shape = [a + (n - 1) * stride + b for a, n, stride, b in zip(start, count, self.stride, block, strict=True)]
        shape[axis] = self._index_of(skip + steps - 1) + 1
        space = h5py.h5s.create_simple(tuple(shape))
        space.select_none()
        n_whole, rest = divmod(steps, self.block[axis])
        for first, n_blocks, length in ((skip, n_whole, self.block[axis]), (skip + steps - rest, 1, rest)):
            if n_blocks and length:
                start[axis], count[axis], block[axis] = self._index_of(first), n_blocks, length
                space.select_hyperslab(*map(tuple, (start, count, self.stride, block)), op=h5py.h5s.SELECT_OR)
        return space


def mappings_of(files: OpenFiles, where: str, dataset: Any, own_path: str) -> Mappings:
    return _Sources(files, where, dataset, own_path).mappings()


class _Sources:
    """Looks at each source of one virtual dataset once."""

    def __init__(self, files: OpenFiles, where: str, dataset: Any, own_path: str) -> None:
        self._files, self._where, self._dataset, self._own_path = files, where, dataset, own_path
        self._known: dict[SourceName, tuple[int, tuple[int, ...], bool]] = {}  # number, shape, whether of the same type
        self._absent: list[str] = []
        self._taken_for: dict[str, str] = {}  # the absolute path that each file was taken for

    def mappings(self) -> Mappings:
        stored = self._dataset.virtual_sources()
        slabs = [_unlimited(each.vspace) for each in stored]
        if urls.is_url(self._own_path):
            self._files.access.look_at(self._resolve(each.file_name, each.dset_name)[0] for each in stored)
        found: list[Mapping] = []
        ends: list[tuple[_Slab, int, SourceName]] = []  # the steps that each unlimited one has, and what it lacks next
        for (target, file_name, name, selection), slab in zip(stored, slabs, strict=True):
            if slab is None:
                found += (
                    [Mapping(self._resolve(file_name, name), target, selection)] if target.get_select_npoints() else []
                )
            elif (there := _unlimited(selection)) is None:
                series = list(self._numbered(file_name, name))
                block = slab.block[slab.axis]
                found += [Mapping(each, slab.bounded(n * block, block), selection) for n, each in enumerate(series)]
                ends.append((slab, len(series) * block, self._resolve(file_name, name, len(series))))
            else:
                source = self._resolve(file_name, name)
                steps = there.steps_within(self._look_at(source)[1][there.axis])
                found += [Mapping(source, slab.bounded(0, steps), there.bounded(0, steps))] if steps else []
                ends.append((slab, steps, source))
        shape = self._shape(stored[0].vspace.shape, found, ends) if ends else self._dataset.shape
        runs = [self._check(mapping, shape) for mapping in found]
        bounds = [(*_bounds(each.target), self._known[each.source][0]) for each in found]
        numbered = any(slab and not _unlimited(each.src_space) for each, slab in zip(stored, slabs, strict=True))
        return Mappings(shape, list(self._known), bounds, _pieces(runs, shape), numbered, self._absent)

    def _shape(
        self, declared: tuple[int, ...], found: list[Mapping], ends: list[tuple[_Slab, int, SourceName]]
    ) -> tuple[int, ...]:
        """As long as the longest mapping, which all the unlimited ones must then fill."""
        shape, corners = list(declared), [_bounds(each.target)[1] for each in found]
        for axis in {slab.axis for slab, _, _ in ends}:
            shape[axis] = max((corner[axis] + 1 for corner in corners if corner), default=0)
        for slab, steps, source in ends:
            if steps < slab.steps_within(shape[slab.axis]):
                self._look_at(source)
                raise DataError(f"{self._about(source)} is shorter than the others. HDF5 would give fill values.")
        return tuple(shape)

    def _numbered(self, file_name: str, name: str) -> Iterator[SourceName]:
        """Yield the sources of a series. HDF5 ends it at the first missing one, and would drop all that follow."""
        for number in itertools.count():
            if not self._exists(source := self._resolve(file_name, name, number)):
                break
            yield source
        later_numbers = set(range(number + 1, number + 1 + _LOOKED_BEYOND_A_GAP))
        later_numbers.update(listed for listed in self._listed_numbers(file_name, name, number) if listed > number)
        later = [self._resolve(file_name, name, later_number) for later_number in sorted(later_numbers)]
        if number == 0 or any(map(self._exists, later)):
            raise DataError(
                f"{self._about(source)} is missing from a numbered series. HDF5 would end the dataset there. Put the "
                "source back, or read the other sources themselves."
            )
        watched = [source] if urls.is_url(source[0]) else [source, *later]  # each look at a URL is a request
        self._absent += [path for path, _ in watched if not self._files.access.exists(path)]

    def _listed_numbers(self, file_name: str, name: str, n_found: int) -> set[int]:
        """Return the numbers in the names of the files or datasets that lie beside the last source of a series."""
        if not n_found:
            return set()
        path, _ = self._resolve(file_name, name, n_found - 1)
        if "%b" not in file_name:
            group = child(self._files.file(path), name.partition("%b")[0].rpartition("/")[0] or "/")
            names = [str(key) for key in group or ()]
            pattern = name
        elif urls.is_url(path):
            return set()
        else:
            steps = file_name.split("/")
            depth = next(depth for depth, step in enumerate(steps) if "%b" in step)
            folder = Path(path, *[".."] * (len(steps) - depth))  # the one that has the numbered names
            names = glob.glob("*", root_dir=os.path.normpath(folder))
            pattern = file_name
        start = pattern.partition("%b")[0].rpartition("/")[2].replace("%%", "%")
        matches = [re.match(re.escape(start) + "([0-9]+)", listed) for listed in names]
        return {int(match[1]) for match in matches if match}

    def _resolve(self, file_name: str, name: str, number: int = 0) -> SourceName:
        file_name, name = (
            "%".join(part.replace("%b", str(number)) for part in each.split("%%")) for each in (file_name, name)
        )
        if urls.is_url(self._own_path) and file_name != ".":
            path = self._files.access.linked(self._own_path, file_name)
        else:
            path = _virtual_file(file_name, self._own_path)
        if os.path.isabs(file_name):
            self._refuse_namesakes(os.path.normpath(file_name), path)
        return path, name

    def _refuse_namesakes(self, stored: str, path: str) -> None:
        """A source that is not where it was is looked for by its name, which two of them may share."""
        other = self._taken_for.setdefault(path, stored)
        if other != stored and os.path.realpath(other) != os.path.realpath(stored):
            raise DataError(
                f"{self._where} is virtual, but its sources {other} and {stored} are not both there, and the same file "
                f"would be read for both: {path}. Put them back in their folders, or write the virtual dataset with "
                "relative paths."
            )

    def _exists(self, source: SourceName) -> bool:
        return self._files.access.exists(source[0]) and child(self._files.file(source[0]), source[1]) is not None

    def _about(self, source: SourceName) -> str:
        return f"{self._where} is virtual, and its source {source[1]!r} in {source[0]}"

    def _look_at(self, source: SourceName) -> tuple[int, tuple[int, ...], bool]:
        if source not in self._known:
            if not self._exists(source):
                raise DataError(f"{self._about(source)} is missing. HDF5 would give fill values. Put the source there.")
            found = self._files.file(source[0])[source[1]]
            check_every_value(found)
            same_type = found.id.get_type().equal(self._dataset.id.get_type())
            self._known[source] = len(self._known), (0,) if found.shape is None else found.shape, same_type
        return self._known[source]

    def _check(self, mapping: Mapping, shape: tuple[int, ...]) -> tuple[int, int, int, int] | None:
        """Refuse a short source. If whole rows are mapped: their start and stop, the source, and their start there."""
        source, target, selection = mapping
        number, held, same_type = self._look_at(source)
        if selection.get_select_type() == h5py.h5s.SEL_ALL:
            short = math.prod(held) < target.get_select_npoints()
        else:
            short = any(last >= length for last, length in zip(selection.get_select_bounds()[1], held, strict=False))
        if short:
            raise DataError(f"{self._about(source)} has the shape {held}, which is less than is mapped from it.")
        here, there = _whole_rows(target, shape), _whole_rows(selection, held)
        if same_type and held[1:] == shape[1:] and here and there and len(here) == len(there):
            return here.start, here.stop, number, there.start
        return None


def _unlimited(space: Any) -> _Slab | None:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    start, stride, count, block = map(list, space.get_regular_hyperslab())
    axes = [axis for axis, pair in enumerate(zip(count, block, strict=True)) if h5py.h5s.UNLIMITED in pair]
    return _Slab(start, stride, count, block, axes[0]) if axes else None


def _bounds(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return space.get_select_bounds() if space.shape else ((), ())


def _whole_rows(selection: Any, shape: tuple[int, ...]) -> range | None:
    """The rows that a selection is, if it is consecutive whole rows."""
    if not shape:
        return None
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    low, high = selection.get_select_bounds()
    rows = range(low[0], high[0] + 1)
    whole = [(0, length - 1) for length in shape[1:]] == list(zip(low[1:], high[1:], strict=True))
    return rows if whole and selection.get_select_npoints() == len(rows) * math.prod(shape[1:]) else None


def _pieces(runs: list[tuple[int, int, int, int] | None], shape: tuple[int, ...]) -> tuple[tuple[int, int, int], ...]:
    known = sorted(run for run in runs if run)
    if not known or len(known) < len(runs):
        return ()
    starts, stops = [run[0] for run in known], [run[1] for run in known]
    if [*starts, shape[0]] != [0, *stops]:
        return ()
    return tuple((start, source, start_there) for start, _, source, start_there in known)


def _virtual_file(name: str, own: str) -> str:
    """The file that HDF5 will take for a source, by its own order of search. Only the system can follow a `..`."""
    if name == ".":
        return own
    if os.path.isabs(name) and os.path.exists(name):
        return name
    origin, relative = os.path.dirname(own), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = [each.replace("${ORIGIN}", origin) for each in os.environ.get("HDF5_VDS_PREFIX", "").split(":") if each]
    folders = [*prefixes, origin, os.getcwd(), os.path.dirname(os.path.realpath(own))]
    candidates = [str(Path(folder, relative).absolute()) for folder in folders]
    return next((each for each in candidates if os.path.exists(each)), os.path.join(origin, name))
