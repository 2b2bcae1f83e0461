"""Work out which part of a virtual dataset comes from which source, and refuse short sources.

A virtual dataset is a list of *mappings*, each from a selection in a source to one in the dataset.
A mapping may be *unlimited*: it goes on as far as its source does, or over a numbered series of
sources. HDF5 then takes the dataset's length from the sources that it happens to be able to open,
so the true length is worked out here too.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py

from dataprovider.errors import DataError
from dataprovider.formats.hdf5.open_files import OpenFiles
from dataprovider.formats.hdf5.stored import Corner, Piece
from dataprovider.formats.hdf5.virtual_sources import OpenedSource, SourceFinder, SourceName


class VirtualLayout(NamedTuple):
    """Where each part of a virtual dataset comes from, and the shape that this gives it."""

    shape: tuple[int, ...]
    sources: list[SourceName]
    bounds: list[tuple[Corner, Corner, int]]  # each mapping's first and last corner, and source
    pieces: tuple[Piece, ...]  # none unless whole rows of the sources make up all of the dataset
    is_numbered: bool  # Some of its sources are a numbered series.
    absent: list[str]  # the files that would make such a series longer


class _BoundedMapping(NamedTuple):
    """One source, and h5py's selection on either side. Neither is unlimited."""

    source: SourceName
    in_virtual: Any
    in_source: Any


@dataclass(frozen=True)
class _UnlimitedSelection:
    """A regular hyperslab that is unlimited along `axis`. The lists are as HDF5 has them.

    Its *steps* are the indices that it selects along that axis, counted from 0.
    """

    start: list[int]
    stride: list[int]
    count: list[int]
    block: list[int]
    axis: int

    @classmethod
    def of(cls, space: Any) -> "_UnlimitedSelection | None":
        """Return None if h5py's selection is bounded."""
        if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
            return None
        start, stride, count, block = map(list, space.get_regular_hyperslab())
        for axis in range(len(start)):
            if h5py.h5s.UNLIMITED in (count[axis], block[axis]):
                return cls(start, stride, count, block, axis)
        return None

    @property
    def block_length(self) -> int:
        return self.block[self.axis]

    def steps_within(self, length: int) -> int:
        """Return how many steps lie on an axis of this length."""
        after_start = max(0, length - self.start[self.axis])
        if self.block_length == h5py.h5s.UNLIMITED:
            return after_start
        n_blocks, rest = divmod(after_start, self.stride[self.axis])
        return n_blocks * self.block_length + min(rest, self.block_length)

    def bounded(self, first_step: int, n_steps: int) -> Any:
        """Return h5py's selection of some steps. The first of them must begin a block."""
        shape = []
        for start, stride, count, block in zip(
            self.start, self.stride, self.count, self.block, strict=True
        ):
            shape.append(start + (count - 1) * stride + block)
        shape[self.axis] = self._index_of(first_step + n_steps - 1) + 1
        space = h5py.h5s.create_simple(tuple(shape))
        space.select_none()
        n_blocks, rest = divmod(n_steps, self.block_length)
        if n_blocks:
            self._add_blocks(space, first_step, n_blocks, self.block_length)
        if rest:
            self._add_blocks(space, first_step + n_steps - rest, 1, rest)
        return space

    def _add_blocks(self, space: Any, first_step: int, n_blocks: int, length: int) -> None:
        start = self._with_value(self.start, self._index_of(first_step))
        count = self._with_value(self.count, n_blocks)
        block = self._with_value(self.block, length)
        space.select_hyperslab(start, count, tuple(self.stride), block, op=h5py.h5s.SELECT_OR)

    def _with_value(self, of_axes: list[int], value: int) -> tuple[int, ...]:
        return (*of_axes[: self.axis], value, *of_axes[self.axis + 1 :])

    def _index_of(self, step: int) -> int:
        n_blocks, rest = divmod(step, self.block_length)
        return self.start[self.axis] + n_blocks * self.stride[self.axis] + rest


class _End(NamedTuple):
    """Where an unlimited mapping runs out."""

    selection: _UnlimitedSelection  # in the virtual dataset
    n_steps: int  # that its sources fill
    source: SourceName  # that would have to hold the next step


def layout_of(files: OpenFiles, where: str, dataset: Any, holder_path: str) -> VirtualLayout:
    """Return the layout of h5py's virtual dataset. Raise if a source is missing or too short."""
    finder = SourceFinder(files, where, dataset, holder_path)
    declared = dataset.virtual_sources()
    finder.announce(declared)

    mappings: list[_BoundedMapping] = []
    ends: list[_End] = []
    is_numbered = False
    for in_virtual, file_name, name, in_source in declared:
        unlimited = _UnlimitedSelection.of(in_virtual)
        if unlimited is None:
            if in_virtual.get_select_npoints():
                source = finder.resolve(file_name, name)
                mappings.append(_BoundedMapping(source, in_virtual, in_source))
            continue
        unlimited_in_source = _UnlimitedSelection.of(in_source)
        if unlimited_in_source is None:  # Each block comes from another source.
            is_numbered = True
            n_steps = 0
            series = finder.numbered_series(file_name, name)
            for source in series:
                block = unlimited.bounded(n_steps, unlimited.block_length)
                mappings.append(_BoundedMapping(source, block, in_source))
                n_steps += unlimited.block_length
            ends.append(_End(unlimited, n_steps, finder.resolve(file_name, name, len(series))))
        else:
            source = finder.resolve(file_name, name)
            length = finder.open(source).shape[unlimited_in_source.axis]
            n_steps = unlimited_in_source.steps_within(length)
            if n_steps:
                filled = unlimited.bounded(0, n_steps)
                taken = unlimited_in_source.bounded(0, n_steps)
                mappings.append(_BoundedMapping(source, filled, taken))
            ends.append(_End(unlimited, n_steps, source))

    if ends:
        shape = _shape_of_unlimited(finder, declared[0].vspace.shape, mappings, ends)
    else:
        shape = dataset.shape
    bounds = []
    for mapping in mappings:
        _refuse_short_source(finder, mapping)
        first, last = _corners_of(mapping.in_virtual)
        bounds.append((first, last, finder.opened[mapping.source].number))
    pieces = _as_pieces(mappings, finder.opened, shape)
    return VirtualLayout(shape, list(finder.opened), bounds, pieces, is_numbered, finder.absent)


def _shape_of_unlimited(
    finder: SourceFinder,
    declared_shape: tuple[int, ...],
    mappings: list[_BoundedMapping],
    ends: list[_End],
) -> tuple[int, ...]:
    """Make the dataset as long as its longest mapping. Raise unless all unlimited ones fill it."""
    shape = list(declared_shape)
    last_corners = [_corners_of(mapping.in_virtual)[1] for mapping in mappings]
    for axis in {end.selection.axis for end in ends}:
        shape[axis] = max((corner[axis] + 1 for corner in last_corners if corner), default=0)
    for selection, n_steps, source in ends:
        if n_steps < selection.steps_within(shape[selection.axis]):
            finder.open(source)  # If it is missing altogether, the error should say that.
            problem = "is shorter than the others. HDF5 would give fill values."
            raise DataError(f"{finder.describe(source)} {problem}")
    return tuple(shape)


def _refuse_short_source(finder: SourceFinder, mapping: _BoundedMapping) -> None:
    shape = finder.open(mapping.source).shape
    if mapping.in_source.get_select_type() == h5py.h5s.SEL_ALL:
        is_short = math.prod(shape) < mapping.in_virtual.get_select_npoints()
    else:
        _, last_corner = mapping.in_source.get_select_bounds()
        is_short = any(last >= length for last, length in zip(last_corner, shape, strict=False))
    if is_short:
        problem = f"has the shape {shape}, which is less than is mapped from it."
        raise DataError(f"{finder.describe(mapping.source)} {problem}")


def _corners_of(selection: Any) -> tuple[Corner, Corner]:
    """Return the first and the last corner of the box around a selection."""
    if not selection.shape:
        return (), ()
    first, last = selection.get_select_bounds()
    return first, last


def _as_pieces(
    mappings: list[_BoundedMapping],
    sources: dict[SourceName, OpenedSource],
    shape: tuple[int, ...],
) -> tuple[Piece, ...]:
    """Return no pieces unless unconverted, whole rows cover the dataset without gap or overlap."""
    runs = []
    for mapping in mappings:
        source = sources[mapping.source]
        if not source.has_same_type or source.shape[1:] != shape[1:]:
            return ()
        rows = _whole_rows(mapping.in_virtual, shape)
        source_rows = _whole_rows(mapping.in_source, source.shape)
        if not rows or not source_rows or len(rows) != len(source_rows):
            return ()
        runs.append((rows.start, rows.stop, source.number, source_rows.start))

    pieces = []
    covered = 0
    for start, stop, source_number, source_start in sorted(runs):
        if start != covered:
            return ()
        pieces.append((start, source_number, source_start))
        covered = stop
    if not pieces or covered != shape[0]:
        return ()
    return tuple(pieces)


def _whole_rows(selection: Any, shape: tuple[int, ...]) -> range | None:
    """Return the rows of a selection, or None unless it is made of consecutive whole rows."""
    if not shape:
        return None
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    first, last = selection.get_select_bounds()
    if any(first[1:]) or tuple(index + 1 for index in last[1:]) != shape[1:]:
        return None
    rows = range(first[0], last[0] + 1)
    if selection.get_select_npoints() != len(rows) * math.prod(shape[1:]):
        return None  # It has holes.
    return rows
