"""Some parts in one series of rows: which rows are samples, and of which class."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec.structs import astuple

from dataprovider import machine
from dataprovider.array_types import Array, Mask, Rows
from dataprovider.catalog.classes import Classes
from dataprovider.catalog.gaps import without_crossings
from dataprovider.catalog.selection import Stretches, splits_of
from dataprovider.catalog.unwritten import refuse_unwritten
from dataprovider.errors import ConfigError, DataError
from dataprovider.plan.layout import cut_blocks
from dataprovider.plan.permutation import join
from dataprovider.plan.ranges import Locator, Runs, edges_of
from dataprovider.samples.grid import Grid
from dataprovider.samples.labels import ClassName, NoClass
from dataprovider.samples.part import Part
from dataprovider.samples.stored import Storage
from dataprovider.sizes import format_size
from dataprovider.sources.source import Source

_NO_CLASS, _LEFT_OUT = -1, -2  # as places: a row of a source without classes, and one that is no sample
_COUNTED_AT_A_TIME = 1 << 18
_INDEX_BYTES_PER_ROW = 24  # at its peak, while an index that lists every row is built


class _Parts(list[Part]):
    """They are pickled by column, which for very many takes a third of the time."""

    def __reduce__(self) -> tuple[Any, ...]:
        names = [name for name in Part.__struct_fields__ if name != "storage"]
        columns = {name: list(map(attrgetter(name), self)) for name in names}
        return _restore_parts, (columns, [part.storage and astuple(part.storage) for part in self])


def _restore_parts(columns: dict[str, list[Any]], storages: list[Any]) -> _Parts:
    columns["storage"] = [each and Storage(*each) for each in storages]
    return _Parts(map(Part, *map(columns.__getitem__, Part.__struct_fields__)))


class PartTable:
    """The parts that never change, or those of one snapshot. It takes their labels over, and never changes afterwards.

    Args:
        source_of: The number of each part's source.
        filters: What `filter_function` has kept, by part.
        weighted: Whether `samples` has a list for each class, or one for all.
        first_row: The number of its first row among all rows of the provider.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        parts: list[Part],
        source_of: list[int],
        classes: Classes,
        *,
        weighted: bool,
        filters: Mapping[int, Mask] | None = None,
        first_row: int = 0,
    ) -> None:
        self.parts, self.source_of, self.first_row = _Parts(parts), source_of, first_row
        self.sizes = np.array([part.n_rows for part in parts], np.int64)
        self.chunk_rows = np.array([part.chunk_rows for part in parts], np.int64)
        self._part_of = Locator(edges_of(self.sizes))
        self.n_rows = int(self._part_of.edges[-1])
        self.labelled_by_row = any(part.labels and part.labels.codes is not None for part in parts)
        split_by_row = any(sources[number].split and sources[number].split_by == "row" for number in set(source_of))
        if self.labelled_by_row or filters or split_by_row or any(part.stride > 1 for part in parts):
            _check_index_fits(sum(part.n_rows // part.stride for part in parts))
        self._class_of_part, self._class_of_row = self._assign_classes(sources, classes)
        self.samples = self._samples(sources, filters or {}, len(classes.names) if weighted else None)
        refuse_unwritten(parts, first_row + self._part_of.edges, self.samples)
        self.class_counts = self._count_classes(len(classes.names), weighted)
        """The samples of each class."""
        for part in parts:
            part.labels = part.split_keys = part.overlapping_cuts = None

    def _count_classes(self, n_classes: int, weighted: bool) -> Rows:
        if weighted or not n_classes:
            return np.array([len(each) for each in self.samples[:n_classes]], np.int64)
        (samples,), counts = self.samples, np.zeros(n_classes + 1, np.int64)  # the last is for rows without a class
        if self._class_of_row is None:
            in_parts = np.diff(samples.searchsorted(self.first_row + self._part_of.edges))
            np.add.at(counts, self._class_of_part[in_parts > 0], in_parts[in_parts > 0])
            return counts[:-1]
        for start in range(0, len(samples), _COUNTED_AT_A_TIME):
            places = self.class_places(samples.take(np.arange(start, min(len(samples), start + _COUNTED_AT_A_TIME))))
            counts += np.bincount(places[places >= 0], minlength=len(counts))
        return counts[:-1]

    def class_places(self, rows: Rows) -> Array:
        """The place in `Classes.names` of each row's class."""
        own = rows - self.first_row if self.first_row else rows
        if self._class_of_row is not None:
            return self._class_of_row.take(own)
        return self._class_of_part.take(self._part_of(own))

    def _assign_classes(self, sources: Sequence[Source], classes: Classes) -> tuple[Array, Array | None]:
        """The place of each part's class, and if need be that of each row's."""
        places: dict[object, int] = {name: place for place, name in enumerate(classes.names)}
        dtype, edges = np.min_scalar_type(-len(places) - 2), self._part_of.edges
        of_part = np.full(len(self.parts), _NO_CLASS, dtype)
        of_row = np.empty(self.n_rows, dtype) if self.labelled_by_row else None
        for index, (number, part) in enumerate(zip(self.source_of, self.parts, strict=True)):
            class_name = sources[number].class_name
            if of_row is None and not part.labels and (class_name is None or class_name in places):
                of_part[index] = places.get(class_name, _NO_CLASS)
                continue
            names = part.labels.names if part.labels else [] if class_name is None else [class_name]
            if new := [name for name in names if name not in places and _is_class(name, classes)]:
                raise DataError(f"{part.name} has gained the class {new[0]!r}. Start the provider again to use it.")
            known = np.array([places.get(name, _LEFT_OUT) for name in names] or [_NO_CLASS], dtype)
            of_part[index] = known[0]
            if of_row is not None:
                codes = part.labels.codes if part.labels else None
                of_row[edges[index] : edges[index + 1]] = known[0 if codes is None else codes]
        return of_part, of_row

    def _samples(
        self, sources: Sequence[Source], filters: Mapping[int, Mask], n_classes: int | None
    ) -> list[Runs | Rows]:
        """The rows that are samples: all together, or those of each of `n_classes`."""
        masks, runs = dict(filters), [np.empty((0, 3), np.int64)]
        whole = []  # most parts are one run, and there may be very many
        for index, split in enumerate(splits_of(sources, self.parts, self.source_of)):
            start, stop = self.parts[index].samples or (0, self.parts[index].n_rows)
            if isinstance(split, Stretches):
                runs.append(np.insert(split.runs.clip(start, stop), 0, index, axis=1))
                continue
            if not isinstance(split, bool):
                masks[index] = split & masks[index] if index in masks else split
            whole += [(index, start, stop)] if split is not False else []
        table = np.concatenate([np.array(whole, np.int64).reshape(-1, 3), *runs])
        table = table[table[:, 1] < table[:, 2]]
        if self._class_of_row is None:
            table = table[self._class_of_part[table[:, 0]] != _LEFT_OUT]
        table = table[np.argsort(table[:, 0], kind="stable")]
        indices, starts, stops = without_crossings(table, self.parts).T
        origins = self.first_row + self._part_of.edges[indices]

        by_row = self._class_of_row is not None and (n_classes is not None or (self._class_of_row == _LEFT_OUT).any())
        if not (masks or by_row or any(part.stride > 1 for part in self.parts)):
            every = np.arange(len(indices))
            groups = [every] if n_classes is None else _group(every, self._class_of_part[indices], n_classes)
            return [Runs((origins + starts)[group], (stops - starts)[group]) for group in groups]
        pieces = []
        for index, origin, start, stop in zip(
            *(each.tolist() for each in (indices, origins, starts, stops)), strict=True
        ):
            stride = self.parts[index].stride
            start += -start % stride
            own = (
                np.flatnonzero(masks[index][start:stop:stride])
                if index in masks
                else np.arange(len(range(start, stop, stride)))
            )
            own *= stride
            own += origin + start
            pieces.append(own)
        rows = join(pieces)
        del pieces
        if by_row and (left_out := self.class_places(rows) == _LEFT_OUT).any():
            rows = rows[~left_out]
        return [rows] if n_classes is None else list(_group(rows, self.class_places(rows), n_classes))

    def block_edges(self, block_rows: Rows, cut_grid: Callable[[int, Grid], Rows]) -> Rows:
        """Where the parts' blocks begin and the last one ends. `cut_grid` takes a part's number, and gives its own."""
        on_grid = [(index, part.grid) for index, part in enumerate(self.parts) if part.grid and part.n_rows]
        block_rows = block_rows.copy()
        block_rows[[index for index, _ in on_grid]] = self.sizes[[index for index, _ in on_grid]]
        edges = cut_blocks(self.sizes, block_rows, 0).edges
        more = [self._part_of.edges[index] + cut_grid(index, grid) for index, grid in on_grid]
        return self.first_row + (np.unique(np.concatenate([edges, *more])) if more else edges)


def _is_class(name: ClassName | NoClass, classes: Classes) -> bool:
    return not (isinstance(name, NoClass) or name in classes.left_out or str(name) in classes.left_out)


def _group(items: Rows, places: Array, count: int) -> list[Rows]:
    return np.split(items[np.argsort(places, kind="stable")], np.cumsum(np.bincount(places, minlength=count))[:-1])


def _check_index_fits(n_rows: int) -> None:
    if (needed := n_rows * _INDEX_BYTES_PER_ROW) > machine.memory():
        raise ConfigError(
            f"label, filter_function and a split by row need an index of every row: {format_size(needed)} for "
            f"{n_rows:,} rows, and there is {format_size(machine.memory())} of memory. Use class_name and "
            "split_by='file' or 'range', which need none."
        )
