"""All that is known of the data when the provider starts. It never changes afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dataprovider.array_types import Mask
from dataprovider.catalog import clumping, schema, start_warnings
from dataprovider.catalog.class_indices import number_classes
from dataprovider.catalog.contents import Contents, Overlay
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.placement.choice import place
from dataprovider.catalog.shared_rows import refuse_rows_in_two_classes
from dataprovider.comm.messages import Traffic
from dataprovider.errors import ConfigError, DataError, combined, some
from dataprovider.options import Options
from dataprovider.samples.part import Part
from dataprovider.sources.source import LiveSource, Source


@dataclass
class Found:
    """What a scan found. Parts of live sources come last, so that the others keep their row and block numbers."""

    parts: list[Part]
    source_of: list[int]  # for each part
    filters: dict[int, Mask] = field(default_factory=dict)  # by part
    traffic: Traffic = field(default_factory=Traffic)


class Catalog:
    """The parts that never change, the classes, the fields that a batch adds, and the way to each field's bytes.

    What an epoch delivers is `contents(overlay)`. Without live sources, that is always `at_start`.

    Args:
        memory: The bytes that this provider may plan with.
    """

    def __init__(self, sources: Sequence[Source], found: Found, options: Options, memory: int) -> None:
        self.options = options
        self.classes = number_classes(sources, found.parts, found.filters, options)
        self.live = [number for number, source in enumerate(sources) if isinstance(source, LiveSource)]
        self.seeded = any(source.seeded for source in sources)
        self.has_urls, self.scan_traffic = any(source._has_urls for source in sources), found.traffic
        self.longest_first = any(source.longest_first for source in sources)
        self.prefetches = any(type(source).prefetch is not Source.prefetch for source in sources)
        filled = [(sources[n], part) for n, part in zip(found.source_of, found.parts, strict=True) if part.n_rows]
        if not filled:
            raise DataError(f"There are no rows in {some([part.name for part in found.parts]) or 'the sources'}.")
        self.row_bytes = max(1, *(_row_bytes(part) for _, part in filled))
        """The size of a row by which the order cuts blocks and shuffle windows."""
        self.extras = _extras(options, sources, filled)

        n_fixed = len(found.parts) - len(self.live)  # a live source is one part
        parts, source_of = found.parts[:n_fixed], found.source_of[:n_fixed]
        about_labels = list(start_warnings.of_missing_labels(found.parts))  # before the table takes the labels over
        self._weighted = options.class_weights is not None
        self.fixed = PartTable(sources, parts, source_of, self.classes, weighted=self._weighted, filters=found.filters)
        refuse_rows_in_two_classes(sources, self.fixed, self.classes)
        if about_labels and not self.live and not any(map(len, self.fixed.samples)):
            raise DataError(f"No rows are left. {about_labels[0]}")
        self._one_of_each_kind = list({id(part.fields): part for part in parts if part.n_rows}.values())
        self._mixing_sizes = clumping.choose_sizes(self.fixed, self.classes, options, self.row_bytes)
        self.at_start = self.contents(self.overlay(sources, (), found.parts[n_fixed:]))
        self.n_rows = self.at_start.rules.n_rows
        self.placement = place(sources, self.fixed, self.at_start, self.row_bytes, options.cache_size, memory)
        clumping.refuse_beyond_memory(self._mixing_sizes, self.placement.working_bytes, options.cache_size, memory)
        self.warnings = [
            *about_labels,
            *start_warnings.of_order(self.at_start, self.placement, options, self.row_bytes),
        ]

    def overlay(self, sources: Sequence[Source], snapshot: tuple[int, ...], parts: list[Part]) -> Overlay:
        """For the parts that the live sources have in a snapshot."""
        filled = [*self._one_of_each_kind, *(part for part in parts if part.n_rows)]
        if errors := schema.conflicts(filled) + [
            each for part in parts if part.labels for each in part.labels.faults()
        ]:
            raise combined(errors)
        fields = schema.unify(filled)
        _check_names(fields, self.extras)
        live = PartTable(sources, parts, self.live, self.classes, weighted=self._weighted, first_row=self.fixed.n_rows)
        return Overlay(snapshot, live, fields)

    def contents(self, overlay: Overlay) -> Contents:
        return Contents(self.fixed, overlay, self.classes, self.options, self.row_bytes, self._mixing_sizes)


def _row_bytes(part: Part) -> int:
    return sum(info.nbytes for info in part.fields.values()) if part.row_bytes is None else part.row_bytes


def _extras(options: Options, sources: Sequence[Source], filled: list[tuple[Source, Part]]) -> list[str]:
    """The fields that a batch has beside those of the sources."""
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
    if options.make_file_index and len({len(part.grid.shape) if part.grid else 1 for _, part in filled}) > 1:
        raise ConfigError("file_index has a column for each sample axis, so all sources need equally many of those.")
    return [name for name, on in wanted.items() if on]


def _check_names(fields: list[schema.BatchField], extras: list[str]) -> None:
    names = {each.name for each in fields}
    added = extras + [f"{each.name}_length" for each in fields if each.has_lengths]
    if clashes := [name for name in added if name in names]:
        raise ConfigError(
            f"A batch would have two fields named {clashes[0]!r}. Rename yours with fields={{'name': 'dataset'}}."
        )
