"""The sources of a virtual dataset. For one that is missing or short, HDF5 would give fill values without a word."""

import math
import os
from typing import Any, NamedTuple

import h5py

from dataprovider.errors import DataError
from dataprovider.sources.hdf5.open_files import OpenFiles, find

SourceName = tuple[str, str]
"""A file, and a dataset in it."""


class Mappings(NamedTuple):
    sources: list[SourceName]
    least_extent: tuple[int, ...]  # of any mapping, on each axis
    pieces: tuple[tuple[int, int, int], ...]  # as in `StoredDataset`; none unless the sources' rows make up all of it


def mappings_of(files: OpenFiles, where: str, dataset: Any, own_path: str) -> Mappings:
    sources: dict[
        SourceName, tuple[int, tuple[int, ...], bool]
    ] = {}  # the number, the shape, whether the type is equal
    extent, runs = dataset.shape, list[tuple[int, int, int, int] | None]()
    for target, file_name, name, selection in dataset.virtual_sources():
        if "%b" in file_name or "%b" in name:  # a numbered series, which HDF5 ends at the first gap
            runs.append(None)
            continue
        path, name = _virtual_file(file_name.replace("%%", "%"), own_path), name.replace("%%", "%")
        problem = f"{where} is virtual, and its source {name!r} in {path}"
        if (path, name) not in sources:
            if not os.path.exists(path) or name not in files.file(path):
                raise DataError(f"{problem} is missing. HDF5 would give fill values. Put the source there.")
            source = find(files, path, name)
            same_type = source.id.get_type().equal(dataset.id.get_type())
            sources[path, name] = len(sources), (0,) if source.shape is None else source.shape, same_type
        number, held, same_type = sources[path, name]
        if not _bounded(target):
            runs.append(None)
            continue
        if selection.get_select_type() == h5py.h5s.SEL_ALL:
            short = math.prod(held) < target.get_select_npoints()
        else:
            short = any(last >= length for last, length in zip(selection.get_select_bounds()[1], held, strict=False))
        if short:
            raise DataError(f"{problem} has the shape {held}, which is less than is mapped from it.")
        low, high = target.get_select_bounds()
        extent = tuple(min(least, b - a + 1) for least, a, b in zip(extent, low, high, strict=True))
        here, there = _whole_rows(target, dataset.shape), _whole_rows(selection, held)
        alike = same_type and held[1:] == dataset.shape[1:]
        if alike and here and there and len(here) == len(there):
            runs.append((here.start, here.stop, number, there.start))
        else:
            runs.append(None)
    return Mappings(list(sources), extent, _pieces(runs, dataset.shape))


def _whole_rows(selection: Any, shape: tuple[int, ...]) -> range | None:
    """The rows that a selection is, if it is consecutive whole rows."""
    if not shape:
        return None
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not _bounded(selection):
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


def _bounded(space: Any) -> bool:
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        return not any(h5py.h5s.UNLIMITED in each for each in space.get_regular_hyperslab())
    return bool(space.get_select_npoints() and space.shape)


def _virtual_file(name: str, own: str) -> str:
    """The file that HDF5 will take for a source, by its own order of search."""
    if name == ".":
        return own
    if os.path.isabs(name) and os.path.exists(name):
        return name
    origin, relative = os.path.dirname(own), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = [each.replace("${ORIGIN}", origin) for each in os.environ.get("HDF5_VDS_PREFIX", "").split(":") if each]
    folders = [*prefixes, origin, os.getcwd(), os.path.dirname(os.path.realpath(own))]
    candidates = [os.path.abspath(os.path.join(folder, relative)) for folder in folders]
    return next((each for each in candidates if os.path.exists(each)), os.path.join(origin, name))
