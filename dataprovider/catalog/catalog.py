"""The index of all the data: its parts, fields, classes and samples, as the order and the readers need them."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataprovider import machine
from dataprovider.array_types import Array, Mask, Rows
from dataprovider.catalog import schema
from dataprovider.catalog.classes import Classes, find_classes, weigh
from dataprovider.catalog.options import CatalogOptions
from dataprovider.catalog.selection import split_masks
from dataprovider.errors import ConfigError, DataError, some
from dataprovider.plan import layout
from dataprovider.plan.ranges import Locator, Runs, edges_of
from dataprovider.plan.state import Identity
from dataprovider.plan.stream import Rules
from dataprovider.sizes import format_size
from dataprovider.sources.labels import ClassName
from dataprovider.sources.source import LiveSource, Part, Source

_INDEX_BYTES_PER_ROW = 24  # at its peak, while an index that lists every row is built


@dataclass
class Found:
    """What a scan found. Parts of live sources come last, so that the others keep their row and block numbers."""

    parts: list[Part]
    source_of: list[int]  # for each part
    classes: Classes
    filters: dict[int, Mask] = field(default_factory=dict)  # by part


class FileRows(NamedTuple):
    """Some rows of one part, and their places among the rows that were asked for."""

    part: int
    rows: Rows
    places: Rows | slice


def classes_of(sources: Sequence[Source], parts: Sequence[Part], options: CatalogOptions) -> Classes:
    labels = {name for part in parts if part.labels for name in part.labels.names}
    mentions: list[tuple[Sequence[ClassName], bool]] = []
    for source in sources:
        if source.class_name is not None:
            mentions.append(([source.class_name], False))
        elif source.label is not None and labels:
            mentions.append((list(labels), True))
            labels = set()
    return find_classes(mentions, options.class_index_map)


class Catalog:
    def __init__(self, sources: Sequence[Source], found: Found, options: CatalogOptions) -> None:
        self.parts, self.source_of, self.classes = found.parts, found.source_of, found.classes
        self.live = [index for index, source in enumerate(sources) if isinstance(source, LiveSource)]
        self._mapped = options.class_index_map is not None
        self.seeded = any(source.seeded for source in sources)
        self.longest_first = any(source.longest_first for source in sources)
        self.prefetches = any(type(source).prefetch is not Source.prefetch for source in sources)
        owners = [sources[index] for index in found.source_of]
        self.n_static = sum(not isinstance(owner, LiveSource) for owner in owners)
        filled = [(owner, part) for owner, part in zip(owners, self.parts, strict=True) if part.n_rows]
        if not filled:
            raise DataError(f"There are no rows in {some([part.name for part in self.parts]) or 'the sources'}.")
        self.fields = schema.unify(filled)
        self.cached = {each.name: each.cache_bytes for each in self.fields if each.cache_bytes}
        self.uniform = not self.seeded and all(each.fixed for each in self.fields)
        """Whether any number of batches can be gathered as one array for each field."""
        self.row_bytes = max(1, *(_row_bytes(part) for _, part in filled))

        sizes = np.array([part.n_rows for part in self.parts], np.int64)
        self.part_of = Locator(edges_of(sizes))
        by_row = any(part.labels and part.labels.codes is not None for part in self.parts)
        if by_row or found.filters or any(each.split and each.split_by == "row" for each in sources):
            _check_index_fits(int(sizes.sum()))
        self._class_of_part, self._class_of_row = self._assign_classes(owners, by_row)
        self._class_index = np.array(self.classes.indices, np.int64)
        self.extras = self._extras(options, sources, filled)

        weighted = options.class_weights is not None
        samples = self._samples(sources, found.filters, len(self.classes.names) if weighted else None)
        n_rows = sum(len(rows) for rows in samples)
        if not n_rows:
            raise ConfigError("No rows are left after split, filter_function and windows. Widen one of them.")
        weights: list[float] = []
        if options.class_weights is not None:
            every = weigh(self.classes, options.class_weights, self._stored_by_class(), [len(each) for each in samples])
            samples = [rows for rows, weight in zip(samples, every, strict=True) if weight]
            weights = [weight for weight in every if weight]

        static_bytes = int(sizes[: self.n_static].sum()) * self.row_bytes
        target = layout.block_bytes(options.shuffle_window, static_bytes, 1 if by_row else len(samples))
        chunk_rows = np.array([part.chunk_rows for part in self.parts], np.int64)
        self.block_of = layout.cut_blocks(sizes, chunk_rows, target // self.row_bytes)
        pools = [layout.Pool.of(rows, self.block_of) for rows in samples]
        self.layout = layout.Layout(self.block_of, pools, options.shuffle_window, self.row_bytes, in_step=by_row)
        self.n_static_blocks = int(self.block_of.edges.searchsorted(self.part_of.edges[self.n_static]))
        self.n_cacheable = self.n_static_blocks if self.cached else 0
        """Blocks below this number go through the cache."""
        self.rules = Rules(
            options.shuffle,
            options.drop_last,
            options.even_batches,
            options.wrap_examples,
            options.epoch_size,
            n_rows,
            tuple(weights),
            tuple(len(pool) for pool in pools) if weights else (),
            self.layout.windowed,
        )
        self.found = found if self.live else None
        if not self.live:
            for part in self.parts:
                part.labels = None

    def _assign_classes(self, owners: Sequence[Source], by_row: bool) -> tuple[Array, Array | None]:
        """The place in `classes.names` of each part's class (-1 for none), and if need be that of each row's."""
        places = {name: place for place, name in enumerate(self.classes.names)}
        dtype = np.min_scalar_type(-len(places) - 1)
        of_part = np.full(len(self.parts), -1, dtype)
        of_row = np.empty(self.part_of.edges[-1], dtype) if by_row else None
        for index, (owner, part) in enumerate(zip(owners, self.parts, strict=True)):
            names = part.labels.names if part.labels else [] if owner.class_name is None else [owner.class_name]
            if new := [name for name in names if name not in places]:
                raise DataError(f"{part.name} has gained the class {new[0]!r}. Start the provider again to use it.")
            known = np.array([places[name] for name in names] or [-1], dtype)
            of_part[index] = known[0]
            if of_row is not None:
                codes = part.labels.codes if part.labels else None
                of_row[self.part_of.edges[index] : self.part_of.edges[index + 1]] = known[0 if codes is None else codes]
        return of_part, of_row

    def _extras(
        self, options: CatalogOptions, sources: Sequence[Source], filled: list[tuple[Source, Part]]
    ) -> list[str]:
        classless = [part.name for owner, part in filled if owner.class_name is None and owner.label is None]
        labelled = any(source.label is not None for source in sources)
        wanted = {
            "class_index": labelled if options.make_class_index is None else options.make_class_index,
            "one_hot": options.make_one_hot,
            "file_index": options.make_file_index,
        }
        needs = [f"make_{name}" for name in ("class_index", "one_hot") if wanted[name]]
        needs += ["class_weights"] if options.class_weights is not None else []
        if needs and classless:
            raise ConfigError(f"{needs[0]} needs classes. Give the source of {classless[0]} a class_name or a label.")
        extras = [name for name, on in wanted.items() if on]
        names = [each.name for each in self.fields]
        added = extras + [f"{each.name}_length" for each in self.fields if each.ragged == "pad" and each.shape]
        if clashes := [name for name in added if name in names]:
            raise ConfigError(
                f"A batch would have two fields named {clashes[0]!r}. Rename yours with fields={{'name': 'dataset'}}."
            )
        return extras

    def _samples(self, sources: Sequence[Source], filters: dict[int, Mask], n_classes: int | None) -> list[Runs | Rows]:
        """The rows that are samples: all together, or those of each of `n_classes`."""
        by_source: dict[int, list[int]] = {}
        for index, source in enumerate(self.source_of):
            by_source.setdefault(source, []).append(index)
        masks: dict[int, Mask] = dict(filters)
        spans = np.array([part.samples or (0, part.n_rows) for part in self.parts], np.int64)
        for source, members in by_source.items():
            splits = split_masks(sources[source], [self.parts[index] for index in members])
            for index, split in zip(members, splits, strict=True):
                if not isinstance(split, bool):
                    masks[index] = split & masks[index] if index in masks else split
                elif not split:
                    spans[index] = 0
        origins = self.part_of.edges[:-1]
        starts, lengths = origins + spans[:, 0], np.maximum(spans[:, 1] - spans[:, 0], 0)

        if not masks and (n_classes is None or self._class_of_row is None):
            kept = np.flatnonzero(lengths)
            groups = [kept] if n_classes is None else _group(kept, self._class_of_part[kept], n_classes)
            return [Runs(starts[group], lengths[group]) for group in groups]
        chosen = np.zeros(self.part_of.edges[-1], bool)
        for index, (start, stop) in enumerate(spans.tolist()):
            chosen[origins[index] :][start:stop] = masks[index][start:stop] if index in masks else True
        rows = np.flatnonzero(chosen)
        return [rows] if n_classes is None else list(_group(rows, self._class_places(rows), n_classes))

    def _stored_by_class(self) -> list[int]:
        n_classes, sizes = len(self.classes.names), np.diff(self.part_of.edges)
        if self._class_of_row is not None:
            return [int(count) for count in np.bincount(self._class_of_row, minlength=n_classes)]
        return [int(count) for count in np.bincount(self._class_of_part[sizes > 0], sizes[sizes > 0], n_classes)]

    def _class_places(self, rows: Rows) -> Array:
        if self._class_of_row is not None:
            return self._class_of_row.take(rows)
        return self._class_of_part.take(self.part_of(rows))

    def class_index(self, rows: Rows) -> Rows:
        return self._class_index.take(self._class_places(rows))

    def by_part(self, rows: Rows) -> Iterator[FileRows]:
        """`rows` by the part that holds them, each in the order given."""
        if len(self.parts) == 1:
            yield FileRows(0, rows, slice(None))
            return
        parts = self.part_of(rows)
        order = np.argsort(parts.astype(np.min_scalar_type(len(self.parts))), kind="stable")
        parts = parts.take(order)
        local = rows.take(order) - self.part_of.edges.take(parts)
        heads = np.flatnonzero(np.diff(parts, prepend=-1))
        for part, start, stop in zip(parts[heads].tolist(), heads.tolist(), [*heads[1:].tolist(), None], strict=True):
            yield FileRows(part, local[start:stop], order[start:stop] if len(heads) > 1 else slice(None))

    def block(self, block: int) -> tuple[int, range]:
        """The part that holds a block, and the block's rows in it."""
        start, stop = self.block_of.edges[block : block + 2].tolist()
        part = int(self.part_of.edges.searchsorted(start, "right")) - 1
        origin = int(self.part_of.edges[part])
        return part, range(start - origin, stop - origin)

    def name_rows(self, rows: Rows) -> str:
        """Files and rows, for a message."""
        return some([f"{self.parts[part].name} rows {some(own.tolist())}" for part, own, _ in self.by_part(rows)], 4)

    def identity(self) -> Identity:
        """What a saved state must agree with. It leaves out paths, so that the files may move."""
        static, rules = self.parts[: self.n_static], self.rules
        found: Identity = {
            "shuffle": rules.shuffle,
            "drop_last": rules.drop_last,
            "even_batches": rules.even_batches,
            "wrap_examples": rules.wrap_examples,
            "epoch_size": rules.epoch_size,
            "class_weights": _digest(rules.weights) or None,
            "class_index_map": _digest(self.classes.indices) if self._mapped else None,
            "fields": _digest(sorted(each.name for each in self.fields)),
            "files": len(self.parts),
            "rows in the files": _digest([part.n_rows for part in static]),
            "content of the data": _digest([part.checksum for part in static]),
        }
        if not self.live:
            pools = [pool.rows for pool in self.layout.pools]
            arrays = [
                each for rows in pools for each in ((rows.starts, rows.lengths) if isinstance(rows, Runs) else [rows])
            ]
            shuffled_in_blocks = bool(rules.windowed and rules.shuffle)
            found |= {
                "n_rows": rules.n_rows,
                "choice of rows (split, label, filter_function)": _crc(*arrays),
                "shuffle_window in rows": self.layout.shuffle_window_rows if shuffled_in_blocks else None,
                "chunk layout": _crc(self.block_of.edges) if shuffled_in_blocks else None,
            }
        return found


def _row_bytes(part: Part) -> int:
    return sum(info.nbytes for info in part.fields.values()) if part.row_bytes is None else part.row_bytes


def _group(items: Rows, places: Array, count: int) -> list[Rows]:
    return np.split(items[np.argsort(places, kind="stable")], np.cumsum(np.bincount(places, minlength=count))[:-1])


def _check_index_fits(n_rows: int) -> None:
    if (needed := n_rows * _INDEX_BYTES_PER_ROW) > machine.memory():
        raise ConfigError(
            f"label, filter_function and a split by row need an index of every row: {format_size(needed)} for "
            f"{n_rows:,} rows, and there is {format_size(machine.memory())} of memory. Use class_name and "
            "split_by='file', which need none."
        )


def _digest(values: Sequence[Any]) -> str:
    """The values themselves if they are few, so that an error can show them."""
    text = ", ".join(map(str, values))
    return text if len(text) <= 48 else f"{text[:32]}... ({zlib.crc32(text.encode()):08x})"


def _crc(*arrays: Rows) -> str:
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array, "<i8").data, zlib.crc32(str(len(array)).encode(), value))
    return f"{value:08x}"
